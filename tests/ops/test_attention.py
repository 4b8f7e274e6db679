"""Attention's values and gradients under each rule, with each family of kernels."""

import math

import pytest
import torch

import tilewright as tw
from tilewright.runtime import simulation

from support.attention import FAMILIES, attend, backends, check, gradients_for, inputs, paged
from support.matmuls import options
from support.placement import UNREAD, Layout, Placed, bits

# These cases use kernels that the first test compiles, so they are quick in the simulator too.
plain = backends("hopper", "ampere", "portable")


def counting(backend, queries, keys, **sizes):
    """Q and K are zero and row j of V is all j, so a result is the mean of the positions that its query sees."""
    q, k, v = (x.zero_() for x in backend.inputs(queries, keys, **sizes))
    return q, k, v + torch.arange(keys, device=v.device).to(v.dtype)[:, None]


def assert_rows(x, expected):
    """Each head of each sequence has these rows, to within the dtype's rounding."""
    expected = torch.tensor(expected, dtype=torch.float64, device=x.device)[:, None].expand(x.shape)
    torch.testing.assert_close(x.double(), expected, rtol=2 * torch.finfo(x.dtype).eps, atol=0)


def of_the_sum(q, k, v, **keywords):
    return attend(q, k, v, torch.ones_like(q), **keywords)


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name in found:
        assert torch.equal(bits(found[name]), bits(expected[name])), name


@plain
def test_tiles_that_are_skipped_cut_and_whole(backend):
    check(*backend.inputs(140, 400, batch=1, heads=2, kv_heads=1), window=(135, 7))


@backends()
@pytest.mark.parametrize(
    ("queries", "keys", "rules"),
    [
        (200, 300, {}),
        (1, 1, {}),
        (3, 261, {"causal": True}),
        (193, 193, {"causal": True, "scale": 0.3}),
        (150, 70, {"causal": True}),
        (70, 150, {"causal": "top_left"}),
        (290, 290, {"causal": True, "window": (40, None)}),
        (140, 300, {"window": (130, 7)}),
        (140, 100, {"window": (None, 2**40)}),
        (70, 70, {"window": (0, 0)}),
    ],
    ids=str,
)
def test_causality_and_windows(backend, queries, keys, rules):
    check(*backend.inputs(queries, keys, batch=1), **rules)


@plain
def test_the_two_meanings_of_causal(backend):
    assert_rows(of_the_sum(*counting(backend, 3, 7), causal=True)["out"], [2, 2.5, 3])
    assert_rows(of_the_sum(*counting(backend, 3, 7), causal="top_left")["out"], [0, 0.5, 1])


@plain
def test_a_window_counts_the_keys_beside_the_querys_own(backend):
    assert_rows(of_the_sum(*counting(backend, 5, 5), causal=True, window=(2, 0))["out"], [0, 0.5, 1, 2, 3])
    assert_rows(of_the_sum(*counting(backend, 5, 5), window=(0, 1))["out"], [0.5, 1.5, 2.5, 3.5, 4])


@plain
@pytest.mark.parametrize("sign", [1, -1])
def test_huge_scores_of_either_sign(backend, sign):
    q, k, v = counting(backend, 1, 4)
    found = of_the_sum(q + 2.0**17, k + sign * 2.0**17, v)
    assert_rows(found["out"], [1.5])
    assert_rows(found["dv"] / 2, [0.25] * 4)  # Two query heads share each head of V.
    assert not found["dq"].any() and found["dk"].isfinite().all()


@backends("hopper")
def test_a_peak_that_grows_at_every_step(backend):
    q, k, v = backend.inputs(20, 400, batch=1, heads=2, kv_heads=1)
    q[..., 0], k[..., 0] = 8, torch.linspace(-40, 40, 400)
    check(q, k, v)


@backends("ampere")
@pytest.mark.parametrize(("heads", "kv_heads", "queries"), [(14, 2, 40), (14, 2, 2), (3, 3, 5), (66, 1, 1)])
def test_any_head_ratio(backend, heads, kv_heads, queries):
    check(*backend.inputs(queries, 50, batch=1, heads=heads, kv_heads=kv_heads), causal=True)


@backends()
def test_the_backward_pass_repeats_its_bits_when_asked_to(backend):
    """Without that, only the order of the sum of dQ is free."""
    length, repeats = (2048, 5) if backend.device == "cuda" else (270, 1)
    arrays = backend.inputs(length, length, batch=1)
    arrays += gradients_for(arrays[0], arrays[2])
    torch.use_deterministic_algorithms(True)
    try:
        first = attend(*arrays, causal=True)
        for _ in range(repeats):
            assert_same_bits(attend(*arrays, causal=True), first)
    finally:
        torch.use_deterministic_algorithms(False)
    unordered = attend(*arrays, causal=True)
    torch.testing.assert_close(unordered.pop("dq"), first.pop("dq"), rtol=2**-7, atol=1e-4)
    assert_same_bits(unordered, first)


