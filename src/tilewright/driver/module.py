"""Compiled code loaded on a device."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence

from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.driver import api, nvrtc
from tilewright.driver.device import Device, activated, as_device
from tilewright.driver.errors import NOT_FOUND, DriverError, raise_for
from tilewright.driver.function import Function
from tilewright.driver.resource import Resource, release

_LOG_BYTES = 8192
_ELF_HEADER = struct.Struct("<32xQQ6xHHHH2x")

_logs: dict[int, bytearray] = {}  # The driver may write to a library's log whenever another context loads its code.


class Module(Resource):
    """A cubin, or PTX as text, loaded on a device.

    It is a CUlibrary, so its kernels run in any context of the device: the driver takes the stream's.
    Only `close` unloads it: a graph that another library captured may still run its kernels, and we cannot tell.
    """

    def __init__(self, image: bytes | str, device: Device | int | None = None) -> None:
        terminated = ctypes.create_string_buffer(_checked(image))
        device = as_device(device)
        cuda = api.cuda()
        log = bytearray(_LOG_BYTES)
        options = [cuda.CUjit_option.CU_JIT_ERROR_LOG_BUFFER, cuda.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        with activated(device.context), api.outside_capture():
            address = ctypes.addressof(terminated)
            code, handle = cuda.cuLibraryLoadData(address, options, [log, _LOG_BYTES], len(options), [], [], 0)
            # The driver loads a library lazily, and finds a bad image only then.
            if not code and (code := cuda.cuLibraryGetModule(handle)[0]):
                api.call("cuLibraryUnload", handle)
        raise_for(code, "cuLibraryLoadData", log.partition(b"\0")[0].decode(errors="replace").strip())
        super().__init__(device, int(handle), None)
        _logs[self.handle] = log
        self._functions: dict[str, Function] = {}

    @classmethod
    def from_source(cls, source: str, device: Device | int | None = None, *, options: Sequence[str] = ()) -> Module:
        """Compiles CUDA C++ for the device with NVRTC, and loads it. Declare kernels `extern "C"`."""
        flags = nvrtc.checked_options(options)
        device = as_device(device)
        if not any(flag.startswith(("-arch", "--gpu-architecture")) for flag in flags):
            major, minor = device.compute_capability
            flags.append(f"--gpu-architecture=sm_{major}{minor}{'a' if major >= 9 else ''}")
        compiled = nvrtc.compile_source(source, "source.cu", flags)
        return cls(compiled.cubin or compiled.ptx, device)

    def function(self, name: str) -> Function:
        """Returns the kernel called `name`."""
        if not isinstance(name, str):
            raise ArgumentTypeError(f"name is {name!r}; it must be a string")
        module = self.handle
        if (function := self._functions.get(name)) is not None:
            return function
        with activated(self.device.context), api.outside_capture():
            try:
                handle = api.call("cuLibraryGetKernel", module, name.encode())
            except DriverError as error:
                if error.code != NOT_FOUND:
                    raise
                raise ArgumentError(
                    f"the module has no kernel {name!r}; it has {self._kernel_names()}. "
                    'C++ mangles the name of a kernel that is not extern "C"'
                ) from None
            api.call("cuKernelGetFunction", handle)  # this loads the kernel now, and not in its first launch
        return self._functions.setdefault(name, Function(self, name, int(handle)))

    def close(self) -> None:
        """Unloads the module. Its kernels must have finished, and no graph may replay them."""
        if self._handle is not None:
            release(self.device, "cuLibraryUnload", self._handle)
            _logs.pop(self._handle, None)
        super().close()

    def _kernel_names(self) -> list[str]:
        count = api.call("cuLibraryGetKernelCount", self.handle)
        handles = api.call("cuLibraryEnumerateKernels", count, self.handle) if count else ()
        return sorted(api.call("cuKernelGetName", handle).decode() for handle in handles)


def _checked(image: object) -> bytes:
    if isinstance(image, str):
        if "__global__" in image and ".version" not in image:
            raise ArgumentError("image is CUDA C++, not PTX; use Module.from_source")
        image = image.encode()
    if not isinstance(image, bytes | bytearray | memoryview):
        raise ArgumentTypeError(f"image is a {type(image).__name__}; it must be a cubin as bytes, or PTX as text")
    data = bytes(image)
    if not data:
        raise ArgumentError("image is empty")
    if data.startswith(b"\x7fELF"):
        # The driver is given no length, so it would read past the end of a cubin that was cut short.
        header = _ELF_HEADER.unpack_from(data.ljust(_ELF_HEADER.size, b"\0"))
        segments_at, sections_at, segment_bytes, segments, section_bytes, sections = header
        needed = max(_ELF_HEADER.size, segments_at + segment_bytes * segments, sections_at + section_bytes * sections)
        if len(data) < needed:
            raise ArgumentError(f"image is a cubin cut short: it has {len(data)} bytes of {needed}")
    return data
