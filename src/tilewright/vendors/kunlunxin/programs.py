# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The Triton functions of `fill.py`. They only write. `sizes` and `strides` are None for a contiguous array.

Triton reads a parameter's annotation as its type in the binary, so most parameters have none.
"""

import triton
import triton.language as tl


@triton.jit
def zero(out, count, block, sizes, strides, TILE: tl.constexpr):
    _write_block(out, tl.full((), 0, out.dtype.element_ty), count, block, sizes, strides, TILE)


@triton.jit
def fill(out, value, count, block, sizes, strides, TILE: tl.constexpr):
    _write_block(out, _converted(value, out.dtype.element_ty), count, block, sizes, strides, TILE)


@triton.jit
def fill_from_float64(out, value: tl.float64, count, block, sizes, strides, TILE: tl.constexpr):
    _write_block(out, value.to(out.dtype.element_ty), count, block, sizes, strides, TILE)


@triton.jit
def _converted(value, DTYPE: tl.constexpr):
    if tl.bfloat16 == DTYPE:  # The interpreter's own conversion does not round to nearest.
        wide = value.to(tl.float32)
        bits = wide.to(tl.int32, bitcast=True).to(tl.int64)
        rounded = tl.where(wide != wide, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        result = rounded.to(tl.int16).to(tl.bfloat16, bitcast=True)
    elif tl.float16 == DTYPE:
        result = value.to(tl.float32).to(tl.float16)
    else:
        result = value.to(DTYPE)
    return result


@triton.jit
def _write_block(out, value, count, block, sizes, strides, TILE: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * block  # The last blocks of a large array start beyond 32 bits.
    end = tl.minimum(start + block, count)
    while start < end:  # Under NumPy 2.4, the interpreter has no range with run-time bounds.
        index = start + tl.arange(0, TILE)
        offset = index
        if sizes is not None:
            rest, offset = index, index * 0
            for axis in tl.static_range(len(sizes) - 1, 0, -1):
                offset += rest % sizes[axis] * strides[axis]
                rest //= sizes[axis]
            offset += rest * strides[0]
        tl.store(out + offset, value, mask=index < end)
        start += TILE
