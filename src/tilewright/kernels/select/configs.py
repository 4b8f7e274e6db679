"""How threads share a row."""

from typing import NamedTuple

from tilewright.arrays.dtypes import DType
from tilewright.lang.parameters import VECTOR_BYTES
from tilewright.lang.threads import HOPPER, WARP_SIZE
from tilewright.targets.cpu import CPU
from tilewright.targets.target import Target

_VECTORS_PER_LINE = 2  # With one, a pass waits on the latency of its instructions.
_LEAST_BINS, _MOST_BINS = 256, 512
_HOST_LIST = 1 << 13
_HOST_LANES = 4  # Longer lines take the host's compiler several times as long.

# Each of these is the threads of a block, the blocks of a cluster, and the lines that a thread holds. With up to 5
# lines, two blocks of 512 threads fit on a multiprocessor.
_HELD = [(32, 1, 4), (256, 1, 4), (512, 8, 5), (512, 8, 8)]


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


def config_for(target: Target, dtype: DType, size: int, has_few_rows: bool) -> SelectConfig:
    """Chooses the config for rows of `size` elements of `dtype`, which are held in at least 32 bits."""
    if target is CPU:
        return SelectConfig(1, 1, 0, _HOST_LANES)
    lanes = _VECTORS_PER_LINE * VECTOR_BYTES // max(dtype.itemsize, 4)
    wants_cluster = has_few_rows and (target.capability or HOPPER) >= HOPPER
    for shape in _HELD:
        config = SelectConfig(*shape, lanes)
        if size <= config.held * config.elements_per_step and (wants_cluster or config.cluster == 1):
            return config
    return SelectConfig(512, 8 if wants_cluster else 1, 0, lanes)
