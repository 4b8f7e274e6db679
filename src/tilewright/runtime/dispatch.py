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
from tilewright.runtime import native, simulation
from tilewright.runtime.call import Call
from tilewright.runtime.compiled import Plan

# What `warm` gives in place of a result: the values must be read in Python, or were read and have no plan.
INDIRECT: Any = object()
UNPLANNED: Any = object()

_known, _simulation = frameworks.known, simulation.active.get

# A planner checks a call and chooses its launch. It may depend on nothing but the dispatcher's settings and what the
# table's key holds. If it allocates the result, that is the call's last value.
Planner = Callable[[Call], Plan]


class _Launched:
    __slots__ = ("written",)

    def __init__(self, written: Sequence[int]) -> None:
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
        """Launches with no view made in Python, and returns the last value, or else `INDIRECT` or `UNPLANNED`."""
        leader = values[self._leader]
        framework = _known.get(type(leader))
        if framework is None or not framework.passes_directly(values) or _simulation() is not None:
            return INDIRECT
        try:
            outcome = self._run(stream, *values)
            if type(outcome) is _NeedsResult:
                values = (*values[:-1], framework.empty(outcome.shape, outcome.dtype, leader))
                outcome = self._run(stream, *values)
                if type(outcome) is _Launched:
                    return values[-1]
        except (BufferError, RuntimeError, TypeError, ValueError):
            return INDIRECT  # the library cannot export some array; `Call` will say which and why
        if type(outcome) is _Launched:
            for slot in outcome.written:
                framework.mark_written(values[slot])
            return values[-1]
        if outcome is not None:
            native.raise_status(outcome)
        return UNPLANNED

    def cold(
        self,
        miss: Any,
        values: tuple[Any, ...],
        planner: Planner,
        stream: int | None = None,
        device: Device | None = None,
    ) -> Any:
        """Carries on from what `warm` gave: reads the values, plans them if need be, and launches."""
        call = Call(values, self._names, stream, device, self._leader if miss is UNPLANNED else None)
        framework, run, add = call.framework, self._run, self._add
        direct = miss is UNPLANNED or framework.passes_directly(call.values)
        given: Sequence[Any] = tuple(call.values) if direct else call.packed()
        outcome = None
        if miss is not UNPLANNED:
            if call.device.kind == simulation.SIMULATED:
                run, add = native.make_table()  # a simulated plan holds a seed, so it is used once
            outcome = run(call.stream, *given)
            if type(outcome) is _NeedsResult:
                call.allocate(outcome.shape, outcome.dtype)
                outcome = run(call.stream, *(call.values if direct else call.packed()))
        if outcome is None:
            encoded, written = planner(call)
            if call.allocation is not None:
                add(b"", _NeedsResult(*call.allocation), None, *given)
                given = call.values if direct else call.packed()
            outcome = add(encoded, _Launched(written), call.stream, *given)
        if type(outcome) is not _Launched:
            native.raise_status(outcome)
        if call.allocation is None:
            for slot in outcome.written:
                (framework if direct else frameworks.framework_of(values[slot]) or FOREIGN).mark_written(values[slot])
        if not direct and call.device.kind == "cuda":
            framework.finish(call.device, call.stream)
        return call.values[-1]
