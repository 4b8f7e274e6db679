"""The sums that take the experts' rows back to their tokens and slots. Each is added up in a fixed order."""

import operator

from tilewright import lang
from tilewright.kernels.common import divide, pdl_sync
from tilewright.kernels.head.compaction import NO_ROW, lanes_of, partial_dot
from tilewright.kernels.reduce.reducers import warp_reduce
from tilewright.lang import Tensor
from tilewright.lang.conversions import working
from tilewright.lang.values import where
from tilewright.runtime.kernel import kernel


@kernel
def combine_rows(
    pdl: lang.Constant[bool], rows: Tensor, places: Tensor, weights: Tensor | None, residual: Tensor | None, out: Tensor
) -> None:
    """Each token's row of `out` becomes the sum of the `rows` at its `places`, times any `weights`, and `residual`."""
    lanes, dtype = lanes_of(rows), working(rows.dtype)
    lines, threads = rows.shape[1] // lanes, lang.grid_size() * lang.block_size()
    pdl_sync(pdl)
    for number in lang.loop(lang.global_index(), out.shape[0] * lines, threads, unroll=1):
        (token, line), total = divide(number, lines), lang.line([0] * lanes, dtype)
        for slot in lang.loop(places.shape[1], unroll=4):
            row = places[token, slot]
            x = rows.load((row, line * lanes), lanes, mask=row != NO_ROW).to(dtype)
            total += x if weights is None else x * where(row != NO_ROW, weights[token, slot].to(dtype), 0)
        index = token, line * lanes
        out.store(index, total if residual is None else total + residual.load(index, lanes))


@kernel
def sum_slots(
    pdl: lang.Constant[bool],
    team: lang.Constant[int],
    terms: Tensor,
    places: Tensor,
    chosen: Tensor,
    gradient: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    """Each slot of `out` becomes the sum of its row of `terms`, plus its token's `gradient` dot its expert's `bias`."""
    slot, thread = divide(lang.global_index(), team)
    index, dtype = divide(slot, out.shape[1]), working(terms.dtype)
    pdl_sync(pdl)
    row, total = places.load(index, mask=index[0] < out.shape[0], other=NO_ROW), lang.cast(0, dtype)
    if row != NO_ROW:
        total = partial_dot(thread, team, dtype, terms[row])
        if gradient is not None and bias is not None:
            total += partial_dot(thread, team, dtype, gradient[index[0]], bias[chosen[index]])
    total = warp_reduce(operator.add, total, team)
    out.store(index, total, mask=(index[0] < out.shape[0]) & (thread == 0))
