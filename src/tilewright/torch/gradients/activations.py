"""The gradients of the products' named activations."""

import math
from collections.abc import Sequence
from typing import Any

import tilewright as tw
from tilewright.torch.gradients.rule import Tensor, rounded_once

_TANH_SCALE, _TANH_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def _relu(gradient: Any, result: Any) -> Any:
    return tw.math.where(result <= 0, 0, gradient)


def _gelu(gradient: Any, x: Any) -> Any:
    density = tw.math.exp(-0.5 * x * x) * (2 * math.pi) ** -0.5
    return gradient * (0.5 + 0.5 * tw.math.erf(x * math.sqrt(0.5)) + x * density)


def _gelu_tanh(gradient: Any, x: Any) -> Any:
    weight = tw.math.sigmoid(x * (_TANH_SCALE + _TANH_SCALE * _TANH_CUBIC * x * x))
    return gradient * weight * (1 + (1 - weight) * x * (_TANH_SCALE + 3 * _TANH_SCALE * _TANH_CUBIC * x * x))


def _silu(gradient: Any, x: Any) -> Any:
    weight = tw.math.sigmoid(x)
    return gradient * weight * (1 + (1 - weight) * x)


def _swiglu(gradient: Any, gate: Any, up: Any) -> Any:
    return _silu(gradient * up, gate), gradient * tw.math.silu(gate)


_OPERATORS = {f.__name__[1:]: rounded_once(f) for f in (_relu, _gelu, _gelu_tanh, _silu, _swiglu)}


def sums_kept(activation: str | None) -> int:
    """How many inputs of the activation its gradient reads. That of ReLU reads the result instead."""
    return 0 if activation in (None, "relu") else 2 if activation == "swiglu" else 1


def before_activation(activation: str, gradient: Tensor, kept: Sequence[Tensor], dtype: Any) -> Tensor:
    """The gradient of the activation's input, row-major and in `dtype`."""
    if activation != "swiglu":
        return _OPERATORS[activation](gradient, *kept, out=gradient.new_empty(gradient.shape, dtype=dtype))
    *rows, half = gradient.shape
    whole = gradient.new_empty((*rows, 2 * half), dtype=dtype)
    _OPERATORS[activation](gradient, *kept, out=(whole[..., :half], whole[..., half:]))
    return whole
