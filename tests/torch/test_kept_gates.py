"""A frozen, gated MLP in bfloat16 keeps its activation's result, and finds `up` again from that."""

import pytest
import torch

from tilewright.torch.blocks import stages
from tilewright.torch.blocks.activations import activation_of
from tilewright.torch.blocks.projection import Linear, Projection
from tilewright.torch.blocks.tape import run

from support.blocks import ACTIVATIONS

GATES = [
    0.0,
    -0.0,
    1e-38,
    -1e-35,
    1e-20,
    -1e-6,
    0.01,
    -0.3,
    1.0,
    -2.0,
    5.0,
    -8.0,
    -14.0,
    -60.0,
    -88.0,
    -200.0,
    3e4,
    -3e4,
]
UPS = [0.0, -0.0, 1e-30, -1e-5, 0.7, -3.0, 1e4, -1e10]


def through_identities(name, x):
    """Returns the activation of the halves of `x`, and the gradient of its sum."""
    eye, x = torch.eye(x.shape[1]).to(x), x.clone().requires_grad_()
    width = len(eye) // 2
    halves, down = [Linear(half) for half in eye.chunk(2)], Projection([Linear(eye[:width, :width])])
    y, _ = run(stages.Mlp(stages.Entry(None, Projection(halves)), activation_of(name, True), down, False), x.dtype, x)
    return y.detach(), *torch.autograd.grad(y.sum(), x)


@pytest.mark.parametrize(
    "name", [x if x == "silu" else pytest.param(x, marks=pytest.mark.exhaustive_on_host) for x in ACTIVATIONS]
)
def test_every_pair_has_its_result_and_gradient(device, name):
    gate, up = (x.bfloat16().to(device) for x in torch.meshgrid(torch.tensor(GATES), torch.tensor(UPS), indexing="ij"))
    x = torch.cat([gate, up], 1)
    exact = x.double().requires_grad_()
    result = ACTIVATIONS[name](exact[:, : len(UPS)]) * exact[:, len(UPS) :]
    (gradient,) = torch.autograd.grad(result.sum(), exact)
    found, of_x = through_identities(name, x)

    # The tails of an activation are approximated to a small part of `up`, and a tiny gate counts as zero.
    size, is_kink = up.double().abs(), (gate != 0) & (gate.abs() < 1e-30) & (name == "relu")
    assert ((found - result).abs() <= 2**-7 * result.abs() + 1e-4 * size * (gate < -1) + 1e-30 * size + 1e-37).all()
    slack = torch.cat([size * (1e-3 + is_kink) + 1e-7, torch.full_like(size, 1e-4)], 1)
    assert ((of_x - gradient).abs() <= 2**-6 * gradient.abs() + slack).all()


def test_a_gate_of_zero_hides_no_infinity(device):
    eye = torch.eye(16, dtype=torch.bfloat16, device=device)
    halves = [Linear(eye * 0), Linear(eye * 1e30)]
    stage = stages.Mlp(
        stages.Entry(None, Projection(halves)), activation_of("silu", True), Projection([Linear(eye)]), False
    )
    assert run(stage, eye.dtype, torch.full_like(eye, 1e30).requires_grad_())[0].isnan().all()
