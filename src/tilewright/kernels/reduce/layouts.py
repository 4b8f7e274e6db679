"""A thread layout says which elements of which rows each thread takes."""

import abc
import copy
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

from tilewright import lang
from tilewright.kernels.common import cluster_number, divide, is_constant, unravel
from tilewright.kernels.reduce.configs import RAGGED, WHOLE, RowConfig
from tilewright.lang import Tensor, Value
from tilewright.lang.math import minimum
from tilewright.lang.parameters import VECTOR_BYTES
from tilewright.lang.values import Index, where

Coordinates = tuple[Index, ...]


class Line(NamedTuple):
    """`start` is the line's first index among the reduced axes. `position` counts along the row, for each lane."""

    start: Coordinates
    position: Value
    lanes: int
    valid: Value


class ThreadLayout(abc.ABC):
    """A block takes the rows of one `row_tile`, and of each row one `split` out of `splits`.

    `rows` has the coordinates of each of the thread's rows, and whether that one is in bounds. A thread past the end
    repeats the last row, so only its stores need a mask.
    """

    rows: list[tuple[Coordinates, Value]]
    lines_in_row: Value
    edges: Value | None = None  # A ragged row has this many single elements outside its lines.
    _head: Index = 0  # This many of them come before the first line.

    def __init__(
        self, config: RowConfig, shape: Sequence[Index], kept: int, splits: Index, backwards: Value | bool
    ) -> None:
        self.config, self.splits = config, splits
        self._kept, self._reduced = shape[:kept], shape[kept:]
        self._row_count: Any = math.prod(self._kept)
        self.size: Any = math.prod(self._reduced)
        self.row_tile: Value = cluster_number(backwards)
        slow, fast = divide(lang.thread_index(), config.thread_rows if config.across else config.threads_per_row)
        thread_in_row, self.thread_row = (slow, fast) if config.across else (fast, slow)
        self.thread_in_row = lang.cast(thread_in_row if config.threads_per_row > 1 else 0, self.row_tile.dtype)
        self.split: Index = 0

    def cluster_rank(self) -> Index:
        return lang.cluster_rank() if self.config.cluster > 1 else 0

    def sync_row(self) -> None:
        """Waits for the threads that share the row. The rows of a persistent block do not wait for each other."""
        if self.config.prefetch and self.config.thread_rows > 1:
            lang.sync_named(1 + self.thread_row, self.config.threads_per_row)
        else:
            lang.sync_cluster()

    def lines(self, step: Index) -> list[Line]:
        """Locates the thread's lines at one step along the row."""
        count, threads = self.config.lines_per_thread, self.config.threads_per_row
        block = step * self.config.cluster + self.cluster_rank()
        numbers = [(block * count + i) * threads + self.thread_in_row for i in range(count)]
        return [self._line(number, number < self.lines_in_row) for number in numbers]

    def held_lines(self) -> list[Line]:
        """Locates all the thread's lines of a row that takes one step, and its single element of a ragged one."""
        lines = self.lines(0)
        if self.edges is not None:
            lines.append(self.edge(self.thread_in_row + self.cluster_rank() * self.config.threads_per_row))
        return lines

    def steps(self) -> Iterable[Value]:
        """Loops over the steps that this block takes."""
        per_step = self.config.threads_per_row * self.config.lines_per_thread * self.config.cluster
        count = divide(self.lines_in_row + (per_step - 1), per_step)[0]
        return lang.loop(self.split, count, self.splits, unroll=1).known_to_fit()

    def edge(self, number: Value) -> Line:
        """Locates one of the `edges`."""
        assert self.edges is not None
        position = where(number < self._head, number, number + (self.size - self.edges))
        return Line((position,), position, 1, number < self.edges)

    def load_scalars(self, tensor: Tensor, position: Value | None = None) -> Value:
        """Loads an element of each of the thread's rows: the first, or the one at `position` if that lies inside."""
        if position is None:
            return lang.line([self._without_reduced_axes(tensor)[row] for row, _ in self.rows])
        inside = (position >= 0) & (position < self.size)
        starts = where(inside, position, 0).to(self.size.dtype)
        places = zip(self.rows, starts, inside, strict=True)
        return lang.line([tensor.load((*row, *unravel(x, self._reduced)), mask=mask) for (row, _), x, mask in places])

    def store_scalars(self, tensor: Tensor, value: Value, mask: Value) -> None:
        """Stores one value for each of the thread's rows."""
        for (row, in_bounds), x in zip(self.rows, each_lane(value, len(self.rows)), strict=True):
            self._without_reduced_axes(tensor).store(row, x, mask=in_bounds & mask)

    @abc.abstractmethod
    def load(self, tensor: Tensor, line: Line) -> Value:
        """Loads a line, or a scalar that stands for all its lanes. It is zero if the line is not valid."""

    @abc.abstractmethod
    def store(self, tensor: Tensor, line: Line, value: Value) -> None: ...

    @abc.abstractmethod
    def _line(self, number: Value, valid: Value) -> Line: ...

    def _row(self, number: Value) -> tuple[Coordinates, Value]:
        return unravel(minimum(number, self._row_count - 1), self._kept), number < self._row_count

    def _without_reduced_axes(self, tensor: Tensor) -> Tensor:
        """Those axes may be empty, and then no index along them is in bounds."""
        return dataclasses.replace(tensor, shape=tuple(self._kept), strides=tensor.strides[: len(self._kept)])


