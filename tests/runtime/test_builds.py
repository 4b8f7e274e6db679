"""Compiling side by side: builds in threads, rehearsals of passes, substitutes, and outlines that spare a trace."""

import contextlib
import itertools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tilewright as tw
from tilewright.base.options import overridden
from tilewright.kernels.pointwise.kernel import pointwise_rows
from tilewright.lang.keys import key_of
from tilewright.runtime import builds, compiled, outlines
from tilewright.runtime.builds import Build
from tilewright.targets.cpu import CPU, Cpu
from tilewright.targets.cuda import cuda_target
from tilewright.targets.target import Binary
from tilewright.torch.blocks.programs import Program
from tilewright.torch.blocks.projection import _after_adding
from tilewright.torch.blocks.tape import run
from tilewright.torch.bridge import rehearsal

HOPPER = cuda_target((9, 0))
_numbers = itertools.count(2)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """Gives the test an empty cache, a core for each build, and rehearsals on the host."""
    monkeypatch.setattr(builds, "_cores", contextlib.nullcontext)
    monkeypatch.setattr(rehearsal, "DEVICE_TYPES", ("cpu",))
    with overridden(cache_dir=tmp_path):
        yield tmp_path / "kernels"
        builds.finish()


def new_scaling():
    """Returns a factor, and an operator for it that no test has compiled."""
    factor = next(_numbers) + 0.125
    return factor, tw.elementwise(lambda x: x * factor)


class Scalings:
    """A stage with two new kernels in its forward pass, and a third in its backward pass."""

    def __init__(self, between=lambda x: x):
        self.factors, self._operators = zip(*[new_scaling() for _ in range(3)], strict=True)
        self._between = between

    def parameters(self):
        return ()

    def forward(self, tape, x):
        return (self._operators[1](self._between(self._operators[0](x))),)

    def backward(self, tape, gradient):
        return (self._operators[2](gradient),)


def test_a_failed_build_is_tried_again(empty_cache):
    outcomes = [Binary(b"code", ""), tw.CompileError("not yet")]

    def job(warn):
        if isinstance(outcome := outcomes.pop(), Exception):
            raise outcome
        warn("the cache is full")
        return outcome

    build = Build(job)
    with pytest.raises(tw.CompileError, match="not yet"), builds.side_by_side():
        build.require()
    with pytest.warns(UserWarning, match="the cache is full"), builds.side_by_side():
        build.require()
    assert build.result().image == b"code"


def test_the_process_waits_for_a_build_that_a_daemon_has_started(empty_cache):
    build = Build(lambda _: Binary(b"daemon" if threading.current_thread().daemon else b"joined", ""))
    starter = threading.Thread(target=builds.only_compiling()(build.require), daemon=True)
    starter.start()
    starter.join()
    builds.finish()
    assert build.result().image == b"joined"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_its_parents_thread(empty_cache):
    parent, may_end = os.getpid(), threading.Event()
    build = Build(lambda _: Binary(b"parent" if os.getpid() == parent and may_end.wait() else b"child", ""))
    with builds.only_compiling():
        build.require()
    if (child := os.fork()) == 0:
        os._exit(build.result().image != b"child")
    status = os.waitpid(child, 0)[1]
    may_end.set()
    assert (status, build.result().image) == (0, b"parent")


def test_a_program_waits_for_no_kernel_and_is_recorded_at_once_when_it_has_them(empty_cache, monkeypatch):
    (factor, scale), x, may_build, build = new_scaling(), torch.ones(8), threading.Event(), Cpu.build
    monkeypatch.setattr(Cpu, "build", lambda *arguments: may_build.wait(60) and build(*arguments))
    first = Program([lambda x: scale(x, out=x)], x, ())
    assert builds.are_running()
    assert not first.is_recorded
    may_build.set()
    first.launch(0)
    second = Program([lambda x: scale(x, out=x)], x, ())
    assert first.is_recorded
    assert second.is_recorded
    assert x.tolist() == [factor] * 8
    second.launch(0)
    assert x.tolist() == [factor**2] * 8


def test_both_passes_of_a_stage_compile_at_once(empty_cache, monkeypatch):
    together, build = threading.Barrier(3), Cpu.build

    def build_when_all_have_begun(self, source):
        together.wait(timeout=60)
        return build(self, source)

    monkeypatch.setattr(Cpu, "build", build_when_all_have_begun)
    stage, x = Scalings(), torch.arange(8.0).requires_grad_()
    (y,) = run(stage, x.dtype, x)
    y.backward(torch.ones(8))
    assert torch.equal(y, x * stage.factors[0] * stage.factors[1])
    assert torch.equal(x.grad, torch.full((8,), stage.factors[2]))
    assert len(list(empty_cache.glob("*.bin"))) == 3


