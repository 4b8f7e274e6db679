"""A router's top-k and softmax, and their gradient.

Renormalizing the largest of all the probabilities gives the softmax of the largest logits. So the routers differ only
in whether the softmax's denominator is the sum over the chosen experts, which `renormalizes`, or over all of them.
A `team` of threads within a warp shares each token.
"""

import math
import operator
from typing import Any

from tilewright import lang
from tilewright.kernels.common import divide, pdl_sync
from tilewright.kernels.reduce.reducers import ARGMAX, Operator, Values, pairwise, warp_reduce
from tilewright.lang import Tensor, Value
from tilewright.lang.conversions import working
from tilewright.lang.math import exp, isnan
from tilewright.lang.values import where
from tilewright.runtime.kernel import kernel


@kernel
def choose_experts(
    pdl: lang.Constant[bool],
    team: lang.Constant[int],
    logits: Tensor,
    renormalizes: Value,
    weights: Tensor,
    chosen: Tensor,
    statistics: Tensor,
) -> None:
    """Lists each token's experts from the largest logit down. NaN is the largest, and the lower index wins a tie.

    A token's two `statistics` are its largest logit and its softmax's denominator.
    """
    (token, thread), dtype = divide(lang.global_index(), team), working(logits.dtype)
    inside, top_k = token < logits.shape[0], chosen.shape[1]
    own_experts = thread, where(inside, logits.shape[1], 0), team
    pdl_sync(pdl)

    def across_team(combine: Operator, values: Values) -> Value:
        return warp_reduce(combine, pairwise(combine, values), team)

    # Each pass finds the best of the experts that rank below the last one.
    last, last_expert = lang.cast(math.nan, dtype), lang.cast(-1, lang.int32)
    largest = total = lang.cast(0, dtype)
    for slot in lang.loop(top_k, unroll=1):
        best = ARGMAX.from_term(last, last_expert, False)
        for expert in lang.loop(*own_experts, unroll=4).known_to_fit():
            x, expert = logits[token, expert].to(dtype), expert.to(lang.int32)
            is_later = expert > last_expert
            is_below = where(isnan(last), ~isnan(x) | is_later, (x < last) | ((x == last) & is_later))
            best = ARGMAX.merged([best, ARGMAX.from_term(x, expert, is_below)])
        last, last_expert = ARGMAX.merged([best], across_team)
        largest = where(slot == 0, last, largest)
        total += exp(last - largest)
        chosen.store((token, slot), last_expert, mask=inside & (slot % team == thread))

    if not renormalizes:
        total = lang.cast(0, dtype)
        for expert in lang.loop(*own_experts, unroll=4).known_to_fit():
            total += exp(logits[token, expert].to(dtype) - largest)
        total = across_team(operator.add, [total])

    # A thread reads back only the choices that it stored.
    if inside:
        for slot in lang.loop(thread, top_k, team, unroll=1):
            weights[token, slot] = exp(logits[token, chosen[token, slot]].to(dtype) - largest) / total
        if thread == 0:
            statistics[token, 0], statistics[token, 1] = largest, total


@kernel
def logit_gradients(
    pdl: lang.Constant[bool],
    team: lang.Constant[int],
    logits: Tensor,
    chosen: Tensor,
    statistics: Tensor,
    renormalizes: Value,
    of_weights: Tensor,
    of_logits: Tensor | None,
    out: Tensor,
) -> None:
    """Writes the logits' gradient, given that of the weights and any that the logits have as a result themselves."""
    (token, thread), dtype = divide(lang.global_index(), team), statistics.dtype
    pdl_sync(pdl)

    def probability(expert: Any) -> Any:
        return exp(logits[token, expert].to(dtype) - statistics[token, 0]) / statistics[token, 1]

    if token < out.shape[0]:
        mean = lang.cast(0, dtype)
        for slot in lang.loop(chosen.shape[1], unroll=4):
            mean += of_weights[token, slot].to(dtype) * probability(chosen[token, slot])
        for expert in lang.loop(thread, out.shape[1], team, unroll=2).known_to_fit():
            centered = where(renormalizes, 0, -mean)
            for slot in lang.loop(chosen.shape[1], unroll=4):
                centered = where(chosen[token, slot] == expert, of_weights[token, slot].to(dtype) - mean, centered)
            found = probability(expert) * centered
            out[token, expert] = found if of_logits is None else found + of_logits[token, expert].to(dtype)
