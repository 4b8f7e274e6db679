"""Freezes a user's function while `torch.compile` traces the call. Only traced code imports this.

The function may not exist yet, as a lambda that is written in the compiled code does not. So its values are read
through the compiler, which sees the assignments that it has traced so far, and guards each value that is read.
"""

import collections
import functools
import inspect
import weakref
from collections.abc import Iterable, Sequence
from types import FunctionType, ModuleType
from typing import Any

import torch

from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.lang.joins import UNSET
from tilewright.lang.origins import attributes
from tilewright.ops.functions import Frozen
from tilewright.ops.snapshots import Handle, Opened, Reader, snapshot
from tilewright.torch.bridge import flops, registry

_IS_POSSIBLE = private.has_all(private.FUNCTIONS_IN_GRAPHS)
comptime, graph_break = private.comptime, private.graph_break
flops.publish()  # The compiler counts FLOPs to choose what it recomputes.


def key_for(function: Any, name: str) -> tuple[str | None, str | None]:
    """Returns the function's key, or else None and what keeps it out of the graph."""
    found = None, "this PyTorch cannot guard what a function reads"
    if _IS_POSSIBLE:
        comptime(_find_key)
    return found


def explain_break(reason: str) -> None:
    """Breaks the graph with a reason, which `fullgraph=True` shows."""
    if _IS_POSSIBLE:
        graph_break(reason)


def _find_key(context: Any) -> None:
    """Runs at compile time, and assigns `found` in `key_for`."""
    translator = private.translator_of(context)
    variables, reader = translator.symbolic_locals, _GuardingReader(translator)
    name = variables["name"].as_python_constant()
    try:
        copy = snapshot(variables["function"], name, reader)
        key = registry.keep(Frozen(copy.function, name, copy.is_whole))
        obstacle = registry.UNSEEN.format(name) if key is None else None
    except _Unguarded as error:
        key, obstacle = None, f"the {name} reads {error}"
    except Exception as error:  # The eager call then works, or gives an error of ours.
        key, obstacle = None, f"the compiler cannot follow what the {name} reads: {error}"
    variables["found"] = reader.built((key, obstacle))


class _Unguarded(Exception):
    """Ends a walk that has reached a value whose changes the compiler would not notice."""


