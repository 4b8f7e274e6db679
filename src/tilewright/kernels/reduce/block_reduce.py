"""The threads that share a row merge their states: within a warp, then within a block or a cluster."""

import functools
from collections.abc import Sequence

from tilewright import lang
from tilewright.kernels.common import divide
from tilewright.kernels.reduce.layouts import ThreadLayout
from tilewright.kernels.reduce.reducers import Operator, Reducer, State, pairwise
from tilewright.lang import Value
from tilewright.lang.threads import WARP_SIZE, await_blocks


def warp_reduce(combine: Operator, x: Value, threads: int, stride: int = 1) -> Value:
    """A butterfly of shuffles gives the result to each of `threads` threads, which are `stride` apart in the warp."""
    for power in range(threads.bit_length() - 1):
        x = combine(x, lang.shuffle_xor(x, stride << power))
    return x


def block_reduce(layout: ThreadLayout, reducer: Reducer, states: Sequence[State]) -> State:
    """Every thread gets the state of all in its block or cluster: by shuffles, shared memory, and shuffles again."""
    config = layout.config
    stride = config.thread_rows if config.across else 1
    threads = min(config.threads_per_row, max(WARP_SIZE // stride, 1))  # A warp has this many of a row's threads.
    state = reducer.merged(states, functools.partial(_warp_fold, threads, stride))
    warps = config.threads_per_row // threads
    if (count := warps * config.cluster) == 1:
        return state

    # Each warp writes its state to the shared memory of every block in the cluster.
    buffers = [lang.shared(x.dtype, (count, config.thread_rows * x.lanes)) for x in state]
    warp, thread = divide(layout.thread_in_row, threads)
    if config.cluster > 1:
        await_blocks()
        warp, receiver = lang.cluster_rank() * warps + warp, thread % config.cluster
    for buffer, x in zip(buffers, state, strict=True):
        target = buffer.in_block(receiver) if config.cluster > 1 else buffer
        target.store((warp, layout.thread_row * x.lanes), x, mask=thread < config.cluster)
    lang.sync_cluster()

    threads = min(threads, count)
    of_warps = [
        tuple(
            buffer.load((first + thread % threads, layout.thread_row * x.lanes), x.lanes)
            for buffer, x in zip(buffers, state, strict=True)
        )
        for first in range(0, count, threads)
    ]
    return reducer.merged(of_warps, functools.partial(_warp_fold, threads, stride))


def _warp_fold(threads: int, stride: int, combine: Operator, values: Sequence[Value]) -> Value:
    return warp_reduce(combine, pairwise(combine, values), threads, stride)
