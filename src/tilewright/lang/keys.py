"""Keys for compile-time values. Two values with equal keys trace to the same code.

A function's key covers its code and the present values of what it refers to. So a lambda written in a loop has one
key, and changing a constant or a helper that it uses gives another. A key looks only into what it can see whole: the
user's own objects, plain containers, and what `purity.py` lists. A value that reaches anything else is `Opaque`.
"""

import array
import builtins
import collections
import contextlib
import dis
import enum
import functools
import importlib.util
import operator
import re
import sys
import weakref
from collections.abc import Hashable, ItemsView, KeysView, ValuesView
from contextvars import ContextVar
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from tilewright.arrays.dtypes import DType
from tilewright.arrays.frameworks import framework_of
from tilewright.base.bounded import BoundedDict
from tilewright.base.errors import ArgumentTypeError
from tilewright.lang.joins import UNSET, contents
from tilewright.lang.origins import attributes, is_library, is_users, members
from tilewright.lang.purity import is_logging, is_pure, is_pure_module

_ATOMS = frozenset((int, str, bytes, type(None), DType))
_BY_TEXT = frozenset((float, bool, complex, range))  # 1, 1.0 and True are equal, as are 0.0 and -0.0, and no NaN is
_COLLECTIONS = (tuple, list, set, frozenset, collections.deque, KeysView, ValuesView, ItemsView)
_NAMESPACES = (type, ModuleType)
_NEVER_PURE = frozenset((tuple, list, dict, set, MethodType, staticmethod, classmethod, property, functools.partial))
_PRINTED_WHOLE = (int, float, complex, str, bytes, bytearray, array.array)
_PICKLED_WHOLE = frozenset((slice, operator.attrgetter, operator.itemgetter, operator.methodcaller))
_PRESENCE = "<present>"  # This ends a path of which only `hasattr` asks.
_PLAIN_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_DEREF", "LOAD_GLOBAL")
_SUNDER = re.compile(r"_[^_]\w*_")  # These names are an enumeration's bookkeeping.
_WRITTEN_IN_C = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
MAX_OBJECTS = 2000  # Tracing a function again is cheaper than looking at more.
MAX_ARRAY_BYTES = 4096  # a larger array is not compiled in

Path = tuple[str, tuple[str, ...]]  # a name and the attributes read from it

_pure: BoundedDict[int, Any] = BoundedDict(4096)  # This holds what `is_pure` has accepted, by id.


class Opaque:
    """The key of a value that may read state which no key can see. It equals no other key, so every cache misses."""

    __slots__ = ()


class _Unseen(Exception):
    """Ends a walk that has reached something which it cannot see whole."""


class _Seen(dict[Any, tuple[int, Any]]):
    """The objects of one walk by id, each with the order of its visit. Holding one keeps its id from being reused."""

    array: str | None = None  # This names the first array that is too large to be a constant.
    in_library = False  # This says whether the walk has read the attributes of a library's object.


class References:
    """The outer names that one code object reads. It stands for the code in a key, and hashes faster.

    A call of `getattr` or `hasattr` with a literal name extends a path. `builtins` has those that it relies on.
    """

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.imports: list[tuple[str, tuple[str, ...]]] = []  # each has a module and the names read from it
        self.builtins: set[str] = set()
        first = code.co_varnames[:1] if code.co_argcount else ()
        found = dict.fromkeys(self._paths(code, frozenset((*code.co_freevars, *first))))
        local = [path for is_global, path in found if not is_global]
        self.globals = [path for is_global, path in found if is_global]
        self.cells = [(code.co_freevars.index(path[0]), path) for path in local if path[0] not in first]
        self.first_argument = [path for path in local if path[0] in first]

    def _paths(self, code: CodeType, outer: frozenset[str]) -> list[tuple[bool, Path]]:
        paths: list[tuple[bool, Path]] = []
        in_path, start = False, 0
        instructions = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for position, instruction in enumerate(instructions):
            name, value = instruction.opname, instruction.argval
            if name in ("LOAD_ATTR", "LOAD_METHOD") and in_path:
                is_global, (root, read) = paths[-1]
                paths[-1] = is_global, (root, (*read, value))
            elif in_path and (function := _attribute_function(instructions, start, position)):
                is_global, (root, read) = paths[-1]
                paths[-1], in_path = (is_global, (root, (*read, value, *[_PRESENCE] * (function == "hasattr")))), False
                self.builtins.add(function)
            elif in_path := name in ("LOAD_GLOBAL", "LOAD_NAME"):
                paths.append((True, (value, ())))
                start = position
            elif name == "IMPORT_NAME":
                self.imports.append(("." * instructions[position - 2].argval + value, code.co_names))
            elif "LOAD_FAST" in name or (name.endswith("DEREF") and name.startswith("LOAD")):
                for local in value if isinstance(value, tuple) else (value,):
                    if in_path := local in outer:
                        paths.append((False, (local, ())))
                        start = 0 if isinstance(value, tuple) else position
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                paths += self._paths(inner, outer & frozenset(inner.co_freevars))
        return paths


