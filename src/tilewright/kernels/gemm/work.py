"""What a mainloop is given: the other components, bound to one product."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright.arrays.dtypes import DType
from tilewright.kernels.gemm.accumulators import PlainAccumulator, WarpMma
from tilewright.kernels.gemm.grouped.multicast import feed_of
from tilewright.kernels.gemm.quantized.scale_loads import ScaleLoad
from tilewright.kernels.gemm.schedulers import TileScheduler
from tilewright.kernels.tile.fragments import Fragments
from tilewright.kernels.tile.geometry import BlockShape, WorkTile
from tilewright.kernels.tile.loaders import Loader, TileIterator
from tilewright.kernels.tile.mma.base import Step, TiledMma
from tilewright.kernels.tile.stores import Writer
from tilewright.lang.values import Index


class MainloopParams(NamedTuple):
    """`writer(warp, warps)` gives the way out for one of the warps that multiply."""

    block: BlockShape
    sum_dtype: DType
    walk: TileScheduler
    a: Loader
    b: Loader
    tile: TiledMma
    accumulator: Callable[..., PlainAccumulator]
    writer: Callable[[Index, int], Writer]
    sides: tuple[ScaleLoad, ...] = ()

    def accumulator_has(self, trait: str) -> bool:
        """Whether the accumulators' class `settles`, or `looks_ahead`."""
        return bool(getattr(getattr(self.accumulator, "func", self.accumulator), trait, False))

    def feeds(self, place: WorkTile, thread: Index, *kinds: str) -> list[TileIterator]:
        """The loaders whose strategies are of these kinds, at work on one output tile."""
        pairs = (self.a, place.row), (self.b, place.column)
        return [feed_of(loader, place, outer, thread) for loader, outer in pairs if loader.strategy.kind in kinds]

    def uses(self, *kinds: str) -> bool:
        """Whether either strategy is of one of these kinds."""
        return self.a.strategy.kind in kinds or self.b.strategy.kind in kinds


def _nothing(*_: Any) -> None:
    pass


class Product:
    """One output tile on its way through K."""

    def __init__(self, work: MainloopParams, place: WorkTile, warp: Index) -> None:
        self._work, self._place, self._warp, dtype = work, place, warp, work.sum_dtype
        self._layout = work.tile.layout(work.block, dtype, warp)
        self._accumulator = work.accumulator(self._layout, dtype, place, None if work.tile.asynchronous else 0)

    def k(self, step: Index) -> Any:
        """Where a step starts."""
        return self._place.k + step * self._work.block.k

    def prime(self, buffer: Index) -> tuple[Any, ...]:
        """What the tile reads ahead of a step, if anything."""
        work = self._work
        return work.tile.prime(work.block, self._warp, work.a.stage, work.b.stage, buffer)

    def multiply(
        self, buffer: Index, step: Index, between: Any = _nothing, *ahead: Any, release: Any = _nothing
    ) -> None:
        """Starts one step's products. `between` and `ahead` are as in `Step`, and `release` as in the accumulator."""
        work, accumulator = self._work, self._accumulator
        stages = Step(work.a.stage, work.b.stage, buffer, accumulator.continues(step), between, *ahead)
        stages = stages._replace(accumulator=accumulator, k=self.k(step))
        accumulator.take(WarpMma(work.tile, work.block, self._warp), stages, release)

    def wait(self, pending: int = 0) -> None:
        """Waits until all but the last `pending` steps are done with their buffers."""
        self._work.tile.wait(pending, self._accumulator.sums)

    def fragments(self) -> Fragments:
        """The results, once every step has been waited for."""
        self._accumulator.finish()
        return Fragments.of(self._layout, self._accumulator.total)
