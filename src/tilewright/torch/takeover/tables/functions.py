"""Mathematical functions of one operand."""

import math
from typing import Any

from tilewright.lang import math as m
from tilewright.lang.trace import current
from tilewright.lang.values import cast, where
from tilewright.torch.takeover.families.pointwise import ANY, NUMBERS, pointwise

_TO_FLOATS = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf", "erfc", "sigmoid"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)


def _sign(x: Any) -> Any:
    return where(x > 0, cast(1, x.dtype), where(x < 0, 0 - cast(1, x.dtype), 0))


def _sinc(x: Any) -> Any:
    return where(x == 0, 1, m.sin(math.pi * x) / (math.pi * x))


def _without_specials(x: Any, nan: Any, above: Any, below: Any) -> Any:
    dtype: Any = current().result_dtype
    y = where(x == math.inf, dtype.largest if above is None else above, x)
    y = where(x == -math.inf, dtype.smallest if below is None else below, y)
    return where(x != x, 0 if nan is None else nan, y)


ENTRIES = [
    *(pointwise(name, getattr(m, name), ANY, "float") for name in _TO_FLOATS),
    *(pointwise(name, getattr(m, name), NUMBERS) for name in ("abs", "floor", "ceil", "trunc", "round")),
    pointwise("neg", lambda x: -x, NUMBERS),
    pointwise("sign", _sign, NUMBERS),
    pointwise("sgn", _sign, NUMBERS),
    pointwise("frac", lambda x: x - m.trunc(x)),
    pointwise("reciprocal", lambda x: 1 / x, ANY, "float"),
    pointwise("sinc", _sinc, ANY, "float"),
    pointwise("nan_to_num", _without_specials, layout="like"),
]
