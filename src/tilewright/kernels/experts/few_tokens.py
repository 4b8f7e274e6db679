"""The experts of so few tokens that hardly any two share one. Nothing is sorted, and each slot reads its own weights.

Neighboring blocks take the same rows for different slots, so those that do share an expert meet in the L2 cache.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import lang
from tilewright.kernels.common import divide, pdl_sync
from tilewright.kernels.head.compaction import THREADS, lanes_of
from tilewright.kernels.reduce.reducers import pairwise, warp_reduce
from tilewright.lang import Tensor, Value
from tilewright.lang.conversions import working
from tilewright.lang.functions import callee
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import where
from tilewright.runtime.kernel import kernel

WARPS = THREADS // WARP_SIZE
COLUMNS = 4  # A block of `mix_slots` has this many of a token's results.
_PREFETCHED = 4  # Its threads ask for the weights of this many steps at once.


@kernel
def activate_slots(
    pdl: lang.Constant[bool],
    activation: Callable[..., Any],
    inputs: lang.Constant[int],
    x: Tensor,
    chosen: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    """A warp gives one element of the (tokens, top_k, width) `out`.

    The activation has an input for each of the `inputs` in the (experts, inputs, width, K) `weight` and in the `bias`.
    """
    (group, slot), lane = divide(lang.block_index(), out.shape[0] * out.shape[1]), lang.lane_index()
    index, column, dtype = divide(slot, out.shape[1]), group * WARPS + lang.warp_index(), working(x.dtype)
    lanes = min(lanes_of(x), lanes_of(weight))
    pdl_sync(pdl)
    expert = chosen[index]
    if column < out.shape[2] and expert >= 0 and expert < weight.shape[0]:
        rows = [weight[expert, i, column] for i in range(inputs)]
        totals = tuple(lang.cast(0, dtype) for _ in rows)
        for line in lang.loop(lane, x.shape[1] // lanes, WARP_SIZE, unroll=4).known_to_fit():
            totals = _add_dots(totals, x.load((index[0], line * lanes), lanes).to(dtype), rows, line * lanes)
        found = [warp_reduce(operator.add, total, WARP_SIZE) for total in totals]
        found = found if bias is None else [y + bias[expert, i, column].to(dtype) for i, y in enumerate(found)]
        out.store((*index, column), callee(activation)(*found), mask=lane == 0)


@kernel
def mix_slots(
    pdl: lang.Constant[bool],
    inner: Tensor,
    chosen: Tensor,
    weights: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
) -> None:
    """Follows `activate_slots`. A block's threads share the lines of all of a token's slots."""
    (group, token), thread, dtype = divide(lang.block_index(), out.shape[0]), lang.thread_index(), working(inner.dtype)
    lanes, sums = min(lanes_of(inner), lanes_of(weight)), lang.shared(dtype, (COLUMNS, WARPS))
    lines, top_k = inner.shape[2] // lanes, chosen.shape[1]

    def expert_of(slot: Value) -> tuple[Value, Value]:
        expert = chosen.load((token, slot), mask=slot < top_k, other=-1)
        return expert, (expert >= 0) & (expert < weight.shape[0])

    # The kernel before has waited for the choices, so the first weights may start to load while it runs.
    columns = [min(group * COLUMNS + i, out.shape[1] - 1) for i in range(COLUMNS)]
    for step in range(_PREFETCHED if pdl else 0):
        slot, line = divide(step * THREADS + thread, lines)
        expert, exists = expert_of(slot)
        for column in columns:
            weight.prefetch((expert, column, line * lanes), mask=exists, cache="L2")
    pdl_sync(pdl)

    totals = tuple(lang.cast(0, dtype) for _ in columns)
    for number in lang.loop(thread, top_k * lines, THREADS, unroll=1).known_to_fit():
        slot, line = divide(number, lines)
        expert, exists = expert_of(slot)
        if exists:
            x = inner.load((token, slot, line * lanes), lanes).to(dtype) * weights[token, slot].to(dtype)
            totals = _add_dots(totals, x, [weight[expert, column] for column in columns], line * lanes)
    for i, total in enumerate(totals):
        sums.store((i, lang.warp_index()), warp_reduce(operator.add, total, WARP_SIZE), mask=lang.lane_index() == 0)
    lang.sync_block()

    own = group * COLUMNS + thread
    if thread < COLUMNS and own < out.shape[1]:
        result = pairwise(operator.add, list(sums[thread]))
        if bias is not None:
            for slot in lang.loop(top_k, unroll=4):
                expert, exists = expert_of(slot)
                term = bias.load((expert, own), mask=exists).to(dtype) * weights[token, slot].to(dtype)
                result += where(exists, term, 0)
        out[token, own] = result if residual is None else result + residual[token, own]


def _add_dots(totals: Sequence[Value], x: Value, rows: Sequence[Tensor], start: Value) -> tuple[Value, ...]:
    """Adds the dot product of a line and the same line of each row to that row's total."""
    products = [x * row.load(start, x.lanes).to(x.dtype) for row in rows]
    return tuple(sum(y, total) if x.lanes > 1 else total + y for total, y in zip(totals, products, strict=True))
