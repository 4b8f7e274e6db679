"""The calls that the artifacts of Tilewright's own kernels in `tests/data` were compiled for.

Each takes a `Kind`, and gives the arguments, what their output must become, and the output.
"""

import torch

import tilewright as tw

from support.matmuls import exact, ref_matmul


def dense(kind):
    a, w, bias, out = kind.integers(72, 136), kind.integers(200, 136), kind.integers(200), kind.out(72, 200)
    return (
        tw.GemmArguments(a, w.T, out, bias=bias, epilogue=tw.math.relu),
        (ref_matmul(a, w.T) + exact(bias)).relu(),
        out,
    )


def residual(kind):
    """Its function is known by its bytecode, which is that of Python 3.11 in the files."""
    a, w, more, out = kind.integers(72, 136), kind.integers(200, 136), kind.integers(72, 200), kind.out(72, 200)
    args = tw.GemmArguments(a, w.T, out, epilogue=lambda acc, x: tw.math.relu(acc) * 2 + x, epilogue_args=(more,))
    return args, ref_matmul(a, w.T).relu() * 2 + exact(more), out


def scaled(kind):
    a, w = (kind.integers(rows, 256, dtype=torch.float8_e4m3fn) for rows in (72, 128))
    of_a, of_w, out = kind.integers(72, 2, dtype=torch.float32), torch.full((1, 2), 2.0).to(w.device), kind.out(72, 128)
    x = tw.Quantized(a, of_a, tw.QuantFormat("float8_e4m3fn", (1, 128)))
    weight = tw.Quantized(w.T, of_w.T, tw.QuantFormat("float8_e4m3fn", (128, 128)))
    return tw.GemmArguments(x, weight, out), exact(a) * exact(of_a).repeat_interleave(128, 1) @ exact(w).T * 2, out


def int4(kind):
    a, codes, out = kind.integers(8, 256), kind.integers(128, 256, dtype=torch.int8), kind.out(8, 128)
    packed, scales = (codes[:, ::2] & 15 | codes[:, 1::2] << 4).view(torch.uint8), kind.integers(128, 2)
    weight = tw.Quantized(packed, scales, tw.QuantFormat("int4", (1, 128)))
    return tw.GemmArguments(a, weight.mT, out), ref_matmul(a, (codes * scales.repeat_interleave(128, 1)).T), out


def grouped(kind):
    x, w, out = kind.integers(72, 64), kind.integers(2, 128, 64).mT, kind.out(72, 128)
    ends = torch.tensor([30, 72], dtype=torch.int32, device=kind.device)
    return tw.GroupedArguments(x, w, ends, out), torch.cat([ref_matmul(x[:30], w[0]), ref_matmul(x[30:], w[1])]), out


def conv(kind):
    x, w = kind.integers(2, 6, 6, 64).permute(0, 3, 1, 2), kind.integers(64, 3, 3, 64).permute(0, 3, 1, 2)
    out = kind.out(2, 6, 6, 64).permute(0, 3, 1, 2)
    return tw.ConvArguments(x, w, out, padding=1), torch.conv2d(exact(x), exact(w), padding=1), out


def row_sum(kind):
    x, out = kind.integers(5, 72), kind.out(5)
    return tw.ReductionArguments("sum", x, out, axis=1), exact(x).sum(1), out


def quantize(kind):
    x, out = kind.integers(5, 128), kind.out(5, 128, dtype=torch.int8)
    x[:, 0] = 127  # Every row then has a scale of 1.
    scales = kind.out(5, 1, dtype=torch.float32)
    return tw.QuantizeArguments(x, tw.Quantized(out, scales, tw.QuantFormat("int8", (1, -1)))), exact(x), out


def add(kind):
    a, b, out = kind.integers(5, 72), kind.integers(5, 72), kind.out(5, 72)
    return tw.ElementwiseArguments(a, b, out), exact(a) + exact(b), out


CALLS = {
    "product": dense,
    "residual": residual,
    "scaled": scaled,
    "int4": int4,
    "grouped": grouped,
    "conv": conv,
    "sum": row_sum,
    "quantize": quantize,
    "add": add,
}
