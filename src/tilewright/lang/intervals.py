"""Interval analysis: bounds on the integers of a traced function, given bounds on its inputs."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType
from tilewright.lang import ir, operators
from tilewright.lang.values import NARROWING, Value

_BINARY: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "~": operator.invert, "not": operator.not_}
_NOT_MONOTONIC = frozenset(("%", "&", "|", "^", "==", "!="))
_COPIES = frozenset(("cast", "copy", "read", NARROWING))


class Interval(NamedTuple):
    """The integers from `least` to `most`. It is `known` unless it only stands in for what the host cannot follow."""

    least: int
    most: int
    known: bool = True

    @classmethod
    def of(cls, dtype: DType, known: bool = True) -> "Interval":
        """Returns all values of an integer dtype or of bool."""
        return cls(int(dtype.smallest), int(dtype.largest), known)

    def fits(self, dtype: DType) -> bool:
        return dtype.smallest <= self.least and self.most <= dtype.largest

    def __str__(self) -> str:
        return str(self.least) if self.least == self.most else f"values from {self.least} to {self.most}"


class Dataflow:
    """The steps of a trace that give integers or bools. `narrows` says whether any is an implicit narrowing."""

    def __init__(self, body: ir.Block) -> None:
        self.steps: list[ir.Call] = []
        self.carried: set[int] = set()  # a run-time loop assigns the variables with these ids
        for call, in_loop in calls_in(body):
            target = call.operands[0] if call.intrinsic is operators.ASSIGN else call.result
            if _is_integral(target):
                self.steps.append(call)
                if in_loop and call.result is None:
                    self.carried.add(id(target))
        self.narrows = any(call.intrinsic.name == NARROWING for call in self.steps)


class Bounds:
    """The interval of each integer of a `Dataflow`. `wraps` has each implicit narrowing that does not fit its dtype."""

    def __init__(self, flow: Dataflow, inputs: Sequence[tuple[Value, Interval]]) -> None:
        self.wraps: list[tuple[Interval, DType]] = []
        self.unfollowed = 0  # This counts the narrowings that may not fit, of values that the host cannot follow.
        self._intervals = {id(value): interval for value, interval in inputs}
        self._originals: dict[int, int] = {}  # this maps a value's id to that of an earlier, equal value
        self._orders: dict[int, tuple[Value, Value]] = {}  # this maps a comparison's id to its lower and higher side
        for call in flow.steps:
            if call.result is not None:
                self._define(call.intrinsic.name, call.result, call.operands)
            elif id(variable := call.operands[0]) not in flow.carried:
                assigned = self.of(call.operands[1])
                self._intervals[id(variable)] = _hull(self._intervals.get(id(variable), assigned), assigned)

    def of(self, x: Any) -> Interval:
        """Returns the interval of an integer or bool value."""
        if x._literal is not None:
            return Interval(x._literal, x._literal)
        return self._intervals.get(id(x)) or Interval.of(x.dtype, known=x.dtype is dtypes.bool_)

    def _define(self, name: str, result: Any, operands: Sequence[Any]) -> None:
        if not all(map(_is_integral, operands)) or (interval := self._apply(name, operands)) is None:
            return
        if interval.fits(result.dtype):
            if name in _COPIES and name != "read":
                self._originals[id(result)] = self._original(operands[0])
        else:
            if name == NARROWING and interval.known:
                self.wraps.append((interval, result.dtype))
            elif name == NARROWING:
                self.unfollowed += 1
            interval = Interval.of(result.dtype, interval.known)
        if name in ("<", "<=", ">", ">="):
            self._orders[id(result)] = (operands[0], operands[1]) if "<" in name else (operands[1], operands[0])
        self._intervals[id(result)] = interval._replace(known=interval.known or result.dtype is dtypes.bool_)

    def _apply(self, name: str, operands: Sequence[Value]) -> Interval | None:
        """Returns the interval before any overflow, or None if there is no rule for the operation."""
        intervals = list(map(self.of, operands))
        if name in _COPIES:
            return intervals[0]
        if name == "where":
            return self._select(*operands)
        if name in _UNARY and len(operands) == 1:
            return _spanning([_UNARY[name](x) for x in intervals[0][:2]], intervals[0].known)
        return _binary(name, *intervals) if name in _BINARY else None

    def _select(self, condition: Value, a: Value, b: Value) -> Interval:
        order, truth = self._orders.get(self._original(condition)), self.of(condition)
        arms = [self._given(a, order)] if truth.least or truth.most else []
        arms += [self._given(b, order and order[::-1])] if truth.least <= 0 <= truth.most else []
        return _hull(*arms)

    def _given(self, x: Value, order: tuple[Value, ...] | None) -> Interval:
        """Bounds `x` given that the first of `order` is at most the second. This makes a clamp bound its result."""
        interval = self.of(x)
        if order and self._original(x) == self._original(order[0]):
            return interval._replace(most=min(interval.most, self.of(order[1]).most))
        if order and self._original(x) == self._original(order[1]):
            return interval._replace(least=max(interval.least, self.of(order[0]).least))
        return interval

    def _original(self, x: Value) -> int:
        return self._originals.get(id(x), id(x))


def _binary(name: str, a: Interval, b: Interval) -> Interval | None:
    known = a.known and b.known
    if (name in ("//", "%") and b.least <= 0 <= b.most) or (name in ("<<", ">>") and not 0 <= b.least <= b.most < 128):
        return None
    if name not in _NOT_MONOTONIC or (a.least == a.most and b.least == b.most):
        return _spanning([_BINARY[name](x, y) for x in a[:2] for y in b[:2]], known)
    if name == "%":
        return Interval(min(b.least + 1, 0), max(b.most - 1, 0), known)
    if name == "&" and (masks := [x.most for x in (a, b) if x.least >= 0]):
        return Interval(0, min(masks), known)
    return None


def _spanning(numbers: Sequence[int], known: bool) -> Interval:
    return Interval(int(min(numbers)), int(max(numbers)), known)


def _hull(*intervals: Interval) -> Interval:
    return _spanning([end for x in intervals for end in x[:2]], all(x.known for x in intervals))


def _is_integral(x: object) -> bool:
    return isinstance(x, Value) and not x.dtype.is_float


def calls_in(block: ir.Block, in_loop: bool = False) -> Iterator[tuple[ir.Call, bool]]:
    """Yields each call in program order, and whether it lies in a run-time loop."""
    for statement in block.statements:
        match statement:
            case ir.Call():
                yield statement, in_loop
            case ir.Block():
                yield from calls_in(statement, in_loop)
            case ir.If(_, first, second) | ir.ByTarget(first, second):
                yield from calls_in(first, in_loop)
                yield from calls_in(second, in_loop)
            case ir.Loop(body) | ir.Labeled(body):
                yield from calls_in(body, in_loop or isinstance(statement, ir.Loop))
