"""Split-K: two launches, with a workspace between them."""

import dataclasses
import gc
import itertools
from typing import Any, NamedTuple

import pytest
import torch

import tilewright as tw
from tilewright.kernels import gemm
from tilewright.runtime import cache, native
from tilewright.runtime.dispatch import Dispatcher

from support.catalog import first_named
from support.catalog_kernels import named
from support.matmuls import (
    Kind,
    assert_as_accurate,
    assert_equal,
    assert_untouched,
    assert_wrote,
    exact,
    options,
    ref_matmul,
    refused,
)

LONG = 100_000_000  # cycles
_LOADS = gemm.SyncStrided(line_bytes=1, aligned=False)
THIRDS = gemm.Composition(
    (16, 16, 16), _LOADS, _LOADS, gemm.SingleStage(), gemm.RegisterTile((4, 4)), gemm.SplitK(parts=3)
)


class Split(NamedTuple):
    """Tensors, and what to pass as `kernel=` so that their matmul is split."""

    kind: Kind
    choice: Any

    def operands(self, m=24, n=40, k=1000):
        return self.kind.integers(m, k), self.kind.integers(k, n)

    def matmul(self, a, b, **keywords):
        return tw.matmul(a, b, kernel=self.choice, **keywords)

    def kernel(self, args):
        return named(args, self.choice) if isinstance(self.choice, str) else self.choice.kernel(args)


_HOPPER = Split(Kind("cuda", torch.bfloat16), first_named("hopper", "split", without="any"))
on_gpu = pytest.mark.parametrize("split", [pytest.param(_HOPPER, marks=pytest.mark.hopper, id="gpu")])


@pytest.fixture(
    params=[Split(Kind("cpu"), THIRDS), pytest.param(_HOPPER, marks=pytest.mark.hopper)], ids=["cpu", "gpu"]
)
def split(request):
    return request.param


def test_parts_are_added_in_the_order_of_k(everywhere):
    """1 survives beside 2^24 only if it comes last."""
    orders = list(itertools.permutations((2.0**24, 1.0, -(2.0**24))))
    b = torch.zeros(48, len(orders))
    b[::16] = torch.tensor(orders).T
    result = tw.matmul(torch.ones(1, 48, device=everywhere), b.to(everywhere), kernel=THIRDS)
    assert result[0].tolist() == (b[0] + b[16] + b[32]).tolist() != (b[32] + b[16] + b[0]).tolist()


def test_two_hundred_runs_have_the_same_bits(split):
    a, b = split.kind.normal(24, 4096, seed=0), split.kind.normal(4096, 40, seed=1)
    first, *others = (split.matmul(a, b, out_dtype=torch.float32) for _ in range(200))
    assert all(torch.equal(first, other) for other in others)


def test_many_parts_that_cancel_are_as_accurate_as_pytorchs_sum(hopper):
    kind, many = Kind(hopper), dataclasses.replace(THIRDS, schedule=gemm.SplitK(parts=128))
    a, b = kind.normal(16, 8192, seed=0) + 1000, kind.normal(8192, 16, seed=1) + 3
    b[4096:] -= 6
    result = tw.matmul(a, b, kernel=dataclasses.replace(many, accumulator=gemm.CompensatedAccumulator))
    assert_as_accurate(result, (a.cpu()[:, :, None] * b.cpu()).sum(1), ref_matmul(a, b))


@pytest.mark.parametrize("k", [0, 1, 17, 49, 64])
def test_fewer_steps_than_parts_and_steps_that_do_not_divide(device, k):
    kind = Kind(device)
    a, b, bias = kind.integers(2, 5, k), kind.integers(2, k, 7), kind.integers(7)
    out = tw.matmul(a, b, out=kind.out(2, 5, 7), epilogue=lambda acc, x: acc + x, epilogue_args=(bias,), kernel=THIRDS)
    assert_wrote(out, ref_matmul(a, b) + exact(bias))


def test_swiglu_with_odd_halves_sees_whole_sums(everywhere):
    kind = Kind(everywhere)
    a, b = kind.integers(5, 100).abs() + 1, torch.cat([kind.ones(100, 7), kind.integers(100, 7)], 1)
    out = tw.matmul(a, b, out=kind.out(5, 7), activation="swiglu", kernel=THIRDS)
    assert_wrote(out, torch.mul(*ref_matmul(a, b).chunk(2, -1)))


def test_the_reported_workspace_is_enough_and_is_needed(split):
    (a, b), out = split.operands(), split.kind.out(24, 40)
    kernel = split.kernel(args := tw.GemmArguments(a, b, out))
    nbytes = kernel.workspace_bytes(args)
    memory = torch.full((nbytes + 256,), 255, dtype=torch.uint8, device=a.device)  # NaNs
    with refused(ValueError, f"the kernel needs {nbytes}"):
        kernel.run(args, workspace=memory[: nbytes - 1])
    assert_untouched(out)
    kernel.run(args, workspace=memory[:nbytes])
    assert_wrote(out, ref_matmul(a, b))
    assert nbytes >= 2 * 4 * out.numel() and not memory[:nbytes].view(torch.float32).isnan().any()
    assert (memory[nbytes:] == 255).all()


