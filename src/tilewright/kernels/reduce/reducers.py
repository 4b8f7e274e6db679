"""Ways to combine the terms of a row, in any grouping.

A *state* is a tuple that stands for some terms. One function merges states, whether they are single terms, running
totals or other threads' shares: it is given a `Fold`, which applies an operator across all of them.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.lang.math import isnan, maximum, minimum
from tilewright.lang.values import where

State = tuple[Any, ...]
Fold = Callable[[Callable[[Any, Any], Any], Sequence[Any]], Any]

MAX_STATE = 3  # values in a state


class Reducer(NamedTuple):
    """`single(term, position, valid)` is the state of one term, or of none if `valid` is false.

    `merge(fold, *parts)` takes, for each value of a state, a list of that value in every state. The terms of one that
    `adds` are worth widening where that is cheap.
    """

    single: Callable[[Any, Any, Any], State]
    merge: Callable[..., State]
    adds: bool = False

    def merged(self, states: Sequence[State], fold: Fold) -> State:
        return self.merge(fold, *zip(*states, strict=True))


def pairwise(combine: Callable[[Any, Any], Any], values: Sequence[Any]) -> Any:
    """The fold within a thread."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return combine(pairwise(combine, values[:half]), pairwise(combine, values[half:]))


def _lowest(dtype: DType) -> Any:
    return lang.cast(-math.inf if dtype.is_float else dtype.smallest, dtype)


def _highest(dtype: DType) -> Any:
    return lang.cast(math.inf if dtype.is_float else dtype.largest, dtype)


def _plain(combine: Callable[[Any, Any], Any], nothing: Callable[[DType], Any], adds: bool = False) -> Reducer:
    """A term may be a tuple, whose values are combined separately."""

    def single(term: Any, position: Any, valid: Any) -> State:
        return tuple(where(valid, x, nothing(x.dtype)) for x in (term if isinstance(term, tuple) else (term,)))

    return Reducer(single, lambda fold, *parts: tuple(fold(combine, x) for x in parts), adds)


def _located(better: Callable[[Any, Any], Any], worst: Callable[[DType], Any]) -> Reducer:
    """The best term and its first position. NaN beats all."""

    def single(term: Any, position: Any, valid: Any) -> State:
        return where(valid, term, worst(term.dtype)), where(valid, position, _highest(position.dtype))

    def merge(fold: Fold, terms: Sequence[Any], positions: Sequence[Any]) -> State:
        best, nowhere = fold(better, terms), _highest(positions[0].dtype)
        winners = [where((x == best) | isnan(x), i, nowhere) for x, i in zip(terms, positions, strict=True)]
        return best, fold(minimum, winners)

    return Reducer(single, merge)


def moments(corrected: bool) -> Reducer:
    """The count, the mean, and the sum of squared deviations, of terms that are 0 where they are not valid.

    If `corrected`, the mean is first mended by the mean deviation from it, which 16-bit terms do not need.
    """

    def single(term: Any, position: Any, valid: Any) -> State:
        return where(valid, lang.cast(1, term.dtype), 0), term, -0.0  # adding -0.0 costs nothing

    def merge(fold: Fold, counts: Sequence[Any], means: Sequence[Any], squares: Sequence[Any]) -> State:
        count = fold(operator.add, counts)
        mean = fold(operator.add, list(map(operator.mul, counts, means))) / maximum(count, 1)
        if corrected:
            mean += fold(operator.add, [n * (x - mean) for n, x in zip(counts, means, strict=True)]) / maximum(count, 1)
        about_mean = [n * (x - mean) * (x - mean) + own for n, x, own in zip(counts, means, squares, strict=True)]
        return count, mean, fold(operator.add, about_mean)

    return Reducer(single, merge, adds=True)


def exponentials(exp: Callable[[Any], Any]) -> Reducer:
    """The top term, and the sum of `exp(term - top)`. Further values of a tuple are simply added up."""

    def single(term: Any, position: Any, valid: Any) -> State:
        first, *rest = term if isinstance(term, tuple) else (term,)
        return where(valid, first, -math.inf), 1, *SUM.single(tuple(rest), position, valid)

    def merge(fold: Fold, tops: Sequence[Any], totals: Sequence[Any], *rest: Sequence[Any]) -> State:
        top = maximum(fold(maximum, tops), tops[0].dtype.smallest)  # so that -inf gives 0, and not NaN
        scaled = [total * exp(x - top) for x, total in zip(tops, totals, strict=True)]
        return top, fold(operator.add, scaled), *SUM.merge(fold, *rest)

    return Reducer(single, merge)


SUM = _plain(operator.add, lambda _: 0, adds=True)
PRODUCT = _plain(operator.mul, lambda _: 1)
LARGEST, SMALLEST = _plain(maximum, _lowest), _plain(minimum, _highest)
FIRST_LARGEST, FIRST_SMALLEST = _located(maximum, _lowest), _located(minimum, _highest)
