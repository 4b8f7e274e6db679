"""The scales of a quantized operand as a kernel sees them, and the accumulator that applies them."""

import copy
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

from tilewright import lang
from tilewright.base.errors import CompileError
from tilewright.kernels.common import divide, pinned
from tilewright.kernels.gemm.accumulators import PlainAccumulator, PromotedAccumulator
from tilewright.kernels.gemm.epilogue import UNGATED, Gating
from tilewright.kernels.gemm.mainloops.base import Producer
from tilewright.kernels.gemm.schedulers import WorkTile
from tilewright.kernels.tile.mma.base import BlockShape
from tilewright.kernels.tile.readers import read_line, require_scales
from tilewright.lang.math import minimum
from tilewright.lang.values import Index, where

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
        return self.gating is UNGATED and self.block[0] % lanes == 0


class BoundAccumulator(NamedTuple):
    """What makes the accumulators of one matmul, and what they need of the mainloop and of the scheduler."""

    make: Callable[..., PlainAccumulator]
    producer: Producer | None = None
    can_move_tiles: bool = True


class ScaledAccumulator(PromotedAccumulator):
    """Multiplies each step's accumulators by the `scales` that `Composition.multiply` is given."""

    spans_blocks: ClassVar[bool] = False  # A step may lie in several blocks of scales along K.

    def __init__(self, *arguments: Any, a: Scales | None = None, b: Scales | None = None) -> None:
        super().__init__(*arguments)
        self._a, self._b = a, b
        if (a or b) and not self.total.dtype.is_float:
            self.total = lang.registers(lang.float32, self.layout.shape, 0)

    @classmethod
    def bind(cls, a: Scales | None, b: Scales | None, block: BlockShape, stages: int) -> BoundAccumulator:
        """Gives the class the scales of one matmul."""
        return BoundAccumulator(functools.partial(cls, a=a, b=b))

    def add(self, total: lang.Value, partial: lang.Value, index: tuple[Index, ...], k: Index) -> tuple[lang.Value, Any]:
        work, (row, column) = self.work, self.layout.position(*index)
        scale: Any = 1 if self._a is None else self._a.of(work, work.row + row, k)
        if self._b is not None:
            lanes = 1 if self._b.shared_by(partial.lanes) else partial.lanes
            scale = scale * lang.line([self._b.of(work, work.column + column + i, k) for i in range(lanes)])
        return total + partial * scale, 0


def as_scaled(accumulator: Callable[..., PlainAccumulator]) -> type[ScaledAccumulator] | None:
    """Returns a composition's accumulator if it is one that applies scales."""
    return accumulator if isinstance(accumulator, type) and issubclass(accumulator, ScaledAccumulator) else None


def require_scaled(
    accumulator: Callable[..., PlainAccumulator], scales: Any, batch_axes: int, depth: int
) -> type[ScaledAccumulator]:
    """Returns the accumulator, having checked that it can apply `scales` in steps that are `depth` deep."""
    if (scaled := as_scaled(accumulator)) is None:
        raise CompileError("scales need a composition with accumulator=ScaledAccumulator")
    if not (isinstance(scales, tuple) and len(scales) == 2 and all(isinstance(x, Scales | None) for x in scales)):
        raise CompileError("scales must be a pair, with Scales or None for each of a and b")
    for name, x in zip("ab", scales, strict=True):
        if type(x) is Scales and x.tensor.ndim != batch_axes + 2:
            raise CompileError(f"the scales of {name} have {x.tensor.ndim} axes, and {name} has {batch_axes + 2}")
        if x and x.block[1] % depth and not scaled.spans_blocks:
            raise CompileError(f"a step of {depth} would span two of {name}'s blocks of {x.block[1]} along K")
    return scaled
