"""One value for each row."""

from collections.abc import Callable
from functools import partial
from math import inf, nan
from typing import Any

from tilewright import lang
from tilewright.arrays.dtypes import promote
from tilewright.kernels.reduce import reducers
from tilewright.kernels.reduce.reducers import Reducer
from tilewright.kernels.reduce.row import POSITION, Row, as_index
from tilewright.lang import math
from tilewright.lang.conversions import working
from tilewright.lang.values import where


def _summand(source: lang.Tensor, out: lang.Tensor, x: Any) -> Any:
    """A float result is rounded only once. For any other, an element takes its dtype before it is added."""
    if out.dtype.is_float:
        return x.to(promote(x.dtype, working(out.dtype)))
    x = x if source.dtype is out.dtype else x.to(out.dtype)
    return x.to(lang.uint64)  # which wraps, as a signed sum need not


def total(reducer: Reducer, row: Row, x: Any, out: Any) -> None:
    row.put(out, *row.reduce(reducer, partial(_summand, x, out), x))


def mean(row: Row, x: Any, out: Any) -> None:
    (summed,) = row.reduce(reducers.SUM, partial(_summand, x, out), x)
    row.put(out, summed / row.size)


def truth(reducer: Reducer, row: Row, x: Any, out: Any) -> None:
    (found,) = row.reduce(reducer, lambda x: (x != 0).to(lang.uint32), x)
    row.put(out, found != 0)


def extreme(reducer: Reducer, row: Row, x: Any, *outputs: Any) -> None:
    for out, found in zip(outputs, row.reduce(reducer, lambda x: x, x), strict=True):
        row.put(out, found)


def position(reducer: Reducer, row: Row, x: Any, out: Any) -> None:
    extreme(reducer, row, x, None, out)


def spread(finish: Callable[[Any], Any], row: Row, x: Any, correction: Any, out: Any, centre: Any) -> None:
    _, average, squares = row.reduce(reducers.moments(corrected=True), lambda x: x, x)
    freedom = math.maximum(row.size.to(lang.float64) - correction, 0).to(squares.dtype)
    row.put(out, finish(squares / freedom))
    row.put(centre, where(row.size > 0, average, nan))


def norm(row: Row, x: Any, out: Any) -> None:
    row.put(out, math.sqrt(*row.reduce(reducers.SUM, lambda x: x * x, x)))


def logsumexp(row: Row, x: Any, out: Any) -> None:
    top, summed = row.reduce(reducers.exponentials(math.exp), lambda x: x, x)
    row.put(out, where(top == inf, top, top + math.log(summed)))


def first_outside(row: Row, x: Any, size: Any, ignore_index: Any, out: Any) -> None:
    """The position of the first index that is out of range, or else the row's length."""

    def term(index: Any, position: Any) -> Any:
        index = as_index(index)
        outside = (index < 0) | (index >= size)
        return where(outside if ignore_index is None else outside & (index != ignore_index), position, row.size)

    (first,) = row.reduce(reducers.SMALLEST, term, x, POSITION)
    row.put(out, math.minimum(first, row.size))


PROGRAMS: dict[str, Callable[..., None]] = {
    "sum": partial(total, reducers.SUM),
    "prod": partial(total, reducers.PRODUCT),
    "mean": mean,
    "any": partial(truth, reducers.LARGEST),
    "all": partial(truth, reducers.SMALLEST),
    "amax": partial(extreme, reducers.LARGEST),
    "amin": partial(extreme, reducers.SMALLEST),
    "max": partial(extreme, reducers.FIRST_LARGEST),
    "min": partial(extreme, reducers.FIRST_SMALLEST),
    "argmax": partial(position, reducers.FIRST_LARGEST),
    "argmin": partial(position, reducers.FIRST_SMALLEST),
    "var": partial(spread, lambda x: x),
    "std": partial(spread, math.sqrt),
    "norm": norm,
    "logsumexp": logsumexp,
    "first_outside": first_outside,
}
