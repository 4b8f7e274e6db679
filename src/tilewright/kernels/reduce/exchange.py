"""Brings together the states of the threads, and of the blocks, that share a row."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import lang
from tilewright.kernels.common import divide
from tilewright.kernels.reduce.layouts import Layout
from tilewright.kernels.reduce.reducers import Reducer, State, pairwise
from tilewright.lang.threads import WARP_SIZE, await_blocks
from tilewright.lang.values import where


def among_threads(layout: Layout, reducer: Reducer, states: Sequence[State]) -> State:
    """Every thread gets the state of all in its block or cluster: by shuffles, shared memory, and shuffles again."""
    design = layout.design
    apart = design.breadth if design.across else 1  # in the block, from one seat to the next
    seats = min(design.width, max(WARP_SIZE // apart, 1))  # of a row, in one warp
    state = reducer.merged(states, functools.partial(_shuffled, apart, seats))
    warps = design.width // seats
    if (count := warps * design.cluster) == 1:
        return state

    boards = [lang.shared(x.dtype, (count, design.breadth * x.lanes)) for x in state]
    warp, seat = divide(layout.seat, seats)
    if design.cluster > 1:
        await_blocks()
        warp, receiver = lang.cluster_rank() * warps + warp, seat % design.cluster
    for board, x in zip(boards, state, strict=True):
        target = board.in_block(receiver) if design.cluster > 1 else board
        target.store((warp, layout.place * x.lanes), x, mask=seat < design.cluster)
    lang.sync_cluster()

    seats = min(seats, count)
    found = [
        tuple(
            board.load((first + seat % seats, layout.place * x.lanes), x.lanes)
            for board, x in zip(boards, state, strict=True)
        )
        for first in range(0, count, seats)
    ]
    return reducer.merged(found, functools.partial(_shuffled, apart, seats))


def _shuffled(apart: int, seats: int, combine: Callable[[Any, Any], Any], values: Sequence[Any]) -> Any:
    x = pairwise(combine, values)
    for power in range(seats.bit_length() - 1):
        x = combine(x, lang.shuffle_xor(x, apart << power))
    return x


def leave(layout: Layout, shelf: lang.Tensor, state: State) -> None:
    """Puts a block's state in the workspace, whose axes are the state's values, the parts and the rows."""
    for number, x in enumerate(state):
        bits = x.bitcast(f"uint{x.dtype.bits}")
        shelf.store((number, layout.part, _slot(layout)), bits, mask=layout.seat == 0)


def collect(layout: Layout, shelf: lang.Tensor, part: Any, empty: State) -> State:
    """The state that one part has left, or `empty` past the last."""
    inside = part < shelf.shape[1]
    words = [shelf.load((number, part, _slot(layout)), x.lanes, mask=inside) for number, x in enumerate(empty)]
    return tuple(
        where(inside, word.to(f"uint{x.dtype.bits}").bitcast(x.dtype), x) for word, x in zip(words, empty, strict=True)
    )


def _slot(layout: Layout) -> Any:
    return (layout.group * layout.design.breadth + layout.place) * layout.design.rows_per_thread
