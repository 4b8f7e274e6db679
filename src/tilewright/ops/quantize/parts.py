"""A `Quantized` as a graph sees it: separate arrays, and a format in plain fields."""

from collections.abc import Sequence
from typing import Any

from tilewright.arrays.quant_format import QuantFormat
from tilewright.arrays.quantized import Quantized
from tilewright.ops.arrays import Array


def parts_of(x: Any) -> tuple[Array, Array | None, Array | None]:
    """Returns the values, the scales and the zero points. A plain array has only the first."""
    return (x.values, x.scales, x.zero_points) if isinstance(x, Quantized) else (x, None, None)


def arrays_of(q: Quantized) -> list[Array]:
    """Returns the arrays that `infer_parts` describes."""
    return [x for x in parts_of(q) if x is not None]


def format_parameters() -> dict[str, object]:
    """Returns the types of `format_fields`, for `Operator.parameters`."""
    return {"dtype": str, "block": tuple[int, ...] | None, "has_zero_points": bool, "packed_axis": int}


def format_fields(fmt: QuantFormat | None) -> tuple[Any, ...]:
    """Returns a format, or the lack of one, as arguments of a node."""
    return (None, None, False, -1) if fmt is None else (fmt.dtype, fmt.block, fmt.zero_points, fmt.packed_axis)


def format_of(dtype: str, block: Sequence[int] | None, zero_points: bool, packed_axis: int) -> QuantFormat:
    """Returns the format that has these `format_fields`."""
    return QuantFormat(dtype, block, zero_points=zero_points, packed_axis=packed_axis)
