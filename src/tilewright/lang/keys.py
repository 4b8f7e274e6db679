"""Keys for compile-time values. Two values with equal keys trace to the same code.

A function's key covers its code and the present values of what it refers to. So a lambda written in a loop has one
key, and changing a constant or a helper that it uses gives another.
"""

import collections
import contextlib
import dis
import enum
import functools
import importlib.util
import sys
import weakref
from collections.abc import Hashable, ItemsView, KeysView, ValuesView
from contextvars import ContextVar
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from tilewright.arrays.dtypes import DType
from tilewright.arrays.frameworks import framework_of
from tilewright.base.errors import ArgumentTypeError
from tilewright.lang.joins import UNSET, contents
from tilewright.lang.origins import attributes, is_library, is_users, members

_ATOMS = frozenset((int, str, bytes, type(None), DType))
_BY_TEXT = frozenset((float, bool, complex, range))  # 1, 1.0 and True are equal, as are 0.0 and -0.0, and no NaN is
_COLLECTIONS = (tuple, list, set, frozenset, collections.deque, KeysView, ValuesView, ItemsView)
_OPEN_LIBRARIES = ("types", "argparse", "collections", "torch.nn", "tilewright.tma")  # whose objects hold the user's
MAX_ARRAY_BYTES = 4096  # of one that is compiled in

Path = tuple[str, tuple[str, ...]]  # a name and the attributes read from it
Seen = dict[Any, tuple[int, Any]]  # by id: the order of the visit, and the object, so that its id is not reused


class _References:
    """The outer names that one code object reads. Stands for the code in a key, and hashes faster."""

    def __init__(self, code: CodeType) -> None:
        self.imports: list[tuple[str, tuple[str, ...]]] = []  # a module, and the names that may be read from it
        first = code.co_varnames[:1] if code.co_argcount else ()
        found = dict.fromkeys(self._paths(code, frozenset((*code.co_freevars, *first))))
        local = [path for is_global, path in found if not is_global]
        self.globals = [path for is_global, path in found if is_global]
        self.cells = [(code.co_freevars.index(path[0]), path) for path in local if path[0] not in first]
        self.first_argument = [path for path in local if path[0] in first]

    def _paths(self, code: CodeType, outer: frozenset[str]) -> list[tuple[bool, Path]]:
        paths: list[tuple[bool, Path]] = []
        in_path = False
        instructions = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for position, instruction in enumerate(instructions):
            name, value = instruction.opname, instruction.argval
            if name in ("LOAD_ATTR", "LOAD_METHOD") and in_path:
                is_global, (root, read) = paths[-1]
                paths[-1] = is_global, (root, (*read, value))
            elif in_path := name in ("LOAD_GLOBAL", "LOAD_NAME"):
                paths.append((True, (value, ())))
            elif name == "IMPORT_NAME":
                self.imports.append(("." * instructions[position - 2].argval + value, code.co_names))
            elif "LOAD_FAST" in name or (name.endswith("DEREF") and name.startswith("LOAD")):
                for local in value if isinstance(value, tuple) else (value,):
                    if in_path := local in outer:
                        paths.append((False, (local, ())))
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                paths += self._paths(inner, outer & frozenset(inner.co_freevars))
        return paths


_references = functools.lru_cache(4096)(_References)


def key_of(x: Any, name: str) -> Any:
    """A hashable stand-in for `x` that keeps no array alive. `name` is used in errors."""
    return _key(x, name, {})


def never_changes(function: Any) -> bool:
    """Whether `function` is a library's own, so that its key will always be the same."""
    if isinstance(function, BuiltinFunctionType):
        return isinstance(function.__self__, ModuleType)
    return isinstance(function, FunctionType) and _is_published(function)


def _key(x: Any, name: str, seen: Seen) -> Any:
    kind = type(x)
    if kind in _ATOMS:
        return x
    if kind in _BY_TEXT:
        return kind, repr(x)
    if kind is FunctionType and _is_published(x):
        return x
    identity = (id(x.__func__), id(x.__self__)) if kind is MethodType else id(x)
    if identity in seen:
        return seen[identity][:1]
    seen[identity] = len(seen), x
    if kind is FunctionType:
        return _function_key(x, seen)
    if kind is tuple or kind is list:
        return kind, *[_key(item, name, seen) for item in x]
    if kind is MethodType:
        return _method_key(x.__func__, x.__self__, name, seen)
    if kind is functools.partial:
        return kind, _key([x.func, x.args, x.keywords], name, seen)
    if isinstance(x, staticmethod | classmethod):
        return kind, _key(x.__func__, name, seen)
    if isinstance(x, property | functools.cached_property):
        return kind, _key(x.fget if isinstance(x, property) else x.func, name, seen)
    if isinstance(x, BuiltinFunctionType):
        return x.__qualname__, _key(x.__self__, name, seen)
    if isinstance(x, ModuleType | type):
        if isinstance(x, enum.EnumType) or not is_users(x):
            return x
        return x, _named_key(members(x), x.__name__, seen), _key(getattr(x, "__bases__", None), name, seen)
    return _object_key(x, name, seen)


