"""Brings operands to common axes, and as few of them as their strides allow."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from tilewright.arrays.view import View, contiguous_strides
from tilewright.base.errors import ArgumentError, ArgumentTypeError


def broadcast_shapes(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...] | None:
    """The shape that both broadcast to, or None. A symbolic size is not compared with a constant 1 beside it."""
    sizes = []
    for x, y in itertools.zip_longest(reversed(a), reversed(b), fillvalue=1):
        if type(x) is int and x == 1:
            sizes.append(y)
        elif (type(y) is int and y == 1) or x == y or y == 1:
            sizes.append(x)
        elif x == 1:
            sizes.append(y)
        else:
            return None
    return tuple(reversed(sizes))


def memory_order(views: Sequence[View]) -> tuple[int, ...]:
    """The axes of views of one shape, outermost in memory first. As in PyTorch, the first view that tells decides."""

    def lies_outside(axis: int, other: int) -> bool | None:
        for view in views:
            ours, theirs = abs(view.strides[axis]), abs(view.strides[other])
            if ours and theirs and (ours != theirs or view.shape[axis] > view.shape[other]):
                return ours >= theirs
        return None

    order = list(reversed(range(len(views[0].shape))))
    for start in range(1, len(order)):
        moving = start
        for earlier in reversed(range(start)):
            if (verdict := lies_outside(order[earlier], order[moving])) is False:
                break
            if verdict:
                order[earlier], order[moving], moving = order[moving], order[earlier], earlier
    return tuple(reversed(order))


def merge_axes(views: Sequence[View], leader: View) -> list[View]:
    """Views of one shape with their axes in the order that `leader` has in memory, merged where all of them allow."""
    axes = sorted((x for x, size in enumerate(leader.shape) if size != 1), key=lambda x: -abs(leader.strides[x]))
    if not axes:
        return [view.restrided((1,), (1,)) for view in views]
    sizes, kept = [leader.shape[axes[0]]], axes[:1]
    for axis in axes[1:]:
        size = leader.shape[axis]
        if all(view.strides[kept[-1]] == size * view.strides[axis] for view in views):
            sizes[-1], kept[-1] = sizes[-1] * size, axis
        else:
            sizes.append(size)
            kept.append(axis)
    return [view.restrided(tuple(sizes), tuple([view.strides[axis] for axis in kept])) for view in views]


def as_axes(axis: Any) -> int | tuple[int, ...] | None:
    """An `axis` argument in Python's own integers, which can be kept and compared."""
    if axis is None or type(axis) is int:
        return axis
    several = isinstance(axis, tuple | list)
    try:
        if not any(isinstance(x, bool) for x in (axis if several else (axis,))):
            return tuple(map(operator.index, axis)) if several else operator.index(axis)
    except TypeError:
        pass
    raise ArgumentTypeError(f"axis is {axis!r}; it must be an integer, a tuple of them or None")


def axes_named(axis: Any, rank: int, name: str) -> tuple[int, ...]:
    """An `axis` argument as sorted axes. As in PyTorch, None and () mean all, and a 0-d array answers to 0 and -1."""
    given = () if (axis := as_axes(axis)) is None else axis if isinstance(axis, tuple) else (axis,)
    count = max(rank, 1)
    if not all(-count <= x < count for x in given):
        raise ArgumentError(f"axis is {axis!r}, and {name} has {rank} axes")
    if len(axes := sorted({x % count for x in given})) < len(given):
        raise ArgumentError(f"axis is {axis!r}, which names an axis twice")
    return tuple(axes if given and rank else range(rank))


def merge_groups(
    views: Sequence[View], leader: View, first: Sequence[int], second: Sequence[int], ordered: bool
) -> tuple[list[View], int]:
    """`merge_axes` within each of two groups of axes, and the number left of the first.

    If `ordered`, the axes of the second keep their order.
    """

    def part(view: View, axes: Sequence[int]) -> View:
        return view.restrided(tuple([view.shape[x] for x in axes]), tuple([view.strides[x] for x in axes]))

    guide = part(leader, second)
    guide = guide.restrided(guide.shape, contiguous_strides(guide.shape)) if ordered else guide
    outer = merge_axes([part(x, first) for x in views], part(leader, first))
    inner = merge_axes([part(x, second) for x in views], guide)
    joined = [x.restrided(x.shape + y.shape, x.strides + y.strides) for x, y in zip(outer, inner, strict=True)]
    return joined, len(outer[0].shape)
