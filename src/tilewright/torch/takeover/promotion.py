"""PyTorch's rules for dtypes and for the numbers that go with them."""

import bisect
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from tilewright.arrays.dtypes import BY_NAME, DType
from tilewright.torch.takeover.entries import Decline, require

BOOL, INTEGER, FLOAT = range(3)

_NAMES = "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"
OURS: dict[Any, DType] = {getattr(torch, name): BY_NAME[name] for name in _NAMES}
_OF_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float32}

_EDGES = sorted(
    {math.inf, *(x.smallest for x in OURS.values())}
    | {min(math.nextafter(x.largest, math.inf), x.largest + 1 if x.is_integer else math.inf) for x in OURS.values()}
)

# Numbers of one class have the same sign, and fit in the same dtypes.
class_of = functools.partial(bisect.bisect, _EDGES)


def require_supported(dtype: Any) -> None:
    """Declines complex numbers, and the dtypes for which PyTorch has only some operators."""
    if dtype not in OURS:
        raise Decline(f"{dtype} is not supported")


def require_fit(number: float, dtype: Any) -> None:
    """Declines a number that PyTorch may refuse to convert. The verdict holds for the number's whole class."""
    ours = OURS[dtype]
    fits = ours.smallest <= number <= ours.largest or (ours.is_float and not math.isfinite(number))
    require(fits, "a number is beyond the range of the dtype")


def require_defined_cast(source: Any, target: Any) -> None:
    """Declines a cast of floats to integers. C++ leaves its result open out of range, so ours could differ."""
    require(kind_of(source) != FLOAT or kind_of(target) != INTEGER, "a cast of floats to integers is not supported")


def kind_of(dtype: Any) -> int:
    """`BOOL`, `INTEGER` or `FLOAT`."""
    return FLOAT if dtype.is_floating_point else BOOL if dtype is torch.bool else INTEGER


def dtype_of(x: Any) -> Any:
    """The dtype of a tensor, or that of a number while the default is float32."""
    return _OF_NUMBERS.get(type(x)) or x.dtype


def common_dtype(operands: Sequence[Any]) -> Any:
    """Tensors with axes decide, unless 0-d tensors or else numbers are of a higher kind."""
    by_weakness: dict[int, Any] = {}
    for x in operands:
        weakness, dtype = 2 if type(x) in _OF_NUMBERS else int(x.dim() == 0), dtype_of(x)
        if (other := by_weakness.setdefault(weakness, dtype)) is not dtype:
            by_weakness[weakness] = torch.promote_types(other, dtype)
    return max((by_weakness[weakness] for weakness in sorted(by_weakness)), key=kind_of)
