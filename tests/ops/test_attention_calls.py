"""What a call of attention owes beside its values: refusals, few compiles, and the libraries' own machinery."""

import math

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.runtime.kernel import KernelFunction

from support.attention import attend, backends, both_passes, check, error, inputs, paged, reference
from support.gradients import assert_compiles_alike
from support.matmuls import options, refused
from support.placement import LAYOUTS, Placed


def floats(queries=5, keys=7, batch=2, device="cpu", dtype=torch.float32):
    return inputs(batch, 4, 2, queries, keys, 64, dtype=dtype, device=device)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def zeros(*shape):
    return torch.zeros(shape)


def always(b, h, i, j, *_):
    return i >= 0


PACKED = {"q": zeros(1, 4, 5, 64), "k": zeros(1, 2, 7, 64), "v": zeros(1, 2, 7, 64)}
PACKED |= {"cu_seqlens_q": ints(0, 2, 5), "cu_seqlens_k": ints(0, 3, 7)}
PAGED = {"block_table": ints([0, 1], [1, 0])}

REFUSALS = [
    (ValueError, r"q has shape \(4, 5, 64\); it must be \(batch, heads", {"q": zeros(4, 5, 64)}),
    (TypeError, "k is float64 .* one dtype", {"k": zeros(2, 2, 7, 64).double()}),
    (TypeError, "q, k and v are int32", {name: zeros(2, 2, 7, 64).int() for name in "qkv"}),
    (ValueError, "may differ only in the head size", {"v": zeros(2, 2, 8, 64)}),
    (ValueError, "q has a head size of 32 and k of 64", {"q": zeros(2, 4, 5, 32)}),
    (ValueError, "v has a head size of 264; it must be from 1 to 256", {"v": zeros(2, 2, 7, 264)}),
    (ValueError, "q has a head size of 0", {"q": zeros(2, 4, 5, 0), "k": zeros(2, 2, 7, 0)}),
    (ValueError, "q has 5 heads, which is not a multiple of the 2", {"q": zeros(2, 5, 5, 64)}),
    (ValueError, "q has a batch of 3 and k of 2", {"q": zeros(3, 4, 5, 64)}),
    (ValueError, "each size must be below", {name: zeros(2, 2, 1, 64).expand(2, 2, 2**29, 64) for name in "kv"}),
    (ValueError, "causal is 'bottom_right'", {"causal": "bottom_right"}),
    (ValueError, "causal is 2", {"causal": 2}),
    (TypeError, r"window is 3; it must be \(before, after\)", {"window": 3}),
    (ValueError, r"window\[0\]", {"window": (-1, 0)}),
    (TypeError, r"window\[1\]", {"window": (1, 0.5)}),
    (ValueError, "scale is nan", {"scale": math.nan}),
    (TypeError, "scale is .*; it must be a number", {"scale": "1"}),
    (ValueError, "softcap is 0", {"softcap": 0.0}),
    (ValueError, r"sinks has shape \(2,\); it must be \(4,\)", {"sinks": zeros(2)}),
    (TypeError, "sinks is int32", {"sinks": ints(1, 2, 3, 4)}),
    (TypeError, "mask is int32", {"mask": zeros(5, 7).int()}),
    (ValueError, r"mask has shape \(7, 5\), which does not broadcast", {"mask": zeros(7, 5)}),
    (tw.Error, "mask must return a bool", {"mask": lambda b, h, i, j: i - j}),
    (tw.Error, "b, h, i, j and 0 more", {"mask": lambda i, j: i > j}),
    (tw.Error, "score, b, h, i, j and 1 more", {"score_mod": lambda s, b, h, i, j: s, "score_args": (1,)}),
    (TypeError, "score_mod is of type int", {"score_mod": 3}),
    (ValueError, "score_args is given without", {"score_args": (1,)}),
    (TypeError, "score_args is .*; it must be a tuple", {"mask": always, "score_args": zeros(3)}),
    (TypeError, r"score_args\[1\] is None", {"mask": always, "score_args": (1, None)}),
    (ValueError, "score_args has 17 items", {"mask": always, "score_args": (1,) * 17}),
    (ValueError, r"kv_lengths has shape \(1,\)", {"kv_lengths": ints(1)}),
    (TypeError, "kv_lengths is float32", {"kv_lengths": zeros(2)}),
    (ValueError, r"kv_lengths\[1\] is 8; it must be from 0 to 7", {"kv_lengths": ints(1, 8)}),
    (ValueError, r"kv_lengths\[0\] is -1", {"kv_lengths": ints(-1, 2)}),
    (ValueError, r"block_table has shape \(2,\)", {"block_table": ints(0, 1)}),
    (ValueError, r"block_table\[1, 0\] is 2, and k has 2 pages", {"block_table": ints([0], [2])}),
    (ValueError, "needs pages that hold keys", PAGED | {name: zeros(2, 2, 0, 64) for name in "kv"}),
    (ValueError, "need both cu_seqlens_q and cu_seqlens_k", PACKED | {"cu_seqlens_k": None}),
    (ValueError, "kv_lengths cannot be given with cu_seqlens_k", PACKED | {"kv_lengths": ints(1)}),
    (ValueError, "lie in a batch of 1", {"cu_seqlens_q": ints(0, 5), "cu_seqlens_k": ints(0, 7)}),
    (ValueError, r"cu_seqlens_k has shape \(2,\)", PACKED | {"cu_seqlens_k": ints(0, 7)}),
    (ValueError, "cu_seqlens_q has 0 items", PACKED | {"cu_seqlens_q": ints(), "cu_seqlens_k": ints()}),
    (ValueError, "cu_seqlens_q must start with 0", PACKED | {"cu_seqlens_q": ints(1, 2, 5)}),
    (ValueError, "cu_seqlens_k must .* never decrease", PACKED | {"cu_seqlens_k": ints(0, 5, 4)}),
    (ValueError, "cu_seqlens_k must .* end at 7", PACKED | {"cu_seqlens_k": ints(0, 5, 8)}),
    (ValueError, "out has shape", {"out": zeros(2, 4, 6, 64)}),
    (TypeError, "out is float64; it must be float32", {"out": zeros(2, 4, 5, 64).double()}),
    (ValueError, "a pair with the lse", {"out": zeros(2, 4, 5, 64), "return_lse": True}),
    (ValueError, "kernel is 'flash'; those for cpu are portable_attention", {"kernel": "flash"}),
]


