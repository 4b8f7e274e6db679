"""Tiling layouts: how a sheet lies in shared memory. Each cuts it into tiles that are stored one after another."""

import abc
import dataclasses
from typing import Any

from tilewright.kernels.common import divide
from tilewright.kernels.tile.component import Component, bounded
from tilewright.kernels.tile.geometry import OperandTile
from tilewright.lang.values import Index

CHUNK_BYTES = 16
GROUP_ROWS = 8  # of the matrices that ldmatrix and wgmma read
WIDEST_SWIZZLE = 128


@dataclasses.dataclass(frozen=True)
class Layout(Component, abc.ABC):
    """A subclass gives the shape of a tile."""

    @abc.abstractmethod
    def tile(self, sheet: OperandTile) -> tuple[int, int]:
        """The rows and columns of one tile."""

    def by_columns(self) -> bool:
        """Whether the tile under one comes next, rather than the one beside it."""
        return False

    def refusal(self, sheet: OperandTile) -> str | None:
        rows, columns = self.tile(sheet)
        if not columns or sheet.rows % rows or sheet.columns % columns:
            return f"a sheet of {sheet} is not a whole number of tiles of {rows} x {columns}"
        return None

    def alignment(self, sheet: OperandTile) -> int:
        """The bytes that a sheet must start on."""
        return 128

    def size(self, sheet: OperandTile) -> int:
        """The elements that a sheet takes."""
        return sheet.rows * sheet.columns

    def run(self, sheet: OperandTile) -> int:
        """How many elements of a row stay side by side."""
        return self.tile(sheet)[1]

    def offset(self, sheet: OperandTile, row: Index, column: Index) -> Any:
        """Where an element lies."""
        rows, columns = self.tile(sheet)
        across, column = (0, column) if columns == sheet.columns else divide(column, columns)
        if self.by_columns():
            return (across * sheet.rows + row) * columns + column
        down, row = divide(row, rows)
        return ((down * (sheet.columns // columns) + across) * rows + row) * columns + column

    def position(self, sheet: OperandTile, number: Index) -> tuple[Any, Any]:
        """The row and column of the element that is `number` in the order of the tiles."""
        rows, columns = self.tile(sheet)
        number, column = divide(number, columns)
        if self.by_columns():
            across, row = divide(number, sheet.rows)
            return row, across * columns + column
        number, row = divide(number, rows)
        down, across = divide(number, sheet.columns // columns)
        return down * rows + row, across * columns + column

    def periods(self, sheet: OperandTile) -> tuple[int, ...]:
        """The values of `number` at which `position` first wraps round on each of its levels."""
        rows, columns = self.tile(sheet)
        return (columns, columns * sheet.rows) if self.by_columns() else (columns, rows * columns, rows * sheet.columns)


@dataclasses.dataclass(frozen=True)
class StridedLayout(Layout):
    """Row after row. `padding`, in bytes, spreads a column over the banks."""

    padding: int = bounded(CHUNK_BYTES, low=0)

    def tile(self, sheet: OperandTile) -> tuple[int, int]:
        return 1, sheet.columns

    def refusal(self, sheet: OperandTile) -> str | None:
        if self.padding % CHUNK_BYTES:
            return f"the padding is {self.padding}; it must be a multiple of {CHUNK_BYTES} bytes"
        return None

    def size(self, sheet: OperandTile) -> int:
        size: int = self.offset(sheet, sheet.rows, 0)
        return size

    def offset(self, sheet: OperandTile, row: Index, column: Index) -> Any:
        return row * (sheet.columns + self.padding // sheet.dtype.itemsize) + column


@dataclasses.dataclass(frozen=True)
class ContiguousLayout(Layout):
    """Tiles of 8 rows of `row_bytes`, in "row" or "column" order."""

    order: str = "row"
    row_bytes: int = CHUNK_BYTES

    def tile(self, sheet: OperandTile) -> tuple[int, int]:
        return GROUP_ROWS, min(self.row_bytes // sheet.dtype.itemsize, sheet.columns)

    def by_columns(self) -> bool:
        return self.order == "column"

    def refusal(self, sheet: OperandTile) -> str | None:
        if self.order not in ("row", "column"):
            return f"the order is {self.order!r}; it must be 'row' or 'column'"
        if self.row_bytes % CHUNK_BYTES:
            return f"row_bytes is {self.row_bytes}; it must be a multiple of {CHUNK_BYTES}"
        return super().refusal(sheet)


@dataclasses.dataclass(frozen=True)
class SwizzledLayout(Layout):
    """Panels up to 128 bytes wide, whose 16-byte chunks are permuted within each row as TMA and wgmma have them."""

    def span(self, sheet: OperandTile) -> int:
        """The bytes in a panel's row."""
        row_bytes = sheet.columns * sheet.dtype.itemsize
        return max(min(row_bytes & -row_bytes, WIDEST_SWIZZLE), 2 * CHUNK_BYTES)

    def tile(self, sheet: OperandTile) -> tuple[int, int]:
        return GROUP_ROWS, self.span(sheet) // sheet.dtype.itemsize

    def by_columns(self) -> bool:
        return True

    def alignment(self, sheet: OperandTile) -> int:
        return GROUP_ROWS * self.span(sheet)

    def run(self, sheet: OperandTile) -> int:
        return CHUNK_BYTES // sheet.dtype.itemsize

    def offset(self, sheet: OperandTile, row: Index, column: Index) -> Any:
        span, run = self.span(sheet), self.run(sheet)
        width = span // sheet.dtype.itemsize
        panel, column = (0, column) if width == sheet.columns else divide(column, width)
        chunk, within = divide(column, run)
        twist = divide(row, GROUP_ROWS)[1] // (WIDEST_SWIZZLE // span)
        return (panel * sheet.rows + row) * width + (chunk ^ twist) * run + within
