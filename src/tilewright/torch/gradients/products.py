"""The rules of `matmul` and `linear`."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

import tilewright as tw
from tilewright.base.errors import ArgumentError
from tilewright.ops.products import with_sums
from tilewright.torch.gradients.activations import before_activation, sums_kept
from tilewright.torch.gradients.rule import Rule, Tensor, dense

# A bias that is a number arrives as `offset`.
_SETTINGS = ("Scalar? offset", "str? activation", "ScalarType? out_dtype", "str? kernel")


def _forward(is_linear: bool, a: Tensor, b: Tensor, bias: Tensor, offset: Any, *settings: Any) -> Any:
    activation, out_dtype, kernel, training = settings
    function: Any = tw.linear if is_linear else tw.matmul
    inputs = (a, b, offset if bias is None else bias) if is_linear else (a, b)
    if training and activation and len(dtypes := output_dtypes(a, bias, offset, activation, out_dtype, True)) > 1:
        return function(*inputs, activation=activation, epilogue=with_sums, out_dtype=dtypes, kernel=kernel)
    return (function(*inputs, activation=activation, out_dtype=out_dtype, kernel=kernel),)


def output_dtypes(a: Tensor, bias: Tensor, offset: Any, activation: Any, out_dtype: Any, training: bool) -> Any:
    """Those of a product's result, and of the sums that its backward pass reads."""
    result = out_dtype or a.dtype
    if out_dtype is None and not a.is_floating_point():
        if bias is not None and bias.dtype is torch.float64:
            result = torch.float64
        elif isinstance(offset, (float, torch.SymFloat)) or (bias is not None and bias.is_floating_point()):
            result = torch.float32
        else:
            result = torch.int32 if activation in (None, "relu") else torch.float32
    if not training:
        return (result,)
    sums = result if a.itemsize == 1 else torch.promote_types(result, a.dtype)
    return (result, *[sums] * sums_kept(activation, sums != result))


def fake_product(is_linear: bool, a: Tensor, b: Tensor, bias: Tensor, offset: Any, *settings: Any) -> Sequence[Tensor]:
    """`Rule.fake` of either product."""
    activation, out_dtype, _, training = settings
    right = b.shape[::-1] if is_linear else b.shape
    try:
        batch = torch.broadcast_shapes(a.shape[:-2], right[:-2])
    except RuntimeError:
        shapes = f"a of shape {tuple(a.shape)} by b of shape {tuple(b.shape)}"
        raise ArgumentError(f"cannot multiply {shapes}: their batch axes do not broadcast") from None
    shape = [*batch, *a.shape[-2:-1], *right[1:][-1:]]  # the real call checks the rest
    if activation == "swiglu" and shape:
        shape[-1] //= 2
    return [a.new_empty(shape, dtype=x) for x in output_dtypes(a, bias, offset, activation, out_dtype, training)]


def _save(needed: Sequence[bool], outputs: Sequence[Tensor], a: Tensor, b: Tensor, *others: Any) -> Sequence[Tensor]:
    _, _, activation, _, _ = others
    kept = () if activation is None else outputs[1:] or outputs
    return a if needed[1] else None, b if needed[0] else None, *kept


def _backward(
    is_linear: bool, wanted: Sequence[Any], gradients: Sequence[Tensor], saved: Sequence[Tensor], *settings: Any
) -> Sequence[Tensor]:
    (of_a, of_b, of_bias), (gradient,), (a, b, *kept), (_, activation, _, _) = wanted, gradients, saved, settings
    dtype = _operand_dtype((of_a or of_b or gradient).dtype, gradient.dtype)
    if activation is not None:
        gradient = before_activation(activation, gradient, kept, dtype)
    found = [x and x.empty(gradient) for x in wanted]
    if of_bias:
        _sum_into(found[2], gradient)
    if of_a or of_b:
        if gradient.dtype != dtype or 1 not in gradient.stride()[-2:]:  # as from a sum, whose gradient has no strides
            gradient = dense(gradient, dtype)
        a, b = (x if x is None or x.dtype == dtype else dense(x, dtype) for x in (a, b))
        _through_factors(is_linear, gradient, a, b, *found[:2])
    return found


def _operand_dtype(factors: Any, gradient: Any) -> Any:
    """The dtype that the backward matmuls take: that of the factors, unless it lacks the gradient's range."""
    if (factors, gradient) == (torch.bfloat16, torch.float32):  # These have the same exponents.
        return factors
    return factors if gradient in (factors, torch.float16) else torch.promote_types(factors, gradient)


def _through_factors(is_linear: bool, gradient: Tensor, a: Tensor, b: Tensor, to_a: Tensor, to_b: Tensor) -> None:
    """Writes the gradients of `a` and `b`. Each factor is given if the other's gradient is."""
    if (to_b if b is None else b).ndim == 1:
        gradient, b, to_b = (None if x is None else x.unsqueeze(-1) for x in (gradient, b, to_b))
    elif is_linear:
        b, to_b = (None if x is None else x.mT for x in (b, to_b))
    if (to_a if a is None else a).ndim == 1:
        gradient, a, to_a = (None if x is None else x.unsqueeze(-2) for x in (gradient, a, to_a))
    if to_a is not None:
        _contract_into(to_a, gradient.mT, b.mT)
    if to_b is not None:
        _contract_into(to_b, a, gradient)


def _contract_into(out: Tensor, left: Tensor, right: Tensor) -> None:
    """`left.mT @ right`, also summed over the batch axes that `out` lacks, which join the product's own sum."""
    rank = max(left.ndim, right.ndim)
    if rank > 2:
        out, left, right = (x[(None,) * (rank - x.ndim)] for x in (out, left, right))
        summed = [axis for axis in range(rank - 2) if out.shape[axis] == 1 != left.shape[axis] * right.shape[axis]]
        if summed:
            out, left, right = out.squeeze(summed), _folded(left, summed), _folded(right, summed)
    if out.stride(-1) != 1:
        out, left, right = out.mT, right, left
    tw.matmul(left.mT, right, out=out, out_dtype=out.dtype)


def _folded(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The matrices along `axes` stacked into taller ones. It is a view if the strides allow."""
    first = x.ndim - 2 - len(axes)
    x = x.movedim(axes, tuple(range(first, x.ndim - 2)))
    shape = (*x.shape[:first], math.prod(x.shape[first:-1]), x.shape[-1])
    steps = [(size, stride) for size, stride in zip(x.shape[first:-1], x.stride()[first:-1], strict=True) if size != 1]
    even = all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(steps))
    return (x if even else dense(x)).view(shape)


def _sum_into(out: Tensor, x: Tensor) -> None:
    """Sums `x` over the axes along which `out` broadcasts to it."""
    out = out[(None,) * (x.ndim - out.ndim)]
    if axes := tuple(axis for axis in range(x.ndim) if out.shape[axis] != x.shape[axis]):
        tw.sum(x, axes, keepdims=True, out=out)
    else:
        tw.copy_(out, x)


def _rule(name: str, *tensors: str) -> Rule:
    forward, fake, backward = (functools.partial(f, name == "linear") for f in (_forward, fake_product, _backward))
    return Rule(name, tensors, _SETTINGS, forward, fake, _save, backward, follows_columns=True)


MATMUL, LINEAR = _rule("matmul", "a", "b", "bias"), _rule("linear", "x", "weight", "bias")
