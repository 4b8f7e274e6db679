"""The loss without a pass over the logits: their matmul stores their exponentials, and adds those up along each row.

A row's largest logit is not known until the matmul ends, so its target's logit takes that place. Bfloat16 has the range
for this while the loss is under 66. The stored row is then the logits' gradient divided by a *factor*, which the
gradients' matmuls apply to their smaller operands. If any row's loss is larger or is no number, `redone` becomes the
count of the chunk's rows, and the kernels in `loss.py` do them all again. Otherwise it stays 0.
"""

import math
import operator
from typing import Any

from tilewright import lang
from tilewright.kernels.common import divide, pdl_sync
from tilewright.kernels.gemm.grouped.row_sums import SUMMED_COLUMNS
from tilewright.kernels.head.compaction import THREADS, partial_dot
from tilewright.kernels.reduce.reducers import pairwise, warp_reduce
from tilewright.lang import Tensor
from tilewright.lang.math import fma, isfinite, log1p
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import where
from tilewright.runtime.kernel import kernel

TEAM = 32  # This many threads add up a row's sums.
_RANGE = 48  # A row's total lies between 2 ** -_RANGE, which is the target's exponential, and 2 ** _RANGE.
_LOG2_E = math.log2(math.e)


def exponential(logit: Any, offset: Any) -> tuple[Any, Any]:
    """The matmul's epilogue. It returns what is stored and what is added up."""
    found = lang.fast_exp2(fma(logit, _LOG2_E, offset))
    return found, found


@kernel
def target_offsets(
    pdl: lang.Constant[bool],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    count: Tensor,
    classes: Tensor,
    offsets: Tensor,
    redone: Tensor,
) -> None:
    """A warp gives each row its offset for `exponential`. That is NaN for a class that is out of range."""
    row, lane = divide(lang.global_index(), WARP_SIZE)
    pdl_sync(pdl)
    redone.store(0, 0, mask=lang.global_index() == 0)
    target, logit = classes.load(row, mask=row < count[0], other=-1), lang.cast(math.nan, lang.float32)
    if target >= 0 and target < weight.shape[0]:
        logit = partial_dot(lane, WARP_SIZE, lang.float32, x[row], weight[target])
        if bias is not None:
            logit += where(lane == 0, bias[target].to(lang.float32), 0)
    logit = warp_reduce(operator.add, logit, WARP_SIZE)
    offsets.store(row, -fma(logit, _LOG2_E, _RANGE), mask=(row < offsets.shape[0]) & (lane == 0))


@kernel
def finish_losses(
    pdl: lang.Constant[bool],
    sums: Tensor,
    offsets: Tensor,
    count: Tensor,
    classes: Tensor,
    weights: Tensor | None,
    exponentials: Tensor,
    losses: Tensor,
    factors: Tensor,
    redone: Tensor,
) -> None:
    """Gives each row its loss, its factor times any weight, and its target's gradient.

    The target's exponential is never added, so nothing cancels where its probability is close to 1.
    """
    rows, (member, own) = THREADS // TEAM, divide(lang.thread_index(), THREADS // TEAM)
    row, totals = lang.block_index() * rows + own, lang.shared(lang.float32, (rows, TEAM))
    pdl_sync(pdl)
    is_sound = isfinite(offsets.load(row, mask=row < count[0], other=math.nan))
    target, total = lang.cast(classes.load(row, mask=is_sound), lang.int32), lang.cast(0, lang.float32)
    if is_sound:
        for part in lang.loop(member, sums.shape[1], TEAM, unroll=16).known_to_fit():
            total += where(part == target // SUMMED_COLUMNS, 0, sums[row, part])
        for first in range(0, SUMMED_COLUMNS, TEAM):
            column = target // SUMMED_COLUMNS * SUMMED_COLUMNS + first + member
            total += exponentials.load((row, column), mask=(column != target) & (column < exponentials.shape[1]))
    totals[own, member] = total
    lang.sync_block()

    if member == 0 and row < count[0]:
        others = pairwise(operator.add, list(totals[own]))
        if is_sound and others < 2.0**_RANGE:
            # The factor undoes the rounding of the target's gradient, which is the row's largest.
            stored = exponentials[row, target] = -others.to(exponentials.dtype)
            factor = where(stored < 0, others / -stored.to(lang.float32), 1) / (others + 2.0**-_RANGE)
            losses[row], factors[row] = (
                log1p(others * 2.0**_RANGE),
                factor if weights is None else factor * weights[row],
            )
        else:
            lang.atomic_max(redone, 0, count[0])
