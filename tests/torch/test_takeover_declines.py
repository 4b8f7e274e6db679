"""A program that works without the takeover works with it: what cannot be served goes to PyTorch, with a reason."""

import contextlib
import errno
import math

import pytest
import torch
from torch.nn import functional

import tilewright as tw
import tilewright.torch
from tilewright import driver
from tilewright.base.bounded import forget_choices
from tilewright.runtime.dispatch import Dispatcher
from tilewright.torch.takeover.families import pointwise

from support.matmuls import options

BMM = "aten::bmm"

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")


@pytest.fixture(autouse=True)
def given_back():
    yield
    tilewright.torch.disable()


def matmuls(device):
    """The results of a call that we can serve, and of one that we cannot."""
    factors = (torch.ones(2, 3, 4, dtype=dtype, device=device) for dtype in (torch.float32, torch.complex64))
    return [torch.bmm(x, x.mT)[1, 2, 2].item() for x in factors]


@contextlib.contextmanager
def other_library(device, operator="bmm"):
    """Registers a kernel that hands every call to the one before it, and gives the list of its calls."""
    key, calls, library = device.upper(), [], torch.library.Library("aten", "IMPL")
    before = torch.library.get_kernel(f"aten::{operator}", key)

    def kernel(keys, *args):
        calls.append(operator)
        return before.call_boxed(keys, *args)

    library.impl(operator, kernel, key, with_keyset=True, allow_override=True)
    try:
        yield calls
    finally:
        library._destroy()


@pytest.fixture
def python_native():
    """Gives `bmm` a Python kernel of PyTorch's kind on the CPU too, and PyTorch's switches for such kernels."""
    registry = pytest.importorskip("torch._native.registry")
    registry.register_op_override("triton", "aten", "bmm", "CPU", lambda *_: False, torch.bmm)
    registry.reenable_op_overrides(enable_dsl_names="triton")
    yield torch.backends.python_native
    tilewright.torch.disable()
    registry._graphs["bmm", "CPU"].clear()
    registry.reenable_op_overrides(enable_dsl_names="triton")


@pytest.mark.parametrize("switch", ["language", "operator"])
@pytest.mark.parametrize("order", ["()[]", "[]()", "([])", "[()]", "([)]", "[(])", "([][])()"])
def test_pytorch_rebuilds_its_python_kernel_at_any_time(order, switch, python_native, device):
    """Round brackets are the takeover, and square ones the time for which PyTorch's kernel is off."""
    before, block = torch._C._dispatch_dump(BMM), contextlib.ExitStack()
    disabled = (
        python_native.triton.disabled if switch == "language" else lambda: python_native.operations_disabled("bmm")
    )
    for step in order:
        if step == "(":
            report = tilewright.torch.enable(include="bmm", device=device, force=True)
        elif step == ")":
            tilewright.torch.disable()
            assert report.served[BMM] == sum(report.declined[BMM].values()) > 0
        elif step == "[":
            block.enter_context(disabled())
        else:
            block.close()
        assert matmuls(device) == [4, 4]
    with disabled():
        tilewright.torch.disable()
    assert torch._C._dispatch_dump(BMM) == before


def test_a_kernel_from_before_the_takeover_keeps_its_operator(device):
    with other_library(device, "mm") as calls:
        report, x = tilewright.torch.enable(include="mm", device=device, force=True), torch.ones(2, 2, device=device)
        assert ((x @ x).tolist(), calls) == ([[2, 2]] * 2, ["mm"])
    assert (x @ x).tolist() == [[2, 2]] * 2
    assert report.declined == {"aten::mm": {"another library has registered a kernel for it": 0}}


def test_a_kernel_from_during_the_takeover_outlives_it(device):
    x, name = torch.ones(2, device=device), "aten::mul.Tensor"
    before, first = torch._C._dispatch_dump(name), tilewright.torch.enable(include="mul", device=device)
    with other_library(device, "mul.Tensor") as calls:
        results = [x * x]
        tilewright.torch.disable()
        results.append(x * x)
        with tilewright.torch.use(include="mul", device=device) as second:
            results.append(x * x)
    results.append(x * 1)
    assert [y.tolist() for y in results] == [[1, 1]] * 4
    assert (len(calls), first.served, second.served) == (3, {name: 1}, {name: 1})
    tilewright.torch.disable()
    assert torch._C._dispatch_dump(name) == before


