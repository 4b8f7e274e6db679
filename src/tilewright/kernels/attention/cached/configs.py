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

_SATURATING_BLOCKS = 72  # A multiprocessor reads 66 GB/s, so about this many reach an H200's bandwidth.
_MERGE_BYTES = 144 << 10  # The launch that merges clusters takes as long as one block does to read these.
_LEAST_GAIN = 1 / 9  # Lone blocks spread over the GPU more evenly than clusters do, and so gain at least this.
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
    if blocks > 1:
        gain = max(1 - blocks * work / _SATURATING_BLOCKS, _LEAST_GAIN)
        is_long = 4 * size * capacity // blocks * gain >= _MERGE_BYTES
        return (1, max(units // work, CLUSTER_SIZES[0])) if is_long else (blocks, 1)
    has_thin_wave = 0 < work % units < _SATURATING_BLOCKS and capacity > _LONGEST_PART // 2
    least = max(units // work, 2) if has_thin_wave else 1
    return 1, max(min(capacity // _LONGEST_PART, _MOST_WAVES * units // work), least)
