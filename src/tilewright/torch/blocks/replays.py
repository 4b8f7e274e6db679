"""Records a pass over PyTorch's tensors on meta tensors, and repeats all its launches with one native call.

A layer makes some thirty launches, and Python would spend longer on them than the GPU does. The pass may call
Tilewright's operators, take views and allocate. One that does anything else is refused, and then runs as it is written.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from tilewright.arrays.dtypes import uint8
from tilewright.arrays.frameworks.placeholders import UNREAD_HOST, Buffer, Recording
from tilewright.arrays.frameworks.pytorch import FRAMEWORK, FROM_TORCH, allocator
from tilewright.arrays.view import View
from tilewright.base.bounded import Choices
from tilewright.base.options import options
from tilewright.runtime import builds, native, plans, rehearsals, simulation
from tilewright.runtime.call import Call
from tilewright.runtime.dispatch import UNEXPORTED, Launched, Planner
from tilewright.runtime.programs import ARENA_ALIGNMENT, packed
from tilewright.runtime.replays import ALLOCATOR_ALIGNMENT, moved
from tilewright.torch.blocks.tape import Tensor
from tilewright.torch.bridge.rehearsal import on_meta

Values = Sequence[Tensor]  # Any of them may be None.
Pass = Callable[[Values], tuple[Values, Any]]  # It returns tensors and a note, and writes to none of its values.
_Planner = Callable[[Values], plans.Plan]

_ALLOCATING = {"empty", "empty_like", "empty_permuted", "new_empty"}

_tables: Choices[Hashable, "_Table"] = Choices(2048)


def replayed(key: Hashable, values: Values, run: Pass) -> tuple[Values, Any]:
    """Returns `run(values)`. `key` is all that the pass depends on but for the layouts of the values."""
    if rehearsals.active.get() is not None:  # A call on parameters alone would be real, and wait for its kernel.
        return run([on_meta(x) for x in values])
    key = key, FRAMEWORK.is_deterministic()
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
        if self._misses < self._patience or builds.are_running():
            return None
        if not options.use_tvm_ffi or native.alignment > ALLOCATOR_ALIGNMENT:
            return None
        try:
            return _Recorder(values).record(run)
        except Exception:  # The pass itself then gives the error, or does what only real tensors allow.
            self._misses, self._patience = 0, 4 * self._patience
            return None


def _viewed(x: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return x.as_strided(shape, strides, x.storage_offset() + offset)


class _Unrecordable(Exception):
    """The pass has done something that is no launch."""


class _Recorder(rehearsals.Rehearsal, TorchFunctionMode):  # type: ignore[misc]
    """Each value's stand-in has a storage of its own, whose made-up address is aligned as the value is."""

    takes_substitutes = False

    def __init__(self, values: Values) -> None:
        super().__init__()
        leader = next(x for x in values if x is not None)
        self._device, self.place = leader.device, FRAMEWORK.device(leader, "x") if leader.is_cuda else UNREAD_HOST
        self._recording, self._buffers = Recording(self.place), dict[Any, Buffer]()
        self._values: Values = [None if x is None else self._stand_in(x) for x in values]

    def _stand_in(self, x: Tensor) -> Tensor:
        if x.device != self._device:
            raise _Unrecordable
        stand_in = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        self._note(stand_in, x.data_ptr() % ARENA_ALIGNMENT, True)
        return stand_in

    def _note(self, x: Tensor, offset: int = 0, readonly: bool = False) -> None:
        size = x.untyped_storage().nbytes()
        address = self._recording.array((size + offset,), uint8).buffer.address + offset
        self._buffers[x.untyped_storage()] = Buffer(address, size, readonly)

    def _buffer(self, x: Any) -> Buffer | None:
        return self._buffers[x.untyped_storage()] if torch.is_tensor(x) else None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and not name.endswith("__")):
            raise _Unrecordable
        if "out" in (kwargs or {}):
            raise _Unrecordable
        result = function(*args, **kwargs or {})
        for x in result if isinstance(result, tuple | list) else (result,):
            if torch.is_tensor(x) and x.untyped_storage() not in self._buffers:
                if name not in _ALLOCATING or not x.is_meta:
                    raise _Unrecordable
                self._note(x)
        return result

    def run(self) -> None:
        """The kernels have been compiled by now."""

    def is_stand_in(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)  # A real one has no buffer, which ends the recording.

    def view(self, array: Any, name: str, stream: int) -> View:
        buffer = self._buffers[array.untyped_storage()]
        address, dtype = buffer.address + array.storage_offset() * array.itemsize, FROM_TORCH[array.dtype]
        return View(address, tuple(array.shape), array.stride(), dtype, self.place, buffer.readonly, array)

    def plan(self, planner: Planner, call: Call) -> None:
        plan = planner(call)
        if not plan.reusable:
            raise _Unrecordable
        if plan.encoded:
            self._recording.steps.append((plan, list(map(self._buffer, call.values))))

    def record(self, run: Pass) -> tuple[_Replay, _Planner]:
        """Returns the replay, and what gives the plan for the values, the new arrays and then the arena."""
        tokens = rehearsals.active.set(self), rehearsals.offer.set(None)
        try:
            with self:
                results, note = run(self._values)
        finally:
            rehearsals.active.reset(tokens[0])
            rehearsals.offer.reset(tokens[1])

        # The results get arrays of their own. One that is all of its buffer is that array, and the others are views.
        known, allocate = list(self._values), allocator(self._device)
        slots = {self._buffer(x): slot for slot, x in enumerate(known) if x is not None}
        for x in sorted((x for x in results if x is not None), key=lambda x: not _is_whole(x)):
            if (buffer := self._buffer(x)) not in slots:
                slots[buffer], size = len(known), x.untyped_storage().nbytes() // x.itemsize
                known.append(x if _is_whole(x) else x.as_strided((size,), (1,), 0))
        makers = [functools.partial(allocate, tuple(x.shape), x.stride(), x.dtype) for x in known[len(self._values) :]]
        layouts = [None if x is None else _layout(x, slots[self._buffer(x)], known) for x in results]

        # All else lies in one more array, where buffers that are not in use at the same time share memory.
        steps = self._recording.steps
        starts = packed([[x for x in buffers if x is not None and x not in slots] for _, buffers in steps])
        size = max((start + buffer.nbytes for buffer, start in starts.items()), default=0)
        makers.append(functools.partial(allocate, (size + 1,), (1,), torch.uint8))

        def plan_for(arrays: Values) -> plans.Plan:
            addresses = [0 if x is None else x.data_ptr() for x in arrays]
            places: dict[Any, tuple[int, int]] = {buffer: (slot, addresses[slot]) for buffer, slot in slots.items()}
            places |= {buffer: (len(arrays) - 1, addresses[-1] + start) for buffer, start in starts.items()}
            return plans.in_sequence([plans.Plan(), *[moved(plan, buffers, places) for plan, buffers in steps]])

        return _Replay(makers, layouts, note, [x for plan, _ in steps for x in plan.watches]), plan_for


def _is_whole(x: Tensor) -> bool:
    return bool(x.numel() * x.itemsize == x.untyped_storage().nbytes() and 0 not in x.stride())


def _layout(x: Tensor, slot: int, known: Sequence[Tensor]) -> _Layout:
    base, view = known[slot], (tuple(x.shape), x.stride(), x.storage_offset())
    if x.dtype is not base.dtype:
        raise _Unrecordable
    return _Layout(slot, None if view == (tuple(base.shape), base.stride(), 0) else view)