@pytest.fixture
def gpus(monkeypatch):
    """Sets the compute capabilities of the GPUs that PyTorch and the driver report."""

    def pretend(*capabilities):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(driver, "Device", lambda i: type("Gpu", (), {"compute_capability": capabilities[i]}))

    return pretend


def test_enable_needs_one_supported_gpu(gpus):
    gpus((7, 5), (7, 0))
    with pytest.raises(tw.SetupError, match=r"compute capability 7\.5; 8\.0 is the oldest"):
        tilewright.torch.enable(include=[])
    gpus((7, 5), (9, 0))
    assert tilewright.torch.enable(include=[]).served == {}


@pytest.mark.parametrize(
    "error",
    [
        tw.SetupError("the GPU has compute capability 7.5"),
        tw.CompileError("the compiler says\n    no"),
        OSError(errno.ENOSPC, "No space left on device"),
        KeyError("a fault of ours"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_call_that_cannot_be_planned_is_declined_until_the_next_takeover(error, device, monkeypatch):
    def fail(*_):
        attempts.append(error)
        raise error

    def calls():
        x = torch.ones(3, device=device)
        return [(x + x).tolist(), torch.add(x, x, out=torch.empty_like(x)).tolist(), x.add_(x).tolist()]

    attempts = []
    forget_choices()
    with monkeypatch.context() as patch, tilewright.torch.use(include="add", device=device) as report:
        patch.setattr(pointwise, "plan_of", fail)
        assert calls() == calls() == [[2, 2, 2]] * 3
    reason = f"{type(error).__name__}: {' '.join(str(error).split())}"
    assert (report.served, list(report.declined.values()), len(attempts)) == ({}, [{reason: 2}] * 3, 3)
    with tilewright.torch.use(include="add", device=device) as report:
        assert calls() == [[2, 2, 2]] * 3
    assert (len(report.served), report.declined) == (3, {})


def test_a_lack_of_memory_declines_only_that_call(device, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    x = torch.ones(3, device=device)
    forget_choices()
    with tilewright.torch.use(include="add", device=device) as report:
        with monkeypatch.context() as patch:
            patch.setattr(Dispatcher, "cold", fail)
            assert (x + x).tolist() == [2, 2, 2]
        x + x
    assert report.served == {"aten::add.Tensor": 1}
    assert report.declined == {"aten::add.Tensor": {"there is not enough free memory": 1}}


def test_a_forbidden_compile_is_declined_until_it_is_allowed(device, tmp_path):
    x = torch.zeros(3, 1, 5, dtype=torch.int16, device=device).permute(2, 1, 0)[::2]
    with options(cache_dir=tmp_path), tilewright.torch.use(include="xlogy", device=device) as report:
        with options(on_compile="error"):
            assert torch.xlogy(x, x.to(torch.int8)).count_nonzero() == 0
        assert not report.served
        assert torch.xlogy(x, x.to(torch.int8)).count_nonzero() == 0
    ((reason, calls),) = report.declined["aten::xlogy.Tensor"].items()
    assert "on_compile is 'error'" in reason
    assert (calls, report.served) == (1, {"aten::xlogy.Tensor": 1})


@pytest.fixture
def matmul(device):
    """PyTorch's settings for matmuls. It can forbid split-K only under cuBLASLt."""
    cuda = torch.backends.cuda
    before = cuda.preferred_blas_library() if device == "cuda" else None
    if before is not None:
        cuda.preferred_blas_library("cublaslt")
    yield cuda.matmul
    cuda.matmul.allow_bf16_reduced_precision_reduction = cuda.matmul.allow_fp16_reduced_precision_reduction = True
    if before is not None:
        cuda.preferred_blas_library(before)


@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "bf16"), (torch.float16, "fp16")])
def test_forbidding_split_k_leaves_that_dtype_to_pytorch(dtype, name, device, matmul):
    def calls():
        return x @ w, torch.addmm(w[0], x, w), torch.bmm(x[None], w[None])

    torch.manual_seed(0)
    x, w = (torch.randn(shape, device=device).to(dtype) for shape in ((8, 2048), (2048, 16)))
    setting = f"allow_{name}_reduced_precision_reduction"
    with tilewright.torch.use(include=["mm", "addmm", "bmm"], device=device, force=True) as report:
        setattr(matmul, setting, False)  # we add the parts in float32, so this alone allows us
        x @ w
        setattr(matmul, setting, (False, False))
        results = calls()
    assert all(map(torch.equal, results, calls()))
    assert report.served == {"aten::mm": 1}
    assert list(report.declined.values()) == [{"PyTorch's settings forbid split-K": 1}] * 3


@pytest.mark.parametrize(("rows", "weight"), [(70000, None), (700, 100.0)])
def test_a_float16_mean_has_a_gradient_when_its_divisor_overflows(rows, weight, device):
    x = torch.zeros(rows + 5, 8, dtype=torch.float16, device=device, requires_grad=True)
    target = torch.zeros(rows + 5, dtype=torch.int64, device=device)
    target[rows:] = -100
    weights = weight and torch.full((8,), weight, dtype=torch.float16, device=device)
    with tilewright.torch.use(include=["nll_loss_forward", "nll_loss_backward"], device=device, force=True):
        for _ in range(2):
            loss = functional.cross_entropy(x, target, weights)
            (grad,) = torch.autograd.grad(loss * 1024, x)
            assert loss.item() == pytest.approx(math.log(8), rel=2e-3)
            assert grad[rows - 1].tolist() == pytest.approx([-7 * 128 / rows] + [128 / rows] * 7, rel=4e-3)
            assert grad[rows:].count_nonzero() == 0


def test_a_divisor_that_is_not_the_sum_of_the_weights_stands(device):
    def half(*values):
        return torch.tensor(values, dtype=torch.float16, device=device)

    x, target = half([0, 0], [0, 0]), torch.tensor([0, 1], device=device)
    with tilewright.torch.use(include="nll_loss_backward", device=device) as report:
        grad = torch.ops.aten.nll_loss_backward(half(1)[0], x, target, half(1, 3), 1, -100, half(8)[0])
    assert (grad.tolist(), len(report.served)) == ([[-1 / 8, 0], [0, -3 / 8]], 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.exhaustive)], ids=str)
