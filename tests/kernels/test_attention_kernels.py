"""Attention's kernels in the catalog: the choice among them, their resources, and their bounds."""

import itertools

import pytest
import torch

import tilewright as tw
from tilewright.driver import nvrtc
from tilewright.kernels.attention import checks
from tilewright.kernels.attention.arguments import AttentionBackwardArguments, functions_of, input_names

from support.attention import attend, backends, check, error, inputs, kernels, paged, reference
from support.compiled import assert_in_bounds, assert_lean
from support.island import island
from support.matmuls import options, refused
from support.placement import UNREAD, Placed


def forward(batch=2, heads=8, kv_heads=2, queries=4096, keys=4096, dim=128, dtype="bfloat16", **keywords):
    q, k = (tw.ArraySpec((batch, *x, dim), dtype) for x in ((heads, queries), (kv_heads, keys)))
    return tw.AttentionArguments(q, k, k, q, **keywords)


def backward(dim, dtype, score_mod=None, score_args=()):
    """The backward pass has no public arguments, so they are put together from stand-ins here."""
    arguments, working = forward(dim=dim, dtype=dtype), "float64" if dtype == "float64" else "float32"
    q, k = (tw.ArraySpec(arguments.operands[name].shape, dtype) for name in "qk")
    given = q, k, k, *[None] * 6, q, tw.ArraySpec((*q.shape[:3], 2), working), q, None, *score_args
    found = object.__new__(AttentionBackwardArguments)
    found._ask(arguments.rules, functions_of((None, score_mod), score_mod), len(given), ("dq", "dk", "dv"))
    found._build((*given, q, k, k), [*input_names(found.fixed_inputs, len(given)), "dq", "dk", "dv"], None, None)
    return found


def names(arguments, cc=90):
    return [x.metadata.name for x in tw.find_kernels(arguments, cc=cc)]


def launches(arguments, start, cc):
    (kernel, *_) = tw.find_kernels(arguments, cc=cc, filter=lambda x: x.name.startswith(start))
    return kernel.compile(arguments).live_form


@pytest.mark.parametrize(
    ("keywords", "cc", "start"),
    [
        ({"causal": True}, 90, "hopper_attention"),
        ({"queries": 1, "keys": 32768}, 90, "hopper_decode"),
        ({"dim": 20}, 90, "ampere_attention"),
        ({"keys": 0}, 90, "ampere_attention"),
        ({"dtype": "float32"}, 90, "portable_attention"),
        ({}, 80, "ampere_attention"),
        ({"dtype": "float16"}, 120, "ampere_attention"),
    ],
)
def test_the_choice_of_kernel(keywords, cc, start):
    assert names(forward(**keywords), cc)[0].startswith(start)


@pytest.mark.parametrize("invariant", [False, True])
def test_hopper_kernels_come_first_at_every_size(invariant):
    """Under `batch_invariant` it is always the same one, or a row's bits would change with the sizes."""
    with options(batch_invariant=invariant):
        for sizes in itertools.product((1, 200), (1, 64), (1,), (1, 64, 5000), (1, 129, 70000), (8, 64, 256)):
            assert names(forward(*sizes))[0].startswith("hopper_attention" if invariant else "hopper"), sizes
    assert names(backward(128, "bfloat16"))[0].startswith("hopper_attention_backward")


def test_a_call_takes_the_hopper_kernels_by_itself(hopper):
    with kernels() as chosen:
        check(*inputs(2, 2, 1, *2 * [130 if hopper == "cpu" else 4096], 64, device=hopper), causal=True)
        q, k, v = inputs(1, 2, 1, 1, 2048, 64, device=hopper)
        lengths = torch.tensor([300], dtype=torch.int32, device=hopper)
        k, v, table = paged(k, v, 16, lengths)
        check(q, k, v, kv_lengths=lengths, block_table=table, backward=False)
    backward = f"hopper_attention_backward_{'separate' if hopper == 'cpu' else 'fused'}_dq"
    assert [x.rpartition("_")[0] for x in chosen] == ["hopper_attention", backward, "hopper_decode"]


def test_decoding_splits_the_keys_to_fill_its_last_wave(hopper):
    """One work tile more than the multiprocessors would leave all but one of them idle for half the time."""
    units = 2 if hopper == "cpu" else torch.cuda.get_device_properties().multi_processor_count
    q, k, v = inputs(units + 1, 2, 1, 1, 3000, 64, device=hopper)
    arguments = tw.AttentionArguments(q, k, v, torch.empty_like(q))
    (kernel, *_) = tw.find_kernels(arguments)
    assert kernel.metadata.name.startswith("hopper_decode") and kernel._splits(arguments)[0] > 1
    check(q, k, v, backward=False)


