"""The suites of matmuls in FP8, in int8 and with quantized weights, beside PyTorch's own and beside bfloat16."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tilewright import driver
from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.arrays.quant_format import WHOLE, QuantFormat
from tilewright.arrays.quantized import Quantized
from tilewright.bench import timing
from tilewright.bench.accuracy import Errors, WrongResultError, check
from tilewright.bench.contest import both_passes, bytes_of, input_sets, runner_of
from tilewright.bench.libraries import Library, PyTorch
from tilewright.bench.results import OURS, Progress, Row
from tilewright.catalog.selection import select
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.ops.matmul.dense import linear
from tilewright.ops.quantize.conversions import quantize

Runners = dict[str, timing.Runner]
SCALED_MM, INT_MM = "torch._scaled_mm", "torch._int_mm"

_ONE, _ROWS, _FINE, _COARSE = (QuantFormat("float8_e4m3fn", x) for x in (None, (1, WHOLE), (1, 128), (128, 128)))
_INT8_ROWS = QuantFormat("int8", (1, WHOLE))
WEIGHT_FORMATS = {
    "int4, groups of 128": QuantFormat("int4", (1, 128)),
    "int4, groups of 128, zero points": QuantFormat("int4", (1, 128), zero_points=True),
    "int8, per channel": QuantFormat("int8", (1, -1)),
    "FP8, per channel": QuantFormat("float8_e4m3fn", (1, -1)),
}
_INT4, *_OTHERS = WEIGHT_FORMATS
_FEW_ROWS = 64  # up to here, reading the weights sets the pace
# A case has a format, a number of rows and a target.
_WEIGHT_CASES = [
    *((_INT4, m, least) for m, least in ((1, 2.2), (16, 2.2), (64, 1.5), (256, None), (2048, None))),
    *((name, 16, None) for name in _OTHERS),
]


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
        raise WrongResultError(f"{label}: the result is wrong; it is not that of the exact matmul")
    kernel = GemmArguments(x.values, w.values.T, result.view(torch.int32))
    yield _raced(library, label, {OURS: ours, INT_MM: peer}, Errors(0.0, 0.0), kernel, 1.25)

    progress(label := _label(library, "row scales, to bfloat16"))
    ours, exact = _runner(library, linear, sets), exact * x.scales * w.scales.T
    errors = check(label, result := ours.result(), exact.bfloat16(), exact)
    yield _raced(library, label, {OURS: ours, INT_MM: peer}, errors, GemmArguments(x, w.mT, result), 1.25)


def quantized_sets(library: PyTorch, label: str, x_format: QuantFormat, w_format: QuantFormat) -> timing.InputSets:
    """Returns activations and weights as `quantize` lays them out."""
    m, n, k = shape_of(library)

    def make() -> tuple[Any, ...]:
        return quantize(library.normal(m, k), x_format), quantize(library.normal(n, k, scale=k**-0.5), w_format)

    return input_sets(library, label, make)


def scaled_mm_sets(sets: timing.InputSets) -> list[tuple[Any, ...]]:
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
    errors = check(
        label,
        result := runners[OURS].result(),
        runners[SCALED_MM].result(),
        widened(library, x) @ widened(library, w).T,
    )
    return _raced(library, label, runners, errors, GemmArguments(x, w.mT, result), case.least)


def _whole_row(library: PyTorch, label: str) -> Row:
    """The error is that of the matmul of the quantized values, beside the peer's on the same values in bfloat16."""
    m, n, k = shape_of(library)
    plain = input_sets(library, label, lambda: (library.normal(m, k), library.normal(n, k, scale=k**-0.5)))
    sets = [(x, quantize(w, _COARSE)) for x, w in plain]
    ours = _runner(library, lambda x, w: linear(quantize(x, _FINE), w), sets)
    runners = {OURS: ours, library.blas_name: _runner(library, lambda x, w: x @ w.T, plain)}
    x, w = quantize(sets[-1][0], _FINE), sets[-1][1]
    left, right = widened(library, x), widened(library, w).T
    errors = check(label, result := ours.result(), left.bfloat16() @ right.bfloat16(), left @ right)
    return _raced(library, label, runners, errors, GemmArguments(x, w.mT, result), 1.60)


def _raced(
    library: PyTorch, label: str, runners: Runners, errors: Errors, args: GemmArguments, least: float | None
) -> Row:
    row = Row(label, timing.race(runners), errors, kernel=select(args).metadata.name)
    return row.rated(2 * args.m * args.n * args.k).aiming_at(least if library.on_gpu else None)


