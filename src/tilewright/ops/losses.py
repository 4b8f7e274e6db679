"""`cross_entropy`."""

import math
import sys
from typing import Any, NamedTuple

from tilewright.arrays.frameworks import hook
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.catalog.arguments.axes import as_axes, axes_named
from tilewright.lang.conversions import working
from tilewright.ops.intermediates import intermediate
from tilewright.ops.rows import over_rows, real, setting
from tilewright.runtime import dynamo
from tilewright.runtime.call import lone_view

_REDUCTIONS = ("mean", "sum", "none")


class Loss(NamedTuple):
    """The checked settings of a cross-entropy. `smoothing` is None for none."""

    axis: int
    reduction: str
    ignore_index: int
    smoothing: float | None


def cross_entropy(
    logits: Any,
    target: Any,
    *,
    axis: int | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    out: Any = None,
    kernel: Any = None,
) -> Any:
    """The loss of `logits` against the classes in `target`, from one read, in the dtype of `logits`.

    Args:
        target: Integers, with the shape of `logits` less `axis`. One that is out of range is refused on the host, and
            makes its loss NaN on a GPU.
        axis: The axis of classes. It is the last for one or two axes, and must be given for more.
        reduction: "mean" over the targets that are not ignored, "sum", or "none" for each one's loss.
        ignore_index: A target whose loss is 0.
        label_smoothing: The share of the probability that is spread over all classes.
    """
    traced = dynamo.MODULE in sys.modules and dynamo.is_tracing()
    settings = loss_settings(logits, axis if traced else as_axes(axis), reduction, ignore_index, label_smoothing)
    if traced or hook.wanted((logits, target)):
        if (loss := hook.functions().cross_entropy(logits, target, settings, out, kernel)) is not NotImplemented:
            return loss
        if traced:
            named = {"reduction": reduction, "ignore_index": ignore_index, "label_smoothing": label_smoothing}
            return dynamo.untraced(cross_entropy, logits, target, axis=axis, **named, out=out, kernel=kernel)
    return cross_entropy_forward(logits, target, settings, out=out, kernel=kernel)[0]


def loss_settings(logits: Any, axis: Any, reduction: Any, ignore_index: Any, label_smoothing: Any) -> Loss:
    """Checks the settings."""
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise ArgumentError(f"reduction is {reduction!r}; it must be 'mean', 'sum' or 'none'")
    if type(ignored := setting(ignore_index)) is not int:
        raise ArgumentTypeError(f"ignore_index is {ignore_index!r}; it must be an integer")
    if axis is None and len(shape := getattr(logits, "shape", ())) > 2:
        raise ArgumentError(f"logits has shape {tuple(shape)}; say with axis= which axis has the classes")
    if isinstance(axis, tuple | list):
        raise ArgumentTypeError(f"axis is {axis!r}; it must be one integer")
    return Loss(
        -1 if axis is None else axis, reduction, ignored, real(label_smoothing, "label_smoothing", 0, 1) or None
    )


def cross_entropy_forward(
    logits: Any,
    target: Any,
    settings: Loss,
    saves: bool = False,
    out: Any = None,
    kernel: Any = None,
    dtype: Any = None,
) -> tuple[Any, ...]:
    """The loss, in `dtype`. If it `saves`, then also the backward function's `top`, `log_total` and `count` or None."""
    axis, reduction, ignore_index, smoothing = settings
    view = lone_view(logits, "logits")
    if not view.shape:
        raise ArgumentError("logits has no axes; it needs one of classes")
    (classes,) = axes_named(axis, len(view.shape), "logits")
    rows = view.shape[:classes] + view.shape[classes + 1 :]
    if (shape := tuple(getattr(target, "shape", rows))) != rows:
        raise ArgumentError(f"target has shape {shape}; for logits of shape {view.shape} it must be {rows}")
    if view.device.kind == "cpu":
        require_indices(target, "target", view.shape[classes], ignore_index)
    inputs, outputs = (logits, target, ignore_index, smoothing), 3 if saves else 1
    if reduction == "none":
        losses = over_rows(
            "cross_entropy", inputs, axis, keepdims=False, dtype=dtype, outputs=outputs, out=out, kernel=kernel
        )
        return (*losses, None) if saves else (losses,)
    wide = working(view.dtype) if view.dtype.is_float else None
    each = None if out is None or wide is None else intermediate(rows, wide, (logits, target), out)
    losses = over_rows(
        "cross_entropy", inputs, axis, keepdims=False, dtype=wide, outputs=outputs, out=each, kernel=kernel
    )
    losses, *saved = losses if saves else (losses,)
    counted = losses, target, ignore_index
    dtype = (dtype or view.dtype) if out is None else None
    loss = over_rows(f"{reduction}_loss", counted, None, keepdims=False, dtype=dtype, outputs=1 + saves, out=out)
    return (loss[0], *saved, loss[1] if reduction == "mean" else None) if saves else (loss,)


def cross_entropy_backward(
    grad: Any, logits: Any, target: Any, settings: Loss, top: Any, log_total: Any, count: Any
) -> Any:
    """The gradient of the logits."""
    inputs = logits, target, settings.ignore_index, settings.smoothing, top, log_total, grad, count
    return over_rows("cross_entropy_backward", inputs, settings.axis)


def require_indices(indices: Any, name: str, size: int, ignore_index: int | None = None) -> None:
    """Refuses an array on the host that holds an index outside `size`."""
    view = lone_view(indices, name)
    if not view.dtype.is_integer:
        raise ArgumentTypeError(f"{name} is {view.dtype}; it must hold integers")
    count = math.prod(view.shape)
    first = over_rows("first_outside", (indices, size, ignore_index), None, dtype="int32" if count < 2**31 else None)
    if (first := first.item()) < count:
        raise ArgumentError(f"{name} has an index outside 0 to {size - 1}, at position {first} in row-major order")
