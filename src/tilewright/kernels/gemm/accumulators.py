"""Accumulators, which say how the steps along K add up. A mainloop makes one for each work tile."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.kernels.gemm.schedulers import WorkTile
from tilewright.kernels.tile.mma.base import BlockShape, FragmentLayout, Step, TiledMma
from tilewright.lang.math import isfinite
from tilewright.lang.values import Index, where


class WarpMma(NamedTuple):
    """A tiled MMA, the shape that it multiplies in a step, and this thread's warp within it."""

    mma: TiledMma
    block: BlockShape
    warp: Index


class PlainAccumulator:
    """The MMA adds every step to the registers `acc`, which end as the `total`. They start as `initial`, if any."""

    promotes: ClassVar[bool] = False  # `multiply` waits for a step's MMAs, and adds them to a separate total.
    looks_ahead: ClassVar[bool] = False  # The wait for the next buffer is best made in the step's `between`.

    def __init__(self, layout: FragmentLayout, dtype: DType, work: WorkTile, initial: int | None) -> None:
        self.layout, self.work = layout, work
        self.acc = self.total = lang.registers(dtype, layout.shape, initial)

    def accumulates(self, step: Index) -> Any:
        """Returns whether that step adds to `acc`, for an MMA that could overwrite it instead."""
        return step > 0

    def multiply(self, mma: WarpMma, step: Step, k: Index, release: Callable[[], None]) -> None:
        """Multiplies the step at `k`. An accumulator that `promotes` calls `release` once it has read the buffer."""
        mma.mma.multiply(mma.block, mma.warp, step, self.acc)

    def finish(self) -> None:
        """Brings the total up to date, once every step has been waited for."""


class PromotedAccumulator(PlainAccumulator):
    """Each step starts from zero, and is then added to the total. Tensor cores keep too few bits of a long FP8 sum."""

    promotes = True

    def __init__(self, layout: FragmentLayout, dtype: DType, work: WorkTile, initial: int | None) -> None:
        super().__init__(layout, dtype, work, initial)
        self.total = lang.registers(dtype, layout.shape, 0)

    def accumulates(self, step: Index) -> Any:
        return False

    def multiply(self, mma: WarpMma, step: Step, k: Index, release: Callable[[], None]) -> None:
        def promote(row: Index, column: Index) -> None:
            for line in range(self.layout.lines):
                index, lanes = (row, column, line, 0), self.layout.lanes
                total, rest = self.add(self.total.load(index, lanes), self.acc.load(index, lanes), index[:3], k)
                self.total.store(index, total)
                self.acc.store(index, rest if isinstance(rest, lang.Value) else lang.line([rest] * lanes))

        super().multiply(mma, step, k, release)
        mma.mma.wait(0, self.acc)
        release()
        self.layout.for_each(promote)

    def add(self, total: lang.Value, partial: lang.Value, index: tuple[Index, ...], k: Index) -> tuple[lang.Value, Any]:
        """Returns a line's new total, and what its next step starts from."""
        return total + partial, 0


class CompensatedAccumulator(PromotedAccumulator):
    """Each step starts from what rounding has dropped so far, as in Kahan's sum, so the error does not grow with K."""

    def __init__(self, layout: FragmentLayout, dtype: DType, work: WorkTile, initial: int | None) -> None:
        super().__init__(layout, dtype, work, 0)

    def accumulates(self, step: Index) -> Any:
        return True

    def add(self, total: lang.Value, partial: lang.Value, index: tuple[Index, ...], k: Index) -> tuple[lang.Value, Any]:
        after = total + partial
        return after, where(isfinite(after), partial - (after - total), 0)


class WideningAccumulator(PromotedAccumulator):
    """Adds each step's int32 accumulators to an int64 total, for a K so long that int32 could wrap."""

    def __init__(self, layout: FragmentLayout, dtype: DType, work: WorkTile, initial: int | None) -> None:
        super().__init__(layout, dtype, work, initial)
        self.total = lang.registers(lang.int64, layout.shape, 0)
