"""Gathers an operand's rows as they are loaded, so that a mixture of experts need not copy its tokens into order.

TMA cannot gather. On Hopper the producer's warps copy such an operand with cp.async, beside TMA's copies of the other.
"""

import dataclasses
from typing import Any, cast

from tilewright import lang
from tilewright.kernels.common import ceil_div, divide
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.mainloops.base import MainloopParams, Producer
from tilewright.kernels.gemm.mainloops.warp_specialized import Cooperative, PingPong
from tilewright.kernels.tile.loaders import Loader, Tma
from tilewright.kernels.tile.pipeline import WARPGROUP_WARPS, Pipeline, PipelineState
from tilewright.kernels.tile.readers import StridedReader
from tilewright.kernels.tile.stages import CHUNK_BYTES, GROUP_ROWS, WIDEST_SWIZZLE
from tilewright.kernels.tile.strategies import AsyncCyclic
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index, where

_LANES_PER_ROW = WIDEST_SWIZZLE // CHUNK_BYTES


class GatheringReader(StridedReader):
    """Row `i` of the operand is row `indices[i]` of `tensor`, or zeros if there is no such row."""

    def __init__(self, tensor: lang.Tensor, k_major: bool, indices: lang.Tensor) -> None:
        super().__init__(tensor, k_major)
        self._indices = indices
        self.outer, self.k = (indices.shape[0], self.k) if k_major else (self.outer, indices.shape[0])

    def source_row(self, row: Index, end: Index) -> Any:
        """Returns the tensor's row for one of the operand's. It lies past the tensor if that is not before `end`."""
        found = self._indices.load(row, mask=row < end, other=-1)
        return where(found < 0, self.tensor.shape[-2], found)

    def _index(self, spot: Any, k: Index) -> tuple[Index, ...]:
        *batch, row, column = super()._index(spot, k)
        return *batch, self.source_row(row, self.outer if self.k_major else self.k), column


class GatheringProducer(Producer):
    """Each buffer belongs to one warp, which fills it alone. The others go on while that warp waits for its copies."""

    def pipeline(self, params: MainloopParams, stages: int, consumers: int) -> Pipeline:
        return Pipeline(stages, producers=2, consumers=params.mma.threads // WARPGROUP_SIZE)

    def registers(self, params: MainloopParams) -> tuple[int, int]:
        return 56, 224

    @lang.function
    def run(self, params: MainloopParams, pipeline: Pipeline, warp: Index) -> None:
        scheduler, lane, state = params.scheduler, lang.lane_index(), PipelineState()
        (gathered,), (other,) = params.loaders("async"), params.loaders("tma")
        owners, k_major = (
            ceil_div(pipeline.buffers, ceil_div(pipeline.buffers, WARPGROUP_WARPS)),
            gathered.reader.k_major,
        )
        for index in scheduler.indices():
            work = scheduler.work_tile(index)
            (by_tma,), outer = params.iterators(work, 0, "tma"), work.row if gathered is params.a else work.column
            of_tile = _source_rows(gathered, outer, work.end) if k_major else ()
            for step in lang.loop(scheduler.steps(work), unroll=1):
                if state.buffer % owners == warp + WARPGROUP_WARPS:
                    k = params.k(work, step)
                    rows = of_tile if k_major else _source_rows(gathered, k, work.k_end)
                    full = pipeline.acquire(state)
                    if lane == 0:
                        full.arrive_expecting(other.nbytes)
                        by_tma.request(state.buffer, k, full)
                    _copy_rows(gathered, state.buffer, rows, k if k_major else outer)
                    lang.cp_async_commit()
                    lang.cp_async_wait()

                    # wgmma reads through the async proxy, so the warp's writes need a fence before it arrives.
                    lang.fence_proxy_async()
                    lang.sync_warp()
                    if lane == 0:
                        full.arrive()
                state = pipeline.advance(state)


def _source_rows(loader: Loader, first: Index, end: Any) -> tuple[Any, ...]:
    """The warp's lanes take the operand tile's rows in turn, and each looks up where its own come from."""
    reader = cast(GatheringReader, loader.reader)
    starts = range(0, loader.share.tile.rows, WARP_SIZE)
    return tuple(reader.source_row(first + start + lang.lane_index(), end) for start in starts)


def _copy_rows(loader: Loader, buffer: Index, rows: tuple[Any, ...], left: Index) -> None:
    """Starts a warp's copies of an operand tile whose columns begin at `left`. Each has 128 bytes of four rows."""
    (tile, lanes, _), tensor = loader.share, cast(GatheringReader, loader.reader).tensor
    down, line = divide(lang.lane_index(), _LANES_PER_ROW)
    for top in range(0, tile.rows, WARP_SIZE // _LANES_PER_ROW):
        row = lang.shuffle(rows[top // WARP_SIZE], top % WARP_SIZE + down)
        for panel in range(0, tile.columns, _LANES_PER_ROW * lanes):
            stage, column = loader.stage.moved(*tile.orient(top - top % GROUP_ROWS, panel)), left + panel + line * lanes
            destination = stage.at(buffer, *tile.orient(top % GROUP_ROWS + down, line * lanes))
            inside = (row < tensor.shape[-2]) & (column < tensor.shape[-1])
            lang.cp_async(destination, tensor.at(0, row, column), CHUNK_BYTES, mask=inside)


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
