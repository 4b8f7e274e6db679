"""The warm path of a pass that calls several operators: all its launches become one plan, and one native call.

The pass is recorded on placeholders when it meets the same shapes for the second time. Until then, and wherever a
recording would not do exactly what the pass does, the pass runs as it is written.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tilewright.arrays.frameworks.base import Framework
from tilewright.arrays.frameworks.placeholders import PLACEHOLDERS, UNREAD_HOST, Buffer, Placeholder, Recording
from tilewright.arrays.view import View
from tilewright.base.bounded import Choices
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.base.options import options
from tilewright.runtime import builds, native, plans, simulation
from tilewright.runtime.call import Call
from tilewright.runtime.dispatch import UNEXPORTED, UNREAD, Dispatcher, Launched, Miss
from tilewright.runtime.plans import Plan
from tilewright.runtime.programs import ARENA_ALIGNMENT

Values = tuple[Any, ...]
Pass = Callable[[Framework, Values], Sequence[Any]]  # It returns arrays and Nones, and writes to none of its values.

MAX_TEMPORARY_BYTES = 64 << 20  # Beyond this the launches hide the host's time, and the temporaries should not add up.
ALLOCATOR_ALIGNMENT = 64  # New arrays are sure to have this, where placeholders promise much more.

_replays: Choices[Hashable, "_Replay"] = Choices(2048)


def replayed(key: Hashable, framework: Framework, values: Values, run: Pass) -> Sequence[Any]:
    """Returns `run(framework, values)`.

    `key` is all that the launches depend on but for strides and addresses, so it covers the shapes and the values of
    any numbers. It is None for a pass that will not come again.
    """
    if (replay := _replays.get(key)) is None:
        if key is not None:
            _replays[key] = _Replay()
        return run(framework, values)
    made = None if framework.is_deterministic() else replay.launch(framework, values, run)  # Placeholders never are.
    if made is None:
        return run(framework, values)
    known = (*values, *made, None)
    return [known[source] for source in replay.sources]


class _Unrecordable(Exception):
    """Ends the planning of a pass that no recording can stand for."""


class _Replay:
    """The plans of one pass.

    Attributes:
        sources: The position of each result among the values and then the new arrays. It is -1 for None.
    """

    __slots__ = ("_dispatcher", "_is_refused", "_makers", "sources")

    def __init__(self) -> None:
        self.sources: Sequence[int] = ()
        self._dispatcher: Dispatcher | None = None
        self._makers: Sequence[Callable[[], Any]] = ()  # These give the new arrays of the latest plan.
        self._is_refused = False

    def launch(self, framework: Framework, values: Values, run: Pass) -> Sequence[Any] | None:
        """Returns the new arrays, or None if the pass must run as it is written."""
        if (dispatcher := self._dispatcher) is None:
            leader = next(slot for slot, x in enumerate(values) if hasattr(x, "shape"))
            dispatcher = self._dispatcher = Dispatcher(["an array"] * (len(values) + 1), leader)
        elif self._makers and framework.passes_directly(values) and simulation.active.get() is None:
            new = [make() for make in self._makers]
            try:
                outcome = dispatcher.run(None, *values, *new)
            except UNEXPORTED:
                return None
            if type(outcome) is Launched:
                return new
            if type(outcome) is int:
                native.raise_status(outcome)
            del new
        if type(made := dispatcher.warm(given := (*values, None))) is Miss:
            if made is UNREAD or self._is_refused:
                return None
            if builds.are_running():  # A substitute for one of those kernels could not be recorded.
                return None
            try:
                made = dispatcher.cold(made, given, lambda call: self._plan(call, run))
            except _Unrecordable:
                self._is_refused = True
                return None
            except (ArgumentError, ArgumentTypeError):  # The pass itself knows the name of the array at fault.
                return None
        return made if type(made) is tuple else (made,)

    def _plan(self, call: Call, run: Pass) -> Plan:
        """Records the pass, allocates its results and one array for its temporaries, and joins its launches."""
        if not options.use_tvm_ffi:  # No plan would be kept.
            raise _Unrecordable
        recording, values = _stand_ins(call)
        try:
            results = run(PLACEHOLDERS, values)
        except Exception as error:  # The pass itself then gives the error, or does what only real arrays allow.
            raise _Unrecordable from error
        steps = [(plan, step) for plan, step in recording.steps if plan.encoded]
        if native.alignment > ALLOCATOR_ALIGNMENT or not all(plan.reusable for plan, _ in recording.steps):
            raise _Unrecordable

        # Each buffer lies at some address in one of the call's arrays.
        places = {x.buffer: (slot, x.buffer.address) for slot, x in enumerate(values) if type(x) is Placeholder}
        known = list(values)
        for x in results:
            if x is not None and x not in known:
                if x.buffer in places:
                    raise _Unrecordable
                view = _allocated(call, x)
                places[x.buffer] = view.slot, view.address
                known.append(x)
        sources = [-1 if x is None else known.index(x) for x in results]
        if self.sources not in ((), sources):
            raise _Unrecordable
        starts, size = {}, 0
        for x in (x for _, step in steps for x in step.values if type(x) is Placeholder):
            if x.buffer not in places and x.buffer not in starts:
                starts[x.buffer] = size
                size += (x.buffer.nbytes // ARENA_ALIGNMENT + 1) * ARENA_ALIGNMENT
        if size > MAX_TEMPORARY_BYTES:
            raise _Unrecordable
        if size:
            arena = call.lend(size)
            places.update({buffer: (arena.slot, arena.address + start) for buffer, start in starts.items()})
        self.sources, self._makers = (
            sources,
            [call.framework.maker(x) for x in call.values[len(values) :] if x is not None],
        )
        launches = [moved(plan, [getattr(x, "buffer", None) for x in step.values], places) for plan, step in steps]
        return plans.in_sequence([Plan(), *launches])


def _stand_ins(call: Call) -> tuple[Recording, Values]:
    """Returns the call's values, with a placeholder at the address of each array."""
    views, on_host = [x for x in call.items if type(x) is View], call.place.kind == "cpu"
    # A planner checks the host's integers, such as classes or lengths, on each call.
    if any(0 in x.shape or (on_host and not x.dtype.is_float) for x in views):
        raise _Unrecordable
    recording, values = Recording(UNREAD_HOST if on_host else call.place), call.values[:-1]
    for x in views:
        buffer = Buffer(x.address, math.prod(x.shape) * x.dtype.itemsize, True)
        values[x.slot] = Placeholder(recording, buffer, x.dtype, 0, x.shape, x.strides)
    return recording, tuple(values)