class AlongLayout(ThreadLayout):
    """Neighbouring threads take neighbouring lines of one row. A ragged row's lines follow `aligned`'s alignment."""

    def __init__(
        self,
        config: RowConfig,
        shape: Sequence[Index],
        kept: int,
        splits: Index,
        backwards: Value | bool,
        aligned: Tensor | None,
    ) -> None:
        super().__init__(config, shape, kept, splits, backwards)
        if config.split:
            self.row_tile, self.split = divide(self.row_tile, splits)
        row = self.row_tile * config.thread_rows + self.thread_row if config.thread_rows > 1 else self.row_tile
        self.rows = [self._row(row)]
        if config.mode == RAGGED and aligned is not None:
            self._head = minimum(-aligned[self.rows[0][0]].offset % config.ragged_alignment, self.size)
        self.lines_in_row = (self.size - self._head) // config.lanes
        if config.mode == RAGGED:
            self.edges = self.size - self.lines_in_row * config.lanes

    def moved_to(self, first_row: Value) -> Self:
        """Gives the layout of a block that starts at another row. A ragged row there must be aligned as this one is."""
        moved = copy.copy(self)
        moved.rows = [self._row(first_row + self.thread_row if self.config.thread_rows > 1 else first_row)]
        return moved

    def first_position(self, line: Line) -> Index:
        """Gives the position of a line's first lane in a row of one axis, with all that is known of its alignment."""
        return line.start[0] if line.lanes == 1 else self._head + line.start[0]

    def load(self, tensor: Tensor, line: Line) -> Value:
        lanes = 1 if is_constant(tensor.strides[-1], 0) else line.lanes
        return self._row_of(tensor, line).load(line.start, lanes, mask=line.valid)

    def prefetch(self, tensor: Tensor) -> None:
        """Asks for a held row of one axis to be brought into the L2 cache. Each thread names one address."""
        (row, in_bounds), position = self.rows[0], self.thread_in_row * self.config.lanes * self.config.lines_per_thread
        tensor.prefetch((*row, position), mask=in_bounds & (position < self.size), cache="L2")

    def store(self, tensor: Tensor, line: Line, value: Value) -> None:
        self._row_of(tensor, line).store(line.start, splat(value, line.lanes), mask=line.valid & self.rows[0][1])

    def _line(self, number: Value, valid: Value) -> Line:
        lanes, (*outer, last) = self.config.lanes, self._reduced
        *index, column = unravel(number, (*outer, last // lanes))
        first = self._head + number * lanes
        position = first + lang.line(range(lanes)) if lanes > 1 else first
        return Line((*index, column * lanes), position, lanes, valid)

    def _row_of(self, tensor: Tensor, line: Line) -> Tensor:
        """Slices out the thread's row. For any but a single element, the slice starts at the row's first line."""
        row: Tensor = tensor[self.rows[0][0]]
        if line.lanes == 1 or is_constant(self._head, 0):
            return row
        start = row.offset + self._head * row.strides[0]
        if tensor.memory.alignment >= VECTOR_BYTES:
            start = start // line.lanes * line.lanes  # This changes nothing, and proves the alignment.
        return dataclasses.replace(row, offset=start, shape=(self.size - self._head,))


class AcrossLayout(ThreadLayout):
    """Neighbouring threads take neighbouring rows, and a line has one element of each of several."""

    def __init__(
        self, config: RowConfig, shape: Sequence[Index], kept: int, splits: Index, backwards: Value | bool
    ) -> None:
        super().__init__(config, shape, kept, splits, backwards)
        if config.split:
            self.split, self.row_tile = divide(self.row_tile, divide(lang.grid_size(), splits)[0])
        self.lines_in_row, lanes, tile = self.size, config.lanes, self.row_tile
        if config.mode == WHOLE:
            number, lines = tile * config.thread_rows + self.thread_row, self._row_count // lanes
            *outer, last = unravel(minimum(number, lines - 1), (*self._kept[:-1], self._kept[-1] // lanes))
            self.rows = [((*outer, last * lanes + lane), number < lines) for lane in range(lanes)]
        else:
            self.rows = [self._row((tile * lanes + i) * config.thread_rows + self.thread_row) for i in range(lanes)]

    def load(self, tensor: Tensor, line: Line) -> Value:
        column = self._column_of(tensor, line)
        if self.config.mode == WHOLE or all(is_constant(x, 0) for x in column.strides):
            lanes = 1 if is_constant(column.strides[-1], 0) else line.lanes
            return column.load(self.rows[0][0], lanes, mask=line.valid)
        return lang.line([column.load(row, mask=line.valid) for row, _ in self.rows])

    def store(self, tensor: Tensor, line: Line, value: Value) -> None:
        column = self._column_of(tensor, line)
        values = [splat(value, line.lanes)] if self.config.mode == WHOLE else each_lane(value, line.lanes)
        for (row, in_bounds), x in zip(self.rows, values, strict=False):
            column.store(row, x, mask=in_bounds & line.valid)

    def _line(self, number: Value, valid: Value) -> Line:
        return Line(unravel(number, self._reduced), number, self.config.lanes, valid)

    def _column_of(self, tensor: Tensor, line: Line) -> Tensor:
        column: Tensor = tensor[(*[slice(None)] * len(self._kept), *line.start)]
        return column


def each_lane(x: Any, lanes: int) -> list[Any]:
    """Lists the scalars of a line. A scalar or a Python number stands for all of them."""
    return list(x) if getattr(x, "lanes", 1) > 1 else [x] * lanes


def splat(x: Value, lanes: int) -> Value:
    """Repeats a scalar in `lanes` lanes, and leaves a line as it is."""
    return x if x.lanes == lanes else lang.line([x] * lanes)
