"""Plans the launches of a pass over PyTorch's tensors, and makes none of them.

The pass may call Tilewright's operators, take views and allocate. One that does anything else is refused.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from tilewright.arrays.dtypes import uint8
from tilewright.arrays.frameworks.placeholders import UNREAD_HOST, Buffer, Recording
from tilewright.arrays.frameworks.pytorch import FRAMEWORK, FROM_TORCH
from tilewright.arrays.view import View
from tilewright.base.options import options
from tilewright.runtime import native, plans, rehearsals
from tilewright.runtime.call import Call
from tilewright.runtime.dispatch import Planner
from tilewright.runtime.programs import packed
from tilewright.runtime.replays import ALLOCATOR_ALIGNMENT, moved
from tilewright.torch.blocks.tape import Tensor

R = TypeVar("R")

_ALLOCATING = {"empty", "empty_like", "empty_permuted", "new_empty"}


class Unrecordable(Exception):
    """The pass has done something that is no launch."""


def can_record() -> bool:
    """Says whether the options and the loaded kernels let a recording be launched."""
    return options.use_tvm_ffi and native.alignment <= ALLOCATOR_ALIGNMENT


class Recorder(rehearsals.Rehearsal, TorchFunctionMode):  # type: ignore[misc]
    """The pass runs on meta tensors, which stand for tensors on the device of `leader`."""

    takes_substitutes = False

    def __init__(self, leader: Tensor) -> None:
        super().__init__()
        self.device, self.place = leader.device, FRAMEWORK.device(leader, "x") if leader.is_cuda else UNREAD_HOST
        self._recording, self._buffers = Recording(self.place), dict[Any, Buffer]()

    def stand_in(self, x: Tensor) -> Tensor:
        """Returns a meta tensor of the same layout, which has a storage of its own and as yet no buffer."""
        if x.device != self.device:
            raise Unrecordable
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    def note(self, x: Tensor, offset: int = 0, readonly: bool = False) -> None:
        """Gives a tensor's storage a buffer, whose made-up address is `offset` past an aligned one."""
        size = x.untyped_storage().nbytes()
        address = self._recording.array((size + offset,), uint8).buffer.address + offset
        self._buffers[x.untyped_storage()] = Buffer(address, size, readonly)

    def buffer(self, x: Any) -> Buffer | None:
        """Returns the buffer of any value of a call, or None if that is no tensor."""
        return self._buffers[x.untyped_storage()] if torch.is_tensor(x) else None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and not name.endswith("__")):
            raise Unrecordable
        if "out" in (kwargs or {}):
            raise Unrecordable
        result = function(*args, **kwargs or {})
        for x in result if isinstance(result, tuple | list) else (result,):
            if torch.is_tensor(x) and x.untyped_storage() not in self._buffers:
                self.meet(x, name in _ALLOCATING, args)
        return result

    def meet(self, x: Tensor, is_empty: bool, arguments: Any) -> None:
        """Takes a result of PyTorch's whose storage has no buffer."""
        if not (is_empty and x.is_meta):
            raise Unrecordable
        self.note(x)

    def run(self) -> None:
        """The kernels have been compiled by now."""

    def is_stand_in(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)  # One that has no buffer ends the recording.

    def view(self, array: Any, name: str, stream: int) -> View:
        buffer = self.buffer(array)
        assert buffer is not None
        address, dtype = buffer.address + array.storage_offset() * array.itemsize, FROM_TORCH[array.dtype]
        return View(address, tuple(array.shape), array.stride(), dtype, self.place, buffer.readonly, array)

    def plan(self, planner: Planner, call: Call) -> None:
        plan = planner(call)
        if not plan.reusable:
            raise Unrecordable
        if plan.encoded:
            self._recording.steps.append((plan, list(map(self.buffer, call.values))))

    def record(self, function: Callable[..., R], *arguments: Any) -> tuple[R, "Steps"]:
        """Returns the function's result, and its launches."""
        tokens, self._recording.steps = (rehearsals.active.set(self), rehearsals.offer.set(None)), []
        try:
            with self:
                return function(*arguments), Steps(self._recording.steps)
        finally:
            rehearsals.active.reset(tokens[0])
            rehearsals.offer.reset(tokens[1])


class Steps(list[tuple[plans.Plan, list[Buffer | None]]]):
    """The plan of each call, with the buffers of its values."""

    def arena(self, others: Collection[Buffer | None]) -> tuple[Mapping[Buffer, int], int]:
        """Lays all buffers but the `others` out in one array, and returns where each starts and that array's size.

        Buffers that are not in use at the same time share memory.
        """
        starts = packed([[x for x in buffers if x is not None and x not in others] for _, buffers in self])
        return starts, max((start + buffer.nbytes for buffer, start in starts.items()), default=0) + 1

    def plan(self, places: dict[Buffer, tuple[int, int]]) -> plans.Plan:
        """Returns all the launches as one plan. `places` has the slot and the address of each buffer that moves."""
        return plans.in_sequence([plans.Plan(), *[moved(plan, buffers, places) for plan, buffers in self]])
