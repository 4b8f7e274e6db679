"""The scratch arrays of a tuning trial, which are laid out like a call's arrays and hold small integers."""

import contextlib
from typing import Any

import numpy
from numpy.typing import NDArray

from tilewright import driver
from tilewright.arrays.frameworks.numpy import numpy_dtype
from tilewright.arrays.view import Device, View
from tilewright.catalog.metadata import MAX_ALIGNMENT

HostArray = NDArray[Any]

_PERIOD = 65521  # It is prime, so that no two rows of a usual pitch are alike.
_UNWRITTEN = 0xFF  # These bytes are a NaN in every float dtype.


class Memory:
    """Aligned bytes on the host or, given a stream, on its GPU. `array` is what a kernel's `execute` can be given."""

    def __init__(self, nbytes: int, stream: driver.Stream | None, held: contextlib.ExitStack) -> None:
        self.nbytes, self._stream = nbytes, stream
        if stream is None:
            room = numpy.empty(nbytes + MAX_ALIGNMENT, numpy.uint8)
            self.array: Any = room[-room.ctypes.data % MAX_ALIGNMENT :][:nbytes]
            self.address: int = self.array.ctypes.data
        else:
            self.array = held.enter_context(driver.Buffer(nbytes, stream.device))
            self.address = self.array.address

    def write(self, data: HostArray) -> None:
        if self._stream is None:
            self.array[:] = data.view(numpy.uint8)
        else:
            self.array.write(data.view(numpy.uint8), stream=self._stream)

    def read(self) -> HostArray:
        if self._stream is None:
            return numpy.array(self.array)
        return numpy.frombuffer(self.array.read(stream=self._stream), numpy.uint8)

    def spoil(self) -> None:
        if self._stream is None:
            self.array.fill(_UNWRITTEN)
        else:
            self.array.fill(_UNWRITTEN, stream=self._stream)


class Scratch:
    """An array with the shape, strides and alignment of `like`, whose own memory is never touched."""

    def __init__(
        self, like: View, slot: int, device: Device, stream: driver.Stream | None, held: contextlib.ExitStack
    ) -> None:
        start, end = like.extent()
        start -= start % MAX_ALIGNMENT
        self.memory, self.dtype = Memory(max(end - start, 0), stream, held), numpy_dtype(like.dtype)
        address = self.memory.address + like.address - start
        self.view = View(address, like.shape, like.strides, like.dtype, device, False, self.memory.array, slot)

    def contents(self, values: range | list[int]) -> HostArray:
        """Seeded contents for the whole memory. They are drawn from a range, and a list gives a vector's elements."""
        count = self.memory.nbytes // self.dtype.itemsize
        if isinstance(values, range):
            period = numpy.random.default_rng(self.view.slot).integers(values.start, values.stop, _PERIOD)
            return numpy.resize(period.astype(self.dtype), count)
        contents = numpy.zeros(count, self.dtype)
        if values:
            self.part(contents, self.view)[:] = values
        return contents

    def part(self, contents: HostArray, view: View) -> HostArray:
        """What `view`, which is derived from this array, sees in a host copy of the memory."""
        strides = [stride * self.dtype.itemsize for stride in view.strides]
        offset = view.address - self.memory.address
        return numpy.ndarray(view.shape, self.dtype, contents.view(numpy.uint8), offset, strides)
