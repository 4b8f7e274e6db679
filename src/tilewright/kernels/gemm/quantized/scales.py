"""Scales as a matmul's kernel sees them, the reader that applies an operand's, and the store that makes a result's."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.arrays.quant_format import QuantFormat
from tilewright.kernels.common import divide, pinned
from tilewright.kernels.gemm.epilogue import UNGATED, Gating
from tilewright.kernels.gemm.quantized.arguments import Coding
from tilewright.kernels.gemm.schedulers import WorkTile
from tilewright.kernels.quantize.rounding import max_lane, quantize_line, reciprocal, scale_for
from tilewright.kernels.reduce.reducers import warp_reduce
from tilewright.kernels.tile.loaders import Reader
from tilewright.kernels.tile.mma.base import FRAGMENT_WIDTH, QUAD, TiledMma
from tilewright.kernels.tile.readers import read_line, require_scales
from tilewright.kernels.tile.stores import DirectStore, Results, Staging, TmaStore
from tilewright.lang import math
from tilewright.lang.math import minimum
from tilewright.lang.values import Index, multiple_of, where

_LOAD = "{{.reg .pred p; setp.ne.b32 p, %2, 0; mov.b{0} %0, 0; @p ld.global.b{0} %0, [%1];}}"


class Scales:
    """A tensor of (..., outer blocks, K blocks), with a scale for each `block` of (outer, K) of an operand.

    `zero_points` has the same shape. It is for the components that unpack the values.
    """

    gating: Gating = UNGATED
    _sizes: tuple[int, Index] = 0, 0  # The gating needs the width of a tile, and that of the result.

    def __init__(self, tensor: lang.Tensor, block: tuple[int, int], zero_points: lang.Tensor | None = None) -> None:
        require_scales(tensor, block)
        self.tensor, self.block, self.zero_points = tensor, block, zero_points

    def under(self, gating: Gating, tile_n: int, n: Index) -> Self:
        """Returns the scales of B, indexed by its columns in the order that the tiles hold them."""
        scales = copy.copy(self)
        scales.gating, scales._sizes = gating, (tile_n, n)
        return scales

    def index(self, work: WorkTile, outer: Index, k: Index) -> tuple[Any, ...]:
        """Returns where an element's scale is. Outside the operand, it may be outside the tensor."""
        outer = self.gating.source_column(outer, *self._sizes)
        return *work.batch, divide(outer, self.block[0])[0], divide(k, self.block[1])[0]

    def of(self, work: WorkTile, outer: Index, k: Index) -> lang.Value:
        """Loads the scale of one element, or zero outside the operand."""
        return read_line(self.tensor, self.index(work, outer, k), 1).to(lang.float32)

    def row(self, work: WorkTile, outer: Index) -> Callable[[Index], lang.Value]:
        """Returns `of` as a function of K, whose loads take only an add. Past the outer axis it gives the last row's.

        The compiler would work each address out anew, and its wide multiplies hold up the promotions beside them.
        """
        *batch, row, _ = self.index(work, outer, 0)
        scales = self.tensor[(*batch, minimum(row, self.tensor.shape[-2] - 1))]
        dtype, start = scales.dtype, pinned(scales.address_to_read())
        word, text = (lang.uint32, _LOAD.format(32)) if dtype.bits == 32 else (lang.uint16, _LOAD.format(16))

        def at(k: Index) -> lang.Value:
            step = divide(k, self.block[1])[0]
            inside = step < scales.shape[0]
            offset = lang.cast(step * scales.strides[0], lang.int64) * dtype.itemsize
            address = start + pinned(where(inside, offset, 0)).to(lang.uint64)  # The choice keeps the add apart.
            bits = lang.ptx(
                text,
                address,
                inside.to(lang.int32),
                returns=word,
                host=lambda *_: scales.load(step, mask=inside).bitcast(word),
            )
            return lang.cast(bits.bitcast(dtype), lang.float32)

        return at

    def shared_by(self, lanes: int) -> bool:
        """Returns whether an aligned line along the outer axis has one scale."""
        return not self.gating.moves_columns and self.block[0] % lanes == 0


ScalePair = tuple[Scales | None, Scales | None]  # These are the scales of A and of B.


class _Loaded(NamedTuple):
    """Each field has an item for each lane, or is empty if it does not apply. `halves` says which nibble to take."""

    stored: Sequence[lang.Value]
    halves: Sequence[Index]
    zero_points: Sequence[lang.Value]
    scales: Sequence[lang.Value]
    inside: Sequence[Any]


