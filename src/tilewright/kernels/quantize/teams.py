"""How the threads along a row share its blocks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.arrays.quant_format import WHOLE as WHOLE_AXIS
from tilewright.arrays.quant_format import QuantFormat
from tilewright.kernels.common import divide
from tilewright.kernels.quantize.lines import lanes_before, load_line, store_line
from tilewright.kernels.reduce.config import WHOLE, Design
from tilewright.kernels.reduce.layouts import Along, Line
from tilewright.lang.values import Index


class RowTask(NamedTuple):
    """All that is compiled in. A *team* of `seats` neighboring threads takes each block of scales."""

    function: str
    fmt: QuantFormat
    design: Design
    seats: int
    pdl: bool

    @property
    def by_row(self) -> bool:
        return self.fmt.block == (1, WHOLE_AXIS)

    @property
    def length(self) -> int:
        """Of what a team takes. With one scale for the row, that is a line."""
        return self.design.lanes if self.by_row or self.fmt.block is None else self.fmt.block[1]

    @property
    def deep(self) -> int:
        """How many of a thread's lines lie in one block."""
        return -(-self.length // (self.seats * self.design.lanes))

    @property
    def elements_per_step(self) -> int:
        return self.design.width // self.seats * max(self.design.depth // self.deep, 1) * self.length


class InTeams(Along):
    """No line crosses the end of a block. A line's `position` is the number of its block."""

    def __init__(self, task: RowTask, shape: Sequence[Index], parts: Index) -> None:
        super().__init__(task.design, shape, len(shape) - 1, parts, backwards=False, aligned=None)
        self._task = task
        self.blocks = divide(self.size + (task.length - 1), task.length)[0]
        self.lines_in_row = self.blocks * (task.seats * task.deep)

    def lines(self, step: Index) -> list[Line]:
        design, seats, deep = self.design, self._task.seats, self._task.deep
        if design.threads == 1:
            return [self.line_of(*divide(step, deep))]
        first = step * (design.depth // deep)
        blocks = [(first + i) * (design.width // seats) + self.seat // seats for i in range(design.depth // deep)]
        return [self.line_of(block, i) for block in blocks for i in range(deep)]

    def line_of(self, block: Any, number: Index) -> Line:
        """One of the thread's lines in a block."""
        task, lanes, whole = self._task, self.design.lanes, self.design.mode == WHOLE
        offset = (number * task.seats + self.seat % task.seats) * lanes
        valid = lanes_before(start := block * task.length + offset, self.size, lanes, whole)
        if task.deep * task.seats * lanes > task.length:
            valid = valid & lanes_before(offset, task.length, lanes, whole)
        return Line((start,), block, lanes, valid)

    def load(self, tensor: lang.Tensor, line: Line) -> Any:
        return load_line(tensor[self.rows[0][0]] if tensor.ndim > 1 else tensor, line.start[0], line.lanes, line.valid)

    def store(self, tensor: lang.Tensor, line: Line, value: Any) -> None:
        store_line(tensor[self.rows[0][0]], line.start[0], value, line.valid & self.rows[0][1])
