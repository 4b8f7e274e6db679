"""The tile scheduler of a batch of matmuls in which each takes only one group of the rows."""

import copy
import dataclasses
import math
from typing import Any

from tilewright import lang
from tilewright.kernels.common import ceil_div, divide
from tilewright.kernels.gemm.grouped.groups import Groups
from tilewright.kernels.gemm.schedulers import Problem, TilePerBlock, TileScheduler, WorkTile
from tilewright.kernels.tile.loaders import Loader, TileIterator, Tma
from tilewright.kernels.tile.mma.base import BlockShape, TiledMma
from tilewright.kernels.tile.pipeline import WARPGROUP_WARPS
from tilewright.kernels.tile.stages import CHUNK_BYTES
from tilewright.lang.flow import Range
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index, multiple_of, where


class GroupedTileScheduler(TileScheduler):
    """Takes the groups in turn, so that the tiles in flight share few weights. A group's tiles start at its first row.

    They snake down one column and up the next, and a cluster takes consecutive ones. So an odd number of rows of tiles
    wastes none: a cluster at a turn has two columns, and each of its blocks is `alone` with its B.
    """

    def __init__(self, problem: Problem, block: BlockShape, band: int, ends: lang.Tensor) -> None:
        super().__init__(problem, block, band, False)
        self._columns = lang.cast(self._columns, lang.int32)
        self.groups = Groups(ends, problem.m, self._tiles_of)

    def indices(self, first: Index = 0, every: int = 1) -> Range:
        count, index = self.groups.tiles, lang.cluster_index()
        waves = _covering(count, lang.grid_size() // self._cluster)
        clusters = _covering(count, waves)  # A short last wave would otherwise run alone.
        start = where(index < clusters, index + first * clusters, count)
        return lang.loop(start, count, every * clusters, unroll=1).known_to_fit()

    @lang.function
    def work_tile(self, index: Index) -> WorkTile:
        group, band_rows, cluster = self.groups.find(index), self._band * self._cluster, self._cluster
        top, first = 0, (index - group.before) * cluster
        if first >= band_rows * self._columns:  # The tensor cores may be waiting, and a division is slow.
            band, first = divide(first, band_rows * self._columns)
            top = band * band_rows
        height = ceil_div(group.end - group.start, self._block.m) - top
        height = where(height < band_rows, where(height > 1, height, 1), band_rows)
        rank = lang.cluster_rank() if cluster > 1 else 0
        column, down = divide(first + rank, height)
        row = group.start + (top + where(column % 2 == 0, down, height - 1 - down)) * self._block.m
        if cluster == 1:
            return WorkTile((group.number,), row, column * self._block.n, end=group.end)
        alone = (down < rank) | (down - rank + cluster > height)
        spare = column >= self._columns  # Such a block only fills up the group's last cluster.
        column, end = where(spare, 0, column), where(spare, group.start, group.end)
        return WorkTile((group.number,), row, column * self._block.n, end=end, alone=alone)

    def iterator(self, loader: Loader, work: WorkTile, outer: Index, thread: Index) -> TileIterator:
        if isinstance(loader.strategy, Tma) and loader.strategy.multicast > 1:
            return _SometimesMulticast(loader, loader.strategy, work, outer)
        return super().iterator(loader, work, outer, thread)

    def is_idle(self, work: WorkTile, mma: TiledMma, warp: Index) -> Any:
        """One of two warpgroups is idle if all its rows lie past the end of the group."""
        if mma.threads == WARPGROUP_SIZE:
            return False
        assert work.end is not None
        return work.row + warp // WARPGROUP_WARPS * (self._block.m * WARPGROUP_SIZE // mma.threads) >= work.end

    def _tiles_of(self, size: Index) -> Any:
        return ceil_div(ceil_div(size, self._block.m) * self._columns, self._cluster)


class _SometimesMulticast(TileIterator):
    """A block that is alone with its B fetches all the same boxes for itself, so its barriers count the same bytes."""

    def __init__(self, loader: Loader, strategy: Tma, work: WorkTile, outer: Index) -> None:
        super().__init__(loader, work.batch, outer)
        own = copy.copy(loader)  # The copy fills the same stage.
        own.strategy = dataclasses.replace(
            strategy, multicast=1, _min_boxes=max(strategy._min_boxes, strategy.multicast)
        )
        own.share = own.strategy.share(loader.share.tile, 1)
        self._alone, self._own = work.alone, TileIterator(own, work.batch, outer)

    @lang.function
    def request(self, *arguments: Any) -> None:
        if self._alone:
            self._own.request(*arguments)
        else:
            TileIterator.request(self, *arguments)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Grouped(TilePerBlock):
    """Matmul `g` of the batch has the rows from `ends[g - 1]` to `ends[g]`. The rest of `outputs` becomes zero.

    It is made inside a kernel. `handles_pdl` is the mainloop's, which then synchronizes before it asks for tiles.
    """

    ends: lang.Tensor
    outputs: tuple[lang.Tensor, ...]
    scales: lang.Tensor | None  # A quantized output's scales become 1 where it is zero.
    handles_pdl: bool

    @lang.function
    def scheduler(self, problem: Problem, block: BlockShape, may_overlap: Any) -> TileScheduler:
        scheduler = GroupedTileScheduler(problem, block, self.band, self.ends)
        width = 1 if lang.block_size() % WARP_SIZE else WARP_SIZE
        busy = 1 if self.handles_pdl else 0  # The first warp then sets up the barriers meanwhile.
        warp, lane = divide(lang.thread_index() - busy * width, width)
        if warp >= 0:
            if self.handles_pdl:
                lang.wait_for_previous_kernel()
            end, warps = scheduler.groups.survey(warp == 0), lang.block_size() // width - busy
            first, every = end + lang.block_index() * warps + warp, lang.grid_size() * warps
            for row in lang.loop(first, problem.m, every, unroll=1).known_to_fit():
                for out in self.outputs:
                    _fill(out[0, row], 0, lane, width)
                if self.scales is not None:
                    _fill(self.scales[0, row], 1, lane, width)
        if not self.handles_pdl:
            lang.sync_block()
        return scheduler


def _covering(size: Index, step: Index) -> Any:
    """Returns how many steps cover `size`, and at least one."""
    return divide(where(size > 0, size - 1, 0), step)[0] + 1


@lang.function
def _fill(row: lang.Tensor, value: int, lane: Index, width: int) -> None:
    lanes = math.gcd(multiple_of(row.shape[0]), CHUNK_BYTES // row.dtype.itemsize)
    for line in lang.loop(lane, row.shape[0] // lanes, width).known_to_fit():
        row.store(line * lanes, lang.line([value] * lanes, row.dtype))