def test_a_sequences_bits_do_not_depend_on_the_batch(everywhere):
    """The last query alone also gets the result that it has among the others."""
    dtype = torch.float32 if everywhere == "cpu" and not simulation.active.get() else torch.bfloat16
    q, k, v = inputs(3 if everywhere == "cpu" else 70, 2, 1, 140, 140, 64, dtype=dtype, device=everywhere)
    arrays = q, k, v, *gradients_for(q, v)
    with options(batch_invariant=True):
        whole, alone = attend(*arrays, causal=True), attend(*(x[1:2] for x in arrays), causal=True)
        assert_same_bits(alone, {name: x[1:2] for name, x in whole.items()})
        last = attend(q[:, :, -1:], k, v, arrays[3][:, :, -1:].contiguous(), causal=True)
        assert torch.equal(last["out"], whole["out"][:, :, -1:])


@backends()
@pytest.mark.exhaustive_on_host
@pytest.mark.parametrize("scale", [0.0, -0.2])
def test_a_scale_that_is_not_positive(backend, scale):
    check(*backend.inputs(70, 150), causal=True, scale=scale)


@backends()
def test_a_soft_cap_with_sinks(backend):
    sinks = torch.tensor([2.0, -1.0, -math.inf, 30.0], device=backend.device)
    check(*backend.inputs(150, 90), causal=True, softcap=1.5, sinks=sinks)


@backends("ampere")
def test_rows_that_see_nothing(backend):
    found = of_the_sum(*counting(backend, 4, 4), causal=True, mask=backend.integers([0, 0, 1, 1], torch.bool))
    assert_rows(found["out"], [0, 0, 2, 2.5])
    assert_rows(found["dv"] / 2, [0, 0, 1.5, 0.5])
    assert (found["lse"][..., :2] == -math.inf).all() and not found["dq"].any() and not found["dk"].any()


@backends()
@pytest.mark.parametrize("form", [(2, 4, 140, 275), (2, 1, 140, 275), (4, 1, 275), (140, 275), (2, 1, 1, 275)], ids=str)
def test_a_mask_of_bools(backend, form):
    """Rows start at any alignment, and tiles are empty, full and mixed."""
    mask = backend.random(*form) < 0.5
    mask[..., :128], mask[..., 128:256] = False, True
    if form[-2] > 1:
        mask[..., 130:, 60:200] = backend.random(*form[:-2], 10, 140, seed=1) < 0.5
        mask[..., 5, :] = False
    check(*backend.inputs(140, 275), mask=mask)
    check(*backend.inputs(3, 275), mask=mask[..., -3:, :], causal=True)


@backends()
@pytest.mark.exhaustive_on_host
def test_a_mask_of_bools_whose_rows_are_not_contiguous(backend):
    for mask in ((backend.random(150, 70) < 0.3).T, backend.random(70, 1) < 0.5):
        check(*backend.inputs(70, 150), mask=mask)


@backends()
def test_an_additive_mask(backend):
    mask = (backend.random(2, 1, 70, 275) * 4).to(backend.dtype)
    mask[..., :128], mask[..., 128:256], mask[0, 0, 3] = -math.inf, 0, -math.inf
    check(*backend.inputs(70, 275), mask=mask, causal=True)


@backends()
def test_a_finite_mask_is_added_like_any_number(backend):
    q, k, v = counting(backend, 2, 300)
    mask = torch.full((2, 300), torch.finfo(q.dtype).min, dtype=q.dtype, device=q.device)
    mask[0, 256:] = 0
    found = of_the_sum(q, k, v, mask=mask)
    assert_rows(found["out"], [277.5, 149.5])
    assert_rows(found["dv"] / 2, [1 / 300] * 256 + [1 / 300 + 1 / 44] * 44)


def same_document(b, h, i, j, documents, reach):
    return (documents[b, i] == documents[b, j]) & (i - j < reach * (h + 1))


@backends()
def test_a_mask_function(backend):
    documents = backend.integers([[0] * 130 + [1] * 3 + [2] * 157, [0] * 290])
    check(*backend.inputs(290, 290), causal=True, mask=same_document, score_args=(documents, 50))


def alibi(score, b, h, i, j, slopes):
    return score - slopes[h] * abs(i - j) + b


@backends()
def test_score_mod_comes_after_the_soft_cap(backend):
    keywords = {"score_mod": alibi, "score_args": (backend.random(4) / 8,), "softcap": 2.0}
    check(*backend.inputs(70, 150), **keywords)
    check(*backend.inputs(2, 150), **keywords, causal=True)


def by_distance(score, b, h, i, j, table):
    return score + table[h, i - j]


