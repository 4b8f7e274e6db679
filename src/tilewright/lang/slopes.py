"""The partial derivatives of the language's operations. At a kink, each gives what PyTorch's does.

A rule has an entry for each operand: None if the result does not vary with it, and otherwise a function of the result
and the operands.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright.lang import math as m
from tilewright.lang.values import where


class Only(NamedTuple):
    """A slope that holds where `condition` does. Elsewhere nothing passes, not even a NaN."""

    condition: Any
    slope: Any = 1.0


Rule = tuple[Callable[..., Any] | None, ...]

_LN_2 = math.log(2)
_ERF_SCALE = 2 / math.sqrt(math.pi)


def _one(*_: Any) -> float:
    return 1.0


def _minus_one(*_: Any) -> float:
    return -1.0


def _sign(x: Any) -> Any:
    return m.copysign(1.0, x)


def _unless(loses: Any, ties: Any) -> Only:
    """Two equal operands of a maximum or a minimum share its gradient."""
    return Only(~loses, where(ties, 0.5, 1.0))


def _angle_slope(rise: Any, y: Any, x: Any) -> Only:
    square = x * x + y * y
    return Only(square != 0, rise / square)


_OF_ONE_OPERAND: dict[str, Callable[[Any, Any], Any] | None] = {
    **dict.fromkeys(("copy", "read", "cast"), _one),
    **dict.fromkeys(("floor", "ceil", "trunc", "rint")),
    "-": _minus_one,
    "abs": lambda r, x: Only(x != 0, _sign(x)),
    "relu": lambda r, x: Only(~(x <= 0)),
    "exp": lambda r, x: r,
    "expm1": lambda r, x: r + 1,
    **dict.fromkeys(("exp2", "fast_exp2"), lambda r, x: r * _LN_2),
    "log": lambda r, x: 1 / x,
    "log1p": lambda r, x: 1 / (1 + x),
    **dict.fromkeys(("log2", "fast_log2"), lambda r, x: 1 / (x * _LN_2)),
    "log10": lambda r, x: 1 / (x * math.log(10)),
    "sqrt": lambda r, x: 0.5 / r,
    **dict.fromkeys(("rsqrt", "fast_rsqrt"), lambda r, x: -0.5 * r * r * r),
    "fast_reciprocal": lambda r, x: -r * r,
    "sin": lambda r, x: m.cos(x),
    "cos": lambda r, x: -m.sin(x),
    "tan": lambda r, x: 1 + r * r,
    "asin": lambda r, x: m.rsqrt(1 - x * x),
    "acos": lambda r, x: -m.rsqrt(1 - x * x),
    "atan": lambda r, x: 1 / (1 + x * x),
    "sinh": lambda r, x: m.cosh(x),
    "cosh": lambda r, x: m.sinh(x),
    **dict.fromkeys(("tanh", "fast_tanh"), lambda r, x: 1 - r * r),
    "asinh": lambda r, x: m.rsqrt(x * x + 1),
    "acosh": lambda r, x: m.rsqrt(x * x - 1),
    "atanh": lambda r, x: 1 / (1 - x * x),
    "erf": lambda r, x: _ERF_SCALE * m.exp(-x * x),
    "erfc": lambda r, x: -_ERF_SCALE * m.exp(-x * x),
    "sigmoid": lambda r, x: r * (1 - r),
    "silu": lambda r, x: m.silu_slope(x),
    "gelu": lambda r, x: m.gelu_slope(x),
    "gelu_tanh": lambda r, x: m.gelu_tanh_slope(x),
}

_OF_SEVERAL: dict[str, Rule] = {
    "+": (_one, _one),
    "-": (_one, _minus_one),
    "*": (lambda r, a, b: b, lambda r, a, b: a),
    "/": (lambda r, a, b: 1 / b, lambda r, a, b: -r * (1 / b)),
    "//": (None, None),
    "%": (_one, lambda r, a, b: -(a // b)),
    "fmod": (_one, lambda r, a, b: -m.round((a - r) / b)),
    "**": (
        lambda r, a, b: Only(b != 0, b * a ** (b - 1)),
        lambda r, a, b: Only((a != 0) | (b < 0), r * m.log(a)),
    ),
    "maximum": (lambda r, a, b: _unless(a < b, a == b), lambda r, a, b: _unless(b < a, a == b)),
    "minimum": (lambda r, a, b: _unless(a > b, a == b), lambda r, a, b: _unless(b > a, a == b)),
    "clamp_min": (lambda r, x, low: Only(x >= low), lambda r, x, low: Only(x < low)),
    "clamp_max": (lambda r, x, high: Only(x <= high), lambda r, x, high: Only(x > high)),
    "atan2": (lambda r, y, x: _angle_slope(x, y, x), lambda r, y, x: _angle_slope(-y, y, x)),
    "hypot": (lambda r, a, b: a / r, lambda r, a, b: b / r),
    "copysign": (lambda r, x, sign: Only(x != 0, _sign(x) * _sign(sign)), None),
    "fma": (lambda r, a, b, c: b, lambda r, a, b, c: a, _one),
    "where": (None, lambda r, test, a, b: Only(test), lambda r, test, a, b: Only(~test)),
}

# These operations have a finite and continuous slope everywhere.
_ARITHMETIC = "+", "-", "*", "fma", "copy", "cast", "where", "read", "assign"
SMOOTH = {*_ARITHMETIC, "exp", "exp2", "expm1", "sin", "cos", "erf", "tanh", "sigmoid", "silu", "gelu", "gelu_tanh"}

# The keys are the name of an intrinsic or of a function in `math.py`, and its number of operands.
RULES: dict[tuple[str, int], Rule] = {
    **{(name, 1): (slope,) for name, slope in _OF_ONE_OPERAND.items()},
    **{(name, len(rule)): rule for name, rule in _OF_SEVERAL.items()},
}
