"""The adapter for CuPy arrays."""

from typing import Any

import cupy

from tilewright.arrays.dtypes import DType
from tilewright.arrays.frameworks.base import Framework
from tilewright.arrays.frameworks.numpy import numpy_dtype, view_at
from tilewright.arrays.view import Device, View


class CuPy(Framework):
    name = "CuPy"

    def device(self, array: Any, name: str) -> Device:
        return Device("cuda", array.data.device_id)

    def view(self, array: Any, name: str, stream: int) -> View:
        return view_at(array.data.ptr, array, name, self.device(array, name), readonly=False)

    def empty(self, shape: tuple[int, ...], dtype: DType, like: Any) -> Any:
        with like.device:  # CuPy makes no new array of a float8, but can view one
            return cupy.empty(shape, f"u{dtype.itemsize}").view(numpy_dtype(dtype))

    def to_host(self, array: Any, name: str) -> Any:
        return array.view(f"u{array.itemsize}").get().view(array.dtype)

    def from_host(self, array: Any, device: Any) -> Any:
        with cupy.cuda.Device(device):
            return cupy.asarray(array.view(f"u{array.itemsize}")).view(array.dtype)

    def stream(self, device: Device) -> int:
        handle: int = cupy.cuda.get_current_stream(device.ordinal).ptr
        return handle


FRAMEWORK = CuPy()
