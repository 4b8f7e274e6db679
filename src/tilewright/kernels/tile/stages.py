"""Stages: the shared-memory buffers that an operand passes through."""

import copy
from typing import Any

from tilewright import lang
from tilewright.kernels.tile.geometry import OperandTile, ceil_div
from tilewright.kernels.tile.layouts import CHUNK_BYTES, Layout
from tilewright.lang.values import Index


def buffer_bytes(layout: Layout, sheet: OperandTile) -> int:
    """The distance from one buffer of a stage to the next."""
    alignment = layout.alignment(sheet)
    return int(ceil_div(layout.size(sheet) * sheet.dtype.itemsize, alignment) * alignment)


class Stage:
    """`buffers` sheets in one layout."""

    _origin: tuple[Index, Index] = 0, 0
    _constant = 0

    def __init__(self, layout: Layout, sheet: OperandTile, buffers: int) -> None:
        self.layout, self.sheet = layout, sheet
        size = buffer_bytes(layout, sheet) // sheet.dtype.itemsize
        self._elements = lang.shared(sheet.dtype, (buffers, size), alignment=layout.alignment(sheet))

    def moved(self, outer: Index, k: Index) -> "Stage":
        """The stage counted from another origin. A move by whole tiles becomes a constant in each address."""
        moved, steps = copy.copy(self), zip(self.sheet.turn(outer, k), self.layout.tile(self.sheet), strict=True)
        if all(isinstance(step, int) and step % size == 0 for step, size in steps):
            moved._constant += self.layout.offset(self.sheet, *self.sheet.turn(outer, k))
        else:
            moved._origin = self._origin[0] + outer, self._origin[1] + k
        return moved

    def offset(self, outer: Index, k: Index) -> Any:
        """An element's place within a buffer."""
        return self._from_origin(outer, k) + self._constant

    def at(self, buffer: Index, outer: Index, k: Index) -> lang.Tensor:
        """An element, for an instruction that takes its address."""
        element = self._elements[buffer]._rebased().at(self._from_origin(outer, k))._rebased()
        return lang.Tensor(element._memory, self._constant, (), ())._indexed_by(element._indices)

    def _from_origin(self, outer: Index, k: Index) -> Any:
        return self.layout.offset(self.sheet, *self.sheet.turn(self._origin[0] + outer, self._origin[1] + k))

    def read(self, buffer: Index, outer: Index, k: Index, lanes: int = 1) -> lang.Value:
        """A line along the outer axis, which starts on a multiple of its length."""
        run = 1 if self.sheet.k_major else min(lanes, self.layout.run(self.sheet))
        pieces = [self._elements.load((buffer, self.offset(outer + i, k)), run) for i in range(0, lanes, run)]
        return pieces[0] if len(pieces) == 1 else lang.line([x for piece in pieces for x in piece])

    def chunk(self, buffer: Index, outer: Index, k: Index) -> lang.Value:
        """The four words of the 16 contiguous bytes that start at an element."""
        lanes = CHUNK_BYTES // self.sheet.dtype.itemsize
        return self._elements.load((buffer, self.offset(outer, k)), lanes).bitcast(lang.uint32)

    def write(self, buffer: Index, outer: Index, k: Index, line: lang.Value, along_k: bool) -> None:
        """Converts and stores a line, which starts on a multiple of its length."""
        line = line.to(self.sheet.dtype)
        run = min(line.lanes, self.layout.run(self.sheet)) if along_k == self.sheet.k_major else 1
        for i in range(0, line.lanes, run):
            piece = line if run == line.lanes else lang.line([line[i + j] for j in range(run)])
            self._elements.store((buffer, self.offset(outer, k + i) if along_k else self.offset(outer + i, k)), piece)