@pytest.mark.parametrize(("builtin", "words", "changes"), REFUSALS, ids=[x[1] for x in REFUSALS])
def test_a_refusal_names_the_argument(builtin, words, changes):
    with refused(builtin, words), options(on_compile="error"):
        tw.attention(**dict(zip("qkv", floats(), strict=True)) | changes)


def test_lengths_on_the_host_are_checked_on_a_warm_call_too():
    arrays, lengths = floats(), ints(3, 7)
    check(*arrays, kv_lengths=lengths)
    lengths[1] = 8
    with refused(ValueError, r"kv_lengths\[1\] is 8"):
        check(*arrays, kv_lengths=lengths)


@pytest.mark.parametrize(
    ("words", "keywords"),
    [
        ("`bitcast` has no derivative", {"score_mod": lambda s, *_: s.bitcast("int32").bitcast("float32")}),
        ("block_table has no gradient", PAGED),
    ],
)
def test_a_gradient_that_does_not_exist_is_refused(words, keywords):
    with refused(RuntimeError, words):
        tw.attention(*(x.requires_grad_() for x in floats()), **keywords)


def test_a_function_follows_what_it_captures(device):
    def mask(b, h, i, j):
        return j < reach

    for reach in (3, 5, 3):  # noqa: B007
        check(*floats(device=device), mask=mask, backward=False)


def test_the_backward_pass_uses_the_value_that_the_forward_pass_captured(device):
    reach = 3
    q, k, v = (x.requires_grad_() for x in floats(device=device))
    out = tw.attention(q, k, v, mask=lambda b, h, i, j: j < reach)
    reach = 5
    (gradient,) = torch.autograd.grad(out.sum(), v)
    assert gradient[:, :, :3].all()
    assert not gradient[:, :, 3:].any()


def test_an_array_that_changes_between_the_passes_is_refused(device):
    q, k, v = (x.requires_grad_() for x in floats(device=device))
    lengths = ints(3, 7).to(device)
    out, _ = tw.attention(q, k, v, kv_lengths=lengths, return_lse=True)
    lengths += 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@backends()
@pytest.mark.parametrize("heads", [2, 4])
def test_new_lengths_and_rules_compile_nothing(backend, heads, monkeypatch):
    """Another test may have filled the cache, so the kernels are also counted."""
    specialized, sources = KernelFunction.specialized, set()

    def noted(*arguments):
        sources.add((compiled := specialized(*arguments)).source.text)
        return compiled

    monkeypatch.setattr(KernelFunction, "specialized", noted)
    sinks = backend.random(heads) if heads > 2 else None
    check(*backend.inputs(20, 30, heads=heads), sinks=sinks)
    first = set(sources)
    with options(on_compile="error"):
        for queries, keys, batch in ((1, 1, 1), (1, 700, 3), (2, 33, 1), (129, 65, 2)):
            q, k, v = backend.inputs(queries, keys, batch=batch, heads=heads)
            attend(q, k, v, torch.ones(q.shape), sinks=sinks, causal=True, window=(keys, None), scale=1 / keys)
    assert first and sources == first


