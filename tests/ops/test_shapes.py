"""Dtypes, tails, vectors, batches and empty matmuls."""

import pytest
import torch

import tilewright as tw

from support.matmuls import K, Kind, M, N, assert_equal, assert_wrote, check_matmul, each_kernel, kinds, ref_matmul


@kinds(torch.float16, torch.bfloat16, torch.float32, torch.float64)
def test_a_new_result_is_a_contiguous_tensor_like_the_operands(kind):
    for _ in range(3):
        a, b = kind.integers(M, K), kind.integers(K, N)
        result = tw.matmul(a, b)
        assert (type(result), result.dtype, result.device) == (torch.Tensor, a.dtype, a.device)
        assert result.stride() == (N, 1)
        assert_equal(result, ref_matmul(a, b))


@kinds(torch.float8_e4m3fn, torch.float8_e5m2)
def test_float8_operands(kind):
    a, b, out = kind.integers(M, K), kind.integers(K, N), kind.out(M, N, dtype=torch.float32)
    assert_wrote(tw.matmul(a, b, out=out), ref_matmul(a, b))


def test_float8_tails_with_row_and_column_scales(device):
    a, b = (torch.ones(shape, device=device).to(torch.float8_e4m3fn) for shape in ((130, 64), (64, 48)))
    scales = torch.full((130, 1), 2.0, device=device), torch.full((48,), 0.5, device=device)
    out = Kind(device, torch.bfloat16).out(130, 48)
    tw.matmul(a, b, out=out, epilogue=lambda acc, row, column: acc * row * column, epilogue_args=scales)
    assert_wrote(out, torch.full((130, 48), 64))


@each_kernel
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (1, 1, 1),
        (3, 5, 7),
        (1, 257, 129),
        (257, 1, 129),
        (97, 129, 65),
        (127, 255, 1),
        (129, 193, 191),
        (256, 256, 128),
    ],
)
def test_tails(kind, m, n, k):
    """Rows are aligned whatever their length, so that the Hopper kernel takes odd sizes too."""
    check_matmul(kind, kind.integers(m, k, layout="pitched"), kind.integers(k, n, layout="pitched"), "pitched")


@pytest.mark.exhaustive
@each_kernel
def test_every_size_around_the_tiles(kind):
    sizes = (1, 2, 15, 16, 17, 63, 64, 65, 95, 96, 97, 127, 128, 129, 193, 257)
    for m in sizes:
        for n in sizes:
            for k in (1, 17, 64, 129):
                check_matmul(kind, kind.integers(m, k, layout="pitched"), kind.integers(k, n), "pitched")


@each_kernel
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((K,), (K,)),
        ((K,), (K, N)),
        ((M, K), (K,)),
        ((K,), (3, K, N)),
        ((3, M, K), (K,)),
        ((3, M, K), (3, K, N)),
        ((3, M, K), (K, N)),
        ((M, K), (3, K, N)),
        ((2, 3, M, K), (2, 3, K, N)),
        ((2, 1, M, K), (3, K, N)),
        ((1, 1, M, K), (1, K, N)),
        ((5, 1, K), (K, N)),
        ((2, 1, 2, 1, 8, K), (2, 1, 3, K, 16)),
    ],
    ids=str,
)
def test_vectors_and_batches_follow_numpy(kind, first, second):
    a, b = kind.integers(*first), kind.integers(*second)
    check_matmul(kind, a, b)
    assert_equal(tw.matmul(a, b), ref_matmul(a, b))


@each_kernel
def test_batch_axes_that_cannot_be_merged(kind):
    queries, keys = (kind.integers(2, M, 3, K).transpose(1, 2) for _ in range(2))
    check_matmul(kind, queries, keys.mT)
    check_matmul(kind, kind.integers(3, M + 8, K)[:, :M], kind.integers(K, N))


@each_kernel
def test_more_batches_than_a_grid_axis_holds(kind):
    check_matmul(kind, kind.integers(70_000, 2, 8), kind.integers(70_000, 8, 8))


@each_kernel
@pytest.mark.parametrize(
    ("first", "second"),
    [((0, 8), (8, 16)), ((8, 8), (8, 0)), ((0, 0), (0, 0)), ((0, 8, 8), (8, 8)), ((8,), (0, 8, 8)), ((3, 0, 8), (8,))],
    ids=str,
)
def test_empty_results(kind, first, second):
    a, b = kind.integers(*first), kind.integers(*second)
    check_matmul(kind, a, b)
    for _ in range(2):
        assert tw.matmul(a, b).shape == ref_matmul(a, b).shape


@each_kernel
def test_an_empty_sum_is_zero_and_still_takes_the_bias(kind):
    a, b, bias = kind.ones(3, 0), kind.ones(0, 5), 2 * kind.ones(5)
    for _ in range(2):
        assert_wrote(tw.matmul(a, b, out=kind.out(3, 5)), torch.zeros(3, 5))
        assert_wrote(tw.linear(a, b.T, bias, out=kind.out(3, 5)), torch.full((3, 5), 2))
        assert_equal(tw.matmul(kind.ones(0), kind.ones(0)), torch.zeros(()))


@each_kernel
@pytest.mark.parametrize("shape", [(K,), (M, K), (2, 3, M, K)], ids=str)
def test_linear(kind, shape):
    x, weight, bias = kind.integers(*shape), kind.integers(N, K), kind.integers(N)
    assert_equal(tw.linear(x, weight), ref_matmul(x, weight.T))
    out = kind.out(*shape[:-1], N)
    assert_wrote(tw.linear(x, weight, bias, out=out), ref_matmul(x, weight.T) + bias.cpu())


def test_linear_with_a_vector_of_weights_and_a_number_as_bias(device):
    x, weight = Kind(device).integers(M, K), Kind(device).integers(K)
    assert_equal(tw.linear(x, weight, 2), ref_matmul(x, weight) + 2)


@kinds(torch.bfloat16)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.int32], ids=str)
def test_out_dtype_is_rounded_to_once(kind, dtype):
    a, b = kind.integers(M, K).abs(), kind.integers(K, N).abs()
    expected = ref_matmul(a, b)
    assert (expected != expected.bfloat16()).any()
    for spelling in (dtype, str(dtype).removeprefix("torch.")):
        result = tw.matmul(a, b, out_dtype=spelling)
        assert result.dtype == dtype
        assert_equal(result, expected)
    assert_wrote(tw.matmul(a, b, out=kind.out(M, N, dtype=dtype), out_dtype=dtype), expected)


@kinds(torch.bfloat16)
def test_a_float8_result_saturates(kind):
    a, b, out = 4 * kind.integers(M, K), kind.integers(K, N), kind.out(M, N, dtype=torch.float8_e4m3fn)
    assert ref_matmul(a, b).abs().max() > 500
    assert_wrote(tw.matmul(a, b, out=out), ref_matmul(a, b).clamp(-448, 448))
