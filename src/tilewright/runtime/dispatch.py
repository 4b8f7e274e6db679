"""The road from a call's values to a launch.

A `Dispatcher` stands for one operation with fixed settings. Its native table holds a plan for each layout of values
seen so far, so a warm call on PyTorch tensors is one native call, and planning happens only on a miss.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.arrays import frameworks
from tilewright.arrays.frameworks.foreign import FOREIGN
from tilewright.arrays.view import Device
from tilewright.base.options import options
from tilewright.runtime import native, python_launcher, simulation
from tilewright.runtime.call import Allocation, Call
from tilewright.runtime.plans import Plan

# What `warm` gives in place of a result: the values must be read in Python, or were read and have no plan.
INDIRECT: Any = object()
UNPLANNED: Any = object()

_known, _simulation = frameworks.known, simulation.active.get

# A planner checks a call and chooses its launch. It may depend on nothing but the dispatcher's settings and what the
# table's key holds. If it allocates results, they take the place of the call's last value.
Planner = Callable[[Call], Plan]


class _Launched:
    __slots__ = ("written",)

    def __init__(self, written: Sequence[int]) -> None:
        self.written = written


class _NeedsResults:
    __slots__ = ("allocations",)

    def __init__(self, allocations: list[Allocation]) -> None:
        self.allocations = allocations


class Dispatcher:
    """`names` are the values' names, for errors. `leader` is the position of a value that is usually an array."""

    __slots__ = ("_add", "_alignment", "_leader", "_names", "_run")

    def __init__(self, names: Sequence[str], leader: int = 0) -> None:
        self._names, self._leader, self._alignment = names, leader, native.alignment
        self._run, self._add = native.make_table()

    def warm(self, values: tuple[Any, ...], stream: int | None = None) -> Any:
        """Launches with no view made in Python, and returns the new results or else the last value.

        Returns `INDIRECT` or `UNPLANNED` if it cannot.
        """
        leader = values[self._leader]
        framework = _known.get(type(leader))
        if framework is None or not framework.passes_directly(values) or _simulation() is not None:
            return INDIRECT
        try:
            outcome = self._run(stream, *values)
            if type(outcome) is _NeedsResults:
                made = [allocation.make(framework, leader) for allocation in outcome.allocations]
                outcome = self._run(stream, *values[:-1], *made)
                if type(outcome) is _Launched:
                    return made[0] if len(made) == 1 else tuple(made)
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
            if type(outcome) is _NeedsResults:
                for allocation in outcome.allocations:
                    call.allocate(*allocation)
                if (outcome := run(call.stream, *(call.values if direct else call.packed()))) is None:
                    call = Call(values, self._names, stream, device)  # the planner allocates for itself
        if outcome is None:
            encoded, written, reusable = planner(call)
            if not reusable or self._alignment < native.alignment:
                add = native.make_table()[1]
            if call.allocations:
                add(b"", _NeedsResults(call.allocations), None, *given)
            if call.allocations or not reusable:
                given = call.values if direct else call.packed()
            outcome = add(encoded, _Launched(written), call.stream, *given)
        if type(outcome) is not _Launched:
            native.raise_status(outcome)
        return _finished(call, len(values), outcome.written, direct)


class PythonDispatcher(Dispatcher):
    """Plans every call anew, and launches it from Python."""

    def __init__(self, names: Sequence[str], leader: int = 0) -> None:
        self._names = names

    def warm(self, values: tuple[Any, ...], stream: int | None = None) -> Any:
        return INDIRECT

    def cold(
        self,
        miss: Any,
        values: tuple[Any, ...],
        planner: Planner,
        stream: int | None = None,
        device: Device | None = None,
    ) -> Any:
        plan = planner(call := Call(values, self._names, stream, device))
        python_launcher.launch(plan, call)
        return _finished(call, len(values), plan.written, direct=False)


def make_dispatcher(names: Sequence[str], leader: int = 0) -> Dispatcher:
    """A dispatcher of the kind that the options ask for. Keep it in a `Choices`."""
    return (Dispatcher if options.use_tvm_ffi else PythonDispatcher)(names, leader)


def _finished(call: Call, given: int, written: Sequence[int], direct: bool) -> Any:
    """Tells the library what was written, and returns what `warm` would."""
    values, made = call.values, len(call.allocations)
    for slot in written:
        if slot < given - bool(made):
            (call.framework if direct else frameworks.framework_of(values[slot]) or FOREIGN).mark_written(values[slot])
    if not direct and call.device.kind == "cuda":
        call.framework.finish(call.device, call.stream)
    return tuple(values[given - 1 : given - 1 + made]) if made > 1 else values[given - 1]
