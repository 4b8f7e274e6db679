"""A float64 reference for attention, seeded inputs, and the means to run a test on each family of its kernels."""

import contextlib
import math
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import tilewright as tw
from tilewright.base.bounded import forget_choices
from tilewright.catalog import selection
from tilewright.runtime import rehearsals

# A family has the start of its forward kernel's name, that of its backward kernel's, and a dtype.
FAMILIES = {
    "hopper": ("hopper_attention", "hopper_attention_backward_fused", torch.bfloat16),
    "decode": ("hopper_decode", "hopper_attention_backward_separate", torch.bfloat16),
    "ampere": ("ampere_attention", "ampere_attention_backward", torch.bfloat16),
    "portable": ("portable_attention", "portable_attention_backward", torch.float32),
}


@contextlib.contextmanager
def kernels(forward="", backward=""):
    """Has each pass take its best kernel whose name starts so. It gives a list of the names, one for each new plan."""
    names, select = [], selection.select

    def choose(args, wanted=None):
        if args.name not in ("attention", "attention_backward"):
            return select(args, wanted)
        if start := forward if args.name == "attention" else backward:
            if start.endswith("_fused") and (args.rules.is_deterministic or max(args.traits[:2]) > 128):
                start = start.removesuffix("_fused")
            (wanted, *_) = tw.find_kernels(args, filter=lambda metadata: metadata.name.startswith(start))
        kernel = select(args, wanted)
        if rehearsals.active.get() is None:
            names.append(kernel.metadata.name)
        return kernel

    forget_choices()
    with mock.patch.object(selection, "select", choose):
        yield names
    forget_choices()


class Backend(NamedTuple):
    """Makes a test's arrays for one family of kernels on one device."""

    family: str
    device: str
    dtype: torch.dtype

    def inputs(self, queries, keys, batch=2, heads=4, kv_heads=2, dim=64, value_dim=None, seed=0):
        """The defaults let tests share their compiled kernels."""
        return inputs(batch, heads, kv_heads, queries, keys, dim, value_dim, self.dtype, self.device, seed)

    def integers(self, values, dtype=torch.int32):
        return torch.as_tensor(values, dtype=dtype, device=self.device)

    def random(self, *shape, seed=0):
        """Returns float32 numbers from 0 to 1."""
        return torch.rand(shape, generator=torch.Generator().manual_seed(seed)).to(self.device)


@contextlib.contextmanager
def confined(target, family):
    """Confines attention to one family of kernels. The fixture `backend` gets its cases from `backends`."""
    forward, backward, dtype = FAMILIES[family]
    simulated = tw.simulate(multiprocessors=4) if target == "simulator" else contextlib.nullcontext()
    with simulated, kernels(forward, backward) as names:
        yield Backend(family, "cuda" if target == "gpu" else "cpu", dtype)
    assert names, "no kernel was chosen"


def backends(*quick, targets=("cpu", "simulator", "gpu")):
    """Runs a test on the host, and with each family in the simulator and on a GPU.

    Simulated kernels are slow to compile, so only the `quick` families run there by default.
    """
    cases = [pytest.param(("cpu", "portable"), id="cpu")]
    for family in FAMILIES:
        slow = () if family in quick else pytest.mark.exhaustive
        gpu = pytest.mark.hopper if family in ("hopper", "decode") else pytest.mark.gpu
        cases.append(pytest.param(("simulator", family), id=f"simulator-{family}", marks=slow))
        cases.append(pytest.param(("gpu", family), id=f"gpu-{family}", marks=gpu))
    return pytest.mark.parametrize("backend", [x for x in cases if x.values[0][0] in targets], indirect=True)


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


def both_passes(function, q, k, v, d_out=None, d_lse=None, *, sinks=None, **keywords):
    """Returns by name the result, the lse and, given `d_out`, the gradients. `d_lse` is zero by default."""
    named = {"q": q, "k": k, "v": v, "sinks": sinks}
    leaves = {name: x.detach().requires_grad_(d_out is not None) for name, x in named.items() if x is not None}
    out, lse = function(**leaves, **keywords)
    found = {"out": out.detach(), "lse": lse.detach()}
    if d_out is not None:
        seeds = d_out.to(out), torch.zeros_like(lse) if d_lse is None else d_lse.to(lse)
        gradients = torch.autograd.grad((out, lse), list(leaves.values()), seeds)
        found |= {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}
    return found


def attend(*arrays, **keywords):
    """It is `both_passes` of `tw.attention`."""
    return both_passes(lambda **x: tw.attention(**x, return_lse=True), *arrays, **keywords)


def gradients_for(q, v):
    """Returns seeded gradients of the result and of the lse, which the dtype of `q` holds exactly."""
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(*q.shape[:3], *x, generator=generator).to(q) for x in ((v.shape[3],), ())]


def check(q, k, v, *, backward=True, kernel=None, sinks=None, **keywords):
    """Holds the result, the lse and the gradients to twice the error of PyTorch's own arithmetic in that dtype."""
    seeds = gradients_for(q, v) if backward else ()
    if backward and (bounds := keywords.get("cu_seqlens_q")) is not None:
        seeds[1][:, :, bounds[-1] :] = 0  # The padding's lse is its sink, and yet it gives that no gradient.
    ours = attend(q, k, v, *seeds, sinks=sinks, kernel=kernel, **keywords)
    wide = [x if x is None else x.double() for x in (q, k, v, sinks)]
    exact = both_passes(reference, *wide[:3], *seeds, sinks=wide[3], **keywords)
    theirs = both_passes(reference, q, k, v, *seeds, sinks=sinks, dtype=q.dtype, **keywords)
    assert torch.equal(ours["lse"] == -math.inf, exact["lse"] == -math.inf)
    for name in exact:
        found, expected, plain = (x[name].nan_to_num(math.nan, math.inf, 0) for x in (ours, exact, theirs))
        assert found.shape == expected.shape
        limit = max(2 * error(plain, expected), _least_limit(name, q, v))
        assert error(found, expected) <= limit, f"{name}: {error(found, expected):.3g} > {limit:.3g}"
    return ours


def _least_limit(name, q, v):
    """PyTorch's error on a small problem can be luck, so this much is always allowed.

    A stored softmax also cancels dP against its mean exactly. Without the scores that mean is O dO, so the gradients
    that follow from the difference keep the rounding of two dot products.
    """
    eps = torch.finfo(q.dtype).eps
    if q.dtype.itemsize == 2:
        return eps * (4 if name == "dsinks" else 0.5)
    return 4 * eps * (math.sqrt(v.shape[3]) if name in ("dq", "dk", "dsinks") else 1)


def paged(k, v, page, lengths=None, seed=0):
    """Returns K and V in shuffled pages, and their table. Spare pages, and slots past `lengths`, hold NaN."""
    (batch, heads, keys, _), generator = k.shape, torch.Generator().manual_seed(seed)
    columns = -(-keys // page)
    table = torch.randperm(batch * columns + 3, generator=generator)[3:].view(batch, columns).to(k.device)
    caches = []
    for x in (k, v):
        rows = torch.nn.functional.pad(x, (0, 0, 0, columns * page - keys))
        for b, length in enumerate([] if lengths is None else lengths.tolist()):
            rows[b, :, length:] = math.nan
        cache = x.new_full((batch * columns + 3, heads, page, x.shape[3]), math.nan)
        cache[table] = rows.unflatten(2, (columns, page)).transpose(1, 2)
        caches.append(cache)
    return *caches, table.int()
