"""Merging batch axes never changes which elements meet."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright.arrays import dtypes
from tilewright.arrays.view import HOST, View, contiguous_strides
from tilewright.catalog.arguments.axes import broadcast_shapes
from tilewright.kernels.gemm.arguments import merge_batches

shapes = st.lists(st.integers(0, 3), max_size=4).map(tuple)


@settings(deadline=None, derandomize=True, database=None)
@given(shapes, shapes)
def test_broadcasting_follows_numpy(a, b):
    try:
        expected = np.broadcast_shapes(a, b)
    except ValueError:
        expected = None
    assert broadcast_shapes(a, b) == expected


def view(shape, strides=None):
    return View(0, shape, strides or contiguous_strides(shape), dtypes.float32, HOST)


def offsets(of):
    return np.tensordot(of.strides, np.indices(of.shape), 1)


def meetings(b, a, out):
    """The offsets in a, b and out of every multiply-add."""
    parts = np.broadcast_arrays(offsets(a)[..., None], offsets(b)[..., None, :, :], offsets(out)[..., None, :])
    return sorted(zip(*(part.ravel().tolist() for part in parts), strict=True))


@st.composite
def operands(draw):
    *batch, m, n, k = draw(st.lists(st.integers(1, 3), min_size=3, max_size=6))

    def laid_out(shape):
        strides, step = [], 1
        for size in reversed(shape):
            strides.append(step * draw(st.sampled_from([1, 1, 1, 0, 2, -1])))
            step = size * strides[-1] or step
        return view(shape, tuple(reversed(strides)))

    return laid_out((*batch, k, n)), laid_out((*batch, m, k)), laid_out((*batch, m, n))


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(operands())
def test_merged_operands_do_the_same_multiplications(views):
    b, others = merge_batches(views[0], list(views[1:]))
    assert meetings(b, *others) == meetings(*views)


def test_a_shared_weight_makes_one_tall_matmul():
    b, (a, out) = merge_batches(view((2, 3, 5, 7), (0, 0, 7, 1)), [view((2, 3, 4, 5)), view((2, 3, 4, 7))])
    assert (a.shape, b.shape, out.shape) == ((24, 5), (5, 7), (24, 7))
