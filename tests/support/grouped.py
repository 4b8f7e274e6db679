"""Data and references for the tests of grouped matmuls."""

import torch

import tilewright as tw

from support.matmuls import exact

# Among the sizes are 0, 1, odd and even numbers of tiles, and halves of tiles. Some rows are left after the last end.
ENDS = [0, 300, 300, 301, 317, 573, 636, 636]
M, N, K = 660, 520, 72

FP8_ROWS, FP8_BLOCKS = (tw.QuantFormat("float8_e4m3fn", block=(rows, 128)) for rows in (1, 128))


def ends_on(device, ends=ENDS, dtype=torch.int32):
    return torch.tensor(ends, dtype=dtype, device=device)


def spans(ends, rows):
    """Each group's rows, as the manual has them for any ends."""
    start = 0
    for end in ends.tolist():
        end = min(max(end, start), rows)
        yield slice(start, end)
        start = end


def reference(x, w, ends, bias=None, finish=lambda sums, group, rows: sums):
    """In float64. `finish` stands for the activation and the epilogue."""
    x, w, parts = exact(x), exact(w), []
    bias = torch.zeros(len(w), 1) if bias is None else exact(bias)
    for group, rows in enumerate(spans(ends, len(x))):
        parts.append(finish(x[rows] @ w[group] + bias[group], group, rows))
    result = torch.cat(parts)
    return torch.nn.functional.pad(result, (0, 0, 0, len(x) - len(result)))


def swiglu(sums, *_):
    gate, up = sums.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def operands(kind, ends=ENDS, m=M, n=N, k=K, layout="transposed"):
    """Small integers for x and w, and the ends."""
    return kind.integers(m, k), kind.integers(len(ends), k, n, layout=layout), ends_on(kind.device, ends)


def scaled(kind, fmt, *shape):
    """A `Quantized` of small integers under scales that are powers of two, and the float64 array it stands for."""
    values = kind.integers(*shape, dtype=torch.float32).to(getattr(torch, fmt.dtype))
    scales = 2.0 ** (kind.integers(*fmt.scales_shape(shape), dtype=torch.int32) // 2)
    rows, columns = (size if step == -1 else step for size, step in zip(shape[-2:], fmt.block, strict=True))
    spread = exact(scales).repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., : shape[-2], : shape[-1]]
    return tw.Quantized(values, scales, fmt), exact(values) * spread


def outer_reference(a, b, ends):
    """The matmul grouped along K, in float64."""
    a, b = exact(a), exact(b)
    parts = [a[rows].T @ b[rows] for rows in spans(ends, len(a))]
    return torch.stack(parts) if parts else a.new_zeros(0, a.shape[1], b.shape[1])


def by_groups(x, w, ends, bias=0, finish=lambda sums: sums, *arguments):
    """A grouped matmul in PyTorch's operators, for their gradients. `finish` takes a group's part of `arguments`."""
    parts, bias = [], torch.as_tensor(bias, device=x.device).broadcast_to(len(w), w.shape[-1])
    for group, rows in enumerate(spans(ends, len(x))):
        own = [y.expand(len(w), len(x), -1 if y.ndim else 1)[group, rows] for y in arguments]
        parts.append(finish(x[rows] @ w[group] + bias[group], *own))
    result = torch.cat(parts)
    return torch.nn.functional.pad(result, (0, 0, 0, len(x) - len(result)))