def _is_published(function: FunctionType) -> bool:
    """Whether a library defines and wraps the function at its top level, so that it holds nothing of the user's."""
    is_local = "<locals>" in function.__qualname__
    return not is_local and is_library(function.__module__) and is_library(function.__globals__.get("__name__"))


def _object_key(x: Any, name: str, seen: Seen) -> Any:
    kind, numpy = type(x), sys.modules.get("numpy")
    if numpy is not None and isinstance(x, numpy.ndarray | numpy.generic) and x.nbytes <= MAX_ARRAY_BYTES:
        return kind, x.dtype, x.shape, _key(x.tolist(), name, seen) if x.dtype.hasobject else x.tobytes()
    if framework_of(x) is not None:
        raise ArgumentTypeError(
            f"`{name}` is an array, whose values cannot be compiled in; pass it as an argument of the kernel, "
            "or in epilogue_args"
        )
    inside: Any = None
    if isinstance(x, enum.Enum):
        return kind, x
    if isinstance(x, dict | MappingProxyType):
        inside = tuple([(_key(k, name, seen), _key(v, f"{name}[{k!r}]", seen)) for k, v in x.items()])
    elif isinstance(x, _COLLECTIONS):
        inside = _key(list(x), name, seen)
    elif isinstance(x, weakref.ref):
        inside = _key(x(), name, seen)
    elif isinstance(x, ContextVar):
        with contextlib.suppress(LookupError):
            inside = _key([x.get()], name, seen)
    elif isinstance(x, int | float | str):
        inside = repr(x)
    elif not (is_users(kind) or hasattr(kind, "__dataclass_fields__") or kind.__module__.startswith(_OPEN_LIBRARIES)):
        if hasattr(x, "__wrapped__"):
            return kind, _key(x.__wrapped__, name, seen)
        return kind, x if isinstance(x, Hashable) else repr(x)
    return _key(kind, name, seen), inside, _named_key(attributes(x), name, seen)


def _named_key(parts: dict[str, object], owner: str, seen: Seen) -> Any:
    return tuple([(name, _key(x, f"{owner}.{name}", seen)) for name, x in parts.items()])


def _function_key(function: FunctionType, seen: Seen) -> Any:
    references, scope = _references(function.__code__), function.__globals__
    key: list[Hashable] = [references]
    if not is_library(scope.get("__name__")):
        for path in references.globals:
            key.append(_path_key(scope.get(path[0], UNSET), path, seen))
        for relative, names in references.imports:
            module = sys.modules.get(importlib.util.resolve_name(relative, scope.get("__package__")))
            if module is not None and is_users(module):
                key.append(_named_key({k: v for k, v in members(module).items() if k in names}, relative, seen))
    for position, path in references.cells:
        key.append(_path_key(contents(function.__closure__[position]), path, seen))  # type: ignore[index]
    if function.__defaults__ or function.__kwdefaults__:
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
        defaults = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
        key += [(name, _key(x, name, seen)) for name, x in (defaults | (function.__kwdefaults__ or {})).items()]
    if function.__dict__:
        key.append(_named_key(function.__dict__, function.__name__, seen))
    return tuple(key)


def _method_key(function: Any, instance: Any, name: str, seen: Seen) -> Any:
    """Covers only the attributes that the method reads, since its object may also hold weights."""
    code = getattr(function, "__code__", None)
    if code is None or not code.co_argcount or "__class__" in code.co_freevars:
        return _key(function, name, seen), _key(instance, name, seen)
    return _key(function, name, seen), *[_path_key(instance, path, seen) for path in _references(code).first_argument]


def _path_key(x: Any, path: Path, seen: Seen) -> Any:
    name, read = path
    for attribute in read:
        if type(x) is not ModuleType and attribute not in ("shape", "dtype", "ndim") and framework_of(x) is not None:
            break
        try:
            x, name = getattr(x, attribute), f"{name}.{attribute}"
        except AttributeError:  # on a path that the trace never takes
            return UNSET
        except Exception:  # a property that works only in a kernel
            break
    return UNSET if x is UNSET else _key(x, name, seen)
