"""The readers of a convolution under TMA, and their tensor maps.

A step takes some channels of one tap. A tap's channels are rounded up to whole steps, which both maps fill with zeros.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tilewright import lang
from tilewright.kernels.common import divide
from tilewright.kernels.conv.geometry import Geometry
from tilewright.kernels.conv.window import Window
from tilewright.kernels.tile.loaders import TmaReader
from tilewright.lang.values import Index
from tilewright.tma.spec import MapSpec

_OFFSET_BITS = 16  # The spatial axes share these bits in the instruction.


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
