"""A reducer combines the terms of a row in any grouping: within a thread, a warp, a block and a cluster.

A *state* is a tuple that stands for some terms. One function merges states, whether they are single terms, running
totals or other threads' results: it is given a `Fold`, which applies an operator across all of them.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.kernels.common import divide
from tilewright.kernels.reduce.layouts import ThreadLayout
from tilewright.lang import Value
from tilewright.lang.math import isnan, maximum, minimum
from tilewright.lang.threads import WARP_SIZE, await_blocks
from tilewright.lang.values import Operand, where

State = tuple[Any, ...]  # A single term's state may hold Python numbers. Once merged, it holds only `Value`s.
Term = Value | tuple[Value, ...]
Operator = Callable[[Value, Value], Value]
Values = Sequence[Value]
Fold = Callable[[Operator, Values], Value]

MAX_STATE = 3  # A state has at most this many values.


def pairwise(combine: Operator, values: Values) -> Value:
    """Folds values within a thread, as a balanced tree."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return combine(pairwise(combine, values[:half]), pairwise(combine, values[half:]))


class Reducer(NamedTuple):
    """`from_term(term, position, valid)` is the state of one term, or of none if `valid` is false.

    `merge(fold, *lists)` takes, for each value of a state, a list of that value in every state. If a reducer `adds`,
    its terms are worth widening where that is cheap.
    """

    from_term: Callable[..., State]
    merge: Callable[..., State]
    adds: bool = False

    def merged(self, states: Sequence[State], fold: Fold = pairwise) -> State:
        return self.merge(fold, *zip(*states, strict=True))


def _lowest(dtype: DType) -> Value:
    return lang.cast(-math.inf if dtype.is_float else dtype.smallest, dtype)


def _highest(dtype: DType) -> Value:
    return lang.cast(math.inf if dtype.is_float else dtype.largest, dtype)


def _plain(combine: Operator, identity: Callable[[DType], Operand], adds: bool = False) -> Reducer:
    """A term may be a tuple, whose values are combined separately."""

    def from_term(term: Term, position: Value, valid: Value) -> State:
        return tuple(where(valid, x, identity(x.dtype)) for x in (term if isinstance(term, tuple) else (term,)))

    return Reducer(from_term, lambda fold, *lists: tuple(fold(combine, x) for x in lists), adds)


def _with_position(better: Operator, worst: Callable[[DType], Value]) -> Reducer:
    """The state is the best term and its first position. NaN beats all."""

    def from_term(term: Value, position: Value, valid: Value) -> State:
        return where(valid, term, worst(term.dtype)), where(valid, position, _highest(position.dtype))

    def merge(fold: Fold, terms: Values, positions: Values) -> State:
        best, nowhere = fold(better, terms), _highest(positions[0].dtype)
        winners = [where((x == best) | isnan(x), i, nowhere) for x, i in zip(terms, positions, strict=True)]
        return best, fold(minimum, winners)

    return Reducer(from_term, merge)


def welford(corrected: bool) -> Reducer:
    """The state is the count, the mean, and the sum of squared deviations. A term that is not valid must be 0.

    If `corrected`, the mean deviation from the mean is first added to it, which 16-bit terms do not need.
    """

    def from_term(term: Value, position: Value, valid: Value) -> State:
        return where(valid, lang.cast(1, term.dtype), 0), term, -0.0  # Adding -0.0 costs nothing.

    def merge(fold: Fold, counts: Values, means: Values, squares: Values) -> State:
        count = fold(operator.add, counts)
        mean = fold(operator.add, list(map(operator.mul, counts, means))) / maximum(count, 1)
        if corrected:
            mean += fold(operator.add, [n * (x - mean) for n, x in zip(counts, means, strict=True)]) / maximum(count, 1)
        about_mean = [n * (x - mean) * (x - mean) + own for n, x, own in zip(counts, means, squares, strict=True)]
        return count, mean, fold(operator.add, about_mean)

    return Reducer(from_term, merge, adds=True)


def online_softmax(exp: Callable[[Value], Value]) -> Reducer:
    """The state is the maximum, and the sum of `exp(term - maximum)`. Further values of a tuple are simply added up."""

    def from_term(term: Term, position: Value, valid: Value) -> State:
        first, *rest = term if isinstance(term, tuple) else (term,)
        return where(valid, first, -math.inf), 1, *SUM.from_term(tuple(rest), position, valid)

    def merge(fold: Fold, maxima: Values, sums: Values, *rest: Values) -> State:
        row_max = maximum(fold(maximum, maxima), maxima[0].dtype.smallest)  # Then -inf gives 0, and not NaN.
        rescaled = [total * exp(x - row_max) for x, total in zip(maxima, sums, strict=True)]
        return row_max, fold(operator.add, rescaled), *SUM.merge(fold, *rest)

    return Reducer(from_term, merge)


SUM = _plain(operator.add, lambda _: 0, adds=True)
PRODUCT = _plain(operator.mul, lambda _: 1)
MAX, MIN = _plain(maximum, _lowest), _plain(minimum, _highest)
ARGMAX, ARGMIN = _with_position(maximum, _lowest), _with_position(minimum, _highest)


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

    def fold(combine: Operator, values: Values) -> Value:
        return warp_reduce(combine, pairwise(combine, values), threads, stride)

    state = reducer.merged(states, fold)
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
    layout.sync_row()

    threads = min(threads, count)  # `fold` now goes across only so many.
    of_warps = [
        tuple(
            buffer.load((first + thread % threads, layout.thread_row * x.lanes), x.lanes)
            for buffer, x in zip(buffers, state, strict=True)
        )
        for first in range(0, count, threads)
    ]
    return reducer.merged(of_warps, fold)
