"""The forward pass on Hopper, in the manner of FlashAttention-3. It reads from top to bottom.

Blocks are persistent. One producer warp takes work tiles from the schedule, skips the tiles of keys that are masked,
and fills rings of Q, K and V through TMA. Each consumer warpgroup owns 64 rows. In one step it starts Q K^T for these
keys and P V for the keys before, and takes the softmax while P V runs. The steps run on from one work tile into the
next, so the tensor cores do not drain. Warpgroups start their MMAs by turns, so each softmax runs beside other MMAs.

For decoding, the rows are a few queries of several heads that share K and V, and the keys are split among work tiles.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.kernels.attention.hopper import scores as frag
from tilewright.kernels.attention.hopper.rows import (
    STORE,
    Ring,
    corner,
    load_rows,
    padded,
    stage_of,
    store_direct,
    store_staged,
    tile_bytes,
    warp_rows,
)
from tilewright.kernels.attention.hopper.schedule import Schedule, until_break
from tilewright.kernels.attention.hopper.scores import EDGE, LAST, MASKED
from tilewright.kernels.attention.hopper.softmax import OnlineSoftmax, across_quad
from tilewright.kernels.attention.hopper.splits import ForwardConfig, Results, Splits
from tilewright.kernels.attention.problem import Problem, Segment, Span
from tilewright.kernels.attention.tiling import MASK_BITS, PARTIAL, OuterTile, mask_bits, next_visible
from tilewright.kernels.common import ceil_div, divide, pdl_sync
from tilewright.kernels.tile.mma.base import QUAD, WARP_ROWS
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS, Descriptor, start_wgmma, wait_wgmma
from tilewright.kernels.tile.pipeline import WARPGROUP_WARPS, Turns, uniform_warp_index
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.math import clamp, minimum
from tilewright.lang.values import Index, Value, where
from tilewright.runtime.kernel import kernel

_DEPTH = 16  # One wgmma takes this much of K.
_WORK_SLOTS = 4  # The producer never runs this many work tiles ahead of a store.


class Work(NamedTuple):
    """What the producer tells the consumers of a work tile. A negative `batch` says that there are no more."""

    batch: Value
    head: Value
    top: Value
    query_start: Value
    query_end: Value
    key_start: Value
    key_end: Value
    diagonal: Value
    split: Value

    @property
    def segment(self) -> Segment:
        queries, keys = Span(self.query_start, self.query_end), Span(self.key_start, self.key_end)
        return Segment(self.batch, queries, keys, self.diagonal)


class NamedTurns:
    def __init__(self, consumers: int) -> None:
        self._consumers = consumers

    def initialize(self) -> None:
        pass

    def take(self, consumer: Index) -> None:
        if self._consumers > 1:
            lang.sync_named(consumer + 1, 2 * WARPGROUP_SIZE)

    def give(self, consumer: Index, _: Index = 0) -> None:
        if self._consumers > 1:
            lang.arrive_named(where(consumer == self._consumers - 1, 0, consumer + 1) + 1, 2 * WARPGROUP_SIZE)


class Shared:
    """The block's shared memory. Each buffer of K comes with its step's first key and flags, and each of Q with a `Work`."""

    def __init__(self, config: ForwardConfig, problem: Problem, dtype: Any, warp: Value) -> None:
        dim, value_dim, warps = problem.traits.dim, problem.traits.value_dim, config.warpgroups * WARPGROUP_WARPS
        self.q = stage_of(dtype, config.rows, dim, config.q_buffers)
        self.k = stage_of(dtype, config.keys, dim, config.k_stages)
        self.v = stage_of(dtype, config.keys, value_dim, config.v_stages)
        self.staging = STORE.staging(warp, warps) if config.stages_output else None
        self.works = lang.shared(lang.int32, (_WORK_SLOTS, 12))
        self.steps = lang.shared(lang.int32, (config.k_stages, 2))
        self.q_ring, self.k_ring, self.v_ring = (
            Ring(x, warps) for x in (config.q_buffers, config.k_stages, config.v_stages)
        )
        self.turns = {"named": NamedTurns(config.warpgroups), "none": NamedTurns(1)}.get(config.turns) or Turns(
            config.warpgroups
        )


@kernel
def attend(config: ForwardConfig, q: lang.TensorMap, k: lang.TensorMap, v: lang.TensorMap, *arguments: Any) -> None:
    """The arguments after V are the fields of `Results`, `Splits`, `Schedule` and `Problem`."""
    results, splits, schedule, problem = Results.of(arguments)

    # The first warpgroup is the producer. Warps are counted from the first consumer.
    warp = uniform_warp_index() - WARPGROUP_WARPS
    shared = Shared(config, problem, q.dtype, warp)
    if lang.thread_index() == 0:
        for source in (q, k, v):
            lang.tma_prefetch_map(source)
        for barriers in (shared.turns, shared.q_ring.pipeline, shared.k_ring.pipeline, shared.v_ring.pipeline):
            barriers.initialize()
    lang.sync_block()
    pdl_sync(True)

    if warp < 0:
        if config.registers:
            lang.release_registers(config.registers[0])
        if warp == -WARPGROUP_WARPS:
            Producer(config, problem, shared, (q, k, v)).run(schedule, splits)
    else:
        if config.registers:
            lang.claim_registers(config.registers[1])
        Consumer(config, problem, shared, warp, q.dtype).run(results, splits)


class Producer:
    """The warp that schedules and loads."""

    def __init__(self, config: ForwardConfig, problem: Problem, shared: Shared, maps: Sequence[lang.TensorMap]) -> None:
        self.config, self.problem, self.shared, (self.q, self.k, self.v) = config, problem, shared, maps

    @lang.function
    def run(self, schedule: Schedule, splits: Splits) -> None:
        config, problem, tiling = self.config, self.problem, self.config.tiling
        index = lang.block_index().to(lang.int32)
        while schedule.has(index):
            slot, number = schedule.work(index)
            tile, (head, split) = tiling.tile(problem, slot), splits.head_and_split(config, problem, number)
            steps = splits.share(tiling.steps(problem, tile), split)
            if tile.rows.start < tile.rows.end and (split == 0 or steps.start < steps.end):
                classes = (
                    schedule.classes is not None
                    and tiling.classes_of(problem, schedule.classes, tile, head)[tile.index]
                )
                self._load_tile(tile, head, split, steps, None if classes is False else classes)
            index = schedule.following(index)
        self._send(Work(-1, *[0] * 8))

    @lang.function
    def _load_tile(self, tile: OuterTile, head: Value, split: Value, steps: Span, classes: lang.Tensor | None) -> None:
        shared, problem, segment = self.shared, self.problem, tile.segment

        def visible(step: Value) -> tuple[Value, Any]:
            return (step, None) if classes is None else next_visible(classes, step, steps.end)

        # Rows that see nothing still need their zeros, so they take one step past the end of the keys.
        step, kind = visible(steps.start)
        step = where(step < steps.end, step, ceil_div(segment.keys.end - segment.keys.start, self.config.keys))
        kv_head, is_first, is_last = divide(head, problem.group)[0], True, False
        while not is_last:
            keys = self.config.tiling.inner_span(tile, step)
            is_masked = classes is not None and (kind == PARTIAL) & (step < steps.end)
            step, kind = visible(step + 1)
            is_last = step >= steps.end
            is_edge = ~problem.sees_all(segment, tile.rows, keys)
            flags = where(is_edge, EDGE, 0) | where(is_masked, MASKED, 0) | where(is_last, LAST, 0)
            place = self._place(segment, kv_head, keys.start)

            # The first K goes before Q, whose buffer may still be in use.
            buffer, full = shared.k_ring.acquire()
            if lang.lane_index() == 0:
                shared.steps.store((buffer, 0), lang.line([keys.start, flags], lang.int32))
            self._load_keys(shared.k, buffer, self.k, place, full)
            if is_first:
                self._send(
                    Work(segment.batch, head, tile.top, *segment.queries, *segment.keys, segment.diagonal, split)
                )
            buffer, full = shared.v_ring.acquire()
            self._load_keys(shared.v, buffer, self.v, place, full)
            is_first = False

    @lang.function
    def _send(self, work: Work) -> None:
        """Passes on a work tile with its Q, or the end of the work."""
        shared = self.shared
        message = shared.works[shared.q_ring.count.value % _WORK_SLOTS]
        buffer, full = shared.q_ring.acquire()
        if lang.elect_one():
            for i, field in enumerate(work):
                message[i] = field
            if isinstance(work.head, int):
                full.arrive()
            else:
                full.arrive_expecting(tile_bytes(shared.q))
                load_rows(shared.q, buffer, self.q, (work.batch, work.head, work.top), full)

    def _place(self, segment: Segment, head: Value, key: Value) -> tuple[Index, ...]:
        """Returns the coordinates of a step's keys. In a paged cache each lane finds those of its own box."""
        table = self.problem.block_table
        if table is None:
            return corner(self.k, segment.batch, head, key, segment.keys.end)
        key, size = key + lang.lane_index() * self.config.box_rows, self.k.shape[3]
        column, row = divide(key, size)
        page = clamp(table.load((segment.batch, column), mask=key < segment.keys.end), -1, 2**31 - 1).to(lang.int32)
        return corner(self.k, page, head, row, clamp(segment.keys.end - column * size, 0, size))

    @lang.function
    def _load_keys(self, stage: Any, buffer: Index, source: lang.TensorMap, place: Any, full: lang.MBarrier) -> None:
        lang.sync_warp()
        if self.problem.block_table is None:
            if lang.elect_one():
                full.arrive_expecting(tile_bytes(stage))
                load_rows(stage, buffer, source, place, full)
        else:
            if lang.lane_index() == 0:
                full.arrive_expecting(tile_bytes(stage))
            lang.sync_warp()
            if lang.lane_index() < self.config.keys // self.config.box_rows:
                load_rows(stage, buffer, source, place, full, lang.lane_index() * self.config.box_rows)


