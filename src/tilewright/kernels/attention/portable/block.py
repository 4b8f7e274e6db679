"""What a block does in either pass: it finds its rows, loads tiles, steps past masked ones, and makes the logits."""

import copy
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.kernels.attention.portable.fragments import Accumulator, Fragments
from tilewright.kernels.attention.problem import Logits, Problem, Span, overlap
from tilewright.kernels.attention.tiling import (
    EMPTY,
    FULL,
    PARTIAL,
    Tiling,
    next_visible,
)
from tilewright.kernels.common import divide
from tilewright.kernels.tile.stages import CHUNK_BYTES, Stage
from tilewright.lang.math import clamp, minimum
from tilewright.lang.values import Index, Operand, Value, where

_HOST_LANES = 16


class Config(NamedTuple):
    """What is compiled into one kernel.

    Attributes:
        results: The names of the arrays that it sums.
        buffers: How many each inner stage has. With two, a step's loads run beside the step before.
        is_aligned: Whether each row is whole, aligned 16-byte vectors, which cp.async can move.
        sums: How many arrays of `ScoreSums` it takes.
    """

    fragments: Fragments
    results: tuple[str, ...]
    buffers: int = 1
    is_aligned: bool = False
    sums: int = 0

    @property
    def of_keys(self) -> bool:
        """Whether the outer rows are keys."""
        return self.results[0] in ("dk", "dv")

    @property
    def tiling(self) -> Tiling:
        outer = self.fragments.outer
        return Tiling(outer, self.fragments.inner, self.of_keys, granule=0 if self.of_keys else outer)


class Grid(NamedTuple):
    """The blocks cover the heads and then the `slots`. A tile has `packed` heads, if all their queries fit in it.

    `classes` is None if there is no mask of the user's, and on the host.
    """

    slots: Value
    packed: Value
    classes: lang.Tensor | None


class Row(NamedTuple):
    """A row of the outer tile: its head, its query or key, and whether it belongs to the sequence."""

    head: Value
    position: Index
    exists: Value


class InnerTile(NamedTuple):
    """One step: the buffer that holds its rows, their span, the query head, and its class under the user's mask."""

    buffer: Index
    span: Span
    head: Index
    kind: Index


