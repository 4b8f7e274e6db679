"""The gradients of `matmul` and `linear`, in eager calls."""

import functools
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad, gradcheck
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright.arrays.frameworks import hook

from support.gradients import ACTIVATIONS, assert_as_accurate_as_pytorch, assert_same, leaves, outcome
from support.matmuls import Kind, assert_equal, ref_matmul, refused

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|prototype|deprecated)")

SHAPES = [
    ((3, 4), (4, 5)),
    ((4,), (4,)),
    ((4,), (4, 5)),
    ((3, 4), (4,)),
    ((4,), (2, 4, 5)),
    ((2, 3, 4), (4,)),
    ((2, 3, 4), (4, 5)),
    ((3, 4), (2, 4, 5)),
    ((2, 3, 4), (2, 4, 5)),
    ((2, 1, 3, 4), (3, 4, 5)),
    ((1, 1, 4), (4, 1)),
    ((3, 0), (0, 5)),
    ((0, 4), (4, 5)),
    ((0, 3, 4), (4, 5)),
    ((3, 4), (0, 4, 5)),
]


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_vectors_batches_and_empty_operands(device, shapes):
    inputs = leaves(device, *shapes)
    assert_same(outcome(tw.matmul, *inputs), outcome(torch.matmul, *inputs))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_against_finite_differences(device, activation):
    inputs = leaves(device, (2, 3, 4), (6, 4), (6,))
    linear = functools.partial(tw.linear, activation=activation)
    assert gradcheck(linear, inputs)
    assert_same(outcome(linear, *inputs), outcome(lambda *x: ACTIVATIONS[activation](F.linear(*x)), *inputs))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_bfloat16_is_as_accurate_as_pytorch(device, activation):
    inputs = leaves(device, (2, 68, 72), (144, 72), (144,), dtype=torch.bfloat16)
    with torch.no_grad():
        inputs[1] /= 8
    linear = functools.partial(tw.linear, activation=activation)
    assert_as_accurate_as_pytorch(linear, lambda *x: ACTIVATIONS[activation](F.linear(*x)), inputs)
    assert torch.equal(linear(*inputs), linear(*(x.detach() for x in inputs)))


@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_the_gpus_kernels_keep_the_activations_inputs(hopper, activation):
    inputs = leaves(hopper, (136, 136), (144, 136), dtype=torch.bfloat16)
    with torch.no_grad():
        inputs[1] /= 8
    linear = functools.partial(tw.linear, activation=activation)
    assert_as_accurate_as_pytorch(linear, lambda *x: ACTIVATIONS[activation](F.linear(*x)), inputs)


@pytest.mark.parametrize(("weight", "bias"), [((5, 4), ()), ((5, 4), (3, 1)), ((5, 4), (3, 5)), ((4,), (3,))], ids=str)
def test_a_bias_that_broadcasts(device, weight, bias):
    inputs = leaves(device, (3, 4), weight, bias)
    assert_same(outcome(tw.linear, *inputs), outcome(lambda x, w, bias: F.linear(x, w) + bias, *inputs))


def test_a_bias_that_is_a_number(device):
    inputs = leaves(device, (3, 4), (5, 4))
    ours = outcome(lambda x, w: tw.linear(x, w, 0.5, activation="silu"), *inputs)
    assert_same(ours, outcome(lambda x, w: F.silu(x @ w.T + 0.5), *inputs))


def test_gradients_take_their_tensors_dtypes(device):
    kind = Kind(device, torch.bfloat16)
    x, w, bias = (x.requires_grad_() for x in (kind.ones(8, 16), kind.ones(24, 16), kind.ones(24).float()))
    y = tw.linear(x, w, bias, out_dtype="float32")
    gradients = torch.autograd.grad(y, (x, w, bias), torch.full_like(y, 1 + 2**-12))
    expected = [torch.full_like(x, 24), torch.full_like(w, 8), torch.full_like(bias, 8 + 2**-9)]
    assert_same([y, *gradients], [torch.full((8, 24), 17.0, device=device), *expected], rtol=0, atol=0)


def test_a_gradient_with_zero_strides(device):
    x, w = Kind(device).ones(24, 32).requires_grad_(), Kind(device).ones(32, 40).requires_grad_()
    tw.matmul(x, w).sum().backward()
    assert (x.grad == 40).all()
    assert (w.grad == 24).all()


def test_operands_whose_batches_do_not_fold(device):
    x, w = leaves(device, (3, 2, 4), (4,))

    def through(matmul):
        return outcome(lambda x, w: matmul(x.transpose(0, 1), w[:, None].expand(4, 5)), x, w)

    assert_same(through(tw.matmul), through(torch.matmul))


def test_a_transposed_weights_gradient_lies_as_the_weight_does(device):
    x, w = leaves(device, (3, 4), (5, 4))
    (gradient,) = torch.autograd.grad(tw.matmul(x, w.T).sum(), w)
    assert gradient.is_contiguous()
    assert_same([gradient], [x.detach().sum(0).expand(5, 4)])


@pytest.mark.parametrize(
    "disguise", [torch._neg_view, lambda x: x.to_sparse(), lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype)]
)
def test_gradients_that_are_not_plain_memory(disguise):
    (a, b), gradient = leaves("cpu", (3, 4), (4, 5)), disguise(torch.ones(3, 5, dtype=torch.float64))
    (found,) = torch.autograd.grad(tw.matmul(a, b), a, gradient)
    assert_same([found], [gradient.to_dense().clone() @ b.detach().T])


