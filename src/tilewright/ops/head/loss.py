"""`linear_cross_entropy`, its checks and its gradient."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from tilewright.arrays.dtypes import as_dtype, float16, float32, float64, int32, uint32
from tilewright.arrays.frameworks.base import Framework
from tilewright.arrays.frameworks.foreign import FOREIGN
from tilewright.arrays.quantized import REAL_DTYPES
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.kernels.head.loss import headroom
from tilewright.lang.conversions import working
from tilewright.lang.math import isfinite, maximum
from tilewright.lang.values import where
from tilewright.ops.arrays import Array, Arrays, dtype_of
from tilewright.ops.head.chunks import Chunk, Head, Numbers, Sizes, Sums, gradients_of
from tilewright.ops.head.steps import take_rows
from tilewright.ops.operator import Backward, Composite, Inputs, Size, UserFunction, register
from tilewright.ops.pointwise.elementwise import elementwise
from tilewright.ops.rows.base import checked_float, over_rows
from tilewright.ops.rows.losses import checked_loss_settings, require_indices
from tilewright.runtime.call import Allocation, Call, array_at
from tilewright.runtime.specs import NARROW_LIMIT

_SOFTCAPS = 2.0**-126, 2.0**126  # Float32 holds these, and their reciprocals.
_EXPONENT_BITS = 0x7F800000


def linear_cross_entropy(
    x: Any,
    weight: Any,
    target: Any,
    *,
    bias: Any = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Any:
    """`cross_entropy(x @ weight.T + bias, target)` in float32, with only a chunk of the logits in memory at a time.

    Rows whose target is `ignore_index` cost no work, and what `x` holds there has no effect.

    Args:
        x, weight: (..., D) and (V, D), of one float dtype. For float64 the result is float64 too.
        target: Integers, with the shape of `x` less its last axis. One that is out of range is refused on the host,
            and makes its loss NaN on a GPU.
        bias: (V,).
        reduction: "mean" over the targets that are not ignored, "sum", or "none" for each one's loss.
        label_smoothing: The share of the probability that is spread over all classes.
        softcap: Each logit `z` becomes `softcap * tanh(z / softcap)`.
    """
    cap = None if softcap is None else checked_float(softcap, "softcap", *_SOFTCAPS)
    settings = *checked_loss_settings(reduction, ignore_index, label_smoothing), cap, True, True, bias is not None
    return _LINEAR_CROSS_ENTROPY.run((x, weight, bias, target), None, settings)


class HeadSettings(NamedTuple):
    reduction: str
    ignore_index: Size
    smoothing: float | None
    softcap: float | None
    needs_x: bool  # The last three say which gradients the forward pass prepares, if it is training.
    needs_weight: bool
    needs_bias: bool

    @property
    def numbers(self) -> Numbers:
        return self.smoothing, self.softcap

    @property
    def needed(self) -> tuple[bool, bool, bool]:
        return self.needs_x, self.needs_weight, self.needs_bias


class Prepared(NamedTuple):
    """What a forward pass leaves for the backward pass, as arrays or as their descriptions."""

    rows: Any = None
    places: Any = None
    count: Any = None
    logits: Any = None  # These have become their gradient.
    listed_x: Any = None
    factors: Any = None
    sum_x: Any = None
    sum_weight: Any = None
    sum_bias: Any = None


class LinearCrossEntropy(Composite[HeadSettings]):
    """Training takes one of three paths.

    - A call of one chunk keeps the logits' gradient. The backward pass multiplies it by each operand.
    - A mean or a sum of several chunks multiplies each in the forward pass. The backward pass scales the sums.
    - Without a reduction each row has a weight that only the backward pass knows. With several chunks that pass
      computes the logits again. So it does in float16, which lacks the range for `x` times those weights.

    No backward pass changes what was kept, so it can be repeated.
    """

    inputs: ClassVar = {"x": Array, "weight": Array, "bias": Array | None, "target": Array}
    Settings = HeadSettings
    writes_own_arrays = True  # So a library whose arrays are immutable must run it on placeholders.

    def evaluate(self, inputs: Inputs, out: Any, settings: HeadSettings, function: UserFunction = None) -> Any:
        return self.forward(inputs, HeadSettings(*settings), False)[0]

    def for_gradients(self, settings: HeadSettings, needed: Sequence[bool]) -> HeadSettings:
        return settings._replace(needs_x=needed[0], needs_weight=needed[1], needs_bias=needed[2])

    def lowered_inputs(self, settings: HeadSettings) -> int:
        return 3

    def infer(self, inputs: Inputs, settings: HeadSettings, training: bool) -> Sequence[Allocation]:
        sizes = _checked_sizes(*inputs)
        loss = Allocation(inputs[3].shape if settings.reduction == "none" else (), working(sizes.dtype))
        return [loss, *(x for x in _described(sizes, settings) if training and x is not None)]

    def forward(self, inputs: Inputs, settings: HeadSettings, training: bool) -> Arrays:
        framework, sizes = _checked_call(inputs, settings.ignore_index)
        described = _described(sizes, settings) if training else Prepared()
        prepares, target = described.places is not None, inputs[3]
        head = Head(framework, inputs, sizes, settings.ignore_index, prepares and settings.needs_weight)
        places, count = head.labels.places, head.labels.count

        sums = Sums(framework, described[-3:], inputs[1])
        scale = _scale(1.0, count, sizes, settings) if any(described[-3:]) else None
        for chunk in head.chunks(settings.numbers, prepares):
            if scale is not None:
                sums.add(chunk, scale)

        loss = framework.empty(tuple(target.shape), working(sizes.dtype), target)
        take_rows(loss[..., None], head.losses[:, None], places)
        if settings.reduction != "none":
            loss = over_rows(f"{settings.reduction}_loss", (loss, target, settings.ignore_index), None, keepdims=False)
        prepared = Prepared(head.labels.rows, places, count, head.logits, head.listed_x, chunk.factors, *sums.totals)
        return loss, *(x for x, is_kept in zip(prepared, described, strict=True) if is_kept)

    def save(self, needed: Sequence[bool], inputs: Inputs, outputs: Arrays, settings: HeadSettings) -> Arrays:
        arrays = iter(outputs[1:])
        prepared = Prepared(*(x and next(arrays) for x in _described(_sizes(*inputs[:2]), settings)))
        if prepared.places is None:
            return *inputs, *prepared
        return None, None if prepared.logits is None else inputs[1], None, None, *prepared

    def vjp(self, backward: Backward[HeadSettings]) -> Arrays:
        wanted, (gradient,), saved, _, settings, framework = backward
        inputs, weight, prepared = saved[:4], saved[1], Prepared(*saved[4:])
        if prepared.places is None:
            return *_recomputed(framework, wanted, gradient, inputs, settings), None
        if (logits := prepared.logits) is None:
            return *gradients_of(framework, prepared[-3:], wanted, prepared.places, gradient), None
        sizes = _sizes(logits, weight)
        sums = Sums(framework, sizes.sums(wanted, sizes.dtype, sizes.dtype), weight)
        chunk = Chunk(0, prepared.count[None], prepared.listed_x, logits[:, : sizes.classes], prepared.factors)
        factors = None if prepared.rows is None else _listed(framework, gradient, prepared.rows)
        scale = _scale(gradient if factors is None else 1.0, prepared.count, sizes, settings)
        sums.add(chunk, scale, factors)
        return *gradients_of(framework, sums.totals, wanted, prepared.places), None


_LINEAR_CROSS_ENTROPY = register(LinearCrossEntropy("linear_cross_entropy"))


def _described(sizes: Sizes, settings: HeadSettings) -> Prepared:
    """Describes what a forward pass that is training prepares."""
    indices, dtype, is_reduced = Allocation((sizes.rows,), int32), sizes.dtype, settings.reduction != "none"
    if (is_reduced or dtype is not float16) and sizes.fits_one_chunk(settings.needs_weight):
        logits, listed_x = (Allocation((sizes.rows, width), dtype) for width in (sizes.padded_classes, sizes.features))
        rows, count = None if is_reduced else indices, Allocation((), int32)
        factors = Allocation((sizes.rows, 1), float32) if sizes.has_factors(settings.numbers) else None
        return Prepared(rows, indices, count, logits, listed_x if settings.needs_weight else None, factors)
    if not is_reduced:
        return Prepared()
    dx = float32 if dtype is float16 else dtype  # Float16 would underflow before a loss scale could lift it.
    return Prepared(None, indices, None, None, None, None, *sizes.sums(settings.needed, dx, working(dtype)))


def _recomputed(
    framework: Framework, wanted: Sequence[Allocation | None], gradient: Array, inputs: Arrays, settings: HeadSettings
) -> Arrays:
    """Returns the gradients of the rows' losses, each weighted by its element of `gradient`."""
    sizes, sums_weight = _sizes(*inputs[:2]), wanted[1] is not None
    head, wide = Head(framework, inputs, sizes, settings.ignore_index, sums_weight), working(sizes.dtype)
    weights, unit = _listed(framework, gradient, head.labels.rows)[:, 0], 1.0
    if sizes.dtype is float16 and sizes.rows:  # The weights are brought below 2, and the epilogues undo that.
        unit = over_rows("amax", (_power_of_two(weights),), None, keepdims=False)
        weights = _quotient(weights, unit)
    scale = _scale(unit, head.labels.count, sizes, settings)
    dw = sizes.dtype if sizes.fits_one_chunk(sums_weight) else wide
    sums = Sums(framework, sizes.sums(wanted, sizes.dtype, dw), inputs[1])
    for chunk in head.chunks(settings.numbers, True, weights):
        sums.add(chunk, scale)
    places = head.labels.places
    del head, chunk  # The logits are freed before the gradients are allocated.
    return gradients_of(framework, sums.totals, wanted, places)


