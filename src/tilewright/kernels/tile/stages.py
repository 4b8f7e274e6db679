"""Stages: the shared memory that operand tiles pass through, and the layouts that the tiles have there."""

import abc
import copy
import dataclasses
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.kernels.common import Component, bounded, ceil_div, divide
from tilewright.lang.values import Index

CHUNK_BYTES = 16
GROUP_ROWS = 8  # The matrices that ldmatrix and wgmma read have this many rows.
WIDEST_SWIZZLE = 128


class OperandTile(NamedTuple):
    """The part of an operand that one step multiplies. `k` is the axis that is summed over, and `outer` the other.

    Its rows are contiguous in memory, and run along K if it is `k_major`.
    """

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

    def orient(self, first: Any, second: Any) -> tuple[Any, Any]:
        """Turns (row, column) into (outer, k), and the other way round."""
        return (first, second) if self.k_major else (second, first)

    def __str__(self) -> str:
        return f"{self.rows} x {self.columns} {self.dtype}"


@dataclasses.dataclass(frozen=True)
class Layout(Component, abc.ABC):
    """A layout cuts an operand tile into atoms, which are stored one after another. A subclass gives their shape."""

    @abc.abstractmethod
    def atom(self, tile: OperandTile) -> tuple[int, int]:
        """Returns the rows and columns of one atom."""

    def by_columns(self) -> bool:
        """Returns whether the atom below comes next, rather than the one to the right."""
        return False

    def refusal(self, tile: OperandTile) -> str | None:
        rows, columns = self.atom(tile)
        if not columns or tile.rows % rows or tile.columns % columns:
            return f"an operand tile of {tile} is not a whole number of atoms of {rows} x {columns}"
        return None

    def buffer_bytes(self, tile: OperandTile) -> int:
        """Returns the distance from one buffer of a stage to the next."""
        alignment = self.alignment(tile)
        return int(ceil_div(self.size(tile) * tile.dtype.itemsize, alignment) * alignment)

    def alignment(self, tile: OperandTile) -> int:
        """Returns the bytes that a buffer must be aligned to."""
        return 128

    def size(self, tile: OperandTile) -> int:
        """Returns how many elements a buffer takes, padding included."""
        return tile.rows * tile.columns

    def run(self, tile: OperandTile) -> int:
        """Returns how many elements of a row stay side by side."""
        return self.atom(tile)[1]

    def offset(self, tile: OperandTile, row: Index, column: Index) -> Any:
        """Returns where an element lies in a buffer."""
        rows, columns = self.atom(tile)
        across, column = (0, column) if columns == tile.columns else divide(column, columns)
        if self.by_columns():
            return (across * tile.rows + row) * columns + column
        down, row = divide(row, rows)
        return ((down * (tile.columns // columns) + across) * rows + row) * columns + column

    def position(self, tile: OperandTile, number: Index) -> tuple[Any, Any]:
        """Returns the row and column of the element that is `number` in the order of the atoms."""
        rows, columns = self.atom(tile)
        number, column = divide(number, columns)
        if self.by_columns():
            across, row = divide(number, tile.rows)
            return row, across * columns + column
        number, row = divide(number, rows)
        down, across = divide(number, tile.columns // columns)
        return down * rows + row, across * columns + column

    def periods(self, tile: OperandTile) -> tuple[int, ...]:
        """Returns the values of `number` at which `position` first wraps round on each of its levels."""
        rows, columns = self.atom(tile)
        return (columns, columns * tile.rows) if self.by_columns() else (columns, rows * columns, rows * tile.columns)


@dataclasses.dataclass(frozen=True)
class StridedLayout(Layout):
    """Rows follow one another. `padding`, in bytes, spreads a column over the banks."""

    padding: int = bounded(CHUNK_BYTES, low=0)

    def atom(self, tile: OperandTile) -> tuple[int, int]:
        return 1, tile.columns

    def refusal(self, tile: OperandTile) -> str | None:
        if self.padding % CHUNK_BYTES:
            return f"the padding is {self.padding}; it must be a multiple of {CHUNK_BYTES} bytes"
        return None

    def size(self, tile: OperandTile) -> int:
        size: int = self.offset(tile, tile.rows, 0)
        return size

    def offset(self, tile: OperandTile, row: Index, column: Index) -> Any:
        return row * (tile.columns + self.padding // tile.dtype.itemsize) + column


@dataclasses.dataclass(frozen=True)
class ContiguousLayout(Layout):
    """Atoms have 8 rows of `row_bytes`, and follow one another in "row" or "column" order."""

    order: str = "row"
    row_bytes: int = CHUNK_BYTES

    def atom(self, tile: OperandTile) -> tuple[int, int]:
        return GROUP_ROWS, min(self.row_bytes // tile.dtype.itemsize, tile.columns)

    def by_columns(self) -> bool:
        return self.order == "column"

    def refusal(self, tile: OperandTile) -> str | None:
        if self.order not in ("row", "column"):
            return f"the order is {self.order!r}; it must be 'row' or 'column'"
        if self.row_bytes % CHUNK_BYTES:
            return f"row_bytes is {self.row_bytes}; it must be a multiple of {CHUNK_BYTES}"
        return super().refusal(tile)


@dataclasses.dataclass(frozen=True)
class SwizzledLayout(Layout):
    """Panels are up to 128 bytes wide, and their 16-byte chunks are permuted in each row as TMA and wgmma expect."""

    def span(self, tile: OperandTile) -> int:
        """Returns the bytes in a panel's row."""
        row_bytes = tile.columns * tile.dtype.itemsize
        return max(min(row_bytes & -row_bytes, WIDEST_SWIZZLE), 2 * CHUNK_BYTES)

    def atom(self, tile: OperandTile) -> tuple[int, int]:
        return GROUP_ROWS, self.span(tile) // tile.dtype.itemsize

    def by_columns(self) -> bool:
        return True

    def alignment(self, tile: OperandTile) -> int:
        return GROUP_ROWS * self.span(tile)

    def run(self, tile: OperandTile) -> int:
        return CHUNK_BYTES // tile.dtype.itemsize

    def offset(self, tile: OperandTile, row: Index, column: Index) -> Any:
        span, run = self.span(tile), self.run(tile)
        width = span // tile.dtype.itemsize
        panel, column = (0, column) if width == tile.columns else divide(column, width)
        chunk, within = divide(column, run)
        twist = divide(row, GROUP_ROWS)[1] // (WIDEST_SWIZZLE // span)
        return (panel * tile.rows + row) * width + (chunk ^ twist) * run + within


class Stage:
    """Shared memory for `buffers` operand tiles in one layout. Its methods take (outer, k) coordinates."""

    _origin: tuple[Index, Index] = 0, 0
    _constant = 0

    def __init__(self, layout: Layout, tile: OperandTile, buffers: int) -> None:
        self.layout, self.tile = layout, tile
        size = layout.buffer_bytes(tile) // tile.dtype.itemsize
        self.elements = lang.shared(tile.dtype, (buffers, size), alignment=layout.alignment(tile))

    def moved(self, outer: Index, k: Index) -> "Stage":
        """Returns the stage counted from another origin. A move by whole atoms becomes a constant in each address."""
        moved, steps = copy.copy(self), zip(self.tile.orient(outer, k), self.layout.atom(self.tile), strict=True)
        if all(isinstance(step, int) and step % size == 0 for step, size in steps):
            moved._constant += self.layout.offset(self.tile, *self.tile.orient(outer, k))
        else:
            moved._origin = self._origin[0] + outer, self._origin[1] + k
        return moved

    def transposed(self) -> "Stage":
        """Returns the same memory as the operand of an MMA that sums over the other axis."""
        transposed, (dtype, outer, k, k_major) = copy.copy(self), self.tile
        transposed.tile, transposed._origin = OperandTile(dtype, k, outer, not k_major), self._origin[::-1]
        return transposed

    def offset(self, outer: Index, k: Index) -> Any:
        """Returns an element's offset within a buffer."""
        return self._from_origin(outer, k) + self._constant

    def at(self, buffer: Index, outer: Index, k: Index) -> lang.Tensor:
        """Returns an element, for an instruction that takes its address."""
        element = self.elements[buffer].rebased().at(self._from_origin(outer, k)).rebased()
        return lang.Tensor(element.memory, self._constant, (), ())._indexed_by(element._indices)

    def _from_origin(self, outer: Index, k: Index) -> Any:
        return self.layout.offset(self.tile, *self.tile.orient(self._origin[0] + outer, self._origin[1] + k))

    def read(self, buffer: Index, outer: Index, k: Index, lanes: int = 1) -> lang.Value:
        """Loads a line along the outer axis, which starts on a multiple of its length."""
        run = 1 if self.tile.k_major else min(lanes, self.layout.run(self.tile))
        pieces = [self.elements.load((buffer, self.offset(outer + i, k)), run) for i in range(0, lanes, run)]
        return pieces[0] if len(pieces) == 1 else lang.line([x for piece in pieces for x in piece])

    def chunk(self, buffer: Index, outer: Index, k: Index) -> lang.Value:
        """Loads the four words of the 16 contiguous bytes that start at an element."""
        lanes = CHUNK_BYTES // self.tile.dtype.itemsize
        return self.elements.load((buffer, self.offset(outer, k)), lanes).bitcast(lang.uint32)

    def write(self, buffer: Index, outer: Index, k: Index, line: lang.Value, along_k: bool) -> None:
        """Converts and stores a line, which starts on a multiple of its length."""
        line = line.to(self.tile.dtype)
        run = min(line.lanes, self.layout.run(self.tile)) if along_k == self.tile.k_major else 1
        for i in range(0, line.lanes, run):
            piece = line if run == line.lanes else lang.line([line[i + j] for j in range(run)])
            self.elements.store((buffer, self.offset(outer, k + i) if along_k else self.offset(outer + i, k)), piece)
