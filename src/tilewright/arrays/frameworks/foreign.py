"""The adapter for any other array that offers DLPack or the CUDA array interface."""

import math
from typing import Any

from tilewright import driver
from tilewright.arrays import cuda_interface, dlpack
from tilewright.arrays.dtypes import DType
from tilewright.arrays.frameworks.base import Framework
from tilewright.arrays.view import HOST, Device, View
from tilewright.base.errors import ArgumentError


class _Temporary:
    """An array in the driver's memory, of a dtype that NumPy has."""

    def __init__(self, shape: tuple[int, ...], dtype: DType, device: Device) -> None:
        self._buffer = driver.Buffer(math.prod(shape) * dtype.itemsize, device.ordinal)
        self.shape, self.dtype = shape, dtype
        self.__cuda_array_interface__ = self._buffer.__cuda_array_interface__ | {"shape": shape, "typestr": dtype.name}


class Foreign(Framework):
    name = "an unknown library"

    def device(self, array: Any, name: str) -> Device:
        return (dlpack.device_of if hasattr(array, "__dlpack__") else cuda_interface.device_of)(array, name)

    def view(self, array: Any, name: str, stream: int) -> View:
        return (dlpack.view_of if hasattr(array, "__dlpack__") else cuda_interface.view_of)(array, name, stream)

    def empty(self, shape: tuple[int, ...], dtype: DType, like: Any) -> Any:
        if self.device(like, "the first array") != HOST:
            raise ArgumentError(f"cannot allocate a result for arrays of type {type(like).__name__}; pass out=")
        from tilewright.arrays.frameworks.numpy import FRAMEWORK

        return FRAMEWORK.empty(shape, dtype, like)

    def temporary(self, shape: tuple[int, ...], dtype: DType, like: Any) -> Any:
        device = self.device(like, "the first array")
        return self.empty(shape, dtype, like) if device == HOST else _Temporary(shape, dtype, device)

    def finish(self, device: Device, stream: int) -> None:
        # The owner may reuse or read the memory on a stream that we cannot name.
        driver.Stream.from_handle(stream, driver.Device(device.ordinal)).synchronize()


FOREIGN = Foreign()