def _attribute_function(instructions: list[dis.Instruction], start: int, end: int) -> str | None:
    """Returns "getattr" or "hasattr" if the value that is loaded from `start` to `end` is the object of such a call.

    The name must be a literal, and any default a constant or a variable.
    """
    callee, literal, following = instructions[max(start - 1, 0)], instructions[end], instructions[end + 1 : end + 3]
    if callee.opname != "LOAD_GLOBAL" or callee.argval not in ("getattr", "hasattr"):
        return None
    if literal.opname != "LOAD_CONST" or type(literal.argval) is not str or len(following) < 2:
        return None
    has_default = following[0].opname in _PLAIN_LOADS
    call = following[has_default]
    is_call = call.opname in ("PRECALL", "CALL") and call.arg == 2 + has_default
    return callee.argval if is_call and not any(x.is_jump_target for x in instructions[start : end + 2]) else None


references_of = functools.lru_cache(4096)(References)


def key_of(x: Any, name: str) -> Any:
    """Returns a hashable stand-in for `x` that keeps no array alive. `name` is used in errors."""
    try:
        key = _key(x, name, seen := _Seen())
    except (_Unseen, RecursionError):
        return Opaque()
    if seen.array is None:
        return key
    if seen.in_library:  # An optimizer keeps its settings beside its parameters.
        return Opaque()
    raise ArgumentTypeError(
        f"`{seen.array}` is an array, whose values cannot be compiled in; pass it as an argument of the kernel, "
        "or in epilogue_args or score_args"
    )


def never_changes(function: Any) -> bool:
    """Returns whether `function` is a library's own, so that its key will always be the same."""
    return is_pure(function)


def sealed_code(function: Any) -> CodeType | None:
    """Returns the code of a plain function that refers to nothing outside itself, and so needs no other key."""
    if type(function) is not FunctionType or function.__defaults__ or function.__kwdefaults__:
        return None
    references = references_of(function.__code__)
    return None if references.globals or references.cells or references.imports else function.__code__


class Watch:
    """Tells whether some values still trace to the code that they did when it was made."""

    def __init__(self, *values: Any) -> None:
        self._values, self.key = values, key_of(values, "the kernel")

    def is_needed(self) -> bool:
        """Returns whether the values reach a function or a class of the user's. Tilewright's own never change."""
        if type(self.key) is Opaque:
            return True
        _key(self._values, "the kernel", seen := _Seen())
        return any(isinstance(x, FunctionType | type | ModuleType) for _, x in seen.values())

    def holds(self) -> bool:
        return bool(key_of(self._values, "the kernel") == self.key)


