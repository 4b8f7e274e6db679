"""Merges the values of Python names where run-time paths meet, by way of C++ locals."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from types import CellType
from typing import Any

from tilewright.base.errors import CompileError, Error
from tilewright.lang import conversions, ir, operators
from tilewright.lang.origins import attributes
from tilewright.lang.trace import Trace, compute, current, emit, location
from tilewright.lang.values import NUMBER, Value, common_dtype, lanes_of, multiple_of, promoted

Names = dict[str, Any]

UNSET: Any = object()
FIXED = {"fixed": True}  # this metadata marks a dataclass field that no loop may change, so it stays a constant

_NUMBERS = (Value, int, float)


class Mismatch(Exception):
    """Two paths give a name values that one run-time variable cannot hold."""

    def __init__(self, candidates: Sequence[Any]) -> None:
        super().__init__(" or ".join(dict.fromkeys(map(_describe, candidates))))


def contents(cell: CellType) -> Any:
    """Returns what a variable holds, or `UNSET`."""
    try:
        return cell.cell_contents
    except ValueError:
        return UNSET


def same(a: Any, b: Any) -> bool:
    """Returns whether two compile-time values cannot be told apart."""
    if a is b or type(a) is not type(b):
        return a is b
    return repr(a) == repr(b) if isinstance(a, float) else isinstance(a, int | str | bytes | range) and a == b


def _describe(x: Any) -> str:
    if isinstance(x, Value):
        if x._weak == NUMBER and x.dtype.is_float:
            return "a float"
        return x.dtype.name if x.lanes == 1 else f"a line of {x.lanes} {x.dtype}"
    if isinstance(x, tuple):
        return f"a {type(x).__name__} of {len(x)}"
    return "unset" if x is UNSET else repr(x) if isinstance(x, int | float | str | None) else f"a {type(x).__name__}"


def _parts(x: Any) -> dict[Any, Any] | None:
    if isinstance(x, tuple):
        return dict(enumerate(x))
    if not getattr(getattr(type(x), "__dataclass_params__", None), "frozen", False):
        return None
    caches = _caches(x.__class__)
    return {name: part for name, part in attributes(x).items() if name not in caches}


@functools.lru_cache(256)
def _caches(cls: Any) -> set[str]:
    """Returns the cached attributes of a dataclass, which would go stale in a changed copy and are left out of it."""
    class_variables = [name for name, field in cls.__dataclass_fields__.items() if "ClassVar" in str(field.type)]
    return {*class_variables, *(x for x in dir(cls) if isinstance(getattr(cls, x, None), functools.cached_property))}


def _zip(visit: Callable[[Sequence[Any], bool], Any], trees: Sequence[Any], fixed: bool = False) -> Any:
    """Maps `visit(that leaf of each, fixed)` over the leaves of some tuples or frozen dataclasses of one shape."""
    first = trees[0]
    if (parts := _parts(first)) is None:
        return visit(trees, fixed)
    each = [parts, *(_parts(x) or {} for x in trees[1:])]
    if any(type(x) is not type(first) or other.keys() != parts.keys() for x, other in zip(trees, each, strict=True)):
        raise Mismatch(trees)
    fields = getattr(first, "__dataclass_fields__", {})
    new = {
        key: _zip(visit, [other[key] for other in each], fixed or (key in fields and "fixed" in fields[key].metadata))
        for key in parts
    }
    if all(new[key] is part for key, part in parts.items()):
        return first
    if isinstance(first, tuple):
        return tuple.__new__(type(first), new.values())
    changed = object.__new__(type(first))
    for name, part in new.items():
        object.__setattr__(changed, name, part)
    return changed


def _holder(candidates: Sequence[Any]) -> Value:
    """Returns an undeclared variable of the type that `candidates` promote to. No run-time integer becomes a float."""
    if all(isinstance(x, _NUMBERS) for x in candidates):
        with contextlib.suppress(Error):
            dtype, weak = common_dtype(*candidates)
            for x in candidates:
                if not isinstance(x, Value):
                    conversions.require_fit(x, dtype)
            if not (dtype.is_float and any(isinstance(x, Value) and x.dtype.is_integer for x in candidates)):
                return Value(dtype, lanes_of(*candidates), weak=weak)
    raise Mismatch(candidates)


def read(variable: Value) -> Value:
    """Returns the present value of a mutable local."""
    value = Value(variable.dtype, variable.lanes, multiple=variable._multiple, weak=variable._weak)
    return compute(value, operators.READ, variable)


def assign(variable: Value, x: Any) -> None:
    """Stores `x`, converted and if need be repeated over the lanes, in a mutable local."""
    value = promoted(x, variable.dtype)
    if value.lanes not in (1, variable.lanes) or (common_dtype(x)[0].is_float and not variable.dtype.is_float):
        raise CompileError(f"cannot assign {_describe(x)} to {_describe(variable)}")
    if value.lanes != variable.lanes:
        value = compute(Value(value.dtype, variable.lanes), operators.COPY, value)
    emit(operators.ASSIGN, variable, value)


def detach(block: ir.Block, start: int) -> ir.Block:
    """Takes the statements from `start` on out of `block`, and so their results out of scope."""
    scope = ir.Block(block.statements[start:], is_open=False)
    del block.statements[start:]
    for statement in scope.statements:
        if isinstance(statement, ir.Call | ir.Declare) and statement.result is not None:
            statement.result.block = scope
    return scope


class Join:
    """A place ahead, where the paths that start here will meet."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.block = trace.block
        self.start = len(trace.block.statements)
        self.serial = trace.tick()
        self.label: ir.Symbol | None = None
        self.edges: list[tuple[ir.Block, Names]] = []
        self._declarations: list[ir.Statement] = []

    def arrive(self, names: Names) -> None:
        """Notes a path that reaches the join by running off the end of its block."""
        self.edges.append((assignments := ir.Block(), names))
        self.trace.add(assignments)

    def jump(self, names: Names) -> None:
        """Notes a path that jumps to the join from here."""
        self.arrive(names)
        if self.label is None:
            self.label = ir.Symbol("")
            self.trace.pending.append(self.serial)
        self.trace.add(ir.Goto(self.label))

    def is_certain(self) -> bool:
        """Returns whether every run-time path from the start is here now, so that a plain Python jump will do."""
        return self.trace.block is self.block and all(serial < self.serial for serial in self.trace.pending)

    def close(self, construct: str) -> Names:
        """Returns the names after the join. One that cannot be merged is unset, and the trace is told why."""
        self.trace.expect(self.block)
        if self.label is not None:
            self.trace.pending.remove(self.serial)
            self.trace.add(ir.Labeled(detach(self.block, self.start), self.label))
        merged = {}
        for name in self.edges[0][1]:
            try:
                merged[name] = _zip(functools.partial(self._merge, name), [names[name] for _, names in self.edges])
            except Mismatch as mismatch:
                merged[name] = UNSET
                self.trace.dropped[name] = (
                    f"is {mismatch}, depending on the path through the run-time {construct} on line {location()[1]}"
                )
        self.block.statements[self.start : self.start] = self._declarations
        return merged

    def _merge(self, name: str, candidates: Sequence[Any], _: bool) -> Any:
        first = candidates[0]
        if all(same(first, x) for x in candidates) and not (isinstance(first, Value) and first.serial > self.serial):
            return first
        variable = self.trace.define(_holder(candidates))
        variable.hint = name
        if variable.dtype.is_integer:
            variable._multiple = min(map(multiple_of, candidates))
        self._declarations.append(ir.Declare(variable))
        for (assignments, _names), candidate in zip(self.edges, candidates, strict=True):
            if isinstance(candidate, Value) and candidate.serial < self.serial:
                self.trace.use(candidate)  # `revisiting` would not notice one that left its scope before the start
            with self.trace.revisiting(assignments):
                assign(variable, candidate)
        return read(variable)


