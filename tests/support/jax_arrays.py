"""JAX's arrays for tests, and what XLA is asked to run."""

import re

import jax
import jax.numpy as jnp
import numpy as np


def normal(*shape, dtype="float32", seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def assert_trees_close(found, expected, tolerance=2e-5):
    """The tolerance is relative to the largest element of each array."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert ours.shape == theirs.shape
        ours, theirs = (np.asarray(x).astype(np.float64) for x in (ours, theirs))
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.nanmax(abs(theirs), initial=0))


def lowered(function, *arguments):
    return jax.jit(function).lower(*arguments).as_text()


def operands_of_calls(function, *arguments):
    """Gives the names of each FFI call's operands in the lowered program."""
    return [x.split(", ") for x in re.findall(r"custom_call @tilewright\((.*?)\)", lowered(function, *arguments))]
