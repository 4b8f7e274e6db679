"""The gradients of the products' named activations."""

from collections.abc import Callable, Sequence
from typing import Any

import tilewright as tw
from tilewright.arrays.dtypes import float16
from tilewright.lang import math
from tilewright.lang.values import where
from tilewright.torch.gradients.rule import Tensor, widened


def _relu(gradient: Any, result: Any) -> Any:
    return where(result <= 0, 0, gradient)


def _gelu(gradient: Any, x: Any) -> Any:
    return gradient * math.gelu_slope(x)


def _gelu_tanh(gradient: Any, x: Any) -> Any:
    return gradient * math.gelu_tanh_slope(x)


def _silu(gradient: Any, x: Any) -> Any:
    return gradient * math.silu_slope(x)


def _swiglu(gradient: Any, gate: Any, up: Any) -> Any:
    return _silu(gradient * up, gate), gradient * math.silu(gate)


def _operator(function: Callable[..., Any]) -> Any:
    """A float16 input may have overflowed to -inf beside a finite result. Its slope is 0, and not NaN."""

    def bounded(gradient: Any, x: Any, *up: Any) -> Any:
        x = math.maximum(widened(x), float16.smallest) if x.dtype is float16 else widened(x)
        return function(widened(gradient), x, *map(widened, up))

    return tw.elementwise(bounded)


_OPERATORS = {f.__name__[1:]: _operator(f) for f in (_relu, _gelu, _gelu_tanh, _silu, _swiglu)}


def sums_kept(activation: str | None, narrows: bool) -> int:
    """How many inputs of the activation its gradient reads.

    That of ReLU reads the result instead, unless the matmul `narrows` it, which may round a positive number to zero.
    """
    if activation is None or (activation == "relu" and not narrows):
        return 0
    return 2 if activation == "swiglu" else 1


def before_activation(activation: str, gradient: Tensor, kept: Sequence[Tensor], dtype: Any) -> Tensor:
    """The gradient of the activation's input, row-major and in `dtype`."""
    if activation != "swiglu":
        return _OPERATORS[activation](gradient, *kept, out=gradient.new_empty(gradient.shape, dtype=dtype))
    *rows, half = gradient.shape
    whole = gradient.new_empty((*rows, 2 * half), dtype=dtype)
    _OPERATORS[activation](gradient, *kept, out=(whole[..., :half], whole[..., half:]))
    return whole
