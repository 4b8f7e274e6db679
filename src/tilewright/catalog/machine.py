"""What kernel selection knows of the machine."""

import functools
import os
from typing import NamedTuple

from tilewright import driver
from tilewright.arrays.view import Device
from tilewright.runtime.compiled import target_of
from tilewright.targets.target import Target


class Machine(NamedTuple):
    """`units` is the number of multiprocessors or cores."""

    target: Target
    units: int


@functools.cache
def machine_of(device: Device) -> Machine:
    """The machine that runs kernels on arrays of `device`."""
    units = driver.Device(device.ordinal).multiprocessors if device.kind == "cuda" else os.cpu_count() or 1
    return Machine(target_of(device), units)
