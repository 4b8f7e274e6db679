"""The rules that make a tensor map legal. Checking them needs no GPU."""

import math
from collections.abc import Callable
from typing import NamedTuple

from tilewright.arrays.dtypes import BY_NAME, float32
from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentError
from tilewright.driver.residency import shared_limit
from tilewright.tma.spec import MapSpec

SIZE_LIMIT = 2**32
STRIDE_LIMIT = 2**40
BOX_BYTES_LIMIT = shared_limit((9, 0))

_CORNER_LIMITS = {1: 32768, 2: 128, 3: 16}  # the key is the number of values in a corner
_SPANS = {"32B": 32, "64B": 64, "128B": 128}


class TensorMapError(ArgumentError):
    """A tensor map breaks a rule. `rule` is the rule's name."""

    rule: str = ""


class Rule(NamedTuple):
    """A named rule. `broken` returns the offending value and the fix, or None. It may assume the earlier rules hold."""

    name: str
    broken: Callable[[MapSpec, View], str | None]


def check(spec: MapSpec, view: View) -> None:
    """Raises `TensorMapError` for the first rule that the map of `view` breaks."""
    for rule in RULES:
        if (problem := rule.broken(spec, view)) is not None:
            raise refusal(rule.name, problem)


def require_room_for_slices(spec: MapSpec, view: View) -> None:
    """Refuses to launch with an interleaved map that would read past its rows, which the driver cannot see."""
    if spec.interleave == "none":
        return
    needed = view.shape[-1] * int(spec.interleave[:-1])
    pitch = min(filter(None, view.strides[:-1]), default=0) * view.dtype.itemsize
    if needed > pitch:
        raise refusal(
            "interleave-reach",
            f"with interleave the last axis counts {spec.interleave} slices, so a row spans {needed} bytes, and rows "
            f"lie {pitch} apart; map x[..., :slices] of an array whose rows hold that many slices",
        )


def refusal(rule: str, problem: str) -> TensorMapError:
    """Returns the error for a broken rule."""
    error = TensorMapError(f"the tensor map breaks the rule '{rule}': {problem}")
    error.rule = rule
    return error


def _rank(spec: MapSpec, view: View) -> str | None:
    rank, lowest = len(view.shape), 1 if spec.kind == "tiled" and spec.interleave == "none" else 3
    if lowest <= rank <= 5:
        return None
    user = "an im2col map" if spec.kind != "tiled" else "a tiled map" if lowest == 1 else "an interleaved map"
    advice = "merge axes" if rank > 5 else "add axes of size 1"
    return f"the array has rank {rank}, but {user} needs rank {lowest} to 5; {advice}"


def _lengths(spec: MapSpec, view: View) -> str | None:
    rank = len(view.shape)
    wanted = [("element_strides", spec.element_strides, rank, "axis")]
    if spec.kind == "tiled":
        wanted.insert(0, ("box_dim", spec.box_dim, rank, "axis"))
    elif spec.kind == "im2col":
        wanted.append(("lower_corner", spec.lower_corner, rank - 2, "spatial axis"))
        wanted.append(("upper_corner", spec.upper_corner, rank - 2, "spatial axis"))
    for name, values, count, axis in wanted:
        if len(values) != count:
            return f"{name} is {values} for an array of shape {view.shape}; give one value per {axis}, {count} in all"
    return None


def _data_type_width(spec: MapSpec, view: View) -> str | None:
    bits = BY_NAME.get(spec.data_type, float32).bits  # the FTZ and TF32 types are all kinds of float32
    if bits == view.dtype.bits:
        return None
    return (
        f"data_type {spec.data_type} has {bits} bits, but the array's {view.dtype} has {view.dtype.bits}; "
        "view the array as the other type first"
    )


def _size(spec: MapSpec, view: View) -> str | None:
    for axis, size in enumerate(view.shape):
        if not 0 < size <= SIZE_LIMIT:
            advice = "split the axis" if size else "skip the copy for an empty array"
            return f"axis {axis} has size {size}, which is not from 1 to 2**32; {advice}"
    return None


def _innermost_stride(spec: MapSpec, view: View) -> str | None:
    if view.strides[-1] == 1 or view.shape[-1] == 1:
        return None
    return (
        f"the last axis has stride {view.strides[-1]}, but the hardware reads it as dense; "
        "put the axis of stride 1 last, or make a contiguous copy"
    )


def _address_alignment(spec: MapSpec, view: View) -> str | None:
    if not (excess := view.address % spec.alignment):
        return None
    return (
        f"the array starts {excess} bytes past a multiple of {spec.alignment}; "
        "map the whole array and offset the copy's coordinates, or make a copy"
    )


def _outer_strides(view: View) -> list[tuple[int, int]]:
    """Returns each outer axis whose stride matters, with that stride in bytes."""
    return [
        (axis, stride * view.dtype.itemsize) for axis, stride in enumerate(view.strides[:-1]) if view.shape[axis] > 1
    ]


def _stride_range(spec: MapSpec, view: View) -> str | None:
    for axis, stride in _outer_strides(view):
        if not 0 <= stride < STRIDE_LIMIT:
            return f"axis {axis} has a stride of {stride} bytes, not from 0 to below 2**40; make a contiguous copy"
    return None


