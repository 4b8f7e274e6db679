"""Reduces a matmul's batch axes to as few as the strides allow."""

from tilewright.arrays.view import View


def merge_batches(b: View, others: list[View], like_b: int = 0, folds: bool = True) -> tuple[View, list[View]]:
    """Merges batch axes, and if it `folds`, puts the last into the rows where `b` is the same all along it.

    `others` are the views whose second-to-last axis is M, but for the first `like_b`, which go with `b`.
    """
    views = [b, *others]
    for axis in reversed(range(len(b.shape) - 2)):
        rows_are_next = axis == len(views[0].shape) - 3
        if views[0].shape[axis] == 1:
            views = [_without(view, axis) for view in views]
        elif not rows_are_next and all(_can_merge(view, axis) for view in views):
            views = [_merged(view, axis) for view in views]
        elif rows_are_next and folds:
            fixed, moving = views[: 1 + like_b], views[1 + like_b :]
            if not any(view.strides[axis] for view in fixed) and all(_can_merge(view, axis) for view in moving):
                views = [*(_without(view, axis) for view in fixed), *(_merged(view, axis) for view in moving)]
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