def _key(x: Any, name: str, seen: _Seen) -> Any:
    kind = type(x)
    if kind in _ATOMS or id(x) in _pure:
        return x
    if kind in _BY_TEXT:
        return kind, repr(x)
    identity = (id(x.__func__), id(x.__self__)) if kind is MethodType else id(x)
    if identity in seen:
        return seen[identity][:1]
    if _may_be_pure(x) and is_pure(x):
        return _pure.setdefault(id(x), x)
    if (count := len(seen)) > MAX_OBJECTS:
        raise _Unseen
    seen[identity] = count, x
    if kind is FunctionType:
        return _function_key(x, seen)
    if kind is tuple or kind is list:
        return kind, *[_key(item, name, seen) for item in x]
    if kind is MethodType:
        return _method_key(x.__func__, x.__self__, name, seen)
    if isinstance(x, _NAMESPACES):
        return _namespace_key(x, seen)
    if kind is functools.partial:
        return kind, _key([x.func, x.args, x.keywords], name, seen)
    if isinstance(x, staticmethod | classmethod):
        return kind, _key(x.__func__, name, seen)
    if isinstance(x, property):
        return kind, _key(x.fget, name, seen), _key(x.fset, name, seen)
    if isinstance(x, functools.cached_property):
        return kind, _key(x.func, name, seen)
    if isinstance(x, BuiltinFunctionType | MethodWrapperType):
        if isinstance(x.__self__, ModuleType | None):
            raise _Unseen
        return x.__qualname__, _key(x.__self__, name, seen)
    return _object_key(x, name, seen)


def _may_be_pure(x: Any) -> bool:
    """Rules out the user's own objects quickly, which spares them the whole of `is_pure` on each call."""
    if (kind := type(x)) is FunctionType:
        return is_library(x.__globals__.get("__name__"))
    return kind not in _NEVER_PURE and not is_users(x if isinstance(x, _NAMESPACES) else kind)


def _namespace_key(x: ModuleType | type, seen: _Seen) -> Any:
    """Keys a class or a module as a whole, since any member may be looked up by name."""
    if not is_users(x):
        raise _Unseen
    if isinstance(x, ModuleType):
        if type(x) is not ModuleType or "__getattr__" in vars(x):
            raise _Unseen
        return x, _named_key(members(x), x.__name__, seen)
    if isinstance(x, enum.EnumType):
        return x, _named_key(dict(x.__members__), x.__name__, seen)
    return x, _named_key(members(x), x.__name__, seen), *[_key(base, "", seen) for base in (type(x), *x.__bases__)]


@functools.lru_cache(1024)
def _is_plain_enum(cls: enum.EnumType) -> bool:
    """Returns whether the members of an enumeration are only names for their values, with no methods but Python's."""
    defined = [item for base in cls.__mro__ if not is_pure(base) for item in members(base).items()]
    return all(is_pure(x) or name in cls.__members__ or _SUNDER.fullmatch(name) for name, x in defined)


def _object_key(x: Any, name: str, seen: _Seen) -> Any:
    kind: Any = type(x)
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(x, numpy.ndarray | numpy.generic) and x.nbytes <= MAX_ARRAY_BYTES:
        return kind, x.dtype, x.shape, _key(x.tolist(), name, seen) if x.dtype.hasobject else x.tobytes()
    if isinstance(x, enum.Enum):
        if not _is_plain_enum(kind):
            raise _Unseen
        own = {key: part for key, part in vars(x).items() if not key.startswith("_") or not key.endswith("_")}
        return kind, x, _key(x.value, name, seen), _named_key(own, name, seen)
    if _is_array(x):
        seen.array = seen.array or name
        return None
    inside: Any = None
    if isinstance(x, dict | MappingProxyType):
        inside = tuple([(_key(k, name, seen), _key(v, f"{name}[{k!r}]", seen)) for k, v in x.items()])
        if isinstance(x, collections.defaultdict):
            inside = inside, _key(x.default_factory, name, seen)
    elif isinstance(x, _COLLECTIONS):
        inside = _key(list(x), name, seen)
    elif isinstance(x, weakref.ref):
        inside = _key(x(), name, seen)
    elif isinstance(x, ContextVar):
        with contextlib.suppress(LookupError):
            inside = _key([x.get()], name, seen)
    elif isinstance(x, _PRINTED_WHOLE):
        inside = native_base(kind).__repr__(x)  # A subclass's own may round.
    elif kind in _PICKLED_WHOLE:
        inside = _key(x.__reduce__(), name, seen)
    elif is_pure_module(kind.__module__) and hasattr(x, "__wrapped__"):
        if hasattr(x, "cache_clear") and sealed_code(x.__wrapped__) is None:  # Its results may be of earlier values.
            raise _Unseen
        return kind, _key(x.__wrapped__, name, seen)
    elif native_base(kind) not in (object, SimpleNamespace):
        raise _Unseen
    else:
        return _key(kind, name, seen), _named_key(attributes(x), name, seen)
    return kind if native_base(kind) is kind else _key(kind, name, seen), inside, _named_key(attributes(x), name, seen)


