"""The gradients of the reductions, softmax, the norms and cross-entropy, in eager calls."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad, gradcheck

import tilewright as tw
from tilewright.arrays.frameworks import hook

from support.gradients import ROW_FUNCTIONS, assert_as_accurate_as_pytorch, assert_same, leaves, outcome, row_case
from support.matmuls import refused

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|prototype|deprecated|degrees of freedom)")

each_function = pytest.mark.parametrize("name", ROW_FUNCTIONS)


@each_function
def test_against_finite_differences(device, name):
    ours, theirs, inputs = row_case(name, device, (2, 3, 5))
    assert gradcheck(ours, inputs)
    assert_same(outcome(ours, *inputs), outcome(theirs, *inputs))


@each_function
def test_bfloat16_is_as_accurate_as_pytorch(device, name):
    assert_as_accurate_as_pytorch(*row_case(name, device, (6, 40, 72), torch.bfloat16))


@each_function
def test_autocast_gives_the_dtypes_that_pytorch_gives(device, name):
    ours, theirs, inputs = row_case(name, device, (6, 40, 72), torch.bfloat16)
    plain = [x.detach() for x in inputs]
    ours(*plain)
    with torch.autocast(device, torch.bfloat16):
        for results in ((f(*plain) for f in (ours, theirs)), (outcome(f, *inputs) for f in (ours, theirs))):
            torch.testing.assert_close(*results, rtol=0.05, atol=0.5)


@pytest.mark.parametrize("name", ["sum", "mean", "var", "softmax", "layer_norm", "summed cross_entropy"])
def test_no_rows(device, name):
    ours, theirs, inputs = row_case(name, device, (0, 3, 5))
    assert_same(outcome(ours, *inputs), outcome(theirs, *inputs))


@pytest.mark.parametrize("name", ["sum of all", "amin", "softmax", "rms_norm", "layer_norm"])
def test_one_row(device, name):
    ours, theirs, inputs = row_case(name, device, (5,))
    assert_same(outcome(ours, *inputs), outcome(theirs, *inputs))


@pytest.mark.parametrize("name", ["mean", "log_softmax", "layer_norm", "each smoothed cross_entropy"])
def test_a_gradient_with_zero_strides(device, name):
    ours, theirs, inputs = row_case(name, device, (2, 3, 5))
    assert_same(*(torch.autograd.grad(f(*inputs).sum(), inputs) for f in (ours, theirs)))


def test_tied_extremes_share_the_gradient(device):
    x = torch.tensor([[1, 3, 3, 0], [2, 2, 2, 2], [1, math.nan, 0, 0]], device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(tw.amax(x, 1).sum(), x)
    assert gradient[:2].tolist() == [[0, 0.5, 0.5, 0], [0.25] * 4]
    assert gradient[2].isnan().all()


def test_positions_take_a_tensor_that_needs_a_gradient(device):
    (x,) = leaves(device, (3, 5))
    assert_same([tw.argmax(x, 1), tw.argmin(x)], [x.argmax(1), x.argmin()])


def test_only_some_of_a_norms_tensors_need_gradients(device):
    ours, theirs, inputs = row_case("layer_norm", device, (2, 3, 5))
    for leaf in inputs:
        some = [x if x is leaf else x.detach() for x in inputs]
        assert_same(outcome(ours, *some), outcome(theirs, *some))
    assert_same(outcome(tw.layer_norm, inputs[0]), outcome(lambda x: F.layer_norm(x, (5,)), inputs[0]))


@pytest.mark.parametrize("used", [0, 1])
def test_one_result_of_add_rms_norm_is_used(device, used):
    ours, theirs, inputs = row_case("add_rms_norm", device, (2, 3, 5))
    assert_same(*(torch.autograd.grad(f(*inputs)[used].sum(), inputs, materialize_grads=True) for f in (ours, theirs)))


def test_gradients_take_their_tensors_dtypes(device):
    ours, theirs, (x, residual, weight) = row_case("add_rms_norm", device, (2, 3, 5), torch.float32)
    x = x.detach().bfloat16().requires_grad_()
    expected = outcome(theirs, x, residual, weight)
    assert_same(outcome(lambda *inputs: ours(*inputs, out_dtype="float32"), x, residual, weight), expected)
    assert_same(outcome(lambda x: tw.sum(x, 0, dtype="float32"), x), outcome(lambda x: x.float().sum(0), x))
    assert_same(outcome(lambda x: tw.softmax(x, out_dtype="float32"), x), outcome(lambda x: x.float().softmax(-1), x))


def test_a_write_to_a_saved_result_fails_the_backward_pass(device):
    y = tw.softmax(*leaves(device, (3, 5)))
    tw.zero_(y.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_warm_call_without_a_gradient_meets_no_hook(device, monkeypatch):
    x = torch.ones(3, 5, device=device)
    tw.sum(x, 1)
    monkeypatch.setattr(hook, "wanted", lambda _: pytest.fail("a warm call asked for the hook"))
    assert tw.sum(x, 1).tolist() == [5] * 3


def test_what_has_no_gradient_says_why(device):
    (x,), target = leaves(device, (3, 5)), torch.zeros(3, dtype=torch.int64, device=device)
    with refused(RuntimeError, "^x needs a gradient, and a call with out= has none"):
        tw.softmax(x, out=torch.empty_like(x))
    with refused(RuntimeError, "^logits needs a gradient, and a call with out= has none"):
        tw.cross_entropy(x, target, out=x.new_empty(()))
    with refused(RuntimeError, "^x needs a gradient, and a result of int64 has none"):
        tw.sum(x, dtype="int64")
    with refused(RuntimeError, "^layer_norm has no second derivative"):
        torch.autograd.grad(tw.layer_norm(x).sum(), x, create_graph=True)
    with forward_ad.dual_level(), refused(RuntimeError, "^x needs a gradient in forward mode"):
        tw.mean(forward_ad.make_dual(x.detach(), x.detach()))


@pytest.mark.gpu
@each_function
def test_a_captured_training_step_follows_its_inputs(name):
    ours, _, inputs = row_case(name, "cuda", (7, 24, 88), torch.bfloat16)
    graph = torch.cuda.CUDAGraph()

    def step():
        result = ours(*inputs)
        result = result[0] if isinstance(result, tuple) else result
        return [result.detach(), *torch.autograd.grad(result, inputs, result.detach())]

    with torch.cuda.graph(graph):
        captured = step()
    with torch.no_grad():
        inputs[0].mul_(-0.5)
    graph.replay()
    assert_same(captured, step(), rtol=0, atol=0)