def _stride_alignment(spec: MapSpec, view: View) -> str | None:
    for axis, stride in _outer_strides(view):
        if stride % spec.alignment:
            padded = (stride + -stride % spec.alignment) // view.dtype.itemsize
            return (
                f"axis {axis} has a stride of {stride} bytes, which is not a multiple of {spec.alignment}; "
                f"pad it to {padded} elements"
            )
    return None


def _box_size(spec: MapSpec, view: View) -> str | None:
    if spec.kind == "tiled":
        sizes = [(f"box_dim[{axis}]", size, 256) for axis, size in enumerate(spec.box_dim)]
    else:
        sizes = [("pixels_per_column", spec.box_dim[0], 1024), ("channels_per_pixel", spec.box_dim[1], 256)]
    for name, size, limit in sizes:
        if not 1 <= size <= limit:
            return f"{name} is {size}; make it from 1 to {limit}" + (", and copy more than once" if size > 0 else "")
    return None


def _element_stride(spec: MapSpec, view: View) -> str | None:
    for axis, step in enumerate(spec.element_strides):
        if not 1 <= step <= 8:
            return f"element_strides[{axis}] is {step}; make it from 1 to 8"
    return None


def _innermost_element_stride(spec: MapSpec, view: View) -> str | None:
    if spec.element_strides[-1] == 1 or spec.interleave != "none":
        return None
    return f"element_strides[-1] is {spec.element_strides[-1]}, which is ignored without interleave; make it 1"


def _row(spec: MapSpec) -> tuple[int, str]:
    """Returns the bytes in the box's innermost row, and the words for it."""
    nbytes = spec.box_dim[-1] * spec.dtype.itemsize
    name = "box_dim[-1]" if spec.kind == "tiled" else "channels_per_pixel"
    return nbytes, f"{name} is {spec.box_dim[-1]}, which spans {nbytes} bytes of {spec.dtype}"


def _row_alignment(spec: MapSpec, view: View) -> str | None:
    nbytes, words = _row(spec)
    if nbytes % 16 == 0:
        return None
    return f"{words}, not a multiple of 16; make it a multiple of {16 // spec.dtype.itemsize}"


def _wide_swizzle(spec: MapSpec, view: View) -> str | None:
    if spec.kind != "im2col_wide" or spec.swizzle in ("64B", "128B"):
        return None
    return f"swizzle is {spec.swizzle!r}, which a wide map does not support; use '64B' or '128B'"


def _interleave_swizzle(spec: MapSpec, view: View) -> str | None:
    if spec.interleave != "32B" or spec.swizzle == "32B":
        return None
    return f"swizzle is {spec.swizzle!r} with interleave '32B'; use swizzle '32B'"


def _swizzle_span(spec: MapSpec, view: View) -> str | None:
    nbytes, words = _row(spec)
    if spec.swizzle == "none" or spec.interleave != "none" or nbytes <= (span := _SPANS[spec.swizzle]):
        return None
    return f"{words}, more than the swizzle's {span}; make it at most {span // spec.dtype.itemsize}"


def _box_bytes(spec: MapSpec, view: View) -> str | None:
    if (nbytes := math.prod(spec.stepped_box) * spec.dtype.itemsize) <= BOX_BYTES_LIMIT:
        return None
    return (
        f"one copy moves {nbytes} bytes, but a block has at most {BOX_BYTES_LIMIT} of shared memory; "
        "make the box smaller"
    )


def _corner_range(spec: MapSpec, view: View) -> str | None:
    for name, corner in (("lower_corner", spec.lower_corner), ("upper_corner", spec.upper_corner)):
        limit = _CORNER_LIMITS.get(len(corner), 0)
        if not all(-limit <= offset < limit for offset in corner):
            return f"{name} is {corner}; at rank {spec.rank}, keep each value from {-limit} to {limit - 1}"
    return None


def _corner_area(spec: MapSpec, view: View) -> str | None:
    first = spec.rank - len(spec.lower_corner) - (spec.interleave == "none")  # interleaved channels come first
    for axis, (lower, upper) in enumerate(zip(spec.lower_corner, spec.upper_corner, strict=True), first):
        if view.shape[axis] + upper - lower < 1:
            return (
                f"corners {lower} and {upper} leave no pixel of axis {axis}, whose size is {view.shape[axis]}; "
                "keep size + upper - lower at least 1"
            )
    return None


def _nan_fill(spec: MapSpec, view: View) -> str | None:
    if spec.oob_fill != "nan" or "float" in spec.data_type:
        return None
    return f"oob_fill is 'nan', but the elements move as {spec.data_type}, which has no NaN; use 'zero'"


RULES = (
    Rule("rank", _rank),
    Rule("lengths", _lengths),
    Rule("data-type-width", _data_type_width),
    Rule("size", _size),
    Rule("innermost-stride", _innermost_stride),
    Rule("address-alignment", _address_alignment),
    Rule("stride-range", _stride_range),
    Rule("stride-alignment", _stride_alignment),
    Rule("box-size", _box_size),
    Rule("element-stride", _element_stride),
    Rule("innermost-element-stride", _innermost_element_stride),
    Rule("row-alignment", _row_alignment),
    Rule("wide-swizzle", _wide_swizzle),
    Rule("interleave-swizzle", _interleave_swizzle),
    Rule("swizzle-span", _swizzle_span),
    Rule("box-bytes", _box_bytes),
    Rule("corner-range", _corner_range),
    Rule("corner-area", _corner_area),
    Rule("nan-fill", _nan_fill),
)
