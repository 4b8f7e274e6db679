"""Attention's gradients through `score_mod`, and those of its tables and of an additive mask."""

import math

import pytest
import torch

import tilewright as tw

from support.attention import attend, backends, check, error, gradients_for, inputs, kernels, reference
from support.matmuls import options, refused


def bent(score, b, h, i, j, gains):
    """It works on the tracer's values and on PyTorch's tensors alike."""
    return score * (gains[h] - score * score / 64)


@backends("hopper")
@pytest.mark.parametrize("softcap", [None, pytest.param(3.0, marks=pytest.mark.exhaustive_on_host)])
def test_the_slope_of_score_mod(backend, softcap):
    check(*backend.inputs(150, 170), causal=True, softcap=softcap, score_mod=bent, score_args=(backend.random(4) + 1,))


@backends()
def test_hidden_pairs_may_have_any_slope(backend):
    def decayed(score, b, h, i, j):
        return score * tw.lang.fast_log2((i - j + 1).to("float32"))  # It is infinite or NaN above the diagonal.

    def expected(score, b, h, i, j):
        return score * tw.lang.fast_log2(tw.math.maximum(i - j + 1, 1).to("float32"))

    q, k, v = backend.inputs(140, 140)
    found, wanted = (attend(q, k, v, *gradients_for(q, v), causal=True, score_mod=x) for x in (decayed, expected))
    for name in wanted:
        assert error(found[name], wanted[name].double()) < 1e-6, name


def learned(score, b, h, i, j, buckets, gains, unused):
    if i >= j:
        return score * gains[h] + buckets[h][(i - j) // 8]
    return score + buckets[h, -1] ** buckets.ndim


def learned_in_pytorch(score, b, h, i, j, buckets, gains, unused):
    near = score * gains[h] + buckets[h, (i - j).clamp(min=0) // 8]
    return torch.where(i >= j, near, score + buckets[h, -1] ** 2) + 0 * unused.sum()


def gradients_of(function, arrays, dtype):
    """The gradients of Q, K, V, an additive mask and some tables, which `function` takes in that order."""
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in arrays]
    out = function(*leaves)
    return torch.autograd.grad(out, leaves, gradients_for(arrays[0], arrays[2])[0].to(out))


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        ("cpu", torch.float64),
        ("simulator", torch.bfloat16),
        pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.float32, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("has_tables", [True, pytest.param(False, marks=pytest.mark.exhaustive_on_host)])
def test_tables_and_an_additive_mask_are_learned(target, dtype, has_tables):
    device, generator = "cuda" if target == "cuda" else "cpu", torch.Generator().manual_seed(2)
    shapes = [(4, 1, 90), (4, 10), (4,), (3,)] if has_tables else [(70, 90)]
    others = [torch.randn(x, generator=generator).to(device, dtype) for x in shapes]
    others[0][..., 5] = -math.inf
    arrays = *inputs(2, 4, 2, 70, 90, 32, dtype=dtype, device=device), *others

    def ours(q, k, v, mask, *tables):
        return tw.attention(q, k, v, mask=mask, softcap=4.0, score_mod=learned if tables else None, score_args=tables)

    def theirs(q, k, v, mask, *tables):
        score_mod = learned_in_pytorch if tables else None
        return reference(q, k, v, mask=mask, softcap=4.0, score_mod=score_mod, score_args=tables, dtype=q.dtype)[0]

    with tw.simulate() if target == "simulator" else kernels():
        found = gradients_of(ours, arrays, None)
    exact, plain = gradients_of(theirs, arrays, torch.float64), gradients_of(theirs, arrays, None)
    for position, (x, expected, peer) in enumerate(zip(found, exact, plain, strict=True)):
        assert (x.shape, x.dtype) == (peer.shape, peer.dtype)
        least = torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 30)
        assert error(x, expected) <= max(2 * error(peer, expected), least), position


def test_a_learned_number_beside_any_other_arguments(device):
    arrays = *inputs(1, 2, 1, 9, 9, 8, dtype=torch.float64, device=device), torch.tensor(0.7, device=device)

    def tempered(score, b, h, i, j, temperature, *factors):
        return score * temperature * math.prod(factors)

    def gradients(attention, factors):
        def call(q, k, v, temperature):
            return attention(q, k, v, score_mod=tempered, score_args=(temperature, *factors))

        return gradients_of(call, arrays, torch.float64)

    for factors in ((), (2.0,), (2.0, 3)):
        expected = gradients(lambda *x, **keywords: reference(*x, **keywords)[0], factors)
        torch.testing.assert_close(gradients(tw.attention, factors), expected)


def test_sums_whose_order_varies_are_refused_in_deterministic_mode():
    q, k, v = inputs(1, 1, 1, 4, 4, 8, dtype=torch.float32)
    out = tw.attention(q, k, v, mask=torch.zeros(4, 4, requires_grad=True))
    with options(batch_invariant=True), refused(RuntimeError, "the gradient of mask is added up in an order"):
        out.sum().backward()


def test_a_learned_table_in_a_run_time_loop_is_refused():
    def summed(score, b, h, i, j, table):
        for n in range(i):
            score += table[n]
        return score

    arrays = inputs(1, 1, 1, 4, 4, 8, dtype=torch.float32)
    with refused(RuntimeError, r"test_attention_gradients.py:\d+: .* cannot be read in a run-time loop"):
        tw.attention(*arrays, score_mod=summed, score_args=(torch.zeros(4, requires_grad=True),))
