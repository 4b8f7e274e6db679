"""The road from a call's values to a launch.

A `Dispatcher` stands for one operation with fixed settings. Its native table holds a plan for each layout of values
seen so far, so a warm call on PyTorch tensors is one native call, and planning happens only on a miss.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.arrays import frameworks
from tilewright.arrays.dtypes import DType
from tilewright.arrays.frameworks.foreign import FOREIGN
from tilewright.arrays.view import Device
from tilewright.runtime import native
from tilewright.runtime.call import Call
from tilewright.runtime.compiled import Plan

MISS: Any = object()

_known = frameworks.known

# A planner checks a call and chooses its launch. It may depend on nothing but the dispatcher's settings and what the
# table's key holds. If it allocates the result, that is the call's last value.
Planner = Callable[[Call], Plan]


class _Launched:
    __slots__ = ("written",)

    def __init__(self, written: tuple[int, ...]) -> None:
        self.written = written


class _NeedsResult:
    __slots__ = ("dtype", "shape")

    def __init__(self, shape: tuple[int, ...], dtype: DType) -> None:
        self.shape, self.dtype = shape, dtype


class Dispatcher:
    """`names` are the values' names, for errors. `leader` is the position of a value that is usually an array."""

    __slots__ = ("_add", "_leader", "_names", "_run")

    def __init__(self, names: Sequence[str], leader: int = 0) -> None:
        self._names, self._leader = names, leader
        self._run, self._add = native.make_table()

    def warm(self, values: tuple[Any, ...], stream: int | None = None) -> Any:
        """Launches with no view made in Python, and returns the last value. Returns `MISS` if that cannot be done."""
        leader = values[self._leader]
        framework = _known.get(type(leader))
        if framework is None or not framework.passes_directly(values):
            return MISS
        try:
            outcome = self._run(stream, *values)
            if type(outcome) is _NeedsResult:
                values = (*values[:-1], framework.empty(outcome.shape, outcome.dtype, leader))
                outcome = self._run(stream, *values)
                if type(outcome) is _Launched:
                    return values[-1]
        except (BufferError, RuntimeError, TypeError, ValueError):
            return MISS  # the library cannot export some array; `Call` will say which and why
        if type(outcome) is _Launched:
            for slot in outcome.written:
                framework.mark_written(values[slot])
            return values[-1]
        if outcome is not None:
            native.raise_status(outcome)
        return MISS

    def cold(
        self, values: tuple[Any, ...], planner: Planner, stream: int | None = None, device: Device | None = None
    ) -> Any:
        """Reads the values, plans them if their layout is new, launches, and returns the last value."""
        call = Call(values, self._names, stream, device)
        framework = call.framework
        direct = framework.passes_directly(call.values)
        given = tuple(call.values) if direct else call.packed()
        outcome = None if direct else self._run(call.stream, *given)
        if type(outcome) is _NeedsResult:
            call.allocate(outcome.shape, outcome.dtype)
            outcome = self._run(call.stream, *call.packed())
        if outcome is None:
            plan = planner(call)
            final = given
            if call.allocation is not None:
                self._add(b"", _NeedsResult(*call.allocation), None, *given)
                final = call.values if direct else call.packed()
            outcome = self._add(plan.encoded, _Launched(plan.written), call.stream, *final)
        if type(outcome) is not _Launched:
            native.raise_status(outcome)
        if call.allocation is None:
            for slot in outcome.written:
                (frameworks.framework_of(values[slot]) or FOREIGN).mark_written(values[slot])
        if call.device.kind == "cuda":
            framework.finish(call.device, call.stream)
        return call.values[-1]
