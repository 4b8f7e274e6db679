"""The gradients of `grouped_matmul`, against float64."""

import math

import pytest
import torch

import tilewright as tw

from support.gradients import (
    ACTIVATIONS,
    assert_as_accurate_as_pytorch,
    assert_compiles_alike,
    assert_same,
    leaves,
    outcome,
)
from support.grouped import by_groups, ends_on
from support.matmuls import Kind, assert_equal, exact, kinds, options, refused

ENDS, M, N, K = [0, 5, 5, 37, 40], 48, 24, 16
G = len(ENDS)

FUSED = {name: ({"activation": name}, ACTIVATIONS[name]) for name in ("relu", "gelu", "swiglu")}
FUSED["gate"] = {"gate": lambda g, u: tw.math.tanh(g) * u}, lambda y: y[:, : N // 2].tanh() * y[:, N // 2 :]


def sweep(quick, *others):
    return [*quick, *(pytest.param(x, marks=pytest.mark.exhaustive_on_host) for x in others)]


def poisoned(result):
    """Puts NaN in the result's gradient past the last end."""
    result.register_hook(lambda gradient: torch.cat([gradient[: ENDS[-1]], gradient[ENDS[-1] :] * math.nan]))
    return result


@pytest.mark.parametrize("layout", sweep(["transposed"], "dense"))
def test_both_operands_and_the_bias(everywhere, layout):
    kind, ends = Kind(everywhere, torch.bfloat16), ends_on(everywhere, ENDS)
    ours, incoming = (
        [kind.integers(M, K), kind.integers(G, K, N, layout=layout), kind.integers(G, N)],
        kind.integers(M, N),
    )
    ours[0][ENDS[-1] :] = incoming[ENDS[-1] :] = math.nan
    theirs = [exact(x.requires_grad_()).requires_grad_() for x in ours]
    found = torch.autograd.grad(tw.grouped_matmul(*ours[:2], ends, bias=ours[2]), ours, incoming)
    expected = torch.autograd.grad(by_groups(*theirs[:2], ends, theirs[2]), theirs, exact(incoming))
    for x, gradient, right in zip(ours, found, expected, strict=True):
        assert (gradient.dtype, gradient.stride()) == (x.dtype, x.stride()) and not right.isnan().any()
        assert_equal(gradient, right)


@pytest.mark.parametrize("needed", range(3))
@pytest.mark.parametrize("bias_shape", [(N,), (G, 1), ()], ids=str)
def test_one_gradient_of_a_sum(device, needed, bias_shape):
    kind, ends = Kind(device), ends_on(device, ENDS, torch.int64)
    ours = [kind.integers(M, K, layout="transposed"), kind.integers(G, K, N), kind.integers(*bias_shape)]
    theirs = list(map(exact, ours))
    ours[needed].requires_grad_(), theirs[needed].requires_grad_()
    tw.grouped_matmul(*ours[:2], ends, bias=ours[2]).sum().backward()
    by_groups(*theirs[:2], ends, theirs[2]).sum().backward()
    assert_equal(ours[needed].grad, theirs[needed].grad)


@pytest.mark.parametrize("name", sweep(["gate"], "relu", "gelu", "swiglu"))
def test_activations_and_gates(device, name):
    ends, (keywords, finish), inputs = ends_on(device, ENDS), FUSED[name], leaves(device, (M, K), (G, N, K), (G, N))
    assert_same(
        outcome(lambda x, w, bias: poisoned(tw.grouped_matmul(x, w.mT, ends, bias=bias, **keywords)), *inputs),
        outcome(lambda x, w, bias: by_groups(x, w.mT, ends, bias, finish), *inputs),
    )


@pytest.mark.parametrize("shape", sweep([(M, 1), (G, 1, N)], (M, N), (N,), (), (G, 1, 1), (1, M, N)), ids=str)
def test_the_arguments_of_an_epilogue(device, shape):
    ends, inputs = ends_on(device, ENDS), leaves(device, (M, K), (G, K, N), shape, shape)

    def epilogue(acc, gain, skip):
        return acc * gain + skip

    def ours(x, w, *others):
        return poisoned(tw.grouped_matmul(x, w, ends, epilogue=epilogue, epilogue_args=others))

    expected = outcome(lambda x, w, *others: by_groups(x, w, ends, 0, epilogue, *others), *inputs)
    assert_same(outcome(ours, *inputs), expected)


@pytest.mark.exhaustive_on_host
@kinds(torch.bfloat16, torch.float16, torch.float32)
def test_the_error_is_at_most_twice_pytorchs(kind):
    ends = ends_on(kind.device, [3, 700, 700, 1500])
    assert_as_accurate_as_pytorch(
        lambda x, w, bias: tw.grouped_matmul(x, w.mT / 16, ends, bias=bias, activation="swiglu"),
        lambda x, w, bias: by_groups(x, w.mT / 16, ends, bias, ACTIVATIONS["swiglu"]),
        leaves(kind.device, (1500, 264), (4, 272, 264), (4, 272), dtype=kind.dtype),
    )


@pytest.mark.exhaustive_on_host
def test_tf32_does_not_round_the_gradient_of_the_bias(hopper):
    kind, ends = Kind(hopper), ends_on(hopper, [1, 2])
    bias, incoming = kind.ones(2, 512).requires_grad_(), kind.normal(2, 512, seed=0)
    with options(allow_tf32=True):
        tw.grouped_matmul(kind.ones(2, 8), kind.ones(2, 8, 512), ends, bias=bias).backward(incoming)
    assert torch.equal(bias.grad, incoming)


@pytest.mark.parametrize(("m", "ends"), [(0, [0, 0]), (3, []), (1, [0, 1])], ids=str)
def test_few_rows_or_groups(device, m, ends):
    x, w, bias = (Kind(device).ones(*shape).requires_grad_() for shape in ((m, K), (len(ends), K, N), (len(ends), N)))
    tw.grouped_matmul(x, w, ends_on(device, ends), bias=bias).sum().backward()
    assert [y.grad.sum().item() for y in (x, w, bias)] == [sum(ends) * size for size in (K * N, K * N, N)]


def test_a_compiled_step_gives_the_same_bits(device):
    ends, inputs = ends_on(device, ENDS), leaves(device, (M, K), (G, N, K), (G, N))

    def experts(x, w, bias):
        return tw.grouped_matmul(x, w.mT, ends, bias=bias, **FUSED["gate"][0])

    assert_compiles_alike(torch.compile(experts, backend="aot_eager", fullgraph=True), experts, inputs)


@pytest.mark.gpu
def test_a_captured_step_follows_the_ends():
    kind, ends, graph = Kind("cuda", torch.bfloat16), ends_on("cuda", ENDS), torch.cuda.CUDAGraph()
    arrays, incoming = (kind.integers(M, K), kind.integers(G, K, N), kind.integers(G, N)), kind.integers(M, N)

    def step():
        x, w, bias = inputs = [y.detach().requires_grad_() for y in arrays]
        return torch.autograd.grad(tw.grouped_matmul(x, w, ends, bias=bias), inputs, incoming)

    before = step()
    with torch.cuda.graph(graph):
        found = step()
    ends.copy_(torch.tensor([9, 3, 20, 20, 99]))
    graph.replay()
    assert all(map(torch.equal, found, step())) and not any(map(torch.equal, found, before))


def test_what_has_no_gradient():
    x, w, ends = torch.ones(M, K, requires_grad=True), torch.ones(G, K, N), torch.tensor(ENDS)
    with refused(RuntimeError, "x needs a gradient, and a call with quantize= has none"):
        tw.grouped_matmul(x, w, ends, quantize=tw.QuantFormat("int8", (1, -1)))
    with refused(RuntimeError, "x needs a gradient, and a call with out= has none"):
        tw.grouped_matmul(x, w, ends, out=torch.empty(M, N))
    both = torch.ones(G, M, 1, requires_grad=True)
    with refused(RuntimeError, r"shape \(5, 48, 1\) has no gradient, since it has groups and rows"):
        tw.grouped_matmul(x, w, ends, epilogue=lambda acc, y: acc + y, epilogue_args=(both,)).sum().backward()
