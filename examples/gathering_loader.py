"""`x[rows] @ w.T` with no gathered copy: a reader of one's own finds each row through an index array.

With no GPU, the same kernel runs in the simulator.
"""

import torch

import tilewright as tw
from tilewright.kernels import gemm


class GatheringReader(gemm.StridedReader):
    """Row i is row `rows[i]` of the tensor, or zeros if there is no such row."""

    def __init__(self, tensor, rows):
        super().__init__(tensor)
        self.rows, self.outer = rows, rows.shape[0]

    def locate(self, batch, outer, k):
        row = self.rows.load(outer, mask=outer < self.outer, other=-1)
        return super().locate(batch, tw.math.where(row < 0, self.tensor.shape[0], row), k)


loads = gemm.AsyncCyclic(precompute_job=True)  # each index is read once per output tile, not at each step
composition = gemm.Composition((64, 64, 64), loads, loads, gemm.Multistage(3), gemm.MmaTile((2, 2)))


@tw.kernel
def gathered_linear(x, rows, w, out):
    composition.multiply(GatheringReader(x, rows), gemm.StridedReader(w), out)


device = "cuda" if torch.cuda.is_available() else "cpu"
x, w = (torch.randint(-2, 3, (n, 200), device=device).half() for n in (500, 72))
rows = torch.randint(-1, 500, (150,), dtype=torch.int32, device=device)
rows[7] = -1
out = x.new_empty(150, 72)
with tw.simulate():  # this leaves arrays on a GPU alone
    gathered_linear.launch(x, rows, w, out, grid=composition.grid(150, 72), block=composition.threads)
assert torch.equal(out.float(), (x[rows] * (rows[:, None] >= 0)).float() @ w.float().T)
print("The gathered matmul is right.")