def test_a_repeated_call_is_not_planned_again(split, monkeypatch):
    def check():
        (a, b), out = split.operands(), split.kind.out(24, 40)
        assert_equal(split.matmul(a, b), ref_matmul(a, b))
        assert_wrote(split.matmul(a, b, out=out), ref_matmul(a, b))
        args = tw.GemmArguments(a, b, out.zero_())
        split.kernel(args).run(args)
        assert_wrote(out, ref_matmul(a, b))

    check()
    monkeypatch.setattr(Dispatcher, "cold", lambda *_: pytest.fail("the call took the cold path"))
    check()


def test_numpy_lends_the_workspace_too():
    for _ in range(2):
        a, b = Split(Kind("cpu"), THIRDS).operands()
        assert_equal(torch.from_numpy(tw.matmul(a.numpy(), b.numpy(), kernel=THIRDS)), ref_matmul(a, b))


def test_a_saved_artifact_has_both_launches_and_serves_other_sizes(split, tmp_path, monkeypatch):
    x = tw.ArraySpec((256, 256), split.kind.dtype, device=split.kind.device)
    kernel = split.kernel(described := tw.GemmArguments(x, x, x, activation="relu"))
    kernel.compile(described).save(tmp_path / "x.tw")
    artifact = tw.Artifact.load(tmp_path / "x.tw")
    assert 0 < artifact.details["bytes"] < len(artifact.payload) and "next" not in artifact.details["next"]
    monkeypatch.setattr(cache, "digest_of", lambda *_: pytest.fail("a kernel was generated"))
    for m, n, k in ((24, 40, 1000), (1, 8, 8), (137, 200, 72)):
        (a, b), out = split.operands(m, n, k), split.kind.out(m, n)
        kernel.run(tw.GemmArguments(a, b, out, activation="relu"), artifact)
        assert_wrote(out, ref_matmul(a, b).relu())


def test_the_python_launcher_makes_both_launches(split, monkeypatch):
    a, b = split.operands()
    monkeypatch.setattr(native, "make_table", lambda: pytest.fail("the native launcher was used"))
    with options(use_tvm_ffi=False):
        assert_equal(split.matmul(a, b), ref_matmul(a, b))


@on_gpu
def test_the_workspace_is_freed_at_once(split):
    (a, b), out = split.operands(16, 48), split.kind.out(16, 48)
    gc.collect()
    gc.disable()
    try:
        before = torch.cuda.memory_allocated()
        for _ in ("cold", "warm"):
            split.matmul(a, b, out=out)
            assert torch.cuda.memory_allocated() == before
    finally:
        gc.enable()


@on_gpu
def test_matmuls_on_two_streams_share_no_workspace(split):
    pairs, results = [split.operands(k=8192) for _ in range(2)], ([], [])
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    split.matmul(*pairs[0])
    torch.cuda.synchronize()
    for turn in range(200):
        with torch.cuda.stream(streams[turn % 2]):
            if turn < 2:
                torch.cuda._sleep(LONG)
            results[turn % 2].append(split.matmul(*pairs[turn % 2]))
    torch.cuda.synchronize()
    for pair, found in zip(pairs, results, strict=True):
        assert_equal(torch.stack(found), ref_matmul(*pair).expand(100, -1, -1))


@on_gpu
def test_a_run_on_a_given_stream_keeps_its_workspace_until_it_ends(split):
    (a, b), out, side = split.operands(), split.kind.out(24, 40), torch.cuda.Stream()
    (kernel := split.kernel(args := tw.GemmArguments(a, b, out))).run(args)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(LONG)
        a.neg_()
    kernel.run(args, stream=side)
    reused = torch.zeros(kernel.workspace_bytes(args), dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    assert_wrote(out, ref_matmul(a, b))
    assert not reused.any()


@on_gpu
@pytest.mark.parametrize("kept", [0, 1])
def test_a_graph_keeps_its_workspace_when_another_is_destroyed(split, kept):
    (a, b), out = split.operands(24 + 8 * kept), split.kind.out(24 + 8 * kept, 40)
    graphs, args = [torch.cuda.CUDAGraph() for _ in range(2)], tw.GemmArguments(a, b, out)
    split.matmul(*split.operands(8))
    for number in range(2):
        with torch.cuda.graph(graphs[number]):
            split.matmul(a, b, out=out)
    del graphs[1 - kept]
    gc.collect()
    torch.cuda.empty_cache()
    nbytes = split.kernel(args).workspace_bytes(args)
    others = [torch.zeros(nbytes, dtype=torch.uint8, device="cuda") for _ in range(500)]
    a.copy_(split.kind.integers(*a.shape))
    graphs[0].replay()
    assert_wrote(out, ref_matmul(a, b))
    assert not torch.stack(others).any()
