"""A pass that has been seen before is replayed as one plan, and gives the bits and strides that it gave at first."""

import pytest
import torch

import tilewright as tw
from tilewright.ops.operator import Operator
from tilewright.runtime import replays

from support.gradients import ROW_FUNCTIONS, assert_same, leaves, outcome, row_case
from support.matmuls import refused

EXACT = {"rtol": 0, "atol": 0, "check_stride": True}


@pytest.fixture
def cold_outcome():
    """Gives what a call gives with no replay."""

    def cold(function, *inputs):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(replays, "_replays", type("Forgetful", (dict,), {"__setitem__": lambda *_: None})())
            return outcome(function, *inputs)

    return cold


def others_like(inputs, factor):
    return [(x.detach() * factor).requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs]


def gated(x, w, bias, residual):
    return tw.linear(
        x, w, bias, gate=lambda g, u: tw.math.gelu(g) * u, epilogue=lambda y, r: y + r, epilogue_args=(residual,)
    )


def cases(device, dtype):
    x, w, bias, residual, tall = leaves(device, (2, 16, 32), (48, 32), (48,), (2, 16, 24), (32, 48), dtype=dtype)
    yield tw.linear, (x, w, bias)
    yield lambda x, w: tw.linear(x.transpose(0, 1), w.T), (x, tall)
    yield gated, (x, w, bias, residual)
    yield tw.elementwise(lambda a, b: (a + b, a * b)), (w, bias[:, None].detach().requires_grad_())
    for name in ("layer_norm", "add_rms_norm", "var"):
        yield ROW_FUNCTIONS[name][0], row_case(name, device, (3, 5))[2]
    if device == "cuda":  # Narrow windows take the path for dQ whose bits repeat.
        yield lambda *qkv: tw.attention(*qkv, window=(8, 0)), leaves(device, *[(2, 2, 128, 64)] * 3, dtype=dtype)


def test_a_replay_is_the_pass_on_other_arrays(device, cold_outcome, monkeypatch):
    for function, inputs in cases(device, torch.bfloat16 if device == "cuda" else torch.float64):
        for factor in (1, 2):
            assert_same(
                outcome(function, *(given := others_like(inputs, factor))), cold_outcome(function, *given), **EXACT
            )
        expected = cold_outcome(function, *(given := others_like(inputs, -3)))
        with monkeypatch.context() as patch:
            patch.setattr(Operator, "evaluate", lambda *_: pytest.fail("the forward pass was not replayed"))
            patch.setattr(Operator, "run_cold", lambda *_: pytest.fail("a pass was planned again"))
            calls, run = [], Operator.run
            patch.setattr(Operator, "run", lambda *arguments, run=run, calls=calls: calls.append(0) or run(*arguments))
            assert_same(outcome(function, *given), expected, **EXACT)
        assert len(calls) == 1


def test_numbers_strides_and_shared_tensors_are_told_apart(device):
    scaled = tw.elementwise(lambda x, y, factor: x * y * factor)
    x, y = leaves(device, (4, 4), (4, 4))
    for first, second, factor in [(x, x, 2.0)] * 3 + [(x, y, 2.0), (x, y, 3.0), (x, y.T, 3.0), (y, y, 2.0)] * 3:
        for gradient in (torch.ones_like(x), x.detach().T, x.new_ones(()).expand(4, 4)):
            ours, theirs = scaled(first, second, factor), first * second * factor
            found, expected = (torch.autograd.grad(z, (first, second), gradient) for z in (ours, theirs))
            assert_same((ours, *found), (theirs, *expected))


def test_a_bad_array_is_named_after_good_ones(device):
    x, w = leaves(device, (3, 4), (6, 4))
    for _ in range(3):
        tw.linear(x, w)
    w.untyped_storage().resize_(0)
    with refused(ValueError, "^weight has no memory"):
        tw.linear(x, w)


def test_the_hosts_integers_are_checked_on_every_call():
    (logits,), target = leaves("cpu", (3, 5)), torch.tensor([0, 1, 2])
    for _ in range(3):
        tw.cross_entropy(logits, target).backward()
    with refused(ValueError, "target"):
        tw.cross_entropy(logits, target + 5)


@pytest.mark.gpu
def test_a_pass_may_be_recorded_while_a_cuda_graph_is_captured():
    inputs, graph = leaves("cuda", (72, 64), (40, 64), (40,), dtype=torch.bfloat16), torch.cuda.CUDAGraph()

    def step(*inputs):
        return torch.autograd.grad(y := tw.linear(*inputs, activation="gelu"), inputs, y.detach())

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step(*inputs)
    with torch.cuda.graph(graph, stream=stream):
        found = step(*inputs)
    inputs[0].detach().mul_(2)
    graph.replay()
    assert_same(found, step(*others_like(inputs, 1)), **EXACT)
