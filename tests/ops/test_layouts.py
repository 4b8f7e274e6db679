"""Any strides of any operand give what contiguous ones give."""

import itertools

import numpy as np
import pytest
import torch

import tilewright as tw

from support.matmuls import LAYOUTS, K, M, N, assert_equal, assert_wrote, check_matmul, each_kernel, exact, ref_matmul
from support.placement import vast


@each_kernel
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("operand", ["a", "b", "out"])
def test_each_operand_in_each_layout(kind, operand, layout):
    of = {"a": "dense", "b": "dense", "out": "dense", operand: layout}
    check_matmul(kind, kind.integers(M, K, layout=of["a"]), kind.integers(K, N, layout=of["b"]), of["out"])


@pytest.mark.exhaustive
@each_kernel
@pytest.mark.parametrize("out", LAYOUTS)
def test_every_pair_of_layouts(kind, out):
    for first, second in itertools.product(LAYOUTS, repeat=2):
        check_matmul(kind, kind.integers(M, K, layout=first), kind.integers(K, N, layout=second), out)


@each_kernel
def test_epilogue_arguments_in_each_layout(kind):
    a, b = kind.integers(M, K), kind.integers(K, N)
    extras = [kind.integers(M, N, layout=layout) for layout in LAYOUTS]
    extras += [kind.integers(N, layout="offset"), kind.integers(N, layout="stepped"), kind.integers(M, 3)[:, 1:2]]
    out = tw.matmul(a, b, out=kind.out(M, N), epilogue=lambda acc, *rest: acc + sum(rest), epilogue_args=extras)
    assert_wrote(out, ref_matmul(a, b) + sum(map(exact, extras)))


@each_kernel
@pytest.mark.parametrize(("first", "second"), [((1, K), (1, N)), ((M, 1), (K, 1)), ((), ()), ((1, K), (K, N))], ids=str)
def test_expanded_operands(kind, first, second):
    check_matmul(kind, kind.integers(*first).expand(M, K), kind.integers(*second).expand(K, N))


@each_kernel
def test_the_gradient_of_a_sum_has_zero_strides(kind):
    x, w, gradient = kind.ones(24, 32), kind.ones(32, 40), kind.ones().expand(24, 40)
    assert_equal(tw.matmul(gradient, w.T), torch.full((24, 32), 40))
    assert_equal(tw.matmul(x.T, gradient), torch.full((32, 40), 24))


@each_kernel
def test_rows_that_overlap_each_other_can_be_read(kind):
    windows = kind.integers(8 * M + K).unfold(0, K, 8)[:M]
    check_matmul(kind, windows, kind.integers(K, N))


@each_kernel
def test_one_shape_under_changing_pitches_and_offsets(kind):
    b = kind.integers(K, N)
    for layout in ("dense", "odd_pitch", "offset", "pitched", "transposed") * 2:
        check_matmul(kind, kind.integers(M, K, layout=layout), b)


@each_kernel
def test_out_may_interleave_with_an_operand(kind):
    both, b = kind.out(M, K + N), kind.integers(K, N)
    for _ in range(2):
        a = kind.integers(M, K)
        both[:, :K] = a
        tw.matmul(both[:, :K], b, out=both[:, K:])
        assert_wrote(both, torch.cat([exact(a), ref_matmul(a, b)], 1))


@pytest.mark.parametrize("flip", [np.s_[::-1], np.s_[:, ::-1], np.s_[::-1, ::-1]], ids=["rows", "columns", "both"])
def test_reversed_numpy_arrays(flip):
    random = np.random.default_rng(0)
    a, b, skip = (random.integers(-3, 4, shape).astype(np.float32)[flip] for shape in ((M, K), (K, N), (M, N)))
    for _ in range(2):
        whole = np.full((M + 2, N + 2), 0.5, np.float32)
        expected = whole.copy()
        expected[1:-1, 1:-1][flip] = a @ b + skip
        tw.matmul(a, b, out=whole[1:-1, 1:-1][flip], epilogue=lambda acc, x: acc + x, epilogue_args=(skip,))
        np.testing.assert_array_equal(whole, expected)


def test_reversed_batches():
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, shape).astype(np.float32) for shape in ((2, 3, 8, 16), (2, 3, 16, 8)))
    for first, second in ((a[::-1, ::-1], b[::-1, ::-1]), (a[::-1], b[:, ::-1]), (a[::-1, ::-1, ::-1], b[0, 0])):
        np.testing.assert_array_equal(tw.matmul(first, second), first @ second)


@each_kernel
@pytest.mark.parametrize("far", ["a", "b", "bias", "out"])
def test_offsets_beyond_32_bits(kind, far):
    arrays = {"a": kind.integers(8, K), "b": kind.integers(K, 8), "bias": kind.integers(8, 8), "out": kind.out(8, 8)}
    expected = ref_matmul(arrays["a"], arrays["b"]) + exact(arrays["bias"])
    rows, columns = arrays[far].shape
    pitch = (2**31 // (rows - 1) + 16) // 8 * 8
    memory = vast(kind.device, kind.dtype, (rows - 1) * pitch + columns)
    arrays[far] = memory.as_strided((rows, columns), (pitch, 1)).copy_(arrays[far])
    a, b, bias, out = arrays.values()
    assert_equal(tw.linear(a, b.T, bias, out=out), expected)


@pytest.mark.parametrize(("m", "n", "k"), [(8, 64, 1024), (256, 64, 256)])
def test_a_column_major_a_whose_rows_are_not_whole_lines(everywhere, m, n, k):
    a, b = (torch.ones(k, size, dtype=torch.bfloat16, device=everywhere) for size in (m, n))
    assert (tw.matmul(a.T, b) == k).all()
