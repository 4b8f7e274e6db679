"""Mathematical functions of scalars and lines. On plain Python numbers they give plain Python numbers.

Where the result will be rounded to 16 bits or fewer, some use the GPU's approximate instructions.
"""

import builtins
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType
from tilewright.base.errors import ArgumentTypeError, CompileError
from tilewright.lang import host_math
from tilewright.lang.conversions import working
from tilewright.lang.ir import Helper, Intrinsic
from tilewright.lang.operators import lanewise
from tilewright.lang.trace import MathCall, current
from tilewright.lang.values import (
    Operand,
    Value,
    apply,
    as_operand,
    as_value,
    cast,
    common_dtype,
    float_for,
    rounded,
    where,
)

Function = Callable[..., Any]

_LOG2_E = 1 / math.log(2)

# These fit log2 of GELU's weight w(t) at x = -t. The fit is minimax on [0, 5.5], and falls for ever beyond. The error
# of w is below 3.8e-5 w + 8e-9 for erf and 1e-3 w + 3e-9 for tanh. PyTorch's own float32 forms err by 3e-8.
_ERF_TAIL = (-1.0000543, -1.1501357, -0.46194963, -0.049922073, 0.0063519671, -0.00037689414)
_TANH_TAIL = (-1.0014356, -1.1282969, -0.51678143, -0.0022008515, -0.0073113385)


def _float32_instruction(name: str, opcode: str, host: str, arity: int = 1, *needs: Helper) -> Intrinsic:
    parameters = ", ".join(f"float x{i}" for i in range(arity))
    registers = ", ".join(f"%{i}" for i in range(arity + 1))
    inputs = ", ".join(f'"f"(x{i})' for i in range(arity))
    helper = Helper(
        f'TW_FUNCTION float {name}({parameters}) {{ float r; asm("{opcode} {registers};" : "=f"(r) : {inputs}); '
        "return r; }",
        f"TW_FUNCTION float {name}({parameters}) {{ return {host}; }}",
    )
    return lanewise(name, f"{name}({', '.join(f'${i}' for i in range(arity))})", *needs, helper)


_FAST_EXP2 = _float32_instruction("fast_exp2", "ex2.approx.ftz.f32", "host_exp2(x0)", 1, host_math.HELPER)
_FAST_LOG2 = _float32_instruction("fast_log2", "lg2.approx.ftz.f32", "__builtin_log2f(x0)")
_FAST_RECIPROCAL = _float32_instruction("fast_reciprocal", "rcp.approx.ftz.f32", "1 / x0")
_FAST_RSQRT = _float32_instruction("fast_rsqrt", "rsqrt.approx.f32", "1 / __builtin_sqrtf(x0)")
_FAST_TANH = _float32_instruction("fast_tanh", "tanh.approx.f32", "host_tanh(x0)", 1, host_math.HELPER)
_MAXIMUM = _float32_instruction("maximum", "max.NaN.f32", "x0 > x1 || x0 != x0 ? x0 : x1", 2)
_MINIMUM = _float32_instruction("minimum", "min.NaN.f32", "x0 < x1 || x0 != x0 ? x0 : x1", 2)


def _noted(name: str, result: Any, *operands: Any) -> Any:
    """Returns `result`. A derivative will use the rule for `name`, and not look at how it was computed."""
    if isinstance(result, Value) and result.dtype.is_float and (trace := current()).math_calls is not None:
        trace.math_calls.append(MathCall(name, result, list(map(as_operand, operands)), trace.result_dtype))
    return result