class Consumer:
    """One thread of a consumer warpgroup. It holds two rows of the scores, of the weights and of the output."""

    def __init__(self, config: ForwardConfig, problem: Problem, shared: Shared, warp: Value, dtype: Any) -> None:
        self.config, self.problem, self.shared, self.warp, self.dtype = config, problem, shared, warp, dtype
        self.warpgroup, self.depth = warp // WARPGROUP_WARPS, padded(problem.traits.dim, _DEPTH)
        self.query = lang.registers(lang.uint32, (self.depth // _DEPTH, 4))
        self.weights = lang.registers(lang.uint32, (config.keys // _DEPTH, 4))
        self.padded_output = frag.fragments(padded(problem.traits.value_dim), fill=0.0)
        self.output = self.padded_output[: problem.traits.value_dim // 8]
        self.softmax = OnlineSoftmax(problem, config.exact)

    @lang.function
    def run(self, results: Results, splits: Splits) -> None:
        turns, thread = self.shared.turns, lang.thread_index() % WARPGROUP_SIZE
        if not self._next_work():
            return
        if self.config.turns == "named" and self.warpgroup == self.config.warpgroups - 1:
            turns.give(self.warpgroup, thread)
        flags = self._first_step(None)
        for _ in until_break():
            while flags & LAST == 0:
                flags = self._step()
            if not self._next_work():
                break
            flags = self._first_step(lambda *state: self._store(results, splits, *state))
        self._start_values()
        self._finish_values()
        self._store(results, splits, *self.softmax.state())
        if self.config.stages_output:
            STORE.drain()
        if self.config.turns == "named" and self.warpgroup == 0:
            turns.take(self.warpgroup)

    def _next_work(self) -> Value:
        """Waits for the next Q, and returns whether there is one."""
        self.shared.q_ring.wait()
        return lang.shuffle(self._work().batch, 0) >= 0

    def _work(self, behind: int = 0) -> Work:
        """Reads a work tile's description, which would take too many registers to keep."""
        message = self.shared.works[(self.shared.q_ring.count.value - (1 + behind)) % _WORK_SLOTS]
        return Work(*[message[i] for i in range(len(Work._fields))])

    @lang.function
    def _first_step(self, store: Any) -> Value:
        """Starts a work tile. With `store`, it also ends the one before."""
        shared, lane = self.shared, lang.lane_index()
        if self.config.q_in_registers:
            for i in frag.unrolled(len(self.query)):
                row = shared.q.at(shared.q_ring.buffer, self.warp * WARP_ROWS + lane % 16, i * _DEPTH + lane // 16 * 8)
                for j, fragment in enumerate(lang.ldmatrix(row)):
                    self.query[i, j] = fragment.bitcast(lang.uint32)
            shared.q_ring.release()
        logits, flags = self._logits(with_values=store is not None)
        finished = self.softmax.state() if store is not None else None
        self.softmax.start(self._sinks())
        self.softmax.weigh(logits)
        if store is not None:
            self._finish_values()
            store(*finished)
            frag.update(self.output, lambda *_: 0.0)
        frag.pack(logits, self.dtype, self.weights)
        return flags

    @lang.function
    def _step(self) -> Value:
        logits, flags = self._logits(with_values=True)
        factors = self.softmax.weigh(logits)
        self._finish_values()
        frag.pack(logits, self.dtype, self.weights)
        if lang.ballot(minimum(*factors) < 1) != 0:
            frag.update(self.output, lambda x, _, e: x * factors[e // 2])
        return flags

    @lang.function
    def _logits(self, with_values: bool) -> tuple[lang.Tensor, Value]:
        """Returns a step's masked logits and its flags, with P V of the step before still running."""
        config, problem, shared = self.config, self.problem, self.shared
        scores, buffer = frag.fragments(config.keys), shared.k_ring.wait()
        query: Any = [list(x) for x in self.query] if config.q_in_registers else None
        query = query or Descriptor.of(shared.q, shared.q_ring.buffer, self.warpgroup * WGMMA_ROWS)
        shared.turns.take(self.warpgroup)
        start_wgmma([scores], query, Descriptor.of(shared.k, buffer), self.depth, accumulate=False)
        if with_values:
            self._start_values()
        shared.turns.give(self.warpgroup, lang.thread_index() % WARPGROUP_SIZE)

        # The warp would only wait now, so it reads the step's flags and any bools of the mask.
        key, flags = shared.steps.load((buffer, 0), 2)
        flags = lang.shuffle(flags, 0)
        words = lang.registers(lang.uint32, ceil_div(config.keys, MASK_BITS * QUAD), fill=0)
        if frag.has_bool_array(problem) and flags & MASKED != 0:
            self._read_mask(words, key)
        wait_wgmma(int(with_values), [scores])
        shared.k_ring.release()
        if not config.q_in_registers and flags & LAST != 0:
            shared.q_ring.release()

        frag.to_logits(problem, scores, self._locator(key))
        if problem.has_mask and flags & MASKED != 0:
            self._apply_mask(scores, words, key)
        if flags & EDGE != 0:
            work = self._work()
            spans = [problem.keys_seen(work.segment, Span(i, i + 1)) for _, i, _ in self._rows(work)]
            frag.keep_columns(scores, [Span(span.start - key, span.end - key) for span in spans])
        return scores, flags

    def _start_values(self) -> None:
        values = Descriptor.of(self.shared.v.transposed(), self.shared.v_ring.wait())
        start_wgmma([self.output], [list(x) for x in self.weights], values, self.config.keys, accumulate=True)

    def _finish_values(self) -> None:
        wait_wgmma(0, [self.output])
        self.shared.v_ring.release()

    def _rows(self, work: Work) -> list[tuple[Value, Value, Value]]:
        """Returns the head and the query of the thread's two rows, and whether each exists."""
        return [self.config.row(self.problem, work.head, work.top, work.segment, row) for row in warp_rows(self.warp)]

    def _locator(self, key: Value) -> frag.Locate:
        work = self._work()
        rows = self._rows(work)
        return lambda row, column: (work.batch, *rows[row][:2], key + column)

    def _sinks(self) -> list[Value] | None:
        """Returns the rows' sinks as logits. Only the first split counts them."""
        if (sinks := self.problem.sinks) is None:
            return None
        work = self._work()
        wanted = [(head, exists & (work.split == 0)) for head, _, exists in self._rows(work)]
        return [where(x, sinks.load(h, mask=x).to(lang.float32) / self.problem.unit, -math.inf) for h, x in wanted]

    def _read_mask(self, words: lang.Tensor, key: Value) -> None:
        """The lanes of a quad take the groups of 16 keys by turns. A word has those of both rows."""
        locate = self._locator(key)
        for i in range(len(words)):
            column = minimum((i * QUAD + lang.lane_index() % QUAD) * MASK_BITS, self.config.keys - MASK_BITS)
            upper, lower = (mask_bits(self.problem, locate(row, column))[0] for row in range(2))
            words[i] = upper | lower << MASK_BITS

    def _apply_mask(self, scores: lang.Tensor, words: lang.Tensor, key: Value) -> None:
        def word(n: Index) -> Value:
            lane = lang.lane_index() // QUAD * QUAD + n // 2 % QUAD
            return lang.shuffle(words[n // (2 * QUAD)], lane) >> frag.first_column().to(lang.uint32)

        if frag.has_bool_array(self.problem):
            frag.keep(scores, word, lambda n, e: e // 2 * MASK_BITS + n % 2 * 8 + e % 2)
        else:
            frag.apply_mask(self.problem, scores, self._locator(key))

    @lang.function
    def _store(self, results: Results, splits: Splits, peaks: Sequence[Value], parts: Sequence[Value]) -> None:
        """Normalizes and writes the output of the work tile before the newest message."""
        work, columns, totals = self._work(behind=1), self.problem.traits.value_dim, list(map(across_quad, parts))
        factors = [where(total == 0, 0.0, lang.fast_reciprocal(total)) for total in totals]
        is_whole, is_leader = splits.partials is None or splits.count == 1, lang.lane_index() % QUAD == 0

        def pair(n: Index, row: int) -> Value:
            return self.padded_output.load((n, 2 * row), 2) * factors[row]

        if self.shared.staging is not None:
            top = work.top + self.warp * WARP_ROWS
            if lang.shuffle((top >= work.query_start) & (top < work.query_end), 0):
                place = corner(results.out, work.batch, work.head, top, work.query_end)
                store_staged(results.out, place, columns, pair, self.shared.staging)
        for row, (head, query, exists) in enumerate(self._rows(work)):
            index = work.batch, head, query
            if is_whole:
                if self.shared.staging is None:
                    store_direct(results.out[index], exists, columns, lambda n, row=row: pair(n, row))
                results.store_statistics(self.problem, index, peaks[row], totals[row], exists & is_leader)
            else:
                partial = splits.partials[(*index, work.split)]
                store_direct(partial, exists, columns, lambda n, row=row: pair(n, row))
                partial.store(columns, lang.line([peaks[row], totals[row]]), mask=exists & is_leader)
