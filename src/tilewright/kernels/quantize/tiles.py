"""One launch reads matrices once, applies a function to their elements, and quantizes its results into FP8 operands.

Training needs each matrix twice, since wgmma takes FP8 only with K contiguous: as it lies, and transposed. A block
stages a 128 x 128 tile of each result in shared memory, in bfloat16, and then writes every operand from there.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.arrays.quant_format import QuantFormat
from tilewright.kernels.common import ceil_div, divide, pdl_sync
from tilewright.kernels.quantize.rounding import max_lane, quantize_line, reciprocal, scale_for
from tilewright.kernels.reduce.reducers import pairwise, warp_reduce
from tilewright.lang import Tensor, Value
from tilewright.lang.functions import callee
from tilewright.lang.math import maximum, minimum
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.trace import current
from tilewright.lang.values import Index, where
from tilewright.runtime.kernel import kernel

TILE = 128
LINE = 16  # A thread stores this many values at once, so an operand's rows are a multiple of it long.
BY_ROWS = QuantFormat("float8_e4m3fn", (1, TILE))
BY_TILES = QuantFormat("float8_e4m3fn", (TILE, TILE))
SCALES_ORDER = 1, 0  # A step of a matmul reads one column of the scales, so that is contiguous.

_CHUNK = 8  # A thread stages this many elements at once.
_CHUNKS_PER_ROW, _LINES_PER_ROW = TILE // _CHUNK, TILE // LINE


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
    backwards: bool


@kernel
def quantize_tiles(traits: TileTraits, function: Callable[..., Any] | None, *values: Any) -> None:
    """`values` are the inputs, and then each operand's values, scales and any sums."""
    inputs, outputs = values[: traits.inputs], iter(values[traits.inputs :])
    rows, columns = inputs[0].shape if function else (sum(x.shape[0] for x in inputs), inputs[0].shape[1])
    current().resident_blocks = traits.blocks_per_sm
    index = lang.grid_size() - 1 - lang.block_index() if traits.backwards else lang.block_index()
    tile = _Tile(traits, (rows, columns), divide(index, ceil_div(columns, TILE)))
    pdl_sync(traits.pdl)
    if function is None:
        start: Index = 0
        for x in inputs:
            end = start + x.shape[0]
            if len(inputs) == 1 or (start < tile.top + TILE and tile.top < end):
                tile.stage(lambda x: x, [x], start, end)
            start = end
    else:
        tile.stage(function, inputs, 0, rows)
    tile.publish()
    for spec in traits.operands:
        arrays = next(outputs), next(outputs), next(outputs) if spec.sums else None
        for result in spec.results:
            tile.write(spec, result, *arrays)


