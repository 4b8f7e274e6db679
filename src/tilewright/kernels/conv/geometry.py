"""A convolution as a matmul: a row is a pixel of the result, and K runs over the taps and channels of a filter.

Every number is a run-time value, so one kernel serves all filters, strides, paddings and dilations.
"""

import math
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.kernels.common import ceil_div
from tilewright.kernels.conv.arguments import ConvArguments
from tilewright.kernels.conv.window import Window
from tilewright.lang.values import Index
from tilewright.runtime.specs import Scalar


class Divisor(NamedTuple):
    """Divides a number below 2**31 by `size` with a multiply and a shift, whose constants the host works out."""

    size: Any
    factor: Any
    shift: Any

    @staticmethod
    def of(size: int) -> "Divisor":
        size = max(size, 1)
        shift = 31 + (size - 1).bit_length()
        return Divisor(size, ceil_div(1 << shift, size), shift)

    def divide(self, number: Index) -> tuple[Any, Any]:
        """Returns the quotient and the remainder."""
        number = lang.cast(number, lang.int32)
        product = number.to(lang.uint32).to(lang.uint64) * self.factor.to(lang.uint32).to(lang.uint64)
        quotient = (product >> (self.shift & 63).to(lang.uint64)).to(lang.int32)
        return quotient, number - quotient * self.size


def digits(number: Index, divisors: Sequence[Divisor]) -> tuple[Any, ...]:
    """Returns what is left of a row-major index above these axes, and then its coordinate along each."""
    found: tuple[Any, ...] = ()
    for divisor in reversed(divisors):
        number, digit = divisor.divide(number)
        found = digit, *found
    return number, *found


class Geometry(NamedTuple):
    """What the readers know. `batch` starts with the groups, and each of its matrices has `rows` pixels.

    `channels` are those of a group, and `pitch` is how much of K a tap takes, if its channels lie together.
    """

    batch: tuple[Any, ...]
    rows: Any
    k: Any
    channels: Any
    pitch: Divisor
    outputs: tuple[Divisor, ...]
    taps: tuple[Divisor, ...]
    stride: tuple[Any, ...]
    dilation: tuple[Any, ...]
    before: tuple[Any, ...]

    @staticmethod
    def arguments(args: ConvArguments, window: Window, rows: int, pitch: int) -> dict[str, Scalar]:
        """Returns the numbers as auxiliaries of a launch."""
        fields = {
            "batch": args.out.shape[:-2],
            "sizes": (rows, math.prod(window.taps) * pitch, args.weight.shape[-1]),
            "pitch": Divisor.of(pitch),
            "outputs": [x for size in window.outputs for x in Divisor.of(size)],
            "taps": [x for size in window.taps for x in Divisor.of(size)],
            "stride": window.stride,
            "dilation": window.dilation,
            "before": window.before,
        }
        return {f"{name}{i}": Scalar(x, -1) for name, numbers in fields.items() for i, x in enumerate(numbers)}

    @staticmethod
    def of(auxiliaries: dict[str, Any]) -> "Geometry":
        """Reverses `arguments`, in the kernel."""

        def field(name: str) -> tuple[Any, ...]:
            return tuple(x.to(lang.int32) for key, x in auxiliaries.items() if key.rstrip(string.digits) == name)

        def divisors(name: str) -> tuple[Divisor, ...]:
            numbers = field(name)
            return tuple(Divisor(*numbers[i : i + 3]) for i in range(0, len(numbers), 3))

        (rows, k, channels), (pitch,) = field("sizes"), divisors("pitch")
        window = divisors("outputs"), divisors("taps"), field("stride"), field("dilation"), field("before")
        return Geometry(field("batch"), rows, k, channels, pitch, *window)

    def pixel(self, batch: Sequence[Index], row: Index) -> tuple[Any, ...]:
        """Returns a row's image, and its coordinates in the result."""
        matrix: Any = 0
        for size, index in zip(self.batch[1:], batch[1:], strict=True):
            matrix = matrix * size + index
        return digits(matrix * self.rows + row, self.outputs)

    def corner(self, coordinates: Sequence[Index]) -> tuple[Any, ...]:
        """Returns where the first tap of a pixel lies in the input. It is negative in the padding."""
        return tuple(x * step - before for x, step, before in zip(coordinates, self.stride, self.before, strict=True))

    def offsets(self, taps: Sequence[Index]) -> tuple[Any, ...]:
        """Returns the distances in the input from the first tap to another."""
        return tuple(tap * step for tap, step in zip(taps, self.dilation, strict=True))

    def tap(self, number: Index) -> tuple[Any, ...]:
        """Returns the coordinates of a tap in the filter."""
        return digits(number, self.taps[1:])
