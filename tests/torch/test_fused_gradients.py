"""The gradients of matmuls with `gate=` and `epilogue=`."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.base.bounded import forget_choices
from tilewright.kernels.pointwise.sums import ColumnSums

from support.gradients import assert_as_accurate_as_pytorch, assert_same, leaves, outcome


def geglu(gate, up):
    return tw.math.gelu(gate) * up


def their_geglu(z):
    gate, up = z.chunk(2, -1)
    return F.gelu(gate) * up


def saved_by(function):
    """The result of `function`, and the shapes of what it keeps for the backward pass."""
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(tuple(x.shape)) or x, lambda x: x):
        return function(), shapes


def test_a_gate_pairs_the_halves(hopper):
    x, w, bias = (x.detach() for x in leaves("cpu", (70, 64), (144, 64), (144,), dtype=torch.bfloat16))
    on_device = [y.to(hopper) for y in (x, w, bias)]
    assert torch.equal(
        tw.linear(*on_device, gate=lambda g, u: tw.math.silu(g) * u), tw.linear(*on_device, activation="swiglu")
    )
    expected = their_geglu(F.linear(x.double(), w.double(), bias.double()))
    torch.testing.assert_close(tw.linear(*on_device, gate=geglu).cpu().double(), expected, rtol=1e-2, atol=1e-3)


def test_a_gate_on_numpy_arrays_with_an_epilogue_and_through_the_catalog():
    a, b = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(3, 4)
    keywords = {"gate": lambda g, u: g - 2 * u, "epilogue": lambda x, shift: x + shift, "epilogue_args": (0.5,)}
    expected = (a @ b)[:, :2] - 2 * (a @ b)[:, 2:] + 0.5
    assert np.array_equal(tw.matmul(a, b, **keywords), expected)
    arguments = tw.GemmArguments(a, b, out := np.empty((2, 2)), **keywords)
    tw.find_kernels(arguments)[0].run(arguments)
    assert np.array_equal(out, expected)


def test_a_gate_on_a_convolution(device):
    x, w = (x.detach() for x in leaves(device, (2, 4, 9), (6, 4, 3)))
    torch.testing.assert_close(tw.conv(x, w, gate=geglu), their_geglu(F.conv1d(x, w).mT).mT)


@pytest.mark.parametrize(
    ("keywords", "complaint"),
    [
        ({"gate": "geglu"}, "gate is of type str; it must be a function"),
        ({"gate": geglu, "activation": "relu"}, "gate= takes the place of the activation"),
        ({"gate": lambda g: g}, "the gate must take the two halves"),
        ({"gate": lambda g, u: (g, u)}, "the gate must return a number"),
        ({"gate": geglu, "epilogue_args": (1,)}, "epilogue_args is given without an epilogue"),
        ({"activation": "gate"}, "activation is 'gate'; it must be one of"),
    ],
)
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_wrong_gate_is_refused(keywords, complaint, needs_gradient):
    with pytest.raises(tw.Error, match=complaint):
        tw.linear(torch.ones(2, 3, requires_grad=needs_gradient), torch.ones(4, 3), **keywords)


CASES = {
    "gate": (
        lambda x, w, bias: tw.linear(x, w, bias, gate=geglu),
        lambda x, w, bias: their_geglu(F.linear(x, w, bias)),
        [(2, 24, 32), (80, 32), (80,)],
    ),
    "a gate that ignores a half, and one that adds them": (
        lambda x, w: tw.matmul(x, w, gate=lambda g, u: g * g) + tw.matmul(x, w, gate=lambda g, u: g + u),
        lambda x, w: (x @ w)[:, :20] ** 2 + (x @ w)[:, :20] + (x @ w)[:, 20:],
        [(24, 32), (32, 40)],
    ),
    "gate and epilogue": (
        lambda x, w, r, s: tw.linear(x, w, gate=geglu, epilogue=lambda y, r, s: y * s + r, epilogue_args=(r, s)),
        lambda x, w, r, s: their_geglu(F.linear(x, w)) * s + r,
        [(48, 32), (80, 32), (48, 40), (48, 1)],
    ),
    "activation, numbers, None and two results": (
        lambda x, w, s: tw.matmul(
            x,
            w,
            activation="silu",
            epilogue=lambda y, cap, s, none, n: (cap * tw.math.tanh(y / cap), y * s * n),
            epilogue_args=(3.0, s, None, 2),
        ),
        lambda x, w, s: (3 * torch.tanh(F.silu(x @ w) / 3), F.silu(x @ w) * s * 2),
        [(3, 16, 32), (32, 40), (40,)],
    ),
    "a bias in the epilogue": (
        lambda x, w, b: tw.linear(x, w, epilogue=lambda y, b: tw.math.gelu(y + b), epilogue_args=(b,)),
        lambda x, w, b: F.gelu(F.linear(x, w, b)),
        [(48, 32), (40, 32), (40,)],
    ),
    "a vector": (
        lambda x, w, r: tw.matmul(x, w, epilogue=lambda y, r: y * r, epilogue_args=(r,)),
        lambda x, w, r: (x @ w) * r,
        [(200, 32), (32,), (200,)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_gradients_in_float64(device, name):
    ours, theirs, shapes = CASES[name]
    inputs = leaves(device, *shapes)
    assert_same(outcome(ours, *inputs), outcome(theirs, *inputs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.exhaustive_on_host)])
@pytest.mark.parametrize("name", ["gate", "gate and epilogue", "activation, numbers, None and two results"])
def test_narrow_gradients_are_as_accurate_as_pytorchs(device, name, dtype):
    ours, theirs, shapes = CASES[name]
    assert_as_accurate_as_pytorch(ours, theirs, leaves(device, *shapes, dtype=dtype))


@pytest.mark.parametrize("only", range(4))
def test_one_gradient_alone(device, only):
    ours, theirs, shapes = CASES["gate and epilogue"]
    inputs = [x.requires_grad_(i == only) for i, x in enumerate(leaves(device, *shapes))]
    assert_same(outcome(ours, *inputs), outcome(theirs, *inputs))


def test_a_residual_keeps_only_the_operands(device):
    x, w, r = leaves(device, (5, 3), (7, 3), (5, 7))

    def ours(x, w, r):
        return tw.linear(x, w, epilogue=lambda y, r: y + r, epilogue_args=(r,))

    assert saved_by(lambda: ours(x, w, r))[1] == [(5, 3), (7, 3)]
    assert_same(outcome(ours, x, w, r), outcome(lambda x, w, r: F.linear(x, w) + r, x, w, r))


def test_an_epilogue_that_ignores_the_accumulator(device):
    x, w, r = leaves(device, (5, 3), (7, 3), (5, 7))
    _, *gradients = outcome(lambda x, w, r: tw.linear(x, w, epilogue=lambda y, r: r * r, epilogue_args=(r,)), x, w, r)
    assert_same(gradients, [0 * x, 0 * w, outcome(torch.square, r)[1]])


def test_sixteen_arguments(device):
    x, w, *scales = leaves(device, (5, 3), (7, 3), *[(5, 7)] * 16)

    def product(y, *scales):
        for scale in scales:
            y = y * scale
        return y

    ours = outcome(lambda x, w, *s: tw.linear(x, w, epilogue=product, epilogue_args=s), x, w, *scales)
    assert_same(ours, outcome(lambda x, w, *s: product(F.linear(x, w), *s), x, w, *scales))


def test_a_scale_of_an_int8_matmul(device):
    a = torch.arange(-12, 12, dtype=torch.int8, device=device).view(4, 6)
    (scale,) = leaves(device, (4,), dtype=torch.float32)
    ours = outcome(lambda s: tw.matmul(a, a.T, epilogue=lambda y, s: (y >> 1) * s, epilogue_args=(s,)), scale)
    assert_same(ours, outcome(lambda s: (a.double() @ a.double().T // 2).float() * s, scale))


def test_a_float16_accumulator_that_the_epilogue_brings_back_into_range(device):
    x = torch.full((1, 1), 512.0, dtype=torch.float16, device=device)
    scale = torch.full((1,), 2.0**-10, device=device, requires_grad=True)
    tw.matmul(x, x, epilogue=lambda y, s: y * s, epilogue_args=(scale,)).sum().backward()
    assert scale.grad.item() == 2**18


def test_a_float16_half_of_swiglu_may_overflow(device):
    x, w = (
        torch.tensor(y, dtype=torch.float16, device=device, requires_grad=True) for y in ([[512]], [[256], [2**-11]])
    )
    tw.linear(x, w, activation="swiglu").backward(torch.full_like(x, 2**-12))
    assert (x.grad.item(), w.grad.flatten().tolist()) == (2**-5, [2**-5, 2**14])


def stepped(y):
    if y > 1:
        return 1024 * y
    return y


@pytest.mark.parametrize("epilogue", [lambda y: tw.math.log(y - 1), lambda y: 1024 * tw.math.relu(y - 1), stepped])
def test_the_derivative_is_taken_where_the_forward_pass_was(device, epilogue):
    """The accumulator is just above 1, and bfloat16 would round it to 1."""
    x = torch.tensor([[1, 2**-10]], dtype=torch.bfloat16, device=device, requires_grad=True)
    tw.linear(x, torch.ones_like(x), epilogue=epilogue).sum().backward()
    assert x.grad.tolist() == [[1024, 1024]]


@pytest.mark.parametrize("gate", [geglu, lambda g, u: tw.math.relu(g) ** 2 * u / 2])
def test_a_smooth_gate_keeps_bfloat16(gate):
    x, w = leaves("cpu", (5, 3), (8, 3), dtype=torch.bfloat16)
    assert {x.dtype for x in tw.linear(x, w, gate=gate).grad_fn.saved_tensors} == {torch.bfloat16}


def test_float16_terms_may_be_larger_than_their_sum(device):
    x = torch.tensor([[300.0], [-300.0]], dtype=torch.float16, device=device)
    scale = torch.ones(1, dtype=torch.float16, device=device, requires_grad=True)
    tw.elementwise(lambda x, scale: x * scale)(x, scale).backward(x.abs())
    assert scale.grad.item() == 0


def test_an_epilogue_with_no_derivative_is_refused_at_the_call(device):
    x, w = leaves(device, (2, 3), (4, 3), dtype=torch.float32)
    with pytest.raises(RuntimeError, match=r"test_fused_gradients.py:\d+: `bitcast` has no derivative"):
        tw.linear(x, w, epilogue=lambda y: y.bitcast("int32").bitcast("float32"))


COLUMN_SUMS = {
    "a bias": (
        lambda x, w, b: tw.linear(x, w, b, activation="gelu"),
        lambda x, w, b: F.gelu(F.linear(x, w, b)),
        lambda n: [(2, 75, 16), (n, 16), (n,)],
    ),
    "a gate's bias and a scale": (
        lambda x, w, b, s, r: tw.linear(x, w, b, gate=geglu, epilogue=lambda y, s, r: y * s * r, epilogue_args=(s, r)),
        lambda x, w, b, s, r: their_geglu(F.linear(x, w, b)) * s * r,
        lambda n: [(2, 75, 16), (2 * n, 16), (2 * n,), (1, 1, n), (2, 75, 1)],
    ),
    "an elementwise function": (
        tw.elementwise(lambda x, scale, shift: tw.math.log(x * x * scale * scale + shift * shift + 1)),
        lambda x, scale, shift: torch.log(x * x * scale * scale + shift * shift + 1),
        lambda n: [(150, n), (n,), (1, n)],
    ),
}


@pytest.mark.parametrize("columns", [264, pytest.param(131, marks=pytest.mark.exhaustive_on_host)])
@pytest.mark.parametrize("name", COLUMN_SUMS)
def test_the_derivatives_kernel_adds_up_columns(hopper, name, columns):
    ours, theirs, shapes = COLUMN_SUMS[name]
    forget_choices()
    with mock.patch.object(ColumnSums, "launch", autospec=True, side_effect=ColumnSums.launch) as launch:
        assert_as_accurate_as_pytorch(ours, theirs, leaves(hopper, *shapes(columns), dtype=torch.bfloat16))
    assert launch.called
