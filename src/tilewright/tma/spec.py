"""The part of a tensor map that does not depend on the array's address, sizes or strides."""

import dataclasses
import math
from typing import Any, Literal

from tilewright.arrays.dtypes import DType
from tilewright.tma.enums import TensorMapDataType

Kind = Literal["tiled", "im2col", "im2col_wide"]

_DATA_TYPES = frozenset(map(str, TensorMapDataType))


def data_type_of(dtype: DType) -> str:
    """Returns the data type that moves `dtype`: its own, or else the unsigned one of its width."""
    return dtype.name if dtype.name in _DATA_TYPES else f"uint{dtype.bits}"


@dataclasses.dataclass(frozen=True)
class MapSpec:
    """What a kernel is compiled for. Axes are in row-major order, and choices are the strings of the enums.

    The `box_dim` of an im2col map is (pixels per column, channels per pixel). A wide map's corners have one value,
    for W. `element_strides` and `data_type` are filled in when left empty. Nothing is checked here: see `rules`.
    """

    dtype: DType
    rank: int
    box_dim: tuple[int, ...]
    swizzle: str = "none"
    l2_promotion: str = "none"
    kind: Kind = "tiled"
    element_strides: tuple[int, ...] = ()
    data_type: str = ""
    interleave: str = "none"
    oob_fill: str = "zero"
    lower_corner: tuple[int, ...] = ()
    upper_corner: tuple[int, ...] = ()
    mode: str = "W"

    def __post_init__(self) -> None:
        attributes = self.__dict__
        attributes["element_strides"] = self.element_strides or (1,) * self.rank
        attributes["data_type"] = self.data_type or data_type_of(self.dtype)
        attributes["_hash"] = hash(self._values())

    @property
    def tile_shape(self) -> tuple[int, ...]:
        """The shape of what one copy leaves in shared memory."""
        if self.interleave == "none":
            return self.stepped_box
        # The last axis counts slices of channels, and a copy takes one group of channels.
        shape, channels = self.stepped_box, int(self.interleave[:-1]) // self.dtype.itemsize
        return (shape[0], 1, *shape[2:], channels) if self.kind == "tiled" else (shape[0], channels)

    @property
    def stepped_box(self) -> tuple[int, ...]:
        """The box less the positions that its element strides pass over."""
        if self.kind != "tiled":
            return self.box_dim
        return tuple([(size + step - 1) // step for size, step in zip(self.box_dim, self.element_strides, strict=True)])

    @property
    def transfer_bytes(self) -> int:
        """The bytes that one copy moves, and that its mbarrier must expect."""
        return math.prod(self.tile_shape) * self.dtype.itemsize

    @property
    def buffer_bytes(self) -> int:
        """The shared memory that one copy spreads over: a row takes at least the swizzle's span."""
        if self.interleave != "none" or self.swizzle == "none":
            return self.transfer_bytes
        return math.prod(self.tile_shape[:-1]) * int(self.swizzle[:-1])

    @property
    def alignment(self) -> int:
        """The bytes that the array's address and outer strides must be multiples of."""
        return 32 if self.interleave == "32B" else 16

    def __hash__(self) -> int:
        return self._hash  # type: ignore[attr-defined, no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        return MapSpec, self._values()  # the hash holds only in this process

    def _values(self) -> tuple[Any, ...]:
        return tuple([getattr(self, name) for name in self.__dataclass_fields__])
