"""The adapter for any other array that offers DLPack or the CUDA array interface."""

import math
import operator
from typing import Any

from tilewright import driver
from tilewright.arrays import dlpack
from tilewright.arrays.dtypes import DType, as_dtype
from tilewright.arrays.frameworks.base import Framework
from tilewright.arrays.view import HOST, Device, View, contiguous_strides, element_strides
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.driver.stream import LEGACY_DEFAULT

_NEWEST_INTERFACE = 3


def _read_interface(array: Any, name: str) -> tuple[View, int | None]:
    """Returns the view that the CUDA array interface describes, and the stream that its producer names."""
    import numpy

    interface = array.__cuda_array_interface__
    try:
        version, theirs = operator.index(interface["version"]), numpy.dtype(interface["typestr"])
        (pointer, readonly), shape = interface["data"], tuple(map(operator.index, interface["shape"]))
        address = 0 if 0 in shape else operator.index(pointer)  # before version 2, an empty array's could be anything
        steps, stream = interface.get("strides"), interface.get("stream")
        steps = None if steps is None else tuple(map(operator.index, steps))
        stream = None if stream is None else operator.index(stream)
    except (KeyError, TypeError, ValueError) as error:
        raise ArgumentError(f"{name} has a CUDA array interface that cannot be read ({error!r})") from None
    if version > _NEWEST_INTERFACE:
        raise ArgumentError(f"{name} has version {version} of the CUDA array interface; 3 is the newest supported")
    if min(shape, default=0) < 0 or (steps is not None and len(steps) != len(shape)):
        raise ArgumentError(f"{name} has a CUDA array interface with shape {shape} and strides {steps}")
    if interface.get("mask") is not None:
        raise ArgumentTypeError(f"{name} has a mask, which would be ignored")
    dtype = as_dtype(theirs, f"the dtype of {name}")
    strides = contiguous_strides(shape) if steps is None else element_strides(shape, steps, dtype, name)
    try:  # An empty array has no address, and counts as on the current device.
        gpu = driver.Device.of_address(address) if address else driver.Device.current()
    except ArgumentError as error:
        raise ArgumentError(f"{name} has a CUDA array interface, but its {error}") from None
    return View(address, shape, strides, dtype, Device("cuda", gpu.ordinal), bool(readonly), array), stream


class DeviceArray:
    """An array in the driver's memory, of a dtype that NumPy has."""

    def __init__(self, shape: tuple[int, ...], dtype: DType, device: Device) -> None:
        self.buffer = driver.Buffer(math.prod(shape) * dtype.itemsize, device.ordinal)
        self.shape, self.dtype = shape, dtype
        self.__cuda_array_interface__ = self.buffer.__cuda_array_interface__ | {"shape": shape, "typestr": dtype.name}


class Foreign(Framework):
    name = "an unknown library"
    hides_its_stream = True

    def device(self, array: Any, name: str) -> Device:
        return dlpack.device_of(array, name) if hasattr(array, "__dlpack__") else _read_interface(array, name)[0].device

    def view(self, array: Any, name: str, stream: int) -> View:
        if hasattr(array, "__dlpack__"):
            return dlpack.view_of(array, name, stream)
        view, producer = _read_interface(array, name)
        # The specification forbids a producer's 0. It is taken for what it means to the driver.
        if producer is not None and (producer or LEGACY_DEFAULT) != (stream or LEGACY_DEFAULT):
            gpu = driver.Device(view.device.ordinal)
            driver.Stream.from_handle(stream, gpu).wait(driver.Stream.from_handle(producer, gpu))
        return view

    def empty(self, shape: tuple[int, ...], dtype: DType, like: Any) -> Any:
        if self.device(like, "the first array") != HOST:
            raise ArgumentError(f"cannot allocate a result for arrays of type {type(like).__name__}; pass out=")
        from tilewright.arrays.frameworks.numpy import FRAMEWORK

        return FRAMEWORK.empty(shape, dtype, like)

    def temporary(self, shape: tuple[int, ...], dtype: DType, like: Any) -> Any:
        device = self.device(like, "the first array")
        return self.empty(shape, dtype, like) if device == HOST else DeviceArray(shape, dtype, device)


FOREIGN = Foreign()
