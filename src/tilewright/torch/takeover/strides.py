"""The strides that PyTorch gives its results, down to those of axes of size 1. No tensor here is empty."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from tilewright.arrays.dtypes import uint8
from tilewright.arrays.view import HOST, View, contiguous_strides
from tilewright.catalog.arguments.axes import memory_order
from tilewright.kernels.conv.arguments import is_channels_last
from tilewright.torch.takeover.entries import require

Ints = tuple[int, ...]
Geometry = tuple[Ints, Ints]  # This is a shape and its strides.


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
