"""Tile schedulers, which say which block computes which output tile, and which part of K."""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

from tilewright import lang
from tilewright.kernels.common import Component, bounded, ceil_div, divide, is_constant, unravel
from tilewright.kernels.tile.loaders import Loader, TileIterator
from tilewright.kernels.tile.mma.base import BlockShape, TiledMma
from tilewright.kernels.tile.pipeline import WARPGROUP_WARPS
from tilewright.lang.flow import Range
from tilewright.lang.values import Index, where

_OVERLAP_GRAIN = 16  # An edge tile moves back by a multiple of this, which keeps every line aligned.
_MAX_RASTER_ROWS = 1024  # The number of a raster group's tiles then fits in 32 bits.


class Problem(NamedTuple):
    """The matmul's sizes at run time. K is cut into `parts`."""

    batch: tuple[Index, ...]
    m: Index
    n: Index
    k: Index
    parts: Index = 1


class WorkTile(NamedTuple):
    """The first element of an output tile, and the part of K that it accumulates, which starts at `k`.

    Only the grouped matmuls set the next three. Rows from `end` on belong to the next group, and so does K from
    `k_end` on. A block that is `alone` needs a B that the rest of its cluster does not. Under `HalvedTail`, only the
    first `rows` are wanted.
    """

    batch: tuple[Index, ...]
    row: Index
    column: Index
    part: Index = 0
    k: Index = 0
    end: Index | None = None
    alone: lang.Value | bool = False
    k_end: Index | None = None
    rows: Index | None = None


