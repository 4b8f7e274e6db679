"""Launches a plan with no TVM-FFI, when `options.use_tvm_ffi` is false. A new plan needs no patching."""

import ctypes
import struct

from tilewright import driver
from tilewright.arrays.view import View
from tilewright.driver.stream import LEGACY_DEFAULT
from tilewright.runtime import native, plans
from tilewright.runtime.call import Call

_ALIGNMENT = 128


def launch(plan: plans.Plan, call: Call) -> None:
    """Runs a plan that was made for this very call."""
    for encoded in plans.launches_of(plan.encoded):
        _launch(encoded, call)


def _launch(encoded: bytes, call: Call) -> None:
    function, _, backend, *shapes = plans.HEADER.unpack_from(encoded)
    count, patches, *grid, _ = plans.TAIL.unpack_from(encoded, plans.HEADER.size)
    start = plans.HEADER.size + plans.TAIL.size + patches * plans.PATCH.size
    offsets, parameters = struct.unpack_from(f"<{count}I", encoded, start) or (0,), encoded[start + 4 * count :]
    storage = ctypes.create_string_buffer(len(parameters) + 2 * _ALIGNMENT)
    address = (ctypes.addressof(storage) + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
    ctypes.memmove(address, parameters, len(parameters))
    if backend == plans.CUDA:
        starts = (ctypes.c_void_p * len(offsets))(*(address + offset for offset in offsets))
        settings = *grid, *shapes[:3], shapes[6], call.stream or LEGACY_DEFAULT
        driver.Device(call.device.ordinal).call("cuLaunchKernel", function, *settings, ctypes.addressof(starts), 0)
        return
    bounds = [bound for item in call.items if type(item) is View for bound in item.extent()]
    regions, report = (ctypes.c_uint64 * len(bounds))(*bounds), ctypes.c_char_p()
    on_host = native.library().tilewright_launch_on_host  # the thread pool and the fibers stay native
    status = on_host(encoded, ctypes.c_void_p(address), regions, len(bounds) // 2, ctypes.byref(report))
    if text := report.value:
        ctypes.CDLL(None).free(report)
    if text or status:
        native.raise_status(text or status)
