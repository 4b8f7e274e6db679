"""An FP8 matmul with a scale for each 1 x 128 of the activations and each 128 x 128 of the weights.

TMA brings the values, wgmma multiplies 128 of K at a time, and the accumulator adds each scaled block in float32.
With no Hopper GPU, the same kernel runs in the simulator.
"""

import torch

import tilewright as tw
from tilewright.kernels import gemm

composition = gemm.Composition(
    (128, 128, 128),
    gemm.Tma(),
    gemm.Tma(),
    gemm.Cooperative(stages=4),
    gemm.WgmmaTile(warpgroups=2),
    accumulator=gemm.ScaledAccumulator,
)


@tw.kernel
def scaled_kernel(x, x_scales, w, w_scales, out):
    scales = gemm.Scales(x_scales, (1, 128)), gemm.Scales(w_scales, (128, 128))
    composition.multiply(gemm.TmaReader(x), gemm.TmaReader(w), out, scales=scales)


def scaled_linear(x, x_scales, w, w_scales):
    out = torch.empty(len(x), len(w), device=x.device)
    x, w = composition.tensor_map("a", x), composition.tensor_map("b", w)
    scaled_kernel.launch(x, x_scales, w, w_scales, out, grid=composition.grid(*out.shape), block=composition.threads)
    return out


def quantized(rows, k, block_rows, device):
    """Returns small integers, scales that are powers of two, and the array that they stand for."""
    values = torch.randint(-2, 3, (rows, k), device=device).float()
    scales = torch.randint(0, 4, ((rows + block_rows - 1) // block_rows, (k + 127) // 128))
    scales = (2**scales / 4).to(device)
    spread = scales.repeat_interleave(block_rows, 0).repeat_interleave(128, 1)[:rows, :k]
    return values.to(torch.float8_e4m3fn), scales, (values * spread).double()


if __name__ == "__main__":
    on_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    device = "cuda" if on_hopper else "cpu"
    (*x, true_x), (*w, true_w) = quantized(130, 656, 1, device), quantized(200, 656, 128, device)
    with tw.simulate():  # this leaves arrays on a GPU alone
        assert torch.equal(scaled_linear(*x, *w).double(), true_x @ true_w.T)
    print("The block-scaled matmul is right.")
