"""The adapter for any other array that offers DLPack or the CUDA array interface."""

from typing import Any

from tilewright import driver
from tilewright.arrays import dlpack
from tilewright.arrays.dtypes import DType, as_dtype
from tilewright.arrays.frameworks.base import Framework, element_strides
from tilewright.arrays.view import HOST, Device, View, contiguous_strides
from tilewright.base.errors import ArgumentError, ArgumentTypeError


class Foreign(Framework):
    name = "an unknown library"

    def device(self, array: Any, name: str) -> Device:
        if hasattr(array, "__dlpack__"):
            return dlpack.device_of(array, name)
        address = array.__cuda_array_interface__["data"][0]
        try:
            return Device("cuda", (driver.Device.of_address(address) if address else driver.Device.current()).ordinal)
        except ArgumentError as error:
            raise ArgumentError(f"{name} has a CUDA array interface, but its {error}") from None

    def view(self, array: Any, name: str, stream: int) -> View:
        if hasattr(array, "__dlpack__"):
            return dlpack.view_of(array, name, stream)
        import numpy

        interface, device = array.__cuda_array_interface__, self.device(array, name)
        if interface.get("mask") is not None:
            raise ArgumentTypeError(f"{name} has a mask, which would be ignored")
        dtype = as_dtype(numpy.dtype(interface["typestr"]), f"the dtype of {name}")
        shape, byte_strides = tuple(interface["shape"]), interface.get("strides")
        strides = element_strides(shape, byte_strides, dtype, name) if byte_strides else contiguous_strides(shape)
        if (producer := interface.get("stream")) not in (None, stream):
            gpu = driver.Device(device.ordinal)
            driver.Stream.from_handle(stream, gpu).wait(driver.Stream.from_handle(producer, gpu))
        address, readonly = interface["data"]
        return View(address, shape, strides, dtype, device, bool(readonly), array)

    def empty(self, shape: tuple[int, ...], dtype: DType, like: Any) -> Any:
        if self.device(like, "the first array") != HOST:
            raise ArgumentError(f"cannot allocate a result for arrays of type {type(like).__name__}; pass out=")
        from tilewright.arrays.frameworks.numpy import FRAMEWORK

        return FRAMEWORK.empty(shape, dtype, like)

    def finish(self, device: Device, stream: int) -> None:
        # The owner may reuse or read the memory on a stream that we cannot name.
        driver.Stream.from_handle(stream, driver.Device(device.ordinal)).synchronize()


FOREIGN = Foreign()
