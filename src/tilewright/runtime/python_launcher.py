"""Launches a plan with no TVM-FFI, when `options.use_tvm_ffi` is false. A new plan needs no patching."""

import ctypes
import functools
import importlib.util
import os
import struct
from typing import Any

from tilewright import driver
from tilewright.arrays.view import View
from tilewright.base.errors import SetupError
from tilewright.runtime import native, plans
from tilewright.runtime.call import Call

_ALIGNMENT = 128


def launch(plan: plans.Plan, call: Call) -> None:
    """Runs a plan that was made for this very call."""
    encoded = plan.encoded
    while encoded:
        length = plans.TAIL.unpack_from(encoded, plans.HEADER.size)[-1] or len(encoded)
        _launch(encoded[:length], call)
        encoded = encoded[length:]


def _launch(encoded: bytes, call: Call) -> None:
    function, _, backend, *shapes = plans.HEADER.unpack_from(encoded)
    count, patches, *grid, _ = plans.TAIL.unpack_from(encoded, plans.HEADER.size)
    start = plans.HEADER.size + plans.TAIL.size + patches * plans.PATCH.size
    offsets, parameters = struct.unpack_from(f"<{count}I", encoded, start) or (0,), encoded[start + 4 * count :]
    storage = ctypes.create_string_buffer(len(parameters) + 2 * _ALIGNMENT)
    address = -(-ctypes.addressof(storage) // _ALIGNMENT) * _ALIGNMENT
    ctypes.memmove(address, parameters, len(parameters))
    if backend == plans.CUDA:
        starts = (ctypes.c_void_p * len(offsets))(*(address + offset for offset in offsets))
        settings = *grid, *shapes[:3], shapes[6], call.stream
        driver.Device(call.device.ordinal)._call("cuLaunchKernel", function, *settings, ctypes.addressof(starts), 0)
        return
    bounds = [bound for item in call.items if type(item) is View for bound in item.extent()]
    regions, report = (ctypes.c_uint64 * len(bounds))(*bounds), ctypes.c_char_p()
    status = _on_host()(encoded, ctypes.c_void_p(address), regions, len(bounds) // 2, ctypes.byref(report))
    if text := report.value:
        ctypes.CDLL(None).free(report)
    if text or status:
        native.raise_status(text or status)


@functools.cache
def _on_host() -> Any:
    """The thread pool and the fibers stay native. Their library links to TVM-FFI's, which is loaded but not used."""
    spec = importlib.util.find_spec("tvm_ffi")
    if spec is None or not spec.submodule_search_locations:
        raise SetupError("the launcher's library needs TVM-FFI's; run: pip install apache-tvm-ffi")
    ctypes.CDLL(os.path.join(spec.submodule_search_locations[0], "lib", "libtvm_ffi.so"), ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(native.library_path()).tilewright_launch_on_host
