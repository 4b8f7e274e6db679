"""The state of the kernel being traced, and the one way to add an operation to it."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from tilewright.arrays.dtypes import DType, int32
from tilewright.base.errors import CompileError
from tilewright.lang import ir

if TYPE_CHECKING:
    from types import FrameType

S = TypeVar("S", bound=ir.Symbol)

MAX_OPERATIONS = 200_000
LANGUAGE_DIRECTORY = os.path.dirname(__file__) + os.sep


class MathCall(NamedTuple):
    """A call of a function in `math.py`, with the `result_dtype` that held for it."""

    name: str
    result: ir.Symbol
    operands: Sequence[Any]
    result_dtype: DType | None


class Trace:
    """Collects the statements of one kernel."""

    def __init__(
        self, block: tuple[int, int, int] = (1, 1, 1), cluster: tuple[int, int, int] = (1, 1, 1), index: DType = int32
    ) -> None:
        self.block_shape = block
        self.cluster_shape = cluster
        self.index_dtype = index
        self.root = self.block = ir.Block()
        self.preamble = ir.Block()  # these declarations are visible everywhere
        self.root.statements.append(self.preamble)
        self.serial = 0
        self.shared_bytes = 0
        self.register_bytes = 0
        self.resident_blocks = 0
        self.budgets: dict[ir.Statement, int] = {}  # this has the count of each release or claim of registers
        self.watched: set[ir.Symbol] = set()  # a wgmma uses these register arrays
        self.pdl = False
        self.result_dtype: DType | None = None  # the values being computed will be rounded to this, if known
        self.as_arrays = False  # if set, values stand for whole arrays and follow PyTorch's rules throughout
        self.math_calls: list[MathCall] | None = None  # these are kept while a function is being differentiated
        self.pending: list[int] = []  # a run-time jump has yet to reach these joins
        self.dropped: dict[str, str] = {}  # this says why each Python name has been unbound
        self._outer: list[ir.Block] = []
        self._checks_scope = True

    def tick(self) -> int:
        """Returns the next serial number. Everything that can repeat without end takes one."""
        self.serial += 1
        if self.serial > MAX_OPERATIONS:
            raise CompileError(
                f"the kernel unrolls to more than {MAX_OPERATIONS:,} operations; a loop with constant bounds is "
                "unrolled, so use tw.lang.loop in place of range"
            )
        return self.serial

    def define(self, symbol: S) -> S:
        """Makes `symbol` a local of the current block."""
        symbol.block, symbol.serial = self.block, self.tick()
        return symbol

    def declare(self, symbol: S, count: int | None = None) -> S:
        """Declares `symbol` as a mutable local or an array."""
        self.add(ir.Declare(self.define(symbol), count))
        return symbol

    def add(self, statement: ir.Statement) -> None:
        self.block.statements.append(statement)

    def use(self, symbol: S) -> S:
        """Notes that `symbol` is read here, and refuses one that is out of scope."""
        symbol.used = True
        if symbol.block is not None and not symbol.block.is_open and self._checks_scope:
            raise CompileError(
                f"{f'`{symbol.hint}`' if symbol.hint else 'a value'} was computed inside a run-time branch or loop, "
                "or in another kernel, and does not exist here; carry it out in a plain name or a tw.lang.Variable"
            )
        return symbol

    def enter(self, block: ir.Block) -> None:
        self._outer.append(self.block)
        self.block = block

    def leave(self, block: ir.Block) -> None:
        self.expect(block)
        block.is_open = False
        self.block = self._outer.pop()

    def expect(self, block: ir.Block) -> None:
        """Refuses to go on if an exception has skipped the end of a run-time construct."""
        if self.block is not block:
            raise CompileError("an exception was raised under run-time control flow and caught outside it")

    @contextlib.contextmanager
    def revisiting(self, block: ir.Block) -> Iterator[None]:
        """Adds statements at an earlier place, where symbols that have since gone out of scope are valid."""
        saved = self.block, self._checks_scope
        self.block, self._checks_scope = block, False
        try:
            yield
        finally:
            self.block, self._checks_scope = saved


active: ContextVar[Trace | None] = ContextVar("trace", default=None)


def current() -> Trace:
    """Returns the trace in progress."""
    if (trace := active.get()) is None:
        raise CompileError("this function belongs to the kernel language; call it inside a kernel or an epilogue")
    return trace


def emit(intrinsic: ir.Intrinsic, *operands: ir.Symbol) -> None:
    """Adds a statement."""
    trace = current()
    trace.tick()
    trace.add(ir.Call(intrinsic, tuple(map(trace.use, operands)), None, location()))


def compute(result: S, intrinsic: ir.Intrinsic, *operands: ir.Symbol) -> S:
    """Adds an expression, and binds `result` to its value."""
    trace = current()
    trace.add(ir.Call(intrinsic, tuple(map(trace.use, operands)), trace.define(result), location()))
    return result


def location() -> ir.Location:
    """Returns the innermost line that called into the language."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(LANGUAGE_DIRECTORY):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno or 1
