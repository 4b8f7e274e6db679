"""Brings the operands of a product to common batch axes, and as few of them as their strides allow."""

import itertools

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
