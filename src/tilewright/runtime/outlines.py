"""Finds a kernel of Tilewright's own in the disk cache without tracing it, which takes far longer than loading it.

The cache keeps a kernel's outline, which names its binary, under a digest of all that its trace depends on: the keys
of its function and its arguments, and the text of this package. A kernel that holds any other code is always traced.
"""

import dataclasses
import enum
import functools
import hashlib
import json
import os
import sys
import time
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from tilewright.arrays.dtypes import DType
from tilewright.base.options import options
from tilewright.lang.keys import References
from tilewright.lang.source import PACKAGE_DIRECTORY
from tilewright.lang.tracing import Shape
from tilewright.runtime import cache
from tilewright.targets.target import Binary, Target

KINDS = ("cuda",)  # These targets' traces depend on nothing of the host's.

_IMPORTED_NS = time.time_ns() - 2 * 10**9  # The package's import began a little earlier.
_BY_TEXT = frozenset((bool, int, float, str, bytes, range, type(None)))
_PYTHONS_OWN = ("builtins", "functools", "math", "operator", "_operator")
_SOURCES = (".py", ".h")


class Outline(NamedTuple):
    """What a launch must know of a kernel beside its binary and the classes of its arguments."""

    entry: str
    digest: str
    block: Shape
    cluster: Shape
    shared_bytes: int
    stack_bytes: int  # each fiber on the host has a stack of this size; 0 means no fibers
    pdl: bool  # the kernel uses programmatic dependent launch
    written: tuple[int, ...]  # the kernel writes the arguments at these positions


class _Unnamed(Exception):
    """A part of a key has no name that means the same in every process."""


def name_of(key: Any, target: Target) -> str | None:
    """Returns the name of the outline for a key that decides a trace, or None if the kernel must be traced."""
    if target.kind not in KINDS or options.always_trace or (package := _package_digest()) is None:
        return None
    try:
        return cache.digest_of(f"{package} {_spelled(key)}", target.name, target.toolchain())
    except (_Unnamed, RecursionError):
        return None


def recall(name: str) -> tuple[Outline, Binary] | None:
    """Returns the outline and its binary, if the cache has both."""
    if (stored := cache.find(name, cache.OUTLINE)) is None:
        return None
    outline = Outline(*[tuple(x) if type(x) is list else x for x in json.loads(stored.image)])  # type: ignore[arg-type]
    return None if (binary := cache.find(outline.digest)) is None else (outline, binary)


def remember(name: str, outline: Outline) -> None:
    """Keeps the outline, if the cache can be written."""
    cache.keep_quietly(name, cache.OUTLINE, Binary(json.dumps(outline).encode(), ""))


@functools.cache
def _package_digest() -> str | None:
    """It is None if a file has changed since the import, because the code that runs may then be another."""
    digest = hashlib.sha256(f"{sys.version} {sys.flags.optimize}".encode())
    folders = [(folder, names) for folder, _, names in os.walk(PACKAGE_DIRECTORY) if "__pycache__" not in folder]
    paths = sorted(os.path.join(folder, name) for folder, names in folders for name in names if name.endswith(_SOURCES))
    try:
        for path in paths:
            with open(path, "rb", buffering=0) as file:
                digest.update(os.fsencode(path) + hashlib.sha256(file.read()).digest())
                if os.fstat(file.fileno()).st_ctime_ns >= _IMPORTED_NS:
                    return None
    except OSError:
        return None
    return digest.hexdigest() if __file__ in paths else None  # A package that lacks its source has no digest.


def _spelled(x: Any) -> str:
    """Two keys are spelled alike only if they stand for the same code."""
    kind = type(x)
    if kind in _BY_TEXT:
        return repr(x)
    if kind is DType:
        return str(x.name)
    if isinstance(x, tuple):
        return f"{'' if kind is tuple else _path_of(kind)}({','.join(map(_spelled, x))})"
    if kind is frozenset:
        return f"{{{','.join(sorted(map(_spelled, x)))}}}"
    if kind is References:
        return _place_of(x.code)
    if kind is FunctionType and not (x.__closure__ or "<locals>" in x.__qualname__):
        return _place_of(x.__code__)
    if isinstance(x, type | FunctionType | BuiltinFunctionType | ModuleType):
        return _path_of(x)
    if isinstance(x, enum.Enum):
        return f"{_path_of(kind)}.{x.name}"
    if dataclasses.is_dataclass(x):
        return _path_of(kind) + _spelled(tuple([getattr(x, field.name) for field in dataclasses.fields(x)]))
    for name, member in vars(sys.modules.get(kind.__module__, sys)).copy().items():
        if member is x:  # It is a constant beside its class.
            return f"{_path_of(kind)} {name}"
    raise _Unnamed


def _place_of(code: CodeType) -> str:
    """Several lambdas may share a line, so their columns count too."""
    if not code.co_filename.startswith(PACKAGE_DIRECTORY):
        raise _Unnamed
    return f"<{code.co_filename}:{code.co_firstlineno} {code.co_qualname} {code.co_linetable.hex()}>"


def _path_of(x: Any) -> str:
    """Names a module, a class or a function of Tilewright's or of Python's by the way to import it."""
    module, path = (x.__name__, []) if type(x) is ModuleType else (x.__module__ or "", x.__qualname__.split("."))
    found = functools.reduce(lambda owner, name: getattr(owner, name, None), path, sys.modules.get(module))
    if found is not x or module.partition(".")[0] not in ("tilewright", *_PYTHONS_OWN):
        raise _Unnamed
    return f"<{module}:{'.'.join(path)}>"