def test_moving_floats_keeps_every_bit(dtype, device):
    bits = torch.arange(-(2**15), 2**15, device=device).short().view(256, 256)
    x, keep, rows = bits.view(dtype), torch.ones_like(bits, dtype=torch.bool), torch.arange(256, device=device)
    drop = ~keep
    with tilewright.torch.use(
        include=["where", "masked_fill", "embedding", "clone"], device=device, force=True
    ) as report:
        results = torch.where(keep, x, x.T), x.masked_fill(drop, 1.5), functional.embedding(rows, x), x.clone()
    assert [torch.equal(y.view(torch.int16), bits) for y in results] == [True] * 4
    assert len(report.served) == 4


def test_any_byte_but_zero_is_true(device):
    x = torch.tensor([2, 0, 1, 255] * 9, dtype=torch.uint8, device=device).view(torch.bool)
    true = torch.ones_like(x)
    with tilewright.torch.use(include=["bitwise_not", "bitwise_and", "_to_copy"], device=device) as report:
        results = (~x).view(torch.uint8), (x & true).view(torch.uint8), x.long()
    assert [y.tolist() for y in results] == [[0, 1, 0, 0] * 9, [1, 0, 1, 1] * 9, [1, 0, 1, 1] * 9]
    assert len(report.served) == 3


def test_integers_wrap_as_in_pytorch(device):
    def calls():
        x = torch.tensor([10, 100, 255], dtype=torch.uint8, device=device)
        results = [
            y for n in (3, 300, -1, 3) for y in (x + n, x > n, x.clone().mul_(n), x * x.new_tensor(n, dtype=int))
        ]
        return [*results, x.clone().fill_(-1), x.clone().add_(x.long() * 3), torch._int_mm(deep[:24], deep.T)]

    deep = torch.full((24, 140_000), 127, dtype=torch.int8, device=device)
    with tilewright.torch.use(include=["add", "gt", "mul", "fill", "_int_mm"], device=device, force=True) as report:
        results = calls()
    assert all(map(torch.equal, results, calls()))
    assert report.served["aten::mul_.Tensor"] == report.served["aten::add.Tensor"] == 4
    assert "K = 140000" in str(report.declined["aten::_int_mm"])


def test_floats_become_the_integers_that_pytorch_makes_of_them(device):
    def calls():
        return x.long(), x.to(torch.uint8), torch.empty_like(x, dtype=torch.int32).copy_(x), x.sum(dtype=torch.int32)

    x = torch.tensor([math.nan, math.inf, -3e9, 3e9, 1e30, -1.5], device=device)
    with tilewright.torch.use(include=["copy_", "_to_copy", "sum"], device=device):
        results = calls()
    assert all(map(torch.equal, results, calls()))
