"""Reads an array through the DLPack protocol."""

import ctypes
from typing import Any

from tilewright.arrays.dtypes import BY_DLPACK
from tilewright.arrays.view import HOST, Device, View, contiguous_strides
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.driver.stream import LEGACY_DEFAULT

_HOST_TYPES = (1, 3)  # these are pageable and pinned memory
_CUDA_TYPES = (2, 13)  # these are device and managed memory
_READ_ONLY, _COPIED = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def device_of(array: Any, name: str) -> Device:
    """Returns the device that `array` reports."""
    if not hasattr(array, "__dlpack_device__"):
        raise ArgumentTypeError(f"{name} is a {type(array).__name__}, which has no __dlpack_device__")
    try:
        kind, ordinal = array.__dlpack_device__()
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{name} cannot be shared through DLPack: {error}") from error
    if kind in _HOST_TYPES:
        return HOST
    if kind in _CUDA_TYPES:
        return Device("cuda", int(ordinal))
    raise ArgumentError(f"{name} is on DLPack device type {int(kind)}; only host and CUDA memory are supported")


def view_of(array: Any, name: str, stream: int) -> View:
    """Returns a view of `array`, whose pending work the producer orders before `stream`."""
    device = device_of(array, name)
    keywords = {} if device == HOST else {"stream": stream or LEGACY_DEFAULT}
    try:
        try:
            capsule = array.__dlpack__(max_version=(1, 1), **keywords)
        except TypeError:
            capsule = array.__dlpack__(**keywords)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{name} cannot be shared through DLPack: {error}") from error

    if type(capsule).__name__ != "PyCapsule":
        raise ArgumentTypeError(f"{name}.__dlpack__() gave a {type(capsule).__name__}; it must give a capsule")
    # The capsule is never marked as used, so it stays the owner and calls the producer's deleter when dropped.
    kind = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, kind)
    if kind == b"dltensor_versioned":
        managed = _Versioned.from_address(pointer)
        if managed.major != 1:
            raise ArgumentError(f"{name} uses DLPack {managed.major}.{managed.minor}; only version 1 is supported")
        tensor, readonly = managed.tensor, bool(managed.flags & (_READ_ONLY | _COPIED))
    elif kind == b"dltensor":
        tensor, readonly = _Tensor.from_address(pointer), False
    else:
        raise ArgumentError(f"{name}.__dlpack__() gave a capsule named {kind!r}, which holds no unused tensor")

    if tensor.device_type not in (_HOST_TYPES if device == HOST else _CUDA_TYPES):
        raise ArgumentError(f"{name} says that it is on {device}, but exports DLPack device type {tensor.device_type}")
    dtype = BY_DLPACK.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise ArgumentTypeError(
            f"{name} has an unsupported dtype (DLPack code {tensor.code}, {tensor.bits} bits, {tensor.lanes} lanes)"
        )
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else contiguous_strides(shape)
    return View(tensor.data + tensor.byte_offset, shape, strides, dtype, device, readonly, (array, capsule))
