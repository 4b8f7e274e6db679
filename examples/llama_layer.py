"""A Llama decoder layer in seven of Tilewright's kernels. Attention itself is PyTorch's.

It runs on the GPU if there is one, and on the host otherwise.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

import tilewright as tw

WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD = 256, 704, 4, 2, 64
EPS = 1e-5


@dataclass
class Weights:
    attention_norm: torch.Tensor
    qkv: torch.Tensor  # this has the rows of the three projections, one after another
    output: torch.Tensor
    mlp_norm: torch.Tensor
    gate_up: torch.Tensor  # the gate's rows come first
    down: torch.Tensor


@tw.elementwise
def rotate(first, second, cos, sin):
    """Applies the rotary embedding to a head's two halves. The tables are float32, and so the arithmetic is."""
    return first * cos - second * sin, second * cos + first * sin


def attend(qkv):
    """Attends over (batch, token, head, HEAD), and returns (batch, token, WIDTH)."""
    q, k, v = qkv.transpose(1, 2).split((HEADS, KV_HEADS, KV_HEADS), dim=1)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)


def layer(x, weights, cos, sin):
    qkv = tw.linear(tw.rms_norm(x, weights.attention_norm, eps=EPS), weights.qkv).unflatten(-1, (-1, HEAD))
    halves = qkv[:, :, : HEADS + KV_HEADS].chunk(2, dim=-1)
    rotate(*halves, cos, sin, out=halves)  # this rotates only the queries and keys, in place
    normed, x = tw.add_rms_norm(tw.linear(attend(qkv), weights.output), x, weights.mlp_norm, eps=EPS)
    hidden = tw.linear(normed, weights.gate_up, activation="swiglu")
    return tw.linear(hidden, weights.down, epilogue=lambda acc, skip: acc + skip, epilogue_args=(x,))


def layer_in_pytorch(x, weights, cos, sin):
    qkv = F.linear(F.rms_norm(x, (WIDTH,), weights.attention_norm, EPS), weights.qkv).unflatten(-1, (-1, HEAD))
    first, second = qkv[:, :, : HEADS + KV_HEADS].chunk(2, dim=-1)
    qkv[:, :, : HEADS + KV_HEADS] = torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)
    x = x + F.linear(attend(qkv), weights.output)
    gate, up = F.linear(F.rms_norm(x, (WIDTH,), weights.mlp_norm, EPS), weights.gate_up).chunk(2, dim=-1)
    return x + F.linear(F.silu(gate) * up, weights.down)


def random(*shape):
    """Returns a random array, scaled so that a matmul keeps the size of its input."""
    return (torch.randn(shape) / shape[-1] ** 0.5).to(device, torch.bfloat16)


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
weights = Weights(
    attention_norm=1 + random(WIDTH),
    qkv=random((HEADS + 2 * KV_HEADS) * HEAD, WIDTH),
    output=random(WIDTH, WIDTH),
    mlp_norm=1 + random(WIDTH),
    gate_up=random(2 * HIDDEN, WIDTH),
    down=random(WIDTH, HIDDEN),
)
x = random(2, 50, WIDTH) * WIDTH**0.5
angles = torch.arange(50, device=device)[:, None, None] * 500_000 ** -(torch.arange(0, HEAD, 2, device=device) / HEAD)
tables = angles.cos(), angles.sin()

exact = layer_in_pytorch(x.double(), Weights(*(w.double() for w in vars(weights).values())), *tables)
ours, eager = ((f(x, weights, *tables) - exact).norm() / exact.norm() for f in (layer, layer_in_pytorch))
assert ours < 2 * eager
print(f"The layer on {device} is right: its error against float64 is {ours:.2%}, and eager PyTorch's {eager:.2%}.")
