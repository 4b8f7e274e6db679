"""A GPU, and the context in which its work runs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, ClassVar

from tilewright.base.checks import integer
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.driver import api, pointers


class Device:
    """A GPU. There is one object per ordinal.

    Work runs in the thread's current context if that is on this GPU, and otherwise in the primary context.
    """

    _all: ClassVar[dict[int, Device]] = {}
    ordinal: int

    def __new__(cls, ordinal: int = 0) -> Device:
        try:
            return cls._all[ordinal]
        except (KeyError, TypeError):
            pass
        ordinal = integer("the device ordinal", ordinal, 0)
        if ordinal >= (count := api.call("cuDeviceGetCount")):
            raise ArgumentError(f"there is no cuda:{ordinal}; the number of visible GPUs is {count}")
        device = super().__new__(cls)
        device.ordinal = ordinal
        return cls._all.setdefault(ordinal, device)

    @classmethod
    def current(cls) -> Device:
        """Returns the device of this thread's current context, or device 0 if it has none."""
        return cls(int(api.call("cuCtxGetDevice")) if int(api.call("cuCtxGetCurrent")) else 0)

    @classmethod
    def of_address(cls, address: int) -> Device:
        """Returns the device that allocated the memory at `address`."""
        placement = pointers.locate(integer("address", address, 0, 2**64 - 1))
        if placement.kind == "pageable":
            raise ArgumentError(f"address {address:#x} is not in device, pinned or managed memory")
        return cls(placement.ordinal)

    @functools.cached_property
    def name(self) -> str:
        padded: bytes = api.call("cuDeviceGetName", 256, self.handle)
        return padded.partition(b"\0")[0].decode()

    @functools.cached_property
    def compute_capability(self) -> tuple[int, int]:
        return self.attribute("compute_capability_major"), self.attribute("compute_capability_minor")

    @functools.cached_property
    def multiprocessors(self) -> int:
        return self.attribute("multiprocessor_count")

    @functools.cached_property
    def shared_memory_per_block(self) -> int:
        """The most bytes that a block can opt in to, static and dynamic together."""
        return self.attribute("max_shared_memory_per_block_optin")

    @functools.cached_property
    def l2_bytes(self) -> int:
        return self.attribute("l2_cache_size")

    @functools.cached_property
    def total_memory(self) -> int:
        return int(api.call("cuDeviceTotalMem", self.handle))

    @property
    def free_memory(self) -> int:
        return int(self.call("cuMemGetInfo")[0])

    @functools.cached_property
    def context(self) -> int:
        """The handle of the primary context, which stays retained for the life of the process."""
        return int(api.call("cuDevicePrimaryCtxRetain", self.handle))

    def attribute(self, name: str) -> int:
        """Returns any `CU_DEVICE_ATTRIBUTE_*` of cuda.h, by the rest of its name: "warp_size"."""
        members = api.cuda().CUdevice_attribute.__members__
        if (found := members.get(f"CU_DEVICE_ATTRIBUTE_{str(name).upper()}")) is None:
            raise ArgumentError(f"there is no device attribute {name!r}; cuda.h lists them under CUdevice_attribute")
        return int(api.call("cuDeviceGetAttribute", found, self.handle))

    def synchronize(self) -> None:
        """Waits for all work on the device."""
        for context in {self._callers_context(), self.context}:
            with activated(context):
                api.call("cuCtxSynchronize")

    def __repr__(self) -> str:
        return f"Device({self.ordinal})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (self.ordinal,)

    @functools.cached_property
    def handle(self) -> Any:
        return api.call("cuDeviceGet", self.ordinal)

    def _callers_context(self) -> int:
        """Returns the thread's current context if it is on this device, as a green one may be, or else the primary."""
        current = int(api.call("cuCtxGetCurrent"))
        if current not in (0, self.context) and int(api.call("cuCtxGetDevice")) == self.ordinal:
            return current
        return self.context

    def call(self, name: str, *arguments: Any) -> Any:
        """Calls a driver function in a context of this device."""
        if int(api.call("cuCtxGetCurrent")) == self.context:
            return api.call(name, *arguments)
        with activated(self._callers_context()):
            return api.call(name, *arguments)


@contextlib.contextmanager
def activated(context: int) -> Iterator[None]:
    """Makes `context` current for a `with` block."""
    # The CUDA runtime takes its current device from the current context, so even "none" must be put back.
    previous = api.call("cuCtxGetCurrent")
    if int(previous) == context:
        yield
        return
    api.call("cuCtxSetCurrent", context)
    try:
        yield
    finally:
        api.call("cuCtxSetCurrent", previous)


def as_device(device: Device | int | None) -> Device:
    """Returns the device that an argument names. None is the current one."""
    if isinstance(device, Device):
        return device
    if device is None:
        return Device.current()
    if not hasattr(device, "__index__"):
        raise ArgumentTypeError(f"device is {device!r}; it must be a tilewright.driver.Device or an ordinal")
    return Device(device)
