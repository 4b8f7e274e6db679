"""The backward pass on Hopper. It reads from top to bottom; `gradients.py` has the small kernels before and after it.

Blocks are persistent, and a work tile is some keys of one head of dK and dV. One producer warp loads K and V, and then
streams the tiles of Q and dO that see those keys. Each consumer warpgroup owns 64 keys, so it holds the scores
transposed, and keeps its dK and dV in registers. In one step it computes

    P = exp(K Q^T - lse),   dS = P (V dO^T - delta),   dV += P dO,   dK += dS Q,   dQ += dS^T K.

dS goes through shared memory for the last of these, of which each warpgroup takes a part and adds it to global memory.
The warpgroups meet only there, so they drift apart, and one's exponentials run beside the other's MMAs.

With heads over 128, dK and dV would not fit in registers. Both warpgroups then take the same keys and half the columns.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.kernels.attention.hopper import scores as frag
from tilewright.kernels.attention.hopper.gradients import (
    DELTA,
    EXPONENT,
    LARGE_PEAK,
    PIECE,
    WARPS,
    BackwardConfig,
    Sums,
)
from tilewright.kernels.attention.hopper.rows import (
    PANEL,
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
from tilewright.kernels.attention.hopper.softmax import SLACK
from tilewright.kernels.attention.problem import Problem, Segment, Span, overlap
from tilewright.kernels.attention.tiling import EMPTY, MASK_BITS, PARTIAL, OuterTile, mask_bits, next_visible
from tilewright.kernels.common import divide, pdl_sync
from tilewright.kernels.tile.mma.base import QUAD, WARP_ROWS
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS, Descriptor, start_wgmma, wait_wgmma
from tilewright.kernels.tile.pipeline import WARPGROUP_WARPS, uniform_warp_index
from tilewright.lang.math import fma, minimum
from tilewright.lang.threads import WARP_SIZE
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

    @property
    def segment(self) -> Segment:
        queries, keys = Span(self.query_start, self.query_end), Span(self.key_start, self.key_end)
        return Segment(self.batch, queries, keys, self.diagonal)


class Step(NamedTuple):
    """What comes with a tile of Q and dO. A step that is `LAST` has none, and only ends the work tile.

    `turn` counts the work tiles that must add to this tile of dQ first, if the order is fixed.
    """

    flags: Value
    top: Value
    head: Value
    slot: Value
    turn: Value


class Shared:
    """The block's shared memory."""

    def __init__(self, config: BackwardConfig, dtype: Any, warp: Value) -> None:
        self.k, self.v = (stage_of(dtype, config.keys, config.width, config.kv_buffers) for _ in range(2))
        self.q, self.d_out = (stage_of(dtype, config.queries, config.width, config.stages) for _ in range(2))
        self.d_scores = stage_of(dtype, config.keys, config.queries, 2)
        self.staging = STORE.staging(warp, WARPS) if config.stages_output else None
        self.dq = lang.shared(lang.float32, (WARPS, PIECE), alignment=128) if config.stages_dq else None
        self.rows = lang.shared(lang.float32, (config.stages, 3, config.queries))
        self.works = lang.shared(lang.int32, (_WORK_SLOTS, len(Work._fields)))
        self.steps = lang.shared(lang.int32, (config.stages, 8))
        self.kv_ring, self.q_ring = Ring(config.kv_buffers, WARPS), Ring(config.stages, WARPS)
        self.d_scores_ready = lang.mbarriers(2)


