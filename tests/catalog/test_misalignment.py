"""Misalignment never reaches a kernel."""

import pytest
import torch

import tilewright as tw

from support.catalog_kernels import PlusOne, registered
from support.matmuls import GUARD, Kind, assert_equal, assert_untouched, exact, options, refused, run_python

FAULTS = pytest.mark.parametrize(
    ("shape", "offset", "words"), [((12, 10), 0, "divisible"), ((8, 16), 117, "align")], ids=["stride", "address"]
)


def half(device, shape, offset=0, fill=None):
    buffer = torch.randint(-3, 4, (offset + shape[0] * shape[1],)).to(device, torch.float16)
    return (buffer if fill is None else buffer.fill_(fill))[offset:].view(shape)


class Sum:
    operands = "a", "b", "out"

    def __init__(self, device, shape, offset=0, operand="a"):
        self.a, self.b, self.out = (
            half(device, shape, offset * (name == operand), GUARD if name == "out" else None) for name in self.operands
        )

    def arguments(self, **stated):
        return tw.ElementwiseArguments(self.a, self.b, self.out, **stated)

    def expected(self):
        return exact(self.a) + exact(self.b)


class Matmul(Sum):
    def __init__(self, device, shape, offset=0, operand="a"):
        super().__init__(device, shape, offset, operand)
        self.b = half(device, (shape[1], shape[1]), offset * (operand == "b"))

    def arguments(self, **stated):
        return tw.GemmArguments(self.a, self.b, self.out, **stated)

    def expected(self):
        return exact(self.a) @ exact(self.b)


@pytest.fixture(
    params=[
        (Sum, "cpu"),
        (Matmul, "simulator"),
        pytest.param((Sum, "cuda"), marks=pytest.mark.gpu),
        pytest.param((Matmul, "cuda"), marks=pytest.mark.hopper),
    ],
    ids=lambda x: f"{x[0].__name__}-{x[1]}",
)
def make(request):
    """Makes cases where there is a kernel of divisibility 8 for them. The host has no such matmul of its own."""
    operation, place = request.param
    if place == "simulator":
        with tw.simulate():
            yield lambda *arguments: operation("cpu", *arguments)
    else:
        yield lambda *arguments: operation(place, *arguments)


def strict_kernel(make):
    def is_strict(metadata):
        return all((x.divisibility, x.alignment) == (8, 16) for x in metadata.operands.values())

    return tw.find_kernels(make((8, 16)).arguments(), filter=is_strict)[0]


@pytest.mark.parametrize("assume", [False, True])
def test_divisible_shapes_run(make, launcher, assume):
    kernel = strict_kernel(make)
    is_slow = kernel.operation is tw.GemmArguments and not make((8, 16)).a.is_cuda
    for shape in ((8, 16), (136, 72) if is_slow else (1024, 1024)):
        kernel.run((case := make(shape)).arguments(divisibility=8), assume_supported_args=assume)
        assert_equal(case.out, case.expected())


@FAULTS
@pytest.mark.parametrize("operand", Sum.operands)
def test_every_dispatch_path_refuses_in_the_same_words(make, shape, offset, words, operand):
    kernel, case, messages = strict_kernel(make), make(shape, offset, operand), set()
    artifact = kernel.compile(make((8, 16)).arguments())
    for native in (True, False):
        with options(use_tvm_ffi=native):
            for given, assume in ((None, False), (None, True), (artifact, False), (artifact, True)):
                kernel.run(make((8, 16)).arguments(), given, assume_supported_args=assume)  # so that there is a plan
                with refused(ValueError, words) as caught:
                    kernel.run(case.arguments(), given, assume_supported_args=assume)
                messages.add(str(caught.value))
    (message,) = messages
    assert message.endswith(kernel.supports(case.arguments()).reason)
    assert (case.out == GUARD).all()


@FAULTS
@pytest.mark.parametrize("operation", [Sum, Matmul])
def test_a_broken_statement_is_refused_whatever_the_kernel(device, operation, shape, offset, words):
    case = operation(device, shape, offset)
    kernel = tw.find_kernels(case.arguments())[0]
    with options(use_tvm_ffi=False), refused(ValueError, words) as early:
        case.arguments(divisibility=8)
    args = case.arguments(divisibility=8)
    assert tw.find_kernels(args) == []
    for assume in (False, True):
        with refused(ValueError, words) as late:
            kernel.run(args, assume_supported_args=assume)
        assert str(late.value).endswith(str(early.value))
    assert (case.out == GUARD).all()
    kernel.run(case.arguments())
    assert_equal(case.out, case.expected())


def test_statements_by_operand():
    case = Sum("cpu", (8, 16), 4, "b")
    with options(use_tvm_ffi=False):
        case.arguments(divisibility={"a": 8, "out": 8}, alignment={"b": 8})
        case.arguments(divisibility=8, alignment=8)
        with refused(ValueError, "b is not aligned to 16 bytes: it starts 8 past that"):
            case.arguments(alignment={"b": 16})


class NeedsWholeLines(PlusOne):
    alignment = 128


def test_a_kernel_that_needs_more_than_16_bytes(device, launcher):
    kind, buffer = Kind(device), torch.zeros(256, device=device)
    start = -buffer.data_ptr() % 128 // 4
    out = buffer[start + 128 : start + 136]
    with registered(NeedsWholeLines):
        kernel = tw.find_kernels(tw.ElementwiseArguments(buffer[start : start + 8], out=out))[0]
        for offset in (0, 0, 4, 32, 8, 16, 0):
            args = tw.ElementwiseArguments(a := buffer[start + offset : start + offset + 8], out=out)
            assert tw.copy_(out, a).tolist() == [offset % 32 == 0] * 8
            if offset % 32 == 0:
                kernel.run(args, assume_supported_args=True)
                continue
            with refused(ValueError, "a is not aligned to 128 bytes"):
                kernel.run(args, assume_supported_args=True)
        with refused(ValueError, "out is not aligned"):
            kernel.run(tw.ElementwiseArguments(a, out=(other := kind.out(8, layout="offset"))))
        assert_untouched(other)


def test_the_call_that_first_meets_such_a_kernel_leaves_no_plan_behind(request):
    """Its table was made before the kernel was generated, and tells addresses apart only up to 16 bytes."""
    script = """
        import torch, tilewright as tw
        from support.catalog_kernels import PlusOne
        PlusOne.alignment = 64
        tw.catalog.register(PlusOne)
        a, out = torch.zeros(64), torch.zeros(8)
        print(*(int(tw.copy_(out, a[start : start + 8])[0]) for start in (0, 4, 0, 8, 16)))
    """
    assert run_python(script, PYTHONPATH=request.config.rootpath / "tests") == "1 0 1 0 1"
