"""Copies a user's function together with the values that it reads.

A snapshot has the function's code and a copy of each value that the code reads. An object of which it reads only some
attributes becomes a stand-in with those, so the snapshot of a model's method does not hold the model.
"""

import builtins
import collections
import enum
import functools
import logging
import sys
from collections.abc import Container, Hashable, Iterable, Sequence
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from tilewright.arrays.dtypes import DType
from tilewright.lang.joins import UNSET, contents
from tilewright.lang.keys import MAX_ARRAY_BYTES, MAX_OBJECTS, native_base, references_of
from tilewright.lang.origins import attributes, is_library, is_users, members
from tilewright.lang.purity import is_logging, is_pure, is_pure_module

Handle = Any  # What a `Reader` has for a value.
Paths = Sequence[tuple[str, ...]]  # The chains of attributes that are read from a value. An empty one uses it whole.

_WHOLE: Paths = ((),)
_CONSTANTS = frozenset((bool, int, float, complex, str, bytes, range, type(None)))
_SEQUENCES = (tuple, set, frozenset)
_MUTABLES = (collections.OrderedDict, collections.defaultdict, dict, collections.deque, list)  # Subclasses come first.


class Opened(NamedTuple):
    """The parts of a function. `cells` has the values of its free variables."""

    code: CodeType
    scope: dict[str, Any]
    cells: dict[str, Handle]
    defaults: Handle
    keyword_defaults: Handle


class Reader:
    """Reads the values that a function captures. A compiler's subclass reads symbolic ones, and guards them."""

    def kind(self, x: Handle) -> type:
        """Returns the value's type."""
        return type(x)

    def constant(self, x: Handle) -> Any:
        """Returns a number, a string or None."""
        return x

    def peek(self, x: Handle) -> Any:
        """Returns the object with no guard, or `UNSET` if it does not exist yet."""
        return x

    def identity(self, x: Handle) -> int:
        """Returns a number that only handles of the same object share."""
        return id(x)

    def same(self, x: Handle) -> Any:
        """Returns the object, which the snapshot then shares with the function."""
        return x

    def unknown(self, x: Handle, name: str) -> Any:
        """Works as `same`, for an object whose state cannot be copied."""
        return x

    def apply(self, function: Any, x: Handle, *constants: Any) -> Handle:
        """Calls one of Python's functions on the value."""
        return function(x, *constants)

    def has(self, x: Handle, name: str) -> bool:
        """Says whether the value has an attribute."""
        return hasattr(x, name)

    def attribute(self, x: Handle, name: str) -> Handle:
        """Returns an attribute of the value."""
        return getattr(x, name)

    def items(self, x: Handle) -> Sequence[Handle]:
        """Returns what iterating over the value gives."""
        return list(x)

    def attribute_names(self, x: Handle) -> Iterable[str]:
        """Returns the names of an instance's own attributes."""
        return attributes(x)

    def opened(self, function: Handle, name: str) -> Opened:
        """Returns the parts of a function."""
        code = function.__code__
        cells = dict(zip(code.co_freevars, map(contents, function.__closure__ or ()), strict=True))
        return Opened(code, function.__globals__, cells, function.__defaults__, function.__kwdefaults__)

    def global_value(self, scope: dict[str, Any], name: str) -> Handle:
        """Returns what a global or built-in name stands for."""
        return scope[name] if name in scope else getattr(builtins, name)


class Snapshot(NamedTuple):
    """A function's copy.

    Attributes:
        is_whole: Whether all that can change has been copied.
        met_unknown: Whether it shares an object that could not be looked into.
    """

    function: Any
    is_whole: bool
    met_unknown: bool


def snapshot(function: Handle, name: str, reader: Reader) -> Snapshot:
    """Copies all that can be copied of a function, or of a tuple of functions and Nones."""
    walk = _Walk(reader, {})
    copy = walk.of(function, name)
    if walk.shared:  # What a shared class reaches must be shared everywhere, or `is` would tell it from its copy.
        copy = _Walk(reader, walk.shared).of(function, name)
    return Snapshot(copy, walk.is_whole, walk.met_unknown)


