"""Calls a user's function of elements while tracing, and blames it at the right line."""

import functools
import inspect
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from tilewright.base.errors import caller
from tilewright.lang.digest import digest_of
from tilewright.lang.functions import callee
from tilewright.lang.keys import Opaque, key_of
from tilewright.lang.origins import is_library
from tilewright.lang.trace import Trace, current
from tilewright.lang.tracing import MisusedFunction
from tilewright.lang.values import Value
from tilewright.runtime.call import as_number

UNREPEATABLE = (
    "gives other code each time that it is traced, as it would if it drew a random number or read the time; "
    "compute that outside, and pass it as an input or in epilogue_args"
)

# For each trace and each opaque function that it calls, this has the digest of the code by that of the arguments.
_calls: weakref.WeakKeyDictionary[Trace, dict[int, dict[str, str] | None]] = weakref.WeakKeyDictionary()


def call_checked(function: Callable[..., Any], arguments: tuple[Any, ...], role: str, takes: str) -> Any:
    """What `function` returns. For errors, `role` is what to call it and `takes` what to call its arguments."""
    statements = current().block.statements
    start = len(statements)
    try:
        returned = callee(function)(*arguments)
    except Exception as error:
        if mismatch := _mismatch(function, arguments):
            complaint = f"must take {takes}: {mismatch}"
        elif _users_function(function) is None:
            complaint = f"cannot be compiled ({error}); write it with Python's operators and tw.math"
        else:
            raise  # The traceback holds the user's line.
        raise misused(function, f"{role} {complaint}") from error
    _require_agreement(function, arguments, statements[start:], returned, role)
    return returned


def _require_agreement(
    function: Callable[..., Any], arguments: tuple[Any, ...], code: Any, returned: Any, role: str
) -> None:
    """A kernel calls the function for each element that a thread holds, and all of those calls must give one code."""
    if (calls := _calls.get(trace := current())) is None:
        calls = _calls[trace] = {}
    if id(function) not in calls:
        calls[id(function)] = {} if type(key_of(function, role)) is Opaque else None
    if (digests := calls[id(function)]) is not None:
        digest = digest_of(arguments, code, returned)
        if digests.setdefault(digest_of(arguments), digest) != digest:
            raise misused(function, f"{role} {UNREPEATABLE}")


def one_number(returned: Any, function: Callable[..., Any], role: str) -> Any:
    """A result of `function` as a scalar or a Python number."""
    number = returned if isinstance(returned, Value) else as_number(returned)
    if number is None:
        raise misused(function, f"{role} must return a number, and returns {returned!r}")
    if getattr(number, "lanes", 1) != 1:
        raise misused(function, f"{role} must return one number, and returns {returned!r}")
    return number


def one_or_more(returned: Any, function: Callable[..., Any], role: str) -> Any:
    """The result of a function that may also return a tuple of two or more numbers."""
    if not isinstance(returned, tuple | list):
        return one_number(returned, function, role)
    if len(returned) < 2:
        raise misused(function, f"{role} must return a number or a tuple of two or more, and returns {returned!r}")
    return tuple(one_number(x, function, role) for x in returned)


def _mismatch(function: Callable[..., Any], arguments: tuple[Any, ...]) -> str | None:
    """Why `function` cannot be called with so many arguments, or None."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(*arguments)
    except TypeError as error:
        return str(error)
    except ValueError:
        pass  # A builtin has no signature.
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


def misused(function: Callable[..., Any], complaint: str) -> MisusedFunction:
    """An error at the first line of `function`."""
    blamed = _users_function(function)
    if blamed is None:
        # A library's function has no line of the user's, so a stand-in points at the call that passed it.
        frame, _ = caller()
        code = misused.__code__.replace(co_filename=frame.f_code.co_filename, co_firstlineno=frame.f_lineno)
        blamed = FunctionType(code, {})
    return MisusedFunction(complaint, blamed)
