"""Schedules: which block computes which output tile, and which part of K."""

import dataclasses
import math
from typing import Any, ClassVar

from tilewright import lang
from tilewright.kernels.common import divide, is_constant, unravel
from tilewright.kernels.tile.component import Component, bounded
from tilewright.kernels.tile.geometry import BlockShape, Problem, WorkTile, ceil_div
from tilewright.lang.flow import Range
from tilewright.lang.values import Index, where

_OVERLAP_GRAIN = 16  # keeps every line aligned
_TALLEST_BAND = 1024  # so that the number of a band's tiles fits in 32 bits


class TileScheduler:
    """One block's share of the tiles, each of `steps` steps. The blocks of a cluster take tiles under one another.

    Tiles are numbered down bands of `band` rows, so that those in flight together share operands in the L2 cache.
    """

    def __init__(self, problem: Problem, block: BlockShape, band: int, overlaps: Any) -> None:
        self._sizes, self._overlaps = (problem.m, problem.n), overlaps
        self._block, self._cluster, self._splits = block, lang.cluster_size(), not is_constant(problem.parts, 1)
        self._outer = (*problem.batch, problem.parts) if self._splits else problem.batch
        self._band = max(band // self._cluster, 1)
        self._rows = ceil_div(problem.m, block.m * self._cluster)
        self._columns = ceil_div(problem.n, block.n)
        steps = ceil_div(where(problem.k > 0, problem.k, 1), block.k)
        self.steps = divide(steps + problem.parts - 1, problem.parts)[0] if self._splits else steps

    def tiles(self, first: Index = 0, every: int = 1) -> Range:
        """The numbers of the block's tiles, or of one in `every` of them."""
        count = self._rows * self._columns
        for size in self._outer:
            count = count * size
        clusters = lang.grid_size() // self._cluster
        return lang.loop(lang.cluster_index() + first * clusters, count, every * clusters, unroll=1).known_to_fit()

    def place(self, tile: Index) -> WorkTile:
        outer: tuple[Index, ...] = ()
        if self._outer:
            rest, tile = divide(tile, self._rows * self._columns)
            outer = unravel(rest, self._outer)
        band, within = divide(tile, self._band * self._columns)
        top = band * self._band
        column, row = divide(within, where(self._rows - top < self._band, self._rows - top, self._band))
        row = (top + row) * self._cluster + lang.cluster_rank() if self._cluster > 1 else top + row
        row, column = row * self._block.m, column * self._block.n
        if self._overlaps is not False:
            row, column = map(self._drawn_back, (row, column), self._sizes, self._block[:2])
        if self._splits:
            return WorkTile(outer[:-1], row, column, outer[-1], outer[-1] * self.steps * self._block.k)
        return WorkTile(outer, row, column)

    def _drawn_back(self, start: Index, size: Index, tile: int) -> Any:
        grain = math.gcd(tile, _OVERLAP_GRAIN)
        last = ceil_div(size, grain) - tile // grain
        return where((start // grain > last) & self._overlaps, where(last > 0, last, 0), start // grain) * grain


@dataclasses.dataclass(frozen=True)
class TilePerBlock(Component):
    """A block for each tile.

    TMA is slow to fill in rows past an operand's end. With `overlaps`, a tile that would hang over the edge is drawn
    back, so some results are stored twice.
    """

    band: int = bounded(8, 1, _TALLEST_BAND)
    overlaps: bool = dataclasses.field(default=False, kw_only=True)
    persists: ClassVar[bool] = False
    splits: ClassVar[bool] = False

    def walk(self, problem: Problem, block: BlockShape, may_overlap: Any) -> TileScheduler:
        return TileScheduler(problem, block, self.band, self.overlaps and may_overlap)


@dataclasses.dataclass(frozen=True)
class Persistent(TilePerBlock):
    """Only as many blocks as run at once, so that one tile's loads overlap the store of the last."""

    band: int = bounded(16, 1, _TALLEST_BAND)
    persists: ClassVar[bool] = True


@dataclasses.dataclass(frozen=True)
class SplitK(Persistent):
    """Cuts K into `parts`, or by default into as many as fill the device.

    Each part's sums go to a workspace. A second kernel adds them up in a fixed order, and applies the epilogue.
    """

    band: int = bounded(16, 1, _TALLEST_BAND, kw_only=True)
    parts: int | None = None
    splits: ClassVar[bool] = True
