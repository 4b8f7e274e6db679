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


@functools.cache
def numpy_dtype(dtype: DType) -> numpy.dtype[Any]:
    """NumPy's dtype for `dtype`."""
    if hasattr(numpy, dtype.name):
        return numpy.dtype(dtype.name)
    import ml_dtypes  # It is slow to import.

    found: numpy.dtype[Any] = numpy.dtype(getattr(ml_dtypes, dtype.name))
    return found


@functools.lru_cache(1024)
def _layout(theirs: Any, shape: tuple[int, ...], strides: tuple[int, ...], name: str) -> tuple[DType, tuple[int, ...]]:
    dtype = _cached_dtype(theirs, f"the dtype of {name}")
    return dtype, element_strides(shape, strides, dtype, name)


def view_at(address: int, array: Any, name: str, device: Device, readonly: bool) -> View:
    """The view of an array that has NumPy's `shape`, `strides` and `dtype`."""
    dtype, strides = _layout(array.dtype, shape := array.shape, array.strides, name)
    return View(address, shape, strides, dtype, device, readonly, array)


class NumPy(Framework):
    name = "NumPy"

    def device(self, array: Any, name: str) -> Device:
        return HOST

    def view(self, array: Any, name: str, stream: int) -> View:
        if "numpy.ma" in sys.modules and isinstance(array, getattr(sys.modules["numpy.ma"], "MaskedArray", ())):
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
