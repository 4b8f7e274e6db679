"""Where a thread's results lie, which is all that accumulators and epilogues know of a tile."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.lang.values import Index


class FragmentLayout(NamedTuple):
    """A thread has `rows` x `columns` stacks. A stack is `stack` lines under one another, each `lanes` long.

    `position(row, column, line)` is a line's first row and column within the block's tile. The second half of a
    thread's columns lies half a tile to the right of the first.
    """

    rows: int
    columns: int
    stack: int
    lanes: int
    position: Callable[[Index, Index, Index], tuple[Index, Index]]
    in_registers: bool = True  # so every index must unroll to a constant

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Of a tensor of sums."""
        return self.rows, self.columns, self.stack, self.lanes

    @lang.function
    def for_each(self, visit: Callable[[Index, Index], None]) -> None:
        """Calls `visit(row, column)` for each stack. It is traced once."""
        for row in lang.loop(self.rows, unroll=self.rows if self.in_registers else None):
            for column in lang.loop(self.columns, unroll=self.columns if self.in_registers else None):
                visit(row, column)


class Fragments(NamedTuple):
    """`values(row, column, line)` has what the epilogue gets for each lane of that line."""

    layout: FragmentLayout
    values: Callable[[Index, Index, Index], list[Any]]

    @staticmethod
    def of(layout: FragmentLayout, sums: lang.Tensor) -> "Fragments":
        return Fragments(layout, lambda *index: list(sums.load((*index, 0), layout.lanes)))

    def paired(self) -> "Fragments":
        """The left half of the tile, where each value is paired with the one in the right half."""
        half = self.layout.columns // 2

        def values(row: Index, column: Index, line: Index) -> list[Any]:
            return list(zip(self.values(row, column, line), self.values(row, column + half, line), strict=True))

        return Fragments(self.layout._replace(columns=half), values)
