"""A mixture-of-experts layer, in bfloat16 and in block-scaled FP8. Choosing and sorting the tokens is PyTorch's.

The experts' loads never reach the host, so a CUDA graph can hold the whole layer. It runs on the GPU if there is one,
and on the host otherwise.
"""

import torch
import torch.nn.functional as F

import tilewright as tw

TOKENS, WIDTH, HIDDEN, EXPERTS, CHOSEN = 100, 256, 384, 8, 2
ACTIVATIONS, WEIGHTS = (tw.QuantFormat("float8_e4m3fn", block=(rows, 128)) for rows in (1, 128))


def route(x, router):
    """Returns each token's experts, and their shares in its result."""
    logits, experts = tw.linear(x, router, out_dtype="float32").topk(CHOSEN)
    return experts, tw.softmax(logits)


def mixture(x, router, gate_up, down, quantize=None):
    """`gate_up` is (EXPERTS, 2 * HIDDEN, WIDTH), and `down` is (EXPERTS, WIDTH, HIDDEN)."""
    experts, shares = route(x, router)
    experts, order = experts.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(EXPERTS, device=x.device), right=True)

    rows, shares = x[order // CHOSEN], shares.view(-1, 1)[order]
    if quantize:
        rows = tw.quantize(rows, quantize)
    hidden = tw.grouped_matmul(rows, gate_up.mT, ends, activation="swiglu", quantize=quantize)
    rows = tw.grouped_matmul(hidden, down.mT, ends, epilogue=lambda acc, share: acc * share, epilogue_args=(shares,))
    return tw.sum(rows[order.argsort()].view(len(x), CHOSEN, -1), axis=1)


def mixture_in_float64(x, router, gate_up, down):
    experts, shares = route(x, router)
    out = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(EXPERTS):
        gate, up = F.linear(x.double(), gate_up[expert].double()).chunk(2, dim=-1)
        out += F.linear(F.silu(gate) * up, down[expert].double()) * (shares * (experts == expert)).sum(1, keepdim=True)
    return out


def random(*shape):
    """Returns a random array, scaled so that a matmul keeps the size of its input."""
    return (torch.randn(shape) / shape[-1] ** 0.5).to(device, torch.bfloat16)


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
x, router = random(TOKENS, WIDTH) * WIDTH**0.5, random(EXPERTS, WIDTH)
gate_up, down = random(EXPERTS, 2 * HIDDEN, WIDTH), random(EXPERTS, WIDTH, HIDDEN)

exact = mixture_in_float64(x, router, gate_up, down)
plain = mixture(x, router, gate_up, down)
fp8 = mixture(x, router, tw.quantize(gate_up, WEIGHTS), tw.quantize(down, WEIGHTS), ACTIVATIONS)
errors = [(y - exact).norm() / exact.norm() for y in (plain, fp8)]
assert errors[0] < 0.01 and errors[1] < 0.1
print(f"The layer on {device} is right: its error is {errors[0]:.2%} in bfloat16, and {errors[1]:.2%} in FP8.")
