"""Error against float64 is at most twice PyTorch's own, and NaN and infinity go where they go in PyTorch."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw

from support.matmuls import K, M, N, assert_as_accurate, assert_equal, each_kernel, exact, kinds, ref_matmul

ACTIVATIONS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


@kinds(torch.float32, torch.bfloat16, gpu_only=[torch.float16])
@pytest.mark.parametrize("one_sided", [False, True], ids=["centered", "one_sided"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((M, K), (K, N)),
        ((M, 16), (16, N)),
        ((64, 32768), (32768, 64)),
        ((8192,), (8192, 512)),
        ((512, 8192), (8192,)),
        ((512, 256), (256,)),
    ],
    ids=str,
)
def test_matmuls(kind, first, second, one_sided):
    a, b = kind.normal(*first, seed=0), kind.normal(*second, seed=1)
    if one_sided:
        a, b = a.abs(), b.abs()
    assert_as_accurate(tw.matmul(a, b), a @ b, ref_matmul(a, b))


@kinds(torch.float32)
def test_long_dot_products(kind):
    pairs = [(kind.normal(2**18, seed=2 * i).abs(), kind.normal(2**18, seed=2 * i + 1).abs()) for i in range(16)]
    assert_as_accurate(*(torch.stack([f(a, b) for a, b in pairs]) for f in (tw.matmul, torch.dot, ref_matmul)))


@kinds(torch.float32, torch.float64)
def test_operands_keep_all_their_bits(kind):
    a = 1 + kind.integers(M, K) * torch.finfo(kind.dtype).eps
    assert_equal(tw.matmul(a, torch.eye(K, dtype=kind.dtype, device=kind.device)), a)


@kinds(torch.float8_e4m3fn)
def test_small_float8_products_survive_beside_a_large_one(kind):
    a = torch.full((16, 8192), 1 / 16, device=kind.device)
    a[:, 0] = 256
    a = a.to(kind.dtype)
    assert (tw.matmul(a, a.T, out_dtype=torch.float32) - 65568).abs().max() <= 0.5


@kinds(torch.bfloat16, torch.float32, gpu_only=[torch.float16])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(kind, name):
    """An identity matrix makes the product exact, so that all error is the activation's."""
    identity, theirs = torch.eye(K, dtype=kind.dtype, device=kind.device), ACTIVATIONS[name]
    for low, high in ((-12, 12), (-4, -1), (-0.01, 0.01)):
        x = torch.linspace(low, high, M * K).view(M, K).to(kind.device, kind.dtype)
        assert_as_accurate(tw.matmul(x, identity, activation=name), theirs(x), theirs(exact(x)))


@kinds(torch.bfloat16, torch.float32)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_of_extreme_values(kind, name):
    a, b = 0 * kind.ones(M, K), kind.ones(K, K)
    a[:6, 0] = torch.tensor([math.nan, math.inf, 2.0**100, -(2.0**100), 1024, -1024])
    expected = ref_matmul(a, b)
    assert_equal(tw.matmul(a, b, activation=name), torch.where(expected < 0, 0, expected))


@each_kernel
def test_nan_and_infinity_reach_only_their_rows_and_columns(kind):
    a, b = kind.integers(M, K), kind.integers(K, N)
    a[1, K - 1], a[M - 1, 0], b[K - 1, 2], b[5, N - 1] = math.nan, math.inf, -math.inf, math.inf
    assert_equal(tw.matmul(a, b), (exact(a)[:, :, None] * exact(b)).sum(1))


@each_kernel
def test_clamp_keeps_nan(kind):
    a, b = 0 * kind.ones(M, K), kind.ones(K, N)
    a[:3, 0] = torch.tensor([-3, math.nan, 9])
    assert_equal(tw.matmul(a, b, epilogue=lambda acc: tw.math.clamp(acc, -1, 1)), ref_matmul(a, b).clamp(-1, 1))


@kinds(torch.float16)
def test_float16_overflows_only_in_the_result(kind):
    a, b = 256 * kind.ones(M, K), 256 * kind.ones(K, N)
    b[K // 2 :, ::2] = -256
    result = tw.matmul(a, b)
    assert (result[:, ::2] == 0).all()
    assert (result[:, 1::2] == math.inf).all()


@each_kernel
def test_repeated_matmuls_have_the_same_bits(kind):
    a, b = kind.normal(M, 1024, seed=0), kind.normal(1024, N, seed=1)
    first = tw.matmul(a, b)
    assert all(torch.equal(tw.matmul(a, b), first) for _ in range(200))
