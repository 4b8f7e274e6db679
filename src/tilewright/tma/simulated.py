"""Encodes a tensor map's 128 bytes for the simulator, which cannot read the driver's."""

import struct

from tilewright.arrays.view import View
from tilewright.tma.rules import refusal, require_room_for_slices
from tilewright.tma.spec import MapSpec

_MAP = struct.Struct("<Q5q4q5H3h3h5B7B")  # this is `Map` in csrc/simulator/tma.cc
_BYTES = {"none": 0, "16B": 16, "32B": 32, "64B": 64, "128B": 128}


def encode_simulated(spec: MapSpec, view: View) -> bytes:
    """Returns the map of `view`, which has passed the rules."""
    if spec.kind == "im2col_wide":
        raise refusal("compute-capability", "a wide map needs compute capability 10.0, and the simulator models 9.0")
    require_room_for_slices(spec, view)
    itemsize = spec.dtype.itemsize
    return _MAP.pack(
        view.address,
        *_innermost_first(view.shape, 5),
        *_innermost_first(tuple(stride * itemsize for stride in view.strides[:-1]), 4),
        *_innermost_first(spec.box_dim, 5),
        *_innermost_first(spec.lower_corner, 3),
        *_innermost_first(spec.upper_corner, 3),
        *_innermost_first(spec.element_strides, 5),
        spec.rank,
        spec.kind == "im2col",
        itemsize,
        _BYTES[spec.swizzle] or 16,
        _BYTES[spec.interleave],
        spec.oob_fill == "nan",
        spec.data_type.startswith("tfloat32"),
    )


def _innermost_first(values: tuple[int, ...], count: int) -> tuple[int, ...]:
    return values[::-1] + (0,) * (count - len(values))
