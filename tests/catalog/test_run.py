"""`Kernel.run`."""

import pytest
import torch

import tilewright as tw
from tilewright import catalog
from tilewright.runtime.dispatch import Dispatcher

from support.catalog_kernels import PlusOne, Recorder, WithScratch, named, registered
from support.matmuls import Kind, assert_untouched, assert_wrote, each_kernel, exact, ref_matmul, refused

LONG = 100_000_000  # cycles


def made(kernel_class):
    return next(kernel_class.generate_kernels(None))


@each_kernel
def test_the_first_and_the_last_kernel_found_give_the_product(kind):
    a, b = kind.integers(40, 24), kind.integers(24, 56)
    kernels = tw.find_kernels(tw.GemmArguments(a, b, kind.out(40, 56)))
    for kernel in (kernels[0], kernels[-1]):
        for _ in range(2):
            kernel.run(tw.GemmArguments(a, b, out := kind.out(40, 56)))
            assert_wrote(out, ref_matmul(a, b))


def test_a_second_run_is_not_planned_and_sees_new_values(device, monkeypatch):
    kind = Kind(device)
    first, second = (tw.FillArguments(out := kind.out(9), value) for value in (2.0, 3.0))
    (kernel := tw.find_kernels(first)[0]).run(first)
    monkeypatch.setattr(Dispatcher, "cold", lambda *_: pytest.fail("the second run was planned again"))
    version = out._version
    kernel.run(second)
    assert_wrote(out, torch.full((9,), 3))
    assert out._version == version + 1


def test_arrays_are_read_as_they_are_at_the_run(launcher):
    a, out = torch.ones(8), torch.zeros(8)
    (kernel := made(PlusOne)).run(args := tw.ElementwiseArguments(a, out=out))
    a.set_(torch.full((40,), 4.0))
    with refused(ValueError, "does not broadcast"):
        kernel.run(args)
    out.set_(torch.zeros(40))
    kernel.run(args)
    assert out.tolist() == [5] * 40


def test_without_an_artifact_it_compiles_once_and_with_one_never(launcher):
    kernel, given = Recorder(), Recorder().compile(tw.ElementwiseArguments(*torch.ones(3, 2)))
    kernel.run(tw.ElementwiseArguments(*torch.ones(3, 4)), given)
    assert (kernel.compiles, kernel.runs) == (0, [given])
    for size in (4, 4, 9, 0):
        kernel.run(tw.ElementwiseArguments(*torch.ones(3, size)))
    assert (kernel.compiles, len(kernel.runs)) == (1, 4)


def test_a_compile_from_a_mixin_is_checked_too():
    class Compiles:
        def compile(self, args):
            return tw.Artifact()

    class Mixed(Compiles, Recorder):
        pass

    assert Mixed().compile(tw.ElementwiseArguments(*torch.ones(3, 2))).kernel_name == "recorder"
    with refused(ValueError, "a is int64"):
        Mixed().compile(tw.ElementwiseArguments(*torch.ones(3, 2, dtype=torch.int64)))


def test_the_callers_workspace_is_the_one_used(device, launcher):
    kind, kernel = Kind(device), made(WithScratch)
    for _ in range(2):
        workspace = torch.zeros(64, dtype=torch.uint8, device=device)
        kernel.run(tw.ElementwiseArguments(a := kind.integers(50), out=(out := kind.out(50))), workspace=workspace)
        assert_wrote(out, exact(a) + 1)
        assert workspace.tolist() == [7] * 50 + [0] * 14


def test_a_workspace_is_allocated_if_none_is_given(device, launcher):
    kind = Kind(device)
    with registered(WithScratch):
        for _ in range(2):
            args = tw.ElementwiseArguments(a := kind.integers(50), out=(out := kind.out(50)))
            named(args, "plus_one").run(args)
            assert_wrote(out, exact(a) + 1)
            assert_wrote(tw.copy_(kind.out(50), a), exact(a) + 1)


@pytest.mark.parametrize(
    ("workspace", "builtin", "words"),
    [
        (lambda a: torch.zeros(3), ValueError, "has 12 bytes, and the kernel needs 16"),
        (lambda a: torch.zeros(64)[::2], ValueError, "contiguous"),
        (lambda a: torch.zeros(64)[1:], ValueError, "aligned to 16"),
        (lambda a: a, ValueError, "overlaps a"),
        (lambda a: 16, TypeError, "workspace is of type int"),
        (lambda a: torch.zeros(64).numpy(), TypeError, "one library"),
    ],
)
def test_a_wrong_workspace(launcher, workspace, builtin, words):
    kind, kernel = Kind("cpu"), made(WithScratch)
    kernel.run(tw.ElementwiseArguments(a := kind.integers(16), out=kind.out(16)), workspace=torch.zeros(1, 64).T)
    with refused(builtin, words):
        kernel.run(tw.ElementwiseArguments(a, out=(out := kind.out(16))), workspace=workspace(a))
    assert_untouched(out)


def test_wrong_calls(launcher):
    kernel, args = made(PlusOne), tw.ElementwiseArguments(torch.ones(4), out=torch.ones(4))
    with refused(TypeError, "args is of type Tensor"):
        kernel.run(torch.ones(4))
    with refused(TypeError, "artifact is of type str"):
        kernel.run(args, "saved.tw")
    with refused(TypeError, "stream is a str"):
        kernel.run(args, stream="side")
    with refused(ValueError, "does not come from a kernel's compile"):
        kernel.run(args, catalog.Artifact())


@pytest.mark.gpu
@pytest.mark.parametrize("kernel_class", [PlusOne, WithScratch])
def test_work_goes_to_the_given_stream(launcher, kernel_class):
    a, out, side = torch.zeros(64, device="cuda"), torch.zeros(64, device="cuda"), torch.cuda.Stream()
    (kernel := made(kernel_class)).run(args := tw.ElementwiseArguments(a, out=out))
    for value, stream in enumerate((side, side.cuda_stream), 2):
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(LONG)
            a.fill_(value)
        kernel.run(args, stream=stream)
        reused = torch.zeros(64, dtype=torch.uint8, device="cuda")  # the block that the workspace was
        side.synchronize()
        assert out.tolist() == [value + 1] * 64
        assert not reused.any()


def test_arguments_that_have_run_are_still_watched(device):
    a, out = torch.ones(8, device=device), torch.zeros(8, device=device)
    kernel = tw.find_kernels(args := tw.ElementwiseArguments(a, 1.0, out))[0]
    for _ in range(3):
        version = out._version
        kernel.run(args)
        assert (out._version, a._version) == (version + 1, 0)
    a.set_(torch.arange(8.0, device=device))
    kernel.run(args)
    assert out.tolist() == list(range(1, 9))
    a.requires_grad_()
    with refused(RuntimeError, "needs a gradient"):
        kernel.run(args)
    out.resize_(9)
    with torch.no_grad(), refused(ValueError, "does not broadcast"):
        kernel.run(args)
