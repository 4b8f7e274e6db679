"""The config of the single launch, which follows from the heads alone, and how a launch splits the keys."""

from typing import NamedTuple

from tilewright.kernels.common import ceil_div
from tilewright.kernels.rope.heads import HeadsConfig, Treatment
from tilewright.lang.threads import WARP_SIZE

TILE = 16  # A warp takes this many keys at a step, and one mma.sync takes this many columns of a head.
THREADS_PER_HEAD = WARP_SIZE // 2
CLUSTER_SIZES = 8, 4, 1

# Each head size has its warps, their buffers and the most query heads. The buffers take 96 KB, so that the block shares
# a multiprocessor with a matmul.
_BLOCKS = {64: (8, 6, 8), 128: (8, 3, 8), 256: (6, 2, 4)}
_LEAST_ELEMENTS = 1 << 16  # A block must have this much of K to repay the launch that merges clusters.
_LONGEST_PART = 4096  # Only the device knows the lengths, so a longer sequence is split even on a full GPU.
_MOST_WAVES = 16


class FusedConfig(NamedTuple):
    """The query heads that share a head of K are cut into `parts` of `rows`. `q` and `k` say how they are prepared.

    Each of a block's `warps` has `buffers`, which hold tiles of K and of V by turns.
    """

    heads: HeadsConfig
    q: Treatment
    k: Treatment
    parts: int
    rows: int
    warps: int
    buffers: int

    @property
    def size(self) -> int:
        return self.heads.size


def fused_config(group: int, heads: HeadsConfig, q: Treatment, k: Treatment) -> FusedConfig | None:
    """Returns None for heads that the kernel cannot take. `heads` is the config for a launch of their own."""
    lanes = heads.size // (2 * THREADS_PER_HEAD)
    if heads.size not in _BLOCKS or heads.pairs % lanes:
        return None
    warps, buffers, most_rows = _BLOCKS[heads.size]
    heads = heads._replace(lanes=lanes, threads_per_head=THREADS_PER_HEAD, threads=warps * WARP_SIZE)
    parts = ceil_div(group, most_rows)
    return FusedConfig(heads, q, k, parts, ceil_div(group, parts), warps, buffers)


def split_keys(work: int, capacity: int, size: int, units: int) -> tuple[int, int]:
    """Returns the blocks in a cluster, and the clusters that share the keys, where `work` clusters would do."""
    blocks = next((x for x in CLUSTER_SIZES if x * work <= units), 1)
    keys = capacity // blocks
    filling = min(units // (blocks * work), keys * size // _LEAST_ELEMENTS)
    balancing = min(keys // _LONGEST_PART, _MOST_WAVES * units // (blocks * work))
    return blocks, max(filling, balancing, 1)
