"""A stable counting sort of the slots by expert. Each block has a run of slots, and goes through it twice."""

from typing import Any

from tilewright import lang
from tilewright.kernels.common import ceil_div, divide, pdl_sync
from tilewright.kernels.head.compaction import NO_ROW, THREADS, _scan
from tilewright.lang import Tensor, Value
from tilewright.lang.values import where
from tilewright.runtime.kernel import kernel

_COMPARED = 4  # A thread reads the experts of this many slots at once.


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
    counts, starts, peers = tables[0], tables[1, block], lang.shared(lang.int32, THREADS)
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
            bucket = peers[thread] = where(slot < slots, bucket_of(slot), -1)
            lang.sync_block()
            rank = count = counts.load((block, bucket), mask=slot < slots)
            for line in lang.loop(ceil_div(min(slots - first, THREADS), _COMPARED), unroll=4):
                for lane, other in enumerate(peers.load(line * _COMPARED, _COMPARED)):
                    rank += (other == bucket) & (line * _COMPARED + lane < thread)
                    count += other == bucket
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
