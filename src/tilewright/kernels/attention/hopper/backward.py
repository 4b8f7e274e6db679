"""The backward pass on Hopper. It reads from top to bottom; `gradients.py` has the small kernels before and after it.

Blocks are persistent, and a work tile is some keys of one head of dK and dV. One producer warp loads K and V, and then
streams the tiles of Q and dO that see those keys. Each consumer warpgroup owns 64 keys, so it holds the scores
transposed, and keeps its dK and dV in registers. In one step it computes

    P = exp(K Q^T - lse),   dS = P (V dO^T - delta),   dV += P dO,   dK += dS Q,   dQ += dS^T K.

dS goes through shared memory for the last of these, of which each warpgroup takes a part and adds it to global memory.
That part needs the dS of both. Where there is room for a second dS, it lags by a step, so neither waits for the other.
Elsewhere they start their MMAs by turns. A config may also leave dQ to `query_gradient.py`.

With heads over 128, dK and dV would not fit in one warpgroup's registers. Two then share the keys, and each has one.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.kernels.attention.hopper import scores as frag
from tilewright.kernels.attention.hopper.gradients import (
    LARGE_PEAK,
    PIECE,
    WARPGROUPS,
    WARPS,
    BackwardConfig,
    RowNumbers,
    Sums,
    places_in_piece,
    to_score_gradients,
)
from tilewright.kernels.attention.hopper.rings import Ring, Work, WorkRing, until_break
from tilewright.kernels.attention.hopper.rows import (
    PANEL,
    RowMap,
    RowStore,
    load_rows,
    matrix_row,
    padded,
    stage_of,
    tile_bytes,
    warp_rows,
)
from tilewright.kernels.attention.hopper.schedule import Schedule
from tilewright.kernels.attention.hopper.scores import EDGE, LAST, MASKED
from tilewright.kernels.attention.problem import Problem, Segment, Span, overlap
from tilewright.kernels.attention.tiling import (
    FULL,
    MASK_BITS,
    PARTIAL,
    OuterTile,
    mask_bits,
    next_visible,
    prefetch_mask,
)
from tilewright.kernels.common import ceil_div, divide, fast_divide, pdl_sync
from tilewright.kernels.tile.mma.base import FRAGMENT_WIDTH, QUAD, WARP_ROWS
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS, Descriptor, start_wgmma, wait_wgmma
from tilewright.kernels.tile.pipeline import WARPGROUP_WARPS, Turns, uniform_warp_index
from tilewright.kernels.tile.stages import Stage
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.math import maximum
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index, Value, where
from tilewright.runtime.kernel import kernel

_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 24, 240
RUN_STEPS = 32


class Step(NamedTuple):
    """What comes with a tile of Q and dO. A step that is `LAST` has none, and only ends the work tile."""

    flags: Index
    top: Index
    head: Index
    slot: Index


class Shared:
    """The block's shared memory and barriers."""

    def __init__(self, config: BackwardConfig, problem: Problem, dtype: Any, warp: Value) -> None:
        sizes = config.width or problem.traits.dim, problem.traits.value_dim
        self.k, self.v = (stage_of(dtype, config.keys, size, config.kv_buffers) for size in sizes)
        self.q, self.d_out = (stage_of(dtype, config.queries, size, config.stages) for size in sizes)
        self.d_scores = stage_of(dtype, config.keys, config.queries, 1 + config.dq_lag) if config.adds_dq else None
        self.output = RowStore(True, warp, WARPS)
        self.rows = lang.shared(lang.float32, (config.stages, 3, config.queries))
        self.steps = lang.shared(lang.int32, (config.stages, len(Step._fields)))
        self.kv_ring, self.q_ring = WorkRing(config.kv_buffers, WARPS), Ring(config.stages, WARPS)
        self.d_scores_ring = Ring(1 + config.dq_lag, WARPS, producers=WARPS)
        self.turns = Turns(WARPGROUPS if config.takes_turns else 1)