@kernel
def attend_backward(config: BackwardConfig, *arguments: Any) -> None:
    """The arguments are the maps of Q, K, V and dO, then dK and dV, and the fields of `Sums`, `Schedule` and `Problem`."""
    maps, (dk, dv), sums, (schedule, problem) = (
        arguments[:4],
        arguments[4:6],
        Sums(*arguments[6:9]),
        Schedule.of(arguments[9:]),
    )

    # The first warpgroup is the producer. Warps are counted from the first consumer.
    warp = uniform_warp_index() - WARPGROUP_WARPS
    shared = Shared(config, dk.dtype, warp)
    if lang.thread_index() == 0:
        for source in maps:
            lang.tma_prefetch_map(source)
        for buffer in range(2):
            shared.d_scores_ready[buffer].init(WARPS)
        shared.kv_ring.pipeline.initialize()
        shared.q_ring.pipeline.initialize()
    lang.sync_block()
    pdl_sync(True)

    if warp < 0:
        lang.release_registers(config.registers[0])
        if warp == -WARPGROUP_WARPS:
            Producer(config, problem, shared, maps, sums).run(schedule)
    else:
        lang.claim_registers(config.registers[1])
        Consumer(config, problem, shared, warp, sums).run(dk, dv)


class Producer:
    """The warp that schedules and loads."""

    def __init__(
        self, config: BackwardConfig, problem: Problem, shared: Shared, maps: Sequence[lang.TensorMap], sums: Sums
    ) -> None:
        self.config, self.problem, self.shared, self.sums = config, problem, shared, sums
        self.q, self.k, self.v, self.d_out = maps

    @lang.function
    def run(self, schedule: Schedule) -> None:
        """Even the first work tile comes from the counter, so a tile that waits for its turn waits for a running block."""
        problem, tiling = self.problem, self.config.tiling
        heads = divide(problem.heads, schedule.heads)[0]  # This many query heads add up in one head of dK.
        index = schedule.claim()
        while schedule.has(index):
            slot, head = schedule.work(index)
            tile = tiling.tile(problem, slot)
            # Boundaries that decrease could hide a sequence's first tiles, and the others would wait for them forever.
            is_whole = self.sums.turns is None or problem.owner(slot - tile.index, tiling.outer, True) == tile.number
            if tile.rows.start < tile.rows.end or problem.kv_lengths is not None:
                if is_whole:
                    segment = tile.segment
                    self._send(
                        Work(segment.batch, head, tile.top, *segment.queries, *segment.keys, segment.diagonal), heads
                    )
                    if self.config.heads_inner:
                        self._load_steps(tile, head * heads, schedule.classes, heads)
                    else:
                        for query_head in lang.loop(head * heads, (head + 1) * heads, unroll=1):
                            self._load_steps(tile, query_head, schedule.classes, 1)
                    self._send_step(Step(LAST, 0, 0, 0, 0), None)
            index = schedule.claim()
        self._send(Work(-1, *[0] * 7), heads)

    @lang.function
    def _send(self, work: Work, heads: Value) -> None:
        """Passes on a work tile with its K and V, or the end of the work."""
        shared = self.shared
        message = shared.works[shared.kv_ring.count.value % _WORK_SLOTS]
        buffer, full = shared.kv_ring.acquire()
        if lang.elect_one():
            for i, field in enumerate(work):
                message[i] = field
            if isinstance(work.head, int):
                full.arrive()
            else:
                full.arrive_expecting(2 * tile_bytes(shared.k))
                kv_head = divide(work.head * heads, self.problem.group)[0]
                for stage, source in ((shared.k, self.k), (shared.v, self.v)):
                    load_rows(stage, buffer, source, corner(source, work.batch, kv_head, work.top, work.key_end), full)

    @lang.function
    def _load_steps(self, tile: OuterTile, head: Value, classes: lang.Tensor | None, heads: Any) -> None:
        """Takes the queries from the last to the first, so that all the tiles of a sequence start with the same ones."""
        problem, tiling = self.problem, self.config.tiling
        steps, first_slot = tiling.steps(problem, tile), problem.first_slot(tile.number, tiling.inner)
        classes = None if classes is None else tiling.classes_of(problem, classes, tile, head)
        direction = self.config.direction
        step, stop = (steps.end - 1, steps.start - 1) if direction < 0 else (steps.start, steps.end)
        for _ in until_break():
            kind = None
            if classes is not None:
                step, kind = next_visible(classes[tile.index], step, stop, direction)
            if step == stop:
                break
            queries = tiling.inner_span(tile, step)
            inside = overlap(queries, tile.segment.queries)
            is_edge = ~problem.sees_all(tile.segment, inside, Span(tile.top, tile.top + tiling.outer))
            flags = where(is_edge, EDGE, 0) | (0 if kind is None else where(kind == PARTIAL, MASKED, 0))
            turn = 0 if self.sums.turns is None else self._turn(tile, step, inside, classes)
            for offset in lang.loop(heads, unroll=1):
                self._send_step(Step(flags, queries.start, head + offset, first_slot + step, turn), tile.segment)
            step += direction

    @lang.function
    def _turn(self, tile: OuterTile, step: Value, queries: Span, classes: lang.Tensor | None) -> Value:
        """Returns how many of the sequence's earlier tiles of keys these queries see."""
        first = (self.problem.keys_seen(tile.segment, queries).start - tile.segment.keys.start) // self.config.keys
        if classes is None:
            return tile.index - first
        count = 0
        for index in lang.loop(first + lang.lane_index(), tile.index, WARP_SIZE, unroll=1):
            count += where(classes[index, step] == EMPTY, 0, 1)
        for distance in (16, 8, 4, 2, 1):
            count += lang.shuffle_xor(count, distance)
        return count

    @lang.function
    def _send_step(self, step: Step, segment: Segment | None) -> None:
        shared = self.shared
        buffer, full = shared.q_ring.acquire()
        if lang.elect_one():
            for i, field in enumerate(step):
                shared.steps[buffer, i] = field
            if segment is None:
                full.arrive()
            else:
                row_bytes = 3 * self.config.queries * 4
                full.arrive_expecting(2 * tile_bytes(shared.q) + row_bytes)
                for stage, source in ((shared.q, self.q), (shared.d_out, self.d_out)):
                    place = corner(source, segment.batch, step.head, step.top, segment.queries.end)
                    load_rows(stage, buffer, source, place, full)
                lang.bulk_load(shared.rows[buffer], self.sums.rows[step.head, step.slot], row_bytes, full)


