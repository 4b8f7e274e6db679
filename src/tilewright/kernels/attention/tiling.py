"""Cuts the scores into tiles, and finds those that a user's mask hides."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.arrays import dtypes
from tilewright.catalog import Launch
from tilewright.kernels.attention.arguments import BaseArguments
from tilewright.kernels.attention.problem import Problem, Segment, Span, overlap
from tilewright.kernels.common import ceil_div, divide, fast_divide, is_constant, pdl_sync, supports_pdl, unravel
from tilewright.lang.math import maximum, minimum
from tilewright.lang.parameters import VECTOR_BYTES, Fixed
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index, Value, where
from tilewright.runtime.kernel import kernel

# These are the classes of a tile under a user's mask: it hides all the scores, changes some, or leaves all alone.
EMPTY, PARTIAL, FULL = range(3)
MASK_BITS = 16  # `mask_bits` covers this many keys.
_CLASSIFY_WARPS = 4
CLASSIFY_THREADS = _CLASSIFY_WARPS * WARP_SIZE


class OuterTile(NamedTuple):
    """The queries, or keys, that one block keeps while it steps through the other axis.

    Attributes:
        number: That of its sequence.
        rank: Its place among the tiles of its sequence. Under causality, tile 0 has the most work.
        top: Its first row, which may lie before the sequence's.
        rows: Those of its rows that are the sequence's. A spare slot has none.
    """

    number: Index
    segment: Segment
    rank: Index
    top: Index
    rows: Span


class Tiling(NamedTuple):
    """A block keeps `outer` queries and takes `inner` keys at a step or, if `of_keys`, the other way round.

    Tiles of queries are laid from a sequence's end, rounded up to `granule`. So the tile that is not full is the one
    with the least work under causality.
    """

    outer: int
    inner: int
    of_keys: bool = False
    granule: int = 0

    def slots(self, args: BaseArguments) -> int:
        """Returns, on the host, how many slots `Problem.first_slot` numbers."""
        length = args.keys if self.of_keys else args.queries
        if "cu_seqlens_q" in args.operands:
            return length // self.outer + args.sequences
        return args.batch * int(ceil_div(length, self.outer))

    def tile(self, problem: Problem, slot: Index, by_batch: Value | None = None) -> OuterTile:
        """Returns a slot's tile. `by_batch`, the divisor for the slots of one batch, makes that quicker."""
        if by_batch is None or problem.cu_seqlens_q is not None:
            number = problem.owner(slot, self.outer, self.of_keys)
        else:
            number = fast_divide(slot, by_batch)[0]
        segment = problem.segment(number, self.of_keys)
        rank = slot - problem.first_slot(number, self.outer, self.of_keys)
        start, end = segment.keys if self.of_keys else segment.queries
        top = start + rank * self.outer
        if self.granule:
            top = start + ceil_div(end - start, self.granule) * self.granule - (rank + 1) * self.outer
        return OuterTile(number, segment, rank, top, overlap(Span(top, top + self.outer), Span(start, end)))

    def steps(self, problem: Problem, tile: OuterTile) -> Span:
        """Returns the inner tiles in which causality and the window leave a score."""
        seen = (problem.queries_seeing if self.of_keys else problem.keys_seen)(tile.segment, tile.rows)
        origin, exists = self.inner_span(tile, 0).start, (tile.rows.start < tile.rows.end) & (seen.start < seen.end)
        first = where(exists, (seen.start - origin) // self.inner, 0)
        return Span(first, where(exists, ceil_div(seen.end - origin, self.inner), 0))

    def inner_span(self, tile: OuterTile, step: Index) -> Span:
        """Returns the keys, or queries, of an inner tile. They may run past the sequence's end."""
        start = (tile.segment.queries if self.of_keys else tile.segment.keys).start + step * self.inner
        return Span(start, start + self.inner)

    # The classes of the tiles under a user's mask.

    def classes_form(self, args: BaseArguments) -> tuple[tuple[int, ...], dtypes.DType]:
        """Returns the shape and dtype of the classes: (batch or 1, heads or 1, outer tiles, inner tiles)."""
        by_batch, by_head = args.mask_varies[0] or "kv_lengths" in args.operands, args.mask_varies[1]
        inner = ceil_div(args.queries if self.of_keys else args.keys, self.inner * VECTOR_BYTES) * VECTOR_BYTES
        outer = self.slots(args) // max(args.batch, 1)
        return (args.batch if by_batch else 1, args.heads if by_head else 1, outer, inner), dtypes.uint8

    def classify_launch(self, args: BaseArguments, classes: Any, problem: Sequence[Any]) -> Launch:
        """Returns the launch of `classify`, with blocks of `CLASSIFY_THREADS`. They are few enough to start at once."""
        config = self, supports_pdl(args.machine.target)
        return Launch(
            Fixed(config, config), classes, *problem, grid=min(math.prod(classes.shape), 16 * args.machine.units)
        )

    def classes_of(self, problem: Problem, classes: lang.Tensor, tile: OuterTile, head: Index) -> lang.Tensor:
        """Returns the classes of a sequence's tiles, by the outer tile's `rank` and the step."""
        plane: lang.Tensor = classes[
            minimum(tile.segment.batch, classes.shape[0] - 1), minimum(head, classes.shape[1] - 1)
        ]
        if problem.cu_seqlens_q is None:
            return plane
        first = problem.first_slot(tile.number, self.outer, self.of_keys)
        return dataclasses.replace(plane, offset=plane.offset + first * plane.strides[0])


@kernel
def classify(config: tuple[Tiling, bool], classes: lang.Tensor, *arguments: Any) -> None:
    """A block finds the class of one tile at a time. One that the positions hide is empty."""
    (tiling, pdl), problem = config, Problem.of(arguments)
    shape, votes = [lang.cast(x, lang.int32) for x in classes.shape], lang.shared(lang.uint32, (2, _CLASSIFY_WARPS))
    pdl_sync(pdl)
    for number in lang.loop(lang.block_index(), math.prod(classes.shape), lang.grid_size(), unroll=1):
        batch, head, row, step = cell = [x.to(lang.int32) for x in unravel(number, shape)]
        ballots = _look_at(tiling, problem, tiling.tile(problem, batch * shape[2] + row), head, step)
        lang.sync_block()
        if lang.lane_index() == 0:
            votes[0, lang.warp_index()], votes[1, lang.warp_index()] = ballots
        lang.sync_block()
        if lang.thread_index() == 0:
            is_seen, is_changed = (functools.reduce(operator.or_, x) != 0 for x in votes)
            classes[tuple(cell)] = where(is_seen, where(is_changed, PARTIAL, FULL), EMPTY)


@lang.function
def _look_at(tiling: Tiling, problem: Problem, tile: OuterTile, head: Value, step: Value) -> list[Value]:
    """Returns the lanes of a warp that find a score which the mask shows, and those that find one which it changes."""
    batch, steps, inner = tile.segment.batch, tiling.steps(problem, tile), tiling.inner_span(tile, step)
    queries, keys = (inner, tile.rows) if tiling.of_keys else (tile.rows, inner)
    queries, keys = overlap(queries, tile.segment.queries), overlap(keys, tile.segment.keys)

    # A thread keeps its keys from row to row, so that a function's loads by j leave the loop.
    height, width = (tiling.inner, tiling.outer) if tiling.of_keys else (tiling.outer, tiling.inner)
    across = ceil_div(width, MASK_BITS)
    (down, along), pitch = divide(lang.thread_index(), across), CLASSIFY_THREADS // across
    first_key, seen, changed = keys.start + along * MASK_BITS, lang.cast(0, lang.uint32), lang.cast(0, lang.uint32)
    if step >= steps.start and step < steps.end and first_key < keys.end and queries.start + down < queries.end:
        if problem.has_bool_array:
            rows = [minimum(queries.start + down + i, queries.end - 1) for i in range(0, height, pitch)]
            inside = low_bits(minimum(keys.end - first_key, MASK_BITS))
            for bits in mask_bits(problem, [(batch, head, query, first_key) for query in rows]):
                seen, changed = seen | bits & inside, changed | ~bits & inside
        else:
            for query in lang.loop(queries.start + down, queries.end, pitch, unroll=1).known_to_fit():
                count = lang.cast(0, lang.uint32)
                for offset in lang.loop(MASK_BITS, unroll=MASK_BITS):
                    shows, changes = problem.mask_effect(
                        (batch, head, query, minimum(first_key + offset, keys.end - 1))
                    )
                    count += shows.to(lang.uint32)
                    if problem.has_additive_mask:
                        changed += changes.to(lang.uint32)
                seen, changed = seen | count, changed | MASK_BITS - count
    return [lang.ballot(x != 0) for x in (seen, changed)]


def low_bits(count: Index) -> Value:
    """Returns a word whose lowest `count` bits are set. `count` may be negative, or over 32."""
    return ~(lang.cast(0xFFFFFFFF, lang.uint32) << lang.cast(maximum(count, 0), lang.uint32))


@lang.function
def mask_bits(problem: Problem, indices: Sequence[Sequence[Index]]) -> tuple[Value, ...]:
    """Returns the mask's bools as bits, for `MASK_BITS` keys from each (b, h, i, j) on.

    The bits past the last key mean nothing.
    """
    mask = problem.mask
    if mask is not None and is_constant(mask.strides[-1], 1):
        # The bytes come as the one or two aligned vectors that they lie in, unless those reach outside the array.
        firsts = [mask.at(*problem.inside(index)) for index in indices]
        shifts = [(first.address_to_read() % VECTOR_BYTES).to(lang.int32) for first in firsts]
        last = sum((size - 1) * maximum(stride, 0) for size, stride in zip(mask.shape, mask.strides, strict=True))
        is_shifted, fits = functools.reduce(operator.or_, shifts) != 0, True
        for first, shift in zip(firsts, shifts, strict=True):
            fits &= (first.offset >= shift) & (
                first.offset - shift + where(is_shifted, 2, 1) * VECTOR_BYTES <= last + 1
            )
        if fits:
            words = tuple(_nonzero_bytes(first, -shift) for first, shift in zip(firsts, shifts, strict=True))
            if is_shifted:
                words = tuple(
                    (low | _nonzero_bytes(first, VECTOR_BYTES - shift) << MASK_BITS) >> shift.to(lang.uint32) & 0xFFFF
                    for low, first, shift in zip(words, firsts, shifts, strict=True)
                )
            return words
    words = tuple(lang.cast(0, lang.uint32) for _ in indices)
    for offset in lang.loop(MASK_BITS, unroll=MASK_BITS if mask is None else 1):
        entries = [problem.mask_entry((*index[:3], index[3] + offset)).to(lang.uint32) for index in indices]
        words = tuple(word | entry << offset.to(lang.uint32) for word, entry in zip(words, entries, strict=True))
    return words


@lang.function
def prefetch_mask(problem: Problem, batch: Index, head: Index, corner: Sequence[Index], shape: Sequence[int]) -> None:
    """Has a warp bring a tile of the mask array into the cache."""
    mask = problem.mask
    assert mask is not None
    per_sector = 32 // mask.dtype.itemsize
    across = ceil_div(shape[1], per_sector)
    down, along = divide(lang.lane_index(), across)
    for row in lang.loop(0, shape[0], WARP_SIZE // across, unroll=4):
        index = batch, head, corner[0] + row + down, corner[1] + along * per_sector
        mask.prefetch(problem.inside(index))


def _nonzero_bytes(row: lang.Tensor, start: Value) -> Value:
    """Returns a bit for each of the 16 bools at an aligned address."""
    vector = row.aligned(start, VECTOR_BYTES, lang.uint8)
    bits = lang.cast(0, lang.uint32)
    for i, word in enumerate(vector.load(0, VECTOR_BYTES).bitcast(lang.uint32)):
        high_bits = (word | (word & 0x7F7F7F7F) + 0x7F7F7F7F) & 0x80808080
        bits |= high_bits * 0x00204081 >> 28 << 4 * i  # The multiplication gathers the four bits at the top.
    return bits


@lang.function
def next_visible(classes: lang.Tensor, step: Index, stop: Index, direction: int = 1) -> tuple[Value, Value]:
    """Has a warp find the first tile from `step` on that is not empty, and its class. If none is, it returns `stop`."""
    found = lang.cast(2 * WARP_SIZE, lang.int32)
    while (stop - step) * direction > 0:
        mine = step + lang.lane_index() * direction
        kind = classes.load(mine, mask=(stop - mine) * direction > 0, other=EMPTY).to(lang.int32)
        found = where(kind == EMPTY, 2 * WARP_SIZE, 2 * lang.lane_index() + kind - PARTIAL)
        for distance in (16, 8, 4, 2, 1):
            found = minimum(found, lang.shuffle_xor(found, distance))
        step += found // 2 * direction
        if found < 2 * WARP_SIZE:
            break
    return where(found < 2 * WARP_SIZE, step, stop), PARTIAL + found % 2
