"""The checks on an output."""

from collections.abc import Container

from tilewright.arrays.overlap import overlap, overlaps_itself, same_elements
from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.runtime.call import Call, describe


def array_at(call: Call, slot: int) -> View:
    """The view of a value that must be an array."""
    if type(view := call.items[slot]) is not View:
        raise ArgumentTypeError(f"{call.names[slot]} is {describe(call.values[slot])}; it must be an array")
    return view


def check_output(call: Call, out: View, shape: tuple[int, ...], elementwise: Container[int]) -> None:
    """Refuses an output that cannot take a result of `shape`, or that overlaps a value before it.

    An input whose slot is in `elementwise` is read only at the element being written, so it may be the output itself.
    """
    name = call.names[out.slot]
    if out.shape != shape:
        raise ArgumentError(f"{name} has shape {out.shape}, and the result has {shape}")
    if out.readonly:
        raise ArgumentError(f"{name} is read-only or immutable{'; leave it out to get a new array' * (name == 'out')}")
    if overlaps_itself(out):
        raise ArgumentError(f"{name} has elements that overlap each other (shape {out.shape}, strides {out.strides})")
    if call.apart:
        return
    start, end = out.extent()
    for item in call.items[: out.slot]:
        if type(item) is View and (extent := item.extent())[0] < end and start < extent[1] and overlap(item, out):
            stretched = item.broadcast_to(shape)
            if item.slot not in elementwise or stretched is None or not same_elements(stretched, out):
                raise ArgumentError(f"{name} overlaps {call.names[item.slot]} in memory; write to another array")
