"""Dequantizes a `Quantized` a panel at a time, so that the temporary array stays small."""

import math

from tilewright.arrays.dtypes import DType
from tilewright.arrays.frameworks.base import Framework
from tilewright.arrays.quant_format import WHOLE
from tilewright.arrays.quantized import Quantized, assemble
from tilewright.ops.arrays import Array

PANEL_BYTES = 256 << 20
_GRAIN = 512  # A matmul with a narrower result would be bound by reading its other operand again for each panel.


def panels(q: Quantized, axis: int, dtype: DType) -> list[range]:
    """Cuts `axis`, -1 or -2, into about equal ranges of whole blocks. Each takes `PANEL_BYTES` in `dtype` at most.

    A range is longer only where the least one would be.
    """
    size, nbytes = q.shape[axis], math.prod(q.shape) * dtype.itemsize
    if nbytes <= PANEL_BYTES:
        return [range(size)]
    grain = math.lcm(_GRAIN, _block(q, axis) or 1)
    count = math.ceil(size / (max(PANEL_BYTES * size // nbytes // grain, 1) * grain))
    step = math.ceil(size / (count * grain)) * grain
    return [range(start, min(start + step, size)) for start in range(0, size, step)]


def dequantized(framework: Framework, q: Quantized, axis: int, panel: range, dtype: DType) -> Array:
    """Returns one of the `panels` as a new array, which lies in memory as the values do."""
    if len(panel) != q.shape[axis]:
        q = _narrowed(q, axis, panel)
    if q.ndim > 1 and framework.strides(q.values)[-1] != 1:
        return q.mT.dequantize(out_dtype=dtype).mT
    return q.dequantize(out_dtype=dtype)


def along(x: Array, axis: int, panel: range, step: int = 1) -> Array:
    """Returns the view that covers a panel, if each element of `x` stands for `step` of them."""
    return x[(..., slice(panel.start // step, math.ceil(panel.stop / step)), *[slice(None)] * (-1 - axis))]


def resized(shape: tuple[int, ...], axis: int, panel: range) -> tuple[int, ...]:
    """Returns the shape of a panel."""
    return *shape[:axis], len(panel), *shape[len(shape) + axis + 1 :]


def _narrowed(q: Quantized, axis: int, panel: range) -> Quantized:
    fmt, block = q.format, _block(q, axis)
    values = along(q.values, axis, panel, 2 if fmt.dtype == "int4" and fmt.packed_axis == axis else 1)
    scales, zeros = (x if x is None or not block else along(x, axis, panel, block) for x in (q.scales, q.zero_points))
    return assemble(values, scales, zeros, fmt, resized(q.shape, axis, panel), q.dtype)


def _block(q: Quantized, axis: int) -> int | None:
    """Returns the length of a block along an axis, or None if all of the axis shares its scales."""
    return None if q.format.block is None or q.format.block[axis] == WHOLE else q.format.block[axis]
