"""Turns Python values into the bytes of a kernel's parameters."""

import ctypes
import struct
import sys
from typing import Any

from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.driver import pointers
from tilewright.driver.device import Device

_FLOATS = {4: "<f", 8: "<d"}
_BY_VALUE = (bytes, ctypes._SimpleCData, ctypes.Structure, ctypes.Union, ctypes.Array)


def pack(name: str, value: Any, size: int, device: Device) -> tuple[bytes, object]:
    """Returns `value` packed for a parameter of `size` bytes, and the object that must outlive those bytes.

    A type of a higher layer takes part by giving that pair from `_kernel_argument(name, device)`.
    """
    owner: Any = value
    if hasattr(value, "_kernel_argument"):
        data, owner = value._kernel_argument(name, device)
    elif isinstance(value, getattr(sys.modules.get("numpy"), "generic", ())):  # a float64 is also a float
        data = owner.tobytes()
    elif isinstance(value, int):
        data = _pack_integer(name, value, size)
    elif isinstance(value, float):
        data = _pack_float(name, value, size)
    elif isinstance(value, _BY_VALUE):
        data = bytes(value)
    else:
        address = 0 if value is None else _address_of(name, value)
        if address:
            pointers.require_reachable(name, pointers.locate(address), device.ordinal, device.context)
        data = address.to_bytes(8, "little")
    if len(data) != size:
        raise ArgumentTypeError(
            f"{name} ({type(value).__name__}) takes {len(data)} bytes, but the parameter has {size}"
        )
    return data, owner


def _pack_integer(name: str, value: int, size: int) -> bytes:
    if size > 16:
        raise ArgumentTypeError(f"{name} is an int, but the parameter has {size} bytes")
    try:
        return value.to_bytes(size, "little", signed=value < 0)
    except OverflowError:
        raise ArgumentError(f"{name} is {value}, which does not fit in the parameter's {size} bytes") from None


def _pack_float(name: str, value: float, size: int) -> bytes:
    if size not in _FLOATS:
        raise ArgumentTypeError(f"{name} is a float, but the parameter has {size} bytes; pass a typed NumPy scalar")
    try:
        return struct.pack(_FLOATS[size], value)
    except OverflowError:
        raise ArgumentError(f"{name} is {value}, which is too large for float32") from None


def _address_of(name: str, array: Any) -> int:
    # PyTorch comes first, because its CUDA array interface refuses FP8 and tensors that need a gradient.
    if hasattr(array, "data_ptr"):
        return int(array.data_ptr())
    for protocol in ("__cuda_array_interface__", "__array_interface__"):
        if (interface := getattr(array, protocol, None)) is not None:
            return int(interface["data"][0])
    raise ArgumentTypeError(
        f"{name} is a {type(array).__name__}; a kernel takes arrays, buffers, tensor maps, numbers, None, "
        "and NumPy scalars, ctypes values or bytes by value"
    )
