"""Differentiates a traced function in forward mode.

The function is traced as usual. Each statement that lies between an argument and a result is then followed by its
tangents, one for each argument that reaches it, and each mutable local gets a twin for each. So branches, jumps and
loops need no rules, and a branch that is not taken computes nothing.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType
from tilewright.lang import ir, joins, operators
from tilewright.lang.conversions import working
from tilewright.lang.slopes import RULES, SMOOTH, Only, Rule
from tilewright.lang.trace import MathCall, Trace, current
from tilewright.lang.tracing import NoDerivative
from tilewright.lang.values import Value, cast, where


class Tangent(NamedTuple):
    """A derivative, or a constant one. If it `may_vanish`, a branch may have made it zero, which no slope changes."""

    value: Value | float
    may_vanish: bool = False

    @property
    def is_one(self) -> bool:
        return type(self.value) is float and self.value == 1

    def times(self, slope: Any) -> "Tangent":
        """Applies the chain rule."""
        if type(slope) is Only:
            return Tangent(where(slope.condition, self.times(slope.slope).value, 0.0), True)
        if self.is_one or Tangent(slope).is_one:
            return self._replace(value=slope if self.is_one else self.value)
        value = self.value * slope
        is_guarded = self.may_vanish and isinstance(slope, Value) and slope.text is None
        return self._replace(value=where(self.value == 0, 0.0, value) if is_guarded else value)


Tangents = dict[int, Tangent]  # The keys are the arguments' positions. An argument that has no effect is left out.


class Loads:
    """Values that a function loads and is to be differentiated by, each with a note. It may add one in any branch."""

    def __init__(self) -> None:
        self.notes: list[tuple[Value, Any]] = []


def with_tangents(
    function: Callable[[], Sequence[Any]], arguments: Sequence[Any], loads: Loads | None = None
) -> list[tuple[Any, Tangents]]:
    """Traces `function`, and returns each result with its derivatives by those of `arguments` that are not None.

    Any `loads` count as further arguments.
    """
    trace = current()
    block, start = trace.block, len(trace.block.statements)
    results, math_calls = _with_math_calls(function)
    arguments = [*arguments, *(x for x, _ in (loads.notes if loads else ()))]
    modes = trace.as_arrays, trace.result_dtype
    trace.as_arrays = False
    differentiation = _Differentiation(trace, block.statements[start:], math_calls, arguments, results)
    differentiation.extend(block, start)
    trace.as_arrays, trace.result_dtype = modes
    return [(x, differentiation.tangents.get(id(x), {})) for x in results]


def is_smooth(function: Callable[[], Sequence[Any]], arguments: Sequence[Value]) -> bool:
    """Traces `function`, and says whether rounding `arguments` can move none of its slopes across a kink or a pole."""
    statements, start = current().block.statements, len(current().block.statements)
    results, math_calls = _with_math_calls(function)
    whole = {id(x.result): (x.name, x.operands) for x in math_calls}
    steps = [
        (target, *whole.get(id(target), (x.intrinsic.name, x.operands)))
        for x in _statements(statements[start:])
        if isinstance(x, ir.Call)
        for target in (x.operands if x.result is None else [x.result])
    ]
    edges = [(target, x) for target, _, operands in steps for x in operands]
    varying = _reached(arguments, [x[::-1] for x in edges])
    live = _reached([*results, *_controls(statements[start:])], edges)

    def is_safe(target: Any, name: str, operands: Sequence[Any]) -> bool:
        if name == "relu":  # Rounding keeps a sign.
            return any(operands[0] is x for x in arguments)
        return id(operands[1]) not in varying if name == "/" else name in SMOOTH and target.dtype.is_float

    return all(is_safe(*x) for x in steps if id(x[0]) in live and any(id(y) in varying for y in x[2]))


def pulled_back(tangents: Sequence[Tangents], gradients: Sequence[Value | None], count: int) -> list[Value | None]:
    """Returns the gradient of each of `count` arguments, or None for zero. Equal gradients are one value."""
    found: list[Value | None] = []
    shared: dict[Any, Value | None] = {}
    for position in range(count):
        pairs = [(x[position], g) for x, g in zip(tangents, gradients, strict=True) if g is not None and position in x]
        if (key := tuple((_identity(tangent), id(g)) for tangent, g in pairs)) not in shared:
            shared[key] = _sum([tangent.times(g) for tangent, g in pairs]).value if pairs else None  # type: ignore[assignment]
        found.append(shared[key])
    return found


def live_values(body: ir.Block, results: Sequence[Any]) -> set[int]:
    """Returns the ids of the values that `results`, the control flow or a side effect may depend on."""
    roots = [*results, *_controls(body.statements)]
    edges: list[tuple[Any, Any]] = []
    for statement in _statements(body.statements):
        match statement:
            case ir.Call(operators.ASSIGN, (variable, value)):
                edges.append((variable, value))
            case ir.Call(_, operands, None):
                roots += operands
            case ir.Call(_, operands, result):
                edges += [(result, x) for x in operands]
    return _reached(roots, edges)


class _Step(NamedTuple):
    """One operation. Without a rule, it has no derivative."""

    name: str
    operands: Sequence[Any]
    rule: Rule | None
    result_dtype: DType | None = None

    @property
    def sources(self) -> list[Any]:
        slopes: Sequence[object] = self.rule or [True] * len(self.operands)
        return [x for x, slope in zip(self.operands, slopes, strict=True) if slope and isinstance(x, ir.Symbol)]


class _Differentiation:
    """Adds the tangents to the statements of one call."""

    def __init__(
        self,
        trace: Trace,
        statements: Sequence[ir.Statement],
        math_calls: Sequence[MathCall],
        arguments: Sequence[Any],
        results: Sequence[Any],
    ) -> None:
        self._trace = trace
        # A function such as GELU has a rule of its own, which takes the place of those of the operations inside it.
        self._whole = {
            id(x.result): _Step(x.name, x.operands, rule, x.result_dtype)
            for x in math_calls
            if (rule := RULES.get((x.name, len(x.operands))))
        }
        self._variables = {id(x.result) for x in _statements(statements) if isinstance(x, ir.Declare)}
        calls = [x for x in _statements(statements) if isinstance(x, ir.Call)]
        edges = [(target, x) for call in calls for target in self._targets(call) for x in self._step(call).sources]
        needed, forwards = _reached(results, edges), [edge[::-1] for edge in edges]
        self._active = {i: _reached([x], forwards) & needed for i, x in enumerate(arguments) if x is not None}
        self._arguments = set(map(id, arguments))
        self.tangents = {id(arguments[i]): {i: Tangent(1.0)} for i in self._active}

    def extend(self, block: ir.Block, start: int = 0) -> None:
        statements = block.statements[start:]
        del block.statements[start:]
        with self._trace.revisiting(block):
            for statement in statements:
                block.statements.append(statement)
                if isinstance(statement, ir.Call):
                    self._follow(statement)
                elif isinstance(statement, ir.Declare):
                    self._declare_twins(statement.result)
                for inner in _blocks(statement):
                    self.extend(inner)

    def _targets(self, call: ir.Call) -> Sequence[Any]:
        """Returns what a call writes. Inline PTX, or a store to registers, may write any local among its operands."""
        if call.result is not None:
            return [call.result]
        return [x for x in call.operands if id(x) in self._variables]

    def _step(self, call: ir.Call) -> _Step:
        name, result = call.intrinsic.name, call.result
        if id(result) in self._whole:
            return self._whole[id(result)]
        if call.intrinsic is operators.ASSIGN:
            return _Step(name, call.operands[1:], RULES["copy", 1])
        if isinstance(result, Value) and not result.dtype.is_float:
            truncates = name == "cast" and call.operands[0].dtype.is_float  # type: ignore[attr-defined]
            if truncates or result.dtype is dtypes.bool_:
                return _Step(name, (), ())
        return _Step(name, call.operands, RULES.get((name, len(call.operands))))

    def _arguments_of(self, x: Any) -> list[int]:
        return [position for position, active in self._active.items() if id(x) in active]

    def _declare_twins(self, variable: Any) -> None:
        if isinstance(variable, Value) and variable.dtype.is_float:
            twins = {i: self._trace.declare(Value(working(variable.dtype))) for i in self._arguments_of(variable)}
            self.tangents[id(variable)] = {i: Tangent(twin, True) for i, twin in twins.items()}

    def _follow(self, call: ir.Call) -> None:
        for target in self._targets(call):
            if id(target) in self._arguments or not (positions := self._arguments_of(target)):
                continue
            step = self._step(call)
            if step.rule is None or not isinstance(target, Value) or target.lanes != 1 or not target.dtype.is_float:
                name = "inline PTX" if step.name.startswith("inline PTX") else f"`{step.name}`"
                raise NoDerivative(f"{name} has no derivative, and a gradient must pass through it", call.location)
            if call.intrinsic is operators.ASSIGN:
                assigned = self.tangents.get(id(call.operands[1]), {})
                for i, twin in self.tangents[id(target)].items():
                    joins.assign(twin.value, assigned[i].value if i in assigned else 0.0)  # type: ignore[arg-type]
            elif call.intrinsic is operators.READ:
                twins = self.tangents[id(call.operands[0])]
                self.tangents[id(target)] = {i: Tangent(joins.read(twins[i].value), True) for i in positions}  # type: ignore[arg-type]
            else:
                self.tangents[id(target)] = self._chain(step, step.rule, target, positions)

    def _chain(self, step: _Step, rule: Rule, result: Value, positions: Sequence[int]) -> Tangents:
        """Arguments that have had the same tangents so far share the result's."""
        dtype, self._trace.result_dtype = working(result.dtype), step.result_dtype
        terms = [
            (tangents, slope(cast(result, dtype), *step.operands))
            for x, slope in zip(step.operands, rule, strict=True)
            if slope and (tangents := self.tangents.get(id(x)))
        ]
        found: Tangents = {}
        shared: dict[Any, Tangent] = {}
        for i in positions:
            if (key := tuple(i in x and _identity(x[i]) for x, _ in terms)) not in shared:
                shared[key] = _sum([_in(x[i], dtype).times(slope) for x, slope in terms if i in x])
            found[i] = _in(shared[key], dtype)
        return found


