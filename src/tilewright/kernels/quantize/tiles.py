"""One launch reads matrices once, applies a function to their elements, and quantizes its results into FP8 operands.

Training needs each matrix twice, since wgmma takes FP8 only with K contiguous: as it lies, and transposed. A block
stages a 128 x 128 tile of each result in shared memory, in bfloat16, and then writes every operand from there.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.arrays.quant_format import QuantFormat
from tilewright.kernels.common import ceil_div, divide, pdl_sync
from tilewright.kernels.quantize.rounding import max_lane, quantize_line, reciprocal, scale_for
from tilewright.kernels.reduce.reducers import pairwise, warp_reduce
from tilewright.lang import Tensor, Value, ir
from tilewright.lang.functions import callee
from tilewright.lang.math import maximum, minimum
from tilewright.lang.operators import lanewise
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.trace import current
from tilewright.lang.values import Index, apply, where
from tilewright.runtime.kernel import kernel

TILE = 128
LINE = 16  # A thread stores this many values at once, so an operand's rows are a multiple of it long.
BY_ROWS = QuantFormat("float8_e4m3fn", (1, TILE))
BY_TILES = QuantFormat("float8_e4m3fn", (TILE, TILE))
SCALES_ORDER = 1, 0  # A step of a matmul reads one column of the scales, so that is contiguous.

_CHUNK = 8  # A thread stages this many elements at once.
_CHUNKS_PER_ROW, _LINES_PER_ROW = TILE // _CHUNK, TILE // LINE

_BY_HALVES = """
  u32 high_a = a & 0x7FFF0000, high_b = b & 0x7FFF0000, low_a = a & 0x7FFF, low_b = b & 0x7FFF;
  return (high_a > high_b ? high_a : high_b) | (low_a > low_b ? low_a : low_b);"""
_LARGER = lanewise(
    "larger",
    "larger_magnitudes($0, $1)",
    ir.Helper(
        f"""
TW_FUNCTION u32 larger_magnitudes(u32 a, u32 b) {{
#if __CUDA_ARCH__ >= 860
  asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
#else{_BY_HALVES}
#endif
}}""",
        f"\nTW_FUNCTION u32 larger_magnitudes(u32 a, u32 b) {{{_BY_HALVES}\n}}",
    ),
)


class OperandSpec(NamedTuple):
    """The operand is the function's `results` side by side, or the transpose of that, in `BY_ROWS` or `BY_TILES`.

    With `sums`, it comes with the sum of each 128 elements of its rows, before they are quantized.
    """

    fmt: QuantFormat
    transposed: bool = False
    results: range = range(1)
    sums: bool = False


class TileTraits(NamedTuple):
    """These are compiled in. Without a function, the `inputs` lie under one another and are the one result."""

    operands: tuple[OperandSpec, ...]
    inputs: int
    threads: int
    unroll: int  # A thread has the loads of this many rows in flight.
    blocks_per_sm: int
    pdl: bool


@kernel
def quantize_tiles(traits: TileTraits, function: Callable[..., Any] | None, *values: Any) -> None:
    """`values` are the inputs, and then each operand's values, scales and any sums."""
    inputs, outputs = values[: traits.inputs], iter(values[traits.inputs :])
    rows, columns = inputs[0].shape if function else (sum(x.shape[0] for x in inputs), inputs[0].shape[1])
    current().resident_blocks = traits.blocks_per_sm
    # The L2 cache holds the end of what the previous matmul wrote, and the next one starts at the top.
    index = lang.grid_size() - 1 - lang.block_index()
    tile = _Tile(traits, (rows, columns), divide(index, ceil_div(columns, TILE)))
    pdl_sync(traits.pdl)
    if function is None and len(inputs) > 1:
        start: Index = 0
        for x in inputs:
            end = start + x.shape[0]
            if start < tile.top + TILE and tile.top < end:
                tile.stage(None, [x], (start, end))
            start = end
    else:
        tile.stage(function, inputs, None)
    tile.publish()
    for spec in traits.operands:
        arrays = next(outputs), next(outputs), next(outputs) if spec.sums else None
        for result in spec.results:
            tile.write(spec, result, *arrays)


