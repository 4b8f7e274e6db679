"""Schedules: which block computes which output tile."""

import dataclasses
from typing import ClassVar

from tilewright import lang
from tilewright.kernels.gemm.geometry import BlockShape, Place, Problem, ceil_div
from tilewright.lang.flow import Range
from tilewright.lang.values import Index, common_dtype, where


class Walk:
    """One block's share of the tiles. The blocks of a cluster take tiles that lie under one another.

    Tiles are numbered down bands of `band` rows, so that those in flight together share operands in the L2 cache.
    """

    def __init__(self, problem: Problem, block: BlockShape, band: int) -> None:
        self._batch, self._block, self._cluster = problem.batch, block, lang.cluster_size()
        self._band = max(band // self._cluster, 1)
        self._rows = ceil_div(problem.m, block.m * self._cluster)
        self._columns = ceil_div(problem.n, block.n)

    def tiles(self, first: Index = 0, every: int = 1) -> Range:
        """The numbers of the block's tiles, or of one in `every` of them."""
        count = self._rows * self._columns
        for size in self._batch:
            count = count * size
        clusters = lang.grid_size() // self._cluster
        return lang.loop(lang.cluster_index() + first * clusters, count, every * clusters, unroll=1)

    def place(self, tile: Index) -> Place:
        batch: tuple[Index, ...] = ()
        if self._batch:
            rest, tile = _divide(tile, self._rows * self._columns)
            for size in reversed(self._batch[1:]):
                rest, position = _divide(rest, size)
                batch = (position, *batch)
            batch = (rest, *batch)
        band, within = _divide(tile, self._band * self._columns)
        top = band * self._band
        column, row = _divide(within, where(self._rows - top < self._band, self._rows - top, self._band))
        return Place(batch, ((top + row) * self._cluster + lang.cluster_rank()) * self._block.m, column * self._block.n)


def _divide(a: Index, b: Index) -> tuple[lang.Value, lang.Value]:
    """`divmod` of numbers that are not negative, which is shorter without a sign."""
    signed = common_dtype(a, b)[0]
    unsigned = f"uint{signed.bits}"
    quotient = (lang.cast(a, unsigned) // lang.cast(b, unsigned)).to(signed)
    return quotient, a - quotient * b


@dataclasses.dataclass(frozen=True)
class TilePerBlock:
    """A block for each tile."""

    band: int = 8
    persists: ClassVar[bool] = False

    def walk(self, problem: Problem, block: BlockShape) -> Walk:
        return Walk(problem, block, self.band)


@dataclasses.dataclass(frozen=True)
class Persistent(TilePerBlock):
    """Only as many blocks as run at once, so that one tile's loads overlap the store of the last."""

    band: int = 16
    persists: ClassVar[bool] = True
