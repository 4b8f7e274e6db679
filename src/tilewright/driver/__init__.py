"""The CUDA driver: devices, streams, events, memory, modules, functions and graphs.

Importing this package loads no library and starts no CUDA.
"""

from tilewright.driver.api import device_count, version
from tilewright.driver.device import Device
from tilewright.driver.errors import DriverError, KernelFaultError, OutOfMemoryError
from tilewright.driver.function import Function
from tilewright.driver.graph import Graph
from tilewright.driver.memory import Buffer
from tilewright.driver.module import Module
from tilewright.driver.residency import Occupancy, occupancy
from tilewright.driver.stream import Event, Stream

__all__ = [
    "Buffer",
    "Device",
    "DriverError",
    "Event",
    "Function",
    "Graph",
    "KernelFaultError",
    "Module",
    "Occupancy",
    "OutOfMemoryError",
    "Stream",
    "device_count",
    "occupancy",
    "version",
]
