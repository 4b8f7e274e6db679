"""The adapter for NumPy arrays."""

import functools
import sys
from typing import Any

import numpy

from tilewright.arrays.dtypes import DType, as_dtype
from tilewright.arrays.frameworks.base import Framework
from tilewright.arrays.view import HOST, Device, View, element_strides
from tilewright.base.errors import ArgumentError, ArgumentTypeError

_cached_dtype = functools.lru_cache(64)(as_dtype)  # NumPy takes microseconds to spell a dtype


def numpy_dtype(dtype: DType) -> numpy.dtype[Any]:
    """NumPy's dtype for `dtype`."""
    if hasattr(numpy, dtype.name):
        return numpy.dtype(dtype.name)
    import ml_dtypes  # It is slow to import.

    found: numpy.dtype[Any] = numpy.dtype(getattr(ml_dtypes, dtype.name))
    return found


def view_at(address: int, array: Any, name: str, device: Device, readonly: bool) -> View:
    """The view of an array that has NumPy's `shape`, `strides` and `dtype`."""
    dtype = _cached_dtype(array.dtype, f"the dtype of {name}")
    strides = element_strides(array.shape, array.strides, dtype, name)
    return View(address, array.shape, strides, dtype, device, readonly, array)


class NumPy(Framework):
    name = "NumPy"

    def device(self, array: Any, name: str) -> Device:
        return HOST

    def view(self, array: Any, name: str, stream: int) -> View:
        if isinstance(array, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
            raise ArgumentTypeError(f"{name} is a masked array, and its mask would be ignored; pass {name}.filled(...)")
        return view_at(array.ctypes.data, array, name, HOST, not array.flags.writeable)

    def empty(self, shape: tuple[int, ...], dtype: DType, like: Any) -> Any:
        return numpy.empty(shape, numpy_dtype(dtype))

    def to_host(self, array: Any, name: str) -> Any:
        return self.view(array, name, 0).owner

    def from_host(self, array: Any, device: Any) -> Any:
        if device not in (None, "cpu"):
            raise ArgumentError(f"device is {device!r}, and NumPy's arrays are on the host; name another library")
        return array


FRAMEWORK = NumPy()
