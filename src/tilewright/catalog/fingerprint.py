"""Tells a user's functions apart across processes, so that a saved artifact is not run for the wrong one.

Saved artifacts hold these, so the recipe must not change. It covers code, the values that the code names, and those
attributes of the user's objects, classes and modules whose names appear in that code. A library's function or class is
known by its `__name__`, which for each of Tilewright's public ones is the name that the manual shows.
"""

import dis
import enum
import functools
import hashlib
import inspect
import numbers
import operator
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any

from tilewright.arrays.dtypes import DType
from tilewright.lang.joins import contents
from tilewright.lang.keys import MAX_ARRAY_BYTES
from tilewright.lang.origins import attributes, is_library, is_users

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"  # Bytecode can be compared only within one version.

# The methods that Python calls although no code names them.
_OPERATORS = "add sub mul truediv floordiv mod divmod pow matmul and or xor lshift rshift"
_PROTOCOLS = "call getitem getattr iter len contains bool int index float neg pos abs invert lt le gt ge"
_IMPLICIT = frozenset(
    [f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")]
    + [f"__{name}__" for name in _PROTOCOLS.split()]
)
_BY_TEXT = (numbers.Number, operator.attrgetter, operator.itemgetter, operator.methodcaller)


def fingerprint(function: Any) -> str:
    """A digest of `function`, which may be None."""
    return hashlib.sha256("\0".join(_Walk().parts(function)).encode(errors="backslashreplace")).hexdigest()[:32]


class _Walk:
    """An object's attributes are read last, when the names in more of the code are known."""

    def __init__(self) -> None:
        self._names = set(_IMPLICIT)
        self._seen: dict[int, tuple[int, Any]] = {}  # It holds each object, so that its id is not reused.
        self._unread: list[dict[str, Any]] = []

    def parts(self, function: Any) -> Iterator[str]:
        yield from self._of(function)
        while due := [(i, name) for i, x in enumerate(self._unread) for name in sorted(self._names & x.keys())]:
            for position, name in due:
                yield f"{position}.{name}"
                yield from self._of(self._unread[position].pop(name))

    def _of(self, x: Any) -> Iterator[str]:
        if isinstance(x, DType):
            yield x.name
        elif isinstance(x, int | float | complex | str | bytes | range | enum.Enum | None):
            if isinstance(x, str):
                self._names.add(x)  # `getattr` may be given this string.
            yield repr(x)
        elif isinstance(x, tuple):
            yield from self._each(x)
        elif id(x) in self._seen:
            yield f"@{self._seen[id(x)][0]}"
        else:
            self._seen[id(x)] = len(self._seen), x
            yield from self._each(self._inside(x))

    def _each(self, items: Any) -> Iterator[str]:
        yield "("
        for item in items:
            yield from self._of(item)
        yield ")"

    def _inside(self, x: Any) -> Any:
        if isinstance(x, list | deque):
            return x
        if isinstance(x, set | frozenset):
            return sorted(map(fingerprint, x))
        if isinstance(x, Mapping):
            return tuple(x.items())
        if isinstance(x, CodeType):
            self._names.update(x.co_names)
            return x.co_code, x.co_names, x.co_consts
        if isinstance(x, functools.partial):
            return x.func, x.args, sorted(x.keywords.items())
        if isinstance(x, MethodType):
            return x.__func__, x.__self__
        if isinstance(x, staticmethod | classmethod | property):
            return (x.fget if isinstance(x, property) else x.__func__,)
        if isinstance(x, FunctionType) and not is_library(x.__globals__.get("__name__")):
            named = [x.__globals__.get(name) for name in _globals(x.__code__)]
            cells = [contents(cell) for cell in x.__closure__ or ()]
            self._unread.append(dict(vars(x)))
            return x.__code__, x.__defaults__, sorted((x.__kwdefaults__ or {}).items()), cells, named
        numpy = sys.modules.get("numpy")
        if numpy is not None and isinstance(x, numpy.ndarray | numpy.generic):
            return str(x.dtype), x.shape, x.tolist() if x.nbytes <= MAX_ARRAY_BYTES else None
        return self._opaque(x)

    def _opaque(self, x: Any) -> tuple[Any, ...]:
        if isinstance(x, ModuleType | type):
            if not is_users(x):
                return (vars(x).get("_saved_name", x.__name__),)
            self._unread.append(dict(vars(x)))
            return getattr(x, "__bases__", ())
        if isinstance(x, _BY_TEXT) and not is_users(type(x)):
            return (repr(x),)
        if isinstance(x, BuiltinMethodType | MethodWrapperType) and not isinstance(x.__self__, ModuleType | None):
            return x.__name__, x.__self__
        if callable(x) and not is_users(type(x)) and hasattr(x, "__name__"):
            return x.__name__, _wrapped_by(x)
        self._unread.append(attributes(x) | getattr(x, "_modules", {}))  # PyTorch keeps a module's children there.
        return type(x), str(x) if type(x).__name__ == "dtype" else None


def _wrapped_by(wrapper: Any) -> Any:
    """The user's function inside a library's, if any. How a library wraps its own may change between its versions."""
    inner = inspect.unwrap(wrapper)
    is_own = inner is wrapper or (isinstance(inner, FunctionType) and is_library(inner.__globals__.get("__name__")))
    return None if is_own else wrapper.__wrapped__


def _globals(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _globals(inner)
