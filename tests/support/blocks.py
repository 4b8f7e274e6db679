"""Random parts of fused blocks, and what they compute in plain PyTorch."""

import torch
import torch.nn.functional as F

from tilewright.torch.blocks.norm import Norm
from tilewright.torch.blocks.projection import Adapter, Linear

ACTIVATIONS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "squared_relu": lambda x: F.relu(x) ** 2,
}


class Maker:
    """Makes leaves whose values are exact in bfloat16, so that makers of several dtypes give the same numbers."""

    def __init__(self, device, dtype):
        self.device, self.dtype, self.leaves = device, dtype, []
        self._generator = torch.Generator().manual_seed(0)

    def constant(self, *shape, scale=1.0):
        return (torch.randn(shape, generator=self._generator) * scale).bfloat16().to(self.device, self.dtype)

    def leaf(self, *shape, scale=1.0):
        self.leaves.append(self.constant(*shape, scale=scale).requires_grad_())
        return self.leaves[-1]

    def norm(self, width, centers=False, offset=0.0):
        return Norm(self.leaf(width), self.leaf(width) if centers else None, 1e-5, centers, offset)

    def linear(self, inputs, outputs, bias=False, rank=0, transposed=False):
        make, scale = self.constant if rank else self.leaf, inputs**-0.5
        weight = make(inputs, outputs, scale=scale).T if transposed else make(outputs, inputs, scale=scale)
        adapters = [Adapter(self.leaf(rank, inputs, scale=scale), self.leaf(outputs, rank), 0.25)] if rank else ()
        return Linear(weight, self.leaf(outputs) if bias else None, adapters)

    def outcome(self, results):
        """Returns the results, and the leaves' gradients for a random weighting of them."""
        loss = sum((x * self.constant(*x.shape)).sum() for x in results)
        return [*(x.detach() for x in results), *(torch.autograd.grad(loss, self.leaves) if self.leaves else ())]


class OnCopy:
    """Makes a stage of a part that may overwrite its input."""

    def __init__(self, part):
        self._part, self.parameters = part, part.parameters

    def forward(self, tape, x):
        return self._part.forward(tape, x.clone())

    def backward(self, tape, *gradients):
        return [self._part.backward(tape, *gradients)]


def normalized(x, norm):
    if norm is None:
        return x
    y = F.layer_norm(x, x.shape[-1:], eps=norm.eps) if norm.centers else F.rms_norm(x, x.shape[-1:], eps=norm.eps)
    y = y if norm.weight is None else y * (norm.offset + norm.weight)
    return y if norm.bias is None else y + norm.bias


def projected(x, linears):
    return torch.cat(
        [
            F.linear(x, w, bias) + sum(x @ a.down.T @ a.up.T * a.scale for a in adapters)
            for w, bias, adapters in linears
        ],
        -1,
    )


def rotated(x, rotary):
    if rotary is None:
        return x
    cos, sin = (t[:, None].repeat(1, 1, 1, rotary.width // t.shape[-1]) for t in rotary[:2])
    a, b, rest = x.split([rotary.width // 2] * 2 + [x.shape[-1] - rotary.width], -1)
    return torch.cat([torch.cat([a, b], -1) * cos + torch.cat([-b, a], -1) * sin, rest], -1)


def assert_as_exact_as_pytorch(build, device, dtype):
    """`build(maker)` returns our results and PyTorch's. Ours may be twice as far from float64 as PyTorch's."""

    def outcome(dtype, side):
        maker = Maker(device, dtype)
        return maker.outcome(build(maker)[side]())

    ours, theirs, exact = outcome(dtype, 0), outcome(dtype, 1), outcome(torch.float64, 1)
    for i, (x, y, z) in enumerate(zip(ours, theirs, exact, strict=True)):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        assert (x - z).norm() <= 2 * (y - z).norm() + torch.finfo(dtype).eps * z.norm(), i