@pytest.mark.parametrize(("first", "second"), [("hopper_attention", "ampere"), ("ampere", "hopper")])
def test_either_forward_pass_pairs_with_either_backward_pass(hopper, first, second):
    """The peak grows a little at each step, so the Hopper kernel's stays below the largest logit."""
    q, k, v = inputs(1, 2, 1, 20, 300, 64, device=hopper)
    q[..., 0], k[..., 0] = 4, torch.linspace(-5, 5, 300)
    with kernels(first, second) as chosen:
        check(q, k, v, causal=True)
    assert chosen[0].startswith(first) and chosen[1].startswith(second)


def test_a_saved_artifact_serves_other_lengths(device, tmp_path):
    def arguments(queries, keys):
        q, k, v = inputs(2, 4, 2, queries, keys, 64, dtype=torch.float32, device=device)
        out = torch.empty_like(q)
        return tw.AttentionArguments(q, k, v, out, causal=True), out, reference(q, k, v, causal=True)[0]

    (kernel, *_) = tw.find_kernels(first := arguments(5, 7)[0])
    kernel.compile(first).save(tmp_path / "attention.bin")
    other, out, expected = arguments(70, 130)
    with options(on_compile="error"):
        kernel.run(other, tw.Artifact.load(tmp_path / "attention.bin"))
    assert error(out, expected) < 1e-6
    q, k, v = inputs(2, 4, 2, 5, 7, 32, dtype=torch.float32, device=device)
    with refused(ValueError, "other head sizes"):
        kernel.run(tw.AttentionArguments(q, k, v, torch.empty_like(q)))


@pytest.mark.parametrize("dim", [128, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in (64, 96, 192, 256))])
@pytest.mark.parametrize(
    "start", ["hopper_attention", "hopper_decode", *(f"hopper_attention_backward_{x}" for x in ("fused", "separate"))]
)
def test_the_hopper_kernels_are_lean(start, dim):
    """The backward pass leaves its producer only 24 registers, so that warp may spill a few."""
    if start.endswith("fused") and dim > 128:
        pytest.skip("such heads have no fused kernel")
    for compiled in launches(backward(dim, "bfloat16") if "backward" in start else forward(dim=dim), start, 90):
        assert_lean(compiled, spill_bytes=96 if "backward" in start else 0)


@pytest.mark.parametrize(
    ("dtype", "dim", "cc"),
    [
        pytest.param(*x, marks=() if x == ("bfloat16", 64, 80) else pytest.mark.exhaustive)
        for x in itertools.product(("bfloat16", "float32", "float64"), (64, 128, 256), (80, 90))
    ],
)
def test_the_portable_kernels_fit_on_a_small_gpu(dtype, dim, cc):
    start = "ampere" if dtype == "bfloat16" else "portable"
    for compiled in (x for y in (forward(dim=dim, dtype=dtype), backward(dim, dtype)) for x in launches(y, start, cc)):
        used = nvrtc.resources(compiled.binary.log)
        assert compiled.shared_bytes <= 99 * 1024 and used.spill_store_bytes <= 64, compiled.binary.log


def test_every_head_size_has_a_portable_kernel():
    for dtype, dim in itertools.product(("float16", "float32", "float64"), (1, 33, 100, 160, 200, 255, 256)):
        assert names(forward(dim=dim, dtype=dtype), 86) and names(backward(dim, dtype), 86)


GARBAGE = [[-5, 2**31 - 1, -(2**31), 77], [2**30, 300, 40, -1], [0, 150, 3, 9999]]


@pytest.fixture(params=GARBAGE, ids=str)
def garbage(request, backend, monkeypatch):
    """The host would refuse these. Without its check the simulator runs them as a GPU does, and checks each index."""
    monkeypatch.setattr(checks, "require_lengths", lambda *_: None)
    return backend.integers(request.param)


def guarded(arrays):
    """A read outside these finds NaN."""
    return [Placed(x.cpu(), x.device, filler=UNREAD).write(x).tensor for x in arrays]


def into_guarded_outputs(q, k, v, **keywords):
    outs = [Placed(x.cpu(), x.device) for x in (q, q[..., 0].float().contiguous())]
    out, _ = tw.attention(q, k, v, **keywords, return_lse=True, out=tuple(x.tensor for x in outs))
    for x in outs:
        x.assert_guards_stand()
    return out


