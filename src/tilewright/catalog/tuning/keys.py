"""The names of devices and of classes of calls. They are part of the tuning file's format."""

import math

from tilewright import driver
from tilewright.arrays import dtypes
from tilewright.arrays.view import View
from tilewright.catalog.arguments.base import Arguments
from tilewright.catalog.machine import Machine
from tilewright.targets.cpu import processor_name

AXIS_LETTERS = {-1: "n", -2: "t", 0: "s"}  # The key is the contiguous axis, or 0 if there is none.


def device_key(machine: Machine) -> str:
    """Devices of one model and size share their winners."""
    assert machine.device is not None
    name = driver.Device(machine.device.ordinal).name if machine.device.kind == "cuda" else processor_name()
    return f"{name}, {machine.vendor.name} {machine.architecture or machine.target.name}, {machine.units} units"


def class_key(args: Arguments, tf32: bool, invariant: bool) -> str:
    """The name of the calls that are alike enough to share a winner."""
    parts = args.tuning_class()
    if tf32 and next(iter(args.operands.values())).dtype is dtypes.float32:
        parts.append("tf32")
    if invariant:
        parts.append("batch-invariant")
    return ", ".join(parts)


def rounded(size: int) -> int:
    """Rounds up to a power of two as far as 64, and from there in eight steps to each doubling, of at least 32."""
    power = size and 1 << (size - 1).bit_length()
    if size <= 64:
        return power
    step = max(power // 16, 32)
    return math.ceil(size / step) * step


def layout_key(view: View, contiguous_axis: int) -> str:
    """An operand's layout and alignment, such as n128."""
    return f"{AXIS_LETTERS[contiguous_axis]}{_alignment(view)}"


def _alignment(view: View) -> int:
    """A plan serves every address that is aligned to 16 bytes, so only the strides may be told apart further."""
    bits = 0
    for axis, stride in enumerate(view.strides):
        if stride != 1 and view.shape[axis] > 1:
            bits |= stride
    bits *= view.dtype.itemsize
    return 1 if (bits | view.address) & 15 else 16 if bits & 127 else 128
