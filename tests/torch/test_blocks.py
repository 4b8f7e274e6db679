"""The stages of fused blocks, against the same arithmetic in PyTorch."""

import pytest
import torch

from tilewright.torch.blocks import stages
from tilewright.torch.blocks.activations import activation_of
from tilewright.torch.blocks.heads import Heads, Rotary
from tilewright.torch.blocks.projection import Projection
from tilewright.torch.blocks.rows import MoveRows, gathered
from tilewright.torch.blocks.tape import run

from support.blocks import ACTIVATIONS, assert_as_exact_as_pytorch, normalized, projected, rotated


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