class _Tile:
    """A block's tile of each result that some operand has, as pairs of bfloat16. It is zero outside the matrix."""

    def __init__(self, traits: TileTraits, shape: tuple[Index, Index], number: tuple[Index, Index]) -> None:
        self._traits, self._shape, self._number = traits, shape, number
        self.top, self.left = number[0] * TILE, number[1] * TILE
        staged = sorted({i for x in traits.operands for i in x.results})
        self._staged = {i: lang.shared(lang.uint32, (TILE, TILE // 2)) for i in staged}
        with_one_scale = sorted({i for x in traits.operands if x.fmt == BY_TILES for i in x.results})
        self._amax = {i: lang.Variable(lang.cast(0, lang.uint32)) for i in with_one_scale}
        self._amax_of_warps = {i: lang.shared(lang.uint32, traits.threads // WARP_SIZE) for i in with_one_scale}

    @lang.function
    def stage(
        self, function: Callable[..., Any] | None, inputs: Sequence[Any], part: tuple[Index, Index] | None
    ) -> None:
        """Stages the results. The inputs may be only a `part` of the rows, and the last part is followed by zeros."""
        (rows, columns), unroll = self._shape, self._traits.unroll
        (start, end), (first, chunk) = part or (0, rows), divide(lang.thread_index(), _CHUNKS_PER_ROW)
        apart, has_columns = self._traits.threads // _CHUNKS_PER_ROW, self.left + chunk * _CHUNK < columns
        # Loads are clamped to the inputs and not masked, so the compiler may hoist those of a broadcast row.
        column = where(has_columns, self.left // _CHUNK + chunk, 0) * _CHUNK
        for base in lang.loop(0, TILE, apart * unroll, unroll=1):
            tops = [base + first + i * apart for i in range(unroll)]
            clamped = [maximum(minimum(self.top + top, end - 1) - start, 0) for top in tops]
            loaded = [[x.load((i, column), _CHUNK) if isinstance(x, Tensor) else x for x in inputs] for i in clamped]
            for top, lines in zip(tops, loaded, strict=True):
                row, results = self.top + top, lines if function is None else _apply(function, lines)
                inside = (row >= start) & (row < end) & has_columns
                is_mine = part and (row >= start) & ((row < end) | (end == rows))
                for i, staged in self._staged.items():
                    pairs = where(inside, results[i].to(lang.bfloat16).bitcast(lang.uint32), 0)
                    staged.store((top, _swizzled(top, chunk)), pairs, mask=is_mine)
                    if i in self._amax:
                        self._amax[i].value = pairwise(_larger, [self._amax[i].value, *pairs])

    def publish(self) -> None:
        """Makes what the threads have staged visible to the block."""
        for i, of_warps in self._amax_of_warps.items():
            amax = warp_reduce(_larger, self._amax[i].value, WARP_SIZE)
            of_warps.store(lang.warp_index(), amax, mask=lang.lane_index() == 0)
        lang.sync_block()

    @lang.function
    def write(self, spec: OperandSpec, result: int, values: Tensor, scales: Tensor, sums: Tensor | None) -> None:
        """Writes a result's tile to an operand. Eight threads share each row of that, and take two rows at a time."""
        (rows, columns), (down, across) = self._shape, self._number
        across += (result - spec.results.start) * divide(columns, TILE)[0]
        outer, inner = (across, down) if spec.transposed else (down, across)
        height = columns - self.left if spec.transposed else rows - self.top
        first, line = divide(lang.thread_index(), _LINES_PER_ROW)
        column = inner * TILE + line * LINE
        if spec.fmt == BY_TILES:
            of_warps = self._amax_of_warps[result]
            amax = pairwise(_larger, list(of_warps.load(0, len(of_warps))))
            scale = scale_for(max_lane(abs(_unpacked([amax]))), spec.fmt)
            scales.store((outer, inner), scale, mask=lang.thread_index() == 0)
        for base in lang.loop(0, TILE, 2 * self._traits.threads // _LINES_PER_ROW, unroll=1):
            top = base + 2 * first
            lines, amax = self._lines(result, spec.transposed, top, line)
            if spec.fmt == BY_ROWS:
                of_rows = scale_for(abs(_unpacked([warp_reduce(_larger, amax, _LINES_PER_ROW)])), spec.fmt)
            for i, x in enumerate(lines):
                row, inside = outer * TILE + top + i, top + i < height
                if spec.fmt == BY_ROWS:
                    scales.store((row, inner), of_rows[i], mask=inside & (line == 0))
                if sums is not None:
                    total = warp_reduce(operator.add, pairwise(operator.add, list(x)), _LINES_PER_ROW)
                    sums.store((row, inner), total, mask=inside & (line == 0))
                inverse = reciprocal(of_rows[i] if spec.fmt == BY_ROWS else scale)
                quantized = quantize_line(x, inverse, spec.fmt, lang.float32)
                values.store((row, column), quantized, mask=inside & (column < values.shape[1]))

    def _lines(self, result: int, transposed: bool, top: Index, line: Index) -> tuple[list[Value], Value]:
        """Reads a line of two neighboring rows of the tile, or of its transpose, and the pair of their amaxes."""
        staged = self._staged[result]
        if transposed:
            chunk, within = divide(top // 2, _CHUNK // 2)
            start = _swizzled(line * LINE, chunk) + within
            pairs = [staged[line * LINE + i, start] for i in range(LINE)]
            elements = list(_unpacked(pairs))
            return [lang.line(elements[i::2]) for i in range(2)], pairwise(_larger, pairs)
        starts = [_swizzled(top, 2 * line + half) for half in range(2)]
        rows = [[x for start in starts for x in staged.load((top + i, start), _CHUNK // 2)] for i in range(2)]
        a, b = (pairwise(_larger, row) for row in rows)
        return list(map(_unpacked, rows)), _larger(a & 0xFFFF | b << 16, a >> 16 | b & 0xFFFF0000)


def _swizzled(row: Index, chunk: Index) -> Index:
    """Returns where a chunk lies in its staged row. The eight threads of a row or a column then meet no conflict."""
    return (chunk ^ chunk >> 3 ^ row >> 4) * (_CHUNK // 2)


def _larger(a: Value, b: Value) -> Value:
    """Takes two pairs of bfloat16, and gives the larger magnitude in each place, or NaN. The signs mean nothing."""
    return apply(_LARGER, lang.uint32, a, b)


def _unpacked(pairs: Iterable[Value]) -> Value:
    """Converts pairs of bfloat16 to a line of float32, in a third fewer instructions than the compiler's way."""
    return lang.line([half for x in pairs for half in (x << 16, x & 0xFFFF0000)]).bitcast(lang.float32)


def _apply(function: Callable[..., Any], lines: list[Any]) -> list[Value]:
    """Returns a line of each result. `tw.math` may approximate, as it does for any result in bfloat16."""

    def elements(x: Value | None) -> list[Any]:
        if x is None or x.lanes == 1:
            return [x if x is None else x.to(lang.float32)] * _CHUNK
        return list(_unpacked(x.bitcast(lang.uint32)) if x.dtype is lang.bfloat16 else x.to(lang.float32))

    current().result_dtype = lang.bfloat16
    returned = [callee(function)(*each) for each in zip(*map(elements, lines), strict=True)]
    current().result_dtype = None
    return [lang.line(x) for x in zip(*(x if isinstance(x, tuple) else (x,) for x in returned), strict=True)]
