"""Quantized weights whose products with small integers are exact, and the values that they stand for."""

from typing import Any, NamedTuple

import torch

import tilewright as tw
from tilewright.kernels.gemm.configs.scaled import WEIGHTS_CONFIGS

from support.matmuls import Kind, exact, generator

NAMES = [config.name for config in WEIGHTS_CONFIGS]


class Coded(NamedTuple):
    """A format of weights, and the dtype of the activations."""

    dtype: str = "int4"
    block: Any = (1, 128)
    zero_points: bool = False
    activations: str = "bfloat16"

    @property
    def format(self):
        return tw.QuantFormat(self.dtype, self.block, zero_points=self.zero_points)

    def kind(self, device):
        return Kind(device, getattr(torch, self.activations))

    def __str__(self):
        block = "x".join(map(str, self.block or ["one"])).replace("-1", "all")
        return "-".join([self.dtype, block, *["zero_points"] * self.zero_points, self.activations])

    def weights(self, device, *shape, layout="dense", scales_dtype=torch.float32):
        """A `Quantized` of random codes, with its float64 values. `layout` is that of the scales and zero points."""
        fmt, kind = self.format, Kind(device)
        low, high = (-128, 128) if self.dtype == "int8" else (0, 16) if self.zero_points else (-8, 8)
        real = torch.randint(low, high, shape, generator=generator())
        if self.dtype == "int4":
            halves = torch.nn.functional.pad(real & 15, (0, shape[-1] % 2), value=5)
            codes = (halves[..., ::2] | halves[..., 1::2] << 4).to(torch.uint8)
        else:
            codes = real.to(getattr(torch, self.dtype))
        values = kind.integers(*codes.shape, layout="pitched", dtype=codes.dtype).copy_(codes)

        def of_blocks(x, dtype):
            """In the layout, and with one for each element."""
            spread = exact(x)
            for axis, step in zip((-2, -1), self.block or (-1, -1), strict=True):
                spread = spread if step == -1 else spread.repeat_interleave(step, axis).narrow(axis, 0, shape[axis])
            return kind.integers(*x.shape, layout=layout, dtype=dtype).copy_(x), spread

        blocks = fmt.scales_shape(shape) or (1,)
        scales, factors = of_blocks(2 ** torch.randint(0, 3, blocks, generator=generator()) / 2, scales_dtype)
        zeros, shifts = None, 0
        if self.zero_points:
            zeros, shifts = of_blocks(torch.randint(0, 16, blocks, generator=generator()), torch.uint8)
        q = tw.Quantized(values, scales, fmt, zero_points=zeros, dtype=self.activations, shape=shape)
        return q, (exact(real) - shifts) * factors

    def stand_ins(self, m, n, k, **keywords):
        """The arguments of a linear layer, without memory."""
        fmt, spec = self.format, tw.ArraySpec
        blocks = fmt.scales_shape((n, k))
        zeros = spec(blocks, "uint8") if self.zero_points else None
        q = tw.Quantized(spec(fmt.values_shape((n, k)), fmt.storage), spec(blocks, "float32"), fmt, zero_points=zeros)
        columns = n // 2 if keywords.get("activation") == "swiglu" else n
        return tw.GemmArguments(spec((m, k), self.activations), q.mT, spec((m, columns), self.activations), **keywords)
