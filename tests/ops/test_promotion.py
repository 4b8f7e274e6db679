"""Elementwise functions give PyTorch's dtypes and values."""

import itertools
import math
import operator

import pytest
import torch

import tilewright as tw

DTYPES = [getattr(torch, x) for x in "bool uint8 int8 int32 int64 float16 bfloat16 float32 float64".split()]  # noqa: SIM905


def both(function):
    """A function of a module of functions, as ours and as PyTorch's."""
    return tw.elementwise(function(tw.math)), function(torch)


@pytest.mark.parametrize("function", [operator.add, operator.mul, operator.truediv, operator.lt])
def test_the_dtype_for_every_pair_of_arrays_0_d_arrays_and_numbers(function):
    """An empty result is typed, and nothing is compiled."""
    ours, empty = tw.elementwise(function), [torch.ones(0, dtype=dtype) for dtype in DTYPES]
    others = [*empty, *(torch.ones((), dtype=dtype) for dtype in DTYPES), True, 3, 2.5]
    for a, b in itertools.product(empty, others):
        assert (ours(a, b).dtype, ours(b, a).dtype) == (function(a, b).dtype, function(b, a).dtype), (a, b)


@pytest.mark.parametrize(
    "function",
    [
        lambda m: lambda x, y: x * (y + y),
        lambda m: lambda x, y: x + y * 2,
        lambda m: lambda x, y: x + y / 2,
        lambda m: lambda x, y: x + (y > 0) * 2,
        lambda m: lambda x, y: (x > 0) + 1,
        lambda m: lambda x, y: m.where(x > 0, 1, 0) * y,
        lambda m: lambda x, y: m.where(x > 0, 1.0, 0.0) * x,
        lambda m: lambda x, y: m.where(x > 0, x, y),
        lambda m: lambda x, y: m.exp(x) * y,
        lambda m: lambda x, y: x**2 * y,
        lambda m: lambda x, y: x**1 + x**0 * y,
    ],
)
def test_the_dtype_of_a_longer_expression(function):
    ours, theirs = both(function)
    for dtype, y in itertools.product(DTYPES, [*(torch.ones((), dtype=dtype) for dtype in DTYPES), True, 3, 2.5]):
        x = torch.ones(0, dtype=dtype)
        assert ours(x, y).dtype == theirs(x, y).dtype, (dtype, y)


@pytest.mark.parametrize(
    ("function", "a", "b"),
    [
        (operator.floordiv, torch.tensor([-7, 7], dtype=torch.int32), 2.0),
        (operator.mod, torch.tensor([-7, 7], dtype=torch.int8), 3),
        (operator.add, torch.tensor([200], dtype=torch.uint8), torch.tensor([100], dtype=torch.int8)),
        (operator.add, torch.tensor([True, True, False]), torch.tensor([True, False, False])),
        (operator.mul, torch.tensor([True, True, False]), torch.tensor([True, False, False])),
        (operator.mul, torch.tensor([100], dtype=torch.int8), torch.tensor(3)),
        (operator.add, torch.tensor([2**53 + 1]), 2**53),
        (operator.mul, torch.tensor([1e-3], dtype=torch.float16), 1e5),
        (lambda x, y: (x + y) - y, torch.tensor([1.0, 3.0], dtype=torch.bfloat16), 512),
    ],
)
def test_values(device, function, a, b):
    moved = [x.to(device) if isinstance(x, torch.Tensor) else x for x in (a, b)]
    torch.testing.assert_close(tw.elementwise(function)(*moved).cpu(), function(a, b), rtol=0, atol=0)


def test_nan_stays(device):
    x = torch.tensor([-3, math.nan, 9], device=device)
    results = tw.elementwise(lambda x: (tw.math.clamp(x, 0, 6), tw.math.relu(x), tw.math.maximum(1, x)))(x)
    assert [y.isnan().tolist() for y in results] == [[False, True, False]] * 3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_error_is_at_most_twice_pytorchs(device, dtype):
    functional, x = torch.nn.functional, torch.linspace(-12, 12, 20001, device=device).to(dtype)
    results = tw.elementwise(lambda x: (tw.math.silu(x), tw.math.gelu(x), tw.math.tanh(x), tw.math.sigmoid(x)))(x)
    for ours, peer in zip(results, (functional.silu, functional.gelu, torch.tanh, torch.sigmoid), strict=True):
        truth = peer(x.double())
        for measure in (torch.amax, torch.mean):
            assert measure((ours - truth).abs()) <= 2 * measure((peer(x) - truth).abs()), peer


def test_a_python_float_reaches_a_float64_output_whole(device):
    x = torch.tensor([-1.0, 1.0], dtype=torch.float64, device=device)
    numbers = tw.elementwise(lambda x, step: (0.1, step * 2, 0.1 if x > 0 else 0.2))
    assert [y.tolist() for y in numbers(x, 0.3, out_dtype="float64")] == [[0.1, 0.1], [0.6, 0.6], [0.2, 0.1]]
    assert [y.dtype for y in numbers(x, 0.3)] == [torch.float32] * 3


def test_a_bound_beyond_an_integer_dtype_does_not_wrap(device):
    x, clamp = torch.tensor([0, 100, 255], dtype=torch.uint8, device=device), tw.elementwise(tw.math.clamp)
    assert clamp(x, -1, 300).tolist() == [0, 100, 255]
    assert (clamp(x, 1, 200).tolist(), clamp(x, 1, 200).dtype) == ([1, 100, 200], torch.uint8)


def test_an_integer_is_not_rounded_on_its_way_into_a_16_bit_step(device):
    x, y = torch.tensor([257], device=device), torch.tensor([256], dtype=torch.bfloat16, device=device)
    assert tw.elementwise(operator.sub)(x, y).tolist() == [1]
