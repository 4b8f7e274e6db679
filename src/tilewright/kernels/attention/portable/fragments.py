"""Attention's two kinds of matmul on each kind of hardware, and a thread's share of their results.

A block keeps an outer tile of rows, and steps through inner tiles. `scores` multiplies the two along the head, and
`accumulate` multiplies weights by an inner tile. In both results a thread has the same rows, and some of the columns.
"""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.kernels.common import ceil_div, divide
from tilewright.kernels.tile.mma.base import FRAGMENT_WIDTH, QUAD, WARP_ROWS, BlockShape, FragmentLayout, Step
from tilewright.kernels.tile.mma.mma_sync import MmaTile, StageReader
from tilewright.kernels.tile.mma.registers import RegisterTile
from tilewright.kernels.tile.stages import CHUNK_BYTES, Layout, OperandTile, Stage, StridedLayout, SwizzledLayout
from tilewright.lang.math import exp, tanh
from tilewright.lang.values import Index, Value
from tilewright.targets.cpu import CPU

Staged = tuple[Layout, OperandTile]

_DEPTH = 16  # One mma.sync takes this much of K.


class Accumulator(NamedTuple):
    """A thread's share of a result, by its own rows `i` and its own columns `c`, of which it has `columns`.

    Attributes:
        place: Gives the index into `values` for (i, c).
        column: Gives the tile's column for c.
        run: This many of the thread's columns lie side by side in the tile.
    """

    values: lang.Tensor
    columns: int
    place: Callable[[Index, Index], tuple[Index, ...]]
    column: Callable[[Index], Index]
    run: int = 1

    def load(self, i: Index, c: Index, lanes: int = 1) -> Value:
        """Returns one column of `lanes` rows."""
        return self.values.load(self.place(i, c), lanes)

    def store(self, i: Index, c: Index, line: Value) -> None:
        self.values.store(self.place(i, c), line)


