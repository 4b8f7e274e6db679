"""The layout in which Hopper's backward pass adds up dQ in float32, and a reader for a kernel that takes it from there.

A tile of queries lies in panels of 64 columns. In each row of a panel the groups of 8 columns are swizzled, so that the
warp that adds to it meets no bank conflict.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.kernels.common import ceil_div, divide
from tilewright.lang import Tensor, Value
from tilewright.lang.values import Index

PANEL, _TILE_ELEMENTS, _GROUP, _SWIZZLED_ROWS = 64, 8192, 8, 4


def shape_of(q: Sequence[int]) -> tuple[int, ...]:
    """Returns the batch, the tiles, the heads, the panels, and a panel's rows and columns, given the shape of Q."""
    batch, heads, length, size = q
    queries = queries_of(size)
    return batch, ceil_div(length, queries), heads, ceil_div(size, PANEL), queries, PANEL


def queries_of(size: int) -> int:
    """Returns how many queries a tile has, for heads of this size."""
    return int(_TILE_ELEMENTS // (ceil_div(size, PANEL) * PANEL))


def swizzled(row: Index, column: Index) -> Any:
    """Returns where an element lies in its row of a panel."""
    group, within = divide(column, _GROUP)
    return (group ^ divide(row, _SWIZZLED_ROWS)[1]) * _GROUP + within


class Reader(NamedTuple):
    """Reads the sums, times `scale`, as if they were a tensor of this (B, S, H, size) `shape`."""

    sums: Tensor
    shape: Sequence[Index]
    size: int
    scale: float

    def load(self, index: Sequence[Index], lanes: int, mask: Any) -> Value:
        return self.sums.load(self._place(index), lanes, mask=mask) * self.scale

    def prefetch(self, index: Sequence[Index], **keywords: Any) -> None:
        self.sums.prefetch(self._place(index), **keywords)

    def _place(self, index: Sequence[Index]) -> tuple[Index, ...]:
        batch, query, head, column = index
        (tile, row), (panel, column) = divide(query, queries_of(self.size)), divide(column, PANEL)
        return batch, tile, head, panel, row, swizzled(row, column)
