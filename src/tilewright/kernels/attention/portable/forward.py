"""The portable forward pass, as in FlashAttention-2: a block keeps some queries, and steps through the keys."""

import math
import operator
from typing import Any

from tilewright import lang
from tilewright.kernels.attention.portable.block import Block, Config, InnerTile
from tilewright.kernels.attention.portable.fragments import Accumulator
from tilewright.lang.math import log, maximum
from tilewright.lang.values import where
from tilewright.runtime.kernel import kernel


@kernel
def attend_portably(
    config: Config,
    q: lang.Tensor,
    k: lang.Tensor,
    v: lang.Tensor,
    out: lang.Tensor,
    lse: lang.Tensor | None,
    stats: lang.Tensor | None,
    *arguments: Any,
) -> None:
    block = Block(config, arguments)
    fragments, problem, (dim, value_dim, *_) = block.fragments, block.problem, block.problem.traits
    if block.tile.rows.start >= block.tile.rows.end:
        return
    queries, keys, values = block.outer_stage(q, dim), block.inner_stage(dim), block.inner_stage(value_dim)
    output, peaks, totals = fragments.zeros(value_dim), block.per_row(), block.per_row()

    # Each of a row's sharers keeps its own part of the total. A sink is a logit that the row has from the start.
    for i in fragments.loop(block.busy):
        peaks[i], totals[i] = -math.inf, 0.0
        if problem.sinks is not None:
            row = block.own_row(i)
            peaks[i] = problem.sinks.load(row.head, mask=row.exists).to(peaks.dtype) / problem.unit
            totals[i] = where(fragments.sharer() == 0, 1.0, 0.0)

    def load(inner: InnerTile) -> None:
        block.load_inner(keys, k, dim, inner)
        block.load_inner(values, v, value_dim, inner)

    def compute(inner: InnerTile) -> None:
        scores = block.scores(queries, keys, dim, inner)
        block.to_logits(scores, inner)
        block.hide(scores, inner)
        _weigh(block, scores, peaks, totals, output)
        block.accumulate(output, scores, values, inner)

    block.walk(block.head, load, compute)

    for i in fragments.loop(block.busy):
        row, totals[i] = block.own_row(i), fragments.across(totals[i], operator.add)
        if row.exists and fragments.sharer() == 0:
            if lse is not None:
                lse[block.index_of(row)] = peaks[i] * problem.unit + log(totals[i])
            if stats is not None:
                stats.store((*block.index_of(row), 0), lang.line([peaks[i], totals[i]]))
    block.store(out, value_dim, output, lambda i: where(totals[i] == 0, 0.0, 1 / totals[i]))


@lang.function
def _weigh(block: Block, logits: Accumulator, peaks: lang.Tensor, totals: lang.Tensor, output: Accumulator) -> None:
    """Takes one step of the online softmax: logits become weights, and the earlier output follows the new peaks."""
    fragments, lanes = block.fragments, block.fragments.lanes
    for i in block.lines():
        peak = earlier = peaks.load(i, lanes)
        for c in fragments.loop(logits.columns):
            peak = maximum(peak, logits.load(i, c, lanes))
        peak = fragments.across(peak, maximum)
        origin = where(peak == -math.inf, 0.0, peak)  # A row that has seen nothing gets weights of zero.
        total = lang.line([0.0] * lanes, peaks.dtype)
        for c in fragments.loop(logits.columns):
            weight = fragments.exp(logits.load(i, c, lanes) - origin, block.problem)
            logits.store(i, c, weight)
            total += weight
        factor = fragments.exp(earlier - origin, block.problem)
        peaks.store(i, peak)
        totals.store(i, totals.load(i, lanes) * factor + total)
        for c in fragments.loop(output.columns):
            output.store(i, c, output.load(i, c, lanes) * factor)
