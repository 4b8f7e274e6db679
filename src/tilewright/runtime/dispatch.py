"""Takes a call's values to a launch.

A `Dispatcher` stands for one operation with fixed settings. Its native table holds a plan for each layout of values
seen so far, so a warm call on PyTorch tensors is one native call, and planning happens only on a miss.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.arrays import frameworks
from tilewright.arrays.frameworks.foreign import FOREIGN
from tilewright.arrays.frameworks.placeholders import Placeholder
from tilewright.arrays.view import Device
from tilewright.base.options import options
from tilewright.lang.keys import Watch
from tilewright.runtime import native, python_launcher, rehearsals, simulation
from tilewright.runtime.call import Allocation, Call, Scratch
from tilewright.runtime.plans import Plan, within


@dataclasses.dataclass(slots=True, eq=False)
class Miss:
    """What `warm` gives in place of a result. `description` is None unless the launcher could read the values."""

    description: bytes | None


UNREAD = Miss(None)
_NO_TABLE: tuple[Callable[..., Any], Callable[..., Any]] = (lambda *_: None, lambda *_: None)
UNEXPORTED = BufferError, RuntimeError, TypeError, ValueError  # A library that cannot export an array raises these.

_framework_of_type, _simulation, _rehearsal = frameworks.known.get, simulation.active.get, rehearsals.active.get

# A planner checks a call and chooses its launch. It may depend on nothing but the dispatcher's settings and what the
# table's key holds, and on integers for which it adds to the call's `ranges`. If it allocates results, they take the
# place of the call's last value.
Planner = Callable[[Call], Plan]


class Launched:
    """The outcome of a plan that has run. A native table keeps it as long as the plan, and so the plan's code."""

    __slots__ = ("_code", "written")

    def __init__(self, written: Sequence[int], code: object) -> None:
        self.written, self._code = tuple(set(written)), code  # A plan may write an array through several views.


@dataclasses.dataclass(slots=True, eq=False)
class NeedsArrays:
    """The outcome of a call that lacks its results or its workspace. `makers` allocate the results of a warm call."""

    results: list[Allocation]
    scratch: Allocation | None
    makers: list[Callable[[], Any]] | None = None


