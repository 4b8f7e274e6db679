"""The suites of FP8 and int8 matmuls, beside `torch._scaled_mm`, `torch._int_mm` and bfloat16."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tilewright import driver
from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.arrays.quant_format import WHOLE, QuantFormat
from tilewright.arrays.quantized import Quantized
from tilewright.bench import timing
from tilewright.bench.accuracy import Errors, WrongResultError, check
from tilewright.bench.contest import input_sets, runner_of
from tilewright.bench.libraries import Library, PyTorch
from tilewright.bench.results import OURS, Progress, Row, Target
from tilewright.catalog.selection import select
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.ops.matmul.dense import linear
from tilewright.ops.quantize.conversions import quantize

SCALED_MM, INT_MM = "torch._scaled_mm", "torch._int_mm"

_ONE, _ROWS, _FINE, _COARSE = (QuantFormat("float8_e4m3fn", x) for x in (None, (1, WHOLE), (1, 128), (128, 128)))
_INT8_ROWS = QuantFormat("int8", (1, WHOLE))


class Case(NamedTuple):
    """The formats of the activations and the weights, and the least speed beside the peer."""

    name: str
    x_format: QuantFormat
    w_format: QuantFormat
    least: float | None = None


FP8_CASES = (
    Case("block scales", _FINE, _COARSE, 1.10),
    Case("row scales", _ROWS, _ROWS, 1.00),
    Case("one scale", _ONE, _ONE),
)


def shape_of(library: Library) -> tuple[int, int, int]:
    """Returns M, N and K."""
    return (4096, 7168, 8192) if library.on_gpu else (64, 128, 512)


def fp8(library: Library, progress: Progress) -> Iterator[Row]:
    """Without a GPU, PyTorch has only the matmul with one scale. On one that is not Hopper it lacks some too."""
    assert isinstance(library, PyTorch)
    library, on_hopper = PyTorch(library.device, "bfloat16"), _capability(library) == (9, 0)
    for case in FP8_CASES:
        if on_hopper or (case.x_format is _ONE and _capability(library) >= (8, 9)):
            progress(label := _label(library, case.name))
            yield _scaled_row(library, label, case)
    progress(label := _label(library, "bfloat16 in and out, block scales"))
    yield _whole_row(library, label)


def int8(library: Library, progress: Progress) -> Iterator[Row]:
    """PyTorch's matmul gives int32 in both cases, and so has less to do in the second."""
    assert isinstance(library, PyTorch)
    library, torch = PyTorch(library.device, "bfloat16"), library.torch
    progress(label := _label(library, "to int32"))
    sets = quantized_sets(library, label, _INT8_ROWS, _INT8_ROWS)
    peer = _runner(library, lambda x, w: private.int_mm(x.values, w.values.T), sets)
    ours = _runner(library, lambda x, w: linear(x.values, w.values), sets)
    x, w = sets[-1]
    exact = x.values.double() @ w.values.double().T
    if not torch.equal((result := ours.result()).view(torch.int32).double(), exact):
        raise WrongResultError(f"{label}: the result is wrong; it is not the exact product")
    kernel = GemmArguments(x.values, w.values.T, result.view(torch.int32))
    yield _raced(library, label, {OURS: ours, INT_MM: peer}, Errors(0.0, 0.0), kernel, 1.25)

    progress(label := _label(library, "row scales, to bfloat16"))
    ours, exact = _runner(library, linear, sets), exact * x.scales * w.scales.T
    errors = check(label, result := ours.result(), exact.bfloat16(), exact)
    yield _raced(library, label, {OURS: ours, INT_MM: peer}, errors, GemmArguments(x, w.mT, result), 1.25)


def quantized_sets(library: PyTorch, label: str, x_format: QuantFormat, w_format: QuantFormat) -> list[tuple[Any, Any]]:
    """Returns activations and weights as `quantize` lays them out."""
    m, n, k = shape_of(library)

    def make() -> tuple[Any, ...]:
        x, w = quantize(library.normal(m, k), x_format), quantize(library.normal(n, k, scale=k**-0.5), w_format)
        return x.values, x.scales, w.values, w.scales

    return [(Quantized(x, s, x_format), Quantized(w, t, w_format)) for x, s, w, t in input_sets(library, label, make)]


def scaled_mm_sets(sets: list[tuple[Any, Any]]) -> list[tuple[Any, ...]]:
    """Returns the sets as `torch._scaled_mm` takes them, which is with 1 x 128 scales along M."""
    return [
        (x.values, w.values.T, x.scales.T.contiguous().T if x.format == _FINE else x.scales, w.mT.scales)
        for x, w in sets
    ]


def _scaled_row(library: PyTorch, label: str, case: Case) -> Row:
    torch, sets = library.torch, quantized_sets(library, label, case.x_format, case.w_format)
    peer = functools.partial(private.scaled_mm, out_dtype=torch.bfloat16)
    runners = {OURS: _runner(library, linear, sets), SCALED_MM: _runner(library, peer, scaled_mm_sets(sets))}
    x, w = sets[-1]
    errors = check(label, result := runners[OURS].result(), runners[SCALED_MM].result(), _widened(x) @ _widened(w).T)
    return _raced(library, label, runners, errors, GemmArguments(x, w.mT, result), case.least)


def _whole_row(library: PyTorch, label: str) -> Row:
    """The error is that of the product of the quantized values, beside the peer's on the same values in bfloat16."""
    m, n, k = shape_of(library)
    plain = input_sets(library, label, lambda: (library.normal(m, k), library.normal(n, k, scale=k**-0.5)))
    sets = [(x, quantize(w, _COARSE)) for x, w in plain]
    ours = _runner(library, lambda x, w: linear(quantize(x, _FINE), w), sets)
    runners = {OURS: ours, library.blas_name: _runner(library, lambda x, w: x @ w.T, plain)}
    x, w = quantize(sets[-1][0], _FINE), sets[-1][1]
    left, right = _widened(x), _widened(w).T
    errors = check(label, result := ours.result(), left.bfloat16() @ right.bfloat16(), left @ right)
    return _raced(library, label, runners, errors, GemmArguments(x, w.mT, result), 1.60)


def _raced(library: PyTorch, label: str, runners: Any, errors: Errors, args: GemmArguments, least: float | None) -> Row:
    microseconds, peer = timing.race(runners), list(runners)[1]
    target = Target.of_speed(microseconds, peer, least) if least and library.on_gpu else None
    rate = 2 * args.m * args.n * args.k / microseconds[OURS] * 1e6
    return Row(label, microseconds, errors, rate, target=target, kernel=select(args).metadata.name)


def _runner(library: PyTorch, function: Callable[..., Any], sets: Any) -> timing.Runner:
    """A runner spoils its result with NaN before it is checked, so integers are passed off as floats."""
    torch = library.torch

    def contestant(*inputs: Any) -> Any:
        return result.view(torch.float32) if (result := function(*inputs)).dtype is torch.int32 else result

    return runner_of(library, contestant, sets)


def _widened(q: Quantized) -> Any:
    """Dequantizes to float64 by PyTorch's arithmetic. The blocks divide the sizes."""
    scales = q.scales.double()
    for axis, step in enumerate(q.format.block or ()):
        scales = scales.repeat_interleave(step, axis) if step > 1 else scales
    return q.values.double() * scales


def _label(library: Library, name: str) -> str:
    return f"{name}, {' x '.join(map(str, shape_of(library)))}"


def _capability(library: Library) -> tuple[int, int]:
    """The host counts as the first GPU that has FP8."""
    return driver.Device(0).compute_capability if library.on_gpu else (8, 9)
