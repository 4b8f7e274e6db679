"""Device, pinned and managed memory."""

from __future__ import annotations

import ctypes
from typing import Any, Literal

from tilewright.base.checks import integer
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.driver import api
from tilewright.driver.device import Device, activated, as_device
from tilewright.driver.graph import keep_if_captured
from tilewright.driver.resource import Resource
from tilewright.driver.stream import handle_on

_PORTABLE_AND_MAPPED = 3
_ATTACH_GLOBAL = 1

# Each kind has a call that allocates, its flags, and a call that frees.
_KINDS = {
    "device": ("cuMemAlloc", (), "cuMemFree"),
    "pinned": ("cuMemHostAlloc", (_PORTABLE_AND_MAPPED,), "cuMemFreeHost"),
    "managed": ("cuMemAllocManaged", (_ATTACH_GLOBAL,), "cuMemFree"),
}


class Buffer(Resource):
    """Uninitialized bytes. Other libraries see it as a uint8 array, and a kernel as a pointer."""

    def __init__(
        self,
        nbytes: int,
        device: Device | int | None = None,
        *,
        kind: Literal["device", "pinned", "managed"] = "device",
    ) -> None:
        if kind not in tuple(_KINDS):
            raise ArgumentError(f"kind is {kind!r}; it must be one of {', '.join(map(repr, _KINDS))}")
        self.nbytes, self.kind = integer("nbytes", nbytes, 0, 2**63 - 1), kind
        device = as_device(device)
        allocate, flags, free = _KINDS[kind]
        with activated(device.context), api.outside_capture():
            address = api.call(allocate, max(self.nbytes, 1), *flags)
        super().__init__(device, int(address), free)

    @property
    def address(self) -> int:
        return self.handle

    def write(self, data: Any, *, stream: object = None) -> None:
        """Copies bytes or a contiguous NumPy array to the start of the buffer, and waits for the copy."""
        try:
            source = memoryview(data)
        except (TypeError, ValueError) as error:
            raise ArgumentTypeError(f"data must be bytes or a NumPy array of a built-in dtype: {error}") from None
        if not source.c_contiguous:
            raise ArgumentError("data is not contiguous in row-major order; pass numpy.ascontiguousarray(data)")
        self._require_room("data", source.nbytes)
        if source.nbytes:
            array_type = ctypes.c_char * source.nbytes
            host = array_type.from_buffer_copy(source) if source.readonly else array_type.from_buffer(source)
            self._copy_and_wait(self.address, ctypes.addressof(host), source.nbytes, stream)

    def read(self, *, stream: object = None) -> bytes:
        """Returns the contents, once the work now in `stream` has finished."""
        host = (ctypes.c_char * self.nbytes)()
        self._copy_and_wait(ctypes.addressof(host), self.address, self.nbytes, stream)
        return host.raw

    def copy_from(self, source: Buffer, *, stream: object = None) -> None:
        """Queues a copy of all of `source` to the start of the buffer."""
        if not isinstance(source, Buffer):
            raise ArgumentTypeError(f"source is a {type(source).__name__}, not a Buffer; use write() for host data")
        self._require_room("source", source.nbytes)
        handle = handle_on(self.device, stream)
        self.device.call("cuMemcpyAsync", self.address, source.address, source.nbytes, handle)
        keep_if_captured(self.device, handle, self, source)

    def fill(self, byte: int, *, stream: object = None) -> None:
        """Queues setting every byte."""
        handle = handle_on(self.device, stream)
        self.device.call("cuMemsetD8Async", self.address, integer("byte", byte, 0, 255), self.nbytes, handle)
        keep_if_captured(self.device, handle, self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return self._interface(self.address if self.nbytes else 0)  # the specification asks for 0 if it is empty

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if self.kind == "device":
            raise AttributeError("the host cannot address device memory; use read()")
        return self._interface(self.address)

    def _interface(self, address: int) -> dict[str, Any]:
        return {"version": 3, "data": (address, False), "shape": (self.nbytes,), "strides": None, "typestr": "|u1"}

    def _summary(self) -> str:
        return f"{super()._summary()}, {self.nbytes} bytes of {self.kind} memory"

    def _require_room(self, name: str, nbytes: int) -> None:
        if nbytes > self.nbytes:
            raise ArgumentError(f"{name} has {nbytes} bytes, but the buffer holds {self.nbytes}")

    def _copy_and_wait(self, destination: int, source: int, nbytes: int, stream: object) -> None:
        handle = handle_on(self.device, stream)
        self.device.call("cuMemcpyAsync", destination, source, nbytes, handle)
        self.device.call("cuStreamSynchronize", handle)