def test_a_write_to_a_saved_operand_fails_the_backward_pass(device):
    x, w = leaves(device, (3, 4), (5, 4))
    hidden = x.detach().clone()
    y = tw.linear(hidden, w)
    tw.zero_(hidden)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_only_what_is_needed_is_kept_and_a_result_may_be_changed(device):
    x, w = leaves(device, (3, 4), (5, 4))
    gc.disable()
    try:
        hidden = x * 2
        storage = weakref.ref(hidden.untyped_storage())
        y = tw.linear(hidden, w.detach(), activation="gelu")
        del hidden
        assert storage() is None
    finally:
        gc.enable()
    assert_same(torch.autograd.grad(y.mul_(3).sum(), x), torch.autograd.grad(3 * F.gelu(2 * x @ w.T).sum(), x))


def test_pytorch_does_none_of_the_arithmetic(device):
    inputs = leaves(device, (2, 3, 4), (6, 4), (6,))
    gradient = torch.ones(2, 3, 3, dtype=torch.float64, device=device)
    with FlopCounterMode(display=False) as counter:
        torch.autograd.grad(tw.linear(*inputs, activation="swiglu"), inputs, gradient)
    assert all(str(op).startswith("tilewright.") for op in counter.get_flop_counts()["Global"])


def test_a_warm_call_without_a_gradient_meets_no_hook(device, monkeypatch):
    a, b = Kind(device).integers(8, 16), torch.nn.Parameter(Kind(device).integers(16, 8))
    tw.matmul(a, b.detach())
    monkeypatch.setattr(hook, "wanted", lambda _: pytest.fail("a warm call asked for the hook"))
    with torch.no_grad():
        assert_equal(tw.matmul(a, b), ref_matmul(a, b))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_autocast_lowers_what_pytorch_lowers(device, dtype):
    inputs = [Kind(device, dtype).integers(*shape).requires_grad_() for shape in ((8, 16), (8, 16), (8,))]
    plain = [x.detach() for x in inputs]
    for _ in ("cold", "warm"):
        assert tw.linear(*plain).dtype == dtype
        with torch.autocast(device, torch.bfloat16):
            assert_same([tw.linear(*plain)], [F.linear(*plain)])
            assert_same([tw.linear(*plain, epilogue=lambda acc: -acc)], [-F.linear(*plain)])
            assert tw.linear(*plain, out=plain[0].new_empty(8, 8)).dtype == dtype
            assert_same(outcome(tw.linear, *inputs), outcome(F.linear, *inputs))


def test_a_checkpoint_under_autocast(device):
    inputs = leaves(device, (8, 16), (8, 16), (8,), dtype=torch.float32)
    linear = torch.autocast(device, torch.bfloat16)(functools.partial(tw.linear, activation="gelu"))
    saved = torch.autocast(device, torch.bfloat16)(functools.partial(checkpoint, linear, use_reentrant=False))
    assert_same(outcome(saved, *inputs), outcome(linear, *inputs), rtol=0, atol=0)


def test_what_has_no_gradient_says_why(device):
    a, b = leaves(device, (8, 8), (8, 8), dtype=torch.float32)
    narrow = a.detach().to(torch.float8_e4m3fn).requires_grad_()
    for why, call in {
        "a call with out=": lambda: tw.matmul(a, b, out=torch.empty_like(a)),
        "a result of int32": lambda: tw.matmul(a, b, out_dtype="int32"),
        "a tensor of float8_e4m3fn": lambda: tw.matmul(narrow, narrow, out_dtype="float32"),
        "a call inside torch.func": lambda: torch.func.grad(lambda x: tw.matmul(x, x).sum())(a.detach()),
    }.items():
        with refused(RuntimeError, f"^a needs a gradient, and {why} has none"):
            call()
    with refused(RuntimeError, "^matmul has no second derivative"):
        torch.autograd.grad(tw.matmul(a, b).sum(), a, create_graph=True)
    y, batch = tw.matmul(a, b), torch.stack([a.detach()] * 2)
    with refused(RuntimeError, "take one gradient at a time"):
        torch.autograd.grad(y, a, batch, retain_graph=True, is_grads_batched=True)
    with refused(RuntimeError, "take one gradient at a time"):
        torch.vmap(lambda gradient: torch.autograd.grad(y, a, gradient))(batch)
    with forward_ad.dual_level(), refused(RuntimeError, "^b needs a gradient in forward mode"):
        tw.matmul(a, forward_ad.make_dual(b.detach(), b.detach()))


def test_bad_arguments_are_refused_as_without_a_gradient(device):
    a, b = leaves(device, (3, 4), (5, 4))
    with refused(ValueError, r"^cannot multiply a of shape \(3, 4\) by b of shape \(5, 4\)"):
        tw.matmul(a, b)
    with refused(ValueError, "^activation is 'tanh'"):
        tw.linear(a, b, activation="tanh")
    with refused(TypeError, "^out_dtype is real"):
        tw.linear(a, b, out_dtype="real")


@pytest.mark.gpu
def test_a_captured_training_step_follows_its_inputs():
    inputs = leaves("cuda", (72, 40), (56, 40), (56,), dtype=torch.bfloat16)
    gradient, graph = torch.ones(72, 56, dtype=torch.bfloat16, device="cuda"), torch.cuda.CUDAGraph()

    def step():
        y = tw.linear(*inputs, activation="gelu")
        return [y.detach(), *torch.autograd.grad(y, inputs, gradient)]

    with torch.cuda.graph(graph):
        captured = step()
    with torch.no_grad():
        inputs[0].mul_(-0.5)
    graph.replay()
    assert_same(captured, step(), rtol=0, atol=0)
