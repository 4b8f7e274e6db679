"""Gathers an operand's rows as they are loaded, so that a mixture of experts need not copy its tokens into order.

TMA cannot gather. On Hopper the producer's warps copy such an operand with cp.async, beside TMA's copies of the other.
"""

import dataclasses
from typing import Any, cast

from tilewright import lang
from tilewright.kernels.common import divide
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.mainloops.base import MainloopParams, Producer
from tilewright.kernels.gemm.mainloops.warp_specialized import Cooperative, PingPong
from tilewright.kernels.tile.loaders import Loader, Tma
from tilewright.kernels.tile.pipeline import Pipeline, PipelineState
from tilewright.kernels.tile.readers import StridedReader
from tilewright.kernels.tile.stages import CHUNK_BYTES, WIDEST_SWIZZLE
from tilewright.kernels.tile.strategies import AsyncCyclic
from tilewright.lang.hopper import instruction
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.ir import simulated
from tilewright.lang.values import Index, where

_THREADS_PER_ROW = WIDEST_SWIZZLE // CHUNK_BYTES
_ROWS_AT_ONCE = WARPGROUP_SIZE // _THREADS_PER_ROW


class GatheringReader(StridedReader):
    """Row `i` of the operand is row `indices[i]` of `tensor`, or zeros if there is no such row."""

    def __init__(self, tensor: lang.Tensor, k_major: bool, indices: lang.Tensor) -> None:
        super().__init__(tensor, k_major)
        self._indices = indices
        self.outer, self.k = (indices.shape[0], self.k) if k_major else (self.outer, indices.shape[0])

    def source_row(self, row: Index, end: Index) -> Any:
        """Returns the tensor's row for one of the operand's. It is -1 from `end` on."""
        return self._indices.load(row, mask=row < end, other=-1)

    def _index(self, spot: Any, k: Index) -> tuple[Index, ...]:
        *batch, row, column = super()._index(spot, k)
        row = self.source_row(row, self.outer if self.k_major else self.k)
        return *batch, where(row < 0, self.tensor.shape[-2], row), column


class GatheringProducer(Producer):
    """Eight threads copy 128 bytes of a row. None waits for its copies, which signal the "full" barrier."""

    def pipeline(self, params: MainloopParams, stages: int, consumers: int) -> Pipeline:
        return Pipeline(stages, producers=WARPGROUP_SIZE + 1, consumers=params.mma.threads // WARPGROUP_SIZE)

    def registers(self, params: MainloopParams) -> tuple[int, int]:
        return 40, 232

    @lang.function
    def run(self, params: MainloopParams, pipeline: Pipeline, warp: Index) -> None:
        scheduler, state = params.scheduler, PipelineState()
        (gathered,), (other,) = params.loaders("async"), params.loaders("tma")
        along_k = not gathered.reader.k_major
        for index in scheduler.indices():
            work = scheduler.work_tile(index)
            (by_tma,), outer = params.iterators(work, 0, "tma"), work.row if gathered is params.a else work.column
            rows = _source_rows(gathered, work.k, work.k_end) if along_k else _source_rows(gathered, outer, work.end)
            for step in lang.loop(scheduler.steps(work), unroll=1):
                k, following = params.k(work, step), rows
                if along_k:  # Each step has rows of its own, which are looked up a step ahead.
                    following = _source_rows(gathered, k + params.block.k, work.k_end)
                full = pipeline.acquire(state)
                if lang.thread_index() == 0:
                    full.arrive_expecting(other.nbytes)
                    by_tma.request(state.buffer, k, full)
                _copy_rows(gathered, state.buffer, rows, outer if along_k else k)
                _arrive_after_copies(full)
                rows, state = following, pipeline.advance(state)

        # The threads must outlive their copies.
        lang.cp_async_commit()
        lang.cp_async_wait()


def _source_rows(loader: Loader, first: Index, end: Any) -> tuple[Any, ...]:
    """Looks up where the thread's rows of an operand tile come from."""
    reader, own = cast(GatheringReader, loader.reader), first + lang.thread_index() // _THREADS_PER_ROW
    return tuple(reader.source_row(own + top, end) for top in range(0, loader.share.tile.rows, _ROWS_AT_ONCE))


def _copy_rows(loader: Loader, buffer: Index, rows: tuple[Any, ...], left: Index) -> None:
    """Starts the thread's copies for an operand tile whose columns begin at `left`."""
    (tile, lanes, _), tensor = loader.share, cast(GatheringReader, loader.reader).tensor
    down, line = divide(lang.thread_index(), _THREADS_PER_ROW)
    for top, row in zip(range(0, tile.rows, _ROWS_AT_ONCE), rows, strict=True):
        for panel in range(0, tile.columns, _THREADS_PER_ROW * lanes):
            destination = loader.stage.moved(*tile.orient(top, panel)).at(buffer, *tile.orient(down, line * lanes))
            column = left + panel + line * lanes
            inside = (row >= 0) & (row < tensor.shape[-2]) & (column < tensor.shape[-1])
            lang.cp_async(destination, tensor.at(0, row, column), CHUNK_BYTES, mask=inside)


def _arrive_after_copies(barrier: lang.MBarrier) -> None:
    """Arrives once the thread's copies so far have landed, and goes on at once.

    A thread that has not waited cannot fence, and wgmma sees such copies without that. The simulator waits and fences.
    """
    steps = ("CP_ASYNC_COMMIT",), ("CP_ASYNC_WAIT", "0"), ("FENCE_PROXY_ASYNC",), ("MBARRIER_ARRIVE", 0)
    text = "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
    instruction("cp.async.mbarrier.arrive", text, " ".join(simulated(*x) for x in steps), barrier.address)


@dataclasses.dataclass(frozen=True)
class GatheringCooperative(Cooperative):
    """Its producer gathers."""

    def run(self, params: MainloopParams) -> None:
        super().run(params._replace(producer=GatheringProducer()))


@dataclasses.dataclass(frozen=True)
class GatheringPingPong(GatheringCooperative, PingPong):
    """Its producer gathers."""


def gathering(composition: Composition, name: str) -> Composition:
    """Returns the composition that can gather its operand "a" or "b". Threads that load it already can."""
    if not isinstance(getattr(composition, name), Tma):
        return composition
    kind = GatheringPingPong if isinstance(composition.mainloop, PingPong) else GatheringCooperative
    a, b = (AsyncCyclic(), composition.b) if name == "a" else (composition.a, AsyncCyclic())
    return dataclasses.replace(composition, a=a, b=b, mainloop=kind(composition.mainloop.stages))
