"""A program says what one function does with a row. It is written once, for every way to share rows among threads.

A program takes a `Row` and the operands of its signature. An input with one value for each row arrives as that value.
"""

from collections.abc import Callable
from functools import partial
from math import inf, nan
from typing import Any

from tilewright import lang
from tilewright.arrays.dtypes import DType, promote
from tilewright.kernels.reduce.layouts import each_lane
from tilewright.kernels.reduce.reducers import ARGMAX, ARGMIN, MAX, MIN, PRODUCT, SUM, Reducer, online_softmax, welford
from tilewright.kernels.reduce.row import POSITION, Row, as_index, upcast
from tilewright.lang import Tensor, Value, math
from tilewright.lang.conversions import working
from tilewright.lang.ir import Intrinsic
from tilewright.lang.trace import emit
from tilewright.lang.values import Index, lanes_of, where

# PyTorch's kernels stop the GPU in this way. On the host the caller has checked.
_ASSERT = Intrinsic("assert", 'if (!$0) __assertfail("an index is out of range", "Tilewright", 0, "", 1);', ";")


# These give one value for each row.


def _summand(source: Tensor, out: Tensor, x: Value) -> Value:
    """A float result is rounded only once. For any other, an element takes its dtype before it is added."""
    if out.dtype.is_float:
        return x.to(promote(x.dtype, working(out.dtype)))
    x = x if source.dtype is out.dtype else x.to(out.dtype)
    return x.to(lang.uint64)  # An unsigned sum wraps, and a signed one need not.


def total(reducer: Reducer, row: Row, x: Tensor, out: Tensor) -> None:
    row.write_scalar(out, *row.reduce(reducer, partial(_summand, x, out), x))


def mean(row: Row, x: Tensor, out: Tensor) -> None:
    (summed,) = row.reduce(SUM, partial(_summand, x, out), x)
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
    _, average, squares = row.reduce(welford(corrected=True), lambda x: x, x)
    degrees_of_freedom = math.maximum(row.size.to(lang.float64) - correction, 0).to(squares.dtype)
    row.write_scalar(out, finish(squares / degrees_of_freedom))
    row.write_scalar(means, where(row.size > 0, average, nan))


def norm(row: Row, x: Tensor, out: Tensor) -> None:
    row.write_scalar(out, math.sqrt(*row.reduce(SUM, lambda x: x * x, x)))


def logsumexp(row: Row, x: Tensor, out: Tensor) -> None:
    row_max, summed = row.reduce(online_softmax(math.exp), lambda x: x, x)
    row.write_scalar(out, where(row_max == inf, row_max, row_max + math.log(summed)))


def first_outside(row: Row, x: Tensor, size: Value, ignore_index: Value | None, out: Tensor) -> None:
    """Finds the position of the first index that is out of range, or else gives the row's length."""

    def term(index: Value, position: Value) -> Value:
        index = as_index(index)
        outside = (index < 0) | (index >= size)
        outside = outside if ignore_index is None else outside & (index != ignore_index)
        found: Value = where(outside, position, row.size)
        return found

    (first,) = row.reduce(MIN, term, x, POSITION)
    row.write_scalar(out, math.minimum(first, row.size))


# These are softmax, LayerNorm and RMSNorm, and their gradients.


def softmax(row: Row, x: Tensor, out: Tensor) -> None:
    row_max, row_sum = row.reduce(online_softmax(row.exp), lambda x: x, x)
    inverse = 1 / row_sum
    row.write(out, lambda x: row.exp(x - row_max) * inverse if row.low_precision else row.exp(x - row_max) / row_sum, x)


def log_softmax(row: Row, x: Tensor, out: Tensor) -> None:
    row_max, row_sum = row.reduce(online_softmax(row.exp), lambda x: x, x)
    log_sum = math.log(row_sum)
    row.write(out, lambda x: x - row_max - log_sum, x)


def softmax_backward(row: Row, y: Tensor, grad: Tensor, out: Tensor) -> None:
    (total,) = row.reduce(SUM, lambda y, grad: y * grad, y, grad)
    row.write(out, lambda y, grad: y * (grad - total), y, grad)


