"""The stages of fused blocks, against the same arithmetic in PyTorch."""

import pytest
import torch

from tilewright.base.bounded import forget_choices
from tilewright.kernels.attention.hopper import kernel as hopper_attention
from tilewright.ops.attention.base import AttentionSettings
from tilewright.torch.blocks import stages
from tilewright.torch.blocks.activations import activation_of
from tilewright.torch.blocks.attend import Attend
from tilewright.torch.blocks.chain import Chain, Link
from tilewright.torch.blocks.heads import Heads, Rotary
from tilewright.torch.blocks.norm import Norm
from tilewright.torch.blocks.projection import Projection
from tilewright.torch.blocks.rows import MoveRows, gathered
from tilewright.torch.blocks.tape import Tape, run

from support.blocks import ACTIVATIONS, Maker, OnCopy, assert_as_exact_as_pytorch, normalized, projected, rotated
from support.matmuls import options
from support.rows import assert_close


def dtype_for(device):
    return torch.float32 if device == "cpu" else torch.bfloat16


@pytest.mark.parametrize(
    ("name", "weights", "keywords"),
    [
        ("silu", (136, 136), {}),
        ("silu", (256, 256), {"rank": 4}),
        ("gelu_tanh", (272,), {"bias": True, "transposed": True}),
        *[pytest.param(name, (128, 128), {}, marks=pytest.mark.exhaustive_on_host) for name in ACTIVATIONS],
    ],
)
def test_mlp(device, name, weights, keywords):
    is_gated = len(weights) == 2

    def build(make):
        x, norm = make.leaf(150, 64), make.norm(64, centers=not is_gated)
        up, down = [make.linear(64, n, **keywords) for n in weights], [make.linear(weights[0], 64, **keywords)]
        stage = stages.Mlp(stages.Entry(norm, Projection(up)), activation_of(name, is_gated), Projection(down), True)

        def theirs():
            first, *others = projected(normalized(x, norm), up).chunk(len(weights), -1)
            inner = ACTIVATIONS[name](first)
            return [x + projected(inner * others[0] if is_gated else inner, down)]

        return lambda: run(stage, x.dtype, x)[:1], theirs

    assert_as_exact_as_pytorch(build, device, dtype_for(device))


