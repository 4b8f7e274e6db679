"""Stand-ins with memory: arrays laid out like a call's, which hold small integers."""

import contextlib
from typing import Any

import numpy

from tilewright import driver
from tilewright.arrays.frameworks.numpy import numpy_dtype
from tilewright.arrays.view import Device, View
from tilewright.catalog.metadata import MAX_ALIGNMENT

_PERIOD = 65521  # a prime, so that no two rows of a usual pitch are alike
_UNWRITTEN = 0xFF  # a NaN in every float dtype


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

    def write(self, data: Any) -> None:
        if self._stream is None:
            self.array[:] = data.view(numpy.uint8)
        else:
            self.array.write(data.view(numpy.uint8), stream=self._stream)

    def read(self) -> Any:
        if self._stream is None:
            return self.array.copy()
        return numpy.frombuffer(self.array.read(stream=self._stream), numpy.uint8)

    def spoil(self) -> None:
        if self._stream is None:
            self.array.fill(_UNWRITTEN)
        else:
            self.array.fill(_UNWRITTEN, stream=self._stream)


class Scratch:
    """An array with the shape, strides and alignment of `like`, whose own memory is never touched."""

    def __init__(self, like: View, device: Device, stream: driver.Stream | None, held: contextlib.ExitStack) -> None:
        start, end = like.extent()
        start -= start % MAX_ALIGNMENT
        self.memory, self.dtype = Memory(max(end - start, 0), stream, held), numpy_dtype(like.dtype)
        address = self.memory.address + like.address - start
        self.view = View(address, like.shape, like.strides, like.dtype, device, False, self.memory.array, like.slot)

    def integers(self, least: int, most: int) -> Any:
        """Seeded contents for the whole memory."""
        period = numpy.random.default_rng(self.view.slot).integers(least, most + 1, _PERIOD).astype(self.dtype)
        return numpy.resize(period, self.memory.nbytes // self.dtype.itemsize)

    def part(self, contents: Any, view: View) -> Any:
        """What `view`, which is derived from this array, sees in a host copy of the memory."""
        strides = [stride * self.dtype.itemsize for stride in view.strides]
        offset = view.address - self.memory.address
        return numpy.ndarray(view.shape, self.dtype, contents.view(numpy.uint8), offset, strides)
