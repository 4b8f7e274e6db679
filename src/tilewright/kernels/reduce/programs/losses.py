"""These programs take indices: cross-entropy, PyTorch's NLL loss and its embedding."""

from collections.abc import Callable
from functools import partial
from math import nan

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.kernels.reduce.layouts import each_lane
from tilewright.kernels.reduce.reducers import SUM, online_softmax
from tilewright.kernels.reduce.row import POSITION, Row, as_index, upcast
from tilewright.lang import Tensor, Value, math
from tilewright.lang.ir import Intrinsic
from tilewright.lang.trace import emit
from tilewright.lang.values import Index, lanes_of, where

# PyTorch's kernels stop the GPU in this way. On the host the caller has checked.
_ASSERT = Intrinsic("assert", 'if (!$0) __assertfail("an index is out of range", "Tilewright", 0, "", 1);', ";")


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
    chosen = row.read_scalar(x, target)
    # Logits are summed relative to one of them, or a common offset would cancel.
    terms = (lambda x: x) if smoothing is None else lambda x: (x, where(math.isfinite(chosen), chosen, 0) - x)
    row_max, row_sum, *below = row.reduce(online_softmax(row.exp), terms, x)
    log_sum = math.log(row_sum)
    loss = row_max - chosen + log_sum
    if smoothing is not None:
        loss = loss + smoothing * below[0] / row.size
    row.write_scalar(out, _zero_if(target == ignore_index, where(_inside(target, row.size), loss, nan)))
    row.write_scalar(row_maxes, row_max)
    row.write_scalar(log_sums, log_sum)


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


PROGRAMS: dict[str, Callable[..., None]] = {
    "cross_entropy": cross_entropy,
    "cross_entropy_backward": cross_entropy_backward,
    "sum_loss": partial(total_loss, False),
    "mean_loss": partial(total_loss, True),
    "nll_sum": partial(nll, False),
    "nll_mean": partial(nll, True),
    "nll_each": nll_each,
    "nll_backward": nll_backward,
    "embedding": embedding,
}
