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


def number_of(key: Value, dtype: DType) -> Any:
    """Inverts `key_of_number`, for floats of 32 or 64 bits."""
    sign = 1 << dtype.bits - 1
    return where(key >= sign, key ^ sign, (sign - key) ^ sign).bitcast(dtype)
