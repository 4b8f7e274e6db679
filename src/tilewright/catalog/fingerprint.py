"""Tells a user's functions apart across processes, so that a saved artifact is not run for the wrong one.

Saved artifacts hold these, so the recipe must not change. It is coarser than `lang/keys.py`: it covers code, and the
numbers, strings and functions that the code names, but not the insides of other objects.
"""

import functools
import hashlib
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

from tilewright.lang.joins import contents
from tilewright.lang.origins import is_library

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"  # bytecode can be compared only within one


def fingerprint(function: Any) -> str:
    """A digest of `function`, which may be None."""
    return hashlib.sha256("\0".join(_parts(function, set())).encode(errors="backslashreplace")).hexdigest()[:32]


def _parts(x: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(x, int | float | str | bytes | None):
        yield repr(x)
        return
    if id(x) in seen:
        return
    inside: Any = ()
    if isinstance(x, tuple | list):
        inside = x
    elif isinstance(x, CodeType):
        inside = x.co_code, x.co_names, x.co_consts
    elif isinstance(x, functools.partial):
        inside = x.func, x.args, sorted(x.keywords.items())
    elif isinstance(x, MethodType):
        inside = (x.__func__,)
    elif isinstance(x, FunctionType) and not is_library(x.__module__):
        seen.add(id(x))
        named = [x.__globals__[name] for name in _names(x.__code__) if name in x.__globals__]
        cells = [contents(cell) for cell in x.__closure__ or ()]
        inside = x.__code__, x.__defaults__, sorted((x.__kwdefaults__ or {}).items()), cells, named
    elif callable(x):
        yield str(getattr(x, "__name__", type(x).__name__))
    for part in inside:
        yield from _parts(part, seen)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
