"""The tile scheduler that gives each matmul one group of rows.

The ends of the groups lie in device memory, so each block surveys them, and then searches for each tile's group.
"""

import copy
import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.kernels.common import ceil_div, divide
from tilewright.kernels.gemm.schedulers import Problem, TilePerBlock, TileScheduler, WorkTile
from tilewright.kernels.tile.loaders import Loader, TileIterator, Tma
from tilewright.kernels.tile.mma.base import BlockShape, TiledMma
from tilewright.kernels.tile.pipeline import WARPGROUP_WARPS
from tilewright.kernels.tile.stages import CHUNK_BYTES
from tilewright.lang.flow import Range
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.math import maximum
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index, multiple_of, where

_RUNS = WARP_SIZE
_SEARCH = (8, 4), (1, 8)  # Each round has a step and a width. Its loads do not wait for one another.


class Group(NamedTuple):
    """A group's number and rows, and how many tiles the groups before it have."""

    number: Index
    start: Index
    end: Index
    before: Index


class Groups:
    """Reads `ends` as rows up to `rows`. An end below an earlier one counts as that one, so groups share no row.

    The groups are cut into 32 runs, and a table in shared memory has each run's first row and first tile.
    `tiles(size)` counts a group's tiles.
    """

    def __init__(self, ends: lang.Tensor, rows: Index, tiles: Callable[[Index], Index]) -> None:
        self._ends, self._rows, self._tiles = ends, rows, tiles
        self._count = lang.cast(ends.shape[0], lang.int32)
        self._length = ceil_div(self._count, _RUNS)
        self._starts, self._before = (lang.shared(lang.int32, _RUNS + 1) for _ in range(2))

    @property
    def tiles(self) -> Index:
        """The number of tiles in all the groups."""
        count: Index = self._before[_RUNS]
        return count

    @lang.function
    def survey(self, writes: lang.Value | bool) -> Index:
        """Gives the last end. Whole warps call it, and the one that `writes`, or the one thread, fills the table."""
        if lang.block_size() % WARP_SIZE:
            start = before = lang.cast(0, lang.int32)
            for run in lang.loop(_RUNS, unroll=1):
                self._note(run, start, before, writes)
                start, before = self._through(run, start, before)
            self._note(_RUNS, start, before, writes)
            return start
        lane, zero = lang.lane_index(), lang.cast(0, lang.int32)
        end = _prefix_scan(maximum, self._through(lane, zero, zero)[0])
        start = where(lane > 0, lang.shuffle_up(end, 1), 0)
        tiles = self._through(lane, start, zero)[1]
        after = _prefix_scan(operator.add, tiles)
        self._note(lane, start, after - tiles, writes)
        self._note(_RUNS, end, after, writes & (lane == _RUNS - 1))
        return lang.shuffle(end, _RUNS - 1)

    @lang.function
    def find(self, tile: Index) -> Group:
        """Returns the group of one of the `tiles`."""
        run: Index = 0
        for step, width in _SEARCH:
            run += step * sum([self._before[run + step * i] <= tile for i in range(1, width)])
        number, start, before = run * self._length, self._starts[run], self._before[run]
        end = self._end(number, start)
        # The first bound holds whatever another kernel writes to the ends meanwhile.
        while number + 1 < self._count and before + self._tiles(end - start) <= tile:
            number, start, before = number + 1, end, before + self._tiles(end - start)
            end = self._end(number, start)
        return Group(number, start, end, before)

    @lang.function
    def _through(self, run: Index, start: Any, tiles: Any) -> tuple[Any, Any]:
        """Returns the row and the count of tiles at the end of a run, given those at its start."""
        first = run * self._length
        for number in lang.loop(first, min(first + self._length, self._count), unroll=4):
            end = self._end(number, start)
            start, tiles = end, tiles + self._tiles(end - start)
        return start, tiles

    def _end(self, number: Index, start: Index) -> Index:
        return clamped_end(self._ends[number], start, self._rows)

    def _note(self, run: Index, start: Index, before: Index, writes: lang.Value | bool) -> None:
        self._starts.store(run, start, mask=writes)
        self._before.store(run, before, mask=writes)


def clamped_end(end: Index, start: Index, rows: Index) -> lang.Value:
    """Returns what an end counts as, for a group that begins at `start`."""
    return lang.cast(where(end < start, start, where(end < rows, end, rows)), lang.int32)


@lang.function
def _prefix_scan(join: Callable[[Any, Any], Any], x: lang.Value) -> lang.Value:
    """Joins each lane's value with those of the lanes below it."""
    for distance in (1, 2, 4, 8, 16):
        x = where(lang.lane_index() >= distance, join(x, lang.shuffle_up(x, distance)), x)
    return x


class GroupedTileScheduler(TileScheduler):
    """Takes the groups in turn, so that the tiles in flight share few weights. A group's tiles start at its first row.

    They snake down one column and up the next, and a cluster takes consecutive ones. So an odd number of rows of tiles
    wastes none: a cluster at a turn has two columns, and each of its blocks is `alone` with its B.
    """

    def __init__(self, problem: Problem, block: BlockShape, raster_rows: int, ends: lang.Tensor) -> None:
        super().__init__(problem, block, raster_rows, False)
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
        group, raster_rows, cluster = self.groups.find(index), self._raster_rows * self._cluster, self._cluster
        top, first = 0, (index - group.before) * cluster
        if first >= raster_rows * self._columns:  # The tensor cores may be waiting, and a division is slow.
            raster_group, first = divide(first, raster_rows * self._columns)
            top = raster_group * raster_rows
        height = ceil_div(group.end - group.start, self._block.m) - top
        height = where(height < raster_rows, where(height > 1, height, 1), raster_rows)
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

    def is_idle(self, work: WorkTile, mma: TiledMma, warp: Index) -> lang.Value | bool:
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
        own.strategy = dataclasses.replace(strategy.in_boxes(strategy.multicast), multicast=1)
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
    def scheduler(self, problem: Problem, block: BlockShape, may_overlap: lang.Value | bool) -> TileScheduler:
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
