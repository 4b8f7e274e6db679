"""The rules that make a tensor map legal. Checking them needs no GPU."""

import math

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


def check(spec: MapSpec, view: View) -> None:
    """Raises `TensorMapError` for the first rule that the map of `view` breaks. Each assumes that those before hold."""
    _check_ranks(spec, view)
    _check_array(spec, view)
    _check_box(spec)
    _check_corners(spec, view)
    if spec.oob_fill == "nan" and "float" not in spec.data_type:
        problem = f"oob_fill is 'nan', but the elements move as {spec.data_type}, which has no NaN"
        raise refusal("nan-fill", problem, "use 'zero'")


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


def refusal(rule: str, problem: str, advice: str = "") -> TensorMapError:
    """Returns the error for a broken rule."""
    error = TensorMapError(f"the tensor map breaks the rule '{rule}': {problem}{advice and f'; {advice}'}")
    error.rule = rule
    return error


def _check_ranks(spec: MapSpec, view: View) -> None:
    rank, lowest = len(view.shape), 1 if spec.kind == "tiled" and spec.interleave == "none" else 3
    if not lowest <= rank <= 5:
        user = "an im2col map" if spec.kind != "tiled" else "a tiled map" if lowest == 1 else "an interleaved map"
        problem = f"the array has rank {rank}, but {user} needs rank {lowest} to 5"
        raise refusal("rank", problem, "merge axes" if rank > 5 else "add axes of size 1")

    wanted = [("element_strides", spec.element_strides, rank, "axis")]
    if spec.kind == "tiled":
        wanted.insert(0, ("box_dim", spec.box_dim, rank, "axis"))
    elif spec.kind == "im2col":
        wanted.append(("lower_corner", spec.lower_corner, rank - 2, "spatial axis"))
        wanted.append(("upper_corner", spec.upper_corner, rank - 2, "spatial axis"))
    for name, values, count, axis in wanted:
        if len(values) != count:
            problem = f"{name} is {values} for an array of shape {view.shape}"
            raise refusal("lengths", problem, f"give one value per {axis}, {count} in all")


def _check_array(spec: MapSpec, view: View) -> None:
    dtype, alignment = view.dtype, spec.alignment
    bits = BY_NAME.get(spec.data_type, float32).bits  # the FTZ and TF32 types are all kinds of float32
    if bits != dtype.bits:
        problem = f"data_type {spec.data_type} has {bits} bits, but the array's {dtype} has {dtype.bits}"
        raise refusal("data-type-width", problem, "view the array as the other type first")
    for axis, size in enumerate(view.shape):
        if not 0 < size <= SIZE_LIMIT:
            problem = f"axis {axis} has size {size}, which is not from 1 to 2**32"
            raise refusal("size", problem, "split the axis" if size else "skip the copy for an empty array")
    if view.strides[-1] != 1 and view.shape[-1] != 1:
        problem = f"the last axis has stride {view.strides[-1]}, but the hardware reads it as dense"
        raise refusal("innermost-stride", problem, "put the axis of stride 1 last, or make a contiguous copy")
    if excess := view.address % alignment:
        problem = f"the array starts {excess} bytes past a multiple of {alignment}"
        advice = "map the whole array and offset the copy's coordinates, or make a copy"
        raise refusal("address-alignment", problem, advice)

    # The stride of an axis of size 1 does not matter.
    byte_strides = {axis: x * dtype.itemsize for axis, x in enumerate(view.strides[:-1]) if view.shape[axis] > 1}
    for axis, stride in byte_strides.items():
        if not 0 <= stride < STRIDE_LIMIT:
            problem = f"axis {axis} has a stride of {stride} bytes, not from 0 to below 2**40"
            raise refusal("stride-range", problem, "make a contiguous copy")
    for axis, stride in byte_strides.items():
        if stride % alignment:
            padded = (stride + -stride % alignment) // dtype.itemsize
            problem = f"axis {axis} has a stride of {stride} bytes, which is not a multiple of {alignment}"
            raise refusal("stride-alignment", problem, f"pad it to {padded} elements")


def _check_box(spec: MapSpec) -> None:
    if spec.kind == "tiled":
        sizes = [(f"box_dim[{axis}]", size, 256) for axis, size in enumerate(spec.box_dim)]
    else:
        sizes = [("pixels_per_column", spec.box_dim[0], 1024), ("channels_per_pixel", spec.box_dim[1], 256)]
    for name, size, limit in sizes:
        if not 1 <= size <= limit:
            advice = f"make it from 1 to {limit}" + (", and copy more than once" if size > 0 else "")
            raise refusal("box-size", f"{name} is {size}", advice)
    for axis, step in enumerate(spec.element_strides):
        if not 1 <= step <= 8:
            raise refusal("element-stride", f"element_strides[{axis}] is {step}", "make it from 1 to 8")
    if spec.element_strides[-1] != 1 and spec.interleave == "none":
        problem = f"element_strides[-1] is {spec.element_strides[-1]}, which is ignored without interleave"
        raise refusal("innermost-element-stride", problem, "make it 1")

    itemsize, swizzle = spec.dtype.itemsize, spec.swizzle
    row_bytes = spec.box_dim[-1] * itemsize
    row_name = "box_dim[-1]" if spec.kind == "tiled" else "channels_per_pixel"
    row = f"{row_name} is {spec.box_dim[-1]}, which spans {row_bytes} bytes of {spec.dtype}"
    if row_bytes % 16:
        raise refusal("row-alignment", f"{row}, not a multiple of 16", f"make it a multiple of {16 // itemsize}")
    if spec.kind == "im2col_wide" and swizzle not in ("64B", "128B"):
        problem = f"swizzle is {swizzle!r}, which a wide map does not support"
        raise refusal("wide-swizzle", problem, "use '64B' or '128B'")
    if spec.interleave == "32B" and swizzle != "32B":
        raise refusal("interleave-swizzle", f"swizzle is {swizzle!r} with interleave '32B'", "use swizzle '32B'")
    if swizzle != "none" and spec.interleave == "none" and row_bytes > (span := _SPANS[swizzle]):
        raise refusal("swizzle-span", f"{row}, more than the swizzle's {span}", f"make it at most {span // itemsize}")
    if (nbytes := math.prod(spec.stepped_box) * itemsize) > BOX_BYTES_LIMIT:
        problem = f"one copy moves {nbytes} bytes, but a block has at most {BOX_BYTES_LIMIT} of shared memory"
        raise refusal("box-bytes", problem, "make the box smaller")


def _check_corners(spec: MapSpec, view: View) -> None:
    for name, corner in (("lower_corner", spec.lower_corner), ("upper_corner", spec.upper_corner)):
        limit = _CORNER_LIMITS.get(len(corner), 0)
        if not all(-limit <= offset < limit for offset in corner):
            advice = f"at rank {spec.rank}, keep each value from {-limit} to {limit - 1}"
            raise refusal("corner-range", f"{name} is {corner}", advice)
    first = spec.rank - len(spec.lower_corner) - (spec.interleave == "none")  # interleaved channels come first
    for axis, (lower, upper) in enumerate(zip(spec.lower_corner, spec.upper_corner, strict=True), first):
        if view.shape[axis] + upper - lower < 1:
            problem = f"corners {lower} and {upper} leave no pixel of axis {axis}, whose size is {view.shape[axis]}"
            raise refusal("corner-area", problem, "keep size + upper - lower at least 1")
