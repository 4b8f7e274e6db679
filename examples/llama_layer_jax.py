"""Trains a Llama decoder layer under `jax.jit`. Tilewright's kernels do all its arithmetic, in both passes.

It runs on the GPU if JAX has one, and on the host otherwise.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

import tilewright as tw

BATCH, TOKENS, WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD = 2, 50, 256, 704, 4, 2, 64
EPS, RATE, STEPS = 1e-5, 4.0, 10


class Weights(NamedTuple):
    attention_norm: jax.Array
    qkv: jax.Array  # This has the rows of the three projections, one after another.
    output: jax.Array
    mlp_norm: jax.Array
    gate_up: jax.Array  # The gate's rows come first.
    down: jax.Array


def split_heads(qkv):
    """Returns Q, K and V as (batch, head, token, HEAD). The kernels read these views in place."""
    return jnp.split(qkv.reshape(BATCH, TOKENS, -1, HEAD).swapaxes(1, 2), (HEADS, HEADS + KV_HEADS), axis=1)


def join_heads(x):
    return x.swapaxes(1, 2).reshape(BATCH, TOKENS, WIDTH)


def layer(weights, x, cos, sin):
    q, k, v = split_heads(tw.linear(tw.rms_norm(x, weights.attention_norm, eps=EPS), weights.qkv))
    attended = join_heads(tw.attention(tw.rope(q, cos, sin), tw.rope(k, cos, sin), v, causal=True))
    normed, x = tw.add_rms_norm(tw.linear(attended, weights.output), x, weights.mlp_norm, eps=EPS)
    hidden = tw.linear(normed, weights.gate_up, gate=lambda gate, up: tw.math.silu(gate) * up)
    return tw.linear(hidden, weights.down, epilogue=lambda acc, skip: acc + skip, epilogue_args=(x,))


def layer_in_jax(weights, x, cos, sin):
    def norm(x, weight):
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + EPS) * weight

    def rotate(x):
        first, second = jnp.split(x, 2, axis=-1)
        return jnp.concatenate((first * cos - second * sin, second * cos + first * sin), -1).astype(x.dtype)

    q, k, v = split_heads(norm(x, weights.attention_norm) @ weights.qkv.T)
    k, v = (jnp.repeat(each, HEADS // KV_HEADS, axis=1) for each in (rotate(k), v))
    scores = jnp.where(jnp.tri(TOKENS, dtype=bool), rotate(q) @ k.mT * HEAD**-0.5, -jnp.inf)
    x = x + join_heads(jax.nn.softmax(scores) @ v) @ weights.output.T
    gate, up = jnp.split(norm(x, weights.mlp_norm) @ weights.gate_up.T, 2, axis=-1)
    return x + (jax.nn.silu(gate) * up) @ weights.down.T


def loss_of(weights, layer, dtype):
    """Runs the layer in `dtype`, and returns its squared distance from the identity."""
    weights, inputs = jax.tree.map(lambda array: array.astype(dtype), (weights, x))
    return jnp.mean((layer(weights, inputs, angles_cos, angles_sin) - x) ** 2)


@jax.jit
def step(weights):
    loss, gradients = jax.value_and_grad(loss_of)(weights, layer, jnp.bfloat16)
    return jax.tree.map(lambda weight, gradient: weight - RATE * gradient, weights, gradients), loss


def random(seed, *shape):
    """Returns a random array, scaled so that a matmul keeps the size of its input."""
    return jax.random.normal(jax.random.key(seed), shape) / shape[-1] ** 0.5


weights = Weights(
    attention_norm=1 + random(0, WIDTH),
    qkv=random(1, (HEADS + 2 * KV_HEADS) * HEAD, WIDTH),
    output=random(2, WIDTH, WIDTH),
    mlp_norm=1 + random(3, WIDTH),
    gate_up=random(4, 2 * HIDDEN, WIDTH),
    down=random(5, WIDTH, HIDDEN),
)
x = random(6, BATCH, TOKENS, WIDTH) * WIDTH**0.5
angles = jnp.arange(TOKENS)[:, None] * 500_000 ** -(jnp.arange(0, HEAD, 2) / HEAD)
angles_cos, angles_sin = jnp.cos(angles), jnp.sin(angles)

gradients_of = jax.jit(jax.grad(loss_of), static_argnums=(1, 2))
with jax.enable_x64():
    exact = gradients_of(weights, layer_in_jax, jnp.float64)
ours, theirs = (
    max(jnp.linalg.norm(found - right) / jnp.linalg.norm(right) for found, right in zip(gradients, exact, strict=True))
    for gradients in (gradients_of(weights, layer, jnp.bfloat16), gradients_of(weights, layer_in_jax, jnp.bfloat16))
)
assert ours < 2 * theirs

losses = []
for _ in range(STEPS):
    weights, loss = step(weights)
    losses.append(float(loss))
assert losses[-1] < losses[0] / 2
print(
    f"The layer on {jax.default_backend()} is right: its gradients' error against float64 is {ours:.2%}, and JAX's own "
    f"{theirs:.2%}. In {STEPS} steps the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}."
)