@kernel
def attend_backward(config: BackwardConfig, *arguments: Any) -> None:
    """The arguments are a `RowMap` for Q, K, V, dO, dK and dV, and then `Sums`, `Schedule` and `Problem`."""
    (*maps, dk, dv), sums = RowMap.each(arguments[:12]), Sums(*arguments[12:14])
    schedule, problem = Schedule.of(arguments[14:])

    # The first warpgroup is the producer. Warps are counted from the first consumer.
    warp = uniform_warp_index() - WARPGROUP_WARPS
    shared = Shared(config, problem, dk.map.dtype, warp)
    if lang.thread_index() == 0:
        for source in maps:
            lang.tma_prefetch_map(source.map)
        for barriers in (shared.turns, shared.kv_ring, shared.q_ring, shared.d_scores_ring):
            barriers.initialize()
    lang.sync_block()
    pdl_sync(True)

    if warp < 0:
        lang.release_registers(_PRODUCER_REGISTERS)
        if warp == -WARPGROUP_WARPS:
            Producer(config, problem, shared, maps, sums).run(schedule)
    else:
        lang.claim_registers(_CONSUMER_REGISTERS)
        if not config.is_wide:
            Consumer(config, problem, shared, warp, sums, dk, dv).run()
        elif warp < WARPGROUP_WARPS:
            Consumer(config, problem, shared, warp, sums, dk, None).run()
        else:
            Consumer(config, problem, shared, warp, sums, None, dv).run()


class Producer:
    """The warp that schedules and loads."""

    def __init__(
        self, config: BackwardConfig, problem: Problem, shared: Shared, maps: Sequence[RowMap], sums: Sums
    ) -> None:
        self.config, self.problem, self.shared, self.sums = config, problem, shared, sums
        self.q, self.k, self.v, self.d_out = maps

    @lang.function
    def run(self, schedule: Schedule) -> None:
        problem, index = self.problem, lang.block_index().to(lang.int32)
        while schedule.has(index):
            slot, head = schedule.work(index)
            tile = self.config.tiling.tile(problem, slot, schedule.by_batch)
            heads = divide(problem.heads, schedule.heads)[0]

            # Keys past `kv_lengths` still need their zeros. So many query `heads` add up in one head of dK.
            if tile.rows.start < tile.rows.end or problem.kv_lengths is not None:
                self._load_keys(Work.of(tile, head), fast_divide(head * heads, problem.by_group)[0])
                together = heads
                if schedule.classes is not None:
                    together = where(schedule.classes.shape[1] == 1, heads, 1)
                for first in lang.loop(head * heads, (head + 1) * heads, together, unroll=1).known_to_fit():
                    self._load_steps(tile, Span(first, first + together), schedule.classes)
                self._send_step(Step(LAST, 0, 0, 0), None)
            index = schedule.following(index)
        self.shared.kv_ring.close()

    def _load_keys(self, work: Work, kv_head: Value) -> None:
        def load(buffer: Index, full: lang.MBarrier) -> None:
            full.arrive_expecting(tile_bytes(self.shared.k) + tile_bytes(self.shared.v))
            for stage, source in ((self.shared.k, self.k), (self.shared.v, self.v)):
                load_rows(stage, buffer, source, source.corner(work.batch, kv_head, work.top, work.key_end), full)

        self.shared.kv_ring.send(work, load)

    @lang.function
    def _load_steps(self, tile: OuterTile, heads: Span, classes: lang.Tensor | None) -> None:
        """Takes the queries from the last to the first, in runs of steps, each for one head after another.

        So the work tiles that need a tile of queries meet in the L2 cache, under causality and under a window alike.
        """
        problem, tiling = self.problem, self.config.tiling
        steps, first_slot = tiling.steps(problem, tile), problem.first_slot(tile.number, tiling.inner)

        def visible(step: Index, stop: Index) -> tuple[Index, Index]:
            if classes is None:
                return step, FULL
            return next_visible(tiling.classes_of(problem, classes, tile, heads.start)[tile.rank], step, stop, -1)

        start = steps.end - 1
        for _run in until_break():
            start = visible(start, steps.start - 1)[0]
            if start < steps.start:
                break
            stop = maximum(start - RUN_STEPS, steps.start - 1)
            for head in lang.loop(*heads, unroll=1):
                step = start
                for _step in until_break():
                    step, kind = visible(step, stop)
                    if step <= stop:
                        break
                    queries, keys = tiling.inner_span(tile, step), Span(tile.top, tile.top + tiling.outer)
                    is_whole = problem.sees_all(tile.segment, overlap(queries, tile.segment.queries), keys)
                    flags = where(kind == PARTIAL, MASKED, 0) | where(is_whole, 0, EDGE)
                    self._send_step(Step(flags, queries.start, head, first_slot + step), tile.segment)
                    if problem.mask is not None and kind == PARTIAL:
                        corner, shape = (queries.start, keys.start), (tiling.inner, tiling.outer)
                        prefetch_mask(problem, tile.segment.batch, head, corner, shape)
                    step -= 1
            start = stop

    @lang.function
    def _send_step(self, step: Step, segment: Segment | None) -> None:
        shared = self.shared
        buffer, full = shared.q_ring.acquire()
        if lang.elect_one():
            shared.steps.store((buffer, 0), lang.line(list(step), lang.int32))
            if segment is None:
                full.arrive()
            else:
                row_bytes = 3 * self.config.queries * 4
                full.arrive_expecting(tile_bytes(shared.q) + tile_bytes(shared.d_out) + row_bytes)
                for stage, source in ((shared.q, self.q), (shared.d_out, self.d_out)):
                    place = source.corner(segment.batch, step.head, step.top, segment.queries.end)
                    load_rows(stage, buffer, source, place, full)
                lang.bulk_load(shared.rows[buffer], self.sums.rows[step.head, step.slot], row_bytes, full)


