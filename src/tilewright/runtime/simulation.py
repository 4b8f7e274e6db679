"""`tw.simulate`: runs the GPU's kernels on host arrays, and reports their faults."""

import contextlib
import linecache
import random
import re
from collections.abc import Iterator
from contextvars import ContextVar

from tilewright.arrays.view import Device
from tilewright.base.checks import integer
from tilewright.base.errors import Error

SIMULATED = "simulator"


class SimulationError(Error, RuntimeError):
    """The simulator found a fault in a kernel. The message gives the Python line and the thread."""


class Simulation:
    """The settings of one `with simulate():` block."""

    def __init__(self, seed: int, multiprocessors: int) -> None:
        self.device = Device(SIMULATED, multiprocessors)  # a simulated device has nothing to tell it by but its size
        self.seeds = random.Random(seed)


active: ContextVar[Simulation | None] = ContextVar("simulation", default=None)


@contextlib.contextmanager
def simulate(*, seed: int = 0, multiprocessors: int = 132) -> Iterator[None]:
    """Makes this thread's calls on host arrays run the kernels that an H100 would run, under a model that checks them.

    `seed` decides the order in which threads run and copies land. Fewer `multiprocessors` give each block of a
    persistent kernel more tiles.
    """
    token = active.set(Simulation(integer("seed", seed, 0), integer("multiprocessors", multiprocessors, 2, 1024)))
    try:
        yield
    finally:
        active.reset(token)


def error_for(report: bytes) -> SimulationError:
    """Returns the error for a report of the native simulator, with the line of source that it names first."""
    text = report.decode(errors="replace")
    place = re.match(r"(.*?):(\d+): ", text)
    source = linecache.getline(place[1], int(place[2])).strip() if place else ""
    return SimulationError(f"{text}\n    {source}" if source else text)
