"""`softmax`, `log_softmax`, `rms_norm`, `add_rms_norm` and `layer_norm`. `out` may be an input itself.

With `quantize`, a norm's result is a `Quantized` of that format, which the same kernel makes.
"""

from collections.abc import Sequence
from typing import Any

from tilewright.arrays.quant_format import QuantFormat
from tilewright.ops.arrays import Array, Arrays
from tilewright.ops.operator import Backward, Inputs, KernelChoice, register
from tilewright.ops.pointwise.writes import dense_copy, zero_
from tilewright.ops.quantize.conversions import QUANTIZER
from tilewright.ops.rows import reductions
from tilewright.ops.rows.base import Axes, RowOperator, RowSettings, checked_axes, checked_float, over_rows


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
        x, weight, mean, rstd = backward.saved
        gradient, gradient_of_sum = (*backward.gradients, None)[:2]
        found = []
        for term in backward.wanted[: self.terms]:
            if term and gradient is None:
                found.append(dense_copy(backward.framework, gradient_of_sum, term.dtype))
            else:
                inputs = x, gradient, mean, rstd, weight, gradient_of_sum
                found.append(term and over_rows("norm_backward", inputs, -1, dtype=term.dtype))
        return [*found, *self._parameter_gradients(backward)]

    def _parameter_gradients(self, backward: Backward[RowSettings]) -> Arrays:
        """Returns the gradients of the weight and of any bias, which are sums over the rows."""
        (x, _, mean, rstd), gradient, framework = backward.saved, backward.gradients[0], backward.framework
        found = [each and each.make(framework, x) for each in backward.wanted[self.terms :]]
        outputs = tuple(framework.reshaped(each, (-1,)) for each in found if each is not None)
        if not outputs:
            return found
        if gradient is None:
            zero_(*outputs)
            return found
        if x.ndim < 2:
            x, gradient = _with_rank(x, 2), _with_rank(gradient, 2)
            mean, rstd = _with_rank(mean, 1), _with_rank(rstd, 1)
        rows, out = tuple(range(x.ndim - 1)), outputs if len(outputs) > 1 else outputs[0]
        if found[0] is None:
            reductions.sum(gradient, rows, out=out)
        else:
            over_rows("norm_parameters_backward", (x, gradient, mean, rstd), rows, outputs=len(outputs), out=out)
        return found


class AddNorm(Norm):
    """A norm of a sum. That sum is its second result."""

    terms = results = 2
    shares_first_gradient = True


def _with_rank(x: Array | None, rank: int) -> Array | None:
    return None if x is None else x[(None,) * (rank - x.ndim)]


_SOFTMAX = register(Softmax("softmax", widens_like="softmax.int"))
_LOG_SOFTMAX = register(Softmax("log_softmax", widens_like="log_softmax.int"))
_RMS_NORM = register(Norm("rms_norm", widens_like="rms_norm"))
_LAYER_NORM = register(Norm("layer_norm", widens_like="layer_norm"))
_ADD_RMS_NORM = register(AddNorm("add_rms_norm", widens_like="rms_norm"))
