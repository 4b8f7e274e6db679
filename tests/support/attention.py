"""A float64 reference for attention, and seeded inputs."""

import math

import torch

import tilewright as tw


def inputs(batch, heads, kv_heads, queries, keys, dim, value_dim=None, dtype=torch.bfloat16, device="cpu", seed=0):
    """Returns q, k and v as a model has them, with the heads inside the rows."""
    generator = torch.Generator().manual_seed(seed)
    shapes = (queries, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, value_dim or dim)
    return [torch.randn(batch, *x, generator=generator).to(device, dtype).transpose(1, 2) for x in shapes]


def visibility(q, keys, causal=False, window=None, cu_seqlens_q=None, cu_seqlens_k=None, kv_lengths=None):
    """Returns the (B, 1, S, T) bools that the positions give, and which queries and keys belong to a sequence."""
    batch, queries = q.shape[0], q.shape[2]
    visible = torch.zeros(batch, 1, queries, keys, dtype=torch.bool, device=q.device)
    own_queries, own_keys = visible[:, :, :, :1].new_zeros(batch, 1, queries, 1), visible.new_zeros(batch, 1, keys, 1)
    if cu_seqlens_q is None:
        spans = [(b, 0, queries, 0, keys if kv_lengths is None else int(kv_lengths[b])) for b in range(batch)]
    else:
        qs, ks = cu_seqlens_q.tolist(), cu_seqlens_k.tolist()
        spans = [(0, qs[n], qs[n + 1], ks[n], ks[n + 1]) for n in range(len(qs) - 1)]
    before, after = (math.inf if x is None else x for x in window or (None, None))
    for b, q0, q1, k0, k1 in spans:
        own = torch.arange(q1 - q0, device=q.device) + (0 if causal == "top_left" else (k1 - k0) - (q1 - q0))
        distance = torch.arange(k1 - k0, device=q.device) - own[:, None]
        visible[b, 0, q0:q1, k0:k1] = (distance >= -before) & (distance <= (0 if causal else after))
        own_queries[b, 0, q0:q1], own_keys[b, 0, k0:k1] = True, True
    return visible, own_queries, own_keys


def reference(
    q, k, v, *, mask=None, scale=None, softcap=None, sinks=None, score_mod=None, score_args=(), block_table=None,
    dtype=torch.float64, **positions,
):  # fmt: skip
    """Returns the result and the lse, computed in `dtype` as plain PyTorch would. It can be differentiated."""
    if block_table is not None:
        table = block_table.long().clamp(0, len(k) - 1)
        k, v = (x[table].transpose(1, 2).flatten(2, 3) for x in (k, v))
    visible, own_queries, own_keys = visibility(q, k.shape[2], **positions)
    q = torch.where(own_queries, q, 0).to(dtype)
    k, v = (torch.where(own_keys, x, 0).to(dtype).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    index = [torch.arange(n, device=q.device).reshape(-1, *[1] * (3 - axis)) for axis, n in enumerate(scores.shape)]
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if score_mod is not None:
        scores = score_mod(scores, *index, *score_args).to(dtype)
    if callable(mask):
        mask = mask(*index, *score_args)
    if mask is not None and mask.is_floating_point():
        scores, mask = scores + mask.to(dtype), mask != -math.inf
    scores = scores.masked_fill(~(visible if mask is None else visible & mask), -math.inf)
    extra = scores.new_full((1,), -math.inf) if sinks is None else sinks.to(dtype)[:, None, None]
    scores = torch.cat([scores, extra.expand(*scores.shape[:3], 1)], -1)
    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    weights = scores.softmax(-1).masked_fill(is_empty, 0)[..., :-1]
    return weights @ v, scores.logsumexp(-1).masked_fill(is_empty[..., 0], -math.inf)


def error(found, expected):
    return ((found.double() - expected).norm() / expected.norm().clamp(min=1e-3)).item()


def check(q, k, v, *, backward=True, kernel=None, **keywords):
    """Holds the result, the lse and the gradients to twice the error of PyTorch's own arithmetic in that dtype."""
    named = {"q": q, "k": k, "v": v, "sinks": keywords.pop("sinks", None)}
    d_out = torch.randn(*q.shape[:3], v.shape[3], generator=torch.Generator().manual_seed(1)).to(q)

    def run(function, dtype=None):
        leaves = {n: x.detach().to(dtype).requires_grad_(backward) for n, x in named.items() if x is not None}
        out, lse = function(**leaves, **keywords)
        gradients = torch.autograd.grad(out, list(leaves.values()), d_out.to(out)) if backward else ()
        return dict(zip(["out", "lse", *(f"d{n}" for n in leaves)], [out.detach(), lse.detach(), *gradients]))

    ours = run(lambda **x: tw.attention(**x, return_lse=True, kernel=kernel))
    exact, theirs = run(reference, torch.float64), run(lambda **x: reference(**x, dtype=q.dtype))
    assert torch.equal(ours["lse"] == -math.inf, exact["lse"] == -math.inf)
    for name in exact:
        found, expected, plain = (x[name].nan_to_num(math.nan, math.inf, 0) for x in (ours, exact, theirs))
        limit = max(2 * error(plain, expected), 2 * torch.finfo(q.dtype).eps if q.dtype.itemsize > 2 else 0, 1e-14)
        limit = max(limit, torch.finfo(q.dtype).eps * (4 if name == "dsinks" else 0.5))
        assert error(found, expected) <= limit, f"{name}: {error(found, expected):.3g} > {limit:.3g}"
    return ours