def _in_floats(function: Function) -> Function:
    """Gives `function` Python floats, or values in their working float dtype, and rounds what it returns."""

    signature = inspect.signature(function)

    @functools.wraps(function)
    def wrapper(*arguments: Operand, **keywords: Operand) -> Any:
        if keywords or len(arguments) != len(signature.parameters):
            try:
                arguments = signature.bind(*arguments, **keywords).args
            except TypeError as error:
                raise ArgumentTypeError(f"{function.__name__}({', '.join(signature.parameters)}): {error}") from None
        operands = [as_operand(x) for x in arguments]
        if not any(isinstance(x, Value) for x in operands):
            return function(*map(float, operands))
        dtype, weak = common_dtype(*operands)
        dtype, trace = float_for(dtype, weak), current()
        destination = trace.result_dtype
        if trace.as_arrays and working(dtype) is not dtype:
            trace.result_dtype = dtype
        values = [cast(x, working(dtype)) for x in operands]
        result = _noted(function.__name__, function(*values), *values)
        trace.result_dtype = destination
        return rounded(result, dtype, weak)

    return wrapper


def _library(name: str, python: Function, *operands: Any) -> Any:
    """Calls the C library's function of that name."""
    if not isinstance(x := operands[0], Value):
        try:
            return python(*operands)
        except (ValueError, OverflowError):  # a kernel gives NaN or an infinity here
            import numpy

            with numpy.errstate(all="ignore"):
                return float(getattr(numpy, name)(*operands))
    if x.dtype is dtypes.float32 and name in host_math.NAMES:
        forms = f"TW_MATH({name}f)($0)", f"host_{name}($0)"
        return apply(Intrinsic(name, *forms, (host_math.HELPER,), lanewise=True), x.dtype, x)
    arguments = ", ".join(f"${i}" for i in range(len(operands)))
    return apply(lanewise(name, f"TW_MATH({name}{'f' * (x.dtype is dtypes.float32)})({arguments})"), x.dtype, *operands)


