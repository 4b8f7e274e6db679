"""A whole decoding step of attention in one launch on Hopper, with as little as possible after the PDL wait.

A cluster has one sequence, one head of K and V, and up to 8 of the query heads that share it. Each warp streams its own
tiles of keys, so the loop has no barrier, and the first tiles are loaded before the wait. A long cache is split over
several clusters, which a second launch merges.
"""

from collections.abc import Sequence
from typing import Any

from tilewright import lang
from tilewright.kernels.attention.cached.append import Token
from tilewright.kernels.attention.cached.configs import THREADS_PER_HEAD, TILE, FusedConfig
from tilewright.kernels.attention.cached.merge import Merger
from tilewright.kernels.attention.cached.ring import CHUNK, WarpRing
from tilewright.kernels.attention.cached.softmax import WarpSoftmax
from tilewright.kernels.attention.problem import Problem
from tilewright.kernels.common import divide, pdl_sync
from tilewright.kernels.reduce.row import upcast
from tilewright.kernels.rope.heads import HeadThread, Lines, Part, Treatment
from tilewright.kernels.tile.mma.base import QUAD
from tilewright.lang import Tensor, Value
from tilewright.lang.math import minimum
from tilewright.lang.threads import WARP_SIZE, await_blocks
from tilewright.lang.trace import current
from tilewright.lang.values import where
from tilewright.runtime.kernel import kernel

_HEADS_PER_WARP = WARP_SIZE // THREADS_PER_HEAD


@kernel
def attend_cached(
    config: FusedConfig,
    keys: Tensor,
    values: Tensor,
    partials: Tensor,
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    q_weight: Tensor | None,
    q_bias: Tensor | None,
    k_weight: Tensor | None,
    k_bias: Tensor | None,
    *arguments: Any,
) -> None:
    """`out`, `q`, `k` and `v` are (B, 1, H, D). The problem's `kv_lengths` are the positions.

    The grid's axes are the sequences, the parts of all the groups of heads, and the clusters that share the keys.
    """
    problem = Problem.of(arguments)
    assert problem.kv_lengths is not None
    current().resident_blocks = 2
    sequence, (kv_head, part) = lang.cluster_index(), divide(lang.block_index(1), config.parts)
    cluster, clusters = lang.block_index(2).to(lang.int32), lang.grid_size(2).to(lang.int32)
    first_head = kv_head * problem.group + part * config.rows
    rows = minimum(problem.group - part * config.rows, config.rows)
    token = Token.of(problem.kv_lengths, sequence, problem.keys)

    # A cluster's first block works alone if it has a warp for each tile. A shuffle keeps ptxas from computing a value
    # again after the wait.
    warp, rank = lang.shuffle(lang.warp_index(), 0), lang.cluster_rank()
    blocks: Any = 1
    if lang.cluster_size() > 1:
        is_short = token.length <= config.warps * TILE
        rank, blocks = lang.shuffle(rank, 0), lang.shuffle(where(is_short, 1, lang.cluster_size()), 0)
        if rank >= blocks:
            return
    caches = keys[sequence, kv_head], values[sequence, kv_head]
    ring = WarpRing(config, caches, token, warp, rank * clusters + cluster, blocks * clusters)
    queries, merger = lang.shared(q.dtype, (config.rows, config.size + CHUNK)), Merger(config, ring, problem.unit_log2)
    if blocks > 1:
        merger.open()
    ring.fill()
    state = WarpSoftmax(problem, config.size)
    if problem.sinks is not None:
        row = lang.lane_index() // QUAD
        state.start_with(problem.sinks.load(first_head + row, mask=row < rows), ring.first == 0)
    if blocks > 1:
        await_blocks()
    result = out[sequence, 0, first_head + warp]
    result.prefetch(merger.column, mask=warp < rows, cache="L2")

    # The warp with tile 0 takes the new key and value. The warps after the first take the query heads.
    thread = HeadThread(config.heads, q.shape, sequence, lang.cast(1, lang.int32))
    tables, row = [token.row_of(x) for x in (cos, sin) if x is not None], thread.row - _HEADS_PER_WARP
    if ring.first == 0:
        sources = k[sequence, 0, kv_head], v[sequence, 0, kv_head]
        key, value = _after_wait(thread, sources, True, Part(k, k, None, k_weight, k_bias), config.k, tables)
        ring.append(thread.columns, key, value, part == 0)
    elif warp > 0 and (warp - 1) * _HEADS_PER_WARP < config.rows:
        source = q[sequence, 0, first_head + row]
        (query,) = _after_wait(thread, [source], row < rows, Part(q, q, None, q_weight, q_bias), config.q, tables)
        for (column, _), line in zip(thread.columns, query, strict=True):
            queries.store((row, column), line, mask=row < config.rows)
    else:
        pdl_sync(True)
    lang.sync_block()

    if ring.first < ring.tiles:
        state.attend(ring, queries)
        merger.offer_output(state)
    merger.offer_statistics(state)
    lang.sync_block()
    if warp >= rows:
        return
    merged = merger.across_block()
    if blocks > 1:
        if not merger.send(merged, rank):
            return
        merged = merger.across_cluster()
    if clusters == 1:
        result.store(merger.column, merged.result())
    else:
        merger.leave(merged, partials[sequence, first_head + warp, cluster])


def _after_wait(
    thread: HeadThread,
    heads: Sequence[Tensor],
    exists: Value | bool,
    part: Part,
    treatment: Treatment,
    tables: Sequence[Tensor],
) -> list[Lines]:
    """Waits for the previous kernel, and returns the thread's lines of its heads. It normalizes and rotates the first.

    The prefetch has their addresses computed and translated before the wait.
    """
    parameters, angles = thread.parameters(part), thread.angles(tables if treatment.rotates else (), ())
    for head in heads:
        head.prefetch(thread.columns[0][0], mask=exists, cache="L2")
    pdl_sync(True)
    first, *others = [thread.load(head, (), exists) for head in heads]
    return [thread.forward(tuple(map(upcast, first)), part, treatment, parameters, angles), *others]
