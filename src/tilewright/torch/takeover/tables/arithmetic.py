"""Arithmetic on two or three operands. Their `Scalar` overloads that are not here arrive as `Tensor` ones."""

import math
from typing import Any

from tilewright.lang import math as m
from tilewright.lang.values import Value, where
from tilewright.torch.takeover.families.pointwise import ANY, FLOATS, NUMBERS, pointwise

_POWERS: dict[float, Any] = {
    0: lambda x: 1,
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: m.sqrt,
    -0.5: m.rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def _times(alpha: Any, x: Any) -> Any:
    return alpha * x if isinstance(alpha, Value) or alpha != 1 else x


def _power(x: Any, exponent: Any) -> Any:
    return x**exponent if isinstance(exponent, Value) else _POWERS[exponent](x)


def _divide(a: Any, b: Any, mode: str | None) -> Any:
    return a // b if mode == "floor" else m.trunc(a / b) if mode == "trunc" else a / b


def _lerp(start: Any, end: Any, weight: Any) -> Any:
    """From the nearer end, so that a weight of 1 gives `end` itself."""
    return where(abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


def _times_logarithm(x: Any, y: Any, logarithm: Any) -> Any:
    return where((x == 0) & (y == y), 0, x * logarithm)


def _add_logarithms(a: Any, b: Any, exponential: Any, scale: float) -> Any:
    return where(m.isinf(a) & (a == b), a, m.maximum(a, b) + m.log1p(exponential(-abs(a - b))) * scale)


def _has_a_bound(x: Any, low: Any, high: Any) -> bool:
    return low is not None or high is not None


def _is_wide(a: Any, b: Any, mode: str | None = None) -> bool:
    """Where a 16-bit quotient is rounded to a whole number, PyTorch's own kernels disagree."""
    return mode in (None, "floor", "trunc") and all(x.dtype.itemsize > 2 for x in (a, b) if hasattr(x, "dtype"))


# Division of integers is left to PyTorch, which raises an error on the CPU for a zero divisor.
ENTRIES = [
    pointwise("add.Tensor", lambda a, b, alpha: a + _times(alpha, b), ANY, mixes=True, precise=True),
    pointwise("sub.Tensor", lambda a, b, alpha: a - _times(alpha, b), NUMBERS, mixes=True, precise=True),
    pointwise("mul.Tensor", lambda a, b: a * b, ANY, mixes=True, precise=True),
    pointwise("div.Tensor", lambda a, b: a / b, ANY, "float", mixes=True, precise=True),
    pointwise("div.Tensor_mode", _divide, mixes=True, valid=_is_wide),
    pointwise("floor_divide", lambda a, b: a // b, mixes=True, valid=_is_wide),
    pointwise("remainder.Tensor", lambda a, b: a % b, mixes=True),
    pointwise("fmod.Tensor", m.fmod, mixes=True),
    pointwise("pow.Tensor_Tensor", lambda a, b: a**b, mixes=True),
    pointwise("pow.Tensor_Scalar", _power, constants=_POWERS),
    pointwise("maximum", m.maximum, NUMBERS, mixes=True),
    pointwise("minimum", m.minimum, NUMBERS, mixes=True),
    pointwise("fmax", lambda a, b: where((a > b) | (b != b), a, b), NUMBERS, mixes=True),
    pointwise("fmin", lambda a, b: where((a < b) | (b != b), a, b), NUMBERS, mixes=True),
    pointwise("atan2", m.atan2, ANY, "float", mixes=True),
    pointwise("hypot", m.hypot, mixes=True),
    pointwise("copysign.Tensor", m.copysign, ANY, "float", mixes=True),
    pointwise("logaddexp", lambda a, b: _add_logarithms(a, b, m.exp, 1)),
    pointwise("logaddexp2", lambda a, b: _add_logarithms(a, b, m.exp2, 1 / math.log(2))),
    pointwise("xlogy.Tensor", lambda x, y: _times_logarithm(x, y, m.log(y)), ANY, "float", mixes=True),
    pointwise("special_xlog1py", lambda x, y: _times_logarithm(x, y, m.log1p(y)), ANY, "float", mixes=True),
    pointwise("lerp.Scalar", _lerp, precise=True),
    pointwise("lerp.Tensor", _lerp),
    pointwise("addcmul", lambda x, a, b, value: x + _times(value, a) * b, NUMBERS, mixes=True, precise=True),
    pointwise("addcdiv", lambda x, a, b, value: x + _times(value, a) / b, FLOATS, mixes=True, precise=True),
    pointwise("clamp", m.clamp, NUMBERS, layout="promoted", valid=_has_a_bound),
    pointwise("clamp.Tensor", m.clamp, NUMBERS, valid=_has_a_bound),
    pointwise("clamp_min", m.maximum, NUMBERS, layout="promoted"),
    pointwise("clamp_min.Tensor", m.maximum, NUMBERS),
    pointwise("clamp_max", m.minimum, NUMBERS, layout="promoted"),
    pointwise("clamp_max.Tensor", m.minimum, NUMBERS),
]