def log_softmax_backward(row: Row, y: Tensor, grad: Tensor, out: Tensor) -> None:
    (total,) = row.reduce(SUM, lambda _, grad: grad, y, grad)  # Naming y starts its loads too.
    row.write(out, lambda y, grad: grad - row.exp(y) * total, y, grad)


def affine(x: Value, weight: Value | None, bias: Value | None = None, offset: Value | float | None = None) -> Value:
    """Gives `x * (offset + weight) + bias`, without the terms that are None."""
    x = x if weight is None else x * (weight if offset is None else weight + offset)
    return x if bias is None else x + bias


def _centered(x: Value, mean: Value | None) -> Value:
    return x if mean is None else x - mean


def _rstd(row: Row, squares: Value, eps: Value) -> Value:
    variance = squares * (1 / row.size.to(squares.dtype)) + eps  # The division is done while the loads are in flight.
    return math.coarse_rsqrt(variance) if row.low_precision else math.rsqrt(variance)


def layer_norm(
    row: Row,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: Value,
    out: Tensor,
    means: Tensor | None,
    rstds: Tensor | None,
    offset: Value | None = None,
) -> None:
    _, mean, squares = row.reduce(welford(corrected=not row.low_precision), lambda x: x, x)
    rstd = _rstd(row, squares, eps)
    row.write(out, lambda x, weight, bias: affine((x - mean) * rstd, weight, bias, offset), x, weight, bias)
    row.write_scalar(means, mean)
    row.write_scalar(rstds, rstd)


def add_rms_norm(
    row: Row,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: Value,
    out: Tensor,
    summed: Tensor | None,
    rstds: Tensor | None,
    offset: Value | None = None,
) -> None:
    """What is normalized is the sum as it is stored."""
    stored = (x if summed is None else summed).dtype

    def added(x: Value, residual: Value | None) -> Value:
        return x if residual is None else upcast((x + residual).to(stored))

    def results(x: Value, residual: Value, weight: Value) -> tuple[Value, Value]:
        return affine((total := added(x, residual)) * rstd, weight, None, offset), total

    (squares,) = row.reduce(SUM, lambda x, residual: added(x, residual) ** 2, x, residual)
    rstd = _rstd(row, squares, eps)
    row.write((out, summed), results, x, residual, weight)
    row.write_scalar(rstds, rstd)


def rms_norm(row: Row, x: Tensor, weight: Tensor | None, eps: Value, out: Tensor, rstds: Tensor | None) -> None:
    add_rms_norm(row, x, None, weight, eps, out, None, rstds)


def offset_rms_norm(
    row: Row, x: Tensor, weight: Tensor | None, eps: Value, offset: Value, out: Tensor, rstds: Tensor | None
) -> None:
    add_rms_norm(row, x, None, weight, eps, out, None, rstds, offset)


def offset_layer_norm(
    row: Row, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: Value, offset: Value, *outputs: Any
) -> None:
    out, means, rstds = outputs
    layer_norm(row, x, weight, bias, eps, out, means, rstds, offset)


def norm_backward(
    row: Row,
    x: Tensor,
    grad: Tensor,
    mean: Value | None,
    rstd: Value,
    weight: Tensor | None,
    more: Tensor | None,
    bias: Tensor | None,
    offset: Value | None,
    out: Tensor,
    twin: Tensor | None,
    normed: Tensor | None,
) -> None:
    def terms(x: Value, grad: Value, weight: Value, _: Value) -> tuple[Value, ...]:
        grad = affine(grad, weight, None, offset)
        return (grad * x,) if mean is None else (grad * (x - mean), grad)

    def result(x: Value, grad: Value, weight: Value, more: Value, bias: Value) -> tuple[Value, Value, Value]:
        x, grad = _centered(x, mean), affine(grad, weight, None, offset)
        gradient = affine(_centered(grad, mean_grad) - x * slope, rstd, more)
        return gradient, gradient, affine(x * rstd, weight, bias, offset)

    totals = row.reduce(SUM, terms, x, grad, weight, more)  # Naming `more` starts its loads too.
    means = [x * (1 / row.size.to(x.dtype)) if row.low_precision else x / row.size for x in totals]
    slope, mean_grad = means[0] * rstd * rstd, None if mean is None else means[1]
    row.write((out, twin, normed), result, x, grad, weight, more, bias)