class Carried:
    """The C++ locals that take one Python name from each pass of a run-time loop to the next."""

    def __init__(self, name: str, initial: Any) -> None:
        self._name, self._initial = name, initial
        self._wider: dict[int, Value] = {}  # an earlier tracing asked for these types, by the position of a leaf

    @staticmethod
    def can_carry(x: Any) -> bool:
        return isinstance(x, _NUMBERS) or _parts(x) is not None

    def declare(self) -> None:
        """Declares the locals before the loop."""
        self._locals: dict[int, tuple[int, Any]] = {}  # this maps a local's id to its position and its first value
        self._variables = _zip(self._declare, [self._initial])

    def _declare(self, leaf: Sequence[Any], fixed: bool) -> Any:
        if fixed or not isinstance(leaf[0], _NUMBERS):
            return leaf[0]
        position = len(self._locals)
        like = self._wider[position] if position in self._wider else _holder(leaf)
        variable = current().declare(Value(like.dtype, like.lanes, weak=like._weak))
        variable.hint = self._name
        assign(variable, leaf[0])
        self._locals[id(variable)] = position, leaf[0]
        return variable

    def read(self) -> Any:
        """Returns what the name stands for now."""
        return _zip(lambda leaf, _: read(leaf[0]) if id(leaf[0]) in self._locals else leaf[0], [self._variables])

    def write(self, new: Any) -> bool:
        """Hands `new` to the next pass. Returns False if that needs a wider type, which the next `declare` gives."""
        self._fits = True
        _zip(self._write, [self._variables, new])
        return self._fits

    def _write(self, leaves: Sequence[Any], _: bool) -> Any:
        old, new = leaves
        if id(old) not in self._locals:
            if not same(old, new):
                raise Mismatch(leaves)
            return old
        position, first = self._locals[id(old)]
        try:
            like = _holder(leaves)
        except Mismatch:
            if position in self._wider:
                raise
            like = _holder((first, new))  # a Python int can still become a float
        if (like.dtype, like.lanes, like._weak) == (old.dtype, old.lanes, old._weak):
            assign(old, new)
        else:
            # A sum that starts as a Python number must not be kept in 16 bits.
            dtype = like.dtype if like.dtype is old.dtype else conversions.working(like.dtype)
            self._wider[position], self._fits = Value(dtype, like.lanes, weak=like._weak), False
        return old
