"""Runs a kernel's function on symbolic arguments, and reports its failures at the user's line."""

import linecache
import re
import traceback
from collections.abc import Callable
from typing import Any

from tilewright.base.errors import CompileError, Error, GradientError
from tilewright.lang import ir
from tilewright.lang.flow import Unreachable
from tilewright.lang.functions import rewritten
from tilewright.lang.hopper.budgets import entry_registers, shortfall
from tilewright.lang.origins import is_library
from tilewright.lang.parameters import Layout
from tilewright.lang.trace import LANGUAGE_DIRECTORY, Trace, active

Shape = tuple[int, int, int]

_CAUSES = {
    r"unhashable type: 'Value'": "A run-time value cannot be looked up in a dictionary or a set; index a list",
    r"Value\.__format__": "A run-time value has no digits while it is traced; print it with tw.lang.printf",
    r"only integers, slices": (
        "A run-time index into a table needs the function's unchanged source, and @tw.lang.function unless a kernel "
        "calls the function directly"
    ),
    r"\bValue\b": "A run-time value is one number, which takes only Python's operators, .to(dtype) and tw.math",
}


def trace_kernel(function: Callable[..., Any], layout: Layout, block: Shape, cluster: Shape) -> ir.Program:
    """Returns the program that `function` builds from the arguments of `layout`."""
    trace = Trace(block, cluster, layout.index_dtype)
    for parameter in layout.parameters:
        trace.define(parameter.symbol).serial = 0
    token = active.set(trace)
    try:
        result = rewritten(function)(*layout.arguments)
        trace.expect(trace.root)
        if trace.pending:
            raise CompileError("an exception was raised after a run-time jump and caught outside its loop")
        if result is not None:
            raise CompileError(f"a kernel returns nothing, and this one returns {result!r}; write to a tensor")
    except NoDerivative as error:
        raise GradientError(str(at_line(str(error), error.location))) from None
    except (Exception, Unreachable) as error:
        raise _located(error, trace, function) from error
    finally:
        active.reset(token)
        trace.root.is_open = trace.preamble.is_open = False
    if unmet := shortfall(trace, layout.parameters):
        raise at_line(*unmet)
    return ir.Program(
        function.__name__,
        layout.parameters,
        trace.root,
        block,
        cluster,
        trace.shared_bytes,
        trace.register_bytes,
        trace.resident_blocks,
        trace.pdl,
        entry_registers(trace),
        frozenset(trace.watched),
    )


class MisusedFunction(CompileError):
    """A complaint about a user's function as a whole, reported at its first line."""

    def __init__(self, message: str, function: Callable[..., Any]) -> None:
        super().__init__(message)
        self.function = function


class NoDerivative(CompileError):
    """A gradient must pass through an operation that has no derivative, at `location`."""

    def __init__(self, message: str, location: ir.Location) -> None:
        super().__init__(message)
        self.location = location


def at_line(message: str, location: ir.Location) -> CompileError:
    """Returns an error that shows a line of source."""
    filename, line = location
    text = linecache.getline(filename, line).strip()
    return CompileError(f"{filename}:{line}: {message}" + (f"\n    {text}" if text else ""))


def _cause(complaint: str) -> str | None:
    """Explains an error that Python or NumPy raises on meeting a run-time value."""
    return next((cause for words, cause in _CAUSES.items() if re.search(words, complaint)), None)


def _located(error: BaseException, trace: Trace, kernel: Callable[..., Any]) -> CompileError:
    message = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    if isinstance(error, Unreachable):
        message = "this run-time loop never ends"
    elif isinstance(error, RecursionError):
        message = (
            "the kernel nests calls, `elif`, `and` or `or` beyond Python's recursion limit. Both arms of a run-time "
            "branch are traced, so only a constant can end a recursion"
        )
    elif isinstance(error, SyntaxError) and "nested blocks" in message:
        message = (
            "a function nests more than Python's 20 blocks, of which a loop with a jump inside takes two and such an "
            "`if` one; move the inner loops into a helper"
        )
    elif isinstance(error, NameError) and (name := re.search(r"'(\w+)'", str(error))) and name[1] in trace.dropped:
        message = f"`{name[1]}` {trace.dropped[name[1]]}, so it cannot be read here"
    elif isinstance(error, TypeError | AttributeError | IndexError) and (cause := _cause(str(error))):
        message = f"{message}. {cause}"

    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_code.co_filename.startswith(LANGUAGE_DIRECTORY)
    ]
    blamed = [(frame, line) for frame, line in frames if not is_library(frame.f_globals.get("__name__"))] or frames
    code = getattr(
        error.function if isinstance(error, MisusedFunction) else None if blamed else kernel, "__code__", None
    )
    if code is not None:
        return at_line(message, (code.co_filename, code.co_firstlineno))
    if not blamed:
        return CompileError(message)
    frame, line = blamed[-1]
    return at_line(message, (frame.f_code.co_filename, line))
