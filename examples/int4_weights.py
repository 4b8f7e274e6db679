"""float16 activations times int4 weights, with a scale for each group of 128 along K.

`tw.linear` takes such weights as they are. This shows how to give a tile a format of your own: the weights stay packed
in shared memory, and a stage reader unpacks them into the tensor cores' registers. With no GPU, the same kernel runs in
the simulator.
"""

import torch

import tilewright as tw
from tilewright import lang
from tilewright.kernels import gemm

GROUP = 128


class Int4Reader(gemm.StageReader):
    """A byte holds two neighbors along K, the first in its low half, in two's complement."""

    packing = 2

    def dtype(self, stored):
        return lang.float16

    def fragment(self, stage, buffer, outer, k):
        byte = stage.read(buffer, outer, k // 2).to(lang.int32) ^ 0x88  # this adds 8 to each value
        return lang.line([(byte & 15) - 8, (byte >> 4) - 8], lang.float16)

    def fragments(self, stage, buffer, outer, k, is_b):
        row, pair = divmod(lang.lane_index(), 4)
        corners = [(0, 0), (0, 8), (8, 0), (8, 8)] if is_b else [(0, 0), (8, 0), (0, 8), (8, 8)]
        return [self.fragment(stage, buffer, outer + down + row, k + along + 2 * pair) for down, along in corners]


composition = gemm.Composition(
    (32, 64, GROUP),
    gemm.AsyncCyclic(),
    gemm.AsyncCyclic(),
    gemm.Multistage(3),
    gemm.MmaTile((1, 4), b=Int4Reader()),
    accumulator=gemm.ScaledAccumulator,
)


@tw.kernel
def int4_linear(x, packed, scales, out):
    w_scales = gemm.Scales(scales, (1, GROUP))
    composition.multiply(gemm.StridedReader(x), gemm.StridedReader(packed), out, scales=(None, w_scales))


m, n, k = 40, 100, 4 * GROUP + 32
x, w = torch.randint(-2, 3, (m, k)).half(), torch.randint(-8, 8, (n, k))
scales = (2 ** torch.randint(0, 4, (n, (k + GROUP - 1) // GROUP)) / 4).half()
packed = (w[:, ::2] & 15 | (w[:, 1::2] & 15) << 4).to(torch.uint8)
expected = x.float() @ (w * scales.repeat_interleave(GROUP, 1)[:, :k]).float().T

device = "cuda" if torch.cuda.is_available() else "cpu"
out = torch.empty(m, n, device=device)
with tw.simulate():  # this leaves arrays on a GPU alone
    x, packed, scales = (array.to(device) for array in (x, packed, scales))
    int4_linear.launch(x, packed, scales, out, grid=composition.grid(m, n), block=composition.threads)
    built_in = tw.linear(x, tw.Quantized(packed, scales, tw.QuantFormat("int4", (1, GROUP))), out_dtype="float32")
assert torch.equal(out.cpu(), expected) and torch.equal(built_in, out)
print("The matmul with int4 weights is right.")
