"""The launches of a mixture of experts, apart from its grouped matmuls. Their caller has checked the arrays."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright.arrays.dtypes import int32
from tilewright.arrays.frameworks.base import Framework
from tilewright.arrays.view import View
from tilewright.kernels.common import ceil_div
from tilewright.kernels.experts import combining, few_tokens, routing, sorting
from tilewright.kernels.head.compaction import THREADS
from tilewright.lang.conversions import working
from tilewright.lang.keys import key_of
from tilewright.lang.parameters import Fixed
from tilewright.lang.threads import WARP_SIZE
from tilewright.ops.arrays import Array, dtype_of
from tilewright.ops.head.steps import NoSettings, Step
from tilewright.ops.operator import Request
from tilewright.runtime.call import Call
from tilewright.runtime.compiled import target_of
from tilewright.runtime.kernel import KernelFunction
from tilewright.runtime.plans import Plan
from tilewright.targets.cpu import CPU

_MOST_SORTING_BLOCKS = 64  # Each block reads the counts of all the others.
_SLOTS_OF_ONE_BLOCK = 4 * THREADS  # So few are sorted sooner in one launch.
_ELEMENTS_PER_THREAD = 8
_THREADS_PER_SLOT = 8
_MOST_THREADS = 1 << 24
_NO_SETTINGS = NoSettings()


class _TeamStep(Step):
    """On a GPU a `team` of threads shares each of the `items`. The host's shuffles are slow, so there it is one."""

    def __init__(self, function: KernelFunction, inputs: Sequence[str], team: int, items: Callable[..., int]) -> None:
        super().__init__(function, inputs, lambda views: views[0].value * items(views[1:]))
        self._team = team

    def plan(self, call: Call, request: Request[NoSettings]) -> Plan:
        team, call = 1 if call.is_dry or target_of(call.device) is CPU else self._team, copy.copy(call)
        call.items = [Fixed(team, team), *call.items]
        return super().plan(call, request)


class _ActivatingStep(Step):
    """Its kernel is compiled for an activation of so many inputs."""

    def __init__(self, activation: Callable[..., Any], inputs: int) -> None:
        super().__init__(few_tokens.activate_slots, ("x", "chosen", "weight", "bias"), _blocks_of(few_tokens.WARPS))
        self._constants = Fixed(activation, key_of(activation, "the activation")), Fixed(inputs, inputs)

    def plan(self, call: Call, request: Request[NoSettings]) -> Plan:
        call = copy.copy(call)
        call.items = [*self._constants, *call.items]
        return super().plan(call, request)


def _blocks_of(columns: int) -> Callable[[Sequence[View]], int]:
    """Counts the threads where a block has so many `columns` of one row of the result."""
    return lambda views: math.prod(views[-1].shape[:-1]) * ceil_div(views[-1].shape[-1], columns) * THREADS


def _tokens(views: Sequence[View]) -> int:
    return views[0].shape[0]


def _threads_for_result(views: Sequence[View]) -> int:
    return int(min(ceil_div(math.prod(views[-1].shape), _ELEMENTS_PER_THREAD), _MOST_THREADS))


_SORT_SLOTS = Step(
    sorting.sort_slots, ("chosen", "weights", "counting", "placing"), lambda views: views[4].shape[1] * THREADS
)
_COMBINE_ROWS = Step(combining.combine_rows, ("rows", "places", "weights", "residual"), _threads_for_result)
_activating_step = functools.cache(_ActivatingStep)
_MIX_SLOTS = Step(
    few_tokens.mix_slots, ("inner", "chosen", "weights", "weight", "bias", "residual"), _blocks_of(few_tokens.COLUMNS)
)
_SUM_SLOTS = _TeamStep(
    combining.sum_slots,
    ("terms", "places", "chosen", "gradient", "bias"),
    _THREADS_PER_SLOT,
    lambda views: math.prod(views[-1].shape),
)
_CHOOSE_EXPERTS = _TeamStep(routing.choose_experts, ("logits", "renormalizes"), WARP_SIZE, _tokens)
_LOGIT_GRADIENTS = _TeamStep(
    routing.logit_gradients,
    ("logits", "chosen", "statistics", "renormalizes", "of_weights", "of_logits"),
    WARP_SIZE,
    _tokens,
)


class Sorted(NamedTuple):
    """The slots in the order of their experts, as `sorting.sort_slots` lists them on the device."""

    places: Array
    tokens: Array
    weights: Array
    ends: Array


def sort_slots(framework: Framework, chosen: Array, weights: Array, experts: int) -> Sorted:
    """Sorts the (tokens, top_k) slots by their `chosen` experts. An index outside the `experts` names none."""
    slots = math.prod(shape := tuple(chosen.shape))
    blocks = 1 if slots <= _SLOTS_OF_ONE_BLOCK else min(ceil_div(slots, THREADS), _MOST_SORTING_BLOCKS)
    shapes = (2, blocks, experts + 1), shape, (slots,), (experts,)
    tables, places, tokens, ends = (framework.empty(x, int32, chosen) for x in shapes)
    found = Sorted(places, tokens, framework.empty((slots,), working(dtype_of(weights)), chosen), ends)
    for phases in [(True, True)] if blocks == 1 else [(True, False), (False, True)]:
        _SORT_SLOTS.evaluate((chosen, weights, *phases), (tables, *found), _NO_SETTINGS)
    return found


def combine_rows(
    out: Array, rows: Array, places: Array, weights: Array | None = None, residual: Array | None = None
) -> Array:
    """Writes the weighted sum of each token's rows, plus any `residual`, and returns `out`."""
    return _COMBINE_ROWS.evaluate((rows, places, weights, residual), out, _NO_SETTINGS)


def activate_slots(
    out: Array, activation: Callable[..., Any], x: Array, chosen: Array, weight: Array, bias: Array | None
) -> Array:
    """Writes each slot's activation, as `few_tokens.activate_slots` describes, and returns `out`."""
    return _activating_step(activation, weight.shape[1]).evaluate((x, chosen, weight, bias), out, _NO_SETTINGS)


def mix_slots(
    out: Array, inner: Array, chosen: Array, weights: Array, stack: Sequence[Array | None], residual: Array | None
) -> Array:
    """Comes straight after `activate_slots`, and returns `out`. `stack` has the second layer's weight and any bias."""
    return _MIX_SLOTS.evaluate((inner, chosen, weights, *stack, residual), out, _NO_SETTINGS)


def sum_slots(
    out: Array, terms: Array, places: Array, chosen: Array, gradient: Array | None, bias: Array | None
) -> Array:
    """Writes the sum of each slot's row of `terms`, plus any `gradient[token] @ bias[expert]`, and returns `out`."""
    return _SUM_SLOTS.evaluate((terms, places, chosen, gradient, bias), out, _NO_SETTINGS)


def choose_experts(weights: Array, chosen: Array, statistics: Array, logits: Array, renormalizes: bool) -> None:
    """Writes the `chosen` experts and their `weights`, and the (tokens, 2) `statistics` that the gradient needs."""
    _CHOOSE_EXPERTS.evaluate((logits, renormalizes), (weights, chosen, statistics), _NO_SETTINGS)


def logit_gradients(
    out: Array, saved: tuple[Array, ...], renormalizes: bool, of_weights: Array, of_logits: Array | None
) -> Array:
    """Writes the gradient of the logits, and returns `out`. `saved` has the logits, the choices and the statistics."""
    return _LOGIT_GRADIENTS.evaluate((*saved, renormalizes, of_weights, of_logits), out, _NO_SETTINGS)
