"""The gradients of a dense matmul's operands and bias."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.arrays.dtypes import DType
from tilewright.arrays.frameworks.base import Framework
from tilewright.ops.arrays import Array, Arrays, dtype_of
from tilewright.ops.operator import Backward
from tilewright.ops.pointwise.gradient import sum_into
from tilewright.ops.pointwise.gradient_launches import rows_are_even
from tilewright.ops.pointwise.writes import dense_copy

Matmul = Callable[..., Array]


def operand_gradients(
    matmul: Matmul, backward: Backward[Any], gradient: Array, dtype: DType, is_linear: bool
) -> Arrays:
    """Returns the gradients of both operands and of any bias. Each operand is saved if the other's is wanted."""
    wanted, _, (a, b), _, settings, framework = backward
    found: list[Array] = [x and x.make(framework, gradient) for x in wanted[: 2 + settings.has_bias]]
    to_a, to_b, *to_bias = found
    if to_bias and to_bias[0] is not None:
        sum_into(to_bias[0], gradient)
    if to_a is None and to_b is None:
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
    if not rows_are_even(framework, x, first):
        x = dense_copy(framework, x, dtype_of(x))
    return framework.reshaped(x, (*x.shape[:first], math.prod(x.shape[first:-1]), x.shape[-1]))
