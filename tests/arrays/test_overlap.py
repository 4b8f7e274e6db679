"""The overlap tests, against a count of every byte."""

import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright.arrays import dtypes
from tilewright.arrays.overlap import overlap, overlaps_itself, same_elements
from tilewright.arrays.view import HOST, View

sweep = settings(max_examples=400, deadline=None, derandomize=True, database=None)


@st.composite
def views(draw):
    axes = draw(st.lists(st.tuples(st.integers(0, 4), st.integers(-6, 6)), max_size=3))
    dtype = draw(st.sampled_from([dtypes.uint8, dtypes.bfloat16, dtypes.float64]))
    address = 4096 + dtype.itemsize * draw(st.integers(0, 8))
    return View(address, tuple(size for size, _ in axes), tuple(stride for _, stride in axes), dtype, HOST)


def bytes_of(view):
    offsets = [sum(map(operator.mul, index, view.strides)) for index in itertools.product(*map(range, view.shape))]
    return [view.address + offset * view.dtype.itemsize + i for offset in offsets for i in range(view.dtype.itemsize)]


@sweep
@given(views(), views())
def test_two_views_overlap_when_they_share_a_byte(a, b):
    assert overlap(a, b) == bool(set(bytes_of(a)) & set(bytes_of(b)))
    assert not same_elements(a, b) or bytes_of(a) == bytes_of(b)


@sweep
@given(views())
def test_extents_and_overlap_within_a_view(view):
    held = bytes_of(view)
    assert view.extent() == ((min(held), max(held) + 1) if held else (view.address, view.address))
    assert overlaps_itself(view) or len(set(held)) == len(held)


def test_sliced_reversed_and_permuted_views_do_not_overlap_themselves():
    for axes in itertools.permutations([(2, 100), (1, 0), (3, -30), (4, 3)]):
        assert not overlaps_itself(View(4096, *zip(*axes, strict=True), dtypes.float32, HOST))