def _plain(name: str, python: Function) -> Function:
    def function(x: Any) -> Any:
        return _library(name, python, x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Returns C's `{name}` of `x`, as a float."
    return _in_floats(function)


def _destination(x: Any) -> DType | None:
    """Returns the narrow float that float32 `x` is on its way to, if that is known."""
    destination = current().result_dtype if isinstance(x, Value) and x.dtype is dtypes.float32 else None
    return destination if destination is not None and working(destination) is not destination else None


def _is_coarse(x: Any) -> bool:
    """Returns whether `x` is on its way to a float with at most 8 bits of precision."""
    return _destination(x) not in (None, dtypes.float16)


exp = _plain("exp", math.exp)
exp2 = _plain("exp2", math.exp2)
expm1 = _plain("expm1", math.expm1)
log = _plain("log", math.log)
log2 = _plain("log2", math.log2)
log10 = _plain("log10", math.log10)
log1p = _plain("log1p", math.log1p)
sqrt = _plain("sqrt", math.sqrt)
sin = _plain("sin", math.sin)
cos = _plain("cos", math.cos)
tan = _plain("tan", math.tan)
asin = _plain("asin", math.asin)
acos = _plain("acos", math.acos)
atan = _plain("atan", math.atan)
sinh = _plain("sinh", math.sinh)
cosh = _plain("cosh", math.cosh)
asinh = _plain("asinh", math.asinh)
acosh = _plain("acosh", math.acosh)
atanh = _plain("atanh", math.atanh)
erf = _plain("erf", math.erf)
erfc = _plain("erfc", math.erfc)


@_in_floats
def atan2(y: Any, x: Any) -> Any:
    """Returns the angle of the point (x, y), from -pi to pi."""
    return _library("atan2", math.atan2, y, x)


@_in_floats
def hypot(x: Any, y: Any) -> Any:
    """Returns `sqrt(x * x + y * y)`, with no overflow on the way."""
    return _library("hypot", math.hypot, x, y)


@_in_floats
def fmod(x: Any, y: Any) -> Any:
    """Returns the remainder of `x / y` that has the sign of `x`."""
    return _library("fmod", math.fmod, x, y)


@_in_floats
def copysign(x: Any, sign: Any) -> Any:
    """Returns the magnitude of `x` with the sign of `sign`."""
    return _library("copysign", math.copysign, x, sign)


@_in_floats
def fma(a: Any, b: Any, c: Any) -> Any:
    """Returns `a * b + c`, which on run-time values is rounded once."""
    return _library("fma", lambda a, b, c: a * b + c, a, b, c)


def _approximate(instruction: Intrinsic, x: Operand) -> Value:
    if (value := as_value(x)).dtype is not dtypes.float32:
        raise CompileError(f"{instruction.name} takes float32, not {value.dtype}; convert it with .to(dtype)")
    return apply(instruction, dtypes.float32, value)


def fast_exp2(x: Operand) -> Value:
    """Returns `2 ** x` of float32 by one approximate instruction, which flushes subnormals to zero."""
    return _approximate(_FAST_EXP2, x)


def fast_log2(x: Operand) -> Value:
    """Returns `log2(x)` of float32 by one approximate instruction, which flushes subnormals to zero."""
    return _approximate(_FAST_LOG2, x)


def fast_reciprocal(x: Operand) -> Value:
    """Returns `1 / x` of float32 by one approximate instruction, which flushes subnormals to zero."""
    return _approximate(_FAST_RECIPROCAL, x)


def fast_tanh(x: Operand) -> Value:
    """Returns `tanh(x)` of float32 by one approximate instruction, to about 11 bits."""
    return _approximate(_FAST_TANH, x)


def coarse_exp(x: Value) -> Value:
    """Approximates `exp` of float32, for a result that will be rounded to 16 bits."""
    return apply(_FAST_EXP2, x.dtype, x * _LOG2_E)


def coarse_rsqrt(x: Value) -> Value:
    """Approximates `rsqrt`, for a result that will be rounded to 16 bits."""
    return apply(_FAST_RSQRT, x.dtype, x) if x.dtype is dtypes.float32 else rsqrt(x)


def _rounding(name: str, python: Function) -> Function:
    in_floats = _plain(name, lambda x: math.copysign(python(x), x) if math.isfinite(x) else x)

    def function(x: Any) -> Any:
        return in_floats(x) if common_dtype(as_operand(x))[0].is_float else x

    function.__name__ = function.__qualname__ = python.__name__  # a saved artifact knows it by this
    function.__doc__ = f"Rounds as Python's `{python.__name__}` does, but keeps the dtype of `x`."
    return function


floor = _rounding("floor", math.floor)
ceil = _rounding("ceil", math.ceil)
trunc = _rounding("trunc", math.trunc)
round = _rounding("rint", builtins.round)


def abs(x: Any) -> Any:
    """Returns the magnitude of `x`."""
    return builtins.abs(as_operand(x))


def pow(base: Any, exponent: Any) -> Any:
    """Returns `base ** exponent`."""
    base, exponent = as_operand(base), as_operand(exponent)
    if any(isinstance(x, Value) for x in (base, exponent)) or not common_dtype(base, exponent)[0].is_float:
        return base**exponent
    return _library("pow", math.pow, float(base), float(exponent))


def isnan(x: Any) -> Any:
    """Returns whether `x` is not a number."""
    return (x := as_operand(x)) != x


def _magnitude(x: Any) -> Any:
    """Returns `abs(x)` in the working dtype, which spares a conversion back."""
    return builtins.abs(cast(x, working(x.dtype)) if isinstance(x, Value) else as_operand(x))


def isinf(x: Any) -> Any:
    """Returns whether `x` is infinite."""
    return _magnitude(x) == math.inf


def isfinite(x: Any) -> Any:
    """Returns whether `x` is neither infinite nor NaN."""
    return _magnitude(x) < math.inf


def _extreme(instruction: Intrinsic, wins: Function, a: Operand, b: Operand) -> Any:
    a, b = as_operand(a), as_operand(b)
    dtype, weak = common_dtype(a, b)
    if dtype.is_float:
        a, b = (x if isinstance(x, Value) else float(x) for x in (a, b))
    if working(dtype) is dtypes.float32:
        winner = apply(instruction, dtypes.float32, cast(a, dtypes.float32), cast(b, dtypes.float32))
        return rounded(winner, dtype, weak)
    return where(wins(a, b) | isnan(a) if dtype.is_float else wins(a, b), a, b)


def maximum(a: Operand, b: Operand) -> Any:
    """Returns the larger operand, or NaN if either is NaN."""
    return _noted("maximum", _extreme(_MAXIMUM, lambda x, y: x > y, a, b), a, b)


def minimum(a: Operand, b: Operand) -> Any:
    """Returns the smaller operand, or NaN if either is NaN."""
    return _noted("minimum", _extreme(_MINIMUM, lambda x, y: x < y, a, b), a, b)


def clamp(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Any:
    """Returns `x` held between the bounds that are given. NaN stays."""
    x = x if min is None else _noted("clamp_min", maximum(x, min), x, min)
    return x if max is None else _noted("clamp_max", minimum(x, max), x, max)


def relu(x: Operand) -> Any:
    """Returns `x` where it is positive or NaN, and zero elsewhere."""
    return _noted("relu", maximum(x, 0), x)


@_in_floats
def rsqrt(x: Any) -> Any:
    """Returns `1 / sqrt(x)`."""
    return 1 / sqrt(x) if isinstance(x, Value) or x else math.copysign(math.inf, x)


@_in_floats
def tanh(x: Any) -> Any:
    """Returns the hyperbolic tangent."""
    return apply(_FAST_TANH, x.dtype, x) if _is_coarse(x) else _library("tanh", math.tanh, x)


@_in_floats
def sigmoid(x: Any) -> Any:
    """Returns `1 / (1 + exp(-x))`."""
    if _destination(x):
        return apply(_FAST_RECIPROCAL, x.dtype, 1 + apply(_FAST_EXP2, x.dtype, x * -_LOG2_E))
    return 1 / (1 + exp(-x))


@_in_floats
def silu(x: Any) -> Any:
    """Returns `x * sigmoid(x)`."""
    return x * sigmoid(x)


def _weight_by_tail(x: Value, coefficients: Sequence[float]) -> Value:
    """Takes one special-function instruction, and avoids the cancellation of `1 + tanh.approx` at negative `x`."""
    t = builtins.abs(x)
    exponent = t * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        exponent = exponent * t + coefficient
    return builtins.abs(cast(x > 0, x.dtype) - apply(_FAST_EXP2, x.dtype, exponent))


@_in_floats
def gelu(x: Any) -> Any:
    """Returns `x` times the normal distribution function at `x`."""
    if _destination(x):
        return x * _weight_by_tail(x, _ERF_TAIL)
    z = x * math.sqrt(0.5)
    return 0.5 * x * where(x > -1, 1 + erf(z), erfc(-z))  # erf is the more accurate, until the sum cancels


@_in_floats
def gelu_tanh(x: Any) -> Any:
    """Returns GELU in its tanh form: `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3)))`."""
    if _is_coarse(x):
        return x * _weight_by_tail(x, _TANH_TAIL)
    scale = 2 * math.sqrt(2 / math.pi)
    return x * sigmoid(x * (scale + scale * 0.044715 * x * x))


@_in_floats
def gelu_slope(x: Any) -> Any:
    """Returns the derivative of `gelu`."""
    if _destination(x):
        weight, bell = _weight_by_tail(x, _ERF_TAIL), apply(_FAST_EXP2, x.dtype, x * x * (-_LOG2_E / 2))
    else:
        weight, bell = 0.5 * erfc(x * -math.sqrt(0.5)), exp(-0.5 * x * x)
    return weight + x * bell * (1 / math.sqrt(2 * math.pi))


@_in_floats
def silu_slope(x: Any) -> Any:
    """Returns the derivative of `silu`."""
    weight = sigmoid(x)
    return weight * (1 + x * (1 - weight))


@_in_floats
def gelu_tanh_slope(x: Any) -> Any:
    """Returns the derivative of `gelu_tanh`."""
    scale, square = 2 * math.sqrt(2 / math.pi), x * x
    weight = sigmoid(x * (scale + scale * 0.044715 * square))
    return weight + x * weight * (1 - weight) * (scale + 3 * scale * 0.044715 * square)
