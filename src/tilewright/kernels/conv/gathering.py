"""The reader that finds each element of a convolution's input for itself, under any strides."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.kernels.conv.geometry import Geometry, digits
from tilewright.kernels.tile.loaders import Reader
from tilewright.lang.values import Index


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