def _allocated(call: Call, x: Placeholder) -> View:
    """Adds a result with exactly the strides of `x`, which must be all of its buffer."""
    order = tuple(sorted(range(x.ndim), key=lambda axis: (-x.strides[axis], -x.shape[axis])))
    view = call.allocate(x.shape, x.dtype, None if order == tuple(range(x.ndim)) else order)
    if x.stored_order() is None or view.strides != x.strides:
        raise _Unrecordable
    return view


def moved(plan: Plan, buffers: Sequence[Any], places: dict[Buffer, tuple[int, int]]) -> Plan:
    """Returns the plan of a step, whose values lay in `buffers`, for the arrays of the whole pass.

    `places` has the slot and the address of each buffer there. The step's numbers, and the addresses in any other
    buffer, stay as they were recorded.
    """
    launches, start = [], plans.HEADER.size + plans.TAIL.size
    for launch in plans.launches_of(plan.encoded):
        parameters, count, *grid, _ = plans.TAIL.unpack_from(launch, plans.HEADER.size)
        end, patches = start + count * plans.PATCH.size, []
        for kind, offset, slot, address in plans.PATCH.iter_unpack(launch[start:end]):
            if kind in (plans.POINTER, plans.TENSOR_MAP) and buffers[slot] in places:
                new_slot, base = places[buffer := buffers[slot]]
                patches.append(plans.PATCH.pack(kind, offset, new_slot, base + address - buffer.address))
            elif kind == plans.DIRECTION:
                patches.append(plans.PATCH.pack(kind, offset, 0, 0))
        tail = plans.TAIL.pack(parameters, len(patches), *grid, 0)
        launches.append(Plan(b"".join([launch[: plans.HEADER.size], tail, *patches, launch[end:]])))
    return plans.in_sequence(launches)._replace(code=plan.code, watches=plan.watches)