def _listed(framework: Framework, gradient: Array, rows: Array) -> Array:
    """Returns the gradients of the listed rows' losses, as a column."""
    return take_rows(framework.empty((rows.shape[0], 1), dtype_of(gradient), gradient), gradient[..., None], rows)


def _scale(gradient: Array | float, count: Array, sizes: Sizes, settings: HeadSettings) -> Array:
    """Returns the factor of the gradients' matmuls, as a 0-d array. It is 0 if no row has a label."""
    return _share(gradient, count, settings.reduction == "mean", headroom(sizes.dtype), out_dtype=working(sizes.dtype))


@elementwise
def _share(gradient: Any, count: Any, averages: Any, stored_with: Any) -> Any:
    return where(count > 0, gradient / where(averages, count, 1).to(float64) / stored_with, 0)


@elementwise
def _power_of_two(x: Any) -> Any:
    """Rounds a magnitude down to a power of two. One that is tiny or not finite counts as a tiny one."""
    return maximum(where(isfinite(x), (x.bitcast(uint32) & _EXPONENT_BITS).bitcast(float32), 0), 2.0**-100)


_quotient = elementwise(lambda x, unit: x / unit)


# The checks


def _sizes(x: Any, weight: Any) -> Sizes:
    return Sizes(math.prod(x.shape[:-1]), weight.shape[0], weight.shape[1], as_dtype(x.dtype))


