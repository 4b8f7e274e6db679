"""Quantized operands of small integers and powers of two, whose products are exact in float32."""

import torch
import torch.nn.functional as F

import tilewright as tw

from support.matmuls import Kind, assert_wrote, exact, generator
from support.quantizing import dequantized, storage

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
FINE, COARSE = tw.QuantFormat(E4M3, (1, 128)), tw.QuantFormat(E4M3, (128, 128))
ROWS, ONE = tw.QuantFormat(E4M3, (1, -1)), tw.QuantFormat(E4M3)
INT8_ROWS = tw.QuantFormat("int8", (1, -1))

# The formats of x and of the weight.
PAIRS = {
    "blocks": (FINE, COARSE),
    "rows": (ROWS, ROWS),
    "fine": (FINE, FINE),
    "int8": (INT8_ROWS, tw.QuantFormat("int8")),
    "int8_blocks": (tw.QuantFormat("int8", (128, 128)), tw.QuantFormat("int8", (1, 128))),
    "groups": (tw.QuantFormat(E5M2, (1, 32)), tw.QuantFormat(E4M3, (32, 64))),
    "half_scaled": (ONE, tw.QuantFormat(E4M3, (128, -1))),
}


def operand(device, fmt, *shape, layout="dense", scale_dtype=torch.float32):
    """A `Quantized`, or a plain array if `fmt` is a dtype. Its scales lie among NaNs, and have the same layout."""
    kind = Kind(device, fmt if isinstance(fmt, torch.dtype) else scale_dtype)
    if isinstance(fmt, torch.dtype):
        return kind.integers(*shape, layout=layout)
    blocks, zeros = fmt.scales_shape(shape), None
    scales = kind.integers(*blocks, layout=layout if len(blocks) > 1 else "dense")
    scales.copy_(2.0 ** torch.randint(-1, 2, blocks, generator=generator()))
    if fmt.dtype != "int4":
        return tw.Quantized(kind.integers(*shape, layout=layout, dtype=storage(fmt)), scales, fmt)
    values = kind.integers(*fmt.values_shape(shape), layout=layout, dtype=torch.uint8)
    values.copy_(torch.randint(256, values.shape, generator=generator()))  # an unused half byte too
    if fmt.zero_points:
        zeros = torch.randint(16, blocks, generator=generator(), dtype=torch.uint8).to(device)
    return tw.Quantized(values, scales, fmt, zero_points=zeros, shape=shape)


def pair(device, name, m, n, k):
    """x and a weight."""
    return operand(device, PAIRS[name][0], m, k), operand(device, PAIRS[name][1], n, k)


def imagined(fmt, *shape):
    return tw.Quantized(tw.ArraySpec(shape, fmt.storage), tw.ArraySpec(fmt.scales_shape(shape), "float32"), fmt)


def true(x):
    """What an operand stands for, in float64 on the host."""
    return dequantized(x) if isinstance(x, tw.Quantized) else exact(x)


def swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def check_matmul(device, a, b, dtype=torch.float32, layout="dense", calls=1, **keywords):
    """The product is exact, and nothing around it is written. A second call takes the warm path."""
    expected = true(a) @ true(b)
    for _ in range(calls):
        out = Kind(device, dtype).out(*expected.shape, layout=layout)
        assert tw.matmul(a, b, out=out, **keywords) is out
        assert_wrote(out, expected)
