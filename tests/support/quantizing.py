"""Quantizing and dequantizing in PyTorch's own arithmetic, and guarded outputs."""

import torch
import torch.nn.functional as F

import tilewright as tw

from support.matmuls import assert_equal, exact

LIMITS = {"float8_e4m3fn": 448, "float8_e5m2": 57344, "int8": 127, "int4": 7}


def storage(fmt):
    return getattr(torch, fmt.storage.name)


def _steps(fmt, shape):
    return [max(size, 1) if step == -1 else step for step, size in zip(fmt.block, shape[-2:], strict=True)]


def largest(x, fmt):
    """Of each block, and at least 0."""
    if fmt.block is None:
        return F.pad(x.flatten(), (0, 1)).amax()
    if x.ndim == 1:
        return largest(x[None], fmt)[0]
    (rows, columns), (*batch, down, across) = _steps(fmt, x.shape), fmt.scales_shape(x.shape)
    padded = F.pad(x, (0, across * columns - x.shape[-1], 0, down * rows - x.shape[-2]))
    return padded.reshape(*batch, down, rows, across, columns).amax((-3, -1)).clamp(min=0)


def spread(each, fmt, shape):
    """A value of each block, for each element."""
    if fmt.block is None:
        return each.reshape(()).expand(shape)
    if len(shape) == 1:
        return spread(each[None], fmt, (1, *shape))[0]
    rows, columns = _steps(fmt, shape)
    return each.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., : shape[-2], : shape[-1]]


def numbers(q):
    """The values, one for each element, in float64."""
    values, axis = q.values.cpu(), q.format.packed_axis
    if q.format.dtype != "int4":
        return exact(values)
    nibbles = torch.stack([values % 16, values // 16], axis).flatten(axis - 1, axis).narrow(axis, 0, q.shape[axis])
    return exact(nibbles) - 16 * (nibbles > 7) * (not q.format.zero_points)


def dequantized(q):
    zeros = 0 if q.zero_points is None else spread(exact(q.zero_points), q.format, q.shape)
    return (numbers(q) - zeros) * spread(exact(q.scales), q.format, q.shape)


def assert_quantizes(q, x):
    """`q` has the very scales, zero points and values that the manual gives for `x`."""
    fmt, x = q.format, x.cpu().float()
    assert q.shape == x.shape
    reach = largest(x, fmt) + largest(-x, fmt) if fmt.zero_points else largest(x.abs(), fmt)
    scales = torch.where(reach == 0, 1, exact(reach) / (15 if fmt.zero_points else LIMITS[fmt.dtype])).float()
    assert_equal(q.scales.reshape(scales.shape), scales)
    inverse = spread(1 / scales, fmt, x.shape)
    expected = (x * inverse).to(storage(fmt)) if fmt.storage.is_float else (exact(x) * exact(inverse)).round()
    if fmt.zero_points:
        zeros = (exact(largest(-x, fmt)) * exact(1 / scales)).round()
        assert_equal(q.zero_points.reshape(zeros.shape), zeros)
        expected = (expected + spread(zeros, fmt, x.shape)).clamp(0, 15)
    assert_equal(numbers(q), exact(expected))


def assert_stands_for(q, expected, slack=1e-5):
    """The scales are those of `expected`, and each element is within half a step of its format."""
    fmt, expected = q.format, exact(expected)
    reach = largest(expected, fmt) + largest(-expected, fmt) if fmt.zero_points else largest(expected.abs(), fmt)
    scales = torch.where(reach == 0, 1, reach / (15 if fmt.zero_points else LIMITS[fmt.dtype]))
    torch.testing.assert_close(exact(q.scales).reshape(scales.shape), scales, rtol=slack, atol=0)
    scales = spread(exact(q.scales), fmt, q.shape)
    if fmt.storage.is_float:
        kind = torch.finfo(storage(fmt))
        step = kind.eps * torch.maximum(expected.abs(), kind.tiny * scales)
    else:
        step = scales
    assert ((dequantized(q) - expected).abs() <= step / 2 + 1e-5 * spread(reach, fmt, q.shape)).all()


def guarded(kind, fmt, shape, layout="dense", scale_dtype=torch.float32):
    """A `Quantized` to write to, whose arrays lie among guards."""
    blocks = fmt.scales_shape(shape)
    values = kind.out(*fmt.values_shape(shape), layout=layout, dtype=torch.int8).view(storage(fmt))
    zeros = kind.out(*blocks, layout=layout, dtype=torch.int8).view(torch.uint8) if fmt.zero_points else None
    scales = kind.out(*blocks, layout=layout, dtype=scale_dtype)
    return tw.Quantized(values, scales, fmt, zero_points=zeros, dtype=kind.dtype, shape=tuple(shape))


def assert_guards_stand(*arrays):
    """Nothing has changed around arrays of `Kind.out`."""
    for x in (x for x in arrays if x is not None):
        x = x.view(torch.int8) if x.itemsize == 1 else x
        whole = x.as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0).clone()
        whole.as_strided(x.shape, x.stride(), x.storage_offset()).fill_(whole[0])
        assert (whole == whole[0]).all(), "memory around an output has changed"
