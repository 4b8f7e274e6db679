"""What Tilewright needs from an array library."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import driver
from tilewright.arrays.dtypes import DType
from tilewright.arrays.view import Device, View
from tilewright.base.errors import ArgumentTypeError

Repeater = Callable[[Callable[..., Any]], Any]


class Framework(abc.ABC):
    """The adapter for one library's arrays. Wherever a method takes `name`, it is the argument's, for errors."""

    name: str
    hides_its_stream = False  # The library may use the memory on a stream that we cannot name, so a call must wait.

    @abc.abstractmethod
    def device(self, array: Any, name: str) -> Device:
        """Where `array` lies."""

    @abc.abstractmethod
    def view(self, array: Any, name: str, stream: int) -> View:
        """A view of `array` for work on `stream`. Refuses an array whose memory does not tell its whole meaning."""

    @abc.abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType, like: Any) -> Any:
        """A new row-major array on the device of `like`."""

    def empty_in_order(self, shape: tuple[int, ...], dtype: DType, like: Any, order: tuple[int, ...]) -> Any:
        """A new dense array whose axes lie in memory in `order`, outermost first, if the library can have that."""
        stored = self.empty(tuple(shape[axis] for axis in order), dtype, like)
        return self.permuted(stored, tuple(map(order.index, range(len(order)))))

    def temporary(self, shape: tuple[int, ...], dtype: DType, like: Any) -> Any:
        """Works as `empty`, for an array that the caller never sees."""
        return self.empty(shape, dtype, like)

    def maker(self, array: Any) -> Callable[[], Any]:
        """A quick way to get new arrays with the layout and device of `array`. Warm calls and replays need it."""
        raise NotImplementedError

    def strides(self, array: Any) -> tuple[int, ...]:
        """The strides of `array` in elements. Gradients use this and the next two, beside indexing and `mT`."""
        return self.view(array, "an array", 0).strides

    def permuted(self, array: Any, axes: tuple[int, ...]) -> Any:
        """A view of `array` with its axes in another order."""
        return array.transpose(axes)

    def reshaped(self, array: Any, shape: tuple[int, ...]) -> Any:
        """A view of `array` with another shape, which its strides must allow."""
        return array.reshape(shape)

    def is_deterministic(self) -> bool:
        """Whether the user has asked the library for the same bits on every run, even at a cost."""
        return False

    def to_host(self, array: Any, name: str) -> Any:
        """`array` as NumPy's, which may share its memory."""
        raise ArgumentTypeError(f"{name} is from {self.name}, whose arrays cannot be copied to the host")

    def from_host(self, array: Any, device: Any) -> Any:
        """A row-major NumPy array as the library's. `device` is in the library's own terms, and None is its default."""
        raise NotImplementedError

    def stream(self, device: Device) -> int:
        """The handle of the library's current stream on a CUDA device."""
        return 0

    def passes_directly(self, values: Sequence[Any]) -> bool:
        """Whether the native launcher can read all of `values`, and their stream, with no view made in Python."""
        return False

    def repeater(self, values: Sequence[Any], outputs: Sequence[Any], launched: type) -> Repeater | None:
        """The short way for `values` that have passed directly, if the library has one.

        It calls a native table on them unless that would now be wrong, and gives the outcome or None. If that is of
        the type `launched`, it marks the `outputs` as written.
        """
        return None

    def wants_hook(self, values: Sequence[Any]) -> bool:
        """Whether the library must see a call on `values`: to differentiate it, cast for it or put it in a graph."""
        return False

    def direct_view(self, array: Any, name: str, stream: int) -> View:
        """`view` of an array that `passes_directly` has accepted."""
        return self.view(array, name, stream)

    def mark_written(self, arrays: Sequence[Any]) -> None:  # noqa: B027
        """Tells the library that `arrays` changed behind its back."""

    def finish(self, device: Device, stream: int) -> None:
        """Runs after a launch on a CUDA device, before the caller sees the result."""
        if self.hides_its_stream:
            driver.Stream.from_handle(stream, driver.Device(device.ordinal)).synchronize()
