"""What the kernels share that keep a tile of queries and stream the keys: the forward pass, and the one for dQ.

Blocks are persistent. One producer warp takes work tiles from the schedule, skips the tiles of keys that are masked,
and fills rings of Q, K and V through TMA. Each consumer warpgroup owns 64 rows.

For decoding, the rows are a few queries of several heads that share K and V, and the keys are split among work tiles.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.kernels.attention.hopper import scores as frag
from tilewright.kernels.attention.hopper.rings import Ring, Work, WorkRing
from tilewright.kernels.attention.hopper.rows import RowMap, RowStore, load_rows, stage_of, tile_bytes, warp_rows
from tilewright.kernels.attention.hopper.schedule import Schedule
from tilewright.kernels.attention.hopper.scores import EDGE, LAST, MASKED
from tilewright.kernels.attention.problem import Problem, Segment, Span
from tilewright.kernels.attention.tiling import (
    FULL,
    MASK_BITS,
    PARTIAL,
    OuterTile,
    Tiling,
    mask_bits,
    next_visible,
)
from tilewright.kernels.common import ceil_div, divide, fast_divide, pdl_sync
from tilewright.kernels.tile.mma.base import QUAD
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS
from tilewright.kernels.tile.pipeline import WARPGROUP_WARPS, Turns, uniform_warp_index
from tilewright.kernels.tile.stages import Stage
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.math import clamp, maximum, minimum
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index, Value, where

# These are the registers per thread for the producer and for each consumer, by the number of consumer warpgroups.
_REGISTERS = {2: (40, 232), 3: (32, 160), 4: (32, 112)}


class StreamConfig(NamedTuple):
    """What is compiled into a kernel that streams the keys.

    Attributes:
        keys: How many a step takes.
        stages_output: Whether the result leaves through shared memory and TMA, and not straight from registers.
        takes_turns: Whether the warpgroups start their MMAs by turns, as in a ping-pong matmul.
        heads: How many query heads share the rows of a work tile.
        box_rows: The keys in one TMA box, which must lie in one page.
    """

    warpgroups: int
    keys: int
    k_stages: int
    v_stages: int
    q_buffers: int = 1
    q_in_registers: bool = False
    stages_output: bool = True
    takes_turns: bool = True
    heads: int = 1
    box_rows: int = 0

    @property
    def rows(self) -> int:
        return self.warpgroups * WGMMA_ROWS

    @property
    def queries(self) -> int:
        """How many queries of each head a work tile has."""
        return self.rows // self.heads

    @property
    def threads(self) -> int:
        """The producer takes a whole warpgroup only where it must give up registers."""
        return self.warpgroups * WARPGROUP_SIZE + (WARPGROUP_SIZE if self.warpgroups in _REGISTERS else WARP_SIZE)

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.queries, self.keys, granule=min(self.queries, WGMMA_ROWS))


class Splits(NamedTuple):
    """Cuts a tile's keys into `parts` of at least `least` steps, so a short sequence leaves some parts empty.

    `partials` is (batch, heads, queries, parts, head size + 4). Each row has an output, then its peak and its total.
    The divisors are for `parts`, and for the work tiles that a group of heads takes.
    """

    parts: Value
    least: Value
    by_parts: Value
    by_chunks: Value
    partials: lang.Tensor | None

    def head_and_split(self, config: StreamConfig, problem: Problem, number: Value) -> tuple[Value, Index]:
        """Returns the first query head and the part of the keys, for a work tile's number within its slot."""
        number, split = (number, 0) if self.partials is None else fast_divide(number, self.by_parts)
        if config.heads == 1:
            return number, split
        kv_head, chunk = fast_divide(number, self.by_chunks)
        return kv_head * problem.group + chunk * config.heads, split

    def size(self, steps: Span) -> Value:
        """Returns how many steps a part has."""
        size: Value = maximum(fast_divide(steps.end - steps.start + self.parts - 1, self.by_parts)[0], self.least)
        return size

    def share(self, steps: Span, split: Index) -> Span:
        """Returns the steps of one part."""
        if self.partials is None:
            return steps
        start = steps.start + split * self.size(steps)
        return Span(start, minimum(start + self.size(steps), steps.end))


