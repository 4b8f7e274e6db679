"""A first kernel: the sum of each row. It runs on the GPU if there is one, and on the host otherwise."""

import torch

import tilewright as tw
from tilewright import lang


def warp_sum(x):
    for distance in (16, 8, 4, 2, 1):  # the bounds are constant, so Python runs this loop while tracing
        x += lang.shuffle_xor(x, distance)
    return x


@tw.kernel
def row_sums(scale: float, x: lang.Tensor, out: lang.Tensor) -> None:
    row, total = lang.block_index(), 0.0
    for column in range(lang.thread_index(), x.shape[1], lang.block_size()):  # run-time bounds make a real loop
        total += x[row, column]
    total = warp_sum(total)
    if lang.thread_index() == 0:
        out[row] = scale * total


device = "cuda" if torch.cuda.is_available() else "cpu"
x, out = torch.randn(100, 1000, device=device), torch.empty(100, device=device)
row_sums.launch(0.5, x, out, grid=100, block=32)
torch.testing.assert_close(out, 0.5 * x.sum(1), rtol=1e-4, atol=1e-4)
print(f"The row sums on {device} are right.")