@dataclasses.dataclass(frozen=True)
class Fragments(abc.ABC):
    """Says how a block's threads share `outer` rows, with steps of `inner`, for arrays of `dtype`."""

    dtype: DType
    outer: int
    inner: int

    threads: ClassVar[int] = 128
    sharers: ClassVar[int]  # This many neighboring lanes have the same rows.
    granule: ClassVar[int] = 32  # A head's size is padded to a multiple of this.

    @property
    def working_dtype(self) -> DType:
        return lang.float64 if self.dtype is lang.float64 else lang.float32

    @property
    def rows(self) -> int:
        """How many rows a thread has."""
        return self.outer * self.sharers // self.threads

    @property
    def lanes(self) -> int:
        """How many of a thread's rows make one line."""
        return 1

    def padded(self, size: int) -> int:
        return int(ceil_div(size, self.granule)) * self.granule

    def loop(self, stop: Index, step: int = 1) -> Any:
        """Returns a loop over a thread's rows or columns. It is traced once, and a GPU's compiler unrolls it."""
        return lang.loop(0, stop, step, unroll=ceil_div(stop, step) if self.threads > 1 else 1)

    def busy_rows(self, count: Value) -> Index:
        """Returns how many of its rows a thread works on, when only the tile's first `count` exist."""
        return self.rows

    def sharer(self) -> Index:
        """Returns the thread's number among those that have its rows."""
        return lang.thread_index() % self.sharers if self.sharers > 1 else 0

    def across(self, line: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combines the parts that the sharers have of some rows. They all get the same bits."""
        for level in range(self.sharers.bit_length() - 1):
            line = combine(line, lang.line([lang.shuffle_xor(x, 1 << level) for x in line]))
        return line

    def exp(self, difference: Value, problem: Any) -> Value:
        """Returns the weight of a logit that lies `difference` above its row's peak."""
        weight: Value = exp(difference * problem.unit)
        return weight

    def tanh(self, x: Value) -> Value:
        capped: Value = tanh(x)
        return capped

    @abc.abstractmethod
    def row(self, i: Index) -> Index:
        """Returns the tile's row for a thread's."""

    @abc.abstractmethod
    def staged(self, size: int, is_outer: bool) -> Staged:
        """Returns the form in shared memory of a tile of rows of `size`."""

    def staged_weights(self) -> Staged | None:
        """Returns the form in shared memory of the weights, unless they stay in registers."""
        return None

    @abc.abstractmethod
    def zeros(self, size: int) -> Accumulator:
        """Allocates the sums for a head of `size`."""

    @abc.abstractmethod
    def scores(self, outer: Stage, inner: Stage, size: int, busy: Index) -> Accumulator:
        """Returns the dot product of each outer row with each inner row."""

    @abc.abstractmethod
    def accumulate(self, sums: Accumulator, weights: Accumulator, inner: Stage, via: Any, busy: Index) -> None:
        """Adds the weighted inner rows to each outer row of `sums`. `via` is the stage for `staged_weights`."""


@dataclasses.dataclass(frozen=True)
class MmaFragments(Fragments):
    """Each warp has 16 rows, for mma.sync on 16-bit dtypes. The weights never leave the registers."""

    sharers = QUAD

    def exp(self, difference: Value, problem: Any) -> Value:
        return lang.fast_exp2(difference * problem.unit_log2)

    def tanh(self, x: Value) -> Value:
        return lang.fast_tanh(x)

    def row(self, i: Index) -> Index:
        return self._layout(self.inner).position(0, 0, i)[0]

    def staged(self, size: int, is_outer: bool) -> Staged:
        return SwizzledLayout(), OperandTile(
            self.dtype, self.outer if is_outer else self.inner, self.padded(size), True
        )

    def zeros(self, size: int) -> Accumulator:
        layout = self._layout(int(ceil_div(size, _DEPTH)) * _DEPTH)
        return Accumulator(
            lang.registers(lang.float32, layout.shape, fill=0.0),
            2 * layout.columns,
            lambda i, c: (0, c // 2, i, c % 2),
            lambda c: layout.position(0, c // 2, 0)[1] + c % 2,
            run=2,
        )

    def scores(self, outer: Stage, inner: Stage, size: int, busy: Index) -> Accumulator:
        scores, block = self.zeros(self.inner), BlockShape(self.outer, self.inner, ceil_div(size, _DEPTH) * _DEPTH)
        self._tile.multiply(block, lang.warp_index(), Step(outer, inner, 0, True), scores.values)
        return scores

    def accumulate(self, sums: Accumulator, weights: Accumulator, inner: Stage, via: Any, busy: Index) -> None:
        pairs, right_tile = weights.values.reshape(self.inner // _DEPTH, 4, 2), inner.transposed()
        for k in range(len(pairs)):
            left = [pairs.load((k, i, 0), 2).to(self.dtype).bitcast(lang.uint32) for i in range(4)]
            for j in range(0, sums.columns // 2, 2):
                right = StageReader().fragments(right_tile.moved(j * FRAGMENT_WIDTH, k * _DEPTH), 0, 0, 0, True)
                lang.mma(sums.values[0, j].reshape(4), left, right[:2], self.dtype)
                lang.mma(sums.values[0, j + 1].reshape(4), left, right[2:], self.dtype)

    @property
    def _tile(self) -> MmaTile:
        return MmaTile((self.outer // WARP_ROWS, 1))

    def _layout(self, columns: int) -> FragmentLayout:
        return self._tile.layout(BlockShape(self.outer, columns, 0), lang.float32, lang.warp_index())


@dataclasses.dataclass(frozen=True)
class _ColumnMajorTile(RegisterTile):
    """Neighboring threads lie down the grid, so those that share a line of the result are in one warp."""

    def _position_in_grid(self) -> tuple[Index, Index]:
        across, down = divide(lang.thread_index(), self.grid[0]) if self.threads > 1 else (0, 0)
        return down, across


@dataclasses.dataclass(frozen=True)
class FmaFragments(Fragments):
    """Fused multiply-adds compute the transposed results, so a line holds one column of several rows.

    The softmax then works lane by lane, and only the outer tile, which is loaded once, has to be transposed.
    """

    sharers = 8

    @property
    def lanes(self) -> int:
        return self.rows

    def row(self, i: Index) -> Index:
        return self._tile(1)._position_in_grid()[1] * self.rows + i

    def staged(self, size: int, is_outer: bool) -> Staged:
        tile = OperandTile(self.working_dtype, self.outer if is_outer else self.inner, self.padded(size), not is_outer)
        return StridedLayout(0 if is_outer else CHUNK_BYTES), tile

    def staged_weights(self) -> Staged:
        return StridedLayout(), OperandTile(self.working_dtype, self.outer, self.inner, False)

    def zeros(self, size: int) -> Accumulator:
        return self._zeros(self.padded(size), CHUNK_BYTES // self.working_dtype.itemsize)

    def scores(self, outer: Stage, inner: Stage, size: int, busy: Index) -> Accumulator:
        self._multiply(scores := self._zeros(self.inner, 1), inner, outer, size, busy)
        return scores

    @lang.function
    def accumulate(self, sums: Accumulator, weights: Accumulator, inner: Stage, via: Any, busy: Index) -> None:
        self._sync_sharers()
        for c in self.loop(weights.columns):
            for i in self.loop(busy, self.lanes):
                via.write(0, self.row(i), weights.column(c), weights.load(i, c, self.lanes), along_k=False)
        self._sync_sharers()
        self._multiply(sums, inner.transposed(), via, self.inner, busy)

    def _sync_sharers(self) -> None:
        if self.sharers > 1:
            lang.sync_warp()

    def _tile(self, columns: int, run: int = 1, lines: int = 1, **keywords: Any) -> _ColumnMajorTile:
        grid = self.sharers, self.threads // self.sharers
        return _ColumnMajorTile(grid, columns, lines, self.lanes, row_lanes=run, **keywords)

    def _zeros(self, columns: int, run: int) -> Accumulator:
        layout = self._tile(run, run).layout(BlockShape(columns, self.outer, 0), self.working_dtype, 0)
        values = lang.registers(self.working_dtype, (layout.rows, self.rows), fill=0.0)
        return Accumulator(values, layout.rows, lambda i, c: (c, i), lambda c: layout.position(c, 0, 0)[0], run)

    def _multiply(self, result: Accumulator, a: Stage, b: Stage, depth: int, busy: Index) -> None:
        self._run(self._tile(math.gcd(result.columns, 16), result.run), result, a, b, depth, self.outer)

    def _run(self, tile: RegisterTile, result: Accumulator, a: Stage, b: Stage, depth: int, rows: int) -> None:
        values = result.values.reshape(result.columns, self.rows // self.lanes, 1, self.lanes)
        tile.multiply(BlockShape(result.columns * self.sharers, rows, depth), 0, Step(a, b, 0, True), values)


@dataclasses.dataclass(frozen=True)
class HostFragments(FmaFragments):
    """A block is one thread, and a line is one of the processor's vectors."""

    threads = sharers = 1
    granule = 8

    @property
    def lanes(self) -> int:
        return CPU.vector_bytes // self.working_dtype.itemsize

    @lang.function
    def busy_rows(self, count: Value) -> Index:
        return self.lanes if count <= self.lanes else self.rows

    @lang.function
    def _multiply(self, result: Accumulator, a: Stage, b: Stage, depth: int, busy: Index) -> None:
        """One line is enough for decoding. Both shapes of a pass give a row the same bits."""
        if busy == self.lanes:
            self._run(self._tile(8, restarts=True), result, a, b, depth, self.lanes)
        else:
            lines = 4 if CPU.vector_bytes == 64 else 2
            self._run(self._tile(4, lines=lines, restarts=True), result, a, b, depth, self.outer)
