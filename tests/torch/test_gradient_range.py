"""A gradient that fits its tensor's dtype is not lost in a narrower one on the way."""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw

from support.gradients import ACTIVATIONS


def leaf(values, device, dtype=torch.float16):
    return torch.tensor(values, dtype=dtype, device=device, requires_grad=True)


def assert_as_float64(ours, theirs, inputs, seed):
    """The gradients for `seed` are those of float64, rounded to their dtypes, and finite."""
    wide = [x.detach().double().requires_grad_() for x in inputs]
    result, exact = ours(*inputs), theirs(*wide)
    seed = torch.tensor(seed, dtype=result.dtype, device=result.device)
    found, expected = torch.autograd.grad(result, inputs, seed), torch.autograd.grad(exact, wide, seed.double())
    for x, gradient, reference in zip(inputs, found, expected, strict=True):
        assert gradient.isfinite().all()
        torch.testing.assert_close(gradient, reference.to(x.dtype), rtol=2e-3, atol=1e-7)


def wide_matmul(a, b):
    return tw.matmul(a, b, out_dtype="float32")


@pytest.mark.parametrize(("factor", "seed"), [(1e-3, 1e5), (1e4, 1e-9)])
@pytest.mark.parametrize("compiles", [False, True])
def test_a_float32_gradient_beyond_float16(device, compiles, factor, seed):
    matmul = torch.compile(wide_matmul, fullgraph=True, backend="aot_eager") if compiles else wide_matmul
    assert_as_float64(matmul, torch.matmul, [leaf([[factor]], device), leaf([[factor]], device)], [[seed]])


def test_a_float32_gradient_under_autocast(device):
    a, b = leaf([[1.0]], device, torch.float32), torch.tensor([[1e-3]], device=device)
    with torch.autocast(device, torch.float16):
        loss = wide_matmul(a, b) * 1e5
    assert torch.autograd.grad(loss, a)[0].item() == pytest.approx(100, rel=1e-3)


def test_a_float64_gradient_beyond_float32(device):
    inputs = [leaf([[1e-10]], device, torch.float32) for _ in "ab"]
    assert_as_float64(lambda a, b: tw.matmul(a, b, out_dtype="float64"), torch.matmul, inputs, [[1e40]])


@pytest.mark.parametrize(
    "activation", [x if x in (None, "swiglu") else pytest.param(x, marks=pytest.mark.exhaustive) for x in ACTIVATIONS]
)
def test_terms_beyond_float16_reach_the_bias_and_pass_an_activation(device, activation):
    inputs = [leaf(x, device) for x in ([[2**-6], [2**-6]], [[2**-6], [2**-5]], [1.0, 1.0])]
    columns = 1 if activation == "swiglu" else 2
    assert_as_float64(
        lambda *x: tw.linear(*x, activation=activation, out_dtype="float32"),
        lambda *x: ACTIVATIONS[activation](F.linear(*x)),
        inputs,
        [[2e5] * columns, [-1.9e5] * columns],
    )


def test_an_activations_input_below_float16_has_no_slope(device):
    inputs = [leaf([[300.0]], device), leaf([[-300.0]], device)]
    assert_as_float64(lambda a, b: tw.matmul(a, b, activation="silu"), lambda a, b: F.silu(a @ b), inputs, [[1.0]])


def test_relu_passes_a_gradient_where_only_the_narrow_result_is_zero(device):
    inputs = [leaf([[1e-5]], device, torch.float32) for _ in "ab"]
    assert_as_float64(
        lambda a, b: tw.matmul(a, b, activation="relu", out_dtype="float16"), torch.matmul, inputs, [[1.0]]
    )


def test_the_variances_gradient_is_about_the_unrounded_mean(device):
    x = leaf([2048.0, 2050.0], device)
    assert_as_float64(lambda x: tw.var(x, correction=0), lambda x: x.var(correction=0), [x], 1.0)


def test_a_norm_takes_a_gradient_beyond_float16(device):
    inputs = [leaf(x, device) for x in ([[900, -300, 0, 100.0]] * 2, [1, 2, 1, 0.5], [0.0] * 4)]
    assert_as_float64(
        lambda *x: tw.layer_norm(*x, out_dtype="float32"),
        lambda x, *parameters: F.layer_norm(x, (4,), *parameters),
        inputs,
        [[1e5, 0, 2e5, 0], [-9e4, 0, -1.9e5, 0]],
    )


def test_a_mean_loss_counts_more_rows_than_float16_can(device):
    logits = torch.zeros(70000, 8, dtype=torch.float16, device=device, requires_grad=True)
    (tw.cross_entropy(logits, torch.zeros(70000, dtype=torch.int64, device=device)) * 1024).backward()
    assert logits.grad[-1, 1].item() == pytest.approx(1024 / 8 / 70000, rel=1e-3)
