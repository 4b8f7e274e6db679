"""A transpose through TMA. The swizzle lets a warp read down a column of shared memory with few bank conflicts.

With no Hopper GPU, the same kernel runs in the simulator.
"""

import torch

import tilewright as tw
from tilewright import lang

TILE = 32  # a row of float32 is then 128 bytes, the span of the swizzle


def swizzled(row, column):
    """The 128-byte swizzle swaps the 16-byte chunks of a row, in a pattern that repeats every eight rows."""
    return row, (column // 4 ^ row % 8) * 4 + column % 4


@tw.kernel
def transpose(source: lang.TensorMap, target: lang.TensorMap) -> None:
    incoming = lang.shared(source.dtype, (TILE, TILE), alignment=1024)
    outgoing = lang.shared(source.dtype, (TILE, TILE), alignment=1024)
    arrived, thread = lang.mbarriers(1)[0], lang.thread_index()
    top, left = lang.block_index(0) * TILE, lang.block_index(1) * TILE
    if thread == 0:
        arrived.init(1)
        lang.fence_mbarrier_init()
        arrived.arrive_expecting(source.transfer_bytes)
        lang.tma_load(incoming, source, (top, left), arrived)  # what lies outside the array arrives as zeros
    lang.sync_block()
    arrived.wait(0)

    for column in range(TILE):
        outgoing[swizzled(column, thread)] = incoming[swizzled(thread, column)]

    lang.fence_proxy_async()  # take this out, and the simulator says what is missing
    lang.sync_block()
    if thread == 0:
        lang.tma_store(target, (left, top), outgoing)
        lang.tma_store_commit()
        lang.tma_store_wait()


on_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
x = torch.randn(100, 72, device="cuda" if on_hopper else "cpu")
y = x.new_empty(72, 100)
maps = [tw.tensor_map(array, (TILE, TILE), swizzle="128B") for array in (x, y)]
with tw.simulate():  # this leaves arrays on a GPU alone
    transpose.launch(*maps, grid=(4, 3), block=TILE)
assert torch.equal(y, x.T)
print(f"{maps[0]} was transposed {'on the GPU' if on_hopper else 'in the simulator'}.")