class _GuardingReader(Reader):
    """Its handles are the compiler's symbolic variables."""

    def __init__(self, translator: Any) -> None:
        self._translator = translator
        self._held: list[Any] = []  # Holding an object keeps its id from being reused.

    def built(self, value: Any) -> Handle:
        """Returns the handle of a value of ours."""
        return private.Variable.build(self._translator, value)

    def kind(self, x: Handle) -> type:
        try:
            kind: type = x.realize().python_type()
        except NotImplementedError:  # In PyTorch 2.11, the variable of a logger does not say.
            kind = type(x.realize().value)
        return kind

    def constant(self, x: Handle) -> Any:
        x = x.realize()
        return x.evaluate_expr() if isinstance(x, private.SymbolicNumber) else x.as_python_constant()

    def peek(self, x: Handle) -> Any:
        x = x.realize()
        if isinstance(x, private.NestedFunction):
            return UNSET
        if isinstance(x, private.UsersObject):
            is_new = x.source is None and x.mutation_type is not None
            return UNSET if is_new else x.value
        if (kind := self.kind(x)).__name__ == "ndarray" or issubclass(kind, torch.Tensor):
            return UNSET
        if x.is_python_constant() and not issubclass(kind, tuple | list | set | frozenset | dict | collections.deque):
            return x.as_python_constant()  # That of a container would be a copy.
        frame = self._translator.output.root_tx
        try:
            real = x.source.get_value({"G": frame.f_globals, "L": frame.f_locals}, {}, weakref.WeakKeyDictionary())
        except Exception:  # It has no source, or one that only a guard can evaluate.
            return UNSET
        return real if type(real) is kind else UNSET

    def identity(self, x: Handle) -> int:
        self._held.append(known := x.realize() if (real := self.peek(x)) is UNSET else real)
        return id(known)

    def same(self, x: Handle) -> Any:
        if (real := self.peek(x := x.realize())) is UNSET:
            raise _Unguarded(f"a {self.kind(x).__name__} that the compiled code makes")
        if x.source is not None:
            private.install_guard(x.source.make_guard(private.identity_guard))
        return real

    def unknown(self, x: Handle, name: str) -> Any:
        if issubclass(kind := self.kind(x), torch.Tensor):
            raise _Unguarded(f"`{name}`, which is an array; pass it as an argument")
        if kind.__name__ == "ndarray":
            raise _Unguarded(f"`{name}`, which is NumPy's and so a tensor to the compiler; use Python's numbers")
        raise _Unguarded(f"`{name}`, a {kind.__name__} whose state cannot be guarded; pass its values as arguments")

    def apply(self, function: Any, x: Handle, *constants: Any) -> Handle:
        return self.built(function).call_function(self._translator, [x.realize(), *map(self.built, constants)], {})

    def has(self, x: Handle, name: str) -> bool:
        found, source = bool(self.constant(self.apply(hasattr, x, name))), x.realize().source
        if not found and source is not None and self.kind(x) is ModuleType:  # The compiler guards only other objects.
            private.install_guard(source.make_guard(functools.partial(private.absence_guard, attr=name)))
        return found

    def attribute(self, x: Handle, name: str) -> Handle:
        x = x.realize()
        real = UNSET if x.source is None else self.peek(x)
        if not isinstance(real, property | functools.cached_property):
            found = self.apply(getattr, x, name)
            # PyTorch 2.11 leaves the constants of a class unguarded.
            if not isinstance(real, type) or found.source or self._assigned(x) or callable(self.peek(found)):
                return found
        return private.Variable.build(self._translator, getattr(real, name), private.AttrSource(x.source, name))

    def _assigned(self, x: Handle) -> Iterable[str]:
        """Returns the attributes that the traced code has assigned."""
        names: Iterable[str] = self._translator.output.side_effects.store_attr_mutations.get(x.realize(), ())
        return names

    def items(self, x: Handle) -> Sequence[Handle]:
        return list(self.apply(_as_tuple, x).items)

    def attribute_names(self, x: Handle) -> Iterable[str]:
        real, source = self.peek(x), x.realize().source
        if source is not None and hasattr(real, "__dict__"):  # A further attribute may hide one of the class's.
            private.install_guard(private.AttrSource(source, "__dict__").make_guard(private.length_guard))
        known = {} if real is UNSET else attributes(real)
        for name, _ in inspect.getmembers_static(self.kind(x), inspect.ismemberdescriptor):
            if name not in known and not name.startswith("__"):
                self.has(x, name)  # This guards that the slot stays empty.
        return dict.fromkeys((*known, *self._assigned(x)))

    def opened(self, function: Handle, name: str) -> Opened:
        if not hasattr(function := function.realize(), "bind_args"):
            raise _Unguarded(f"`{name}`, a function that the compiler does not look into")
        code, none = function.get_code(), self.built(None)
        named = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
        bound = function.bind_args(self._translator, [none] * code.co_argcount, dict.fromkeys(named, none))
        cells = {x: self._translator.output.side_effects.load_cell(bound[x]) for x in code.co_freevars}
        if isinstance(function, private.NestedFunction):
            defaults = function.defaults or none, function.kwdefaults or none
        else:  # `bind_args` would not guard these.
            defaults = self.attribute(function, "__defaults__"), self.attribute(function, "__kwdefaults__")
        return Opened(code, function.get_globals(), cells, *defaults)

    def global_value(self, scope: dict[str, Any], name: str) -> Handle:
        read = _read_global.__code__.replace(co_names=(name,))
        return self.built(FunctionType(read, scope)).call_function(self._translator, [], {})


def _read_global() -> Any:
    return UNSET  # `global_value` puts another name in place of this one.


def _as_tuple(x: Any) -> tuple[Any, ...]:
    return tuple(x)