def _runner(library: PyTorch, function: Callable[..., Any], sets: Any) -> timing.Runner:
    """A runner spoils its result with NaN before it is checked, so integers are passed off as floats."""
    torch = library.torch

    def contestant(*inputs: Any) -> Any:
        return result.view(torch.float32) if (result := function(*inputs)).dtype is torch.int32 else result

    return runner_of(library, contestant, sets)


def _label(library: Library, name: str) -> str:
    return f"{name}, {' x '.join(map(str, shape_of(library)))}"


def _capability(library: Library) -> tuple[int, int]:
    """The host counts as the first GPU that has FP8."""
    return driver.Device(0).compute_capability if library.on_gpu else (8, 9)


def weights(library: Library, progress: Progress) -> Iterator[Row]:
    """The activations have 16 bits, and the peer is given the weights dequantized."""
    n, k = (14336, 4096) if library.on_gpu else (128, 256)
    for name, m, least in _WEIGHT_CASES if library.on_gpu else [(name, 4, None) for name in WEIGHT_FORMATS]:
        progress(case := f"{m} x {n} x {k}, {name}")
        yield _weights_row(library, case, WEIGHT_FORMATS[name], m, n, k).aiming_at(least)
    for m in (16, 4096) if library.on_gpu and isinstance(library, PyTorch) else ():
        progress(case := f"{m} x {n} x {k}, {_INT4}, both passes")
        yield _both_passes_row(library, case, WEIGHT_FORMATS[_INT4], m, n, k)


def _weight_sets(library: Library, case: str, fmt: QuantFormat, m: int, n: int, k: int) -> timing.InputSets:
    """Each has the activations, the quantized weights, and those dequantized."""

    def make() -> tuple[Any, ...]:
        q = quantize(library.normal(n, k, scale=k**-0.5), fmt)
        return library.normal(m, k), q, library.copy(library.unwritten(n, k), widened(library, q))

    return input_sets(library, case, make, read=2)  # The quantized weights must exceed L2 by themselves.


def _both_passes_row(library: Any, case: str, fmt: QuantFormat, m: int, n: int, k: int) -> Row:
    """Only the activations have a gradient."""
    sets = [(*inputs, library.normal(m, n)) for inputs in _weight_sets(library, case, fmt, m, n, k)]
    contestants = {OURS: lambda x, q, _: linear(x, q), library.blas_name: lambda x, _, dense: x @ dense.T}
    runners = {name: runner_of(library, both_passes(library, x, 1), sets) for name, x in contestants.items()}
    (_, q, _, gradient), (ours, theirs) = sets[-1], (runner.result()[1] for runner in runners.values())
    errors = check(case, ours, theirs, library.widen(gradient) @ widened(library, q))
    return Row(case, timing.race(runners), errors).rated(4 * m * n * k)


def _weights_row(library: Library, case: str, fmt: QuantFormat, m: int, n: int, k: int) -> Row:
    sets = _weight_sets(library, case, fmt, m, n, k)
    runners = {
        OURS: runner_of(library, lambda x, q, _: linear(x, q), sets),
        library.blas_name: runner_of(library, lambda x, _, dense: x @ dense.T, sets),
    }
    (x, q, _), (ours, theirs) = sets[-1], (runner.result() for runner in runners.values())
    errors = check(case, ours, theirs, library.widen(x) @ widened(library, q).T)
    row = Row(case, timing.race(runners), errors, kernel=select(GemmArguments(x, q.mT, ours)).metadata.name)
    return row.rated(2 * m * n * k, bytes_of(x, q, ours) if m <= _FEW_ROWS else None)


def widened(library: Library, q: Quantized) -> Any:
    """Dequantizes a matrix to float64 by the library's arithmetic. The blocks divide its sizes."""
    numbers = library.widen(library.unwritten(*q.shape))
    if q.format.dtype == "int4":
        numbers[:, ::2], numbers[:, 1::2] = q.values % 16, q.values // 16
        numbers = numbers if q.format.zero_points else (numbers + 8) % 16 - 8
    else:
        numbers[...] = q.values
    down, across = q.scales.shape or (1, 1)
    blocks = numbers.reshape(down, q.shape[0] // down, across, -1)
    if q.zero_points is not None:
        blocks = blocks - q.zero_points.reshape(down, 1, across, 1)
    return (blocks * q.scales.reshape(down, 1, across, 1)).reshape(q.shape)
