"""The interface of a mainloop, what it is given to work with, and the plain accumulator."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.base.errors import CompileError
from tilewright.kernels.common import Component, ceil_div
from tilewright.kernels.gemm.epilogue import Epilogue, Fragments
from tilewright.kernels.gemm.quantized.scales import ScalePair
from tilewright.kernels.gemm.schedulers import TileScheduler, WorkTile
from tilewright.kernels.tile.loaders import Loader, TileIterator
from tilewright.kernels.tile.mma.base import BlockShape, Step, TiledMma, do_nothing
from tilewright.kernels.tile.pipeline import Pipeline
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index

BY_THREADS = ("sync", "async")  # In strategies of these kinds, threads move the data.


class MainloopParams(NamedTuple):
    """The other components of a composition, bound to the operands of one matmul.

    `producer` is given if the accumulator needs more than A and B to be loaded.
    """

    block: BlockShape
    scheduler: TileScheduler
    a: Loader
    b: Loader
    mma: TiledMma
    accumulator: type[PlainAccumulator]
    epilogue: Epilogue
    scales: ScalePair
    producer: Producer | None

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
    producer_threads: ClassVar[int] = 0  # These only load. Without any, the threads that multiply load too.
    consumers: ClassVar[int] = 1  # This many copies of the tiled MMA take the work tiles by turns.

    stages: int

    def threads(self, mma: TiledMma) -> int:
        """Returns the size of a block."""
        return self.producer_threads + self.consumers * mma.threads

    def loading_threads(self, mma: TiledMma) -> int:
        return self.producer_threads or mma.threads

    def multiplying_warps(self, mma: TiledMma) -> int:
        return self.consumers * int(ceil_div(mma.threads, WARP_SIZE))

    def refusal(self, mma: TiledMma) -> str | None:
        return None

    @abc.abstractmethod
    def run(self, params: MainloopParams) -> None:
        """Computes and stores all the block's work tiles."""


class Producer(abc.ABC):
    """What the producer warpgroup of a warp-specialized mainloop does."""

    can_move_tiles = True  # The scheduler may draw an edge tile back.

    @abc.abstractmethod
    def pipeline(self, params: MainloopParams, stages: int, consumers: int) -> Pipeline:
        """Allocates a pipeline that counts this producer's arrivals. `consumers` take the work tiles by turns."""

    @abc.abstractmethod
    def registers(self, params: MainloopParams) -> tuple[int, int] | None:
        """Returns the registers per thread for the producer and for each of two consumers, or None for equal shares."""

    @abc.abstractmethod
    def run(self, params: MainloopParams, pipeline: Pipeline, warp: Index) -> None:
        """Fills the pipeline for all the block's work tiles. `warp` counts from the consumers, so it is -4 to -1."""


class PlainAccumulator:
    """One thread's accumulators for one work tile. The MMA adds every step to `acc`, which ends as the `total`."""

    promotes: ClassVar[bool] = False  # `multiply` waits for a step's MMAs, and adds them to a separate total.
    looks_ahead: ClassVar[bool] = False  # The wait for the next buffer is best made in the step's `between`.

    def __init__(self, params: MainloopParams, work: WorkTile, warp: Index) -> None:
        self.params, self.work, self.warp = params, work, warp
        dtype = params.mma.accumulator_dtype(params.a.stage.tile.dtype)
        self.layout = params.mma.layout(params.block, dtype, warp)
        self.allocate(dtype)

    @classmethod
    def check_scales(cls, scales: ScalePair | None, batch_axes: int, depth: int) -> None:
        """Refuses scales that it cannot apply in steps that are `depth` deep."""
        if scales is not None:
            raise CompileError("scales need a composition with accumulator=ScaledAccumulator")

    @classmethod
    def producer(cls, scales: ScalePair, block: BlockShape, stages: int) -> Producer | None:
        """Returns the producer that loads its scales, if it does not load them itself."""
        return None

    def allocate(self, dtype: DType) -> None:
        is_overwritten = self.params.mma.asynchronous and not self.accumulates(0)
        self.acc = self.total = lang.registers(dtype, self.layout.shape, None if is_overwritten else 0)

    def accumulates(self, step: Index) -> lang.Value | bool:
        """Returns whether that step adds to `acc`, for an MMA that could overwrite it instead."""
        return step > 0

    def prime(self, buffer: Index) -> tuple[Any, ...]:
        """Returns the fragments that the MMA reads ahead of a step, if any."""
        params = self.params
        return params.mma.prime(params.block, self.warp, params.a.stage, params.b.stage, buffer)

    def multiply(self, buffer: Index, step: Index, release: Callable[[], None] = do_nothing, **hooks: Any) -> None:
        """Starts one step's MMAs. `hooks` are fields of `Step`."""
        stages = Step(self.params.a.stage, self.params.b.stage, buffer, self.accumulates(step), **hooks)
        self.issue(stages, self.params.k(self.work, step), release)

    def issue(self, step: Step, k: Index, release: Callable[[], None]) -> None:
        """Multiplies the step at `k`. An accumulator that `promotes` calls `release` once it has read the buffer."""
        self.params.mma.multiply(self.params.block, self.warp, step, self.acc)

    def wait(self, pending: int = 0) -> None:
        """Waits until all but the last `pending` steps are done with their buffers."""
        self.params.mma.wait(pending, self.acc)

    def finish(self) -> None:
        """Brings the total up to date, once every step has been waited for."""

    def fragments(self) -> Fragments:
        """Finishes, and returns the accumulated values."""
        self.finish()
        return Fragments(self.layout, lambda *index: list(self.total.load((*index, 0), self.layout.lanes)))
