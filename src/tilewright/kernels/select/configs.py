"""How threads share a row."""

from typing import NamedTuple

from tilewright.arrays.dtypes import DType
from tilewright.catalog.machine import Machine
from tilewright.lang.parameters import VECTOR_BYTES
from tilewright.lang.threads import HOPPER, WARP_SIZE
from tilewright.targets.cpu import CPU

_VECTORS_PER_LINE = 2  # With one, a pass waits on the latency of its instructions.
_LEAST_BINS, _MOST_BINS = 256, 512
_HOST_LIST = 1 << 13
_HOST_LANES = 4  # Longer lines take the host's compiler several times as long.

_SHORT_HELD = 4
_LONG_THREADS, _LONG_HELD = 512, (5, 10)  # With 5 lines for each thread, two blocks fit on a multiprocessor.
# A cluster lies within one GPC, so clusters of each size may leave this many multiprocessors unused.
_UNUSED_UNITS = {8: 20, 4: 20, 2: 4}
_LEAST_UNITS = 100  # A small simulated GPU makes the choices of a real one.


class SelectConfig(NamedTuple):
    """A cluster takes one row. Each warp has a contiguous span of it, and each thread a line at every step."""

    threads: int
    cluster: int
    held: int  # Shared memory holds this many lines of each thread. With 0, each pass reads the row again.
    lanes: int

    @property
    def warp_size(self) -> int:
        return min(self.threads, WARP_SIZE)

    @property
    def warps(self) -> int:
        """A block has this many warps."""
        return self.threads // self.warp_size

    @property
    def vector(self) -> int:
        """One access moves this many of a line's lanes."""
        return self.lanes if self.threads == 1 else self.lanes // _VECTORS_PER_LINE

    @property
    def elements_per_step(self) -> int:
        return self.threads * self.cluster * self.lanes

    @property
    def blocks_per_sm(self) -> int:
        """Each thread then has 64 registers."""
        return min(1024 // self.threads, 16)

    @property
    def bins(self) -> int:
        """A histogram has this many bins."""
        return min(max(self.threads, _LEAST_BINS), _MOST_BINS)

    @property
    def list_size(self) -> int:
        """A block has room for this many candidates."""
        return _HOST_LIST if self.threads == 1 else self.threads * self.lanes


def config_for(machine: Machine, dtype: DType, rows: int, size: int) -> SelectConfig:
    """Chooses the config for rows of `size` elements of `dtype`, which are held in at least 32 bits.

    A long row gets the largest cluster under which every block has a multiprocessor to itself.
    """
    if machine.target is CPU:
        return SelectConfig(1, 1, 0, _HOST_LANES)
    lanes, units = _VECTORS_PER_LINE * VECTOR_BYTES // max(dtype.itemsize, 4), max(machine.units, _LEAST_UNITS)
    configs, cluster = [SelectConfig(threads, 1, _SHORT_HELD, lanes) for threads in (WARP_SIZE, 256)], 1
    if (machine.target.capability or HOPPER) >= HOPPER:
        cluster = next((x for x, unused in _UNUSED_UNITS.items() if rows * x + unused <= units), 1)
        configs += [SelectConfig(_LONG_THREADS, cluster, held, lanes) for held in _LONG_HELD[: 2 if cluster > 1 else 1]]
    unheld = SelectConfig(_LONG_THREADS, cluster, 0, lanes)
    return next((x for x in configs if size <= x.held * x.elements_per_step), unheld)
