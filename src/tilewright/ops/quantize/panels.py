"""Dequantizes a `Quantized` a panel at a time, so that the temporary array stays small."""

import math
from typing import Any

from tilewright.arrays.dtypes import DType, float32, uint32
from tilewright.arrays.frameworks.base import Framework
from tilewright.arrays.quant_format import WHOLE
from tilewright.arrays.quantized import Quantized, assemble
from tilewright.lang.math import clamp, isfinite
from tilewright.lang.values import where
from tilewright.ops.arrays import Array
from tilewright.ops.pointwise.elementwise import elementwise
from tilewright.ops.rows.reductions import amax

PANEL_BYTES = 256 << 20
_GRAIN = 512  # A matmul with a narrower result would be bound by reading its other operand again for each panel.

# These take a format's largest value to at most 2 ** 14, and so its product with a scale below 2 to at most 2 ** 15.
_HEADROOM = {"int4": 2.0**10, "int8": 2.0**7, "float8_e4m3fn": 2.0**5, "float8_e5m2": 2.0**-2}
_EXPONENT_BITS, _EXTREME = 0x7F800000, 2.0**100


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


def fitted_to_float16(framework: Framework, q: Quantized) -> tuple[Quantized, Array]:
    """Returns `q` divided by a power of two, which brings its largest block to the top of float16's range, and that."""
    scales = framework.empty(tuple(q.scales.shape), float32, q.scales)
    factor = amax(_factors(q.scales, _HEADROOM[q.format.dtype], out=scales))
    _divided(q.scales, factor, out=scales)
    return assemble(q.values, scales, q.zero_points, q.format, q.shape, q.dtype), factor


@elementwise
def _factors(scale: Any, headroom: Any) -> Any:
    """Returns the power of two that suits one block."""
    power = (scale.to(float32).bitcast(uint32) & _EXPONENT_BITS).bitcast(float32)
    return clamp(where(isfinite(power), power, 0), 1 / _EXTREME, _EXTREME) / headroom


@elementwise
def _divided(scale: Any, factor: Any) -> Any:
    return scale.to(float32) / factor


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
