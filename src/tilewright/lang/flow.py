"""The helpers for rewritten statements. Each construct is plain Python until it meets a run-time value.

`rewrite.py` shows the code that drives these classes.
"""

from __future__ import annotations

import dataclasses
import dis
import functools
import sys
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any, NoReturn

from tilewright.arrays import dtypes
from tilewright.base.errors import CompileError
from tilewright.lang import ir
from tilewright.lang.guard import Guard
from tilewright.lang.joins import UNSET, Carried, Join, Mismatch, Names, contents, detach
from tilewright.lang.trace import Trace, active, current, location
from tilewright.lang.values import Index, Value, as_operand, cast, common_dtype, multiple_of, scalar

_RESULT = "the result"  # this can be no Python name


class Unreachable(BaseException):
    """Abandons the Python statements that follow a run-time jump."""


def condition(x: Value) -> Value:
    """Returns the truth of a scalar."""
    if x.lanes != 1:
        raise CompileError(f"the truth of {x!r} differs by lane; use tw.math.where")
    return current().use(cast(x, dtypes.bool_))


@functools.lru_cache(4096)
def _in_source_order(code: CodeType) -> dict[str, int]:
    """Orders a closure's variables by use. Python sorts them by name, which must not decide a kernel's code."""
    return {x.argval: code.co_freevars.index(x.argval) for x in dis.get_instructions(code) if x.opname == "LOAD_DEREF"}


class Construct:
    """A statement that may rebind some variables. `names` is a lambda that closes over them."""

    reachable = True

    def __init__(self, names: FunctionType) -> None:
        closure = names.__closure__ or ()
        self.cells: dict[str, CellType] = {name: closure[i] for name, i in _in_source_order(names.__code__).items()}

    def read(self) -> Names:
        return {name: contents(cell) for name, cell in self.cells.items()}

    def bind(self, names: Names) -> None:
        for name, cell in self.cells.items():
            cell.cell_contents = names[name]
            if names[name] is UNSET:
                del cell.cell_contents

    def __enter__(self) -> None:
        self.reachable = True

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        self.reachable = kind is not Unreachable
        return kind is Unreachable


class Branch(Construct):
    """An `if` statement."""

    statement: ir.If | None = None

    def __init__(self, test: Any, names: FunctionType) -> None:
        self.first = isinstance(test, Value) or bool(test)
        if isinstance(test, Value):
            super().__init__(names)
            self.before, self.guard, self.trace = self.read(), Guard(sys._getframe(1), self.cells), current()
            self.statement = ir.If(condition(test), ir.Block(), ir.Block())
            self.join = Join(self.trace)
            self.trace.add(self.statement)
            self.trace.enter(self.statement.then)

    def switch(self) -> bool:
        """Ends the first arm, and tells whether to run the second."""
        if self.statement is None:
            return not self.first
        self._end_arm(self.statement.then, sys._getframe(1))
        self.trace.enter(self.statement.otherwise)
        self.bind(self.before)
        return True

    def finish(self) -> None:
        """Ends the second arm."""
        if self.statement is not None:
            self._end_arm(self.statement.otherwise, sys._getframe(1))
        if not (self.reachable if self.statement is None else self.join.edges):
            raise Unreachable
        if self.statement is not None:
            self.bind(self.join.close("`if`"))

    def _end_arm(self, arm: ir.Block, frame: FrameType) -> None:
        self.guard.check(frame, "`if`")
        if self.reachable:
            self.join.arrive(self.read())
        self.reachable = True
        self.trace.leave(arm)


