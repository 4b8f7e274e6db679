"""What rewritten statements call. Each construct is plain Python until it meets a run-time value.

`rewrite.py` shows the code that drives these classes.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NoReturn

from tilewright.arrays import dtypes
from tilewright.base.errors import CompileError
from tilewright.lang import ir
from tilewright.lang.guard import Guard
from tilewright.lang.joins import UNSET, Carried, Join, Mismatch, Names
from tilewright.lang.trace import Trace, active, current, location
from tilewright.lang.values import Index, Value, as_operand, cast, common_dtype, multiple_of, scalar


class Unreachable(BaseException):
    """Abandons the Python statements that follow a run-time jump."""


def condition(x: Value) -> Value:
    """The truth of a scalar."""
    if x.lanes != 1:
        raise CompileError(f"the truth of {x!r} differs by lane; use tw.math.where")
    return current().use(cast(x, dtypes.bool_))


class Construct:
    """A statement that may rebind `names` in the frame that made it."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        self.updates: Names | None = None
        self.reachable = True

    def read(self, frame: FrameType) -> Names:
        if self.updates is not None:
            return self.updates
        scope = frame.f_locals
        return {name: scope.get(name, UNSET) for name in self.names}

    def take(self) -> Iterable[Any]:
        """The new values of `names`, for the rewritten code to bind."""
        updates, self.updates = self.updates or {}, None
        return updates.values()

    def __enter__(self) -> None:
        self.reachable = True

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        self.reachable = kind is not Unreachable
        return kind is Unreachable


class Branch(Construct):
    """An `if` statement."""

    def __init__(self, test: Any, names: tuple[str, ...], frame: FrameType | None = None) -> None:
        super().__init__(names)
        self.statement: ir.If | None = None
        if not isinstance(test, Value):
            self.first = bool(test)
            self.second = not self.first
            return
        frame = frame or sys._getframe(1)
        self.first = self.second = True
        self.before, self.guard, self.trace = self.read(frame), Guard(frame, names), current()
        self.statement = ir.If(condition(test), ir.Block(), ir.Block())
        self.join = Join(self.trace)
        self.trace.add(self.statement)
        self.trace.enter(self.statement.then)

    def switch(self) -> None:
        """Ends the first arm and starts the second."""
        if self.statement is not None:
            self._end_arm(self.statement.then, sys._getframe(1))
            self.trace.enter(self.statement.otherwise)
            self.updates = self.before

    def finish(self) -> None:
        """Ends the second arm."""
        if self.statement is not None:
            self._end_arm(self.statement.otherwise, sys._getframe(1))
        if not (self.reachable if self.statement is None else self.join.edges):
            raise Unreachable
        if self.statement is not None:
            self.updates = self.join.close("`if`")

    def _end_arm(self, arm: ir.Block, frame: FrameType) -> None:
        self.guard.check("`if`")
        if self.reachable:
            self.join.arrive(self.read(frame))
        self.reachable = True
        self.trace.leave(arm)


