"""Asks the driver what kind of memory lies at an address."""

import ctypes
from typing import Literal, NamedTuple

from tilewright.base.errors import ArgumentError
from tilewright.driver import api
from tilewright.driver.errors import raise_for

_HOST_MEMORY = 1
_ATTRIBUTES = (ctypes.c_int * 4)(2, 8, 9, 1)  # MEMORY_TYPE, IS_MANAGED, DEVICE_ORDINAL and CONTEXT


class Placement(NamedTuple):
    """Where memory lies, and the device and context that allocated it. Pooled and mapped memory have context 0."""

    kind: Literal["pageable", "pinned", "managed", "device"]
    ordinal: int = -1
    context: int = 0


def locate(address: int) -> Placement:
    """Returns where `address` lies. It needs no current context."""
    api.cuda()
    # This uses ctypes, because cuda-bindings 13.3 gives ordinal 0 for every device.
    cells = (ctypes.c_uint64 * len(_ATTRIBUTES))()
    first = ctypes.addressof(cells)
    outputs = (ctypes.c_void_p * len(cells))(*range(first, first + ctypes.sizeof(cells), 8))
    code = api.library().cuPointerGetAttributes(len(cells), _ATTRIBUTES, outputs, ctypes.c_uint64(address))
    raise_for(code, "cuPointerGetAttributes")
    memory_type, managed, ordinal, context = cells
    if not memory_type:
        return Placement("pageable")
    if managed:
        return Placement("managed", ordinal, context)
    return Placement("pinned" if memory_type == _HOST_MEMORY else "device", ordinal, context)


def suits_any_device(address: int) -> bool:
    """Returns whether `address` is in pinned or managed memory, which every device can reach."""
    return locate(address).kind in ("pinned", "managed")


def require_reachable(name: str, placement: Placement, ordinal: int, context: int) -> None:
    """Refuses memory that a kernel on device `ordinal`, whose primary context is `context`, must not be given."""
    if placement.kind == "pageable":
        raise ArgumentError(
            f"{name} is in ordinary host memory, which a GPU cannot read; move it to cuda:{ordinal} or pin it"
        )
    if placement.kind != "device":
        return
    if placement.ordinal != ordinal:
        raise ArgumentError(f"{name} is on cuda:{placement.ordinal}, but the kernel is on cuda:{ordinal}")
    if placement.context not in (0, context) and placement.context != int(api.call("cuCtxGetCurrent")):
        raise ArgumentError(
            f"{name} belongs to context {placement.context:#x}, which is neither current nor the primary context of "
            f"cuda:{ordinal}; make it current"
        )
