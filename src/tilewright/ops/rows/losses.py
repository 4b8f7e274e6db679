"""`cross_entropy`."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from tilewright.arrays.dtypes import as_dtype
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.catalog.arguments.axes import axes_named
from tilewright.kernels.reduce.arguments import reduced_shape
from tilewright.lang.conversions import working
from tilewright.ops.arrays import Array, Arrays, DTypeLike, intermediate
from tilewright.ops.operator import Backward, Composite, Inputs, KernelChoice, Size, UserFunction, register
from tilewright.ops.rows.base import checked_axes, checked_float, over_rows, python_number
from tilewright.runtime.call import Allocation, lone_view

_REDUCTIONS = ("mean", "sum", "none")


def cross_entropy(
    logits: Any,
    target: Any,
    *,
    axis: int | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    out_dtype: Any = None,
    out: Any = None,
    kernel: KernelChoice = None,
) -> Any:
    """The loss of `logits` against the classes in `target`, from one read.

    Args:
        target: Integers, with the shape of `logits` less `axis`. One that is out of range is refused on the host, and
            makes its loss NaN on a GPU.
        axis: The axis of classes. It is the last for one or two axes, and must be given for more.
        reduction: "mean" over the targets that are not ignored, "sum", or "none" for each one's loss.
        ignore_index: A target whose loss is 0.
        label_smoothing: The share of the probability that is spread over all classes.
        out_dtype: The dtype of the loss, by default that of `logits`. The gradient always has theirs.
    """
    classes = checked_axes(axis)
    checked = checked_loss_settings(reduction, ignore_index, label_smoothing)
    if classes is None and len(shape := getattr(logits, "shape", ())) > 2:
        raise ArgumentError(f"logits has shape {tuple(shape)}; say with axis= which axis has the classes")
    if isinstance(classes, tuple):
        raise ArgumentTypeError(f"axis is {classes!r}; it must be one integer")
    return _CROSS_ENTROPY.run((logits, target), out, (-1 if classes is None else classes, *checked, out_dtype, kernel))


def checked_loss_settings(reduction: Any, ignore_index: Any, label_smoothing: Any) -> tuple[str, int, float | None]:
    """Returns the three in Python's own types, with None for no smoothing."""
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise ArgumentError(f"reduction is {reduction!r}; it must be 'mean', 'sum' or 'none'")
    if type(ignored := ignore_index if type(ignore_index) is int else python_number(ignore_index)) is not int:
        raise ArgumentTypeError(f"ignore_index is {ignore_index!r}; it must be an integer")
    return reduction, ignored, checked_float(label_smoothing, "label_smoothing", 0, 1) or None


class LossSettings(NamedTuple):
    axis: int
    reduction: str
    ignore_index: Size
    smoothing: float | None
    out_dtype: DTypeLike
    kernel: KernelChoice


class CrossEntropy(Composite[LossSettings]):
    """One kernel computes the loss of each row, and a second reduces those.

    For the backward pass it also gives each row's `top` and `log_total`, and for a mean the `count` of targets.
    """

    inputs: ClassVar = {"logits": Array, "target": Array | None}
    Settings = LossSettings
    widens_like = "nll_loss"

    def evaluate(self, inputs: Inputs, out: Any, settings: LossSettings, function: UserFunction = None) -> Any:
        return _loss(inputs, out, settings, False)[0]

    def forward(self, inputs: Inputs, settings: LossSettings, training: bool) -> Arrays:
        return _loss(inputs, None, settings, training)

    def infer(self, inputs: Inputs, settings: LossSettings, training: bool) -> Sequence[Allocation]:
        logits = inputs[0]
        rows = reduced_shape(logits.shape, settings.axis, False)
        dtype = logits.dtype if settings.out_dtype is None else as_dtype(settings.out_dtype, "out_dtype")
        loss = Allocation(rows if settings.reduction == "none" else (), dtype)
        statistics = [rows, rows, ()] if settings.reduction == "mean" else [rows, rows]
        return [loss, *(Allocation(shape, working(logits.dtype)) for shape in statistics if training)]

    def save(self, needed: Sequence[bool], inputs: Inputs, outputs: Arrays, settings: LossSettings) -> Arrays:
        return *inputs, *outputs[1:]

    def vjp(self, backward: Backward[LossSettings]) -> Arrays:
        (logits, target, top, log_total, count), settings = (*backward.saved, None)[:5], backward.settings
        inputs = logits, target, settings.ignore_index, settings.smoothing, top, log_total, *backward.gradients, count
        return over_rows("cross_entropy_backward", inputs, settings.axis), None


_CROSS_ENTROPY = register(CrossEntropy("cross_entropy"))


def _loss(inputs: Inputs, out: Any, settings: LossSettings, training: bool) -> tuple[Array, ...]:
    (logits, target), (axis, reduction, ignore_index, smoothing, dtype, kernel) = inputs, settings
    view, dtype = lone_view(logits, "logits"), None if dtype is None else as_dtype(dtype, "out_dtype")
    if dtype is not None and not dtype.is_float:
        raise ArgumentTypeError(f"out_dtype is {dtype}; a loss needs a float dtype")
    if not view.shape:
        raise ArgumentError("logits has no axes; it needs one of classes")
    (classes,) = axes_named(axis, len(view.shape), "logits")
    rows = view.shape[:classes] + view.shape[classes + 1 :]
    if (shape := tuple(getattr(target, "shape", rows))) != rows:
        raise ArgumentError(f"target has shape {shape}; for logits of shape {view.shape} it must be {rows}")
    if view.device.kind == "cpu":
        require_indices(target, "target", view.shape[classes], ignore_index)

    def row_losses(dtype: DTypeLike, out: Any) -> tuple[Array, ...]:
        inputs, count = (logits, target, ignore_index, smoothing), 3 if training else 1
        made = over_rows(
            "cross_entropy", inputs, axis, keepdims=False, dtype=dtype, outputs=count, out=out, kernel=kernel
        )
        return made if training else (made,)

    if reduction == "none":
        return row_losses(dtype, out)
    wide = working(view.dtype) if view.dtype.is_float else None
    each = None if out is None or wide is None else intermediate(rows, wide, (logits, target), out)
    losses, *statistics = row_losses(wide, each)
    inputs, dtype = (losses, target, ignore_index), (dtype or view.dtype) if out is None else dtype
    made = over_rows(
        f"{reduction}_loss", inputs, None, keepdims=False, dtype=dtype, outputs=2 if training else 1, out=out
    )
    if not training:
        return (made,)
    loss, count = made
    return (loss, *statistics, count) if reduction == "mean" else (loss, *statistics)


def require_indices(indices: Array, name: str, size: int, ignore_index: int | None = None) -> None:
    """Refuses an array on the host that holds an index outside `size`."""
    view = lone_view(indices, name)
    if not view.dtype.is_integer:
        raise ArgumentTypeError(f"{name} is {view.dtype}; it must hold integers")
    count = math.prod(view.shape)
    first = over_rows("first_outside", (indices, size, ignore_index), None, dtype="int32" if count < 2**31 else None)
    if (first := first.item()) < count:
        raise ArgumentError(f"{name} has an index outside 0 to {size - 1}, at position {first} in row-major order")