def shallow_copy(x: Any) -> Any:
    """Keeps what a function's variables are bound to now, and shares those objects with it."""
    if type(x) is tuple:
        return tuple(map(shallow_copy, x))
    if type(x) is not FunctionType or is_library(x.__globals__.get("__name__")):
        return x
    cells = tuple(CellType() if (held := contents(cell)) is UNSET else CellType(held) for cell in x.__closure__ or ())
    read = {name for name, _ in references_of(x.__code__).globals}
    copy = FunctionType(x.__code__, _scope(x.__globals__, read), x.__name__, x.__defaults__, cells)
    copy.__kwdefaults__, copy.__dict__ = x.__kwdefaults__, x.__dict__
    return copy


def _scope(whole: dict[str, Any], read: Container[str] = ()) -> dict[str, Any]:
    """A copy of the globals that a function does not read would keep their arrays alive."""
    return {name: value for name, value in whole.items() if name in read or name.startswith("__")}


class _StandIn:
    """Holds the attributes that a function reads of an object, which it calls by `__name`."""

    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, attribute: str) -> Any:
        raise AttributeError(f"`{self.__name}` has no attribute {attribute!r}")


class _Walk:
    """One walk over all that a function reads.

    Attributes:
        shared: The objects that are not copied because a class of the user's reaches them, by id. No class is copied.
        is_whole, met_unknown: Those of the `Snapshot`.
    """

    def __init__(self, reader: Reader, shared: dict[Hashable, Any]) -> None:
        self.reader, self.shared, self.is_whole, self.met_unknown = reader, dict(shared), True, False
        self._copies: dict[Hashable, Any] = dict(shared)
        self._held: list[Handle] = []  # Holding an object keeps its id from being reused.
        self._open: set[Hashable] = set()
        self._classes: set[type] = set()
        self._in_class = False

    def of(self, x: Handle, name: str, paths: Paths = _WHOLE) -> Any:
        """Returns the copy of `x`, as far as `paths` read it."""
        reader = self.reader
        kind = reader.kind(x)
        if kind in _CONSTANTS:
            return reader.constant(x)
        if kind in _SEQUENCES or (issubclass(kind, tuple) and is_pure(kind)):
            return self._once(x, name, lambda _: kind([self.of(item, name) for item in reader.items(x)]))
        if kind in _MUTABLES:
            return self._once(x, name, lambda note: self._filled(note(kind()), x, name))
        real = reader.peek(x)
        if kind is DType or (real is not UNSET and is_pure(real)):
            return reader.same(x)
        if isinstance(real, logging.Logger | logging.LoggerAdapter) and _only_logs(real, paths):
            return reader.same(x)
        if _is_numpy_constant(real):
            return self._once(x, name, lambda _: real.copy(order="K"))
        if () not in paths and kind is not FunctionType and self._fill(stand_in := _StandIn(name), x, name, paths):
            return stand_in
        if kind is FunctionType:
            return self._once(x, name, lambda note: self._function(x, name, note))
        if kind is MethodType:
            return self._method(x, name)
        if kind is functools.partial:
            function, arguments, keywords = (self._part(x, name, part) for part in ("func", "args", "keywords"))
            return self._once(x, name, lambda _: kind(function, *arguments, **keywords))
        if isinstance(real, type) and is_users(real) and not isinstance(real, enum.EnumType):
            self._share_class(x, real)
            return reader.same(x)
        if isinstance(real, enum.Enum | enum.EnumType):
            self.is_whole = False
            return reader.same(x)
        if _is_plain(kind, real):
            return self._once(x, name, lambda note: self._instance(x, name, kind, note))
        return self._unknown(x, name)

    def _once(self, x: Handle, name: str, make: Any) -> Any:
        """Gives an object one copy, however often it is reached. A compiler must guard each route, so each is walked.

        `make` gets a function that notes a copy which is yet to be filled, and returns that copy.
        """
        real, identity = self.reader.peek(x), self.reader.identity(x)

        def note(copy: Any) -> Any:
            self._copies.setdefault(identity, copy)
            return copy

        if identity in self._open or len(self._held) > MAX_OBJECTS:
            return self._copies[identity] if identity in self._copies else self._unknown(x, name)
        self._held.append((x, real))
        if self._in_class and real is not UNSET:
            self.shared[identity] = real
        self._open.add(identity)
        made = make(note)
        self._open.remove(identity)
        return self._copies.setdefault(identity, made)

    def _unknown(self, x: Handle, name: str) -> Any:
        self.is_whole, self.met_unknown = False, True
        return self.reader.unknown(x, name)

    def _part(self, x: Handle, name: str, attribute: str) -> Any:
        return self.of(self.reader.attribute(x, attribute), f"{name}.{attribute}")

    def _filled(self, copy: Any, x: Handle, name: str) -> Any:
        """Copies a container's items, past any methods that a subclass overrides."""
        reader = self.reader
        base: Any = next(base for base in _MUTABLES if isinstance(copy, base))
        if base is collections.deque:
            collections.deque.__init__(copy, (), self._part(x, name, "maxlen"))
        elif base is collections.defaultdict:
            copy.default_factory = self._part(x, name, "default_factory")
        if not issubclass(base, dict):
            base.extend(copy, [self.of(item, name) for item in reader.items(x)])
            return copy
        for pair in reader.items(reader.apply(_items if type(copy) is base else _dict_items, x)):
            key, value = reader.items(pair)
            base.__setitem__(copy, copied := self.of(key, name), self.of(value, f"{name}[{copied!r}]"))
        return copy

    def _fill(self, stand_in: _StandIn, x: Handle, name: str, paths: Paths) -> bool:
        """Copies the attributes that are read. It fails if a stand-in cannot have one, or it works only in a kernel."""
        for attribute, rest in _grouped((path[0], path[1:]) for path in paths).items():
            if hasattr(_StandIn, attribute) or attribute == "__dict__":
                return False
            try:
                if not self.reader.has(x, attribute):
                    continue
                value = self.reader.attribute(x, attribute)
            except Exception:
                return False
            setattr(stand_in, attribute, self.of(value, f"{name}.{attribute}", rest))
        return True

    def _function(self, x: Handle, name: str, note: Any) -> Any:
        code, scope, values, defaults, keyword_defaults = self.reader.opened(x, name)
        references, is_own = references_of(code), not is_library(scope.get("__name__"))
        if not references.builtins.isdisjoint(scope):
            return self._unknown(x, name)
        if references.imports if is_own else not is_pure_module(scope.get("__name__")):
            self._unknown(x, name)
        copied = _scope(scope) if is_own else scope
        cells = {variable: CellType() for variable in code.co_freevars}
        note(copy := FunctionType(code, copied, code.co_name, None, tuple(cells.values())))
        for variable, paths in _grouped(references.globals if is_own else ()).items():
            if variable in scope or hasattr(builtins, variable):
                value = self.of(self.reader.global_value(scope, variable), variable, paths)
                if value is not getattr(builtins, variable, UNSET):
                    copied[variable] = value
        read = _grouped(path for _, path in references.cells)
        for variable, value in values.items():
            if value is not UNSET:
                cells[variable].cell_contents = self.of(value, variable, read.get(variable, _WHOLE))
        copy.__defaults__, copy.__kwdefaults__ = self.of(defaults, "a default"), self.of(keyword_defaults, "a default")
        for attribute in dict.fromkeys(("__name__", *self.reader.attribute_names(x))):
            setattr(copy, attribute, self._part(x, name, attribute))
        real = self.reader.peek(x)
        if real is not UNSET:
            copy.__qualname__, copy.__module__, copy.__doc__ = real.__qualname__, real.__module__, real.__doc__
        return copy

    def _method(self, x: Handle, name: str) -> Any:
        """Copies only the attributes that the method reads, since its object may also hold weights."""
        function, owner = self._part(x, name, "__func__"), self.reader.attribute(x, "__self__")
        if (identity := (id(function), self.reader.identity(owner))) in self._open:
            return self._copies[identity]
        code = getattr(function, "__code__", None)
        if is_logging(function):
            return MethodType(function, self.reader.same(owner))
        if code is not None and code.co_argcount and "__class__" not in code.co_freevars:
            name, paths = code.co_varnames[0], [read for _, read in references_of(code).first_argument]
            if () not in paths:
                method = self._copies.setdefault(identity, MethodType(function, stand_in := _StandIn(name)))
                self._open.add(identity)
                is_filled = self._fill(stand_in, owner, name, paths)
                self._open.remove(identity)
                if is_filled:
                    return method
        return MethodType(function, self.of(owner, name))

    def _instance(self, x: Handle, name: str, kind: Any, note: Any) -> Any:
        self.of(self.reader.apply(type, x), name)
        if issubclass(kind, tuple):
            return tuple.__new__(kind, [self.of(item, name) for item in self.reader.items(x)])
        note(copy := native_base(kind).__new__(kind))
        for attribute in self.reader.attribute_names(x):
            object.__setattr__(copy, attribute, self._part(x, name, attribute))
        return self._filled(copy, x, name) if isinstance(copy, _MUTABLES) else copy

    def _share_class(self, x: Handle, cls: type) -> None:
        """Reads all the members of a class of the user's, so that a compiler guards them."""
        self.is_whole = False
        if cls not in self._classes:
            self._classes.add(cls)
            was_in_class, self._in_class = self._in_class, True
            defined = {key: y for base in cls.__mro__[::-1] if is_users(base) for key, y in members(base).items()}
            for member, value in defined.items():
                if isinstance(value, property | functools.cached_property):
                    getter = "fget" if isinstance(value, property) else "func"
                    self._part(self.reader.attribute(x, member), f"{cls.__name__}.{member}", getter)
                elif member not in _NEVER_TRACED and not is_pure(value):
                    self._part(x, cls.__name__, member)
            self._in_class = was_in_class


