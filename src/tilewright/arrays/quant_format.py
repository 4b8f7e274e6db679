"""`QuantFormat`: what a quantized array's values are, and which of them share a scale."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType
from tilewright.base.errors import ArgumentError, ArgumentTypeError

WHOLE = -1
SCALE_DTYPES = dtypes.float32, dtypes.bfloat16, dtypes.float16

_STORAGE = {
    "float8_e4m3fn": dtypes.float8_e4m3fn,
    "float8_e5m2": dtypes.float8_e5m2,
    "int8": dtypes.int8,
    "int4": dtypes.uint8,
}
_LONGEST_BLOCK = 1 << 30


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class QuantFormat:
    """A way to hold an array as narrow values and a scale for each block of them.

    Attributes:
        dtype: "float8_e4m3fn", "float8_e5m2", "int8" or "int4".
        block: The rows and columns of the last two axes that share a scale, where -1 is a whole axis. `(n,)` is
            `(1, n)`. None gives the whole array one scale.
        zero_points: Whether each block of int4 also has a zero point. Its values are then from 0 to 15, and otherwise
            from -8 to 7 in two's complement.
        packed_axis: The axis, -1 or -2, along which two int4 values share a byte. The first is the low half.
    """

    dtype: str
    block: tuple[int, int] | None
    zero_points: bool
    packed_axis: int

    def __init__(
        self, dtype: Any, block: Sequence[int] | None = None, *, zero_points: bool = False, packed_axis: int = -1
    ) -> None:
        name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
        if name not in _STORAGE:
            raise ArgumentTypeError(f"dtype is {name}; a QuantFormat holds {', '.join(_STORAGE)}")
        if not isinstance(zero_points, bool):
            raise ArgumentTypeError(f"zero_points is of type {type(zero_points).__name__}; it must be True or False")
        if not isinstance(packed_axis, int) or packed_axis not in (-1, -2):
            raise ArgumentError(f"packed_axis is {packed_axis!r}; it must be -1 or -2")
        if name != "int4" and (zero_points or packed_axis != -1):
            raise ArgumentError(f"{'zero_points' if zero_points else 'packed_axis'} is for int4, and dtype is {name}")
        _fill(self, name, _as_block(block), zero_points, packed_axis)

    @property
    def mT(self) -> "QuantFormat":
        """The format of an array of this format once its last two axes are swapped."""
        axis = -3 - self.packed_axis if self.dtype == "int4" else -1
        block = self.block and (self.block[1], self.block[0])
        return _fill(object.__new__(QuantFormat), self.dtype, block, self.zero_points, axis)

    @property
    def storage(self) -> DType:
        """The dtype of the array of values."""
        return _STORAGE[self.dtype]

    def logical_shape(self, stored: Sequence[int], odd: bool = False) -> tuple[int, ...]:
        """Inverts `values_shape`. With `odd`, the last half byte of int4 is unused."""
        sizes = list(stored)
        if self.dtype == "int4":
            sizes[self.packed_axis] = max(2 * sizes[self.packed_axis] - odd, 0)
        return tuple(sizes)

    def values_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the shape of the values of an array of `shape`."""
        sizes = list(shape)
        if self.dtype == "int4":
            sizes[self.packed_axis] = (sizes[self.packed_axis] + 1) // 2
        return tuple(sizes)

    def scales_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the shape of the scales and zero points of an array of `shape`. The last blocks may be short."""
        if self.block is None:
            return ()
        counts = [
            1 if step == WHOLE else (size + step - 1) // step
            for size, step in zip(shape[-2:], self.block[-len(shape[-2:]) :], strict=False)
        ]
        return (*shape[:-2], *counts)

    def __repr__(self) -> str:
        more = ", zero_points=True" if self.zero_points else ""
        more += ", packed_axis=-2" if self.packed_axis == -2 else ""
        return f"QuantFormat({self.dtype!r}, block={self.block}{more})"


def require_format(fmt: Any, name: str = "fmt") -> QuantFormat:
    """Returns `fmt`, which must be a `QuantFormat`."""
    if not isinstance(fmt, QuantFormat):
        raise ArgumentTypeError(f"{name} is of type {type(fmt).__name__}; it must be a tw.QuantFormat")
    return fmt


def require_axes(fmt: QuantFormat, shape: Sequence[int], name: str) -> None:
    """Refuses a shape that lacks an axis which `fmt` speaks of. A vector is one row."""
    tall = fmt.packed_axis == -2 or (fmt.block is not None and fmt.block[0] != 1)
    if len(shape) < (least := 2 if tall else int(fmt.block is not None or fmt.dtype == "int4")):
        raise ArgumentError(
            f"{name} has shape {tuple(shape)}, and {fmt} needs {'two axes' if least > 1 else 'an axis'}"
        )


def _fill(fmt: QuantFormat, *values: Any) -> QuantFormat:
    for field, value in zip(("dtype", "block", "zero_points", "packed_axis"), values, strict=True):
        object.__setattr__(fmt, field, value)
    return fmt


def _as_block(block: Any) -> tuple[int, int] | None:
    if block is None:
        return None
    if not isinstance(block, tuple | list) or not all(hasattr(x, "__index__") and type(x) is not bool for x in block):
        raise ArgumentTypeError(f"block is {block!r}; it must be a tuple of integers, such as (1, 128), or None")
    sizes = [operator.index(x) for x in block]
    if len(sizes) not in (1, 2) or not all(x == WHOLE or 1 <= x <= _LONGEST_BLOCK for x in sizes):
        raise ArgumentError(f"block is {block!r}; it must have one or two sizes, each positive or -1 for a whole axis")
    return (sizes[0], sizes[1]) if len(sizes) == 2 else (1, sizes[0])
