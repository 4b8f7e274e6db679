"""What kernel selection knows of the machine."""

import functools
import os
from typing import NamedTuple

from tilewright import driver
from tilewright.arrays.view import HOST, Device
from tilewright.runtime.compiled import target_of
from tilewright.runtime.simulation import SIMULATED
from tilewright.targets.target import Target


class Machine(NamedTuple):
    """`units` is the number of multiprocessors or cores. Compiling needs no `device`."""

    target: Target
    units: int
    device: Device = HOST


@functools.cache
def machine_of(device: Device) -> Machine:
    """The machine that `device` is."""
    if device.kind == "cuda":
        units = driver.Device(device.ordinal).multiprocessors
    else:
        units = device.ordinal if device.kind == SIMULATED else os.cpu_count() or 1
    return Machine(target_of(device), units, device)