def _checked_sizes(x: Any, weight: Any, bias: Any, target: Any) -> Sizes:
    """Checks the shapes and dtypes of views, or of what `infer` sees."""
    if x.dtype not in REAL_DTYPES:
        raise ArgumentTypeError(f"x is {x.dtype}; it must be one of {', '.join(map(str, REAL_DTYPES))}")
    if weight.dtype is not x.dtype:
        raise ArgumentTypeError(f"x is {x.dtype} and weight is {weight.dtype}; they must have one dtype")
    if bias is not None and bias.dtype not in REAL_DTYPES:
        raise ArgumentTypeError(f"bias is {bias.dtype}; it must be one of {', '.join(map(str, REAL_DTYPES))}")
    if not target.dtype.is_integer:
        raise ArgumentTypeError(f"target is {target.dtype}; it must hold integers")
    if not x.shape or len(weight.shape) != 2 or x.shape[-1] != weight.shape[1]:
        raise ArgumentError(f"x has shape {x.shape} and weight {weight.shape}; they must be (..., D) and (V, D)")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ArgumentError(
            f"bias has shape {bias.shape}; for weight of shape {weight.shape} it must be {weight.shape[:1]}"
        )
    if target.shape != x.shape[:-1]:
        raise ArgumentError(f"target has shape {target.shape}; for x of shape {x.shape} it must be {x.shape[:-1]}")
    return _sizes(x, weight)


def _checked_call(inputs: Inputs, ignore_index: int) -> tuple[Framework, Sizes]:
    """Checks the arrays of a call, and on the host its targets."""
    call = Call(inputs, list(LinearCrossEntropy.inputs), None, None)
    views = [None if slot == 2 and x is None else array_at(call, slot) for slot, x in enumerate(inputs)]
    sizes = _checked_sizes(*views)
    if call.framework is FOREIGN:
        raise ArgumentTypeError(f"x is of type {type(inputs[0]).__name__}, whose library cannot allocate the logits")
    if not sizes.classes:
        raise ArgumentError(f"weight has shape {(0, sizes.features)}; it needs a row for at least one class")
    if sizes.rows >= NARROW_LIMIT:
        raise ArgumentError(f"x has {sizes.rows} rows; the limit is {NARROW_LIMIT - 1}")
    if call.place.kind == "cpu":
        require_indices(inputs[3], "target", sizes.classes, ignore_index)
    return call.framework, sizes