def parameter_terms(x: Any, grad: Any, mean: Value | None, rstd: Value) -> tuple[Value, Value]:
    """Gives what one element adds to the gradients of a norm's weight and bias."""
    return _centered(x, mean) * rstd * grad, grad


def norm_parameters_backward(
    row: Row, x: Tensor, grad: Tensor, mean: Tensor | None, rstd: Tensor, out: Tensor, bias: Tensor | None
) -> None:
    def terms(x: Value, grad: Value, mean: Value, rstd: Value) -> tuple[Value, ...]:
        return parameter_terms(x, grad, mean, rstd)[: 1 if bias is None else 2]

    for output, total in zip((out, bias), row.reduce(SUM, terms, x, grad, mean, rstd), strict=False):
        row.write_scalar(output, total)


# These take indices: cross-entropy, PyTorch's NLL loss and its embedding.


def _inside(index: Value, size: Index) -> Value:
    return (index >= 0) & (index < size)


def _zero_if(ignored: Value, x: Value) -> Value:
    result: Value = where(ignored, 0, x)
    return result


def _require(holds: Value) -> None:
    for lane in holds:
        emit(_ASSERT, lane)


def _gather(table: Tensor, *indices: Value) -> Value:
    """Loads an element for each lane of the indices, and 0 where one is outside."""
    lanes, elements = lanes_of(*indices), []
    for index in zip(*(each_lane(x, lanes) for x in indices), strict=True):
        first, *rest = map(_inside, index, table.shape)
        elements.append(table.load(index, mask=first & rest[0] if rest else first))
    return upcast(lang.line(elements))


def row_loss(
    row: Row, x: Tensor, chosen: Value, smoothing: Value | None, logit_of: Callable[[Value], Value] = lambda x: x
) -> tuple[Value, Value, Value]:
    """Gives a row's loss, given its target's logit, and the maximum and the sum of its softmax."""

    def terms(x: Value) -> Value | tuple[Value, Value]:
        """Logits are summed relative to one of them, or a common offset would cancel."""
        logit = logit_of(x)
        return logit if smoothing is None else (logit, where(math.isfinite(chosen), chosen, 0) - logit)

    row_max, row_sum, *below = row.reduce(online_softmax(row.exp), terms, x)
    loss = row_max - chosen + math.log(row_sum)
    return loss if smoothing is None else loss + smoothing * below[0] / row.size, row_max, row_sum


def cross_entropy(
    row: Row,
    x: Tensor,
    target: Value,
    ignore_index: Value,
    smoothing: Value | None,
    out: Tensor,
    row_maxes: Tensor | None,
    log_sums: Tensor | None,
) -> None:
    """A target that is out of range gives NaN."""
    target = as_index(target)
    loss, row_max, row_sum = row_loss(row, x, row.read_scalar(x, target), smoothing)
    row.write_scalar(out, _zero_if(target == ignore_index, where(_inside(target, row.size), loss, nan)))
    row.write_scalar(row_maxes, row_max)
    row.write_scalar(log_sums, math.log(row_sum))


def cross_entropy_backward(
    row: Row,
    x: Tensor,
    target: Value,
    ignore_index: Value,
    smoothing: Value | None,
    row_max: Value,
    log_sum: Value,
    grad: Value,
    count: Value | None,
    out: Tensor,
) -> None:
    target, scale = as_index(target), grad if count is None else grad / count
    scale = where(_inside(target, row.size), scale, nan)
    ignored, hot = target == ignore_index, target.to(row.size.dtype)
    off_value = lang.cast(0 if smoothing is None else smoothing, row_max.dtype) / row.size
    on_value = off_value + (1 if smoothing is None else 1 - smoothing)

    def result(x: Value, position: Value) -> Value:
        gradient: Value = (row.exp(x - row_max - log_sum) - where(position == hot, on_value, off_value)) * scale
        return _zero_if(ignored, gradient)

    row.write(out, result, x, POSITION)


