"""The launches that `linear_cross_entropy` is made of. Their caller has checked the arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright.arrays.dtypes import float32, int32, int64
from tilewright.arrays.frameworks.base import Framework
from tilewright.arrays.view import Device
from tilewright.kernels.common import ABSENT, ceil_div, supports_pdl
from tilewright.kernels.gemm.grouped.arguments import OuterArguments
from tilewright.kernels.gemm.grouped.row_sums import SUMMED_COLUMNS
from tilewright.kernels.head import compaction, embedding, exponentials, loss
from tilewright.kernels.head.compaction import THREADS
from tilewright.kernels.head.matmul import LeadingRowsArguments
from tilewright.lang.parameters import ANY, Fixed, Spec, TensorSpec
from tilewright.lang.threads import WARP_SIZE
from tilewright.ops.arrays import Array, Arrays, dtype_of
from tilewright.ops.matmul.ragged import RaggedMatmul
from tilewright.ops.operator import Operator, Request
from tilewright.ops.rows.base import RowOperator, RowSettings
from tilewright.runtime.call import Call
from tilewright.runtime.compiled import target_of
from tilewright.runtime.kernel import KernelFunction
from tilewright.runtime.plans import Plan
from tilewright.runtime.specs import spec_of

_ELEMENTS_PER_THREAD = 8
_MOST_THREADS = 1 << 24
_MOST_LISTING_THREADS = 32 * THREADS  # Each block reads all the targets.


class Labels(NamedTuple):
    """The rows that have a label, as `compaction.list_labelled` lists them on the device."""

    rows: Array
    places: Array
    classes: Array
    ends: Array
    count: Array


class NoSettings(NamedTuple):
    pass


class Step(Operator[NoSettings]):
    """Launches one kernel on given outputs. `threads` says how many a call needs, given its values' views."""

    Settings = NoSettings

    def __init__(self, function: KernelFunction, inputs: Sequence[str], threads: Callable[..., int]) -> None:
        super().__init__(function.__wrapped__.__name__)
        self._function, self._names, self._threads = function, inputs, threads

    def plan(self, call: Call, request: Request[NoSettings]) -> Plan:
        if call.is_dry:
            return Plan()
        target = target_of(call.device)
        pdl = supports_pdl(target)
        arguments = [Fixed(pdl, pdl), *(ABSENT if x is None else x for x in call.items)]
        compiled = self._function.specialized(tuple(map(_spec, arguments)), (THREADS, 1, 1), (1, 1, 1), target)
        return compiled.plan(arguments, (ceil_div(self._threads(call.items), THREADS), 1, 1), call.device)

    def input_names(self, settings: NoSettings, count: int) -> Sequence[str]:
        return self._names


def _spec(argument: Any) -> Spec:
    """Only rows of floats are read as vectors. Nothing is assumed of the rest, so no number of rows compiles anew."""
    spec = spec_of(argument)
    if not isinstance(spec, TensorSpec) or (spec.aligned_rows and spec.dtype.is_float and len(spec.strides) > 1):
        return spec
    return TensorSpec(spec.dtype, (ANY,) * len(spec.strides), False, False, spec.wide)


_LIST_LABELLED = Step(
    compaction.list_labelled,
    ("target", "ignore_index", "chunk_rows"),
    lambda views: min(math.prod(views[0].shape) or 1, _MOST_LISTING_THREADS),
)
_TAKE_ROWS = Step(
    compaction.take_rows,
    ("x", "index", "scale"),
    lambda views: min(ceil_div(math.prod(views[-1].shape), _ELEMENTS_PER_THREAD), _MOST_THREADS),
)
_ADD_ROWS = Step(
    embedding.add_rows,
    ("rows", "tokens", "order", "ends", "skipped"),
    lambda views: min(ceil_div(math.prod(views[0].shape), _ELEMENTS_PER_THREAD), _MOST_THREADS),
)
_READ_TARGETS = Step(loss.read_targets, ("logits", "count", "classes"), lambda views: views[0].shape[0])
_WRITE_TARGETS = Step(loss.write_targets, ("values", "count", "classes"), lambda views: views[0].shape[0])
_LEADING_ROWS = RaggedMatmul("leading_rows_matmul", LeadingRowsArguments, ("a", "b"))
_SUMMING_ROWS = RaggedMatmul("leading_rows_matmul", LeadingRowsArguments, ("a", "b"), sums_rows=True)
_ADDING_OUTER = RaggedMatmul("grouped_outer", OuterArguments, ("a", "b"), adds=True, tunable=False)
_TARGET_OFFSETS = Step(
    exponentials.target_offsets,
    ("x", "weight", "bias", "count", "classes"),
    lambda views: (views[0].shape[0] or 1) * WARP_SIZE,
)
_FINISH_LOSSES = Step(
    exponentials.finish_losses,
    ("sums", "offsets", "count", "classes", "weights"),
    lambda views: views[0].shape[0] * exponentials.TEAM,
)
_LOSSES, _LOSSES_AND_GRADIENT = RowOperator(loss.LOSSES), RowOperator(loss.LOSSES_AND_GRADIENT)


