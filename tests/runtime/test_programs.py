"""Placeholders, and the memory of a recorded program."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

import tilewright as tw
from tilewright.arrays.dtypes import float32
from tilewright.arrays.frameworks.placeholders import Recording
from tilewright.runtime.programs import ARENA_ALIGNMENT, Program


def elements_of(x):
    """Gives the position in its buffer of each of a placeholder's elements."""
    positions = np.indices(x.shape, sparse=True)
    return np.broadcast_to(x.offset + sum(i * stride for i, stride in zip(positions, x.strides, strict=True)), x.shape)


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.data())
def test_a_placeholders_views_are_numpys(data):
    shape = data.draw(array_shapes(min_dims=0, max_dims=4, max_side=6))
    ours, theirs = Recording().array(shape, float32), np.arange(math.prod(shape)).reshape(shape)
    index = data.draw(basic_indices(shape, allow_newaxis=True))
    ours, theirs = ours[index], np.asarray(theirs[index])
    axes = data.draw(st.permutations(range(ours.ndim)))
    ours, theirs = ours.transpose(axes), theirs.transpose(axes)
    np.testing.assert_array_equal(elements_of(ours), theirs, strict=True)

    sizes, left = [], theirs.size
    while left and len(sizes) < 3 and data.draw(st.booleans()):
        sizes.append(data.draw(st.sampled_from([x for x in range(1, left + 1) if left % x == 0])))
        left //= sizes[-1]
    try:
        theirs = np.reshape(theirs, (*sizes, -1), copy=False)
    except ValueError:
        with pytest.raises(tw.Error, match="has no view"):
            ours.reshape((*sizes, -1))
    else:
        np.testing.assert_array_equal(elements_of(ours.reshape((*sizes, -1))), theirs, strict=True)


def test_temporaries_share_memory_once_they_are_dead():
    recording = Recording()
    x = result = recording.array((64, 64), float32)
    for _ in range(8):
        result = tw.softmax(result)
    program = Program(recording, [x.buffer, result.buffer])
    assert (len(program.steps), program.arena_bytes) == (8, 2 * x.buffer.nbytes + ARENA_ALIGNMENT)


def test_a_call_on_placeholders_never_launches():
    x = Recording(is_dry=True).array((64,), float32)
    assert tw.elementwise(lambda a, b: a * b)(np.float32(2), x).shape == (64,)
