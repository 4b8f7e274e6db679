"""The readers that make a convolution a matmul: a row is a pixel of the result, and K runs over taps and channels.

Every number is a run-time value, so one kernel serves all filters, strides, paddings and dilations. Under TMA a step
takes some channels of one tap, which are rounded up to whole steps, and both maps fill the rest with zeros. Under any
other strategy, `GatheringReader` finds each element for itself.
"""

import dataclasses
import math
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.kernels.common import ceil_div, divide
from tilewright.kernels.conv.arguments import ConvArguments, Window
from tilewright.kernels.tile.loaders import Reader, TmaReader
from tilewright.lang.values import Index
from tilewright.runtime.specs import Scalar
from tilewright.tma.spec import MapSpec

_OFFSET_BITS = 16  # The spatial axes share these bits in the instruction.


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

    batch: tuple[lang.Value, ...]
    rows: lang.Value
    k: lang.Value
    channels: lang.Value
    pitch: Divisor
    outputs: tuple[Divisor, ...]
    taps: tuple[Divisor, ...]
    stride: tuple[lang.Value, ...]
    dilation: tuple[lang.Value, ...]
    before: tuple[lang.Value, ...]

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


class Im2colReader(TmaReader):
    """Reads an im2col map of (images, *spatial, channels). Pixels past a matrix's rows are read, but not stored."""

    def __init__(self, tensor_map: lang.TensorMap, geometry: Geometry) -> None:
        self.dtype, self.k_major, self.batch = tensor_map.dtype, True, geometry.batch
        self.outer, self.k, self.tensor_map, self._geometry = geometry.rows, geometry.k, tensor_map, geometry

    def locate(self, batch: Sequence[Index], outer: Index, k: Index) -> Any:
        image, *coordinates = self._geometry.pixel(batch, outer)
        return (image, *self._geometry.corner(coordinates)), batch[0] * self._geometry.channels + k

    def box(self, spot: Any, k: Index) -> tuple[Any, ...]:
        (pixel, first), (number, channel) = spot, self._geometry.pitch.divide(k)
        return self.tensor_map, (*pixel, first + channel), self._geometry.offsets(self._geometry.tap(number))