class Gradient:
    """A thread's two rows of dK or dV."""

    def __init__(self, target: RowMap, size: int, factor: Any, operand: Stage) -> None:
        self.target, self.factor, self._operand = target, factor, operand.transposed()
        self.padded = frag.fragments(padded(size), fill=0.0)
        self.acc = self.padded[: size // FRAGMENT_WIDTH]

    def start_adding(self, left: lang.Tensor, buffer: Index) -> None:
        """Starts to add P dO, or dS Q."""
        right = Descriptor.of(self._operand, buffer)
        start_wgmma([self.acc], frag.words(left), right, self._operand.tile.k, accumulate=True)


class Consumer:
    """One thread of a consumer warpgroup. It holds two keys' rows of the scores, and of dK or dV or both."""

    def __init__(
        self, config: BackwardConfig, problem: Problem, shared: Shared, warp: Value, sums: Sums, dk: Any, dv: Any
    ) -> None:
        self.config, self.problem, self.shared, self.warp, self.sums = config, problem, shared, warp, sums
        self.warpgroup, self.dtype, traits = warp // WARPGROUP_WARPS, shared.k.tile.dtype, problem.traits
        self.key_warp = warp % WARPGROUP_WARPS if config.is_wide else warp
        self.first_key = 0 if config.is_wide else self.warpgroup * WGMMA_ROWS
        self.dk = None if dk is None else Gradient(dk, traits.dim, problem.scale, shared.q)
        self.dv = None if dv is None else Gradient(dv, traits.value_dim, 1.0, shared.d_out)
        self._latest_tile = lang.Variable(lang.cast(0, lang.int32))
        self.gradients = [x for x in (self.dk, self.dv) if x is not None]

    @lang.function
    def run(self) -> None:
        shared = self.shared
        for _work in until_break():
            if not shared.kv_ring.has_more():
                break
            buffer, flags = self._next_step()
            if flags & LAST == 0:
                self._take_steps(buffer, flags)
            shared.q_ring.release()
            shared.kv_ring.release()
            self._store()
        shared.output.drain()

    def _next_step(self) -> tuple[Index, Value]:
        buffer = self.shared.q_ring.wait()
        return buffer, lang.shuffle(self.shared.steps[buffer, 0], 0)

    @lang.function
    def _take_steps(self, buffer: Index, flags: Value) -> None:
        """Where dQ lags, the first step has none to compute, and the last one's comes after it."""
        if self.config.dq_lag:
            self._step(buffer, flags, with_dq=False)
            buffer, flags = self._next_step()
        for _ in until_break():
            if flags & LAST != 0:
                break
            self._step(buffer, flags, with_dq=self.config.adds_dq)
            buffer, flags = self._next_step()
        if self.config.dq_lag:
            wait_wgmma(0, [dq := self._start_dq(behind=0)])
            self._add(dq, self._latest_tile.value, behind=0)

    @lang.function
    def _step(self, buffer: Index, flags: Value, with_dq: bool) -> None:
        config, problem, shared, thread = self.config, self.problem, self.shared, lang.thread_index() % WARPGROUP_SIZE

        # Start the scores and dP. A turn ends when its last MMA starts, or two turns would share the tensor cores.
        shared.turns.take(self.warpgroup)
        scores = self._start_product(shared.k, shared.q, buffer, problem.traits.dim)
        d_weights = self._start_product(shared.v, shared.d_out, buffer, problem.traits.value_dim) if self.dk else None
        masks, numbers = StepMasks(self, scores, buffer, flags), self._row_numbers(buffer)
        wait_wgmma(int(d_weights is not None), [scores])
        shared.turns.give(self.warpgroup, thread)

        # Turn them into P and dS.
        to_score_gradients(problem, scores, d_weights, numbers, masks.to_logits)
        d_scores, weights = frag.left_operand(config.queries), frag.left_operand(config.queries)
        if d_weights is not None:
            frag.pack(d_weights, self.dtype, d_scores)
        if self.dv:
            frag.pack(scores, self.dtype, weights)
        if config.adds_dq:
            self._share(d_scores)

        # Add to dV and dK. Between them comes the warpgroup's 64 x 64 of dQ, which leaves while dK runs.
        shared.turns.take(self.warpgroup)
        if self.dv:
            self.dv.start_adding(weights, buffer)
        dq = self._start_dq(config.dq_lag) if with_dq else None
        if self.dk:
            self.dk.start_adding(d_scores, buffer)
        wait_wgmma(1, *[] if dq is None else [[dq]])
        shared.turns.give(self.warpgroup, thread)
        if dq is not None:
            self._add(dq, self._latest_tile.value if config.dq_lag else self._tile_of(buffer), config.dq_lag)
        if config.dq_lag:
            self._latest_tile.value = self._tile_of(buffer)
        wait_wgmma(0, *[[x.acc] for x in self.gradients])
        shared.q_ring.release()

    def _tile_of(self, buffer: Index) -> Index:
        """Returns the number of a step's tile of dQ."""
        step = self.message(buffer)
        return step.slot * self.problem.heads + step.head

    def message(self, buffer: Index) -> Step:
        return Step(*self.shared.steps.load((buffer, 0), len(Step._fields)))

    def _start_product(self, kept: Stage, streamed: Stage, buffer: Index, depth: int) -> lang.Tensor:
        acc, left = frag.fragments(self.config.queries), Descriptor.of(kept, self.shared.kv_ring.buffer, self.first_key)
        start_wgmma([acc], left, Descriptor.of(streamed, buffer), padded(depth, frag.DEPTH), accumulate=False)
        return acc

    def _row_numbers(self, buffer: Index) -> RowNumbers:
        """A query is a column here. Between them, the lanes of a warp look at the peaks of all."""
        rows, queries = self.shared.rows[buffer], self.config.queries
        columns = [(i + 2 * lang.lane_index()) % queries for i in range(0, queries, 2 * WARP_SIZE)]
        peaks = [x for column in columns for x in rows.load((LARGE_PEAK, column), 2)]
        return RowNumbers.with_peaks(
            lambda kind, n, e: rows.load((kind, n * FRAGMENT_WIDTH + frag.first_column()), 2)[e % 2], peaks
        )

    @lang.function
    def _share(self, d_scores: lang.Tensor) -> None:
        """Puts the warp's rows of dS in shared memory."""
        assert self.shared.d_scores is not None
        buffer, full = self.shared.d_scores_ring.acquire()
        for i in frag.unrolled(len(d_scores)):
            lang.stmatrix(matrix_row(self.shared.d_scores, buffer, self.warp, i), list(d_scores[i]))
        lang.fence_proxy_async()
        lang.sync_warp()
        if lang.lane_index() == 0:
            full.arrive()

    def _start_dq(self, behind: int) -> lang.Tensor:
        shared, dq, (row, column) = self.shared, frag.fragments(PANEL), self.config.piece_corner(self.warpgroup)
        assert shared.d_scores is not None
        left = Descriptor.of(shared.d_scores.transposed(), shared.d_scores_ring.wait_for_acquired(behind), row)
        right = Descriptor.of(shared.k.transposed(), shared.kv_ring.buffer, column)
        start_wgmma([dq], left, right, self.config.keys, accumulate=False)
        return dq

    @lang.function
    def _add(self, dq: lang.Tensor, tile: Index, behind: int) -> None:
        """Has TMA add the warp's rows of dQ to global memory."""
        assert self.sums.dq is not None
        self.shared.d_scores_ring.release(behind)
        staging = self.shared.output.borrowed(lang.float32)
        self.shared.output.drain()
        for n in frag.unrolled(len(dq)):
            for half, place in enumerate(places_in_piece(n)):
                staging.store(place, dq.load((n, 2 * half), 2))
        lang.fence_proxy_async()
        lang.sync_warp()
        if lang.elect_one():
            lang.bulk_reduce_add(self.sums.dq[tile, self.warp], staging, PIECE * 4)
            lang.tma_store_commit()

    @lang.function
    def _store(self) -> None:
        """Writes dK and dV, and clears them."""
        work, output = self.shared.kv_ring.work(), self.shared.output
        keys = Span(0, self.problem.keys if self.problem.cu_seqlens_q is None else work.key_end)
        place = work.batch, work.head, work.top + self.key_warp * WARP_ROWS
        if self.config.adds_dq:
            output.drain()
        for gradient in self.gradients:
            output.store(gradient.target, place, keys, gradient.padded, [gradient.factor] * 2)
            frag.update(gradient.acc, lambda *_: 0.0)


class StepMasks:
    """What hides some of a step's scores. It is made while the MMAs run, when the warp would only wait."""

    @lang.function
    def __init__(self, consumer: Consumer, scores: lang.Tensor, buffer: Index, flags: Value) -> None:
        self._problem, self._scores, self._edge = consumer.problem, scores, frag.EdgeMask(scores)
        self._work, self._step = consumer.shared.kv_ring.work, functools.partial(consumer.message, buffer)
        self._warp = consumer.key_warp
        self._words = lang.registers(lang.uint32, ceil_div(consumer.config.queries, 2 * WARP_SIZE), fill=0)
        if flags & EDGE != 0:
            work, top, spans = self._work(), self._step().top, []
            for key in (work.top + row for row in warp_rows(self._warp)):
                start, end = self._problem.queries_seeing(work.segment, Span(key, key + 1))
                spans.append(Span(start - top, where(key < work.key_end, end - top, 0)))
            flags = self._edge.show(spans, flags)
        self.flags = flags
        if self._problem.reads_bools and self.flags & MASKED != 0:
            self._read_bools()

    @lang.function
    def to_logits(self, gradients: lang.Tensor | None = None) -> None:
        """Turns the scores into masked logits, and multiplies any `gradients` by their slopes."""
        problem, scores = self._problem, self._scores
        frag.to_logits(problem, scores, self._locator(), gradients)
        if problem.has_mask and self.flags & MASKED != 0:
            if problem.reads_bools:
                frag.keep(scores, self._word, lambda _, e: e % 2 * MASK_BITS + e // 2 * 8)
            else:
                frag.apply_mask(problem, scores, self._locator())
        if self.flags & EDGE != 0:
            self._edge.apply()

    def _locator(self) -> frag.Locate:
        work, step, rows = self._work(), self._step(), warp_rows(self._warp)
        return lambda row, column: (work.batch, step.head, step.top + column, work.top + rows[row])

    def _read_bools(self) -> None:
        """Each lane reads the warp's 16 keys for two queries in each 64. A word has those of both queries."""
        work, step, count = self._work(), self._step(), len(self._words)
        queries = [step.top + 2 * (i * WARP_SIZE + lang.lane_index()) + x for i in range(count) for x in range(2)]
        bits = mask_bits(
            self._problem, [(work.batch, step.head, x, work.top + self._warp * WARP_ROWS) for x in queries]
        )
        for i in range(count):
            self._words[i] = bits[2 * i] | bits[2 * i + 1] << MASK_BITS

    def _word(self, n: Index) -> Value:
        lane = lang.lane_index()
        return lang.shuffle(self._words[n // 8], n % 8 * QUAD + lane % QUAD) >> (lane // QUAD).to(lang.uint32)
