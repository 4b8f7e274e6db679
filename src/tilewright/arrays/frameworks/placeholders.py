"""Arrays with a layout and no memory. A call on them is planned as usual, and then recorded in place of its launch."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any

from tilewright.arrays.dtypes import DType
from tilewright.arrays.frameworks import hook
from tilewright.arrays.frameworks.base import Framework
from tilewright.arrays.view import Device, View, contiguous_strides
from tilewright.base.errors import ArgumentError

# The host's cores run the kernels for this memory, but a planner can no more read it than a GPU's.
UNREAD_HOST = Device("unread host")

_FIRST_ADDRESS, _SPACING = 1 << 44, 1 << 12


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """Memory that a recording has been promised. Its address is made up, and nothing reads it."""

    address: int
    nbytes: int
    readonly: bool


class Recording:
    """The buffers and the calls of some operators on one device.

    Attributes:
        is_dry: Whether only the checks and the forms of the results are wanted, so that no kernel is chosen.
        steps: Each call so far with its plan, as a pair `(plan, call)`.
    """

    def __init__(self, place: Device = UNREAD_HOST, is_dry: bool = False) -> None:
        self.place, self.is_dry, self._free = place, is_dry, _FIRST_ADDRESS
        self.steps: list[tuple[Any, Any]] = []

    def array(self, shape: Sequence[int], dtype: DType, readonly: bool = False) -> "Placeholder":
        """Returns a row-major array in a new buffer."""
        buffer = Buffer(self._free, math.prod(shape) * dtype.itemsize, readonly)
        self._free += (buffer.nbytes // _SPACING + 1) * _SPACING
        return Placeholder(self, buffer, dtype, 0, tuple(shape), contiguous_strides(shape))


@dataclasses.dataclass(frozen=True, eq=False)
class Placeholder:
    """A view of a buffer. `offset` and `strides` count elements."""

    recording: Recording
    buffer: Buffer
    dtype: DType
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def mT(self) -> "Placeholder":
        return self.transpose((*range(self.ndim - 2), self.ndim - 1, self.ndim - 2))

    def transpose(self, axes: Sequence[int]) -> "Placeholder":
        return self._viewed([(self.shape[axis], self.strides[axis]) for axis in axes], self.offset)

    def __getitem__(self, index: Any) -> "Placeholder":
        """Takes integers, slices, None and an ellipsis."""
        items = list(index) if type(index) is tuple else [index]
        gap = items.index(...) if ... in items else len(items)
        items[gap : gap + 1] = [slice(None)] * (self.ndim - sum(x is not None and x is not ... for x in items))
        old, new, offset = zip(self.shape, self.strides, strict=True), [], self.offset
        for item in items:
            if item is None:
                new.append((1, 0))
                continue
            size, stride = next(old)
            if type(item) is slice:
                taken = range(size)[item]
                new.append((len(taken), stride * taken.step))
                offset += taken.start * stride if taken else 0
            else:
                offset += range(size)[operator.index(item)] * stride
        return self._viewed(new, offset)

    def reshape(self, shape: Sequence[int]) -> "Placeholder":
        """Returns a view, and refuses a shape that would need a copy."""
        count = math.prod(self.shape)
        shape = [count // max(-math.prod(shape), 1) if size == -1 else size for size in shape]
        strides = contiguous_strides(shape) if count == 0 else self._strides_for(shape)
        if strides is None or math.prod(shape) != count:
            raise ArgumentError(f"an array of shape {self.shape} and strides {self.strides} has no view as {shape}")
        return self._viewed(list(zip(shape, strides, strict=True)), self.offset)

    def stored_order(self) -> tuple[int, ...] | None:
        """Returns the axes as they lie in memory, outermost first, or None unless the array is all of its buffer."""
        order = tuple(sorted(range(self.ndim), key=lambda axis: -self.strides[axis]))
        if math.prod(self.shape) * self.dtype.itemsize != self.buffer.nbytes:
            return None
        return next((x for x in (tuple(range(self.ndim)), order) if self.transpose(x)._is_row_major()), None)

    def _is_row_major(self) -> bool:
        axes = zip(self.shape, self.strides, contiguous_strides(self.shape), strict=True)
        return 0 in self.shape or all(size == 1 or stride == dense for size, stride, dense in axes)

    def _strides_for(self, shape: Sequence[int]) -> Sequence[int] | None:
        """Deals the old axes out to the new ones, innermost first. Old axes merge only where they are adjacent."""
        old = [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size != 1]
        strides, left, step = [], 1, 1
        for size in reversed(shape):
            while size and left % size:
                if not old or (left > 1 and old[-1][1] != left * step):
                    return None
                more, stride = old.pop()
                left, step = left * more, stride if left == 1 else step
            strides.append(step)
            left, step = left // max(size, 1), step * size
        return strides[::-1]

    def _viewed(self, axes: Sequence[tuple[int, int]], offset: int) -> "Placeholder":
        shape, strides = tuple(size for size, _ in axes), tuple(stride for _, stride in axes)
        return Placeholder(self.recording, self.buffer, self.dtype, offset, shape, strides)


class Placeholders(Framework):
    name = hook.JAX  # Errors name the library whose arrays these stand for.

    def device(self, array: Placeholder, name: str) -> Device:
        return array.recording.place

    def view(self, array: Placeholder, name: str, stream: int) -> View:
        address = array.buffer.address + array.offset * array.dtype.itemsize
        return View(
            address, array.shape, array.strides, array.dtype, array.recording.place, array.buffer.readonly, array
        )

    def empty(self, shape: tuple[int, ...], dtype: DType, like: Placeholder) -> Placeholder:
        return like.recording.array(shape, dtype)


FRAMEWORK = PLACEHOLDERS = Placeholders()