class _Tile:
    """A block's tile of each result that some operand has. It is zero outside the matrix."""

    def __init__(self, traits: TileTraits, shape: tuple[Index, Index], number: tuple[Index, Index]) -> None:
        self._traits, self._shape, self._number = traits, shape, number
        self.top, self.left = number[0] * TILE, number[1] * TILE
        staged = sorted({i for x in traits.operands for i in x.results})
        self._staged = {i: lang.shared(lang.bfloat16, (TILE, TILE)) for i in staged}
        with_one_scale = sorted({i for x in traits.operands if x.fmt == BY_TILES for i in x.results})
        self._amax = {i: lang.Variable(0.0) for i in with_one_scale}
        self._amax_of_warps = {i: lang.shared(lang.float32, traits.threads // WARP_SIZE) for i in with_one_scale}

    @lang.function
    def stage(self, function: Callable[..., Any], inputs: Sequence[Any], start: Index, end: Index) -> None:
        """Stages the results' rows from `start` to `end`, and zeros after the last of all."""
        (rows, columns), unroll = self._shape, self._traits.unroll
        first, chunk = divide(lang.thread_index(), _CHUNKS_PER_ROW)
        apart, column = self._traits.threads // _CHUNKS_PER_ROW, self.left + chunk * _CHUNK
        # Loads are clamped to the inputs and not masked, so the compiler may hoist those of a broadcast row.
        within = where(column < columns, column, 0)
        for base in lang.loop(0, TILE, apart * unroll, unroll=1):
            tops = [base + first + i * apart for i in range(unroll)]
            clamped = [maximum(minimum(self.top + top, end - 1) - start, 0) for top in tops]
            loaded = [[_load(x, row, within) for x in inputs] for row in clamped]
            for top, lines in zip(tops, loaded, strict=True):
                row, results = self.top + top, _apply(function, lines)
                inside = (row < end) & (column < columns)
                is_mine = (row >= start) & ((row < end) | (end == rows))
                for i, staged in self._staged.items():
                    words = where(inside, results[i].to(lang.bfloat16).bitcast(lang.uint32), 0)
                    staged.store((top, _swizzled(top, chunk)), words.bitcast(lang.bfloat16), mask=is_mine)
                    if i in self._amax:
                        amax = max_lane(abs(results[i].to(lang.float32)))
                        self._amax[i].value = maximum(self._amax[i].value, where(inside & is_mine, amax, 0.0))

    def publish(self) -> None:
        """Makes what the threads have staged visible to the block."""
        for i, of_warps in self._amax_of_warps.items():
            amax = warp_reduce(maximum, self._amax[i].value, WARP_SIZE).to(lang.bfloat16)
            of_warps.store(lang.warp_index(), amax, mask=lang.lane_index() == 0)
        lang.sync_block()

    @lang.function
    def write(self, spec: OperandSpec, result: int, values: Tensor, scales: Tensor, sums: Tensor | None) -> None:
        """Writes a result's tile to an operand. Eight threads share each row of that, and take two rows at a time."""
        (rows, columns), (down, across) = self._shape, self._number
        place = result - spec.results.start
        across += place * divide(columns, TILE)[0]
        (outer, inner), height = ((across, down), columns) if spec.transposed else ((down, across), rows)
        height -= self.left if spec.transposed else self.top
        first, line = divide(lang.thread_index(), _LINES_PER_ROW)
        column = inner * TILE + line * LINE
        if spec.fmt == BY_TILES:
            of_warps = self._amax_of_warps[result]
            scale = scale_for(max_lane(of_warps.load(0, len(of_warps))), spec.fmt)
            scales.store((outer, inner), scale, mask=lang.thread_index() == 0)
        for base in lang.loop(0, TILE, 2 * self._traits.threads // _LINES_PER_ROW, unroll=1):
            top = base + 2 * first
            lines = self._lines(result, spec.transposed, top, line)
            if spec.fmt == BY_ROWS:
                factors = [scale_for(warp_reduce(maximum, max_lane(abs(x)), _LINES_PER_ROW), spec.fmt) for x in lines]
            for i, x in enumerate(lines):
                row, inside = outer * TILE + top + i, top + i < height
                if spec.fmt == BY_ROWS:
                    scales.store((row, inner), factors[i], mask=inside & (line == 0))
                if sums is not None:
                    total = warp_reduce(operator.add, pairwise(operator.add, list(x)), _LINES_PER_ROW)
                    sums.store((row, inner), total, mask=inside & (line == 0))
                inverse = reciprocal(factors[i] if spec.fmt == BY_ROWS else scale)
                quantized = quantize_line(x, inverse, spec.fmt, lang.float32)
                values.store((row, column), quantized, mask=inside & (column < values.shape[1]))

    def _lines(self, result: int, transposed: bool, top: Index, line: Index) -> list[Value]:
        """Reads one line of each of two neighboring rows of the tile, or of its transpose."""
        staged = self._staged[result]
        if transposed:
            chunk, within = divide(top, _CHUNK)
            start = _swizzled(line * LINE, chunk) + within
            pairs = [staged.load((line * LINE + i, start), 2).to(lang.float32) for i in range(LINE)]
            return [lang.line([pair[i] for pair in pairs]) for i in range(2)]
        starts = [_swizzled(top, 2 * line + half) for half in range(2)]
        chunks = [[staged.load((top + i, start), _CHUNK).to(lang.float32) for start in starts] for i in range(2)]
        return [lang.line([*left, *right]) for left, right in chunks]


def _swizzled(row: Index, chunk: Index) -> Index:
    """Returns where a chunk lies in its staged row. The eight threads of a row or a column then meet no conflict."""
    return (chunk ^ chunk >> 3 ^ row >> 4) * _CHUNK


def _load(x: Any, row: Index, column: Index) -> list[Any]:
    return list(x.load((row, column), _CHUNK)) if isinstance(x, Tensor) else [x] * _CHUNK


def _apply(function: Callable[..., Any], lines: list[list[Any]]) -> list[Value]:
    """Returns a line of each result. `tw.math` may approximate, as it does for any result in bfloat16."""
    current().result_dtype = lang.bfloat16
    widened = [[x.to(lang.float32) if isinstance(x, Value) else x for x in line] for line in lines]
    returned = [callee(function)(*elements) for elements in zip(*widened, strict=True)]
    current().result_dtype = None
    return [lang.line(x) for x in zip(*(x if isinstance(x, tuple) else (x,) for x in returned), strict=True)]
