"""The reductions, softmax, the norms and cross-entropy inside PyTorch's graphs."""

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import tilewright as tw

from support.gradients import ROW_FUNCTIONS, assert_compiles_alike, assert_same, leaves, row_case

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|prototype|deprecated)")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", ROW_FUNCTIONS)
def test_one_graph_serves_every_size(device, name):
    ours = ROW_FUNCTIONS[name][0]
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_compiles_alike(compiled, ours, row_case(name, device, (2, 3, 5))[2])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_compiles_alike(compiled, ours, row_case(name, device, (3, 6, 7))[2])


def test_settings_that_change_and_positions(device):
    def model(x, axis, eps):
        return tw.rms_norm(x, eps=eps), tw.argmax(x, axis), tw.var(x, [axis], correction=eps)

    compiled, (x,) = torch.compile(model, backend="aot_eager", fullgraph=True), leaves(device, (3, 5))
    for settings in ((0, 0.5), (1, 0.25), (-1, 0.125)):
        assert_same(compiled(x, *settings), model(x, *settings), rtol=0, atol=0)


def test_settings_from_numpy():
    eps, one = np.float64(0.5), np.int64(1)

    def model(x, target):
        logits = tw.softmax(tw.rms_norm(x, eps=eps), one)
        return tw.cross_entropy(logits, target, axis=one, ignore_index=one, label_smoothing=eps)

    inputs = [*leaves("cpu", (3, 5)), torch.arange(3)]
    assert_compiles_alike(torch.compile(model, backend="aot_eager"), model, inputs)


def test_autocast(device):
    def model(x, weight, target):
        with torch.autocast(device, torch.bfloat16):
            logits = tw.linear(tw.layer_norm(x), weight)
            return tw.cross_entropy(logits, target), tw.softmax(logits)

    inputs = [*leaves(device, (3, 8), (5, 8), dtype=torch.float32), torch.arange(3, device=device)]
    assert_compiles_alike(torch.compile(model, backend="aot_eager", fullgraph=True), model, inputs)


def test_a_call_with_out_runs_between_graphs(device):
    def model(x, target, out):
        return tw.cross_entropy(tw.softmax(x * 2, out=x), target, out=out) + 1

    (x,), target = leaves(device, (3, 5)), torch.arange(3, device=device)
    results = [f(x.detach().clone(), target, x.new_empty(())) for f in (torch.compile(model, backend="eager"), model)]
    assert_same(results[:1], results[1:], rtol=0, atol=0)


def test_fake_results_have_the_real_shapes_and_dtypes():
    def calls(x, small, number):
        y, total = tw.add_rms_norm(x, x.float())
        reduced = tw.sum(small, 0), tw.mean(small, dtype="float32"), tw.argmin(x, 1, keepdims=True), tw.amax(number, 0)
        return [(z.shape, z.stride(), z.dtype) for z in (y, total, tw.softmax(x.T), *reduced)]

    inputs = torch.ones(3, 5, dtype=torch.bfloat16), torch.ones(3, 5, dtype=torch.int8), torch.ones(())
    with FakeTensorMode() as mode:
        fake = calls(*map(mode.from_tensor, inputs))
    assert fake == calls(*inputs)


def test_a_torch_size_is_a_setting_like_any_tuple():
    def model(x):
        return tw.sum(tw.conv(x, x[:, :, :1, :1], stride=torch.Size([2, 2])), torch.Size([2, 3]))

    assert torch.compile(model, backend="eager", fullgraph=True)(torch.ones(1, 2, 4, 4)).tolist() == [[8]]
