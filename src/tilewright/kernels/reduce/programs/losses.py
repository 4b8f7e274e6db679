"""The programs that take indices: cross-entropy, PyTorch's NLL loss and its embedding."""

from collections.abc import Callable
from functools import partial
from math import nan
from typing import Any

from tilewright import lang
from tilewright.kernels.reduce.layouts import each_lane
from tilewright.kernels.reduce.reducers import SUM, exponentials
from tilewright.kernels.reduce.row import POSITION, Row, as_index, widened
from tilewright.lang import math
from tilewright.lang.ir import Intrinsic
from tilewright.lang.trace import emit
from tilewright.lang.values import lanes_of, where

# PyTorch's kernels stop the GPU in this way. On the host the caller has checked.
_ASSERT = Intrinsic("assert", 'if (!$0) __assertfail("an index is out of range", "Tilewright", 0, "", 1);', ";")


def _inside(index: Any, size: Any) -> Any:
    return (index >= 0) & (index < size)


def _require(holds: Any) -> None:
    for lane in holds:
        emit(_ASSERT, lane)


def _looked_up(table: lang.Tensor, *indices: Any) -> Any:
    """An element for each lane of the indices, and 0 where one is outside."""
    lanes, elements = lanes_of(*indices), []
    for index in zip(*(each_lane(x, lanes) for x in indices), strict=True):
        first, *rest = map(_inside, index, table.shape)
        elements.append(table.load(index, mask=first & rest[0] if rest else first))
    return widened(lang.line(elements))


def cross_entropy(
    row: Row, x: Any, target: Any, ignore_index: Any, smoothing: Any, out: Any, tops: Any, log_totals: Any
) -> None:
    """A target that is out of range gives NaN."""
    target = as_index(target)
    chosen = row.value(x, target)
    # Logits are summed relative to one of them, or a common offset would cancel.
    terms = (lambda x: x) if smoothing is None else lambda x: (x, where(math.isfinite(chosen), chosen, 0) - x)
    top, total, *below = row.reduce(exponentials(row.exp), terms, x)
    log_total = math.log(total)
    loss = top - chosen + log_total
    if smoothing is not None:
        loss = loss + smoothing * below[0] / row.size
    row.put(out, where(target == ignore_index, 0, where(_inside(target, row.size), loss, nan)))
    row.put(tops, top)
    row.put(log_totals, log_total)


def cross_entropy_backward(
    row: Row,
    x: Any,
    target: Any,
    ignore_index: Any,
    smoothing: Any,
    top: Any,
    log_total: Any,
    grad: Any,
    count: Any,
    out: Any,
) -> None:
    target, share = as_index(target), grad if count is None else grad / count
    share = where(_inside(target, row.size), share, nan)
    ignored, hot = target == ignore_index, target.to(row.size.dtype)
    rest = lang.cast(0 if smoothing is None else smoothing, top.dtype) / row.size
    peak = rest + (1 if smoothing is None else 1 - smoothing)

    def result(x: Any, position: Any) -> Any:
        return where(ignored, 0, (row.exp(x - top - log_total) - where(position == hot, peak, rest)) * share)

    row.write(out, result, x, POSITION)


def total_loss(averages: bool, row: Row, x: Any, target: Any, ignore_index: Any, out: Any, counts: Any) -> None:
    def terms(x: Any, target: Any) -> tuple[Any, Any]:
        return x, (as_index(target) != ignore_index).to(x.dtype)

    total, count = row.reduce(SUM, terms, x, target)
    row.put(out, total / count if averages else total)
    row.put(counts, count)


def _class_weight(weight: Any, target: Any, ignore_index: Any, classes: Any, dtype: Any) -> Any:
    """0 for a target that is ignored."""
    _require(_inside(target, classes) | (target == ignore_index))
    return where(target == ignore_index, 0, lang.cast(1, dtype) if weight is None else _looked_up(weight, target))


def _nll_terms(x: Any, ignore_index: Any, weight: Any, target: Any, position: Any) -> tuple[Any, Any]:
    target = target.to(lang.int64)
    chosen = _looked_up(x, position, target)
    factor = _class_weight(weight, target, ignore_index, math.maximum(x.shape[1], 1), chosen.dtype)
    return where(target == ignore_index, 0, -chosen * factor), factor


def nll(averages: bool, row: Row, x: Any, target: Any, ignore_index: Any, weight: Any, out: Any, counts: Any) -> None:
    total, count = row.reduce(SUM, partial(_nll_terms, x, ignore_index, weight), target, POSITION)
    row.put(out, total / count if averages else total)
    row.put(counts, count)


def nll_each(row: Row, x: Any, target: Any, ignore_index: Any, weight: Any, out: Any) -> None:
    row.write((out, None), partial(_nll_terms, x, ignore_index, weight), target, POSITION)


def nll_backward(
    row: Row, x: Any, target: Any, ignore_index: Any, weight: Any, grad: Any, count: Any, out: Any
) -> None:
    """`x` gives only its shape."""
    target = target.to(lang.int64)
    share = _class_weight(weight, target, ignore_index, row.size, grad.dtype) * (
        grad if count is None else grad / count
    )
    hot = where(target == ignore_index, -1, target).to(row.size.dtype)
    row.write(out, lambda position: where(position == hot, -share, 0), POSITION)


def embedding(row: Row, table: Any, index: Any, out: Any) -> None:
    _require(_inside(index, table.shape[0]))
    row.write(out, partial(_looked_up, table, index), POSITION)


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
