"""The store that quantizes a matmul's result."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.arrays.quant_format import QuantFormat
from tilewright.kernels.common import divide
from tilewright.kernels.quantize.rounding import amax_of, quantize_line, reciprocal, scale_for
from tilewright.kernels.reduce.reducers import warp_reduce
from tilewright.kernels.tile.mma.base import FRAGMENT_WIDTH, QUAD, TiledMma
from tilewright.kernels.tile.stores import DirectStore, Results, Staging
from tilewright.lang import math
from tilewright.lang.values import Index, where


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizingStore(DirectStore):
    """Writes 8-bit values, and to `scales` one for each block of a row. Tiles must start on a block."""

    format: QuantFormat
    scales: Any = dataclasses.field(default=None, repr=False, compare=False)  # It is given while tracing.
    aligned: bool = dataclasses.field(default=True, init=False)
    takes_float32 = True

    @property
    def width(self) -> int:
        """The width of a block."""
        assert self.format.block is not None
        return self.format.block[1]

    def refusal(self, mma: TiledMma, columns: int, dtypes: Sequence[DType]) -> str | None:
        if not mma.asynchronous or columns % self.width:
            return f"it needs a wgmma tile, and output tiles a multiple of {self.width} wide"
        return None

    @lang.function
    def store(self, outputs: Sequence[Any], results: Results, staging: Staging | None = None) -> None:
        (out,), layout, per_block = outputs, results.layout, self.width // FRAGMENT_WIDTH
        (rows, columns), quad_lane = out.shape[-2:], divide(lang.lane_index(), QUAD)[1]

        @lang.function
        def visit(row: Index, block: Index) -> None:
            values = lang.registers(lang.float32, (layout.lines, per_block * layout.lanes))
            for i in lang.loop(per_block, unroll=per_block):
                (lines,) = results.lines(row, block * per_block + i)
                for line, x in enumerate(lines):
                    values.store((line, i * layout.lanes), x)
            left = results.column + block * self.width
            for line in range(layout.lines):
                top = results.row + layout.position(row, 0, line)[0]
                scale = scale_for(self._amax(values[line], columns - left), self.format, self.scales.dtype)
                index = *results.batch, top, divide(left, self.width)[0]
                self.scales.store(index, scale, mask=(top < rows) & (left < columns) & (quad_lane == 0))
                inverse = reciprocal(scale)
                for first in range(0, per_block, QUAD):
                    x = values.load((line, first * layout.lanes), 8)
                    quantized = quantize_line(x, inverse, self.format, self.scales.dtype)
                    column = left + (first + quad_lane) * FRAGMENT_WIDTH
                    gathered = _gathered(quantized.bitcast(lang.uint32), quad_lane).bitcast(out.dtype)
                    out.store((*results.batch, top, column), gathered, mask=(top < rows) & (column < columns))

        layout._replace(columns=layout.columns // per_block).for_each(visit)

    def _amax(self, values: lang.Tensor, inside: Index) -> lang.Value:
        """Returns the amax of a block's first `inside` columns, a multiple of 16. The rest may hold anything."""
        amax = amax_of(values.load(0, 4))
        for first in range(16, self.width, 16):
            amax = math.maximum(amax, where(first < inside, amax_of(values.load(first // QUAD, 4)), 0.0))
        return warp_reduce(math.maximum, amax, QUAD)


def _gathered(words: lang.Value, quad_lane: Index) -> lang.Value:
    """Each lane of a quad gives its two bytes of four fragments, and gets all eight of one of them."""
    upper, odd = quad_lane >= 2, quad_lane % 2 == 1
    other = lang.shuffle_xor(where(upper, words[0], words[1]), 2)
    first, second = where(upper, other, words[0]), where(upper, words[1], other)
    low, high = first & 0xFFFF | second << 16, first >> 16 | second & 0xFFFF0000
    other = lang.shuffle_xor(where(odd, low, high), 1)
    evens, odds = where(odd, other, low), where(odd, high, other)
    return lang.line([evens & 0xFFFF | odds << 16, evens >> 16 | odds & 0xFFFF0000])
