"""Where a thread's share of the rows lies."""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.kernels.common import cluster_number, divide, is_constant, unravel
from tilewright.kernels.reduce.config import RAGGED, WHOLE, Design
from tilewright.lang.math import minimum
from tilewright.lang.parameters import VECTOR_BYTES
from tilewright.lang.values import Index, where


class Line(NamedTuple):
    """`start` is its first element's index among the reduced axes. `position` counts in the row, for each lane."""

    start: tuple[Index, ...]
    position: Any
    lanes: int
    valid: Any


class Layout(abc.ABC):
    """A thread has a `seat` along its rows, and a `place` across the block's. `part` is the block's share of them.

    `rows` has the coordinates of each of its rows, and whether that one is its own. A thread past the end repeats the
    last row, so only its stores need a mask.
    """

    rows: list[tuple[tuple[Index, ...], Any]]
    lines_in_row: Any
    edges: Any = None  # how many elements lie outside the lines

    def __init__(self, design: Design, shape: Sequence[Index], kept: int, parts: Index, backwards: Any) -> None:
        self.design, self.parts = design, parts
        self._kept, self._reduced = shape[:kept], shape[kept:]
        self._count: Any = math.prod(self._kept)
        self.size: Any = math.prod(self._reduced)
        self.group: Any = cluster_number(backwards)
        slow, fast = divide(lang.thread_index(), design.breadth if design.across else design.width)
        seat, self.place = (slow, fast) if design.across else (fast, slow)
        self.seat: Any = lang.cast(seat if design.width > 1 else 0, self.group.dtype)
        self.part: Any = 0

    def lines(self, step: Index) -> list[Line]:
        """The thread's lines at one step along the row."""
        design = self.design
        block = step * design.cluster + (lang.cluster_rank() if design.cluster > 1 else 0)
        numbers = [(block * design.depth + i) * design.width + self.seat for i in range(design.depth)]
        return [self._line(number, number < self.lines_in_row) for number in numbers]

    def steps(self) -> Any:
        """The steps that are this block's."""
        per_step = self.design.width * self.design.depth * self.design.cluster
        count = divide(self.lines_in_row + (per_step - 1), per_step)[0]
        return lang.loop(self.part, count, self.parts, unroll=1).known_to_fit()

    def edge(self, number: Any) -> Line:
        """One of the `edges`."""
        raise NotImplementedError

    def at(self, tensor: lang.Tensor, position: Any = None) -> Any:
        """An element of each of the thread's rows. It is the first, or the one at `position` if that lies inside."""
        if position is None:
            return lang.line([self._by_row(tensor)[row] for row, _ in self.rows])
        inside = (position >= 0) & (position < self.size)
        starts = where(inside, position, 0).to(self.size.dtype)
        return lang.line(
            [
                tensor.load((*row, *unravel(start, self._reduced)), mask=mask)
                for (row, _), start, mask in zip(self.rows, starts, inside, strict=True)
            ]
        )

    def put(self, tensor: lang.Tensor, value: Any, mask: Any) -> None:
        """Writes one value for each row."""
        for (row, own), x in zip(self.rows, each_lane(value, len(self.rows)), strict=True):
            self._by_row(tensor).store(row, x, mask=own & mask)

    def _by_row(self, tensor: lang.Tensor) -> lang.Tensor:
        """Without the reduced axes, which may be empty."""
        return dataclasses.replace(tensor, shape=tuple(self._kept), strides=tensor.strides[: len(self._kept)])

    @abc.abstractmethod
    def load(self, tensor: lang.Tensor, line: Line) -> Any:
        """A line, or a scalar that stands for all its lanes. It is zero if the line is not valid."""

    @abc.abstractmethod
    def store(self, tensor: lang.Tensor, line: Line, value: Any) -> None: ...

    @abc.abstractmethod
    def _line(self, number: Any, valid: Any) -> Line: ...

    def _row(self, number: Any) -> tuple[tuple[Index, ...], Any]:
        return unravel(minimum(number, self._count - 1), self._kept), number < self._count