# Dataclasses and named tuples generate these, and no kernel depends on them.
_NEVER_TRACED = frozenset(
    [f"__{name}__" for name in ("repr", "new", "getnewargs", "setattr", "delattr", "getstate", "setstate", "replace")]
    + [f"_{name}" for name in ("make", "replace", "asdict", "fields", "field_defaults")]
)


def _is_plain(kind: Any, real: Any) -> bool:
    """Says whether an object is a named tuple, or no more than its class, attributes and dictionary items."""
    if issubclass(kind, tuple):
        return hasattr(kind, "_fields")
    if (
        kind is object
        or issubclass(kind, ModuleType | type)
        or native_base(kind) not in (object, SimpleNamespace, dict)
    ):
        return False
    if kind.__module__.startswith("tilewright."):  # Of ours, only a wrapper holds something of the user's.
        return real is UNSET or hasattr(real, "__wrapped__")
    return is_users(kind) or is_pure(kind)


def _only_logs(logger: Any, paths: Paths) -> bool:
    return all(len(path) == 1 and is_logging(getattr(type(logger), path[0], None)) for path in paths)


def _is_numpy_constant(x: Any) -> bool:
    numpy = sys.modules.get("numpy")
    is_numpys = numpy is not None and (type(x) is numpy.ndarray or isinstance(x, numpy.generic))
    return bool(is_numpys and x.nbytes <= MAX_ARRAY_BYTES and not x.dtype.hasobject)


def _items(x: Any) -> Any:
    return x.items()


def _dict_items(x: Any) -> Any:
    return dict.items(x)


def _grouped(paths: Iterable[tuple[str, tuple[str, ...]]]) -> dict[str, list[tuple[str, ...]]]:
    groups = collections.defaultdict(list)
    for first, rest in paths:
        groups[first].append(rest)
    return dict(groups)