def test_the_result_lies_in_memory_as_q_does(device):
    q, k, v = floats(device=device)
    for x in (q, q.contiguous()):
        assert attend(x, k, v)["out"].stride() == x.stride()


def test_outputs_under_any_strides_are_written_and_nothing_else(device):
    q, k, v = floats(device=device)
    expected = reference(q, k, v, causal=True)
    placed = [Placed(x.float().cpu(), device, LAYOUTS["stepped"]) for x in expected]
    outs = tuple(x.tensor for x in placed)
    results = tw.attention(q, k, v, causal=True, return_lse=True, out=outs)
    for result, out, room, wanted in zip(results, outs, placed, expected, strict=True):
        assert result is out and error(out, wanted) < 1e-6
        room.assert_guards_stand()


def test_numpy_arrays_with_negative_strides():
    q, k, v = floats()
    lengths = np.array([7, 2], np.int32)
    out, lse = tw.attention(*(x.numpy()[::-1] for x in (q, k, v)), kv_lengths=lengths, return_lse=True)
    expected = reference(*(x.flip(0) for x in (q, k, v)), kv_lengths=lengths)
    assert all(error(torch.from_numpy(x), y) < 1e-6 for x, y in zip((out, lse), expected, strict=True))


def test_autocast_lowers_q_k_and_v(device):
    arrays = [x.requires_grad_() for x in floats(device=device)]
    with torch.autocast(device, torch.bfloat16):
        out, lse = tw.attention(*arrays, causal=True, return_lse=True)
    d_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
    gradients = torch.autograd.grad((out, lse), arrays, (d_out, torch.zeros_like(lse)))
    expected = attend(*(x.bfloat16() for x in arrays), d_out, causal=True)
    assert torch.equal(out, expected["out"]) and lse.dtype is torch.float32
    for found, name in zip(gradients, ("dq", "dk", "dv"), strict=True):
        assert found.dtype is torch.float32 and torch.equal(found, expected[name].float())


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.exhaustive_on_host)])
def test_torch_compile_takes_both_passes_into_one_graph(device, dynamic):
    def layer(q, k, v, lengths):
        return tw.attention(q, k, v, causal=True, window=(4, None), kv_lengths=lengths, return_lse=True)

    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for i, (queries, keys) in enumerate([(5, 7), (9, 70), (11, 30)][: 3 if dynamic else 1]):
        arrays = [x.requires_grad_() for x in floats(queries, keys, device=device)]
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            assert_compiles_alike(compiled, layer, [*arrays, ints(keys, keys - 1).to(device)])


@pytest.mark.exhaustive_on_host
def test_torch_compile_runs_a_mask_function(device):
    def layer(q, k, v):
        return tw.attention(q * 2, k, v, mask=lambda b, h, i, j: j <= i + 1)

    torch.compiler.reset()
    arrays = [x.contiguous().requires_grad_() for x in floats(device=device)]
    assert_compiles_alike(torch.compile(layer, backend="aot_eager"), layer, arrays)


def captured(call):
    """Returns a function that replays the call's graph, and gives its results."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        call()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        results = call()
    return lambda: (graph.replay(), results)[1]


@backends(targets=("gpu",))
def test_a_graph_follows_new_lengths_and_pages(backend):
    q, k, v = backend.inputs(1, 3000, batch=3)
    lengths = backend.integers([5, 5, 5])
    k, v, table = paged(k, v, 16)
    replay = captured(lambda: attend(q, k, v, kv_lengths=lengths, block_table=table))
    for new in ([3000, 0, 129], [1, 2049, 16]):
        lengths.copy_(backend.integers(new))
        table.copy_(table.flip(0))
        assert error(replay()["out"], reference(q, k, v, kv_lengths=lengths, block_table=table)[0]) < 2**-7


@backends(targets=("gpu",))
def test_a_graph_of_both_passes_follows_new_sequences(backend):
    q, k, v = backend.inputs(900, 900, batch=1)
    bounds, d_out = backend.integers([0, 300, 600, 900]), backend.inputs(900, 900, batch=1, seed=1)[0]
    keywords = {"causal": True, "cu_seqlens_q": bounds, "cu_seqlens_k": bounds}
    replay = captured(lambda: attend(q, k, v, d_out, **keywords))
    for new in ([0, 1, 1, 700], [0, 850, 890, 900]):
        bounds.copy_(backend.integers(new))
        expected = both_passes(reference, q.double(), k.double(), v.double(), d_out, **keywords)
        for name, found in replay().items():
            assert error(*(x.nan_to_num(math.nan, math.inf, 0) for x in (found, expected[name]))) < 2**-7, name
