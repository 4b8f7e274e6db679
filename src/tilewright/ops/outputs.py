"""The checks on an `out=` argument."""

from collections.abc import Container

from tilewright.arrays.dtypes import DType
from tilewright.arrays.overlap import overlap, overlaps_itself, same_elements
from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.runtime.call import Call, describe


def array_at(call: Call, slot: int) -> View:
    """The view of a value that must be an array."""
    if type(view := call.items[slot]) is not View:
        raise ArgumentTypeError(f"{call.names[slot]} is {describe(call.values[slot])}; it must be an array")
    return view


def result(call: Call, shape: tuple[int, ...], dtype: DType, elementwise: Container[int]) -> View:
    """The call's last value, checked as its output, or a new array if it is None.

    An input whose slot is in `elementwise` is read only at the element being written, so it may be the output itself.
    """
    if call.items[-1] is None:
        return call.allocate(shape, dtype)
    out = array_at(call, -1)
    if out.shape != shape:
        raise ArgumentError(f"out has shape {out.shape}, and the result has {shape}")
    if out.dtype is not dtype:
        raise ArgumentTypeError(f"out is {out.dtype}, and out_dtype is {dtype}")
    if out.readonly:
        raise ArgumentError("out is read-only or immutable; leave it out to get a new array")
    if overlaps_itself(out):
        raise ArgumentError(f"out has elements that overlap each other (shape {out.shape}, strides {out.strides})")
    start, end = out.extent()
    for item in call.items[:-1]:
        if type(item) is View and (extent := item.extent())[0] < end and start < extent[1] and overlap(item, out):
            stretched = item.broadcast_to(shape)
            if item.slot not in elementwise or stretched is None or not same_elements(stretched, out):
                raise ArgumentError(f"out overlaps {call.names[item.slot]} in memory; write to another array")
    return out
