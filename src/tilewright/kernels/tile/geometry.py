"""The sizes, places and types that the components share.

M or N is an operand's outer axis, and K its other one, so that one loader serves either operand.
"""

from typing import Any, NamedTuple

from tilewright.arrays.dtypes import DType
from tilewright.lang.values import Index


class BlockShape(NamedTuple):
    """One block's output tile, and how much of K it takes in a step."""

    m: int
    n: int
    k: int


class Problem(NamedTuple):
    """The product's sizes at run time. K is cut into `parts`."""

    batch: tuple[Index, ...]
    m: Index
    n: Index
    k: Index
    parts: Index = 1


class WorkTile(NamedTuple):
    """The first element of an output tile, and which part of K it sums, starting at `k`.

    If it has an `end`, the rows from there on are another tile's. A block that is `alone` has a B that the others of
    its cluster do not want.
    """

    batch: tuple[Index, ...]
    row: Index
    column: Index
    part: Index = 0
    k: Index = 0
    end: Index | None = None
    alone: Any = False


class Operand(NamedTuple):
    """What the host knows of an operand: its dtype in memory, and whether K is its contiguous axis."""

    dtype: DType
    k_major: bool


class OperandTile(NamedTuple):
    """One step's share of an operand. Its rows are contiguous: they run along K if `k_major`."""

    dtype: DType
    outer: int
    k: int
    k_major: bool

    @property
    def rows(self) -> int:
        return self.outer if self.k_major else self.k

    @property
    def columns(self) -> int:
        return self.k if self.k_major else self.outer

    def turn(self, first: Any, second: Any) -> tuple[Any, Any]:
        """(outer, k) for (row, column), and the other way round."""
        return (first, second) if self.k_major else (second, first)

    def __str__(self) -> str:
        return f"{self.rows} x {self.columns} {self.dtype}"


def ceil_div(size: Any, step: Any) -> Any:
    """How many steps cover `size`."""
    return (size + (step - 1)) // step