@pytest.mark.parametrize("between", [lambda x: torch.native_dropout(x, 0.5, True)[0], lambda x: x[x > 9]])
def test_a_rehearsal_draws_no_random_numbers_and_may_fail(empty_cache, between):
    stage, x = Scalings(between), torch.arange(64.0)
    torch.manual_seed(0)
    (y,) = run(stage, x.dtype, x)
    torch.manual_seed(0)
    assert torch.equal(y, between(x * stage.factors[0]) * stage.factors[1])


def test_an_operators_first_call_starts_to_compile_its_gradient(empty_cache):
    (factor, scaling), x = new_scaling(), torch.arange(8.0).requires_grad_()
    y = scaling(x)
    with overridden(on_compile="error"):
        y.backward(torch.ones(8))
    assert torch.equal(x.grad, torch.full((8,), factor))


class Matmul:
    def __init__(self):
        self.weight, shift = torch.randn(256, 64), next(_numbers)
        self._epilogue = lambda x: x + shift

    def parameters(self):
        return ()

    def forward(self, tape, x):
        return (tw.linear(x.double(), self.weight.double(), epilogue=self._epilogue),)


def test_a_new_length_runs_a_ready_kernel_with_the_same_bits_while_the_best_compiles(empty_cache, monkeypatch):
    stage, x, may_end, build = Matmul(), torch.randn(96, 64), threading.Event(), Cpu.build
    (whole,) = run(stage, x.dtype, x)
    with overridden(on_compile="error"):
        assert torch.equal(run(stage, x.dtype, x[:3])[0], whole[:3])
    monkeypatch.setattr(Cpu, "build", lambda *arguments: may_end.wait(60) and build(*arguments))
    assert torch.equal(run(stage, x.dtype, x[:2])[0], whole[:2])
    assert builds.are_running()
    may_end.set()
    builds.finish()
    loaded = set(compiled.digests_by_function().values())
    assert torch.equal(run(stage, x.dtype, x[:2])[0], whole[:2])
    assert len(set(compiled.digests_by_function().values()) - loaded) == 1


@pytest.fixture
def compile_sum(empty_cache, monkeypatch):
    """Compiles a kernel for Hopper as a new process would, and returns its artifact and how often it was traced."""
    traces, trace = [], compiled.trace_kernel
    monkeypatch.setattr(compiled, "trace_kernel", lambda *arguments: traces.append(0) or trace(*arguments))
    monkeypatch.setattr(outlines, "_package_digest", lambda: "this version")

    def compile_again():
        pointwise_rows._compiled.clear()
        traces.clear()
        arguments = tw.ElementwiseArguments(*[tw.ArraySpec((64, 128), "float32")] * 3)
        return tw.find_kernels(arguments, cc=90)[0].compile(arguments), len(traces)

    return compile_again


def test_a_filled_cache_spares_the_trace(compile_sum, empty_cache, monkeypatch):
    (first, traced), (second, traced_again) = compile_sum(), compile_sum()
    assert (traced, traced_again) == (1, 0)
    assert bytes(first) == bytes(second)
    with overridden(always_trace=True):
        assert compile_sum()[1] == 1
    for suffix in ("outline", "bin"):
        next(empty_cache.glob(f"*.{suffix}")).write_bytes(b"damaged")
        assert [compile_sum()[1] for _ in range(2)] == [1, 0]
    monkeypatch.setattr(outlines, "_package_digest", lambda: "another version")
    assert compile_sum()[1] == 1


def test_only_our_own_code_has_an_outline(monkeypatch):
    def name(x, target=HOPPER):
        return outlines.name_of(key_of(x, "x"), target)

    monkeypatch.setattr(outlines, "_package_digest", lambda: "this version")
    ours = [tw.math.gelu, tw.math.silu, _after_adding(None), _after_adding(tw.math.gelu), 1, 1.0, True, "1", (1,)]
    assert len({name(x) for x in ours} - {None}) == len(ours)
    assert name(_after_adding(None)) == name(_after_adding(None))
    assert name(1, cuda_target((8, 0))) != name(1)
    for users in (lambda x: x, _after_adding(lambda x: x), Matmul, torch.optim.SGD([torch.ones(1)])):
        assert name(users) is None
    assert name(1, CPU) is None


def test_a_package_that_has_changed_since_its_import_has_no_digest(monkeypatch):
    monkeypatch.setattr(outlines, "_IMPORTED_NS", 2**63)
    assert outlines._package_digest.__wrapped__() is not None
    monkeypatch.setattr(outlines, "_IMPORTED_NS", 0)
    assert outlines._package_digest.__wrapped__() is None


def test_threads_that_ask_for_one_build_at_once_all_get_it():
    def job(_):
        time.sleep(0.001)
        return Binary(b"code", "")

    def ask(build, barrier):
        barrier.wait()
        with builds.side_by_side():
            build.require()
        return build.result().image

    with ThreadPoolExecutor(4) as pool:
        for _ in range(50):
            assert list(pool.map(ask, [builds.Build(job)] * 4, [threading.Barrier(4)] * 4)) == [b"code"] * 4
