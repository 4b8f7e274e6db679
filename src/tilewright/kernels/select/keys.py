"""A key is an unsigned integer that orders as its element does. All NaNs share the largest, and the zeros share one."""

from typing import Any

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.lang import Value
from tilewright.lang.math import isnan
from tilewright.lang.values import where


def key_dtype(dtype: DType) -> DType:
    return lang.uint64 if dtype.itemsize == 8 else lang.uint32


def key_of(x: Value) -> Any:
    """Returns the key of each lane. It has no more significant bits than the element."""
    if x.dtype.is_float:
        return where(isnan(x), (1 << x.dtype.bits) - 1, key_of_number(x))
    if x.dtype.kind != "int":
        return x.to(key_dtype(x.dtype))
    return x.bitcast(f"uint{x.dtype.bits}").to(key_dtype(x.dtype)) ^ (1 << x.dtype.bits - 1)


def key_of_number(x: Value) -> Any:
    """Works as `key_of`, for a float that is not NaN."""
    bits, sign = x.bitcast(f"uint{x.dtype.bits}").to(key_dtype(x.dtype)), 1 << x.dtype.bits - 1
    return where(bits >= sign, sign - (bits ^ sign), bits ^ sign)


def number_of(key: Value) -> Any:
    """Inverts `key_of_number`, for floats of 32 or 64 bits."""
    sign = 1 << key.dtype.bits - 1
    return where(key >= sign, key ^ sign, (sign - key) ^ sign).bitcast(f"float{key.dtype.bits}")


def bit_length(x: Value) -> Value:
    """Counts the bits of an unsigned integer up to its highest set one."""

    def by_halves(x: Value) -> Value:
        zeros = lang.cast(x.dtype.bits, lang.int32)
        for power in reversed(range(x.dtype.bits.bit_length() - 1)):
            is_longer = x >> (1 << power) != 0
            x, zeros = where(is_longer, x >> (1 << power), x), zeros - where(is_longer, 1 << power, 0)
        return zeros - x.to(lang.int32)

    zeros: Value = lang.ptx(f"clz.b{x.dtype.bits} %0, %1;", x, returns=lang.int32, host=by_halves)
    return x.dtype.bits - zeros