class DequantizingReader(Reader):
    """Unpacks values and subtracts their zero points. If it `multiplies`, it applies their scales too.

    It serves synchronous strategies, and gives float32.
    """

    def __init__(
        self, values: lang.Tensor, k_major: bool, coding: Coding, scales: Scales | None, multiplies: bool
    ) -> None:
        self._take_shape(values, k_major)
        self._values, self._packed, self._scales, self._multiplies = values, coding.packed, scales, multiplies
        if coding.packed == "k":
            self.k = 2 * self.k - coding.odd
        elif coding.packed:
            self.outer = 2 * self.outer - coding.odd

    def read(self, spot: Any, k: Index, lanes: int) -> Any:
        batch, outer, first = spot
        k = first + k
        positions = [(outer, k + i) if self.k_major else (outer + i, k) for i in range(lanes)]
        stored, halves = self._stored(batch, positions)
        zero_points = scales = []
        if (given := self._scales) is not None:
            if given.zero_points is not None:
                zero_points = self._of_blocks(given.zero_points, given.block, batch, positions)
            if self._multiplies:
                scales = self._of_blocks(given.tensor, given.block, batch, positions)
        return _Loaded(stored, halves, zero_points, scales, [k < self.k for _, k in positions])

    def decode(self, loaded: Any) -> lang.Value:
        stored, halves, zero_points, scales, inside = loaded
        if halves:
            stored = [x.to(lang.int32) >> 4 * half & 15 for x, half in zip(stored, halves, strict=True)]
            stored = [x - zero_points[i].to(lang.int32) if zero_points else (x ^ 8) - 8 for i, x in enumerate(stored)]
        numbers = [x.to(lang.float32) * scales[i] if scales else x.to(lang.float32) for i, x in enumerate(stored)]
        # Past K there may be half a byte of anything, a zero point or an infinite scale.
        return lang.line([where(mask, x, 0) for x, mask in zip(numbers, inside, strict=True)], lang.float32)

    def _stored(self, batch: Sequence[Index], positions: list[tuple[Index, Index]]) -> tuple[list[Any], list[Index]]:
        axis, lanes = int(self._packed == "k"), len(positions)

        def index(position: Sequence[Index]) -> tuple[Index, ...]:
            halved = [divide(x, 2)[0] if self._packed and i == axis else x for i, x in enumerate(position)]
            return self._index((batch, *halved), 0)

        halves = [divide(position[axis], 2)[1] for position in positions] if self._packed else []
        if not self._packed or axis != self.k_major or lanes == 1:
            return list(read_line(self._values, index(positions[0]), lanes)), halves
        if multiple_of(positions[0][axis]) < 2:
            return [read_line(self._values, index(position), 1) for position in positions], halves
        pairs = list(read_line(self._values, index(positions[0]), lanes // 2))
        return [pairs[i // 2] for i in range(lanes)], [i % 2 for i in range(lanes)]

    def _of_blocks(
        self, tensor: lang.Tensor, block: tuple[int, int], batch: Sequence[Index], positions: list[tuple[Index, Index]]
    ) -> list[lang.Value]:
        lanes, axis = len(positions), int(self.k_major)
        shared = block[axis] % lanes == 0 and multiple_of(positions[0][axis]) >= lanes
        found = [
            read_line(tensor, (*batch, divide(outer, block[0])[0], divide(k, block[1])[0]), 1)
            for outer, k in positions[: 1 if shared else lanes]
        ]
        return found * (lanes // len(found))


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
        amax = max_lane(abs(values.load(0, 4)))
        for first in range(16, self.width, 16):
            amax = math.maximum(amax, where(first < inside, max_lane(abs(values.load(first // QUAD, 4))), 0.0))
        return warp_reduce(math.maximum, amax, QUAD)


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizingTmaStore(QuantizingStore, TmaStore):
    """Quantizes the first output, and sends the others, which have 16 bits, through TMA."""

    def refusal(self, mma: TiledMma, columns: int, dtypes: Sequence[DType]) -> str | None:
        return super().refusal(mma, columns, dtypes[:1]) or TmaStore.refusal(self, mma, columns, dtypes[1:])

    def store(self, outputs: Sequence[Any], results: Results, staging: Staging | None = None) -> None:
        def plain(row: Index, column: Index) -> list[list[lang.Value]]:
            pairs = zip(outputs[1:], results.lines(row, column)[1:], strict=True)
            return [[line.to(out.dtype) for line in lines] for out, lines in pairs]

        TmaStore.store(self, outputs[1:], results._replace(lines=plain), staging)
        super().store(outputs[:1], results._replace(lines=lambda row, column: results.lines(row, column)[:1]))


def _gathered(words: lang.Value, quad_lane: Index) -> lang.Value:
    """Each lane of a quad gives its two bytes of four fragments, and gets all eight of one of them."""
    upper, odd = quad_lane >= 2, quad_lane % 2 == 1
    other = lang.shuffle_xor(where(upper, words[0], words[1]), 2)
    first, second = where(upper, other, words[0]), where(upper, words[1], other)
    low, high = first & 0xFFFF | second << 16, first >> 16 | second & 0xFFFF0000
    other = lang.shuffle_xor(where(odd, low, high), 1)
    evens, odds = where(odd, other, low), where(odd, high, other)
    return lang.line([evens & 0xFFFF | odds << 16, evens >> 16 | odds & 0xFFFF0000])
