"""The stages of a mixture of experts, against the same arithmetic in PyTorch."""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.arrays.frameworks.pytorch import FRAMEWORK
from tilewright.ops.experts import choose_experts, sort_slots
from tilewright.torch.blocks import experts
from tilewright.torch.blocks.experts import Experts, Stack
from tilewright.torch.blocks.projection import Projection
from tilewright.torch.blocks.router import Router
from tilewright.torch.blocks.stages import Entry
from tilewright.torch.blocks.tape import run

from support.blocks import assert_as_exact_as_pytorch, projected

# Each kind has our activation and PyTorch's.
KINDS = {
    "halves": (lambda gate, up: tw.math.silu(gate) * up, lambda x: F.silu(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1]),
    "interleaved": (lambda gate, up: tw.math.tanh(gate) * (up + 1), lambda x: x[:, ::2].tanh() * (x[:, 1::2] + 1)),
    "plain": (tw.math.gelu, F.gelu),
}


def dtype_for(device):
    return torch.float32 if device == "cpu" else torch.bfloat16


def choices(tokens, top_k, experts, device):
    """No token chooses expert 1, and some slots name no expert."""
    chosen = torch.randint(-1, experts + 1, (tokens, top_k), generator=torch.Generator().manual_seed(1))
    return chosen.masked_fill(chosen == 1, 0).to(device)


def by_experts(x, chosen, weights, up, activation, down):
    total = torch.zeros_like(x)
    for expert in range(len(up.weight)):
        token, slot = torch.where(chosen == expert)
        first, second = ([None if each is None else each[expert] for each in stack] for stack in (up, down))
        rows = F.linear(activation(F.linear(x[token], *first)), *second) * weights[token, slot, None]
        total = total.index_add(0, token, rows.to(x.dtype))
    return total


def mixture(kind, tokens=150, width=64, inner=72, bias=False, transposed=False, frozen=(), autocast=None, adds=False):
    def build(make):
        def tensor(name, *shape, scale=1.0):
            return (make.constant if name in frozen else make.leaf)(*shape, scale=scale)

        def stack(name, inputs, outputs):
            weight = tensor(name, 5, *((inputs, outputs) if transposed else (outputs, inputs)), scale=inputs**-0.5)
            return Stack(weight.mT if transposed else weight, tensor("bias", 5, outputs) if bias else None)

        x, chosen, weights = (
            tensor("x", tokens, width),
            choices(tokens, 3, 5, make.device),
            tensor("weights", tokens, 3),
        )
        up, down = stack("up", width, inner * (1 if kind == "plain" else 2)), stack("down", inner, width)
        stage = Experts(up, KINDS[kind][0], down, kind == "interleaved")
        residuals = [tensor("residual", tokens, width)] if adds else []

        @torch.autocast(make.device, autocast, enabled=autocast is not None)
        def theirs():
            return [sum(residuals, by_experts(x, chosen, weights, up, KINDS[kind][1], down))]

        return lambda: run(stage, autocast or x.dtype, x, chosen, weights, *residuals), theirs

    return build


@pytest.mark.parametrize(("tokens", "top_k", "experts"), [(1, 8, 128), (300, 3, 5), (700, 2, 300), (5001, 4, 7)])
def test_the_sort_is_stable(everywhere, tokens, top_k, experts):
    chosen, weights = choices(tokens, top_k, experts, everywhere), torch.rand(tokens, top_k, device=everywhere)
    found = sort_slots(FRAMEWORK, chosen, weights, experts)
    buckets = torch.where(chosen < 0, experts, chosen).flatten()
    order, has_expert = buckets.argsort(stable=True), buckets < experts
    assert found.ends.tolist() == buckets.bincount(minlength=experts)[:experts].cumsum(0).tolist()
    assert found.places.flatten().tolist() == torch.where(has_expert, order.argsort(), -1).tolist()
    assert found.tokens.tolist() == torch.where(has_expert[order], order // top_k, -1).tolist()
    assert torch.equal(found.weights, weights.flatten()[order])


@pytest.mark.parametrize(
    ("kind", "keywords"),
    [
        ("halves", {}),
        ("halves", {"tokens": 1, "adds": True}),
        ("halves", {"tokens": 0}),
        ("interleaved", {"bias": True, "transposed": True}),
        pytest.param("halves", {"tokens": 1500, "width": 512, "inner": 384}, marks=pytest.mark.exhaustive_on_host),
        *[
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("plain", {}),
                ("halves", {"bias": True, "transposed": True}),
                ("halves", {"width": 37, "inner": 21}),
                ("halves", {"frozen": ("up", "down")}),
                ("halves", {"frozen": ("x", "weights")}),
                ("plain", {"frozen": ("up", "down", "weights")}),
            ]
        ],
    ],
)
def test_experts(device, kind, keywords):
    assert_as_exact_as_pytorch(mixture(kind, **keywords), device, dtype_for(device))


@pytest.mark.parametrize(
    ("kind", "keywords"),
    [
        ("halves", {"adds": True}),
        ("interleaved", {"bias": True, "width": 37, "inner": 21}),
        pytest.param("plain", {"bias": True, "width": 2048, "inner": 776}, marks=pytest.mark.exhaustive_on_host),
    ],
)
def test_few_tokens_are_not_sorted(hopper, monkeypatch, kind, keywords):
    monkeypatch.setattr(experts, "_EXPERTS_PER_SLOT", 0)
    monkeypatch.delattr(experts, "sort_slots")
    frozen = "x", "weights", "up", "down", "bias", "residual"
    assert_as_exact_as_pytorch(mixture(kind, tokens=5, frozen=frozen, **keywords), hopper, torch.bfloat16)


@pytest.mark.exhaustive_on_host
def test_experts_on_hopper(hopper):
    assert_as_exact_as_pytorch(mixture("halves", tokens=300, width=136, inner=128), hopper, torch.bfloat16)


@pytest.mark.exhaustive_on_host
def test_float32_weights_under_autocast(device):
    assert_as_exact_as_pytorch(mixture("halves", bias=True, autocast=torch.bfloat16), device, torch.float32)


def router_of(linear, top_k, renormalizes):
    return Router(Entry(None, Projection([linear])), top_k, renormalizes, *[linear.weight.dtype] * 2)


@pytest.mark.parametrize(("experts", "top_k", "renormalizes"), [(128, 8, False), (20, 11, True), (4, 4, True)])
def test_router(device, experts, top_k, renormalizes):
    def build(make):
        x, linear = make.leaf(150, 64), make.linear(64, experts, bias=True)

        def theirs():
            logits = projected(x, [linear])
            weights = logits.softmax(-1).topk(top_k).values
            return logits, weights / weights.sum(-1, keepdim=True) if renormalizes else weights

        return lambda: run(router_of(linear, top_k, renormalizes), x.dtype, x)[:2], theirs

    assert_as_exact_as_pytorch(build, device, torch.float32)


def test_the_router_orders_ties_and_special_values(everywhere):
    inf, nan = torch.inf, torch.nan
    logits = torch.tensor([[1, 3, 3, 1, 1], [-inf, -inf, 0, -inf, -inf], [0, nan, inf, nan, 1]], device=everywhere)
    weights, statistics = logits.new_empty(3, 4), logits.new_empty(3, 2)
    choose_experts(weights, chosen := logits.new_empty(3, 4, dtype=torch.int64), statistics, logits, False)
    assert chosen.tolist() == [[1, 2, 0, 3], [2, 0, 1, 3], [1, 3, 2, 4]]
    torch.testing.assert_close(weights, logits.softmax(-1).gather(1, chosen), equal_nan=True)
