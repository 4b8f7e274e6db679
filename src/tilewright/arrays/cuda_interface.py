"""Reads an array through the CUDA array interface."""

import operator
from typing import Any, NamedTuple

from tilewright import driver
from tilewright.arrays.dtypes import DType, as_dtype
from tilewright.arrays.view import Device, View, contiguous_strides, element_strides
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.driver.stream import LEGACY_DEFAULT

_NEWEST_VERSION = 3


class _Interface(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    readonly: bool
    stream: int | None


def device_of(array: Any, name: str) -> Device:
    """Returns the device that holds `array`. An empty one has no address, and counts as on the current device."""
    return _holder(_read(array, name).address, name)


def view_of(array: Any, name: str, stream: int) -> View:
    """Returns a view of `array`. Later work on `stream` waits for the stream that the producer names."""
    address, shape, strides, dtype, readonly, producer = _read(array, name)
    device = _holder(address, name)
    # The specification forbids a producer's 0. It is taken for what it means to the driver.
    if producer is not None and (producer or LEGACY_DEFAULT) != (stream or LEGACY_DEFAULT):
        gpu = driver.Device(device.ordinal)
        driver.Stream.from_handle(stream, gpu).wait(driver.Stream.from_handle(producer, gpu))
    return View(address, shape, strides, dtype, device, readonly, array)


def _read(array: Any, name: str) -> _Interface:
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
    if version > _NEWEST_VERSION:
        raise ArgumentError(f"{name} has version {version} of the CUDA array interface; 3 is the newest supported")
    if min(shape, default=0) < 0 or (steps is not None and len(steps) != len(shape)):
        raise ArgumentError(f"{name} has a CUDA array interface with shape {shape} and strides {steps}")
    if interface.get("mask") is not None:
        raise ArgumentTypeError(f"{name} has a mask, which would be ignored")
    dtype = as_dtype(theirs, f"the dtype of {name}")
    strides = contiguous_strides(shape) if steps is None else element_strides(shape, steps, dtype, name)
    return _Interface(address, shape, strides, dtype, bool(readonly), stream)


def _holder(address: int, name: str) -> Device:
    try:
        return Device("cuda", (driver.Device.of_address(address) if address else driver.Device.current()).ordinal)
    except ArgumentError as error:
        raise ArgumentError(f"{name} has a CUDA array interface, but its {error}") from None