class FilterReader(TmaReader):
    """Reads a tiled map of (groups, taps, filters, channels). A step takes `depth` channels of each of `taps` taps."""

    def __init__(self, tensor_map: lang.TensorMap, geometry: Geometry, depth: int, taps: int) -> None:
        self.dtype, self.k_major, self.batch = tensor_map.dtype, True, geometry.batch
        self.outer, self.k, self.tensor_map = tensor_map.shape[-2], geometry.k * taps, tensor_map
        self._pitch, self._depth, self._taps = geometry.pitch, depth, taps

    def box(self, spot: Any, k: Index) -> tuple[Any, ...]:
        batch, outer, first = spot
        (number, channel), (tap, within) = self._pitch.divide(k // self._taps), divide(first, self._depth)
        return self.tensor_map, (batch[0], number * self._taps + tap, outer, channel + within)


def as_im2col(tiled: MapSpec) -> MapSpec:
    """Returns the im2col map with the same box. A kernel that is compiled for it takes any corners and strides."""
    corner = (0,) * (tiled.rank - 2)
    return dataclasses.replace(
        tiled, kind="im2col", box_dim=tiled.box_dim[-2:], lower_corner=corner, upper_corner=corner
    )


def over_window(spec: MapSpec, window: Window) -> MapSpec:
    """Returns the map whose pixels are the first taps of that window's."""
    return dataclasses.replace(
        spec,
        element_strides=(1, *window.stride, 1),
        lower_corner=tuple(-x for x in window.before),
        upper_corner=tuple(after - reach for after, reach in zip(window.after, _reaches(window), strict=True)),
    )


def unless_offsets_fit(window: Window) -> str | None:
    """Returns why the instruction cannot reach a filter's last tap, or None."""
    limit = 1 << _OFFSET_BITS // len(window.taps)
    if (reach := max(_reaches(window))) >= limit:
        return f"the filter's last tap lies {reach} past its first, and an im2col copy reaches {limit - 1}"
    return None


def _reaches(window: Window) -> list[int]:
    return [(size - 1) * step for size, step in zip(window.taps, window.dilation, strict=True)]


class _Spot(NamedTuple):
    """A line's position in A, and its first pixel's first tap in the input. `along` is the pixel's last axis."""

    batch: tuple[Index, ...]
    row: Index
    k: Index
    offset: Any
    corner: tuple[Any, ...]
    along: Any


class GatheringReader(Reader):
    """`x` is (images, *spatial, channels). Along K a tap's channels lie together if `channels_inner`."""

    def __init__(self, x: lang.Tensor, geometry: Geometry, k_major: bool, channels_inner: bool) -> None:
        self.dtype, self.k_major, self.batch = x.dtype, k_major, geometry.batch
        self.outer, self.k = geometry.rows, geometry.k
        self._x, self._geometry, self._channels_inner = x, geometry, channels_inner

    def locate(self, batch: Sequence[Index], outer: Index, k: Index) -> _Spot:
        image, *coordinates = self._geometry.pixel(batch, outer)
        corner = self._geometry.corner(coordinates)
        offset = self._offset((image, *corner, batch[0] * self._geometry.channels))
        return _Spot(tuple(batch), outer, k, offset, corner, coordinates[-1])

    @lang.function
    def read(self, spot: _Spot, k: Index, lanes: int) -> Any:
        if lanes == 1:
            return self._element(spot, k)
        offset, inside, room, step = self._run(spot, k, lanes)
        if inside & (room >= lanes):
            return lang.Tensor(self._x.memory, offset, (lanes,), (step,)).load(0, lanes)
        cells = lang.registers(self.dtype, lanes)
        for lane in lang.loop(lanes, unroll=lanes if lang.block_size() > 1 else 1):
            moved = (spot, k + lane) if self.k_major else (self.locate(spot.batch, spot.row + lane, spot.k), k)
            cells[lane] = self._element(*moved)
        return cells.load(0, lanes)

    def source(self, spot: _Spot, k: Index, lanes: int) -> tuple[lang.Tensor, Any]:
        """The kernel has made sure that a line is aligned, and lies within the channels of one tap and group."""
        offset, inside = self._find(spot, k, *self._split(spot.k + k))
        return lang.Tensor(self._x.memory, offset, (), ()), inside

    def _split(self, k: Index) -> tuple[Any, tuple[Any, ...]]:
        """Returns the channel and the tap."""
        if not self._channels_inner:
            channel, *tap = digits(k, self._geometry.taps)
            return channel, tuple(tap)
        number, channel = self._geometry.pitch.divide(k)
        return channel, self._geometry.tap(number)

    def _find(self, spot: _Spot, k: Index, channel: Any, tap: Sequence[Any]) -> tuple[Any, Any]:
        """Returns an element's offset, and whether it lies inside."""
        offsets, inside = self._geometry.offsets(tap), (spot.row < self.outer) & (spot.k + k < self.k)
        for first, offset, size in zip(spot.corner, offsets, self._x.shape[1:-1], strict=True):
            inside = inside & ((first + offset).to(lang.uint32) < size.to(lang.uint32))  # type: ignore[union-attr]
        return spot.offset + self._offset((0, *offsets, channel)), inside

    def _element(self, spot: _Spot, k: Index) -> lang.Value:
        offset, inside = self._find(spot, k, *self._split(spot.k + k))
        return lang.Tensor(self._x.memory, offset, (), ()).load((), mask=inside)

    def _run(self, spot: _Spot, k: Index, lanes: int) -> tuple[Any, Any, Any, Any]:
        """Returns what `_find` does, a lower bound on the elements that follow inside at even steps, and that step."""
        geometry, x = self._geometry, self._x
        channel, tap = self._split(spot.k + k)
        offset, inside = self._find(spot, k, channel, tap)
        if self.k_major:
            return offset, inside, geometry.channels - channel if self._channels_inner else 1, x.strides[-1]
        first = spot.corner[-1].to(lang.int64) + geometry.offsets(tap)[-1]
        last = first + geometry.stride[-1].to(lang.int64) * (lanes - 1)
        room = geometry.outputs[-1].size - spot.along
        return offset, inside & (last < x.shape[-2]), room, geometry.stride[-1] * x.strides[-2]

    def _offset(self, index: Sequence[Index]) -> Any:
        return self._x.at(*index).offset