class Dispatcher:
    """`names` are the values' names, for errors. `leader` is the position of a value that is usually an array.

    `run` is the native table's function: it takes a stream and the values, and gives the outcome of their plan.
    Without `options.use_tvm_ffi` there is no table, so each call is planned anew and launched from Python. Keep a
    dispatcher in a `Choices`, which a change of that option empties.
    """

    __slots__ = ("_add", "_alignment", "_in_python", "_leader", "_watches", "names", "run")

    def __init__(self, names: Sequence[str], leader: int = 0) -> None:
        self.names, self._leader, self._alignment = names, leader, native.alignment
        self._in_python = not options.use_tvm_ffi
        self.run, self._add = native.make_table() if options.use_tvm_ffi else _NO_TABLE
        self._watches: frozenset[Watch] = frozenset()

    def warm(self, values: tuple[Any, ...], stream: int | None = None) -> Any:
        """Launches with no view made in Python, and returns the new results or else the last value. Or a `Miss`."""
        leader, run, returned = values[self._leader], self.run, values[-1]
        framework = _framework_of_type(type(leader))
        if framework is None or not framework.passes_directly(values) or _simulation() or _rehearsal():
            return UNREAD
        try:
            outcome = run(*(stream,) + values)  # noqa: RUF005  (it is faster)
            if type(outcome) is NeedsArrays:
                scratch = () if outcome.scratch is None else (outcome.scratch.make(framework, leader),)
                if outcome.makers is None:
                    outcome.makers = [framework.maker(x.make(framework, leader)) for x in outcome.results]
                if made := [make() for make in outcome.makers]:
                    returned = made[0] if len(made) == 1 else tuple(made)
                outcome = self.run(stream, *(values[:-1] if made else values), *made, *scratch)
                if isinstance(outcome, bytes):
                    outcome = b""  # It describes other values than the caller's.
        except UNEXPORTED:
            return UNREAD  # `Call` will say which array and why.
        if type(outcome) is Launched:
            for slot in outcome.written:
                if (array := values[slot]) is not None:  # A new result shares its plan with a given one.
                    framework.mark_written((array,))
            return returned
        if type(outcome) is int:
            native.raise_status(outcome)
        return Miss(outcome)

    def cold(
        self,
        miss: Miss,
        values: tuple[Any, ...],
        planner: Planner,
        stream: int | None = None,
        device: Device | None = None,
    ) -> Any:
        """Carries on from what `warm` gave: reads the values, plans them if need be, and launches."""
        if miss.description is None and Placeholder in map(type, values):
            plan = planner(call := Call(values, self.names, stream, device))
            call.values[call.like].recording.steps.append((plan, call))
            return _finished(call, len(values), (), direct=True)
        if rehearsals.first_stand_in(values) is not None:
            call = Call(values, self.names, stream, device)
            assert call.rehearsal is not None
            call.rehearsal.plan(planner, call)
            return _finished(call, len(values), (), direct=True)
        if self._in_python:
            plan = planner(call := Call(values, self.names, stream, device))
            python_launcher.launch(plan, call)
            return _finished(call, len(values), tuple(set(plan.written)), direct=False)
        add, direct, outcome = self._add, True, None
        if miss.description:
            call = Call.described(values, self.names, stream, self._leader, miss.description)
        elif miss.description is not None:
            call = Call(values, self.names, stream, device, self._leader)
        else:
            call = Call(values, self.names, stream, device)
            direct = call.framework.passes_directly(call.values)
            if call.device.kind == simulation.SIMULATED:
                add = native.make_table()[1]  # A simulated plan holds a seed, so it is used once.
            elif (outcome := self._find(call, direct)) is None and (call.allocations or call.scratch):
                call = Call(values, self.names, stream, device)  # The planner allocates for itself.
        if outcome is None:
            given: Sequence[Any] = tuple(call.values) if direct else call.packed()
            encoded, written, reusable, code, watches = planner(call)
            if watches:
                self._watch(watches)
            if call.ranges:
                encoded = within(call.ranges, encoded)
            if not reusable or self._alignment < native.alignment:
                add = native.make_table()[1]
            if call.allocations or call.scratch:
                add(b"", NeedsArrays(call.allocations, call.scratch), None, *given)
                written = [slot for slot in written if slot < len(values)]
            if call.allocations or call.scratch or not reusable:
                given = call.values if direct else call.packed()
            outcome = add(encoded, Launched(written, code), call.stream, *given)
        if type(outcome) is not Launched:
            native.raise_status(outcome)
        return _finished(call, len(values), outcome.written, direct)

    def _watch(self, watches: Sequence[Watch]) -> None:
        """From now on, each lookup first empties the table if one of `watches` no longer holds."""
        run = self.run

        def checked(*values: Any) -> Any:
            if all(watch.holds() for watch in self._watches):
                return run(*values)
            (self.run, self._add), self._watches = native.make_table(), frozenset()
            return self.run(*values)

        if not self._watches:
            self.run = checked
        self._watches |= frozenset(watches)

    def _find(self, call: Call, direct: bool) -> Any:
        """Runs the plan for values that were read in Python, and gives its outcome. None if there is no plan."""
        outcome = self.run(call.stream, *(call.values if direct else call.packed()))
        if type(outcome) is NeedsArrays:
            for allocation in outcome.results:
                call.temporary = type(allocation) is Scratch
                call.allocate(*allocation)
            if outcome.scratch is not None:
                call.lend(outcome.scratch.shape[0])
            outcome = self.run(call.stream, *(call.values if direct else call.packed()))
        return None if isinstance(outcome, bytes) else outcome


def _finished(call: Call, given: int, written: Sequence[int], direct: bool) -> Any:
    """Tells the library what was written, and returns what `warm` would."""
    values, made = call.values, len(call.allocations)
    for slot in written:
        if slot < given - bool(made):
            framework = call.framework if direct else frameworks.framework_of(values[slot]) or FOREIGN
            framework.mark_written((values[slot],))
    if not direct and call.device.kind == "cuda":
        call.framework.finish(call.device, call.stream)
    return tuple(values[given - 1 : given - 1 + made]) if made > 1 else values[given - 1]
