"""The scales of a quantized operand, as a kernel sees them."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

from tilewright import lang
from tilewright.kernels.common import divide, pinned
from tilewright.kernels.tile.geometry import WorkTile
from tilewright.kernels.tile.readers import read_line, require_scales
from tilewright.lang.math import minimum
from tilewright.lang.values import Index, where

_LOAD = "{{.reg .pred p; setp.ne.b32 p, %2, 0; mov.b{0} %0, 0; @p ld.global.b{0} %0, [%1];}}"


class Scales:
    """A tensor of (..., outer blocks, K blocks), with a scale for each `block` of (outer, K) of an operand.

    `zero_points` has the same shape. It is for the components that unpack the values.
    """

    _halves: tuple[int, Index] | None = None

    def __init__(self, tensor: lang.Tensor, block: tuple[int, int], zero_points: lang.Tensor | None = None) -> None:
        require_scales(tensor, block)
        self.tensor, self.block, self.zero_points = tensor, block, zero_points

    def batch(self, place: WorkTile) -> Sequence[Index]:
        """Which matrix of scales serves an output tile."""
        return place.batch

    def paired(self, width: int, half: Index) -> Self:
        """As `GatedReader` has the operand: each `width` takes from both halves, of which the second is at `half`."""
        paired = copy.copy(self)
        paired._halves = width // 2, half
        return paired

    def index(self, place: WorkTile, outer: Index, k: Index) -> tuple[Any, ...]:
        """Where an element's scale is. Outside the operand, it may be outside the tensor."""
        if self._halves is not None:
            (piece, within), (width, half) = divide(outer, self._halves[0]), self._halves
            outer = piece // 2 * width + within + piece % 2 * half
        return *self.batch(place), divide(outer, self.block[0])[0], divide(k, self.block[1])[0]

    def of(self, place: WorkTile, outer: Index, k: Index) -> lang.Value:
        """The scale of one element, or zero outside the operand."""
        return read_line(self.tensor, self.index(place, outer, k), 1).to(lang.float32)

    def row(self, place: WorkTile, outer: Index) -> Callable[[Index], lang.Value]:
        """`of` as a function of K, but with the last row's scales past the outer axis. Each load takes only an add.

        The compiler would work each address out anew, and its wide multiplies hold up the promotions beside them.
        """
        *batch, row, _ = self.index(place, outer, 0)
        scales = self.tensor[(*batch, minimum(row, self.tensor.shape[-2] - 1))]
        dtype, start = scales.dtype, pinned(scales._address_to_read())
        word, text = (lang.uint32, _LOAD.format(32)) if dtype.bits == 32 else (lang.uint16, _LOAD.format(16))

        def at(k: Index) -> lang.Value:
            step = divide(k, self.block[1])[0]
            inside = step < scales.shape[0]
            offset = lang.cast(step * scales.strides[0], lang.int64) * dtype.itemsize
            address = start + pinned(where(inside, offset, 0)).to(lang.uint64)  # the choice keeps the add apart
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
        """Whether an aligned line along the outer axis has one scale."""
        return self._halves is None and self.block[0] % lanes == 0
