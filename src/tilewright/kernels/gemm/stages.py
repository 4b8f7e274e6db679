"""Stages: the shared-memory buffers that an operand passes through."""

from typing import Any

from tilewright import lang
from tilewright.kernels.gemm.geometry import Sheet, ceil_div
from tilewright.kernels.gemm.layouts import Layout
from tilewright.lang.values import Index


def buffer_bytes(layout: Layout, sheet: Sheet) -> int:
    """The distance from one buffer of a stage to the next."""
    alignment = layout.alignment(sheet)
    return int(ceil_div(layout.size(sheet) * sheet.dtype.itemsize, alignment) * alignment)


class Stage:
    """`buffers` sheets in one layout."""

    def __init__(self, layout: Layout, sheet: Sheet, buffers: int) -> None:
        self.layout, self.sheet = layout, sheet
        size = buffer_bytes(layout, sheet) // sheet.dtype.itemsize
        self._elements = lang.shared(sheet.dtype, (buffers, size), alignment=layout.alignment(sheet))

    def offset(self, outer: Index, k: Index) -> Any:
        """An element's place within a buffer."""
        return self.layout.offset(self.sheet, *self.sheet.turn(outer, k))

    def at(self, buffer: Index, outer: Index, k: Index) -> lang.Tensor:
        """An element, for an instruction that takes its address."""
        return self._elements[buffer]._rebased().at(self.offset(outer, k))

    def read(self, buffer: Index, outer: Index, k: Index, lanes: int = 1) -> lang.Value:
        """A line along the outer axis, which starts on a multiple of its length."""
        run = 1 if self.sheet.k_major else min(lanes, self.layout.run(self.sheet))
        pieces = [self._elements.load((buffer, self.offset(outer + i, k)), run) for i in range(0, lanes, run)]
        return pieces[0] if len(pieces) == 1 else lang.line([x for piece in pieces for x in piece])

    def write(self, buffer: Index, outer: Index, k: Index, line: lang.Value, along_k: bool) -> None:
        """Converts and stores a line, which starts on a multiple of its length."""
        line = line.to(self.sheet.dtype)
        run = min(line.lanes, self.layout.run(self.sheet)) if along_k == self.sheet.k_major else 1
        for i in range(0, line.lanes, run):
            piece = line if run == line.lanes else lang.line([line[i + j] for j in range(run)])
            self._elements.store((buffer, self.offset(outer, k + i) if along_k else self.offset(outer + i, k)), piece)
