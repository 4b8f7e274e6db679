"""Records a pass over PyTorch's tensors on meta tensors, and repeats all its launches with one native call.

A layer makes some thirty launches, and Python would spend longer on them than the GPU does. A pass that cannot be
recorded runs as it is written.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from tilewright.arrays.frameworks.pytorch import FRAMEWORK, allocator
from tilewright.base.bounded import Choices
from tilewright.kernels.gemm.shortlist import shortlist
from tilewright.runtime import builds, native, plans, rehearsals, simulation
from tilewright.runtime.dispatch import UNEXPORTED, Launched
from tilewright.runtime.programs import ARENA_ALIGNMENT
from tilewright.torch.blocks.recording import Recorder, Unrecordable, can_record
from tilewright.torch.blocks.tape import Tensor
from tilewright.torch.bridge.rehearsal import on_meta

Values = Sequence[Tensor]  # Any of them may be None.
Pass = Callable[[Values], tuple[Values, Any]]  # It returns tensors and a note, and writes to none of its values.
_Planner = Callable[[Values], plans.Plan]

_tables: Choices[Hashable, "_Table"] = Choices(2048)


def replayed(key: Hashable, values: Values, run: Pass) -> tuple[Values, Any]:
    """Returns `run(values)`. `key` is all that the pass depends on but for the layouts of the values."""
    if rehearsals.active.get() is not None:  # A call on parameters alone would be real, and wait for its kernel.
        return run([on_meta(x) for x in values])
    key = key, FRAMEWORK.is_deterministic(), shortlist()
    if (table := _tables.get(key)) is None:
        _tables[key] = _Table()  # A pass that comes only once is not worth recording.
    elif FRAMEWORK.passes_directly(values) and simulation.active.get() is None and (found := table.run(values, run)):
        return found
    return run(values)


class _Layout(NamedTuple):
    """A result that is a view of the array at `slot`, or that array itself if it has no `view`."""

    slot: int
    view: tuple[Any, Any, int] | None


@dataclasses.dataclass(slots=True, eq=False)
class _Replay:
    """What a native table finds for some values: how to make the new arrays, and what the pass returns."""

    makers: Sequence[Callable[[], Tensor]]
    results: Sequence[_Layout | None]
    note: Any
    watches: Sequence[Any]


class _Table:
    """The recordings of one pass, by the layouts of its values."""

    __slots__ = ("_add", "_misses", "_patience", "_run")

    def __init__(self) -> None:
        self._run, self._add = native.make_table()
        self._misses, self._patience = 0, 1

    def run(self, values: Values, run: Pass) -> tuple[Values, Any] | None:
        """Returns None if the pass must run as it is written."""
        try:
            replay = self._run(None, *values)
        except UNEXPORTED:
            return None
        if type(replay) is _Replay and all(watch.holds() for watch in replay.watches):
            known = (*values, *[make() for make in replay.makers])
            outcome = self._run(None, *known)
        elif recorded := self._record(values, run):
            replay, plan_for = recorded
            plan = plan_for(known := (*values, *[make() for make in replay.makers]))
            outcome = self._add(plan.encoded, Launched((), plan.code), None, *known)
            self._add(b"", replay, None, *values)
        else:
            return None
        if type(outcome) is int:
            native.raise_status(outcome)
        if type(outcome) is not Launched:
            return None
        results = [x and (known[x.slot] if x.view is None else _viewed(known[x.slot], *x.view)) for x in replay.results]
        return results, replay.note

    def _record(self, values: Values, run: Pass) -> tuple[_Replay, _Planner] | None:
        """A pass that has been refused is tried again ever more rarely, since its kernels may have changed."""
        self._misses += 1
        if self._misses < self._patience or builds.are_running() or not can_record():
            return None
        try:
            return _recorded(values, run)
        except Exception:  # The pass itself then gives the error, or does what only real tensors allow.
            self._misses, self._patience = 0, 4 * self._patience
            return None


def _viewed(x: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return x.as_strided(shape, strides, x.storage_offset() + offset)


def _recorded(given: Values, run: Pass) -> tuple[_Replay, _Planner]:
    """Returns the replay, and what gives the plan for the values, the new arrays and then the arena."""
    recorder = Recorder(next(x for x in given if x is not None))
    values: list[Any] = [None if x is None else recorder.stand_in(x) for x in given]
    for x, stand_in in zip(given, values, strict=True):
        if x is not None:
            recorder.note(stand_in, x.data_ptr() % ARENA_ALIGNMENT, True)
    (results, note), steps = recorder.record(run, values)

    # The results get arrays of their own. One that is all of its buffer is that array, and the others are views.
    known, allocate = list(values), allocator(recorder.device)
    slots = {recorder.buffer(x): slot for slot, x in enumerate(known) if x is not None}
    for x in sorted((x for x in results if x is not None), key=lambda x: not _is_whole(x)):
        if (buffer := recorder.buffer(x)) not in slots:
            slots[buffer], size = len(known), x.untyped_storage().nbytes() // x.itemsize
            known.append(x if _is_whole(x) else x.as_strided((size,), (1,), 0))
    makers = [functools.partial(allocate, tuple(x.shape), x.stride(), x.dtype) for x in known[len(values) :]]
    layouts = [None if x is None else _layout(x, slots[recorder.buffer(x)], known) for x in results]

    # All else lies in one more array.
    starts, size = steps.arena(slots)
    makers.append(functools.partial(allocate, (size,), (1,), torch.uint8))

    def plan_for(arrays: Values) -> plans.Plan:
        addresses = [0 if x is None else x.data_ptr() for x in arrays]
        places: dict[Any, tuple[int, int]] = {buffer: (slot, addresses[slot]) for buffer, slot in slots.items()}
        places |= {buffer: (len(arrays) - 1, addresses[-1] + start) for buffer, start in starts.items()}
        return steps.plan(places)

    return _Replay(makers, layouts, note, [x for plan, _ in steps for x in plan.watches]), plan_for


def _is_whole(x: Tensor) -> bool:
    return bool(x.numel() * x.itemsize == x.untyped_storage().nbytes() and 0 not in x.stride())


def _layout(x: Tensor, slot: int, known: Sequence[Tensor]) -> _Layout:
    base, view = known[slot], (tuple(x.shape), x.stride(), x.storage_offset())
    if x.dtype is not base.dtype:
        raise Unrecordable
    return _Layout(slot, None if view == (tuple(base.shape), base.stride(), 0) else view)