def _with_math_calls(function: Callable[[], Sequence[Any]]) -> tuple[Sequence[Any], list[MathCall]]:
    trace = current()
    outer, trace.math_calls = trace.math_calls, []
    try:
        return function(), trace.math_calls
    finally:
        trace.math_calls = outer


def _in(tangent: Tangent, dtype: DType) -> Tangent:
    return tangent._replace(value=cast(tangent.value, dtype)) if isinstance(tangent.value, Value) else tangent


def _identity(tangent: Tangent) -> object:
    return id(tangent.value) if isinstance(tangent.value, Value) else repr(tangent.value)


def _sum(terms: Sequence[Tangent]) -> Tangent:
    return Tangent(functools.reduce(operator.add, (x.value for x in terms)), all(x.may_vanish for x in terms))


def _blocks(statement: ir.Statement) -> Sequence[ir.Block]:
    match statement:
        case ir.Block():
            return [statement]
        case ir.If(_, first, second) | ir.ByTarget(first, second):
            return first, second
        case ir.Loop(body) | ir.Labeled(body):
            return [body]
    return ()


def _statements(statements: Sequence[ir.Statement]) -> Iterator[ir.Statement]:
    for statement in statements:
        yield statement
        for block in _blocks(statement):
            yield from _statements(block.statements)


def _controls(statements: Sequence[ir.Statement]) -> Iterator[ir.Symbol]:
    """Yields the conditions of the branches, and the bounds of the loops."""
    for statement in _statements(statements):
        match statement:
            case ir.If(condition):
                yield condition
            case ir.Loop(_, ir.Counter(_, start, stop, step)):
                yield from (start, stop, step)


def _reached(roots: Sequence[Any], edges: Sequence[Sequence[Any]]) -> set[int]:
    """Returns the ids of the `roots`, and of all that the edges lead to from them."""
    following: dict[int, list[int]] = {}
    for start, end in edges:
        following.setdefault(id(start), []).append(id(end))
    reached = set(pending := list(map(id, roots)))
    while pending:
        new = set(following.get(pending.pop(), ())) - reached
        reached |= new
        pending += new
    return reached
