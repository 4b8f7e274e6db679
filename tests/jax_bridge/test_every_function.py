"""Every array function under `jit`, `grad` and `vmap`."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright.jax

from support.jax_arrays import assert_trees_close, lowered
from support.operators import OPERATORS, Data

QUICK = "add_rms_norm", "linear_int4", "grouped_matmul", "rope"


def names(keep=lambda entry: True):
    chosen = [name for name, entry in OPERATORS.items() if entry.allocates and keep(entry)]
    return [pytest.param(x, marks=() if x in QUICK else pytest.mark.exhaustive_on_host) for x in chosen]


def as_jax(x):
    if x.is_floating_point():
        return jnp.asarray(x.double().numpy().astype(jnp.dtype(str(x.dtype).removeprefix("torch."))))
    return jnp.asarray(x.numpy())


def case(name, dtype=torch.float32, seed=0, variant=0):
    """Gives an entry as a function of its arrays, those arrays, and all its inputs as PyTorch's."""
    entry, data = OPERATORS[name], Data(24, 16, 32, dtype, (2,), seed)
    chance = random.Random(variant)
    data.choice = lambda *options: chance.choice(options) if variant else options[0]  # A seed changes only the values.
    inputs = entry.inputs(data)
    arrays = {key: jax.tree.map(as_jax, x) for key, x in inputs.items() if isinstance(x, torch.Tensor | tw.Quantized)}
    return lambda arrays: (entry.call or entry.function)(**inputs | arrays, out=None), arrays, inputs


@pytest.mark.parametrize("name", names())
def test_jit_gives_the_bits_of_an_eager_call_from_one_ffi_call(name, device):
    function, arrays, _ = case(name, torch.bfloat16 if device == "cuda" else torch.float32)
    found, expected = jax.jit(function)(arrays), function(arrays)
    assert_trees_close(found, expected, 0)
    assert [x.dtype for x in jax.tree.leaves(found)] == [x.dtype for x in jax.tree.leaves(expected)]
    text = lowered(function, arrays)
    assert text.count("custom_call") == text.count("custom_call @tilewright") == 1 + (name == "conv_quantizing")


@pytest.mark.parametrize("name", names(lambda entry: entry.differentiable))
def test_gradients_match_float64(name):
    function, arrays, inputs = case(name)
    floats = {key: x for key, x in arrays.items() if isinstance(x, jax.Array) and x.dtype == jnp.float32}
    floats = {key: x for key, x in floats.items() if key not in ("cos", "sin")}
    exact = {key: inputs[key].double().requires_grad_() for key in floats}
    for key, x in inputs.items():
        if isinstance(x, tw.Quantized):
            inputs[key] = x.dequantize(out_dtype="float64")
        elif isinstance(x, torch.Tensor) and key not in exact:
            inputs[key] = x.double() if x.is_floating_point() else x.long()
    results = [x for x in jax.tree.leaves(OPERATORS[name].reference(**inputs | exact)) if x.is_floating_point()]
    weights = [np.random.default_rng(i).standard_normal(tuple(x.shape)) for i, x in enumerate(results)]
    expected = torch.autograd.grad(results, list(exact.values()), list(map(torch.tensor, weights)))

    def loss(floats):
        found = [x for x in jax.tree.leaves(function(arrays | floats)) if x.dtype == jnp.float32]
        return sum((x * w).sum() for x, w in zip(found, weights, strict=True))

    assert_trees_close(jax.jit(jax.grad(loss))(floats), dict(zip(exact, expected, strict=True)))


@pytest.mark.parametrize("name", names())
@pytest.mark.parametrize("variant", [0, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in range(1, 5))])
def test_vmap_matches_a_loop(name, variant):
    """The first variant maps the first array, and the others map some at random under other settings."""
    (function, shared, _), chance = case(name, variant=variant), random.Random(f"{name} {variant}")
    keys = chance.sample(list(shared), chance.randint(1, len(shared))) if variant else list(shared)[:1]
    members = [{key: case(name, seed=seed, variant=variant)[1][key] for key in keys} for seed in (1, 2, 3)]

    def stacked(trees):
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)

    found = jax.jit(jax.vmap(lambda member: function(shared | member)))(stacked(members))
    assert_trees_close(found, stacked([function(shared | member) for member in members]))
