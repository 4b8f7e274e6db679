"""Gradients that pass a quantized weight, under `jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilewright as tw
import tilewright.jax

from support.jax_arrays import assert_trees_close, normal
from support.matmuls import refused

INT4 = tw.QuantFormat("int4", (1, 8), zero_points=True)


@pytest.mark.parametrize("panel_bytes", [1, 1 << 20])
def test_gated_experts(device, panel_bytes, monkeypatch):
    monkeypatch.setattr("tilewright.ops.quantize.panels.PANEL_BYTES", panel_bytes)
    monkeypatch.setattr("tilewright.ops.quantize.panels._GRAIN", 8)
    x, bias, w = normal(7, 24), normal(2, 16), tw.quantize(normal(2, 16, 24), INT4)
    ends, groups = jnp.array([3, 7]), np.repeat([0, 1], [3, 4])

    def ours(x, bias, w):
        return tw.grouped_matmul(x, w.mT, ends, bias=bias, gate=lambda g, u: tw.math.tanh(g) * u).sum()

    def theirs(x, bias, w):
        y = (x[:, None] * w[groups]).sum(-1) + bias[groups]
        return (jnp.tanh(y[:, :8]) * y[:, 8:]).sum()

    assert_trees_close(jax.jit(jax.grad(ours, (0, 1)))(x, bias, w), jax.grad(theirs, (0, 1))(x, bias, w.dequantize()))


def test_the_scales_have_no_gradient():
    x, w = normal(7, 24), tw.quantize(normal(16, 24), INT4)
    with refused(RuntimeError, "a Quantized has none"):
        jax.grad(lambda s: tw.linear(x, tw.Quantized(w.values, s, INT4, zero_points=w.zero_points)).sum())(w.scales)