def total_loss(
    averages: bool, row: Row, x: Tensor, target: Tensor, ignore_index: Value, out: Tensor, counts: Tensor | None
) -> None:
    def terms(x: Value, target: Value) -> tuple[Value, Value]:
        return x, (as_index(target) != ignore_index).to(x.dtype)

    total, count = row.reduce(SUM, terms, x, target)
    row.write_scalar(out, total / count if averages else total)
    row.write_scalar(counts, count)


def _class_weight(weight: Tensor | None, target: Value, ignore_index: Value, classes: Value, dtype: DType) -> Value:
    """The weight is 0 for a target that is ignored."""
    _require(_inside(target, classes) | (target == ignore_index))
    return _zero_if(target == ignore_index, lang.cast(1, dtype) if weight is None else _gather(weight, target))


def _nll_terms(
    x: Tensor, ignore_index: Value, weight: Tensor | None, target: Value, position: Value
) -> tuple[Value, Value]:
    target = target.to(lang.int64)
    chosen = _gather(x, position, target)
    factor = _class_weight(weight, target, ignore_index, math.maximum(x.shape[1], 1), chosen.dtype)
    return _zero_if(target == ignore_index, -chosen * factor), factor


def nll(
    averages: bool,
    row: Row,
    x: Tensor,
    target: Tensor,
    ignore_index: Value,
    weight: Tensor | None,
    out: Tensor,
    counts: Tensor | None,
) -> None:
    total, count = row.reduce(SUM, partial(_nll_terms, x, ignore_index, weight), target, POSITION)
    row.write_scalar(out, total / count if averages else total)
    row.write_scalar(counts, count)


def nll_each(row: Row, x: Tensor, target: Tensor, ignore_index: Value, weight: Tensor | None, out: Tensor) -> None:
    row.write((out, None), partial(_nll_terms, x, ignore_index, weight), target, POSITION)


def nll_backward(
    row: Row,
    x: Tensor,
    target: Value,
    ignore_index: Value,
    weight: Tensor | None,
    grad: Value,
    count: Value | None,
    out: Tensor,
) -> None:
    """`x` gives only its shape."""
    target = target.to(lang.int64)
    factor = _class_weight(weight, target, ignore_index, row.size, grad.dtype)
    scale = factor * (grad if count is None else grad / count)
    hot = where(target == ignore_index, -1, target).to(row.size.dtype)
    row.write(out, lambda position: where(position == hot, -scale, 0), POSITION)


def embedding(row: Row, table: Tensor, index: Value, out: Tensor) -> None:
    _require(_inside(index, table.shape[0]))
    row.write(out, partial(_gather, table, index), POSITION)


_NAMESAKES: list[Callable[..., None]] = [
    *(mean, norm, logsumexp, first_outside),
    *(softmax, log_softmax, softmax_backward, log_softmax_backward),
    *(layer_norm, rms_norm, add_rms_norm, offset_layer_norm, offset_rms_norm, norm_backward, norm_parameters_backward),
    *(cross_entropy, cross_entropy_backward, nll_each, nll_backward, embedding),
]
PROGRAMS: dict[str, Callable[..., None]] = {
    **{program.__name__: program for program in _NAMESAKES},
    "sum": partial(total, SUM),
    "prod": partial(total, PRODUCT),
    "any": partial(truth, MAX),
    "all": partial(truth, MIN),
    "amax": partial(extreme, MAX),
    "amin": partial(extreme, MIN),
    "max": partial(extreme, ARGMAX),
    "min": partial(extreme, ARGMIN),
    "argmax": partial(position, ARGMAX),
    "argmin": partial(position, ARGMIN),
    "var": partial(variance, lambda x: x),
    "std": partial(variance, math.sqrt),
    "sum_loss": partial(total_loss, False),
    "mean_loss": partial(total_loss, True),
    "nll_sum": partial(nll, False),
    "nll_mean": partial(nll, True),
}
