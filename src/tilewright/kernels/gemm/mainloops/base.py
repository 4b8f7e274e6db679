"""The interface of a mainloop, and what it is given to work with."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from tilewright.arrays.dtypes import DType
from tilewright.kernels.common import Component, ceil_div
from tilewright.kernels.gemm.accumulators import PlainAccumulator, WarpMma
from tilewright.kernels.gemm.epilogue import Fragments, Writer
from tilewright.kernels.gemm.schedulers import TileScheduler, WorkTile
from tilewright.kernels.tile.loaders import Loader, TileIterator
from tilewright.kernels.tile.mma.base import BlockShape, Step, TiledMma, do_nothing
from tilewright.kernels.tile.pipeline import Pipeline
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index

BY_THREADS = ("sync", "async")  # In strategies of these kinds, threads move the data.


class MainloopParams(NamedTuple):
    """The other components of a composition, bound to the operands of one matmul.

    `writer(warp, warps)` makes the epilogue of one of the warps that multiply. `producer` is given if the accumulator
    needs more than A and B to be loaded.
    """

    block: BlockShape
    scheduler: TileScheduler
    a: Loader
    b: Loader
    mma: TiledMma
    accumulator: Callable[..., PlainAccumulator]
    accumulator_dtype: DType
    writer: Callable[[Index, int], Writer]
    producer: "Producer | None"

    def loaders(self, *kinds: str) -> list[Loader]:
        """Returns the loaders whose strategies are of these kinds."""
        return [loader for loader in (self.a, self.b) if loader.strategy.kind in kinds]

    def iterators(self, work: WorkTile, thread: Index, *kinds: str) -> list[TileIterator]:
        """Returns those loaders' iterators over the operand tiles of one work tile."""
        starts = {self.a: work.row, self.b: work.column}
        return [self.scheduler.iterator(loader, work, starts[loader], thread) for loader in self.loaders(*kinds)]

    def k(self, work: WorkTile, step: Index) -> Index:
        """Returns where a step starts along K."""
        return work.k + step * self.block.k


@dataclasses.dataclass(frozen=True)
class Mainloop(Component, abc.ABC):
    """Owns a block's loop over K, and its barriers. The stage of each operand has `stages` buffers."""

    kinds: ClassVar[tuple[str, ...]]  # It can run strategies of these kinds.
    holds_loads: ClassVar[bool] = False  # A whole operand tile's synchronous loads are in registers at once.
    handles_pdl: ClassVar[bool] = False  # It waits for the previous kernel itself, after setting up its barriers.

    stages: int

    def threads(self, mma: TiledMma) -> int:
        """Returns the size of a block."""
        return mma.threads

    def loading_threads(self, mma: TiledMma) -> int:
        return mma.threads

    def multiplying_warps(self, mma: TiledMma) -> int:
        return int(ceil_div(mma.threads, WARP_SIZE))

    def refusal(self, mma: TiledMma) -> str | None:
        return None

    @abc.abstractmethod
    def run(self, params: MainloopParams) -> None:
        """Computes and stores all the block's work tiles."""


class Producer(abc.ABC):
    """What the producer warpgroup of a warp-specialized mainloop does."""

    @abc.abstractmethod
    def pipeline(self, params: MainloopParams, stages: int, consumers: int) -> Pipeline:
        """Allocates a pipeline that counts this producer's arrivals. `consumers` take the work tiles by turns."""

    @abc.abstractmethod
    def registers(self, params: MainloopParams) -> tuple[int, int] | None:
        """Returns the registers per thread for the producer and for each of two consumers, or None for equal shares."""

    @abc.abstractmethod
    def run(self, params: MainloopParams, pipeline: Pipeline, warp: Index) -> None:
        """Fills the pipeline for all the block's work tiles. `warp` counts from the consumers, so it is -4 to -1."""


class OutputTile:
    """One thread's accumulators for one work tile, on their way through K."""

    def __init__(self, params: MainloopParams, work: WorkTile, warp: Index) -> None:
        self._params, self.work, self._mma = params, work, WarpMma(params.mma, params.block, warp)
        layout = params.mma.layout(params.block, params.accumulator_dtype, warp)
        initial = None if params.mma.asynchronous else 0  # The first wgmma overwrites its accumulators.
        self.accumulator = params.accumulator(layout, params.accumulator_dtype, work, initial)

    def prime(self, buffer: Index) -> tuple[Any, ...]:
        """Returns the fragments that the MMA reads ahead of a step, if any."""
        mma, block, warp = self._mma
        return mma.prime(block, warp, self._params.a.stage, self._params.b.stage, buffer)

    def multiply(self, buffer: Index, step: Index, release: Callable[[], None] = do_nothing, **hooks: Any) -> None:
        """Starts one step's MMAs. `release` is as in `PlainAccumulator.multiply`, and `hooks` are fields of `Step`."""
        params = self._params
        stages = Step(params.a.stage, params.b.stage, buffer, self.accumulator.accumulates(step), **hooks)
        self.accumulator.multiply(self._mma, stages, params.k(self.work, step), release)

    def wait(self, pending: int = 0) -> None:
        """Waits until all but the last `pending` steps are done with their buffers."""
        self._params.mma.wait(pending, self.accumulator.acc)

    def fragments(self) -> Fragments:
        """Returns the accumulated values, once every step has been waited for."""
        self.accumulator.finish()
        layout, total = self.accumulator.layout, self.accumulator.total
        return Fragments(layout, lambda *index: list(total.load((*index, 0), layout.lanes)))