@pytest.mark.parametrize(("has_norms", "width", "rank"), [(False, 0, 0), (False, 32, 8), (True, 64, 0)])
def test_qkv(device, has_norms, width, rank):
    def build(make):
        x, norm = make.leaf(2 * 75, 64), make.norm(64, offset=1.0)
        linears = [make.linear(64, 64 * heads, bias=heads == 4, rank=rank) for heads in (4, 2, 2)]
        norms = [make.norm(64) if has_norms else None for _ in "qk"]
        rotary = Rotary(make.constant(2, 75, width // 2), make.constant(2, 75, width // 2), width) if width else None
        stage = stages.Qkv(stages.Entry(norm, Projection(linears)), Heads(4, 2, 64, *norms, rotary), 2)

        def theirs():
            q, k, v = projected(normalized(x, norm), linears).view(2, 75, 8, 64).transpose(1, 2).split([4, 2, 2], 1)
            return rotated(normalized(q, norms[0]), rotary), rotated(normalized(k, norms[1]), rotary), v, x

        return lambda: run(stage, x.dtype, x), theirs

    assert_as_exact_as_pytorch(build, device, dtype_for(device))


RMS, GEMMA, LAYER = {}, {"offset": 1.0}, {"centers": True}


@pytest.mark.parametrize(
    ("kind", "is_frozen", "dtype"),
    [(GEMMA, False, torch.float32), (LAYER | GEMMA, True, torch.float32), (LAYER, False, torch.bfloat16)],
)
def test_a_norms_backward_pass_gives_its_result_again(hopper, kind, is_frozen, dtype):
    def passes(dtype, is_ours):
        make = Maker(hopper, dtype)
        x, norm, (gradient, more) = make.leaf(37, 768), make.norm(768, **kind), make.constant(2, 37, 768)
        needed = make.leaves[:1] if is_frozen else make.leaves
        if not is_ours:
            of_x, *others = torch.autograd.grad(y := normalized(x, norm), needed, gradient)
            return y, y, of_x + more, *others
        with torch.no_grad():
            y = norm.forward(tape := Tape(torch.bfloat16, needed), x, torch.bfloat16)
            of_x, again = norm.backward(tape, gradient.bfloat16(), more, torch.bfloat16)
        return y, again, of_x, *tape._gradients.values()

    for i, (ours, exact) in enumerate(zip(passes(dtype, True), passes(torch.float64, False), strict=True)):
        assert ours.dtype is (torch.bfloat16 if i < 2 else dtype)
        assert_close(ours.detach(), exact.detach())


@pytest.mark.parametrize(
    ("size", "width", "columns", "norms"),
    [
        (128, 128, 128, (RMS, RMS)),
        (80, 20, 10, (LAYER, None)),
        (24, 16, 16, (None, None)),
        *[
            pytest.param(*case, marks=pytest.mark.exhaustive_on_host)
            for case in [
                (256, 256, 256, (GEMMA, GEMMA)),
                (96, 96, 48, (None, GEMMA)),
                (64, 0, 0, (LAYER, LAYER)),
                (64, 0, 0, (None, None)),
                (64, 64, 64, (None, None)),
                (75, 6, 6, (RMS, RMS)),
            ]
        ],
    ],
)
def test_heads(everywhere, size, width, columns, norms):
    """The two halves of a full table differ."""

    def build(make):
        qkv, tables = make.leaf(2, 21, 11 * size), [make.constant(1 + (size > 96), 21, columns) for _ in range(2)]
        rotary, made = (
            Rotary(*tables, width) if width else None,
            [x if x is None else make.norm(size, **x) for x in norms],
        )

        def theirs():
            q, k, v = qkv.view(2, 21, 11, size).transpose(1, 2).split([5, 3, 3], 1)
            return rotated(normalized(q, made[0]), rotary), rotated(normalized(k, made[1]), rotary), v

        return lambda: run(OnCopy(Heads(5, 3, size, *made, rotary)), qkv.dtype, qkv), theirs

    assert_as_exact_as_pytorch(build, everywhere, torch.float32 if size == 80 else torch.bfloat16)


def heads_pass(device, batch, length):
    """Returns the results and the gradients of `Heads`, whose norms have no eps and so make NaN of a masked head."""
    make = Maker(device, torch.bfloat16)
    qkv, tables = make.leaf(batch, length, 11 * 128), make.constant(2, batch, length, 128)
    norms = [Norm(make.leaf(128), None, 0.0, False) for _ in "qk"]
    return make.outcome(run(OnCopy(Heads(5, 3, 128, *norms, Rotary(*tables, 128))), qkv.dtype, qkv))


def test_heads_give_the_same_bits_and_compile_nothing_for_other_tokens(device):
    tokens = 5000 if device == "cuda" else 50
    first = heads_pass(device, 2, tokens)
    with options(on_compile="error"):
        assert all(map(torch.equal, first, heads_pass(device, 2, tokens)))
        assert all(x.isfinite().all() for x in heads_pass(device, 3, 7))
        assert not any(x.any() for x in heads_pass(device, 2, 0))


def test_heads_with_norms_work_in_place_without_gradients(device):
    make = Maker(device, torch.bfloat16)
    qkv, heads = make.leaf(2, 21, 11 * 128), Heads(5, 3, 128, make.norm(128), make.norm(128), None)
    expected = run(OnCopy(heads), qkv.dtype, qkv)
    with torch.no_grad():
        found = heads.forward(Tape(qkv.dtype), qkv)
    assert found[0].data_ptr() == qkv.data_ptr()
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize(
    ("table", "width", "weight", "message"),
    [
        ((1, 4, 8), 16, 16, r"cos has shape \(1, 4, 8\); both tables must be \(2 or 1, 5, 8 or 16\)"),
        ((3, 5, 8), 16, 16, "cos has shape"),
        ((1, 5, 6), 16, 16, "cos has shape"),
        ((1, 5, 9), 18, 16, "the rotary width is 18"),
        ((1, 5, 8), 16, 32, r"a parameter of a head's norm has shape \(32,\)"),
    ],
)
def test_heads_refuse_operands_of_other_shapes(table, width, weight, message):
    norm, rotary = Norm(torch.ones(weight), None, 1e-6, False), Rotary(torch.ones(table), torch.ones(table), width)
    with pytest.raises(ValueError, match=message):
        Heads(1, 1, 16, norm, None, rotary).forward(Tape(torch.float32), torch.ones(2, 5, 48))


@pytest.mark.parametrize(
    ("has_norms", "width"),
    [(True, 64), *[pytest.param(False, x, marks=pytest.mark.exhaustive_on_host) for x in (0, 32)]],
)
def test_attentions_gradients_need_no_gathering(device, has_norms, width):
    addresses = []

    def build(make):
        qkv, sinks, norms = make.leaf(2, 75, 8 * 64), make.leaf(4), [make.norm(64) if has_norms else None for _ in "qk"]
        rotary = Rotary(make.constant(1, 75, width), make.constant(1, 75, width), width) if width else None

        def ours():
            q, k, v = run(OnCopy(Heads(4, 2, 64, *norms, rotary)), qkv.dtype, qkv)
            for x in q, qkv:
                x.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
            settings = AttentionSettings(True, None, 0.03, None, ("out",), None)
            return run(Attend(settings, (None, sinks, None, None, None, None)), q.dtype, q, k, v)

        def theirs():
            q, k, v = qkv.view(2, 75, 8, 64).transpose(1, 2).split([4, 2, 2], 1)
            q, k = rotated(normalized(q, norms[0]), rotary), rotated(normalized(k, norms[1]), rotary)
            scores = q @ k.repeat_interleave(2, 1).mT * 0.03 + q.new_full((75, 75), -torch.inf).triu(1)
            weights = torch.cat([scores, sinks.view(4, 1, 1).expand(2, 4, 75, 1)], -1).softmax(-1)
            return [(weights[..., :-1] @ v.repeat_interleave(2, 1)).transpose(1, 2).reshape(150, -1)]

        return ours, theirs

    assert_as_exact_as_pytorch(build, device, dtype_for(device))
    assert addresses[0] == addresses[1]


@pytest.mark.parametrize(
    ("size", "has_norms", "width"),
    [
        (128, True, 128),
        *[pytest.param(*x, marks=pytest.mark.exhaustive_on_host) for x in ((64, False, 64), (72, False, 12))],
    ],
)
def test_heads_read_the_float32_sums_of_dq(hopper, monkeypatch, request, size, has_norms, width):
    monkeypatch.setattr(hopper_attention, "_FUSED_KEYS", 0)  # So few keys would get dQ from a kernel of its own.
    monkeypatch.delattr(hopper_attention, "finish_dq")
    request.addfinalizer(forget_choices)
    forget_choices()

    def build(make):
        qkv, norms = make.leaf(2, 150, 8 * size), [make.norm(size) if has_norms else None for _ in "qk"]
        rotary = Rotary(make.constant(1, 150, width), make.constant(1, 150, width), width)
        attend = Attend(AttentionSettings(True, None, 0.03, None, ("out",), None), (None,) * 6, True)
        heads = OnCopy(Heads(4, 2, size, *norms, rotary))
        links = Link(heads, ("x",), tuple("qkv")), Link(attend, tuple("qkv"), ("x",))

        def theirs():
            q, k, v = qkv.view(2, 150, 8, size).transpose(1, 2).split([4, 2, 2], 1)
            q, k = rotated(normalized(q, norms[0]), rotary), rotated(normalized(k, norms[1]), rotary)
            scores = q @ k.repeat_interleave(2, 1).mT * 0.03 + q.new_full((150, 150), -torch.inf).triu(1)
            return [(scores.softmax(-1) @ v.repeat_interleave(2, 1)).transpose(1, 2).reshape(300, -1)]

        return lambda: run(Chain(links, ("x",), ("x",)), qkv.dtype, qkv), theirs

    assert_as_exact_as_pytorch(build, hopper, torch.bfloat16)


def test_output(device):
    def build(make):
        x, residual, linears = make.leaf(150, 64), make.leaf(150, 72), [make.linear(64, 72, bias=True)]
        stage = stages.Output(stages.Entry(None, Projection(linears)))
        return lambda: run(stage, x.dtype, x, residual), lambda: [residual + projected(x, linears)]

    assert_as_exact_as_pytorch(build, device, dtype_for(device))


@pytest.mark.parametrize(("width", "index_dtype"), [(72, torch.int32), (5, torch.int64)])
def test_padding_is_dropped_and_restored(device, width, index_dtype):
    x = torch.randn(150, width + 8, device=device, dtype=dtype_for(device))[:, 8:].requires_grad_()
    is_kept = torch.arange(150, device=device) % 3 > 0
    rows = is_kept.nonzero()[:, 0].to(index_dtype)
    places = torch.where(is_kept, is_kept.cumsum(0) - 1, -1).to(index_dtype)
    (packed,) = run(MoveRows(rows, places), x.dtype, x)
    (restored,) = run(MoveRows(places, rows), x.dtype, packed)
    assert torch.equal(packed, x[is_kept])
    assert torch.equal(restored, x * is_kept[:, None])
    assert torch.equal(torch.autograd.grad(restored, x, x.detach())[0], restored)
    assert torch.equal(torch.autograd.grad(run(MoveRows(rows, places), x.dtype, x)[0].sum(), x)[0].all(1), is_kept)
    assert gathered(x.detach(), rows[:0]).shape == (0, width)
    assert not gathered(x.detach()[:0], places[:1]).any()
