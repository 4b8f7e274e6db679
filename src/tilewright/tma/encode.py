"""Encodes a tensor map's 128 bytes through the driver.

This is on the path of every unseen shape. It goes through ctypes, so that what depends on the spec alone is packed
once. `argtypes` would slow the call and is left unset: ints then pass as C ints, and bytes as pointers.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterable
from typing import Any

from tilewright.arrays.view import View
from tilewright.driver import Device, api
from tilewright.driver.device import activated
from tilewright.driver.errors import raise_for
from tilewright.tma import enums
from tilewright.tma.rules import STRIDE_LIMIT
from tilewright.tma.spec import MapSpec

MAP_BYTES, MAP_ALIGNMENT = 128, 64

_ZEROS = bytes(MAP_BYTES)
_BLACKWELL = (10, 11, 12)
_LARGE_BYTES, _LARGE_BIT = 128 * 1024, 1 << 85
_CALLS = {
    "tiled": "cuTensorMapEncodeTiled",
    "im2col": "cuTensorMapEncodeIm2col",
    "im2col_wide": "cuTensorMapEncodeIm2colWide",
}


class _Scratch(threading.local):
    def __init__(self) -> None:
        storage = (ctypes.c_char * (MAP_BYTES + MAP_ALIGNMENT))()
        output = (ctypes.c_char * MAP_BYTES).from_buffer(storage, -ctypes.addressof(storage) % MAP_ALIGNMENT)
        self.cells = output, ctypes.c_void_p()


_scratch = _Scratch()


def encode(spec: MapSpec, view: View, device: Device | None = None) -> bytes:
    """Encodes the map of `view`, for `device` or else the view's own. Only the driver checks it: see `rules`."""
    return encoder_for(spec)(view, device)


@functools.lru_cache(1024)
def encoder_for(spec: MapSpec) -> Callable[..., bytes]:
    """Returns `encode` specialized for one spec. The driver is not needed until it is called."""
    name, fixed = _CALLS[spec.kind], _fixed_arguments(spec)
    data_type, rank, itemsize = _code(enums.TensorMapDataType, spec.data_type), spec.rank, spec.dtype.itemsize
    pack_sizes, pack_strides = struct.Struct(f"{rank}q").pack, struct.Struct(f"{max(rank - 1, 0)}q8x").pack
    outer_axes = range(rank - 2, -1, -1)
    illegal_bits = -STRIDE_LIMIT | (spec.alignment - 1)  # any of them makes a stride negative, huge or misaligned

    def encoder(view: View, device: Device | None = None) -> bytes:
        function, lone_hopper = _entry_point(name)
        shape, strides, byte_strides = view.shape, view.strides, []
        for axis in outer_axes:
            stride = strides[axis] * itemsize
            byte_strides.append(0 if shape[axis] == 1 and stride & illegal_bits else stride)
        sizes, pitches = pack_sizes(*shape[::-1]), pack_strides(*byte_strides)
        output, address = _scratch.cells
        output.raw, address.value = _ZEROS, view.address
        # With one device, a context that is current is on the right chip, and the call fails if there is none.
        if not lone_hopper or function(output, data_type, rank, address, sizes, pitches, *fixed):
            owner = device or (Device(view.device.ordinal) if view.device.kind == "cuda" else Device.current())
            with activated(owner.context):
                code = function(output, data_type, rank, address, sizes, pitches, *fixed)
            if code:
                raise_for(code, name, f"the map was {spec} over {view} at {view.address:#x}")
            if owner.compute_capability[0] in _BLACKWELL:
                return _patched_for_blackwell(output.raw, view)
        return output.raw

    return encoder


def _patched_for_blackwell(data: bytes, view: View) -> bytes:
    """Clears bit 85. Some drivers set it for a small array that is not dense, and the copy then faults at times."""
    start, end = view.extent()
    if end - start >= _LARGE_BYTES:
        return data
    return (int.from_bytes(data, "little") & ~_LARGE_BIT).to_bytes(MAP_BYTES, "little")


@functools.cache
def _entry_point(name: str) -> tuple[Any, bool]:
    api.cuda()
    return api.library()[name], api.device_count() == 1 and Device(0).compute_capability[0] == 9


def _fixed_arguments(spec: MapSpec) -> tuple[Any, ...]:
    """Returns the call's arguments from the box onwards."""
    steps, interleave = _innermost_first(spec.element_strides), _code(enums.TensorMapInterleave, spec.interleave)
    choices = (
        _code(enums.TensorMapSwizzle, spec.swizzle),
        _code(enums.TensorMapL2Promotion, spec.l2_promotion),
        _code(enums.TensorMapOOBFill, spec.oob_fill),
    )
    if spec.kind == "tiled":
        return _innermost_first(spec.box_dim), steps, interleave, *choices
    pixels, channels = spec.box_dim
    if spec.kind == "im2col":
        corners = _innermost_first(spec.lower_corner), _innermost_first(spec.upper_corner)
        return *corners, channels, pixels, steps, interleave, *choices
    mode = _code(enums.TensorMapIm2ColWideMode, spec.mode)
    return *spec.lower_corner, *spec.upper_corner, channels, pixels, steps, interleave, mode, *choices


def _innermost_first(values: tuple[int, ...]) -> bytes:
    return struct.pack(f"{len(values)}i", *reversed(values))


def _code(choices: Iterable[str], value: str) -> int:
    return list(choices).index(value)
