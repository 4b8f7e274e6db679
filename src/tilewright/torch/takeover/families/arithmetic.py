"""Arithmetic, mathematical functions, comparisons and logic. A missing `Scalar` overload arrives as a `Tensor` one."""

import math
import operator
from typing import Any

from tilewright.lang import math as m
from tilewright.lang.trace import current
from tilewright.lang.values import Value, cast, where
from tilewright.torch.takeover.families.pointwise import ANY, BITS, FLOATS, INTEGERS, NUMBERS, pointwise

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
_TO_FLOATS = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf", "erfc", "sigmoid"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)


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


def _sign(x: Any) -> Any:
    return where(x > 0, cast(1, x.dtype), where(x < 0, 0 - cast(1, x.dtype), 0))


def _sinc(x: Any) -> Any:
    return where(x == 0, 1, m.sin(math.pi * x) / (math.pi * x))


def _without_specials(x: Any, nan: Any, above: Any, below: Any) -> Any:
    dtype: Any = current().result_dtype
    y = where(x == math.inf, dtype.largest if above is None else above, x)
    y = where(x == -math.inf, dtype.smallest if below is None else below, y)
    return where(x != x, 0 if nan is None else nan, y)


def _filled(x: Any, mask: Any, value: Any) -> Any:
    return where(mask, value, x)


def _is_one_value(x: Any, mask: Any, value: Any) -> bool:
    return bool(value.dim() == 0)


ENTRIES = [
    # Division of integers is left to PyTorch, which raises an error on the CPU for a zero divisor.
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
    *(pointwise(name, getattr(m, name), ANY, "float") for name in _TO_FLOATS),
    *(pointwise(name, getattr(m, name), NUMBERS) for name in ("abs", "floor", "ceil", "trunc", "round")),
    pointwise("neg", lambda x: -x, NUMBERS),
    pointwise("sign", _sign, NUMBERS),
    pointwise("sgn", _sign, NUMBERS),
    pointwise("frac", lambda x: x - m.trunc(x)),
    pointwise("reciprocal", lambda x: 1 / x, ANY, "float"),
    pointwise("sinc", _sinc, ANY, "float"),
    pointwise("nan_to_num", _without_specials, layout="like"),
    *(
        pointwise(f"{name}.{overload}", getattr(operator, name), ANY, "bool", mixes=True)
        for name in ("eq", "ne", "lt", "le", "gt", "ge")
        for overload in ("Tensor", "Scalar")
    ),
    pointwise("isnan", lambda x: x != x, gives="bool"),
    pointwise("isposinf", lambda x: x == math.inf, gives="bool"),
    pointwise("isneginf", lambda x: x == -math.inf, gives="bool"),
    # On a GPU, PyTorch computes these in the dtype of a given output.
    pointwise("bitwise_and.Tensor", operator.and_, BITS, mixes=True, converts=False),
    pointwise("bitwise_or.Tensor", operator.or_, BITS, mixes=True, converts=False),
    pointwise("bitwise_xor.Tensor", operator.xor, BITS, mixes=True, converts=False),
    pointwise("bitwise_not", operator.invert, BITS),
    pointwise("bitwise_left_shift.Tensor", operator.lshift, INTEGERS, mixes=True, converts=False),
    pointwise("bitwise_right_shift.Tensor", operator.rshift, INTEGERS, mixes=True, converts=False),
    pointwise("logical_and", lambda a, b: (a != 0) & (b != 0), ANY, "bool", mixes=True),
    pointwise("logical_or", lambda a, b: (a != 0) | (b != 0), ANY, "bool", mixes=True),
    pointwise("logical_xor", lambda a, b: (a != 0) ^ (b != 0), ANY, "bool", mixes=True),
    pointwise("logical_not", lambda x: x == 0, ANY, "bool", mixes=True),
    pointwise("where.self", where, ANY, moves=True),
    pointwise("masked_fill.Scalar", _filled, ANY, moves=True, layout="contiguous"),
    pointwise("masked_fill.Tensor", _filled, ANY, moves=True, layout="contiguous", valid=_is_one_value),
]