class Block:
    """One thread's view of its outer tile. A kernel's last `arguments` are the fields of `Grid` and `Problem`."""

    @lang.function
    def __init__(self, config: Config, arguments: Sequence[Any]) -> None:
        self.config, self.fragments, self.tiling = config, config.fragments, config.tiling
        self.grid, self.problem = Grid(*arguments[:3]), Problem.of(arguments[3:])
        fragments, problem = self.fragments, self.problem
        number, slot = divide(lang.block_index().to(lang.int32), self.grid.slots)
        self.head, self.tile = number * self.grid.packed, self.tiling.tile(problem, slot)
        self.segment, self.thread = self.tile.segment, lang.thread_index() if fragments.threads > 1 else 0
        self._height = fragments.outer if config.of_keys else minimum(problem.queries, fragments.outer)

        # The cache's slots past a sequence's length belong to no tile, and still need gradients of zero.
        self._written = self.tile.rows
        if config.of_keys and problem.kv_lengths is not None:
            self._written = Span(self.tile.top, minimum(self.tile.top + fragments.outer, problem.keys))
        self.busy = fragments.busy_rows((self.grid.packed - 1) * self._height + self._written.end - self._written.start)

        weights = fragments.staged_weights()
        self._weights = weights and Stage(*weights, 1)
        self._seen = lang.registers(lang.int32, (2, fragments.rows))  # Each row's span of the inner axis is here.
        for i in fragments.loop(self.busy):
            position = self.own_row(i).position
            seen = problem.queries_seeing if config.of_keys else problem.keys_seen
            self._seen[0, i], self._seen[1, i] = seen(self.segment, Span(position, position + 1))

    # Rows

    def row(self, number: Index) -> Row:
        offset, within = (0, number) if self.config.of_keys else divide(number, self._height)
        position = self._written.start + within
        return Row(self.head + offset, position, (position < self.tile.rows.end) & (offset < self.grid.packed))

    def own_row(self, i: Index) -> Row:
        return self.row(self.fragments.row(i))

    def index_of(self, row: Row) -> tuple[Index, Index, Index]:
        """Returns a row's index into the arrays."""
        return self.segment.batch, row.head, row.position

    def lines(self) -> Any:
        """Returns a loop over the first row of each of the thread's lines."""
        return self.fragments.loop(self.busy, self.fragments.lanes)

    def per_row(self) -> lang.Tensor:
        """Allocates one number for each of the thread's rows."""
        return lang.registers(self.fragments.working_dtype, self.fragments.rows)

    # Loads and stores

    def outer_stage(self, array: lang.Tensor, size: int) -> Stage:
        """Starts to load the block's rows into a new stage."""

        def locate(number: Index) -> tuple[lang.Tensor, Any]:
            row = self.row(number)
            return array[self.index_of(row)], row.exists

        stage = Stage(*self.fragments.staged(size, is_outer=True), 1)
        self._copy(stage, self.busy if self.fragments.threads == 1 else self.fragments.outer, size, locate)
        return stage

    def inner_stage(self, size: int) -> Stage:
        return Stage(*self.fragments.staged(size, is_outer=False), self.config.buffers)

    def load_inner(self, stage: Stage, array: lang.Tensor, size: int, inner: InnerTile) -> None:
        """Starts to load a step's rows. Those past the sequence's end are never read, and become zeros."""
        problem, batch, of_keys = self.problem, self.segment.batch, self.config.of_keys
        head = inner.head if of_keys else divide(inner.head, problem.group)[0]

        def locate(number: Index) -> tuple[lang.Tensor, Any]:
            position = inner.span.start + number
            exists = position < (self.segment.queries if of_keys else self.segment.keys).end
            if problem.block_table is None:
                return array[batch, head, position], exists
            column, within = divide(position, lang.cast(array.shape[2], lang.int32))
            page = clamp(problem.block_table.load((batch, column), mask=exists), 0, array.shape[0] - 1)
            return array[page.to(lang.int32), head, within], exists

        self._copy(buffer_of(stage, inner.buffer), self.fragments.inner, size, locate)

    @lang.function
    def _copy(self, stage: Stage, rows: Index, size: int, locate: Callable[[Index], tuple[lang.Tensor, Any]]) -> None:
        """Each row may lie anywhere, as pages and packed heads do. Neighboring threads take neighboring lines of it."""
        threads, columns, dtype = self.fragments.threads, stage.tile.k, self.fragments.dtype
        lanes = CHUNK_BYTES // dtype.itemsize if self.config.is_aligned else 1
        if threads == 1 and stage.tile.k_major:
            lanes = math.gcd(size, _HOST_LANES)
        across = math.gcd(columns // lanes, threads, 32)
        (down, along), is_async = divide(self.thread, across), self.config.is_aligned and stage.tile.k_major
        passes: Any = rows if threads == 1 else max(rows * across // threads, 1)
        for turn in lang.loop(passes, unroll=passes if is_async else 1 if threads == 1 else 4):
            number = turn * (threads // across) + down
            if threads == 1 or threads // across <= rows or number < rows:
                source, exists = locate(number)
                for line in self.fragments.loop(columns // (lanes * across)):
                    column = (line * across + along) * lanes
                    inside = exists & (column < size) if size < columns else exists
                    if is_async:
                        lang.cp_async(stage.at(0, number, column), source.at(column), CHUNK_BYTES, mask=inside)
                    else:
                        stage.write(0, number, column, source.load(column, lanes, mask=inside), along_k=True)

    @lang.function
    def store(self, array: lang.Tensor, size: int, sums: Accumulator, factor: Callable[[Index], Operand]) -> None:
        """Writes the block's rows, each times its `factor(i)`."""
        run = math.gcd(sums.run, size)
        for i in self.fragments.loop(self.busy):
            row = self.own_row(i)
            if row.position < self._written.end if self.config.of_keys else row.exists:
                target, scale = array[self.index_of(row)], factor(i)
                for c in self.fragments.loop(sums.columns, run):
                    line, column = lang.line([sums.load(i, c + e) for e in range(run)]) * scale, sums.column(c)
                    if run > 1:
                        column = column // run * run  # This shows the tracer that the line is aligned.
                    target.store(column, where(row.exists, line, 0.0), mask=column < size)

    # Steps

    @lang.function
    def walk(self, head: Index, load: Callable[[InnerTile], None], compute: Callable[[InnerTile], None]) -> None:
        """Calls `load` and then `compute` for each inner tile in which a query head has a score."""
        steps, loads_ahead = self.tiling.steps(self.problem, self.tile), self.config.buffers > 1

        def inner(buffer: Index, step: Index, kind: Index) -> InnerTile:
            return InnerTile(buffer, self.tiling.inner_span(self.tile, step), head, kind)

        buffer, (step, kind) = 0, self._next_visible(head, steps.start, steps.end)
        if loads_ahead and step < steps.end:
            load(inner(0, step, kind))
        while step < steps.end:
            following, following_kind = self._next_visible(head, step + 1, steps.end)
            if not loads_ahead:
                self._sync()
                load(inner(0, step, kind))
            self._sync()
            if loads_ahead and following < steps.end:
                load(inner(1 - buffer, following, following_kind))
            compute(inner(buffer, step, kind))
            step, kind = following, following_kind
            if loads_ahead:
                buffer = 1 - buffer
        self._sync()

    def _sync(self) -> None:
        """Waits for the whole block, and for all the loads that it has started."""
        if self.config.is_aligned:
            lang.cp_async_commit()
            lang.cp_async_wait(0)
        if self.fragments.threads > 1:
            lang.sync_block()

    @lang.function
    def _next_visible(self, head: Index, step: Index, stop: Index) -> tuple[Index, Index]:
        if not self.problem.has_mask:
            return step, FULL
        if self.grid.classes is not None:
            classes = self.tiling.classes_of(self.problem, self.grid.classes, self.tile, head)
            return next_visible(classes[self.tile.rank], step, stop)
        kind: Index = EMPTY
        while step < stop:
            kind = self._classify(head, self.tiling.inner_span(self.tile, step))
            if kind != EMPTY:
                break
            step += 1
        return step, kind

    @lang.function
    def _classify(self, head: Index, inner: Span) -> Value:
        """One thread finds a tile's class, since on the host the warps of `classify` would need slow fibers."""
        queries, keys = (inner, self.tile.rows) if self.config.of_keys else (self.tile.rows, inner)
        queries, keys = overlap(queries, self.segment.queries), overlap(keys, self.segment.keys)
        seen, changed = lang.cast(0, lang.uint8), lang.cast(0, lang.uint8)
        for query in range(queries.start, queries.end):
            for key in range(keys.start, keys.end):
                shows, changes = self.problem.mask_effect((self.segment.batch, head, query, key))
                seen, changed = seen | shows.to(lang.uint8), changed | changes.to(lang.uint8)
            if seen != 0 and changed != 0:
                break
        kind: Value = where(seen != 0, where(changed != 0, PARTIAL, FULL), EMPTY)
        return kind

    # Matmuls and scores

    def scores(self, outer: Stage, stage: Stage, size: int, inner: InnerTile) -> Accumulator:
        return self.fragments.scores(outer, buffer_of(stage, inner.buffer), size, self.busy)

    def accumulate(self, sums: Accumulator, weights: Accumulator, stage: Stage, inner: InnerTile) -> None:
        self.fragments.accumulate(sums, weights, buffer_of(stage, inner.buffer), self._weights, self.busy)

    @lang.function
    def update(self, tile: Accumulator, function: Callable[[Value, Index, Index], Value]) -> None:
        """Replaces each line with `function(line, i, c)`."""
        for i in self.lines():
            for c in self.fragments.loop(tile.columns):
                tile.store(i, c, function(tile.load(i, c, self.fragments.lanes), i, c))

    @lang.function
    def for_each(self, scores: Accumulator, inner: InnerTile, visit: Callable[[Index, Index, Any], None]) -> None:
        """Calls `visit(i, c, (b, h, i, j))` for the place of each score."""
        for i in self.fragments.loop(self.busy):
            row = self.own_row(i)
            for c in self.fragments.loop(scores.columns):
                other = inner.span.start + scores.column(c)
                index = (inner.head, other, row.position) if self.config.of_keys else (row.head, row.position, other)
                visit(i, c, (self.segment.batch, *index))

    def _update_each(self, scores: Accumulator, inner: InnerTile, function: Callable[[Value, Any], Value]) -> None:
        """Replaces each score with `function(score, (b, h, i, j))`."""
        self.for_each(scores, inner, lambda i, c, index: scores.store(i, c, function(scores.load(i, c), index)))

    def to_logits(self, scores: Accumulator, inner: InnerTile) -> None:
        """Applies the soft cap and `score_mod`."""
        problem, tanh = self.problem, self.fragments.tanh
        if problem.functions.score_mod is not None:
            self._update_each(scores, inner, lambda x, index: problem.logit(x, index, tanh))
        elif problem.traits.logits != Logits.SCORES:
            self.update(scores, lambda x, *_: problem.logit(x, (), tanh))

    @lang.function
    def hide(self, logits: Accumulator, inner: InnerTile) -> None:
        """Applies the user's mask, and then causality, the window and the sequence's end."""
        problem, segment, lanes = self.problem, self.segment, self.fragments.lanes
        if problem.has_mask and inner.kind == PARTIAL:
            self._update_each(logits, inner, problem.masked)

        def if_seen(line: Value, i: Index, c: Index) -> Value:
            other, (start, end) = inner.span.start + logits.column(c), (x.load(i, lanes) for x in self._seen)
            kept: Value = where(other < end, where(other >= start, line, -math.inf), -math.inf)
            return kept

        queries, keys = (inner.span, self.tile.rows) if self.config.of_keys else (self.tile.rows, inner.span)
        if queries.end > segment.queries.end or not problem.sees_all(segment, queries, keys):
            self.update(logits, if_seen)


def buffer_of(stage: Stage, buffer: Index) -> Stage:
    """Returns one buffer as a stage of its own, since an MMA takes the same buffer of both its operands."""
    single, elements = copy.copy(stage), stage.elements
    single.elements = dataclasses.replace(elements, offset=elements[buffer].offset, shape=(1, elements.shape[1]))
    return single
