"""These programs give one value for each row."""

from collections.abc import Callable
from functools import partial
from math import inf, nan

from tilewright import lang
from tilewright.arrays.dtypes import promote
from tilewright.kernels.reduce import reducers
from tilewright.kernels.reduce.reducers import Reducer
from tilewright.kernels.reduce.row import POSITION, Row, as_index
from tilewright.lang import Tensor, Value, math
from tilewright.lang.conversions import working
from tilewright.lang.values import where


def _summand(source: Tensor, out: Tensor, x: Value) -> Value:
    """A float result is rounded only once. For any other, an element takes its dtype before it is added."""
    if out.dtype.is_float:
        return x.to(promote(x.dtype, working(out.dtype)))
    x = x if source.dtype is out.dtype else x.to(out.dtype)
    return x.to(lang.uint64)  # An unsigned sum wraps, and a signed one need not.


def total(reducer: Reducer, row: Row, x: Tensor, out: Tensor) -> None:
    row.write_scalar(out, *row.reduce(reducer, partial(_summand, x, out), x))


def mean(row: Row, x: Tensor, out: Tensor) -> None:
    (summed,) = row.reduce(reducers.SUM, partial(_summand, x, out), x)
    row.write_scalar(out, summed / row.size)


def truth(reducer: Reducer, row: Row, x: Tensor, out: Tensor) -> None:
    (found,) = row.reduce(reducer, lambda x: (x != 0).to(lang.uint32), x)
    row.write_scalar(out, found != 0)


def extreme(reducer: Reducer, row: Row, x: Tensor, *outputs: Tensor | None) -> None:
    for out, found in zip(outputs, row.reduce(reducer, lambda x: x, x), strict=True):
        row.write_scalar(out, found)


def position(reducer: Reducer, row: Row, x: Tensor, out: Tensor) -> None:
    extreme(reducer, row, x, None, out)


def variance(
    finish: Callable[[Value], Value], row: Row, x: Tensor, correction: Value, out: Tensor, means: Tensor | None
) -> None:
    _, average, squares = row.reduce(reducers.welford(corrected=True), lambda x: x, x)
    degrees_of_freedom = math.maximum(row.size.to(lang.float64) - correction, 0).to(squares.dtype)
    row.write_scalar(out, finish(squares / degrees_of_freedom))
    row.write_scalar(means, where(row.size > 0, average, nan))


def norm(row: Row, x: Tensor, out: Tensor) -> None:
    row.write_scalar(out, math.sqrt(*row.reduce(reducers.SUM, lambda x: x * x, x)))


def logsumexp(row: Row, x: Tensor, out: Tensor) -> None:
    row_max, summed = row.reduce(reducers.online_softmax(math.exp), lambda x: x, x)
    row.write_scalar(out, where(row_max == inf, row_max, row_max + math.log(summed)))


def first_outside(row: Row, x: Tensor, size: Value, ignore_index: Value | None, out: Tensor) -> None:
    """Finds the position of the first index that is out of range, or else gives the row's length."""

    def term(index: Value, position: Value) -> Value:
        index = as_index(index)
        outside = (index < 0) | (index >= size)
        outside = outside if ignore_index is None else outside & (index != ignore_index)
        found: Value = where(outside, position, row.size)
        return found

    (first,) = row.reduce(reducers.MIN, term, x, POSITION)
    row.write_scalar(out, math.minimum(first, row.size))


PROGRAMS: dict[str, Callable[..., None]] = {
    "sum": partial(total, reducers.SUM),
    "prod": partial(total, reducers.PRODUCT),
    "mean": mean,
    "any": partial(truth, reducers.MAX),
    "all": partial(truth, reducers.MIN),
    "amax": partial(extreme, reducers.MAX),
    "amin": partial(extreme, reducers.MIN),
    "max": partial(extreme, reducers.ARGMAX),
    "min": partial(extreme, reducers.ARGMIN),
    "argmax": partial(position, reducers.ARGMAX),
    "argmin": partial(position, reducers.ARGMIN),
    "var": partial(variance, lambda x: x),
    "std": partial(variance, math.sqrt),
    "norm": norm,
    "logsumexp": logsumexp,
    "first_outside": first_outside,
}
