"""The suite of matmuls with 16-bit activations and quantized weights, beside the library's on dequantized ones."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from tilewright import driver
from tilewright.arrays.quant_format import QuantFormat
from tilewright.arrays.quantized import Quantized
from tilewright.bench import timing
from tilewright.bench.accuracy import check
from tilewright.bench.contest import runner_of
from tilewright.bench.libraries import Library
from tilewright.bench.results import OURS, Progress, Row, Target
from tilewright.catalog.selection import select
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.ops.matmul.dense import linear
from tilewright.ops.quantize.conversions import quantize

_FORMATS = {
    "int4, groups of 128": QuantFormat("int4", (1, 128)),
    "int4, groups of 128, zero points": QuantFormat("int4", (1, 128), zero_points=True),
    "int8, per channel": QuantFormat("int8", (1, -1)),
    "FP8, per channel": QuantFormat("float8_e4m3fn", (1, -1)),
}
_INT4, *_OTHERS = _FORMATS
_FEW_ROWS = 64  # up to here, reading the weights sets the pace
# A case has a format, a number of rows and a target.
_CASES = [
    *((_INT4, m, least) for m, least in ((1, 2.2), (16, 2.2), (64, 1.5), (256, None), (2048, None))),
    *((name, 16, None) for name in _OTHERS),
]


def weights(library: Library, progress: Progress) -> Iterator[Row]:
    n, k = (14336, 4096) if library.on_gpu else (128, 256)
    for name, m, least in _CASES if library.on_gpu else [(name, 4, None) for name in _FORMATS]:
        progress(case := f"{m} x {n} x {k}, {name}")
        row = _measure(library, case, _FORMATS[name], m, n, k)
        yield replace(row, target=Target.of_speed(row.microseconds, library.blas_name, least)) if least else row


def _measure(library: Library, case: str, fmt: QuantFormat, m: int, n: int, k: int) -> Row:
    def make() -> tuple[Any, ...]:
        q = quantize(library.normal(n, k, scale=k**-0.5), fmt)
        return library.normal(m, k), q, library.copy(library.unwritten(n, k), _widened(library, q))

    library.seed(case)
    x, q, _ = last = make()
    nbytes = sum(array.nbytes for array in (x, q.values, q.scales, q.zero_points) if array is not None)
    # The quantized weights must exceed L2 by themselves.
    count = timing.sets_to_exceed(driver.Device(0).l2_bytes, nbytes) if library.on_gpu else 2
    sets = [*(make() for _ in range(count - 1)), last]
    runners = {
        OURS: runner_of(library, lambda x, q, _: linear(x, q), sets),
        library.blas_name: runner_of(library, lambda x, _, dense: x @ dense.T, sets),
    }
    ours, theirs = (runner.result() for runner in runners.values())
    errors = check(case, ours, theirs, library.widen(x) @ _widened(library, q).T)
    row = Row(case, timing.race(runners), errors, kernel=select(GemmArguments(x, q.mT, ours), None).metadata.name)
    seconds = row.microseconds[OURS] / 1e6
    if m <= _FEW_ROWS:
        return replace(row, bytes_per_second=(nbytes + ours.nbytes) / seconds)
    return replace(row, flops_per_second=2 * m * n * k / seconds)


def _widened(library: Library, q: Quantized) -> Any:
    """Dequantizes to float64 by the library's arithmetic. The blocks lie within rows, and divide them."""
    numbers = library.widen(library.unwritten(*q.shape))
    if q.format.dtype == "int4":
        numbers[:, ::2], numbers[:, 1::2] = q.values % 16, q.values // 16
        numbers = numbers if q.format.zero_points else (numbers + 8) % 16 - 8
    else:
        numbers[...] = q.values
    blocks = numbers.reshape(*q.scales.shape, -1)
    if q.zero_points is not None:
        blocks = blocks - q.zero_points[..., None]
    return (blocks * q.scales[..., None]).reshape(q.shape)
