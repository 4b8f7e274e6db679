"""`a @ b.T` from Hopper's own instructions, with none of the matmul components.

One thread keeps a ring of stages full through TMA, while a warpgroup multiplies them with wgmma. With no Hopper GPU,
the same kernel runs in the simulator, which reports a missing wait or fence.
"""

import torch

import tilewright as tw
from tilewright import lang

M, N, K = 64, 128, 64  # this is the tile of a stage; a row of K is 128 bytes, the span of the swizzle
STAGES, CONSUMERS = 4, 128
DEPTH = 16  # one wgmma covers this much of K


def descriptor(tile, k):
    """Describes a swizzled tile from column `k` on. Groups of eight rows are 1,024 bytes apart."""
    return lang.wgmma_descriptor(tile.at(0, k), leading_bytes=16, stride_bytes=8 * 128, swizzle="128B")


@tw.kernel
def matmul(a: lang.TensorMap, b: lang.TensorMap, out: lang.Tensor) -> None:
    a_tiles, b_tiles = (lang.shared(x.dtype, (STAGES, *x.box_dim), alignment=1024) for x in (a, b))
    full, empty = lang.mbarriers(STAGES), lang.mbarriers(STAGES)
    top, left, steps = lang.block_index(0) * M, lang.block_index(1) * N, (a.shape[1] + K - 1) // K
    if lang.thread_index() == 0:
        for stage in range(STAGES):
            full[stage].init(1)
            empty[stage].init(CONSUMERS)
        lang.fence_mbarrier_init()
    lang.sync_block()

    if lang.thread_index() == CONSUMERS:
        for step in range(steps):
            stage, phase = step % STAGES, step // STAGES % 2
            empty[stage].wait(phase ^ 1)  # this passes at once the first time around the ring
            full[stage].arrive_expecting(a.transfer_bytes + b.transfer_bytes)
            lang.tma_load(a_tiles[stage], a, (top, step * K), full[stage])
            lang.tma_load(b_tiles[stage], b, (left, step * K), full[stage])
    elif lang.thread_index() < CONSUMERS:
        acc = lang.registers(lang.float32, N // 2, fill=0)
        for step in range(steps):
            stage, phase = step % STAGES, step // STAGES % 2
            full[stage].wait(phase)
            lang.wgmma_fence()
            for k in range(0, K, DEPTH):
                lang.wgmma(acc, descriptor(a_tiles[stage], k), descriptor(b_tiles[stage], k), a.dtype)
            lang.wgmma_commit()
            lang.wgmma_wait(0, acc)
            empty[stage].arrive()
        store(acc, out, top, left)


def store(acc, out, top, left):
    """Stores the tile. A warp has 16 rows. Per 8 columns, a thread has a pair in one row and a pair 8 rows below."""
    group, pair = divmod(lang.lane_index(), 4)
    for i in range(N // 2):
        row = top + lang.warp_index() * 16 + group + i // 2 % 2 * 8
        column = left + i // 4 * 8 + pair * 2 + i % 2
        out.store((row, column), acc[i], mask=row < out.shape[0] and column < out.shape[1])


if __name__ == "__main__":
    on_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    a, b = (torch.randint(-3, 4, (rows, 712), device="cuda" if on_hopper else "cpu").half() for rows in (100, 200))
    out = torch.empty(100, 200, device=a.device)
    maps = tw.tensor_map(a, (M, K), swizzle="128B"), tw.tensor_map(b, (N, K), swizzle="128B")
    with tw.simulate():  # this leaves arrays on a GPU alone
        matmul.launch(*maps, out, grid=(2, 2), block=CONSUMERS + 32)
    assert torch.equal(out, a.float() @ b.float().T)
    print(f"The matmul {'on the GPU' if on_hopper else 'in the simulator'} is right.")
