"""`softmax`, `log_softmax`, `rms_norm`, `add_rms_norm` and `layer_norm`. `out` may be an input itself.

With `quantize`, a norm's result is a `Quantized` of that format, which the same kernel makes.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from tilewright.arrays.dtypes import DType
from tilewright.arrays.frameworks.base import Framework
from tilewright.arrays.quant_format import QuantFormat
from tilewright.kernels.reduce.arguments import SIGNATURES
from tilewright.ops.arrays import Array, Arrays
from tilewright.ops.operator import Backward, Inputs, KernelChoice, Operator, Request, register
from tilewright.ops.pointwise.writes import dense_copy, zero_
from tilewright.ops.quantize.conversions import QUANTIZER
from tilewright.ops.rows.base import Axes, RowOperator, RowSettings, checked_axes, checked_float, over_rows
from tilewright.ops.rows.steps import plan_norm_backward
from tilewright.runtime.call import Call
from tilewright.runtime.plans import Plan


def softmax(x: Any, axis: Axes = -1, *, out_dtype: Any = None, out: Any = None, kernel: KernelChoice = None) -> Any:
    """`exp(x)` over its sum along `axis`."""
    return _SOFTMAX.run((x,), out, (checked_axes(axis), None, out_dtype, 1, kernel))


def log_softmax(x: Any, axis: Axes = -1, *, out_dtype: Any = None, out: Any = None, kernel: KernelChoice = None) -> Any:
    """The logarithm of `softmax`."""
    return _LOG_SOFTMAX.run((x,), out, (checked_axes(axis), None, out_dtype, 1, kernel))


def rms_norm(
    x: Any,
    weight: Any = None,
    *,
    eps: float = 1e-6,
    out_dtype: Any = None,
    quantize: QuantFormat | None = None,
    out: Any = None,
    kernel: KernelChoice = None,
) -> Any:
    """`x / sqrt(mean(x * x) + eps) * weight` along the last axis."""
    return _norm(_RMS_NORM, (x, weight, checked_float(eps, "eps")), out_dtype, quantize, out, kernel)


def add_rms_norm(
    x: Any,
    residual: Any,
    weight: Any = None,
    *,
    eps: float = 1e-6,
    out_dtype: Any = None,
    quantize: QuantFormat | None = None,
    out: Any = None,
    kernel: KernelChoice = None,
) -> Any:
    """`rms_norm(x + residual, weight)` and that sum, which has the wider dtype of the two. `out` is such a pair."""
    return _norm(_ADD_RMS_NORM, (x, residual, weight, checked_float(eps, "eps")), out_dtype, quantize, out, kernel)


def layer_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    out_dtype: Any = None,
    quantize: QuantFormat | None = None,
    out: Any = None,
    kernel: KernelChoice = None,
) -> Any:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` along the last axis."""
    return _norm(_LAYER_NORM, (x, weight, bias, checked_float(eps, "eps")), out_dtype, quantize, out, kernel)


def _norm(norm: "Norm", inputs: Inputs, out_dtype: Any, fmt: QuantFormat | None, out: Any, kernel: KernelChoice) -> Any:
    if fmt is not None:
        return QUANTIZER.run(inputs, out, (norm.name, fmt, None, out_dtype, kernel))
    return norm.run(inputs, out, (-1, None, out_dtype, norm.results, kernel))


class Softmax(RowOperator):
    """A softmax or its logarithm. The backward pass reads only the result."""

    def save(self, needed: Sequence[bool], inputs: Inputs, outputs: Arrays, settings: RowSettings) -> Arrays:
        return outputs

    def vjp(self, backward: Backward[RowSettings]) -> Arrays:
        inputs, axis = (*backward.saved, *backward.gradients), backward.settings.axis
        return [x and over_rows(f"{self.name}_backward", inputs, axis, dtype=x.dtype) for x in backward.wanted]


class Norm(RowOperator):
    """A norm along the last axis. It saves what was normalized, the weight, the mean or None, and `rstd`."""

    terms = 1  # The first inputs, which are added up and then normalized.

    def save(self, needed: Sequence[bool], inputs: Inputs, outputs: Arrays, settings: RowSettings) -> Arrays:
        named = dict(zip(self.signature.outputs, outputs, strict=True))
        return named.get("summed", inputs[0]), inputs[self.terms], named.get("mean"), named["rstd"]

    def vjp(self, backward: Backward[RowSettings]) -> Arrays:
        (x, weight, mean, rstd), wanted, framework = backward.saved, backward.wanted, backward.framework
        gradient, gradient_of_sum = (*backward.gradients, None)[:2]
        terms, parameters = wanted[: self.terms], wanted[self.terms :]
        if gradient is None:
            copies = [term and dense_copy(framework, gradient_of_sum, term.dtype) for term in terms]
            return [*copies, *(each and zero_(each.make(framework, x)) for each in parameters)]
        out, twin = [*(term.dtype for term in terms if term), None, None][:2]
        settings = out, twin, None, *[*(each and each.dtype for each in parameters), None][:2]
        found = iter(norm_gradients((x, gradient, mean, rstd, weight, gradient_of_sum, None, None), settings))
        return [each and _with_shape(framework, next(found), each.shape) for each in wanted]


class AddNorm(Norm):
    """A norm of a sum. That sum is its second result."""

    terms = results = 2
    shares_first_gradient = True


class GradientDtypes(NamedTuple):
    """The dtype of each output of "norm_gradients", or None for one that is not wanted."""

    out: DType | None
    twin: DType | None
    normed: DType | None
    of_weight: DType | None
    of_bias: DType | None


class NormBackward(Operator[GradientDtypes]):
    """Gives the gradients of a norm along the last axis. Those of the parameters are sums over the rows."""

    inputs: ClassVar = dict.fromkeys(SIGNATURES["norm_gradients"].inputs, Array | None)
    Settings = GradientDtypes

    def plan(self, call: Call, request: Request[GradientDtypes]) -> Plan:
        inputs = call.items[:-1]
        shape = inputs[0].shape
        pairs = zip((shape, shape, shape, shape[-1:], shape[-1:]), request.settings, strict=True)
        outputs = [None if dtype is None else call.allocate(sizes, dtype) for sizes, dtype in pairs]
        return plan_norm_backward(call, len(shape[:-1]), inputs, outputs)


def norm_gradients(inputs: Inputs, dtypes: tuple[DType | None, ...]) -> tuple[Array, ...]:
    """Takes the inputs of "norm_gradients" and the fields of `GradientDtypes`, and returns the wanted outputs."""
    made = _NORM_BACKWARD.run(inputs, None, dtypes, None, None, True)
    return made if type(made) is tuple else (made,)


def _with_shape(framework: Framework, x: Array, shape: tuple[int, ...]) -> Array:
    """A parameter may have all the axes of the input."""
    return x if x.ndim == len(shape) else framework.reshaped(x, shape)


_NORM_BACKWARD = NormBackward("norm_backward")
_SOFTMAX = register(Softmax("softmax", widens_like="softmax.int"))
_LOG_SOFTMAX = register(Softmax("log_softmax", widens_like="log_softmax.int"))
_RMS_NORM = register(Norm("rms_norm", widens_like="rms_norm"))
_LAYER_NORM = register(Norm("layer_norm", widens_like="layer_norm"))
_ADD_RMS_NORM = register(AddNorm("add_rms_norm", widens_like="rms_norm"))
