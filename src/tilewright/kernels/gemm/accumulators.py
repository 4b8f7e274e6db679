"""Accumulators: how the products of successive steps add up. One is made for each output tile."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.base.errors import CompileError
from tilewright.kernels.gemm.quantized.scale_loads import ScaleLoad
from tilewright.kernels.gemm.quantized.scales import Scales
from tilewright.kernels.tile.fragments import FragmentLayout
from tilewright.kernels.tile.geometry import BlockShape, WorkTile
from tilewright.kernels.tile.mma.base import Step, TiledMma
from tilewright.lang.math import isfinite
from tilewright.lang.values import Index, where


class WarpMma(NamedTuple):
    """A tile, the block that it multiplies in a step, and this thread's warp within it."""

    tile: TiledMma
    block: BlockShape
    warp: Index


class PlainAccumulator:
    """The tile adds every step's products to `sums`, which end as the `total`. They start as `initial`, if any."""

    settles: ClassVar[bool] = False  # whether a step's products are done when `take` returns
    looks_ahead: ClassVar[bool] = False  # whether the wait for the next buffer is best made in the step's `between`

    def __init__(self, layout: FragmentLayout, dtype: DType, place: WorkTile, initial: int | None) -> None:
        self.layout, self.place = layout, place
        self.sums = self.total = lang.registers(dtype, layout.shape, initial)

    def continues(self, step: Index) -> Any:
        """Whether that step adds to `sums`, for a tile that could overwrite them instead."""
        return step > 0

    def take(self, team: WarpMma, step: Step, release: Callable[[], None]) -> None:
        """Has a step multiplied. If it `settles`, it calls `release` as soon as the buffers have been read."""
        team.tile.multiply(team.block, team.warp, step, self.sums)
        if self.settles:
            team.tile.wait(0, self.sums)
            release()
            self.settle(step.k)

    def settle(self, k: Index) -> None:
        """Takes the products of the step that started at `k`."""

    def finish(self) -> None:
        """Brings the total up to date, once every step has been waited for."""


class PromotedAccumulator(PlainAccumulator):
    """Each step starts from zero, and is then added to the total. Tensor cores keep too few bits of a long FP8 sum."""

    settles = True

    def __init__(self, layout: FragmentLayout, dtype: DType, place: WorkTile, initial: int | None) -> None:
        super().__init__(layout, dtype, place, initial)
        self.total = lang.registers(dtype, layout.shape, 0)

    def continues(self, step: Index) -> Any:
        return False

    def settle(self, k: Index) -> None:
        def visit(row: Index, column: Index) -> None:
            for line in range(self.layout.stack):
                index, lanes = (row, column, line, 0), self.layout.lanes
                total, rest = self.add(self.total.load(index, lanes), self.sums.load(index, lanes), index[:3], k)
                self.total.store(index, total)
                self.sums.store(index, rest if isinstance(rest, lang.Value) else lang.line([rest] * lanes))

        self.layout.for_each(visit)

    def add(self, total: lang.Value, partial: lang.Value, index: Any, k: Index) -> tuple[lang.Value, Any]:
        """A line's new total, and what its next step starts from."""
        return total + partial, 0


class CompensatedAccumulator(PromotedAccumulator):
    """Each step starts from what rounding has dropped so far, so the error does not grow with K."""

    def __init__(self, layout: FragmentLayout, dtype: DType, place: WorkTile, initial: int | None) -> None:
        super().__init__(layout, dtype, place, 0)

    def continues(self, step: Index) -> Any:
        return True

    def add(self, total: lang.Value, partial: lang.Value, index: Any, k: Index) -> tuple[lang.Value, Any]:
        after = total + partial
        return after, where(isfinite(after), partial - (after - total), 0)


class WideningAccumulator(PromotedAccumulator):
    """Adds each step's int32 sums to an int64 total, for a K so long that int32 could wrap."""

    def __init__(self, layout: FragmentLayout, dtype: DType, place: WorkTile, initial: int | None) -> None:
        super().__init__(layout, dtype, place, initial)
        self.total = lang.registers(lang.int64, layout.shape, 0)


class ScaledAccumulator(PromotedAccumulator):
    """Multiplies each step's products by the `scales` that `Composition.multiply` is given."""

    spans_blocks: ClassVar[bool] = False  # whether a step may lie in several blocks along K

    def __init__(self, *arguments: Any, a: Scales | None = None, b: Scales | None = None) -> None:
        super().__init__(*arguments)
        self._a, self._b = a, b
        if (a or b) and not self.total.dtype.is_float:
            self.total = lang.registers(lang.float32, self.layout.shape, 0)

    @classmethod
    def bound(
        cls, a: Scales | None, b: Scales | None, block: BlockShape, stages: int
    ) -> tuple[Callable[..., PlainAccumulator], tuple[ScaleLoad, ...]]:
        """What makes the accumulators of one product, and the sides that they read."""
        return functools.partial(cls, a=a, b=b), ()

    def add(self, total: lang.Value, partial: lang.Value, index: Any, k: Index) -> tuple[lang.Value, Any]:
        place, (row, column) = self.place, self.layout.position(*index)
        scale: Any = 1 if self._a is None else self._a.of(place, place.row + row, k)
        if self._b is not None:
            lanes = 1 if self._b.shared_by(partial.lanes) else partial.lanes
            scale = scale * lang.line([self._b.of(place, place.column + column + i, k) for i in range(lanes)])
        return total + partial * scale, 0


def require_fit(accumulator: Any, scales: Any, batch_axes: tuple[int, int], depth: int) -> None:
    """Refuses the `scales` of operands with so many batch axes, unless they suit steps that are `depth` deep."""
    if not (isinstance(accumulator, type) and issubclass(accumulator, ScaledAccumulator)):
        raise CompileError("scales need a composition with accumulator=ScaledAccumulator")
    if not (isinstance(scales, tuple) and len(scales) == 2 and all(isinstance(x, Scales | None) for x in scales)):
        raise CompileError("scales must be a pair, with Scales or None for each of a and b")
    for name, x, axes in zip("ab", scales, batch_axes, strict=True):
        if type(x) is Scales and x.tensor.ndim != axes + 2:
            raise CompileError(f"the scales of {name} have {x.tensor.ndim} axes, and {name} has {axes + 2}")
        if x and x.block[1] % depth and not accumulator.spans_blocks:
            raise CompileError(f"a step of {depth} would span two of {name}'s blocks of {x.block[1]} along K")
