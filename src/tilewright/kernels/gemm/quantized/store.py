"""The store that quantizes a product's result."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.arrays.quant_format import QuantFormat
from tilewright.kernels.common import divide
from tilewright.kernels.gemm.epilogue import Epilogue
from tilewright.kernels.quantize.rounding import amax_of, quantize_line, reciprocal, scale_for
from tilewright.kernels.tile.fragments import Fragments
from tilewright.kernels.tile.geometry import WorkTile
from tilewright.kernels.tile.mma.base import TiledMma
from tilewright.kernels.tile.stores import DirectStore
from tilewright.lang import math
from tilewright.lang.values import Index, where

_STACK_WIDTH, _QUAD = 8, 4  # a quad of lanes has two columns each of a stack


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizingStore(DirectStore):
    """Writes 8-bit values, and to `scales` one for each block of a row. Tiles must start on a block."""

    format: QuantFormat
    scales: Any = dataclasses.field(default=None, repr=False, compare=False)  # given while tracing
    aligned: bool = dataclasses.field(default=True, init=False)

    @property
    def width(self) -> int:
        """Of a block."""
        assert self.format.block is not None
        return self.format.block[1]

    def refusal(self, tile: TiledMma, columns: int, dtypes: Sequence[DType]) -> str | None:
        if not tile.asynchronous or columns % self.width:
            return f"it needs a wgmma tile, and output tiles a multiple of {self.width} wide"
        return None

    @lang.function
    def store(self, outputs: Sequence[Any], finisher: Epilogue, place: WorkTile, fragments: Fragments, _: Any) -> None:
        (out,), layout, stacks = outputs, fragments.layout, self.width // _STACK_WIDTH
        (rows, columns), seat = out.shape[-2:], divide(lang.lane_index(), _QUAD)[1]

        @lang.function
        def visit(row: Index, block: Index) -> None:
            results = lang.registers(lang.float32, (layout.stack, stacks * layout.lanes))
            for i in lang.loop(stacks, unroll=stacks):
                (lines,) = finisher.lines(place, fragments, row, block * stacks + i, narrows=False)
                for line, x in enumerate(lines):
                    results.store((line, i * layout.lanes), x)
            left = place.column + block * self.width
            for line in range(layout.stack):
                top = place.row + layout.position(row, 0, line)[0]
                scale = scale_for(self._peak(results[line], columns - left), self.format, self.scales.dtype)
                index = *place.batch, top, divide(left, self.width)[0]
                self.scales.store(index, scale, mask=(top < rows) & (left < columns) & (seat == 0))
                inverse = reciprocal(scale)
                for first in range(0, stacks, _QUAD):
                    x = results.load((line, first * layout.lanes), 8)
                    values = quantize_line(x, inverse, self.format, self.scales.dtype)
                    column = left + (first + seat) * _STACK_WIDTH
                    gathered = _gathered(values.bitcast(lang.uint32), seat).bitcast(out.dtype)
                    out.store((*place.batch, top, column), gathered, mask=(top < rows) & (column < columns))

        layout._replace(columns=layout.columns // stacks).for_each(visit)

    def _peak(self, results: lang.Tensor, inside: Index) -> Any:
        """Of the first `inside` columns of a block, a multiple of 16. Past them an epilogue may give anything."""
        peak = amax_of(results.load(0, 4))
        for first in range(16, self.width, 16):
            peak = math.maximum(peak, where(first < inside, amax_of(results.load(first // _QUAD, 4)), 0.0))
        for mask in (1, 2):
            peak = math.maximum(peak, lang.shuffle_xor(peak, mask))
        return peak


def _gathered(words: lang.Value, seat: Index) -> lang.Value:
    """Each lane of a quad gives its two bytes of four stacks, and gets all eight of the stack that is its `seat`."""
    upper, odd = seat >= 2, seat % 2 == 1
    other = lang.shuffle_xor(where(upper, words[0], words[1]), 2)
    first, second = where(upper, other, words[0]), where(upper, words[1], other)
    low, high = first & 0xFFFF | second << 16, first >> 16 | second & 0xFFFF0000
    other = lang.shuffle_xor(where(odd, low, high), 1)
    evens, odds = where(odd, other, low), where(odd, high, other)
    return lang.line([evens & 0xFFFF | odds << 16, evens >> 16 | odds & 0xFFFF0000])
