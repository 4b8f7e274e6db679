"""The portable backward pass. One kernel keeps queries and sums dQ, and the next keeps keys and sums dK and dV.

Each recomputes the weights, so no sum crosses blocks, and the same call gives the same bits.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from tilewright import lang
from tilewright.kernels.attention import sinks
from tilewright.kernels.attention.portable.block import Block, Config, InnerTile
from tilewright.kernels.attention.portable.fragments import Accumulator
from tilewright.kernels.attention.problem import Logits
from tilewright.kernels.attention.score_gradients import ScoreSums, add_to_sums, modified
from tilewright.lang.values import Index, Value, where
from tilewright.runtime.kernel import kernel

# The first kernel leaves these numbers for each query: its peak, 1 over its total, and its sum of O dO.
PEAK, SHARE, DELTA = range(3)
ROW_NUMBERS = 4  # They are padded to a whole vector.


@kernel
def sum_dq(
    config: Config,
    q: lang.Tensor,
    k: lang.Tensor,
    v: lang.Tensor,
    d_out: lang.Tensor,
    rows: lang.Tensor,
    dq: lang.Tensor,
    out: lang.Tensor,
    stats: lang.Tensor,
    d_lse: lang.Tensor | None,
    sink_terms: lang.Tensor | None,
    *arguments: Any,
) -> None:
    block = Block(config, arguments[config.sums :])
    score_sums = ScoreSums(arguments[0], arguments[1 : config.sums]) if config.sums else None
    fragments, problem, (dim, value_dim, *_) = block.fragments, block.problem, block.problem.traits
    if block.tile.rows.start >= block.tile.rows.end:
        return
    queries, gradients = block.outer_stage(q, dim), block.outer_stage(d_out, value_dim)
    keys, values = block.inner_stage(dim), block.inner_stage(value_dim)
    sums, numbers = fragments.zeros(dim), [block.per_row() for _ in range(3)]

    for i in fragments.loop(block.busy):
        row = block.own_row(i)
        index, delta = block.index_of(row), _row_dot(block, out, d_out, i)
        peak, total = stats.load((*index, 0), 2, mask=row.exists)
        if d_lse is not None:
            delta -= d_lse.load(index, mask=row.exists).to(delta.dtype)
        is_empty = (total == 0) | (peak == -math.inf) | problem.is_padding(block.tile.number)
        found = [where(is_empty, 0.0, x) for x in (peak, 1 / total, delta)]
        for kind, number in enumerate(found):
            numbers[kind][i] = number
        if row.exists and fragments.sharer() == 0:
            rows.store((*index, 0), lang.line([*found, 0.0], rows.dtype))
            if sink_terms is not None:
                sink_terms[index] = sinks.term(problem, row.head, peak, total, delta, is_empty)

    def load(inner: InnerTile) -> None:
        block.load_inner(keys, k, dim, inner)
        block.load_inner(values, v, value_dim, inner)

    def compute(inner: InnerTile) -> None:
        scores, d_scores = block.scores(queries, keys, dim, inner), block.scores(gradients, values, value_dim, inner)
        _differentiate(block, inner, scores, d_scores, lambda kind, i, _: numbers[kind].load(i, fragments.lanes))
        if problem.traits.has_slope or score_sums:
            _through_score_mod(block, inner, block.scores(queries, keys, dim, inner), d_scores, score_sums)
        block.accumulate(sums, d_scores, keys, inner)

    block.walk(block.head, load, compute)
    block.store(dq, dim, sums, lambda _: problem.scale)


@kernel
def sum_dk_dv(
    config: Config,
    q: lang.Tensor,
    k: lang.Tensor,
    v: lang.Tensor,
    d_out: lang.Tensor,
    rows: lang.Tensor,
    dk: lang.Tensor,
    dv: lang.Tensor,
    *arguments: Any,
) -> None:
    """Where registers cannot hold both sums, a config asks for one of them."""
    block, has_dk = Block(config, arguments), "dk" in config.results
    fragments, problem, (dim, value_dim, *_) = block.fragments, block.problem, block.problem.traits
    keys, values = block.outer_stage(k, dim), block.outer_stage(v, value_dim) if has_dk else None
    queries, gradients = block.inner_stage(dim), block.inner_stage(value_dim)
    numbers = lang.shared(rows.dtype, (config.buffers, fragments.inner, ROW_NUMBERS))
    key_sums = fragments.zeros(dim) if has_dk else None
    value_sums = fragments.zeros(value_dim) if "dv" in config.results else None

    @lang.function
    def load(inner: InnerTile) -> None:
        block.load_inner(queries, q, dim, inner)
        block.load_inner(gradients, d_out, value_dim, inner)
        for number in lang.loop(block.thread, fragments.inner, fragments.threads, unroll=1):
            query = inner.span.start + number
            index, exists = (block.segment.batch, inner.head, query, 0), query < block.segment.queries.end
            numbers.store((inner.buffer, number, 0), rows.load(index, ROW_NUMBERS, mask=exists))

    def compute(inner: InnerTile) -> None:
        scores = block.scores(keys, queries, dim, inner)
        d_scores = None if values is None else block.scores(values, gradients, value_dim, inner)
        _differentiate(block, inner, scores, d_scores, lambda kind, _, c: numbers[inner.buffer, scores.column(c), kind])
        if problem.traits.has_slope and d_scores is not None:
            _through_score_mod(block, inner, block.scores(keys, queries, dim, inner), d_scores, None)
        if value_sums is not None:
            block.accumulate(value_sums, scores, gradients, inner)
        if key_sums is not None and d_scores is not None:
            block.accumulate(key_sums, d_scores, queries, inner)

    for head in lang.loop(block.head * problem.group, (block.head + 1) * problem.group, unroll=1):
        block.walk(head, load, compute)
    if key_sums is not None:
        block.store(dk, dim, key_sums, lambda _: problem.scale)
    if value_sums is not None:
        block.store(dv, value_dim, value_sums, lambda _: 1.0)


def _differentiate(
    block: Block,
    inner: InnerTile,
    scores: Accumulator,
    d_scores: Accumulator | None,
    number: Callable[[int, Index, Index], Value],
) -> None:
    """Turns the scores into the weights P, and `d_scores` from dP into the gradient of the scaled scores.

    Under `has_slope` it stops at that of the logits. `number(kind, i, c)` gives a number of the query at that place.
    """
    problem, fragments = block.problem, block.fragments

    def centered(x: Value, i: Index, c: Index) -> Value:
        x -= number(DELTA, i, c)
        if problem.traits.has_slope or not problem.traits.has_softcap:
            return x
        logit = scores.load(i, c, fragments.lanes)
        capped = logit if problem.traits.logits == Logits.CAPPED else logit / problem.softcap
        return x * (1 - capped * capped)

    block.to_logits(scores, inner)
    if d_scores is not None:
        block.update(d_scores, centered)
    block.hide(scores, inner)
    block.update(scores, lambda x, i, c: fragments.exp(x - number(PEAK, i, c), problem) * number(SHARE, i, c))
    if d_scores is not None:
        block.update(d_scores, lambda x, i, c: x * scores.load(i, c, fragments.lanes))


def _through_score_mod(
    block: Block, inner: InnerTile, scores: Accumulator, d_scores: Accumulator, sums: ScoreSums | None
) -> None:
    """Takes the gradient of the logits on to the scaled `scores`, and adds to any `sums`."""
    problem = block.problem

    def visit(i: Index, c: Index, index: Any) -> None:
        gradient, found = d_scores.load(i, c), None
        if problem.traits.has_slope:
            found = modified(problem, scores.load(i, c), index, block.fragments.tanh, sums.score_args if sums else ())
            d_scores.store(i, c, where(gradient == 0, 0.0, found.gradient(gradient)))  # A hidden pair has any slope.
        if sums:
            add_to_sums(problem, sums, where(block.own_row(i).exists, gradient, 0.0), index, found)

    block.for_each(d_scores, inner, visit)


@lang.function
def _row_dot(block: Block, x: lang.Tensor, y: lang.Tensor, i: Index) -> Value:
    """Has a row's sharers find the dot product of that row in two arrays."""
    fragments, row, size = block.fragments, block.own_row(i), block.problem.traits.value_dim
    lanes = math.gcd(size, 8 if block.config.is_aligned or fragments.threads == 1 else 1)
    dtype = fragments.working_dtype
    total = lang.line([0.0] * lanes, dtype)
    for line in lang.loop(fragments.sharer(), size // lanes, fragments.sharers, unroll=1):
        a, b = (array.load((*block.index_of(row), line * lanes), lanes, mask=row.exists).to(dtype) for array in (x, y))
        total += a * b
    return fragments.across(functools.reduce(operator.add, total), operator.add)
