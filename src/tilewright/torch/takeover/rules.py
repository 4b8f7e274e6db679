"""PyTorch's rules for the dtypes of its results, for numbers, and for strides, down to those of axes of size 1.

No tensor here is empty.
"""

import bisect
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from tilewright.arrays.dtypes import BY_NAME, DType, uint8
from tilewright.arrays.view import HOST, View, contiguous_strides
from tilewright.catalog.arguments.axes import memory_order
from tilewright.kernels.conv.arguments import is_channels_last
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
Ints = tuple[int, ...]
Geometry = tuple[Ints, Ints]  # This is a shape and its strides.


def require_supported(dtype: torch.dtype) -> None:
    """Declines complex numbers, and the dtypes for which PyTorch has only some operators."""
    if dtype not in OURS:
        raise Decline(f"{dtype} is not supported")


def require_fit(number: float, dtype: torch.dtype) -> None:
    """Declines a number that PyTorch may refuse to convert. The verdict holds for the number's whole class."""
    ours = OURS[dtype]
    fits = ours.smallest <= number <= ours.largest or (ours.is_float and not math.isfinite(number))
    require(fits, "a number is beyond the range of the dtype")


def require_defined_cast(source: torch.dtype, target: torch.dtype) -> None:
    """Declines a cast of floats to integers. C++ leaves its result open out of range, so ours could differ."""
    require(kind_of(source) != FLOAT or kind_of(target) != INTEGER, "a cast of floats to integers is not supported")


def kind_of(dtype: torch.dtype) -> int:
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


def geometry_of(x: Any) -> Geometry:
    """A number has that of a 0-d tensor."""
    return (tuple(x.shape), x.stride()) if isinstance(x, torch.Tensor) else ((), ())


def in_order(shape: Ints, order: Sequence[int]) -> Ints:
    """Dense strides for axes that lie in memory in `order`, outermost first."""
    stored = contiguous_strides([shape[axis] for axis in order])
    return tuple(stored[order.index(axis)] for axis in range(len(shape)))


def channels_last(rank: int) -> Ints:
    """The order of that memory format."""
    return 0, *range(2, rank), 1


def _is_dense(shape: Ints, strides: Ints, order: Iterable[int] | None = None) -> bool:
    """Whether the elements fill their span once, with the axes in `order` or else in any."""
    axes = sorted(range(len(shape)), key=lambda axis: -strides[axis]) if order is None else list(order)
    return all(size == 1 or x == y for size, x, y in zip(shape, strides, in_order(shape, axes), strict=True))


def _sorted(shape: Ints, operands: Sequence[Geometry]) -> Ints:
    views = [View(0, *operand, uint8, HOST) for operand in operands]
    return in_order(shape, memory_order([view.broadcast_to(shape) or view for view in views]))


def preserved(shape: Ints, strides: Ints) -> Ints:
    """Returns the strides that `empty_like` gives."""
    return strides if _is_dense(shape, strides) else _sorted(shape, [(shape, strides)])


def iterated(shape: Ints, operands: Sequence[Geometry]) -> Ints:
    """Returns the strides that TensorIterator gives for operands that broadcast to `shape`."""
    if all(own == shape for own, _ in operands):
        for order in [range(4), channels_last(4)] if len(shape) == 4 else [range(len(shape))]:
            if all(_is_dense(*operand, order) for operand in operands):
                return in_order(shape, order)
        if len(set(operands)) == 1 and _is_dense(*operands[0]):
            return operands[0][1]
    return _sorted(shape, operands)


def in_format(x: Any, memory_format: Any) -> Ints:
    """Those of a copy of `x` that is asked for in `memory_format`."""
    shape, strides = geometry_of(x)
    if memory_format in (None, torch.preserve_format):
        return preserved(shape, strides)
    if memory_format == torch.contiguous_format:
        return contiguous_strides(shape)
    require(len(shape) == (4 if memory_format == torch.channels_last else 5), "the memory format needs another rank")
    return in_order(shape, channels_last(len(shape)))


def suggests_channels_last(x: Any) -> bool:
    """Whether operators that keep a memory format take `x` to have that one."""
    return is_channels_last(*geometry_of(x))
