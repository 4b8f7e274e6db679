"""Comparisons, operations on bits and truths, and choices."""

import math
import operator
from typing import Any

from tilewright.lang.values import where
from tilewright.torch.takeover.families.pointwise import ANY, BITS, INTEGERS, pointwise


def _filled(x: Any, mask: Any, value: Any) -> Any:
    return where(mask, value, x)


def _is_one_value(x: Any, mask: Any, value: Any) -> bool:
    return bool(value.dim() == 0)


ENTRIES = [
    *(
        pointwise(f"{name}.{overload}", getattr(operator, name), ANY, "bool", mixes=True)
        for name in ("eq", "ne", "lt", "le", "gt", "ge")
        for overload in ("Tensor", "Scalar")
    ),
    pointwise("isnan", lambda x: x != x, gives="bool"),
    pointwise("isposinf", lambda x: x == math.inf, gives="bool"),
    pointwise("isneginf", lambda x: x == -math.inf, gives="bool"),
    # On a GPU, PyTorch computes these in the dtype of a given output.
    pointwise("bitwise_and.Tensor", operator.and_, BITS, mixes=True, converts=False),
    pointwise("bitwise_or.Tensor", operator.or_, BITS, mixes=True, converts=False),
    pointwise("bitwise_xor.Tensor", operator.xor, BITS, mixes=True, converts=False),
    pointwise("bitwise_not", operator.invert, BITS),
    pointwise("bitwise_left_shift.Tensor", operator.lshift, INTEGERS, mixes=True, converts=False),
    pointwise("bitwise_right_shift.Tensor", operator.rshift, INTEGERS, mixes=True, converts=False),
    pointwise("logical_and", lambda a, b: (a != 0) & (b != 0), ANY, "bool", mixes=True),
    pointwise("logical_or", lambda a, b: (a != 0) | (b != 0), ANY, "bool", mixes=True),
    pointwise("logical_xor", lambda a, b: (a != 0) ^ (b != 0), ANY, "bool", mixes=True),
    pointwise("logical_not", lambda x: x == 0, ANY, "bool", mixes=True),
    pointwise("where.self", where, ANY, moves=True),
    pointwise("masked_fill.Scalar", _filled, ANY, moves=True, layout="contiguous"),
    pointwise("masked_fill.Tensor", _filled, ANY, moves=True, layout="contiguous", valid=_is_one_value),
]
