"""Brings operands to common axes, and as few of them as their strides allow."""

import itertools
from collections.abc import Sequence

from tilewright.arrays.view import View


def broadcast_shapes(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...] | None:
    """The shape that both broadcast to, or None."""
    pairs = list(itertools.zip_longest(reversed(a), reversed(b), fillvalue=1))
    if any(x != y and 1 not in (x, y) for x, y in pairs):
        return None
    return tuple(y if x == 1 else x for x, y in reversed(pairs))


def merge_batches(b: View, others: list[View]) -> tuple[View, list[View]]:
    """Merges batch axes, and folds the last into the rows if `b` is the same all along it.

    `others` are the views whose second-to-last axis is M.
    """
    views = [b, *others]
    for axis in reversed(range(len(b.shape) - 2)):
        rows_are_next = axis == len(views[0].shape) - 3
        if views[0].shape[axis] == 1:
            views = [_without(view, axis) for view in views]
        elif not rows_are_next and all(_can_merge(view, axis) for view in views):
            views = [_merged(view, axis) for view in views]
        elif rows_are_next and views[0].strides[axis] == 0 and all(_can_merge(view, axis) for view in views[1:]):
            views = [_without(views[0], axis), *(_merged(view, axis) for view in views[1:])]
    return views[0], views[1:]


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


def _without(view: View, axis: int) -> View:
    return view.restrided(view.shape[:axis] + view.shape[axis + 1 :], view.strides[:axis] + view.strides[axis + 1 :])


def _can_merge(view: View, axis: int) -> bool:
    return view.shape[axis + 1] == 1 or view.strides[axis] == view.shape[axis + 1] * view.strides[axis + 1]


def _merged(view: View, axis: int) -> View:
    shape, strides = view.shape, view.strides
    stride = strides[axis] if shape[axis + 1] == 1 else strides[axis + 1]
    return view.restrided(
        (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]),
        (*strides[:axis], stride, *strides[axis + 2 :]),
    )