class Along(Layout):
    """Neighboring threads take neighboring lines of one row. `aligned` is a tensor whose lines are to be so."""

    def __init__(
        self, design: Design, shape: Sequence[Index], kept: int, parts: Index, backwards: Any, aligned: Any
    ) -> None:
        super().__init__(design, shape, kept, parts, backwards)
        if design.splits:
            self.group, self.part = divide(self.group, parts)
        self.rows = [self._row(self.group * design.breadth + self.place if design.breadth > 1 else self.group)]
        self._head: Any = 0
        if design.mode == RAGGED and aligned is not None:
            self._head = minimum(-aligned[self.rows[0][0]]._offset % design.grain, self.size)
        self.lines_in_row = (self.size - self._head) // design.lanes
        if design.mode == RAGGED:
            self.edges = self.size - self.lines_in_row * design.lanes

    def edge(self, number: Any) -> Line:
        position = where(number < self._head, number, number + (self.size - self.edges))
        return Line((position,), position, 1, number < self.edges)

    def load(self, tensor: lang.Tensor, line: Line) -> Any:
        lanes = 1 if is_constant(tensor.strides[-1], 0) else line.lanes
        window, index = self._window(tensor, line)
        return window.load(index, lanes, mask=line.valid)

    def store(self, tensor: lang.Tensor, line: Line, value: Any) -> None:
        window, index = self._window(tensor, line)
        window.store(index, as_line(value, line.lanes), mask=line.valid & self.rows[0][1])

    def _line(self, number: Any, valid: Any) -> Line:
        lanes, (*outer, last) = self.design.lanes, self._reduced
        *index, column = unravel(number, (*outer, last // lanes))
        first = self._head + number * lanes
        position = first + lang.line(range(lanes)) if lanes > 1 else first
        return Line((*index, column * lanes), position, lanes, valid)

    def _window(self, tensor: lang.Tensor, line: Line) -> tuple[lang.Tensor, tuple[Index, ...]]:
        """The row, from where its lines start."""
        row = tensor[self.rows[0][0]]
        if line.lanes == 1 or is_constant(self._head, 0):
            return row, line.start
        start = row._offset + self._head * row.strides[0]
        if tensor._memory.alignment >= VECTOR_BYTES:
            start = start // line.lanes * line.lanes  # which changes nothing, and proves the alignment
        return dataclasses.replace(row, _offset=start, shape=(self.size - self._head,)), line.start


class Across(Layout):
    """Neighboring threads take neighboring rows, and a line has one element of each of several."""

    def __init__(self, design: Design, shape: Sequence[Index], kept: int, parts: Index, backwards: Any) -> None:
        super().__init__(design, shape, kept, parts, backwards)
        if design.splits:
            self.part, self.group = divide(self.group, divide(lang.grid_size(), parts)[0])
        self.lines_in_row, lanes = self.size, design.lanes
        if design.mode == WHOLE:
            number, lines = self.group * design.breadth + self.place, self._count // lanes
            *outer, last = unravel(minimum(number, lines - 1), (*self._kept[:-1], self._kept[-1] // lanes))
            self.rows = [((*outer, last * lanes + lane), number < lines) for lane in range(lanes)]
        else:
            self.rows = [self._row((self.group * lanes + lane) * design.breadth + self.place) for lane in range(lanes)]

    def load(self, tensor: lang.Tensor, line: Line) -> Any:
        window = self._window(tensor, line)
        if self.design.mode == WHOLE or all(is_constant(x, 0) for x in window.strides):
            lanes = 1 if is_constant(window.strides[-1], 0) else line.lanes
            return window.load(self.rows[0][0], lanes, mask=line.valid)
        return lang.line([window.load(row, mask=line.valid) for row, _ in self.rows])

    def store(self, tensor: lang.Tensor, line: Line, value: Any) -> None:
        window = self._window(tensor, line)
        values = [as_line(value, line.lanes)] if self.design.mode == WHOLE else each_lane(value, line.lanes)
        for (row, own), x in zip(self.rows, values, strict=False):
            window.store(row, x, mask=own & line.valid)

    def _line(self, number: Any, valid: Any) -> Line:
        return Line(unravel(number, self._reduced), number, self.design.lanes, valid)

    def _window(self, tensor: lang.Tensor, line: Line) -> lang.Tensor:
        window: lang.Tensor = tensor[(*[slice(None)] * len(self._kept), *line.start)]
        return window


def each_lane(x: Any, lanes: int) -> list[Any]:
    """The scalars of a line. A scalar stands for all of them."""
    return list(x) if getattr(x, "lanes", 1) > 1 else [x] * lanes


def as_line(x: Any, lanes: int) -> Any:
    """`x` with that many lanes."""
    return x if x.lanes == lanes else lang.line([x] * lanes)