@backends()
def test_a_function_reads_nothing_outside_its_arrays(backend):
    """Hidden pairs give it any distance. NaN lies on both sides of each row."""
    padded = torch.full((4, 400), math.nan, device=backend.device)
    padded[:, 195:205] = backend.random(4, 10)
    table, arrays = padded[:, 195:205], backend.inputs(150, 150)
    whole = table[:, [min(x, 9) for x in range(150)] + [max(x, -10) for x in range(-150, 0)]]
    found, expected = (tw.attention(*arrays, score_mod=by_distance, score_args=(x,)) for x in (table, whole))
    assert torch.equal(found, expected)
    check(*arrays, score_mod=by_distance, score_args=(whole,), backward=False)


@backends("decode")
@pytest.mark.parametrize("rules", [{}, {"causal": True}, {"causal": "top_left", "window": (20, 0)}], ids=str)
def test_packed_sequences_with_nan_in_the_padding(backend, rules):
    """Some sequences have no queries, no keys or neither."""
    q, k, v = backend.inputs(290, 330, batch=1)
    bounds = [0, 0, 130, 131, 140, 140, 215], [0, 0, 150, 151, 151, 160, 190]
    q[:, :, 215:], k[:, :, 190:], v[:, :, 190:] = math.nan, math.nan, math.nan
    keywords = rules | dict(zip(("cu_seqlens_q", "cu_seqlens_k"), map(backend.integers, bounds), strict=True))
    check(q, k, v, **keywords)
    d_out, d_lse = gradients_for(q, v)
    d_out[:, :, 215:], d_lse[:, :, 215:] = math.nan, math.nan
    found = attend(q, k, v, d_out, d_lse, **keywords)
    for name, end in {"out": 215, "dq": 215, "dk": 190, "dv": 190}.items():
        assert found[name].isfinite().all() and not found[name][:, :, end:].any(), name


@backends()
@pytest.mark.parametrize("queries", [1, 70])
def test_a_cache_with_nan_past_each_length(backend, queries):
    q, k, v = backend.inputs(queries, 270, batch=4)
    lengths = backend.integers([270, 0, 1, 133])
    for b, length in enumerate(lengths.tolist()):
        k[b, :, length:], v[b, :, length:] = math.nan, math.nan
    found = check(q, k, v, kv_lengths=lengths, causal=True)
    assert not any(found[name][3, :, 133:].any() for name in ("dk", "dv"))


@backends("decode")
@pytest.mark.parametrize(("queries", "rules"), [(1, {}), (5, {"causal": True, "window": (150, 0)}), (70, {})], ids=str)
def test_a_paged_cache_with_nan_in_unused_slots_and_pages(backend, queries, rules):
    q, k, v = backend.inputs(queries, 400, batch=3)
    lengths = backend.integers([400, 0, 37])
    k, v, table = paged(k, v, 16, lengths)
    table[1], table[2, 3:] = -1, 2**31 - 1  # No sequence reaches these.
    check(q, k, v, kv_lengths=lengths, block_table=table, backward=False, **rules)


@backends("decode")
def test_split_keys_with_a_workspace_full_of_nan(backend):
    q, k, v = counting(backend, 1, 2049, batch=2, heads=2, kv_heads=1)
    lengths = backend.integers([1, 2049])
    k, v, table = paged(k, v, 16, lengths)
    out, lse = torch.empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)
    arguments = tw.AttentionArguments(q, k, v, (out, lse), kv_lengths=lengths, block_table=table)
    (kernel, *_) = tw.find_kernels(arguments, filter=lambda x: x.name.startswith(FAMILIES[backend.family][0]))
    size = kernel.workspace_bytes(arguments)
    assert size > 1024 or backend.family != "decode"
    kernel.run(arguments, workspace=torch.full((size + 16,), UNREAD, dtype=torch.uint8, device=q.device))
    assert_rows(out[:1], [0])
    assert_rows(out[1:], [1024])
    assert torch.equal(out, attend(q, k, v, kv_lengths=lengths, block_table=table)["out"])


@pytest.mark.parametrize(
    ("batch", "heads", "queries", "keys"), [(2, 4, 5, 0), (2, 4, 0, 5), (0, 4, 5, 5), (2, 0, 5, 5)]
)
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.exhaustive_on_host)])
def test_empty_arrays(everywhere, batch, heads, queries, keys, dtype):
    q, k, v = inputs(batch, heads, 2, queries, keys, 64, dtype=dtype, device=everywhere)
    found = of_the_sum(q, k, v, causal=True)
    assert found["lse"].shape == q.shape[:3] and (found.pop("lse") == -math.inf).all()
    for x, like in zip(found.values(), (q, q, k, v), strict=True):
        assert x.shape == like.shape and not x.any()


@pytest.mark.exhaustive_on_host
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_odd_head_sizes_strides_and_alignment(everywhere, dtype):
    arrays = inputs(2, 4, 2, 70, 90, 21, 7, dtype=dtype)
    layouts = Layout(step=3, offset=1), Layout(order=(1,), padding=3), Layout(repeated=(3,), offset=1)
    check(
        *(Placed(x, everywhere, y, UNREAD).write(x).tensor for x, y in zip(arrays, layouts, strict=True)), causal=True
    )