class Consumer:
    """One thread of a consumer warpgroup. It holds two keys' rows of the scores, of dK and of dV."""

    def __init__(self, config: BackwardConfig, problem: Problem, shared: Shared, warp: Value, sums: Sums) -> None:
        self.config, self.problem, self.shared, self.warp, self.sums = config, problem, shared, warp, sums
        self.warpgroup, self.dtype, traits = warp // WARPGROUP_WARPS, shared.k.tile.dtype, problem.traits
        self.key_warp = warp % WARPGROUP_WARPS if config.is_wide else warp
        self.first_key = 0 if config.is_wide else self.warpgroup * WGMMA_ROWS
        self.first_column = self.warpgroup * (config.width // 2) if config.is_wide else 0
        self.columns = [config.width // 2 if config.is_wide else x for x in (traits.dim, traits.value_dim)]
        self.padded_sums = [frag.fragments(padded(x), fill=0.0) for x in self.columns]
        self.dk, self.dv = (x[: size // 8] for x, size in zip(self.padded_sums, self.columns, strict=True))
        self.exchanges = lang.Variable(lang.cast(0, lang.uint32))  # dS has gone through shared memory this often.
        self.held_turn = [lang.Variable(-1), lang.Variable(-1)]  # The warp has not yet passed on this head and slot.

    @lang.function
    def run(self, dk: Any, dv: Any) -> None:
        shared = self.shared
        for _work in until_break():
            shared.kv_ring.wait()
            if lang.shuffle(self._work().batch, 0) < 0:
                break
            for _step in until_break():
                buffer = shared.q_ring.wait()
                flags = lang.shuffle(shared.steps[buffer, 0], 0)
                if flags & LAST != 0:
                    break
                self._step(buffer, flags)
            shared.q_ring.release()
            shared.kv_ring.release()
            self._pass_turn()
            self._store(dk, 0, self.problem.scale)
            self._store(dv, 1, 1.0)
        if shared.staging is not None or shared.dq is not None:
            STORE.drain()

    def _work(self) -> Work:
        """Reads the work tile's description, which would take too many registers to keep."""
        message = self.shared.works[(self.shared.kv_ring.count.value - 1) % _WORK_SLOTS]
        return Work(*[message[i] for i in range(len(Work._fields))])

    def _message(self, buffer: Index) -> Step:
        return Step(*[self.shared.steps[buffer, i] for i in range(len(Step._fields))])

    @lang.function
    def _step(self, buffer: Index, flags: Value) -> None:
        config, problem, shared, kv_buffer = self.config, self.problem, self.shared, self.shared.kv_ring.buffer
        scores, d_weights = frag.fragments(config.queries), frag.fragments(config.queries)
        weights, d_scores = (lang.registers(lang.uint32, (config.queries // _DEPTH, 4)) for _ in range(2))

        # Start the scores and dP. The warp would then only wait, so it sees to the turn and any bools of the mask.
        for acc, left, right, depth in (
            (scores, shared.k, shared.q, problem.traits.dim),
            (d_weights, shared.v, shared.d_out, problem.traits.value_dim),
        ):
            operands = Descriptor.of(left, kv_buffer, self.first_key), Descriptor.of(right, buffer)
            start_wgmma([acc], *operands, padded(depth, _DEPTH), accumulate=False)
        self._pass_turn()
        words = lang.registers(lang.uint32, config.queries // (2 * WARP_SIZE), fill=0)
        if frag.has_bool_array(problem) and flags & MASKED != 0:
            self._read_mask(words, buffer)
        rows = shared.rows[buffer]
        peaks = [rows.load((LARGE_PEAK, i + 2 * lang.lane_index()), 2) for i in range(0, config.queries, 2 * WARP_SIZE)]
        has_large_peak = lang.ballot(sum(abs(x) for pair in peaks for x in pair) != 0) != 0

        # Turn the scores into P while dP runs, and then dP into dS. A soft cap's slope needs dP and the scores at once.
        wait_wgmma(1, [scores])
        if problem.traits.has_softcap:
            self._subtract_delta(d_weights, rows)
            frag.update(d_weights, lambda x, n, e: x * (1 - lang.fast_tanh(scores[n, e] * problem.gain) ** 2))
        self._logits(scores, words, buffer, flags)
        self._weigh(scores, rows, has_large_peak)
        if config.early_dv:
            frag.pack(scores, self.dtype, weights)
            self._start_sum(self.dv, weights, shared.d_out, buffer)
        if not problem.traits.has_softcap:
            self._subtract_delta(d_weights, rows)
        frag.update(d_weights, lambda x, n, e: x * scores[n, e])
        frag.pack(d_weights, self.dtype, d_scores)
        if not config.early_dv:
            frag.pack(scores, self.dtype, weights)

        # Hand dS to both warpgroups, and add to dV and dK meanwhile.
        exchange, phase = self.exchanges.value % 2, self.exchanges.value // 2 % 2
        self.exchanges.value += 1
        self._share(d_scores, exchange)
        if not config.early_dv:
            self._start_sum(self.dv, weights, shared.d_out, buffer)
        self._start_sum(self.dk, d_scores, shared.q, buffer)
        step = self._message(buffer)
        shared.d_scores_ready[exchange].wait(phase)

        # Each warpgroup computes pieces of 64 x 64 of dQ. One is added to global memory while the next runs.
        pieces = [frag.fragments(PANEL) for _ in range(config.pieces)]
        for i, piece in enumerate(pieces):
            row, column = config.piece_corner(self.warpgroup * config.pieces + i)
            left = Descriptor.of(shared.d_scores.transposed(), exchange, row)
            start_wgmma([piece], left, Descriptor.of(shared.k.transposed(), kv_buffer, column), config.keys, False)
            if i == 0:
                self._await_turn(step)
                wait_wgmma(1, [self.dk], [self.dv])
                shared.q_ring.release()
        for i, piece in enumerate(pieces):
            wait_wgmma(len(pieces) - 1 - i, [piece])
            number = (self.warpgroup * config.pieces + i) * WARPGROUP_WARPS + self.warp % WARPGROUP_WARPS
            self._add(self.sums.dq[step.head, step.slot, number], piece)

    @lang.function
    def _logits(self, scores: lang.Tensor, words: lang.Tensor, buffer: Index, flags: Value) -> None:
        """Turns the scores into masked logits."""
        problem = self.problem
        frag.to_logits(problem, scores, self._locator(buffer))
        if problem.has_mask and flags & MASKED != 0:
            self._apply_mask(scores, words, buffer)
        if flags & EDGE != 0:
            work, top = self._work(), self._message(buffer).top
            keys = [work.top + row for row in warp_rows(self.key_warp)]
            spans = [problem.queries_seeing(work.segment, Span(j, j + 1)) for j in keys]
            ends = [where(j < work.key_end, span.end - top, 0) for j, span in zip(keys, spans, strict=True)]
            frag.keep_columns(scores, [Span(span.start - top, end) for span, end in zip(spans, ends, strict=True)])

    @lang.function
    def _weigh(self, logits: lang.Tensor, rows: lang.Tensor, has_large_peak: Value) -> None:
        """Turns logits into P. Should a huge score round otherwise than in the forward pass, P still cannot overflow."""
        unit = self.problem.unit_log2

        def reduced(logit: Value, n: Index, e: int) -> Value:
            peak = _of_column(rows[LARGE_PEAK], n, e)
            return where(peak == 0, logit, minimum(logit - peak, SLACK * lang.fast_reciprocal(unit)))

        if has_large_peak:
            frag.update(logits, reduced)
        frag.update(logits, lambda x, n, e: lang.fast_exp2(fma(x, unit, -_of_column(rows[EXPONENT], n, e))))

    def _subtract_delta(self, d_weights: lang.Tensor, rows: lang.Tensor) -> None:
        wait_wgmma(int(self.config.early_dv), [d_weights])
        frag.update(d_weights, lambda x, n, e: x - _of_column(rows[DELTA], n, e))

    def _start_sum(self, acc: lang.Tensor, left: lang.Tensor, stage: Any, buffer: Index) -> None:
        right = Descriptor.of(stage.transposed(), buffer, self.first_column)
        start_wgmma([acc], [list(x) for x in left], right, self.config.queries, accumulate=True)

    @lang.function
    def _share(self, d_scores: lang.Tensor, buffer: Index) -> None:
        """Puts the warp's rows of dS in shared memory. Where both warpgroups have the same, the first does."""
        lane, stage = lang.lane_index(), self.shared.d_scores
        if not self.config.is_wide or self.warpgroup == 0:
            for i in frag.unrolled(len(d_scores)):
                row = stage.at(buffer, self.key_warp * WARP_ROWS + lane % 16, i * _DEPTH + lane // 16 * 8)
                lang.stmatrix(row, list(d_scores[i]))
            lang.fence_proxy_async()
        lang.sync_warp()
        if lane == 0:
            self.shared.d_scores_ready[buffer].arrive()

    @lang.function
    def _add(self, target: lang.Tensor, piece: lang.Tensor) -> None:
        """Adds the warp's 16 rows of a piece of dQ to global memory, in the order of its registers."""
        lane, staging = lang.lane_index(), self.shared.dq
        if staging is None:
            for n in frag.unrolled(len(piece)):
                _add_line(target, (n * WARP_SIZE + lane) * 4, list(piece[n]))
            return
        lang.tma_store_wait()
        lang.sync_warp()
        for n in frag.unrolled(len(piece)):
            staging.store((self.warp, (n * WARP_SIZE + lane) * 4), piece.load((n, 0), 4))
        lang.fence_proxy_async()
        lang.sync_warp()
        if lane == 0:
            lang.bulk_reduce_add(target, staging[self.warp], PIECE * 4)
            lang.tma_store_commit()

    @lang.function
    def _await_turn(self, step: Step) -> None:
        """Waits, if the order is fixed, until the earlier tiles of keys have added to this warp's part of dQ."""
        if (turns := self.sums.turns) is not None:
            if lang.lane_index() == 0:
                while lang.load_acquire(turns, (step.head, step.slot, self.warp)) < step.turn:
                    pass
                if self.shared.dq is not None:
                    lang.fence_proxy_async("global")
            lang.sync_warp()
            self.held_turn[0].value, self.held_turn[1].value = step.head, step.slot

    @lang.function
    def _pass_turn(self) -> None:
        """Lets the next tile of keys add to the part of dQ that the warp added to last."""
        head, slot = (x.value for x in self.held_turn)
        if self.sums.turns is not None and head >= 0:
            lang.sync_warp()
            if lang.lane_index() == 0:
                if self.shared.dq is not None:
                    lang.tma_store_wait(written=True)
                    lang.fence_proxy_async("global")
                lang.atomic_add(self.sums.turns, (head, slot, self.warp), 1, order="release")
            self.held_turn[0].value = -1

    def _locator(self, buffer: Index) -> frag.Locate:
        work, step, rows = self._work(), self._message(buffer), warp_rows(self.key_warp)
        return lambda row, column: (work.batch, step.head, step.top + column, work.top + rows[row])

    def _read_mask(self, words: lang.Tensor, buffer: Index) -> None:
        """Each lane reads the warp's 16 keys for two queries in each 64. A word has those of both queries."""
        work, step = self._work(), self._message(buffer)
        for i in range(len(words)):
            query, key = step.top + 2 * (i * WARP_SIZE + lang.lane_index()), work.top + self.key_warp * WARP_ROWS
            even, odd = (mask_bits(self.problem, (work.batch, step.head, query + x, key))[0] for x in range(2))
            words[i] = even | odd << MASK_BITS

    def _apply_mask(self, scores: lang.Tensor, words: lang.Tensor, buffer: Index) -> None:
        def word(n: Index) -> Value:
            lane = lang.lane_index()
            return lang.shuffle(words[n // 8], n % 8 * QUAD + lane % QUAD) >> (lane // QUAD).to(lang.uint32)

        if frag.has_bool_array(self.problem):
            frag.keep(scores, word, lambda _, e: e % 2 * MASK_BITS + e // 2 * 8)
        else:
            frag.apply_mask(self.problem, scores, self._locator(buffer))

    @lang.function
    def _store(self, target: Any, which: int, factor: Any) -> None:
        """Writes dK or dV, and clears it. Keys past `kv_lengths` get their zeros."""
        work, acc, columns = self._work(), self.padded_sums[which], self.columns[which]
        end = self.problem.keys if self.problem.cu_seqlens_q is None else work.key_end

        def pair(n: Index, row: int) -> Value:
            return acc.load((n, 2 * row), 2) * factor

        if self.shared.staging is not None:
            place = corner(target, work.batch, work.head, work.top + self.key_warp * WARP_ROWS, end)
            store_staged(target, place, columns, pair, self.shared.staging)
        else:
            for row, key in enumerate(work.top + x for x in warp_rows(self.key_warp)):
                line = target[work.batch, work.head, key]
                store_direct(line, key < end, columns, lambda n, row=row: pair(n, row), self.first_column)
        frag.update(acc, lambda *_: 0.0)


def _of_column(numbers: lang.Tensor, n: Index, e: int) -> Value:
    """Returns the number of the query that element (n, e) belongs to."""
    return numbers.load(n * 8 + frag.first_column(), 2)[e % 2]


def _add_line(target: lang.Tensor, index: Index, values: Sequence[Value]) -> None:
    """Adds four floats with one instruction."""

    def on_host(_: Value, *values: Value) -> None:
        for i, x in enumerate(values):
            lang.atomic_add(target, index + i, x)

    lang.ptx("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};", target.at(index).address, *values, host=on_host)