@backends(targets=("simulator", "gpu"))
def test_garbage_lengths_are_clamped(backend, garbage):
    q, k, v = guarded(backend.inputs(3, 200, batch=4))
    found = attend(q, k, v, q, kv_lengths=garbage, causal=True)
    assert error(found["out"], reference(q, k, v, causal=True, kv_lengths=garbage.clamp(0, 200))[0]) < 2**-7
    assert all(found[name].isfinite().all() for name in ("dq", "dk", "dv"))


@backends(targets=("simulator", "gpu"))
def test_garbage_pages_stay_in_bounds(backend, garbage):
    q, k, v = guarded(backend.inputs(3, 16, batch=4))
    assert into_guarded_outputs(q, k, v, kv_lengths=garbage, block_table=garbage.repeat(4, 3)).isfinite().all()


@backends(targets=("simulator", "gpu"))
def test_garbage_boundaries_stay_in_bounds_and_both_passes_end(backend, garbage):
    q, k, v = guarded(backend.inputs(300, 200, batch=1))
    keywords = {"cu_seqlens_q": garbage, "cu_seqlens_k": garbage.flip(0), "causal": True}
    assert into_guarded_outputs(q, k, v, **keywords).isfinite().all()
    for invariant in (False, backend.family != "decode"):
        with options(batch_invariant=invariant):
            assert attend(q, k, v, q, **keywords)["out"].isfinite().all()


@pytest.mark.hopper
@pytest.mark.parametrize("at_end", [False, True])
def test_a_cache_at_an_edge_of_mapped_memory(at_end):
    """TMA touches a map's first address to fill in zeros, which memcheck does not see."""
    q, k, _ = inputs(2, 4, 2, 1, 48, 64, device="cuda")
    lengths, bounds = (torch.tensor(x, dtype=torch.int32, device="cuda") for x in ([5, 0], [0, 7, 30]))
    with island() as memory:
        edge = (memory[-k.nbytes :] if at_end else memory[: k.nbytes]).view(k.dtype).view(k.shape).copy_(k)
        check(q, edge, edge, kv_lengths=lengths)
        check(q, edge, edge, kv_lengths=lengths, block_table=lengths.new_tensor([[1], [0]]), backward=False)
        check(edge[:1], edge[:1], edge[:1], cu_seqlens_q=bounds, cu_seqlens_k=bounds)


MEMCHECK = """
def ints(values):
    return torch.tensor(values, dtype=torch.int32).cuda()

def call(batch, queries, keys, backward=True, stored=None, **keywords):
    shapes = (batch, 4, queries, DIM), *2 * [(stored or batch, 2, keys, DIM)]
    q, k, v = (ones(*x, dtype=DTYPE).requires_grad_(backward) for x in shapes)
    out = tw.attention(q, k, v, **keywords)
    if backward:
        out.backward(torch.ones_like(out))
    torch.cuda.synchronize()

for queries in (3, 701):
    call(2, queries, 333, causal=True)
    call(2, queries, 333, mask=ones(queries, 333).bool().tril())
    for garbage in map(ints, GARBAGE):
        call(4, queries, 333, kv_lengths=garbage)
        call(4, queries, 16, False, 5, kv_lengths=garbage, block_table=garbage.repeat(4, 3))
        call(1, queries, 333, cu_seqlens_q=garbage, cu_seqlens_k=garbage.flip(0), causal=True)
        call(1, queries, 333, cu_seqlens_q=garbage, cu_seqlens_k=garbage, mask=ones(queries, 333).bool().tril())
"""


@pytest.mark.hopper
@pytest.mark.exhaustive
@pytest.mark.parametrize(("dtype", "dim"), [("bfloat16", 72), ("bfloat16", 21), ("float32", 40)])
def test_memcheck_finds_nothing(dtype, dim, tmp_path):
    assert_in_bounds(f"DTYPE, DIM, GARBAGE = torch.{dtype}, {dim}, {GARBAGE}\n{MEMCHECK}", tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dq", ["fused", "separate"])
def test_the_derivative_of_a_score_mod_leaves_the_hopper_kernels_lean(dq):
    arguments = backward(
        128, "bfloat16", lambda s, b, h, i, j, caps: caps[h] * tw.math.tanh(s), [tw.ArraySpec((8,), "float32")]
    )
    for compiled in launches(arguments, f"hopper_attention_backward_{dq}", 90):
        assert_lean(compiled, spill_bytes=96)
