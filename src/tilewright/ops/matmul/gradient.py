"""The gradient of `matmul` and `linear`, with their bias and their named activations."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.arrays.dtypes import DType, bfloat16, float16, float32, promote
from tilewright.arrays.frameworks.base import Framework
from tilewright.kernels.gemm.epilogue import ACTIVATIONS, Fusion, gating_of
from tilewright.lang.conversions import working
from tilewright.lang.math import gelu_slope, gelu_tanh_slope, maximum, silu, silu_slope
from tilewright.lang.parameters import Fixed
from tilewright.lang.values import where
from tilewright.ops.arrays import Array, Arrays, dtype_of
from tilewright.ops.operator import Backward
from tilewright.ops.pointwise.elementwise import ElementwiseFunction, elementwise
from tilewright.ops.pointwise.writes import copy_, dense_copy
from tilewright.ops.rows import reductions

Matmul = Callable[..., Array]


def vjp(matmul: Matmul, backward: Backward[Any], activation: str | None, is_linear: bool) -> Arrays:
    """Returns the gradients of both operands and of the bias. Each operand is saved if the other's is wanted."""
    wanted, (gradient,), (a, b, *kept), _, _, framework = backward
    operand = wanted[0] or wanted[1]
    dtype = _operand_dtype(operand.dtype, dtype_of(gradient)) if operand else dtype_of(gradient)
    if activation is not None:
        gradient = _before_activation(framework, activation, gradient, kept, dtype)
    found: list[Array] = [x and x.make(framework, gradient) for x in wanted]
    to_a, to_b, to_bias = (*found, None)[:3]
    if to_bias is not None:
        _sum_into(to_bias, gradient)
    if not operand:
        return found

    a_is_vector, b_is_vector = (to_a if a is None else a).ndim == 1, (to_b if b is None else b).ndim == 1
    # The gradient of a sum is broadcast, and so has no contiguous axis.
    if dtype_of(gradient) is not dtype or 1 not in framework.strides(gradient)[-2:]:
        gradient = dense_copy(framework, gradient, dtype)
    a, b = (x if x is None or dtype_of(x) is dtype else dense_copy(framework, x, dtype) for x in (a, b))
    if b_is_vector:
        gradient, b, to_b = (None if x is None else x[..., None] for x in (gradient, b, to_b))
    elif is_linear:
        b, to_b = (None if x is None else x.mT for x in (b, to_b))
    if a_is_vector:
        gradient, a, to_a = (None if x is None else x[..., None, :] for x in (gradient, a, to_a))
    if to_a is not None:
        _contract_into(matmul, framework, to_a, gradient.mT, b.mT)
    if to_b is not None:
        _contract_into(matmul, framework, to_b, a, gradient)
    return found


def _operand_dtype(operands: DType, gradient: DType) -> DType:
    """Returns the dtype that the backward matmuls take: that of the operands, unless it lacks the gradient's range."""
    if (operands, gradient) == (bfloat16, float32):  # These have the same exponents.
        return operands
    return operands if gradient in (operands, float16) else promote(operands, gradient)


def _contract_into(matmul: Matmul, framework: Framework, out: Array, left: Array, right: Array) -> None:
    """Writes `left.mT @ right`. The batch axes that `out` lacks join K, and so are summed over too."""
    rank = max(left.ndim, right.ndim)
    if rank > 2:
        out, left, right = (x[(None,) * (rank - x.ndim)] for x in (out, left, right))
        summed = [axis for axis in range(rank - 2) if out.shape[axis] == 1 != left.shape[axis] * right.shape[axis]]
        if summed:
            out = out[tuple(0 if axis in summed else slice(None) for axis in range(rank - 2))]
            left, right = _stacked(framework, left, summed), _stacked(framework, right, summed)
    if framework.strides(out)[-1] != 1:
        out, left, right = out.mT, right, left
    matmul(left.mT, right, out=out, out_dtype=out.dtype)


def _stacked(framework: Framework, x: Array, axes: Sequence[int]) -> Array:
    """Stacks the matrices along `axes` into taller ones. The result is a view if the strides allow."""
    others = [axis for axis in range(x.ndim - 2) if axis not in axes]
    x, first = framework.permuted(x, (*others, *axes, x.ndim - 2, x.ndim - 1)), len(others)
    sizes, strides = x.shape[first:-1], framework.strides(x)[first:-1]
    steps = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size != 1]
    if not all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(steps)):
        x = dense_copy(framework, x, dtype_of(x))
    return framework.reshaped(x, (*x.shape[:first], math.prod(sizes), x.shape[-1]))


def _sum_into(out: Array, x: Array) -> None:
    """Sums `x` over the axes along which `out` broadcasts to it."""
    out = out[(None,) * (x.ndim - out.ndim)]
    if axes := tuple(axis for axis in range(x.ndim) if out.shape[axis] != x.shape[axis]):
        reductions.sum(x, axes, keepdims=True, out=out)
    else:
        copy_(out, x)


# The activations


def with_preactivations(accumulator: Any) -> None:
    """As the epilogue of a matmul, asks for the activation's inputs as further results."""


def keeping_preactivations(fusion: Fusion, activation: Any) -> Fusion:
    """Returns the fusion that `with_preactivations` asks for."""
    gating = fusion.gating

    def function(accumulator: Any, *biases: Any) -> Any:
        parts = gating.parts(accumulator)
        if biases:
            parts = [x + bias for x, bias in zip(parts, biases, strict=True)]
        return ACTIVATIONS[activation](*parts), *parts

    return fusion._replace(function=Fixed(function, (fusion.has_bias, activation, fusion.key)))


def preactivation_dtypes(operand: DType, result: DType, activation: str | None) -> tuple[DType, ...]:
    """Returns the dtype of each input of the activation that its gradient reads.

    That of ReLU reads the result instead, unless the matmul narrows it, which may round a positive number to zero.
    """
    dtype = result if operand.itemsize == 1 else promote(result, operand)
    if activation is None or (activation == "relu" and dtype is result):
        return ()
    return (dtype,) * gating_of(activation).width


def _before_activation(framework: Framework, activation: str, gradient: Array, kept: Arrays, dtype: DType) -> Array:
    """Returns the gradient of the activation's input, row-major and in `dtype`."""
    if activation != "swiglu":
        return _GRADIENTS[activation](gradient, *kept, out=framework.empty(gradient.shape, dtype, gradient))
    *rows, half = gradient.shape
    whole = framework.empty((*rows, 2 * half), dtype, gradient)
    _GRADIENTS[activation](gradient, *kept, out=(whole[..., :half], whole[..., half:]))
    return whole


def _in_working_dtype(function: Callable[..., Any]) -> ElementwiseFunction:
    def widened(*values: Any) -> Any:
        gradient, x, *up = (value.to(working(value.dtype)) for value in values)
        if values[1].dtype is float16:  # It may have overflowed to -inf, whose slope is 0 and not NaN.
            x = maximum(x, float16.smallest)
        return function(gradient, x, *up)

    return elementwise(widened)


_GRADIENTS = {
    "relu": _in_working_dtype(lambda gradient, result: where(result <= 0, 0, gradient)),
    "gelu": _in_working_dtype(lambda gradient, x: gradient * gelu_slope(x)),
    "gelu_tanh": _in_working_dtype(lambda gradient, x: gradient * gelu_tanh_slope(x)),
    "silu": _in_working_dtype(lambda gradient, x: gradient * silu_slope(x)),
    "swiglu": _in_working_dtype(lambda gradient, gate, up: (gradient * up * silu_slope(gate), gradient * silu(gate))),
}