NO_SPLITS = Splits._make([None] * len(Splits._fields))


class Stream:
    """A block's shared memory and barriers, and its producer.

    `kept` are the maps of what stays for a whole work tile: Q, and perhaps dO. Each buffer of K comes with its step's
    first key and flags.
    """

    def __init__(
        self,
        config: StreamConfig,
        problem: Problem,
        kept: Sequence[RowMap],
        k: RowMap,
        v: RowMap,
    ) -> None:
        self.config, self.problem, self.dtype, self._maps = config, problem, k.map.dtype, (*kept, k, v)
        sizes, warps = (problem.traits.dim, problem.traits.value_dim), config.warpgroups * WARPGROUP_WARPS

        self.warp = uniform_warp_index()
        self.kept = [stage_of(k.map.dtype, config.rows, size, config.q_buffers) for size in sizes[: len(kept)]]
        self.k = stage_of(k.map.dtype, config.keys, sizes[0], config.k_stages)
        self.v = stage_of(k.map.dtype, config.keys, sizes[1], config.v_stages)
        self.output = RowStore(config.stages_output, self.warp, warps)
        self.steps = lang.shared(lang.int32, (config.k_stages, 2))
        self.q_ring = WorkRing(config.q_buffers, warps)
        self.k_ring, self.v_ring = Ring(config.k_stages, warps), Ring(config.v_stages, warps)
        self.turns = Turns(config.warpgroups if config.takes_turns else 1)

    @lang.function
    def run(self, schedule: Schedule, splits: Splits, consume: Callable[[], None]) -> None:
        """Sets up the block, and gives each warp its role."""
        if lang.thread_index() == 0:
            for source in self._maps:
                lang.tma_prefetch_map(source.map)
            for barriers in (self.turns, self.q_ring, self.k_ring, self.v_ring):
                barriers.initialize()
        lang.sync_block()
        registers, producer = _REGISTERS.get(self.config.warpgroups), self.config.warpgroups * WARPGROUP_WARPS
        if self.warp >= producer:
            if registers:
                lang.release_registers(registers[0])
            if self.warp == producer:
                self._produce(schedule, splits)
        else:
            if registers:
                lang.claim_registers(registers[1])
            pdl_sync(True)
            consume()
            self.output.drain()

    @lang.function
    def _produce(self, schedule: Schedule, splits: Splits) -> None:
        config, problem, tiling = self.config, self.problem, self.config.tiling
        index = lang.block_index().to(lang.int32)

        # Under PDL, as much of the first work tile as needs no read is found before the previous kernel ends.
        waits_first = schedule.is_sorted | (problem.has_lengths or problem.block_table is not None)
        if waits_first:
            lang.wait_for_previous_kernel()
        while schedule.has(index):
            slot, number = schedule.work(index)
            tile = tiling.tile(problem, slot, schedule.by_batch)
            head, split = splits.head_and_split(config, problem, number)
            if problem.block_table is not None:  # The table is on its way to the cache while the length is read.
                column = lang.lane_index() * 128 // problem.block_table.dtype.itemsize
                problem.block_table.prefetch((tile.segment.batch, column), mask=column < problem.block_table.shape[1])
            steps = splits.share(tiling.steps(problem, tile), split)
            if index < lang.grid_size() and not waits_first:
                lang.wait_for_previous_kernel()
            if tile.rows.start < tile.rows.end and (split == 0 or steps.start < steps.end):
                self._load_tile(tile, Work.of(tile, head, split), steps, schedule.classes)
            index = schedule.following(index)
        self.q_ring.close()

    @lang.function
    def _load_tile(self, tile: OuterTile, work: Work, steps: Span, classes: lang.Tensor | None) -> None:
        problem, tiling, segment, (k, v) = self.problem, self.config.tiling, tile.segment, self._maps[-2:]
        kv_head = fast_divide(work.head, problem.by_group)[0]
        lacks_rows = self.config.heads == 1 and tile.rows.end - tile.rows.start < tiling.outer

        def visible(step: Index) -> tuple[Index, Any]:
            if classes is None:
                return step, FULL
            return next_visible(tiling.classes_of(problem, classes, tile, work.head)[tile.rank], step, steps.end)

        def load_kept(buffer: Index, full: lang.MBarrier) -> None:
            full.arrive_expecting(sum(map(tile_bytes, self.kept)))
            for stage, source in zip(self.kept, self._maps, strict=False):
                load_rows(stage, buffer, source, (work.batch, work.head, work.top), full)

        # Rows that see nothing still need their zeros, so they take one step past the end of the keys.
        step, kind = visible(steps.start)
        step = where(step < steps.end, step, ceil_div(segment.keys.end - segment.keys.start, tiling.inner))
        page, is_first = self._page(tile, step), True
        is_last: Any = False
        while not is_last:
            keys = tiling.inner_span(tile, step)
            place = self._place(segment, kv_head, keys.start, page)
            is_masked = (kind == PARTIAL) & (step < steps.end)
            is_edge = lacks_rows | ~problem.sees_all(segment, tile.rows, keys)
            step, kind = visible(step + 1)
            page, is_last = self._page(tile, step), step >= steps.end
            flags = where(is_edge, EDGE, 0) | where(is_masked, MASKED, 0) | where(is_last, LAST, 0)

            # The first K goes before Q, whose buffer may still be in use.
            buffer, full = self.k_ring.acquire()
            if lang.lane_index() == 0:
                self.steps.store((buffer, 0), lang.line([keys.start, flags], lang.int32))
            self._load_keys(self.k, buffer, k, place, full)
            if is_first:
                self.q_ring.send(work, load_kept)
            buffer, full = self.v_ring.acquire()
            self._load_keys(self.v, buffer, v, place, full)
            is_first = False

    def _page(self, tile: OuterTile, step: Index) -> Index:
        """In a paged cache each lane has its own box of a step's keys. This starts to load its page number."""
        if (table := self.problem.block_table) is None:
            return 0
        key = self.config.tiling.inner_span(tile, step).start + lang.lane_index() * self.config.box_rows
        return table.load(
            (tile.segment.batch, fast_divide(key, self.problem.by_page)[0]), mask=key < tile.segment.keys.end
        )

    def _place(self, segment: Segment, head: Value, key: Index, page: Index) -> tuple[Index, ...]:
        """Returns the batch, head, row and end of a step's keys, or of the lane's box of them."""
        if self.problem.block_table is None:
            return segment.batch, head, key, segment.keys.end
        pages, _, size, _ = self._maps[-1].array.shape
        key += lang.lane_index() * self.config.box_rows
        row, page = fast_divide(key, self.problem.by_page)[1], clamp(page, 0, pages - 1).to(lang.int32)
        return page, head, row, clamp(segment.keys.end - (key - row), 0, size).to(lang.int32)

    @lang.function
    def _load_keys(self, stage: Stage, buffer: Index, source: RowMap, place: Any, full: lang.MBarrier) -> None:
        boxes, place = self.config.keys // self.config.box_rows, source.corner(*place)
        lang.sync_warp()
        places = (
            [[lang.shuffle(x, box) for x in place] for box in range(boxes)]
            if self.problem.block_table is not None
            else [place]
        )
        if lang.elect_one():
            full.arrive_expecting(tile_bytes(stage))
            for box, each in enumerate(places):
                load_rows(stage, buffer, source, each, full, box * self.config.box_rows)


