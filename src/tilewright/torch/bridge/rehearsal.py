"""Rehearses a pass on meta tensors, so that its kernels compile side by side. See `runtime/rehearsals.py`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from tilewright.arrays.dtypes import uint8
from tilewright.arrays.frameworks.placeholders import UNREAD_HOST, Buffer, Recording
from tilewright.arrays.frameworks.pytorch import FROM_TORCH
from tilewright.arrays.view import Device, View
from tilewright.runtime import builds, rehearsals

R = TypeVar("R")

DEVICE_TYPES = ("cuda",)  # On the host, the compilers would take the cores from the kernels.


class MetaRehearsal(rehearsals.Rehearsal):
    """Stands for `function(*values)`. Any other tensors that the function reads stay real, and are only read."""

    __slots__ = ("_buffers", "_function", "_recording", "_values", "place", "takes_substitutes")

    def __init__(self, function: Callable[..., object], values: Sequence[Any], takes_substitutes: bool = False) -> None:
        self._function, self._values, self.takes_substitutes = function, values, takes_substitutes

    def around(self, function: Callable[..., R], *arguments: Any) -> R:
        """Makes the real call, with this rehearsal on offer."""
        token = rehearsals.offer.set(self)
        try:
            return function(*arguments)
        finally:
            rehearsals.offer.reset(token)

    def run(self) -> None:
        values, self._values = self._values, ()
        if devices := [x.device for x in values if isinstance(x, torch.Tensor) and x.device.type in DEVICE_TYPES]:
            self.place = UNREAD_HOST if devices[0].type == "cpu" else Device("cuda", devices[0].index)
            self._recording, self._buffers = Recording(self.place), dict[Any, Buffer]()
            with torch.no_grad():
                self._function(*map(on_meta, values))

    def is_stand_in(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.is_meta

    def plan(self, planner: Any, call: Any) -> None:
        with builds.only_compiling():
            planner(call)

    def view(self, array: Any, name: str, stream: int) -> View:
        if (buffer := self._buffers.get(storage := array.untyped_storage())) is None:
            buffer = self._buffers[storage] = self._recording.array((storage.nbytes(),), uint8).buffer
        address = buffer.address + array.storage_offset() * array.itemsize
        return View(address, tuple(array.shape), array.stride(), FROM_TORCH[array.dtype], self.place, False, array)


def gradients_like(results: Sequence[Any]) -> list[Any]:
    """Returns the likeliest gradients of some results, for a rehearsal of the backward pass."""
    return [torch.empty_like(x, device="meta") if x.is_floating_point() else None for x in results]


def on_meta(x: Any) -> Any:
    """Returns a tensor's stand-in, and anything else as it is. The offset is kept, since it decides the alignment."""
    if not isinstance(x, torch.Tensor):
        return x
    whole = torch.empty(x.untyped_storage().nbytes() // x.itemsize, dtype=x.dtype, device="meta")
    return whole.as_strided(x.shape, x.stride(), x.storage_offset())