class TileScheduler:
    """Gives a block its work tiles. The blocks of a cluster take tiles under one another.

    A raster group is `raster_rows` tiles tall. Going down it lets the tiles in flight share operands in the L2 cache.
    """

    def __init__(self, problem: Problem, block: BlockShape, raster_rows: int, overlaps: lang.Value | bool) -> None:
        self._sizes, self._overlaps = (problem.m, problem.n), overlaps
        self._block, self._cluster, self._splits = block, lang.cluster_size(), not is_constant(problem.parts, 1)
        self._outer = (*problem.batch, problem.parts) if self._splits else problem.batch
        self._raster_rows = max(raster_rows // self._cluster, 1)
        self._rows = ceil_div(problem.m, block.m * self._cluster)
        self._columns = ceil_div(problem.n, block.n)
        steps = ceil_div(where(problem.k > 0, problem.k, 1), block.k)
        self._steps: Index = divide(steps + problem.parts - 1, problem.parts)[0] if self._splits else steps

    def indices(self, first: Index = 0, every: int = 1) -> Range:
        """Returns the loop over the indices of the block's work tiles, or of one in `every` of them."""
        count, clusters = self._count(), lang.grid_size() // self._cluster
        return lang.loop(lang.cluster_index() + first * clusters, count, every * clusters, unroll=1).known_to_fit()

    def work_tile(self, index: Index) -> WorkTile:
        # Split off the batch, and the part of K.
        outer: tuple[Index, ...] = ()
        if self._outer:
            rest, index = divide(index, self._rows * self._columns)
            outer = unravel(rest, self._outer)

        # Find the raster group, of which the last may be short, and go through it column by column.
        height = self._raster_rows
        raster_group, within = divide(index, height * self._columns)
        top = raster_group * height
        column, row = divide(within, where(self._rows - top < height, self._rows - top, height))
        row = (top + row) * self._cluster + lang.cluster_rank() if self._cluster > 1 else top + row
        row, column = row * self._block.m, column * self._block.n

        if self._overlaps is not False:
            row, column = map(self._drawn_back, (row, column), self._sizes, self._block[:2])
        if self._splits:
            return WorkTile(outer[:-1], row, column, outer[-1], outer[-1] * self._steps * self._block.k)
        return WorkTile(outer, row, column)

    def steps(self, work: WorkTile) -> Index:
        """Returns how many steps a work tile takes along K, which is at least one."""
        return self._steps

    def previous_steps(self, index: Index) -> Index:
        """Returns the steps of the block's work tile before the one at `index`, or any number if there is none."""
        return self._steps

    def iterator(self, loader: Loader, work: WorkTile, outer: Index, thread: Index) -> TileIterator:
        """Returns what loads one operand of a work tile."""
        return TileIterator(loader, work.batch, outer, thread)

    def is_idle(self, work: WorkTile, mma: TiledMma, warp: Index) -> lang.Value | bool:
        """Returns whether the warp's whole warpgroup may skip a work tile."""
        return False

    def _count(self) -> Index:
        """Returns how many work tiles the clusters share."""
        return math.prod(self._outer, start=self._rows * self._columns)

    def _drawn_back(self, start: Index, size: Index, tile: int) -> Any:
        """Returns the start of a tile, moved back if it would hang over the edge."""
        grain = math.gcd(tile, _OVERLAP_GRAIN)
        last = ceil_div(size, grain) - tile // grain
        return where((start // grain > last) & self._overlaps, where(last > 0, last, 0), start // grain) * grain


class _HalvingScheduler(TileScheduler):
    """The work tiles from `_whole` on are the upper and lower halves of a cluster's rows."""

    def __init__(self, problem: Problem, block: BlockShape, raster_rows: int, overlaps: lang.Value | bool) -> None:
        super().__init__(problem, block, raster_rows, overlaps)
        self._tiles = TileScheduler(problem, block, raster_rows, False)
        count = self._tiles._count()
        self._halved: Index = halved_tiles(count, lang.grid_size() // self._cluster)
        self._whole: Index = count - self._halved

    def work_tile(self, index: Index) -> WorkTile:
        (m, n), half, past = self._sizes, self._block.m // 2, index - self._whole
        is_half, rank = past >= 0, lang.cluster_rank() if self._cluster > 1 else 0
        work = self._tiles.work_tile(where(is_half, self._whole + past // 2, index))
        row = work.row + where(is_half, (past % 2 * self._cluster - rank) * half, 0)
        rows, column = where(row >= m, 0, where(is_half, half, self._block.m)), work.column
        if self._overlaps is not False:
            row = where(is_half, self._drawn_back(row, m, half), self._drawn_back(row, m, self._block.m))
            column = self._drawn_back(column, n, self._block.n)
        return WorkTile(work.batch, where(rows > 0, row, 0), column, rows=rows)

    def is_idle(self, work: WorkTile, mma: TiledMma, warp: Index) -> lang.Value | bool:
        assert work.rows is not None
        return warp // WARPGROUP_WARPS * (self._block.m // 2) >= work.rows

    def _count(self) -> Index:
        return self._whole + 2 * self._halved


def halved_tiles(tiles: Any, clusters: Any) -> Any:
    """Returns how many tiles `HalvedTail` cuts in two: those of the last wave, if it leaves half the clusters idle."""
    rest = divide(tiles, clusters)[1]
    return where(2 * rest <= clusters, rest, 0)


@dataclasses.dataclass(frozen=True)
class TilePerBlock(Component):
    """Launches a block for each output tile. A raster group is `band` tiles tall.

    TMA is slow to fill in rows past an operand's end. With `overlaps`, a tile that would hang over the edge is drawn
    back, so some results are stored twice.
    """

    band: int = bounded(8, 1, _MAX_RASTER_ROWS)
    overlaps: bool = dataclasses.field(default=False, kw_only=True)
    persists: ClassVar[bool] = False
    splits: ClassVar[bool] = False

    def scheduler(self, problem: Problem, block: BlockShape, may_overlap: lang.Value | bool) -> TileScheduler:
        return TileScheduler(problem, block, self.band, self.overlaps and may_overlap)


@dataclasses.dataclass(frozen=True)
class Persistent(TilePerBlock):
    """Launches only as many blocks as run at once, so that one tile's loads overlap the store of the last."""

    band: int = bounded(16, 1, _MAX_RASTER_ROWS)
    persists: ClassVar[bool] = True


@dataclasses.dataclass(frozen=True)
class HalvedTail(Persistent):
    """Shares a short last wave among twice as many blocks, in each of which one of two cooperating warpgroups works.

    One warpgroup keeps the tensor cores busy, so that wave takes half the time, and K is still summed in one order.
    """

    def scheduler(self, problem: Problem, block: BlockShape, may_overlap: lang.Value | bool) -> TileScheduler:
        return _HalvingScheduler(problem, block, self.band, self.overlaps and may_overlap)


@dataclasses.dataclass(frozen=True)
class SplitK(Persistent):
    """Cuts K into `parts`, or by default into as many as fill the device.

    Each part's accumulators go to a workspace. A second kernel adds them in a fixed order, and applies the epilogue.
    """

    band: int = bounded(16, 1, _MAX_RASTER_ROWS, kw_only=True)
    parts: int | None = None
    splits: ClassVar[bool] = True
