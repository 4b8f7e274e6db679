"""`linear_cross_entropy` under `jit` and `grad`, on each of its paths."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilewright as tw
from tilewright.ops.head import chunks

from support.jax_arrays import assert_trees_close

SLOW = [pytest.param(*x, marks=pytest.mark.exhaustive_on_host) for x in (("sum", 5), ("none", 5), ("none", 41))]


@pytest.mark.parametrize(("reduction", "rows"), [("sum", 41), *SLOW])
def test_it_is_the_plain_loss(device, monkeypatch, reduction, rows):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 0)
    monkeypatch.setattr(chunks, "LEAST_CLASS_BYTES", 128)  # A chunk then has 32 rows.
    random = np.random.default_rng(0)
    arrays = [jnp.asarray(random.standard_normal(shape, np.float32) / 2) for shape in ((2, rows, 16), (37, 16), (37,))]
    target = jnp.asarray(random.integers(-1, 4, (2, rows)))

    def ours(x, weight, bias):
        return jnp.sum(tw.linear_cross_entropy(x, weight, target, bias=bias, reduction=reduction, ignore_index=-1)) / 3

    def plain(x, weight, bias):
        logits = x @ weight.T + bias
        return -jnp.sum(jax.nn.log_softmax(logits) * jax.nn.one_hot(target, 37)) / 3

    assert_trees_close(*(jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(*arrays) for loss in (ours, plain)))
