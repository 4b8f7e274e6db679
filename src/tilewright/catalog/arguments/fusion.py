"""Joins a product's bias, activation and epilogue into one function of the accumulator."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from tilewright.base.callers import caller
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.lang import math
from tilewright.lang.functions import callee
from tilewright.lang.origins import is_library
from tilewright.lang.tracing import MisusedFunction
from tilewright.lang.values import Value
from tilewright.runtime.call import as_number

MAX_EPILOGUE_ARGUMENTS = 16

ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "relu": math.relu,
    "gelu": math.gelu,
    "gelu_tanh": math.gelu_tanh,
    "silu": math.silu,
}


def fused(has_bias: bool, activation: Any, epilogue: Any, count: int) -> Callable[..., Any]:
    """A function of the accumulator, the bias if there is one, and the `count` arguments of `epilogue`."""
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        mend = "pass a function as epilogue=" if callable(activation) else f"it must be one of {', '.join(ACTIVATIONS)}"
        raise ArgumentError(f"activation is {activation!r}; {mend}")
    if epilogue is None and count:
        raise ArgumentError("epilogue_args is given without an epilogue")
    if epilogue is not None and not callable(epilogue):
        raise ArgumentTypeError(f"epilogue is of type {type(epilogue).__name__}; it must be a function")
    if count > MAX_EPILOGUE_ARGUMENTS:
        raise ArgumentError(f"epilogue_args has {count} items; the limit is {MAX_EPILOGUE_ARGUMENTS}")

    def function(accumulator: Value, *extras: Any) -> Any:
        if has_bias:
            accumulator, extras = accumulator + extras[0], extras[1:]
        if activation is not None:
            accumulator = ACTIVATIONS[activation](accumulator)
        return accumulator if epilogue is None else _checked(epilogue, accumulator, *extras)

    return function


def _checked(epilogue: Callable[..., Any], *arguments: Any) -> Any:
    try:
        returned = callee(epilogue)(*arguments)
    except Exception as error:
        if mismatch := _mismatch(epilogue, arguments):
            count = len(arguments) - 1
            complaint = f"must take the accumulator and {count} more from epilogue_args: {mismatch}"
        elif _users_function(epilogue) is None:
            complaint = f"cannot be compiled ({error}); write it with Python's operators and tw.math"
        else:
            raise  # the traceback holds the user's line
        raise _misused(epilogue, complaint) from error
    number = returned if isinstance(returned, Value) else as_number(returned)
    if number is None:
        raise _misused(epilogue, f"must return a number, and returns {returned!r}")
    if getattr(number, "lanes", 1) != 1:
        raise _misused(epilogue, f"must return one number, and returns {returned!r}")
    return number


def _mismatch(epilogue: Callable[..., Any], arguments: tuple[Any, ...]) -> str | None:
    """Why `epilogue` cannot be called with so many arguments, or None."""
    try:
        inspect.signature(epilogue, follow_wrapped=False).bind(*arguments)
    except TypeError as error:
        return str(error)
    except ValueError:
        pass  # a builtin has no signature
    return None


def _users_function(x: Any) -> FunctionType | None:
    """The function that a call of `x` runs, if the user wrote it."""
    if isinstance(x, functools.partial):
        return _users_function(x.func)
    if isinstance(x, MethodType):
        return _users_function(x.__func__)
    if isinstance(x, FunctionType) and not is_library(x.__globals__.get("__name__")):
        return x
    for inner in (getattr(x, "__wrapped__", None), type(x).__call__, getattr(type(x), "forward", None)):
        if isinstance(inner, FunctionType) and (found := _users_function(inner)):
            return found
    return None


def _misused(epilogue: Callable[..., Any], complaint: str) -> MisusedFunction:
    blamed = _users_function(epilogue)
    if blamed is None:
        # A library's function has no line of the user's, so a stand-in points at the call that passed it.
        frame, _ = caller()
        code = _misused.__code__.replace(co_filename=frame.f_code.co_filename, co_firstlineno=frame.f_lineno)
        blamed = FunctionType(code, {})
    return MisusedFunction(f"the epilogue {complaint}", blamed)