def choose(test: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    """`first() if test else second()`."""
    if not isinstance(test, Value):
        return first() if test else second()
    trace, guard = current(), Guard(sys._getframe(), (), {"first": first, "second": second})
    statement = ir.If(condition(test), ir.Block(), ir.Block())
    join = Join(trace)
    trace.add(statement)
    for arm, evaluate in ((statement.then, first), (statement.otherwise, second)):
        trace.enter(arm)
        join.arrive({"choice": evaluate()})
        guard.check("condition")
        trace.leave(arm)
    return _merged_value(join, "choice", "condition", "this expression")


def _merged_value(join: Join, key: str, construct: str, what: str) -> Any:
    value = join.close(construct)[key]
    if value is UNSET:
        raise CompileError(f"{what} {join.trace.dropped[key]}")
    return value


class Exit:
    """Where `break`, `continue` or `return` goes."""

    def __init__(self, trace: Trace, construct: str) -> None:
        self.join = Join(trace)
        self.construct = construct
        self.guard: Guard | None = None

    def jump(self, names: Names, guard: Callable[[], Guard], in_handler: bool) -> NoReturn:
        if in_handler:
            raise CompileError(f"a run-time {self.construct} cannot leave a `try` or `with` block")
        self.guard = self.guard or guard()  # what follows runs only if this jump is not taken
        self.join.jump(names)
        raise Unreachable

    def settle(self, falling_through: Names | None) -> None:
        if self.guard is not None:
            self.guard.check(self.construct)
        if falling_through is not None:
            self.join.arrive(falling_through)


class Function(Construct):
    """The body of a function that may return early. `outer` names its parameters."""

    def __init__(self, outer: tuple[str, ...]) -> None:
        super().__init__(())
        self.outer = outer
        self.exit = Exit(active.get() or Trace(), "`return`")

    def jump(self, value: Any, in_handler: bool) -> None:
        """Comes before a `return`, and lets it go ahead if it is certain."""
        if not self.exit.join.is_certain():
            frame = sys._getframe(1)
            scope = frame.f_locals
            roots = {name: scope[name] for name in (*self.outer, *frame.f_code.co_freevars) if name in scope}
            self.exit.jump({"result": value}, lambda: Guard(frame, (), {**roots, "the result": value}), in_handler)

    def result(self) -> Any:
        """What the function returns if no plain `return` was reached."""
        if not self.exit.join.edges:
            if not self.reachable:
                raise CompileError("this run-time loop never ends")
            return None
        self.exit.settle({"result": None} if self.reachable else None)
        return _merged_value(self.exit.join, "result", "`return`", "the result of this function")


@dataclasses.dataclass(frozen=True, eq=False)
class Range:
    """The bounds of a run-time `for` loop."""

    start: Index
    stop: Index
    step: Index
    unroll: int | None

    def __iter__(self) -> Iterator[Value]:
        raise CompileError(
            "a run-time range works only directly in a `for` statement. That needs the function's unchanged "
            "source, and @tw.lang.function unless a kernel calls the function directly"
        )

    def counter(self) -> ir.Counter:
        bounds = [as_operand(x) for x in (self.start, self.stop, self.step)]
        dtype = dtypes.promote(common_dtype(*bounds)[0], dtypes.int32)
        start, stop, step = (current().use(scalar(x, dtype, "a loop bound")) for x in bounds)
        index = Value(dtype, multiple=min(multiple_of(start), multiple_of(step)))
        direction = 0 if isinstance(self.step, Value) else 1 if self.step > 0 else -1
        return ir.Counter(index, start, stop, step, direction)


def loop(start: Index, stop: Index | None = None, step: Index = 1, *, unroll: int | None = None) -> Range:
    """Like `range`, but a run-time loop even if the bounds are constants. `unroll` is a hint to the compiler."""
    if not isinstance(step, Value) and step == 0:
        raise CompileError("a loop's step must not be zero")
    if unroll is not None and (type(unroll) is not int or not 1 <= unroll <= 1024):
        raise CompileError(f"unroll must be a constant from 1 to 1024, not {unroll!r}")
    return Range(0, start, step, unroll) if stop is None else Range(start, stop, step, unroll)


class Loop(Construct):
    """A `for` or `while` statement. Python runs its passes, the last of which may stand for a run-time loop."""

    def __init__(self, names: tuple[str, ...], items: Any = UNSET) -> None:
        super().__init__(names)
        self.trace = active.get() or Trace()
        self.items: Any = items if items is UNSET or isinstance(items, Range) else iter(items)
        self.item: Any = None
        self.breaks = Exit(self.trace, "`break`")
        self.continues: Exit | None = None
        self.statement: ir.Loop | None = None
        self.go_on = True
        self.needs_run_time = isinstance(items, Range)
        self.jumps_before = len(self.trace.pending)

    def advance(self) -> bool:
        """Ends a pass, if one is open, and tells whether another begins."""
        frame = sys._getframe(1)
        if self.continues is not None and self.continues.join.edges:
            self.continues.settle(self.read(frame) if self.reachable else None)
            self.updates, self.reachable = self.continues.join.close("loop"), True
        if self.statement is not None:
            return self._end_run_time(self.statement, frame)
        if not (self.reachable and self.go_on):
            return self._end(frame)
        if self.items is UNSET:
            # After a run-time jump out of a `while`, no number of unrolled passes is known to be enough.
            self.needs_run_time |= len(self.trace.pending) > self.jumps_before
        if self.needs_run_time:
            self._begin_run_time(frame)
        elif self.items is UNSET:
            self.before_test = len(self.trace.block.statements), self.read(frame)
        else:
            self.item = next(self.items, UNSET)
            if self.item is UNSET:
                return self._end(frame)
        self.continues = Exit(self.trace, "`continue`")
        return True

    def test(self, x: Any) -> bool:
        """Takes the condition of a `while`, and tells whether to run the body."""
        if self.statement is None:
            if isinstance(x, Value):  # forget this evaluation: it is repeated inside a run-time loop
                position, self.updates = self.before_test
                del self.trace.block.statements[position:]
                self.needs_run_time = True
                return False
            self.go_on = bool(x)
            return self.go_on
        if isinstance(x, Value) or not x:
            stop = ir.If(condition(x if isinstance(x, Value) else cast(False, dtypes.bool_)), ir.Block(), ir.Block())
            self.trace.add(stop)
            self.trace.enter(stop.otherwise)
            self.breaks.join.jump(self.read(sys._getframe(1)))
            self.trace.leave(stop.otherwise)
        return True

    def jump(self, keyword: str, in_handler: bool) -> None:
        """Comes before a `break` or `continue`, and lets it go ahead if it is certain."""
        target = self.breaks if keyword == "break" or self.continues is None else self.continues
        if not target.join.is_certain():
            frame = sys._getframe(1)
            target.jump(self.read(frame), lambda: Guard(frame, self.names), in_handler)

    def require_plain_else(self) -> None:
        if self.needs_run_time or self.breaks.join.edges:
            raise CompileError("a loop with run-time bounds or a run-time `break` cannot have an `else`")

    def _begin_run_time(self, frame: FrameType) -> None:
        before = self.read(frame)
        self.guard = Guard(frame, self.names)
        self.carried = {name: Carried(name, x) for name, x in before.items() if Carried.can_carry(x)}
        for name in before.keys() - self.carried.keys():
            held = "has no value" if before[name] is UNSET else f"is a {type(before[name]).__name__}"
            self.trace.dropped[name] = (
                f"is set in the run-time loop on line {location()[1]} and {held} before it; a loop carries numbers, "
                "tensors, tuples and frozen dataclasses"
            )
        self.statement = ir.Loop(ir.Block())
        if isinstance(self.items, Range):
            self.statement.counter, self.statement.unroll = self.items.counter(), self.items.unroll
        self.trace.add(self.statement)
        self.trace.enter(self.statement.body)
        if self.statement.counter is not None:
            self.item = self.trace.define(self.statement.counter.index)
        self.updates = self.at_top = self._read_carried()

    def _read_carried(self) -> Names:
        return {name: self.carried[name].read() if name in self.carried else UNSET for name in self.names}

    def _end_run_time(self, statement: ir.Loop, frame: FrameType) -> bool:
        self.guard.check("loop")
        after, mismatches = self.read(frame), {}
        for name, carried in self.carried.items() if self.reachable else ():
            try:
                carried.write(after[name])
            except Mismatch as mismatch:
                mismatches[name] = str(mismatch)
        self.trace.leave(statement.body)
        self.updates, self.reachable = self._read_carried(), statement.counter is not None
        # A name that the body sets before reading it is only a temporary, and may change its type.
        for name, reason in mismatches.items():
            if not isinstance(self.at_top[name], Value) or self.at_top[name].used:
                raise CompileError(reason)
        self._end(frame)
        for name in mismatches:
            self.updates[name] = UNSET
            self.trace.dropped[name] = f"changes its type in the run-time loop on line {location()[1]}"
        return False

    def _end(self, frame: FrameType) -> bool:
        if self.breaks.join.edges:
            self.breaks.settle(self.read(frame) if self.reachable else None)
            self.updates = self.breaks.join.close("loop")
        elif not self.reachable:
            raise Unreachable
        return False
