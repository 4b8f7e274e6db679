"""Attention as training and serving use it: packed documents, a mask written as a function, and a paged cache.

It runs on the GPU if there is one, and on the host otherwise.
"""

import torch
import torch.nn.functional as F

import tilewright as tw

HEADS, KV_HEADS, HEAD, TOKENS, WINDOW, PAGE = 4, 2, 64, 192, 50, 16


def in_pytorch(q, k, v, seen):
    """Attends in float64, under a dense mask."""
    return F.scaled_dot_product_attention(q.double(), k.double(), v.double(), seen, enable_gqa=True)


def check(name, ours, exact):
    error = (ours - exact).norm() / exact.norm()
    assert error < 0.01
    print(f"{name} on {device} is right: its error against float64 is {error:.2%}.")


def in_window_or_first(b, h, i, j, first):
    """Shows a query the recent keys, and the first few. The kernel skips every tile that has neither."""
    return (j <= i) & ((i - j < WINDOW) | (j < first))


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
# A model's projections have each token's heads together. The transposed views need no copy.
q, k, v = (
    torch.randn(1, TOKENS, heads, HEAD).to(device, torch.bfloat16).transpose(1, 2).requires_grad_()
    for heads in (HEADS, KV_HEADS, KV_HEADS)
)
j = torch.arange(TOKENS, device=device)
i = j[:, None]

# Training: three documents lie end to end, and each sees only itself.
boundaries = torch.tensor([0, 100, 117, TOKENS], device=device)
out = tw.attention(q, k, v, causal=True, cu_seqlens_q=boundaries, cu_seqlens_k=boundaries)
documents = torch.bucketize(j, boundaries, right=True)
exact = in_pytorch(q, k, v, (j <= i) & (documents[i] == documents[j]))
check("Packed attention", out, exact)
check("The keys' gradient", *(torch.autograd.grad(x.square().sum(), k)[0].double() for x in (out, exact)))

q, k, v = q.detach(), k.detach(), v.detach()
out = tw.attention(q, k, v, mask=in_window_or_first, score_args=(4,))
check("A mask function", out, in_pytorch(q, k, v, in_window_or_first(0, 0, i, j, 4)))

# Decoding: the cache is scattered over a pool of pages, and only the device knows how long it is.
table, lengths = torch.randperm(TOKENS // PAGE).to(device)[None], torch.tensor([150], device=device)
pools = [x[0].unflatten(1, (-1, PAGE)).transpose(0, 1)[table[0].argsort()] for x in (k, v)]
query = q[:, :, 149:150]
out = tw.attention(query, *pools, block_table=table, kv_lengths=lengths)
check("Paged decoding", out, in_pytorch(query, k, v, j[None] < 150))
