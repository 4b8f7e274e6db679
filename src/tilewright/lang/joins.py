"""Merges the values of Python names where run-time paths meet, by way of C++ locals."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

from tilewright.arrays import dtypes
from tilewright.base.errors import CompileError
from tilewright.lang import conversions, ir, operators
from tilewright.lang.trace import Trace, compute, current, emit, location
from tilewright.lang.values import Value, as_value, cast, common_dtype, multiple_of

Names = dict[str, Any]

UNSET: Any = object()
FIXED = {"fixed": True}  # metadata of a dataclass field that no loop may change, and that so stays a constant


class Mismatch(Exception):
    """Two paths give a name values that one run-time variable cannot hold."""


def _parts(x: Any) -> Names | None:
    if isinstance(x, tuple):
        return {str(position): item for position, item in enumerate(x)}
    if dataclasses.is_dataclass(x) and not isinstance(x, type) and x.__dataclass_params__.frozen:  # type: ignore[attr-defined, unused-ignore]
        return {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
    return None


def _with_parts(x: Any, parts: Names) -> Any:
    if isinstance(x, tuple):
        return tuple.__new__(type(x), parts.values())
    changed = copy.copy(x)
    for name, part in parts.items():
        object.__setattr__(changed, name, part)
    return changed


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and repr(a) == repr(b))


def _describe(x: Any) -> str:
    if isinstance(x, Value):
        return x.dtype.name if x.lanes == 1 else f"a line of {x.lanes} {x.dtype}"
    return repr(x) if isinstance(x, int | float | None) else f"a {type(x).__name__}"


def read(variable: Value) -> Value:
    """The present value of a mutable local."""
    value = Value(variable.dtype, variable.lanes, multiple=variable._multiple, weak=variable._weak)
    return compute(value, operators.READ, variable)


def assign(variable: Value, x: Any) -> None:
    """Stores `x`, converted and if need be repeated over the lanes, in a mutable local."""
    value = cast(x, variable.dtype)
    if value.lanes not in (1, variable.lanes):
        raise CompileError(f"cannot assign {_describe(value)} to {_describe(variable)}")
    if value.lanes != variable.lanes:
        value = compute(Value(value.dtype, variable.lanes), operators.COPY, value)
    emit(operators.ASSIGN, variable, value)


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
        """Whether every run-time path that passed the start is here now, so that a plain Python jump will do."""
        return self.trace.block is self.block and all(serial < self.serial for serial in self.trace.pending)

    def close(self, construct: str) -> Names:
        """The names after the join. One that cannot be merged is unset, and the trace is told why."""
        self.trace.expect(self.block)
        if self.label is not None:
            self.trace.pending.remove(self.serial)
            scope = ir.Block(self.block.statements[self.start :], is_open=False)
            for statement in scope.statements:
                if isinstance(statement, ir.Call | ir.Declare) and statement.result is not None:
                    statement.result.block = scope
            self.block.statements[self.start :] = [ir.Labelled(scope, self.label)]
        merged = {}
        for name in self.edges[0][1]:
            try:
                merged[name] = self._merge([names[name] for _, names in self.edges], name)
            except Mismatch as mismatch:
                merged[name] = UNSET
                self.trace.dropped[name] = f"{mismatch} through the run-time {construct} on line {location()[1]}"
        self.block.statements[self.start : self.start] = self._declarations
        return merged

    def _merge(self, candidates: Sequence[Any], name: str) -> Any:
        first = candidates[0]
        if any(x is UNSET for x in candidates):
            if all(x is UNSET for x in candidates):
                return UNSET
            raise Mismatch("is set on only some of the paths")
        if (parts := _parts(first)) is not None:
            others = [_parts(x) if type(x) is type(first) else None for x in candidates]
            if all(other is not None and other.keys() == parts.keys() for other in others):
                merged = {key: self._merge([other[key] for other in others if other], name) for key in parts}
                return first if all(merged[key] is parts[key] for key in parts) else _with_parts(first, merged)
        elif all(_same(first, x) for x in candidates) and not (isinstance(first, Value) and first.serial > self.serial):
            return first
        elif all(isinstance(x, Value | int | float) for x in candidates):
            return self._merge_numbers(candidates, name)
        raise Mismatch(f"is {' or '.join(map(_describe, candidates))}, depending on the path")

    def _merge_numbers(self, candidates: Sequence[Any], name: str) -> Value:
        values = [x for x in candidates if isinstance(x, Value)]
        dtype, weak = common_dtype(*candidates)
        lanes = {x.lanes for x in values} - {1}
        if len(lanes) > 1 or (dtype.is_float and any(x.dtype.is_integer for x in values)):
            raise Mismatch(f"is {' or '.join(map(_describe, candidates))}, depending on the path")
        multiple = min(map(multiple_of, candidates)) if dtype.is_integer else 1
        variable = self.trace.define(Value(dtype, max(lanes, default=1), multiple=multiple, weak=weak))
        variable.hint = name
        self._declarations.append(ir.Declare(variable))
        for (assignments, _), candidate in zip(self.edges, candidates, strict=True):
            with self.trace.revisiting(assignments):
                assign(variable, candidate)
        return read(variable)


class Carried:
    """The C++ locals that take one Python name from each pass of a run-time loop to the next."""

    def __init__(self, name: str, initial: Any) -> None:
        self.name = name
        self._locals: list[Value] = []
        self._variables = self._declare(initial)

    @staticmethod
    def can_carry(x: Any) -> bool:
        return isinstance(x, Value | int | float) or _parts(x) is not None

    def _declare(self, x: Any) -> Any:
        if isinstance(x, Value | int | float):
            value = as_value(x)
            variable = current().declare(Value(value.dtype, value.lanes, weak=value._weak))
            variable.hint = self.name
            assign(variable, value)
            self._locals.append(variable)
            return variable
        if (parts := _parts(x)) is None:
            return x
        fixed = [] if isinstance(x, tuple) else [f.name for f in dataclasses.fields(x) if f.metadata.get("fixed")]
        return _with_parts(x, {key: part if key in fixed else self._declare(part) for key, part in parts.items()})

    def _is_local(self, x: Any) -> bool:
        return any(x is variable for variable in self._locals)

    def read(self) -> Any:
        """What the name stands for now."""

        def visit(x: Any) -> Any:
            if (parts := _parts(x)) is not None:
                return _with_parts(x, {key: visit(part) for key, part in parts.items()})
            return read(x) if self._is_local(x) else x

        return visit(self._variables)

    def write(self, new: Any) -> None:
        """Hands `new` to the next pass."""

        def visit(old: Any, x: Any) -> None:
            if (parts := _parts(old)) is not None and type(x) is type(old):
                if (others := _parts(x)) is not None and others.keys() == parts.keys():
                    for key, part in parts.items():
                        visit(part, others[key])
                    return
            elif self._is_local(old) and _keeps_type(old, x):
                return assign(old, x)
            elif _same(old, x):
                return
            after = "unset" if x is UNSET else _describe(x)
            mend = f"; start it as tw.lang.cast(..., tw.lang.{x.dtype})" if isinstance(x, Value) else ""
            raise Mismatch(f"`{self.name}` holds {_describe(old)} before this run-time loop and {after} in it{mend}")

        visit(self._variables, new)


def _keeps_type(variable: Value, x: Any) -> bool:
    if isinstance(x, Value):
        if x._weak:
            return variable.dtype.is_float
        return x.dtype is variable.dtype and x.lanes in (1, variable.lanes) and not variable._weak
    if not isinstance(x, int | float) or (isinstance(x, float) and not variable.dtype.is_float):
        return False
    if variable.dtype is dtypes.bool_:
        return isinstance(x, bool)
    conversions.require_fit(x, variable.dtype)
    return True