def _is_array(x: Any) -> bool:
    """A dictionary whose items are also its attributes may raise any error for a name that it lacks."""
    return not isinstance(x, dict) and framework_of(x) is not None


@functools.lru_cache(1024)
def native_base(cls: type) -> Any:
    """Returns the nearest base that is written in C, whose instances may hold more than their attributes show."""
    return next(base for base in cls.__mro__ if base.__flags__ & _WRITTEN_IN_C)


def _named_key(parts: dict[str, object], owner: str, seen: _Seen) -> Any:
    return tuple([(name, _key(x, f"{owner}.{name}", seen)) for name, x in parts.items()])


def _function_key(function: FunctionType, seen: _Seen) -> Any:
    references, scope = references_of(function.__code__), function.__globals__
    key: list[Hashable] = [references]
    if references.builtins and not references.builtins.isdisjoint(scope):  # The module has functions of those names.
        raise _Unseen
    if not is_library(module := scope.get("__name__")):
        for path in references.globals:
            if (root := scope.get(path[0], UNSET)) is UNSET:
                root = getattr(builtins, path[0], UNSET)
            key.append(_path_key(root, path, seen))
        for relative, names in references.imports:
            key.append(_import_key(importlib.util.resolve_name(relative, scope.get("__package__")), names, seen))
    elif not is_pure_module(module):
        raise _Unseen
    for position, path in references.cells:
        key.append(_path_key(contents(function.__closure__[position]), path, seen))  # type: ignore[index]
    if function.__defaults__ or function.__kwdefaults__:
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
        defaults = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
        key += [(name, _key(x, name, seen)) for name, x in (defaults | (function.__kwdefaults__ or {})).items()]
    if function.__dict__:
        key.append(_named_key(function.__dict__, function.__name__, seen))
    return tuple(key)


def _import_key(name: str, names: tuple[str, ...], seen: _Seen) -> Any:
    """Covers those of `names` that an imported module has, and its package too, which `import a.b` binds."""
    key = []
    for module in map(sys.modules.get, dict.fromkeys((name, name.partition(".")[0]))):
        if module is None:
            raise _Unseen
        if not is_pure(module):
            if module.__name__ != "tilewright" and not (is_users(module) and "__getattr__" not in vars(module)):
                raise _Unseen
            key.append(_named_key({k: getattr(module, k) for k in names if hasattr(module, k)}, name, seen))
    return tuple(key)


def _method_key(function: Any, instance: Any, name: str, seen: _Seen) -> Any:
    """Covers only the attributes that the method reads, since its object may also hold weights."""
    if is_logging(function):
        return function
    code = getattr(function, "__code__", None)
    if code is None or not code.co_argcount or "__class__" in code.co_freevars:
        return _key(function, name, seen), _key(instance, name, seen)
    return _key(function, name, seen), *[_path_key(instance, path, seen) for path in references_of(code).first_argument]


def _path_key(x: Any, path: Path, seen: _Seen) -> Any:
    name, read = path
    for attribute in read:
        if attribute is _PRESENCE:
            return True
        if type(x) is not ModuleType:
            if _is_array(x):
                if attribute not in ("shape", "dtype", "ndim"):
                    break
            elif is_library(module := type(x).__module__) and module != "builtins" and not is_pure_module(module):
                seen.in_library = True
            elif type(getter := getattr(type(x), attribute, None)) is property and is_users(type(x)):
                _method_key(getter.fget, x, name, seen)  # Its value may be another at each read, as a random one is.
        try:
            x, name = getattr(x, attribute), f"{name}.{attribute}"
        except AttributeError:  # the trace never takes this path
            return UNSET
        except Exception:  # this property works only in a kernel
            break
    return UNSET if x is UNSET else _key(x, name, seen)