def device_of(x: Array) -> Device:
    """Returns the device whose kernels run on an array or on a stand-in. It may be the simulator's."""
    return Call((x,), ["x"], None, None).device


def list_labelled(framework: Framework, target: Array, ignore_index: int, chunk_rows: int) -> Labels:
    """Lists the rows that have a label, in chunks of `chunk_rows`. There is always at least one chunk."""
    size = math.prod(target.shape)
    rows, places, classes = (framework.empty((size,), dtype, target) for dtype in (int32, int32, int64))
    ends, count = (framework.empty(shape, int32, target) for shape in ((ceil_div(size, chunk_rows) or 1,), ()))
    outputs = rows, places, classes, ends, count
    _LIST_LABELLED.evaluate((target, ignore_index, chunk_rows), outputs, NoSettings())
    return Labels(*outputs)


def take_rows(out: Array, source: Array, index: Array, scale: Array | None = None) -> Array:
    """Writes `scale` times the rows of `source` that `index` names, and zeros where it names none. Returns `out`."""
    return _TAKE_ROWS.evaluate((source, index, scale), out, NoSettings())


def add_rows(total: Array, rows: Array, tokens: Array, order: Array, ends: Array, skipped: int) -> Array:
    """Adds an embedding's gradient to `total` in place, as `embedding.add_rows` describes. Returns `total`."""
    return _ADD_ROWS.evaluate((rows, tokens, order, ends, skipped), total, NoSettings())


def multiply_rows(
    out: Array, a: Array, b: Array, count: Array, bias: Array | None = None, scale: Array | None = None
) -> None:
    """Writes `(a @ b + bias) * scale` to the first `count[0]` rows of `out`, and leaves the others undefined."""
    inputs = a, b, *(x for x in (bias, scale) if x is not None), count
    settings = bias is not None, None, None, None, False
    _LEADING_ROWS.run(inputs, out, settings, None if scale is None else scaled, None, True)


def add_outer(total: Array, a: Array, b: Array, count: Array, scale: Array) -> None:
    """Adds `a.T @ b * scale`, of the first `count[0]` rows, to the one matrix of `total`."""
    _ADDING_OUTER.run((a, b, scale, count), total, (False, None, None, None, False), scaled, None, True)


def exponential_losses(
    framework: Framework, outputs: Arrays, operands: Arrays, count: Array, classes: Array, weights: Array | None
) -> Array:
    """Writes the first `count[0]` rows of the exponentials, the losses and the factors. Returns `redone`.

    `operands` are x, the weight and any bias. `kernels/head/exponentials.py` has the rest.
    """
    (x, weight, bias), (rows, width) = operands, outputs[0].shape
    offsets, redone = framework.empty((rows,), float32, x), framework.empty((1,), int32, x)
    sums = framework.empty((ceil_div(width, SUMMED_COLUMNS), rows), float32, x).mT  # A warp then writes whole sectors.
    _TARGET_OFFSETS.evaluate((*operands, count, classes), (offsets, redone), NoSettings())
    inputs = x, weight.mT, *([] if bias is None else [bias]), offsets[:, None], count
    settings = bias is not None, None, None, None, False
    _SUMMING_ROWS.run(inputs, (outputs[0], sums), settings, exponentials.exponential, None, True)
    _FINISH_LOSSES.evaluate((sums, offsets, count, classes, weights), (*outputs, redone), NoSettings())
    return redone


def scaled(x: Any, scale: Any) -> Any:
    return x * scale


def row_losses(
    framework: Framework,
    losses: Array,
    logits: Array,
    count: Array,
    classes: Array,
    numbers: tuple[float | None, float | None],
    weights: Array | None,
    differentiates: bool,
) -> None:
    """Writes the losses of the first `count[0]` rows. `numbers` are the label smoothing and the soft cap.

    If it `differentiates`, those rows of `logits` become their gradient, times `weights` and `loss.headroom`.
    """
    before, after = (framework.empty(tuple(losses.shape), dtype_of(losses), losses) for _ in range(2))
    _READ_TARGETS.evaluate((logits, count, classes), before, NoSettings())
    inputs = logits, count, before, *numbers, weights
    if differentiates:
        _LOSSES_AND_GRADIENT.evaluate(inputs, (losses, logits, after), RowSettings(-1, False, None, 3, None))
        _WRITE_TARGETS.evaluate((after, count, classes), logits, NoSettings())
    else:
        _LOSSES.evaluate(inputs, losses, RowSettings(-1, False, None, 1, None))