class QueryRows:
    """One thread of a consumer warpgroup, which has two rows of a work tile."""

    def __init__(self, stream: Stream) -> None:
        self.stream, self.config, self.problem, self.warp = stream, stream.config, stream.problem, stream.warp
        self.warpgroup = stream.warp // WARPGROUP_WARPS

    def rows(self, work: Work) -> list[tuple[Index, Index, Any]]:
        """Returns the head and the query of the thread's two rows, and whether each exists."""
        config, group, found = self.config, self.problem.group, []
        for row in warp_rows(self.warp):
            offset, query = divide(row, config.queries) if config.heads > 1 else (0, row)
            exists = (work.top + query >= work.query_start) & (work.top + query < work.query_end)
            if config.heads > 1:
                exists &= fast_divide(work.head, self.problem.by_group)[1] + offset < group
            found.append((work.head + offset, work.top + query, exists))
        return found

    def take_turn(self) -> None:
        self.stream.turns.take(self.warpgroup)

    def give_turn(self) -> None:
        self.stream.turns.give(self.warpgroup, lang.thread_index() % WARPGROUP_SIZE)


class StepMasks:
    """What hides some of a step's scores. It is made while the MMAs run, when the warp would only wait."""

    @lang.function
    def __init__(self, rows: QueryRows, scores: lang.Tensor) -> None:
        stream, problem = rows.stream, rows.problem
        self._rows, self._scores, self._edge = rows, scores, frag.EdgeMask(scores)
        self._words = lang.registers(lang.uint32, ceil_div(rows.config.keys, MASK_BITS * QUAD), fill=0)
        self._key, flags = stream.steps.load((stream.k_ring.buffer, 0), 2)
        flags = lang.shuffle(flags, 0)
        if flags & EDGE != 0:
            work, spans = stream.q_ring.work(), []
            exists: Any = False
            for _, query, is_row in rows.rows(work):
                start, end = problem.keys_seen(work.segment, Span(query, query + 1))
                spans.append(Span(start - self._key, end - self._key))
                exists |= is_row
            flags = self._edge.show(spans, flags, exists)
        self.flags = flags
        if problem.reads_bools and self.has(MASKED):
            self._read_bools()

    def has(self, flag: int) -> Value:
        return self.flags & flag != 0

    @lang.function
    def to_logits(self, gradients: lang.Tensor | None = None) -> None:
        """Turns the scores into masked logits, and multiplies any `gradients` by their slopes."""
        problem, scores = self._rows.problem, self._scores
        frag.to_logits(problem, scores, self._locator(), gradients)
        if problem.has_mask and self.has(MASKED):
            if problem.reads_bools:
                frag.keep(scores, self._word, lambda n, e: e // 2 * MASK_BITS + n % 2 * 8 + e % 2)
            else:
                frag.apply_mask(problem, scores, self._locator())
        if self.has(EDGE):
            self._edge.apply()

    def _locator(self) -> frag.Locate:
        work = self._rows.stream.q_ring.work()
        rows = self._rows.rows(work)
        return lambda row, column: (work.batch, *rows[row][:2], self._key + column)

    def _read_bools(self) -> None:
        """The lanes of a quad take the groups of 16 keys by turns. A word has those of both rows."""
        locate, count = self._locator(), len(self._words)
        columns = [(i * QUAD + lang.lane_index() % QUAD) * MASK_BITS for i in range(count)]
        bits = mask_bits(self._rows.problem, [locate(row, column) for column in columns for row in range(2)])
        for i in range(count):
            self._words[i] = bits[2 * i] | bits[2 * i + 1] << MASK_BITS

    def _word(self, n: Index) -> Value:
        lane = lang.lane_index() // QUAD * QUAD + n // 2 % QUAD
        return lang.shuffle(self._words[n // (2 * QUAD)], lane) >> frag.first_column().to(lang.uint32)
