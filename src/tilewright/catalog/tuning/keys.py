"""The names of devices and of classes of products. They are part of the tuning file's format."""

from tilewright import driver
from tilewright.arrays import dtypes
from tilewright.arrays.view import View
from tilewright.catalog.arguments.base import Arguments
from tilewright.catalog.machine import Machine
from tilewright.targets.cpu import processor_name

_LETTERS = {-1: "n", -2: "t", 0: "s"}


def device_key(machine: Machine) -> str:
    """Devices of one model and size share their winners."""
    assert machine.device is not None
    name = driver.Device(machine.device.ordinal).name if machine.device.kind == "cuda" else processor_name()
    return f"{name}, {machine.vendor.name} {machine.architecture or machine.target.name}, {machine.units} units"


def class_key(args: Arguments, tf32: bool, invariant: bool) -> str:
    """Products that are alike enough to share a winner."""
    a, b, out, axes = args.a, args.b, args.out, args.contiguous_axes
    parts = (
        f"{a.dtype.name} to {'+'.join([x.dtype.name for x in args.outputs])}",
        f"{rounded(args.batches)} of {rounded(args.m)}x{rounded(args.n)}x{rounded(args.k)}",
        f"{_LETTERS[axes[0]]}{_alignment(a)} {_LETTERS[axes[1]]}{_alignment(b)} {_LETTERS[axes[2]]}{_alignment(out)}",
        args.builtin_function,
        "epilogue" * (args.user_function is not None),
        "tf32" * (tf32 and a.dtype is dtypes.float32),
        "batch-invariant" * invariant,
    )
    return ", ".join(filter(None, parts))


def rounded(size: int) -> int:
    """Up to a power of two as far as 64, and from there in eight steps to each doubling, of at least 32."""
    power = 1 << (size - 1).bit_length()
    return power if size <= 64 else -(-size // (step := max(power >> 4, 32))) * step


def _alignment(view: View) -> int:
    """A plan serves every address that is aligned to 16 bytes, so only the strides may be told apart further."""
    bits = 0
    for axis, stride in enumerate(view.strides):
        if stride != 1 and view.shape[axis] > 1:
            bits |= stride
    bits *= view.dtype.itemsize
    return 1 if (bits | view.address) & 15 else 16 if bits & 127 else 128
