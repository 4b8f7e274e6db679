"""A stable counting sort of the slots by expert. Each block has a run of slots, and goes through it twice."""

from typing import Any

from tilewright import lang
from tilewright.kernels.common import ceil_div, divide, pdl_sync
from tilewright.kernels.head.compaction import NO_ROW, THREADS, _scan
from tilewright.lang import Tensor, Value
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import where
from tilewright.runtime.kernel import kernel

_WARPS, _ALL = THREADS // WARP_SIZE, 0xFFFFFFFF


@kernel
def sort_slots(
    pdl: lang.Constant[bool],
    chosen: Tensor,
    weights: Tensor,
    counting: Value,
    placing: Value,
    tables: Tensor,
    places: Tensor,
    tokens: Tensor,
    row_weights: Tensor,
    ends: Tensor,
) -> None:
    """Gives each slot its row in `places`, each row its token and its weight, and each expert the end of its rows.

    `chosen`, `weights` and `places` are (tokens, top_k). A slot that names no expert gets `NO_ROW`, and so does the
    token of each row past the last end. `tables` is scratch memory of (2, blocks, experts + 1). All the blocks must be
    done `counting` before any is `placing`, so several blocks need two launches.
    """
    thread, block, experts = lang.thread_index(), lang.block_index(), lang.cast(ends.shape[0], lang.int32)
    slots, top_k = tokens.shape[0], chosen.shape[1]
    run = ceil_div(slots, lang.grid_size() * THREADS) * THREADS
    own_slots = block * run, min((block + 1) * run, slots)
    counts, starts = tables[0], tables[1, block]
    pdl_sync(pdl)

    def bucket_of(slot: Value) -> Any:
        """The slots without an expert share a last bucket."""
        expert = chosen.load(divide(slot, top_k), mask=slot < slots)
        return where((expert >= 0) & (expert < experts), expert.to(lang.int32), experts)

    # Each slot is ranked among those of its block and bucket, and the last of them leaves their count.
    if counting:
        for bucket in lang.loop(thread, experts + 1, THREADS, unroll=1):
            counts[block, bucket] = 0
        for first in lang.loop(*own_slots, THREADS, unroll=1):
            slot = first + thread
            bucket = where(slot < slots, bucket_of(slot), experts + 1)
            earlier, equal = _count_equal(bucket, experts + 1)
            count = counts.load((block, bucket), mask=slot < slots)
            rank, count = count + earlier, count + equal
            lang.sync_block()
            if slot < slots:
                places[divide(slot, top_k)] = rank
                counts.store((block, bucket), count, mask=rank + 1 == count)
        lang.sync_block()

    if placing:
        # The block's rows in a bucket follow all the earlier buckets, and the earlier blocks' rows in that one.
        reached = lang.cast(0, lang.int32)
        for first in lang.loop(0, experts + 1, THREADS, unroll=1):
            bucket, size, earlier = first + thread, 0, 0
            for other in lang.loop(where(bucket <= experts, lang.grid_size(), 0), unroll=16):
                size += counts[other, bucket]
                earlier += where(other < block, counts[other, bucket], 0)
            before, total = _scan(lang.cast(size, lang.int32))
            starts.store(bucket, reached + before + earlier, mask=bucket <= experts)
            ends.store(bucket, reached + before + size, mask=(bucket < experts) & (block == 0))
            reached += total
            lang.sync_block()

        for slot in lang.loop(own_slots[0] + thread, own_slots[1], THREADS, unroll=1):
            index, bucket = divide(slot, top_k), bucket_of(slot)
            row = starts[bucket] + places[index]
            places[index], tokens[row] = where(bucket < experts, row, NO_ROW), where(bucket < experts, index[0], NO_ROW)
            row_weights[row] = weights[index]


@lang.function
def _count_equal(number: Value, largest: Value) -> tuple[Value, Value]:
    """Counts the block's threads that have the same number: those before this one, and all of them.

    Each warp votes on each bit, so a thread compares its own with 32 others at once.
    """
    votes, warp, bits = lang.shared(lang.uint32, (31, _WARPS)), lang.warp_index(), 0
    while largest >> bits > 0:
        votes.store((bits, warp), lang.ballot(number >> bits & 1 == 1), mask=lang.lane_index() == 0)
        bits += 1
    lang.sync_block()
    same = lang.line([_ALL] * _WARPS, lang.uint32)
    for bit in lang.loop(bits, unroll=2):
        same &= votes.load((bit, 0), _WARPS) ^ where(number >> bit & 1 == 1, 0, lang.cast(_ALL, lang.uint32))
    below = (lang.cast(1, lang.uint32) << lang.lane_index().to(lang.uint32)) - 1
    earlier = [where(i < warp, x, where(i == warp, x & below, 0)) for i, x in enumerate(same)]
    return sum(map(_set_bits, earlier)), sum(map(_set_bits, same))


def _set_bits(word: Value) -> Any:
    return lang.ptx("popc.b32 %0, %1;", word, returns=lang.int32, host=lambda x: sum(x >> i & 1 for i in range(32)))
