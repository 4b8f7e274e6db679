"""Trains a Llama decoder layer that is all Tilewright's kernels, as one graph of `torch.compile`.

It runs on the GPU if there is one, and on the host otherwise. `llama_layer_jax.py` has the same layer in JAX.
"""

import torch
import torch.nn.functional as F

import tilewright as tw

WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD, TOKENS, VOCABULARY = 256, 704, 4, 2, 64, 50, 500
EPS = 1e-5


def split_heads(qkv):
    """Returns Q, K and V as (batch, head, token, HEAD). They are views."""
    return qkv.unflatten(-1, (-1, HEAD)).transpose(1, 2).split((HEADS, KV_HEADS, KV_HEADS), dim=1)


def loss_of(w, x, labels, cos, sin):
    q, k, v = split_heads(tw.linear(tw.rms_norm(x, w["attention_norm"], eps=EPS), w["qkv"]))
    attended = tw.attention(tw.rope(q, cos, sin), tw.rope(k, cos, sin), v, causal=True).transpose(1, 2).flatten(2)
    normed, x = tw.add_rms_norm(tw.linear(attended, w["output"]), x, w["mlp_norm"], eps=EPS)
    hidden = tw.linear(normed, w["gate_up"], gate=lambda gate, up: tw.math.silu(gate) * up)
    x = tw.linear(hidden, w["down"], epilogue=lambda acc, skip: acc + skip, epilogue_args=(x,))
    return tw.linear_cross_entropy(x, w["head"], labels)


def loss_in_pytorch(w, x, labels, cos, sin):
    def rotated(heads):
        first, second = heads.chunk(2, dim=-1)
        return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1).to(heads.dtype)

    q, k, v = split_heads(F.linear(F.rms_norm(x, (WIDTH,), w["attention_norm"], EPS), w["qkv"]))
    attended = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
    x = x + F.linear(attended.transpose(1, 2).flatten(2), w["output"])
    gate, up = F.linear(F.rms_norm(x, (WIDTH,), w["mlp_norm"], EPS), w["gate_up"]).chunk(2, dim=-1)
    logits = F.linear(x + F.linear(F.silu(gate) * up, w["down"]), w["head"])
    return F.cross_entropy(logits.flatten(0, 1).to(torch.promote_types(x.dtype, torch.float32)), labels.flatten())


def gradients(function, w, x):
    """Returns the gradients of all the weights as one vector."""
    found = torch.autograd.grad(function(w, x, labels, cos, sin), list(w.values()))
    return torch.cat([gradient.flatten() for gradient in found])


def random(*shape):
    """Returns a random array, scaled so that a matmul keeps the size of its input."""
    return (torch.randn(shape) / shape[-1] ** 0.5).to(device, torch.bfloat16)


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
weights = {
    "attention_norm": 1 + random(WIDTH),
    "qkv": random((HEADS + 2 * KV_HEADS) * HEAD, WIDTH),  # The rows of the three projections follow one another.
    "output": random(WIDTH, WIDTH),
    "mlp_norm": 1 + random(WIDTH),
    "gate_up": random(2 * HIDDEN, WIDTH),  # The gate's rows come first.
    "down": random(WIDTH, HIDDEN),
    "head": random(VOCABULARY, WIDTH),
}
weights = {name: w.requires_grad_() for name, w in weights.items()}
x, labels = random(2, TOKENS, WIDTH) * WIDTH**0.5, torch.randint(VOCABULARY, (2, TOKENS), device=device)
angles = torch.arange(TOKENS, device=device)[:, None] * 500_000 ** -(torch.arange(0, HEAD, 2, device=device) / HEAD)
cos, sin = angles.cos(), angles.sin()
compiled = torch.compile(loss_of, fullgraph=True)

exact = gradients(loss_in_pytorch, {name: w.double() for name, w in weights.items()}, x.double())
ours, eager = ((gradients(f, weights, x) - exact).norm() / exact.norm() for f in (compiled, loss_in_pytorch))
assert ours < 2 * eager
print(f"The gradients on {device} are right: their error against float64 is {ours:.2%}, and eager's {eager:.2%}.")

optimizer, losses = torch.optim.AdamW(weights.values(), lr=2e-3), []
for _ in range(10):
    loss = compiled(weights, x, labels, cos, sin)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
assert losses[-1] < losses[0] / 2
print(f"In {len(losses)} steps the loss fell from {losses[0]:.2f} to {losses[-1]:.2f}.")
