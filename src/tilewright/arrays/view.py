"""A strided view of memory that some array owns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.arrays.dtypes import DType
from tilewright.base.errors import ArgumentError


class Device(NamedTuple):
    """Where memory lies: `kind` is "cpu" or "cuda"."""

    kind: str
    ordinal: int = 0

    def __str__(self) -> str:
        return self.kind if self.kind == "cpu" else f"{self.kind}:{self.ordinal}"


HOST = Device("cpu")


class View:
    """An address with a shape and strides in elements, outermost axis first. Treat it as immutable.

    `owner` keeps the memory alive. `slot` is the array's position among the values of a call: views derived from
    this one inherit it, which is how a launch plan knows whose address to patch in.
    """

    __slots__ = ("address", "device", "dtype", "owner", "readonly", "shape", "slot", "strides")

    def __init__(
        self,
        address: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: DType,
        device: Device,
        readonly: bool = False,
        owner: object = None,
        slot: int = -1,
    ) -> None:
        self.address = address
        self.shape = shape
        self.strides = strides
        self.dtype = dtype
        self.device = device
        self.readonly = readonly
        self.owner = owner
        self.slot = slot

    def restrided(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> View:
        """Returns the same first element under another shape and strides."""
        return View(self.address, shape, strides, self.dtype, self.device, self.readonly, self.owner, self.slot)

    def transposed(self) -> View:
        """Returns the view with its last two axes swapped."""
        shape, strides = self.shape, self.strides
        shape, strides = shape[:-2] + shape[:-3:-1], strides[:-2] + strides[:-3:-1]
        return View(self.address, shape, strides, self.dtype, self.device, self.readonly, self.owner, self.slot)

    def with_axis(self, position: int) -> View:
        """Returns the view with an axis of size 1 inserted at `position`, counted from the front."""
        shape, strides = self.shape, self.strides
        return self.restrided((*shape[:position], 1, *shape[position:]), (*strides[:position], 0, *strides[position:]))

    def broadcast_to(self, shape: tuple[int, ...]) -> View | None:
        """Returns the view stretched to `shape` with zero strides, or None if it does not broadcast to it."""
        if shape == self.shape:
            return self
        missing = len(shape) - len(self.shape)
        if missing < 0:
            return None
        strides = [0] * missing
        for size, stride, wanted in zip(self.shape, self.strides, shape[missing:], strict=True):
            if size != wanted and size != 1:
                return None
            strides.append(stride if size == wanted else 0)
        return self.restrided(shape, tuple(strides))

    def extent(self) -> tuple[int, int]:
        """Returns the first byte's address and the address past the last byte. They are equal for an empty view."""
        low = high = 0
        strides = self.strides
        for axis, size in enumerate(self.shape):
            if size == 0:
                return self.address, self.address
            if (stride := strides[axis]) < 0:
                low += (size - 1) * stride
            else:
                high += (size - 1) * stride
        itemsize = self.dtype.itemsize
        return self.address + low * itemsize, self.address + (high + 1) * itemsize

    def __repr__(self) -> str:
        return f"View({self.dtype}, shape={self.shape}, strides={self.strides}, device={self.device})"


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Returns row-major strides for `shape`."""
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def element_strides(shape: Sequence[int], byte_strides: Sequence[int], dtype: DType, name: str) -> tuple[int, ...]:
    """Converts strides in bytes to strides in elements."""
    itemsize = dtype.itemsize
    for size, stride in zip(shape, byte_strides, strict=True):
        if stride % itemsize and size > 1:
            raise ArgumentError(f"{name} has a stride of {stride} bytes, which is not a whole number of {dtype}s")
    return tuple([stride // itemsize for stride in byte_strides])
