"""Keys for compile-time values. Two values with equal keys trace to the same code.

A function's key covers its code and the present values of what it refers to. So a lambda written in a loop has one
key, and changing a constant or a helper that it uses gives another.
"""

import dis
import enum
import functools
import sys
from collections.abc import Hashable
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from tilewright.arrays.dtypes import DType
from tilewright.arrays.frameworks import framework_of
from tilewright.base.errors import ArgumentTypeError
from tilewright.lang.origins import attributes, is_library

_ATOMS = frozenset((int, str, bytes, type(None), DType, range))
_MAX_ARRAY_BYTES = 4096
_MISSING = object()

Path = tuple[str, tuple[str, ...]]  # a name and the attributes read from it


class _References:
    """The outer names that one code object reads. Stands for the code in a key, and hashes faster."""

    def __init__(self, code: CodeType) -> None:
        found = dict.fromkeys(self._paths(code, frozenset(code.co_freevars)))
        self.globals = [path for is_global, path in found if is_global]
        self.cells = [(code.co_freevars.index(path[0]), path) for is_global, path in found if not is_global]
        first = code.co_varnames[:1] if code.co_argcount else ()
        self.first_argument = list(
            dict.fromkeys(path for is_global, path in self._paths(code, frozenset(first)) if not is_global)
        )

    def _paths(self, code: CodeType, outer: frozenset[str]) -> list[tuple[bool, Path]]:
        paths: list[tuple[bool, Path]] = []
        in_path = False
        for instruction in dis.get_instructions(code):
            name, value = instruction.opname, instruction.argval
            if name in ("LOAD_ATTR", "LOAD_METHOD") and in_path and not instruction.is_jump_target:
                is_global, (root, read) = paths[-1]
                paths[-1] = is_global, (root, (*read, value))
            elif name in ("LOAD_GLOBAL", "LOAD_NAME"):
                paths.append((True, (value, ())))
                in_path = True
            elif name != "EXTENDED_ARG":
                in_path = False
                if "LOAD_FAST" in name or (name.endswith("DEREF") and name.startswith("LOAD")):
                    for local in value if isinstance(value, tuple) else (value,):
                        if in_path := local in outer:
                            paths.append((False, (local, ())))
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                paths += self._paths(inner, outer & frozenset(inner.co_freevars))
        return paths


_references = functools.lru_cache(4096)(_References)


def key_of(x: Any, name: str, seen: tuple[int, ...] = ()) -> Any:
    """A hashable stand-in for `x` that keeps no array alive. `name` is used in errors."""
    kind = type(x)
    if kind in _ATOMS:
        return x
    if kind is float or kind is bool or kind is complex:
        return kind, repr(x)  # 1, 1.0 and True are equal, as are 0.0 and -0.0, and NaN is not equal to itself
    if kind is FunctionType and is_library(x.__globals__.get("__name__")) and not hasattr(x, "__wrapped__"):
        return x
    if id(x) in seen:
        return "recursion", seen.index(id(x))
    seen = (*seen, id(x))
    if kind is FunctionType:
        return _function_key(x, seen)
    if isinstance(x, tuple | list):
        return kind, *[key_of(item, name, seen) for item in x]
    if isinstance(x, dict):
        return kind, *[key_of(item, name, seen) for item in x.items()]
    if isinstance(x, set | frozenset):
        return kind, frozenset([key_of(item, name, seen) for item in x])
    if kind is MethodType:
        return _method_key(x.__func__, x.__self__, name, seen)
    if kind is functools.partial:
        return kind, key_of((x.func, x.args, x.keywords), name, seen)
    if isinstance(x, staticmethod | classmethod):
        return kind, key_of(x.__func__, name, seen)
    if isinstance(x, property | functools.cached_property):
        return kind, key_of(x.fget if isinstance(x, property) else x.func, name, seen)
    return _object_key(x, name, seen)


def _object_key(x: Any, name: str, seen: tuple[int, ...]) -> Any:
    kind = type(x)
    if isinstance(x, ModuleType | type):
        if is_library(x.__name__ if isinstance(x, ModuleType) else x.__module__) or isinstance(x, enum.EnumType):
            return x
        members = {k: v for k, v in vars(x).items() if not k.startswith("__") or isinstance(v, FunctionType)}
        return x, key_of(members, name, seen), key_of(getattr(x, "__bases__", ()), name, seen)
    if isinstance(x, BuiltinFunctionType):
        return x.__qualname__, key_of(x.__self__, name, seen)
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(x, numpy.ndarray | numpy.generic) and x.nbytes <= _MAX_ARRAY_BYTES:
        return kind, x.dtype, x.shape, x.tobytes()
    if framework_of(x) is not None:
        raise ArgumentTypeError(
            f"`{name}` is an array, whose values cannot be compiled in; pass it as an argument of the kernel, "
            "or in epilogue_args"
        )
    if isinstance(x, enum.Enum) or (is_library(kind.__module__) and not hasattr(x, "__dataclass_fields__")):
        if hasattr(x, "__wrapped__"):
            return kind, key_of(x.__wrapped__, name, seen)
        if kind is not SimpleNamespace and not kind.__module__.startswith(("torch.nn", "argparse")):
            return (kind, x) if isinstance(x, Hashable) else (kind, repr(x))
    if isinstance(x, int | float | str):
        return kind, repr(x)
    return key_of(kind, name, seen), *[(k, key_of(v, f"{name}.{k}", seen)) for k, v in attributes(x).items()]


def _function_key(function: FunctionType, seen: tuple[int, ...]) -> Any:
    references = _references(function.__code__)
    key: list[Hashable] = [references]
    scope = function.__globals__
    if not is_library(scope.get("__name__")):
        for path in references.globals:
            key.append(_path_key(scope.get(path[0], _MISSING), path, seen))
    for position, path in references.cells:
        try:
            root = function.__closure__[position].cell_contents  # type: ignore[index]
        except ValueError:
            root = _MISSING
        key.append(_path_key(root, path, seen))
    if function.__defaults__ or function.__kwdefaults__:
        key.append(key_of((function.__defaults__, function.__kwdefaults__), f"a default of {function.__name__}", seen))
    return tuple(key)


def _method_key(function: Any, instance: Any, name: str, seen: tuple[int, ...]) -> Any:
    """Covers only the attributes that the method reads, since its object may also hold weights."""
    if (marker := id(function) ^ id(instance)) in seen:
        return "recursion", seen.index(marker)
    seen = (*seen, marker)
    code = getattr(function, "__code__", None)
    if code is None or not code.co_argcount or "__class__" in code.co_freevars:
        return key_of(function, name, seen), key_of(instance, name, seen)
    paths = _references(code).first_argument
    return key_of(function, name, seen), *[_path_key(instance, path, seen) for path in paths]


def _path_key(x: Any, path: Path, seen: tuple[int, ...]) -> Any:
    name, read = path
    for attribute in read:
        if type(x) is not ModuleType and attribute not in ("shape", "dtype", "ndim") and framework_of(x) is not None:
            break
        try:
            x = getattr(x, attribute, _MISSING)
        except Exception:  # a property on a path that the trace may never take
            break
    return None if x is _MISSING else key_of(x, ".".join((name, *read)) if type(x) is not FunctionType else name, seen)