def choose(test: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    """Evaluates `first() if test else second()`."""
    if not isinstance(test, Value):
        return first() if test else second()
    trace, guard = current(), Guard(sys._getframe(), {}, {"first": first, "second": second})
    statement = ir.If(condition(test), ir.Block(), ir.Block())
    join = Join(trace)
    trace.add(statement)
    for arm, evaluate in ((statement.then, first), (statement.otherwise, second)):
        trace.enter(arm)
        join.arrive({_RESULT: evaluate()})
        guard.check(sys._getframe(), "condition")
        trace.leave(arm)
    return _result(join.close("condition"), "this expression")


def _result(merged: Names, what: str) -> Any:
    if merged[_RESULT] is UNSET:
        raise CompileError(f"{what} {current().dropped[_RESULT]}")
    return merged[_RESULT]


class Exit(Join):
    """The target of a `break`, `continue` or `return`."""

    guard: Guard | None = None

    def __init__(self, trace: Trace, construct: str) -> None:
        super().__init__(trace)
        self.construct = construct

    def take(self, names: Names, guard: Callable[[], Guard], in_handler: bool) -> NoReturn:
        if in_handler:
            raise CompileError(f"a run-time {self.construct} cannot leave a `try` or `with` block")
        self.guard = self.guard or guard()  # what follows runs only if this jump is not taken
        self.jump(names)
        raise Unreachable

    def settle(self, frame: FrameType, falling_through: Names | None, construct: str) -> Names:
        if self.guard is not None:
            self.guard.check(frame, self.construct)
        if falling_through is not None:
            self.arrive(falling_through)
        return self.close(construct)


class Function(Construct):
    """The body of a function that may return early. The variables it may rebind are its `nonlocal` ones."""

    def __init__(self, names: FunctionType) -> None:
        super().__init__(names)
        self.arguments = {name: x for name, x in sys._getframe(1).f_locals.items() if name.isidentifier()}
        self.exit = Exit(active.get() or Trace(), "`return`")

    def jump(self, value: Any, in_handler: bool) -> Any:
        """Takes the value of a `return`, and gives it back if the statement is certain."""
        if self.exit.is_certain():
            return value
        frame, outer = sys._getframe(1), {**self.arguments, _RESULT: value}
        self.exit.take({**self.read(), _RESULT: value}, lambda: Guard(frame, self.cells, outer), in_handler)

    def result(self) -> Any:
        """Returns the function's result if no plain `return` was reached."""
        if not self.exit.edges:
            if not self.reachable:
                raise CompileError("this run-time loop never ends")
            return None
        last = {**self.read(), _RESULT: None} if self.reachable else None
        self.bind(merged := self.exit.settle(sys._getframe(1), last, "`return` of the function"))
        return _result(merged, "the result of this function")


@dataclasses.dataclass(frozen=True, eq=False)
class Range:
    """The bounds of a run-time `for` loop."""

    start: Index
    stop: Index
    step: Index
    unroll: int | None
    fits: bool = False

    def known_to_fit(self) -> Range:
        """Adds the promise that `stop + step` fits in the index's dtype, which saves a test in each pass."""
        return dataclasses.replace(self, fits=True)

    def __iter__(self) -> Iterator[Value]:
        raise CompileError(
            "a run-time range works only directly in a `for` statement. That needs the function's unchanged "
            "source, and @tw.lang.function unless a kernel calls the function directly"
        )

    __len__ = __reversed__ = __iter__

    def counter(self) -> ir.Counter:
        bounds = [as_operand(x) for x in (self.start, self.stop, self.step)]
        if (dtype := common_dtype(*bounds)[0]) is not dtypes.uint64:
            constants = [common_dtype(x)[0] for x in bounds if isinstance(x, int)]
            dtype = functools.reduce(dtypes.promote, [dtypes.int32, *constants], dtype)
        elif isinstance(bounds[2], int):
            bounds[2] %= 2**64  # An unsigned index falls by wrapping around.
        start, stop, step = (current().use(scalar(x, dtype, "a loop bound")) for x in bounds)
        index = Value(dtype, multiple=min(multiple_of(start), multiple_of(step)))
        direction = 0 if isinstance(self.step, Value) else 1 if self.step > 0 else -1
        return ir.Counter(index, start, stop, step, direction, self.fits or self._cannot_overflow(dtype))

    def _cannot_overflow(self, dtype: dtypes.DType) -> bool:
        if isinstance(self.step, Value):
            return False
        if isinstance(self.stop, Value):
            return abs(self.step) == 1
        return dtype.smallest <= int(self.stop) + int(self.step) <= dtype.largest


def loop(start: Index, stop: Index | None = None, step: Index = 1, *, unroll: int | None = None) -> Range:
    """Works like `range`, but makes a run-time loop even of constant bounds. `unroll` is a hint to the compiler."""
    if not isinstance(step, Value) and step == 0:
        raise CompileError("a loop's step must not be zero")
    if unroll is not None and (type(unroll) is not int or not 1 <= unroll <= 1024):
        raise CompileError(f"unroll must be a constant from 1 to 1024, not {unroll!r}")
    return Range(0, start, step, unroll) if stop is None else Range(start, stop, step, unroll)


class Checkpoint:
    """A place that tracing can go back to. `joins` are those that the code after it may jump to."""

    def __init__(self, trace: Trace, joins: list[Join]) -> None:
        self._trace, self._bytes = trace, (trace.shared_bytes, trace.register_bytes)
        self._blocks = [(block, len(block.statements)) for block in (trace.block, trace.preamble)]
        self._joins = [(join, len(join.edges)) for join in joins]

    def restore(self) -> None:
        self._trace.shared_bytes, self._trace.register_bytes = self._bytes
        for block, length in self._blocks:
            detach(block, length)
        for join, count in self._joins:
            del join.edges[count:]


class Loop(Construct):
    """A `for` or `while` statement. Python runs its passes, the last of which may stand for a run-time loop.

    That pass is traced again if it shows that a name needs a wider type, or cannot be carried.
    """

    item: Any = None
    continues: Exit | None = None
    statement: ir.Loop | None = None
    checkpoint: Checkpoint
    go_on = True

    def __init__(self, names: FunctionType, function: Function | None, items: Any = UNSET) -> None:
        super().__init__(names)
        self.trace = active.get() or Trace()
        self.items: Any = items if items is UNSET or isinstance(items, Range) else iter(items)
        self.breaks = Exit(self.trace, "`break`")
        self.exits: list[Join] = [self.breaks] if function is None else [self.breaks, function.exit]
        self.needs_run_time = isinstance(items, Range)
        self.jumps_before = self._jumps()

    def advance(self) -> bool:
        """Ends a pass, if one is open, and tells whether another begins."""
        frame = sys._getframe(1)
        if self.continues is not None and self.continues.edges:
            self.bind(self.continues.settle(frame, self.read() if self.reachable else None, "loop"))
            self.reachable = True
        if self.statement is not None:
            if self._end_run_time(self.statement, frame):
                return self._end(frame)
            self.checkpoint.restore()
            self._begin_run_time()
        elif not (self.reachable and self.go_on):
            return self._end(frame)
        # After a run-time jump out of a `while`, no number of unrolled passes is known to be enough.
        elif self.needs_run_time or (self.items is UNSET and self._jumps() > self.jumps_before):
            self._prepare_run_time(frame)
            self._begin_run_time()
        elif self.items is UNSET:
            self.checkpoint, self.before = Checkpoint(self.trace, []), self.read()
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
                self.checkpoint.restore()
                self.bind(self.before)
                self.needs_run_time = True
                return False
            self.go_on = bool(x)
            return self.go_on
        if isinstance(x, Value) or not x:
            stop = ir.If(condition(x if isinstance(x, Value) else cast(False, dtypes.bool_)), ir.Block(), ir.Block())
            self.trace.add(stop)
            self.trace.enter(stop.otherwise)
            self.breaks.jump(self.read())
            self.trace.leave(stop.otherwise)
        return True

    def jump(self, keyword: str, in_handler: bool) -> None:
        """Runs before a `break` or `continue`, and lets it go ahead if it is certain."""
        target = self.breaks if keyword == "break" or self.continues is None else self.continues
        if not target.is_certain():
            frame = sys._getframe(1)
            target.take(self.read(), lambda: Guard(frame, self.cells), in_handler)

    def require_plain_else(self) -> None:
        if self.breaks.guard is not None:
            raise CompileError("a loop with a run-time `break` cannot have an `else`; set a flag before the `break`")

    def _jumps(self) -> int:
        return sum(len(join.edges) for join in self.exits)

    def _prepare_run_time(self, frame: FrameType) -> None:
        self.guard, self.checkpoint = Guard(frame, self.cells), Checkpoint(self.trace, self.exits)
        self.where = f"the run-time loop on line {location()[1]}"
        self.carried: dict[str, Carried] = {}
        self.dropped: dict[str, str] = {}
        for name, x in self.read().items():
            if Carried.can_carry(x):
                self.carried[name] = Carried(name, x)
            elif x is UNSET:
                self.dropped[name] = f"is set in {self.where} and has no value before it"
            else:
                self.dropped[name] = (
                    f"is set in {self.where} and is a {type(x).__name__} before it, whereas a loop carries only "
                    "numbers, tensors, tuples and frozen dataclasses"
                )

    def _begin_run_time(self) -> None:
        for carried in self.carried.values():
            carried.declare()
        self.statement, self.reachable = ir.Loop(ir.Block()), True
        if isinstance(self.items, Range):
            self.statement.counter, self.statement.unroll = self.items.counter(), self.items.unroll
        self.trace.add(self.statement)
        self.trace.enter(self.statement.body)
        if self.statement.counter is not None:
            self.item = self.trace.define(self.statement.counter.index)
        self._bind_carried()

    def _bind_carried(self) -> None:
        self.bind({name: self.carried[name].read() if name in self.carried else UNSET for name in self.cells})
        self.trace.dropped.update(self.dropped)

    def _end_run_time(self, statement: ir.Loop, frame: FrameType) -> bool:
        """Tells whether this tracing of the body stands."""
        self.guard.check(frame, "loop")
        after, fits, reasons = self.read(), True, {}
        for name, carried in self.carried.items() if self.reachable else ():
            try:
                fits &= carried.write(after[name])
            except Mismatch as mismatch:
                reasons[name] = f"is {mismatch}, depending on the pass of {self.where}"
                if after[name] is UNSET:
                    reasons[name] = self.trace.dropped.get(name, reasons[name])
        self.trace.leave(statement.body)
        # Such a name may be only a temporary. Tracing again without it finds the line that reads it, if one does.
        for name in reasons if fits else ():
            self.dropped[name] = reasons[name]
            del self.carried[name]
        if reasons or not fits:
            return False
        self._bind_carried()
        self.reachable = statement.counter is not None
        return True

    def _end(self, frame: FrameType) -> bool:
        if self.breaks.edges:
            self.bind(self.breaks.settle(frame, self.read() if self.reachable else None, "loop"))
        elif not self.reachable:
            raise Unreachable
        return False
