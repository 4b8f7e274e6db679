"""Leaves, and the comparison of an array function's gradients with PyTorch's own."""

import math

import torch
import torch.nn.functional as F

import tilewright as tw

from support.matmuls import Kind, exact

ACTIVATIONS = {
    None: lambda z: z,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "silu": F.silu,
    "swiglu": lambda z: F.silu(z[..., : z.shape[-1] // 2]) * z[..., z.shape[-1] // 2 :],
}


def leaves(device, *shapes, dtype=torch.float64):
    """Normal data that needs a gradient."""
    return [Kind(device, dtype).normal(*shape, seed=seed).requires_grad_() for seed, shape in enumerate(shapes)]


def outcome(function, *inputs, weights=None):
    """The results, and then the gradients of a weighted sum of them for each input that needs one.

    The weights are rounded to the dtype `weights`, so that calls in other dtypes share them.
    """
    results = function(*inputs)
    results = list(results) if isinstance(results, tuple) else [results]
    seeds = [
        Kind(x.device, weights or x.dtype).normal(*x.shape, seed=99 + i).to(x.dtype) for i, x in enumerate(results)
    ]
    return [*results, *torch.autograd.grad(results, [x for x in inputs if x.requires_grad], seeds)]


def assert_same(ours, theirs, **tolerances):
    """Equal in number, dtype, shape and value."""
    torch.testing.assert_close(list(ours), list(theirs), equal_nan=True, **tolerances)


def assert_as_accurate_as_pytorch(ours, theirs, inputs):
    """In each result and gradient, the error against float64 is at most twice PyTorch's own."""
    dtype = inputs[0].dtype
    wide = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs]
    outcomes = outcome(ours, *inputs), outcome(theirs, *inputs), outcome(theirs, *wide, weights=dtype)
    for position, (mine, peer, expected) in enumerate(zip(*outcomes, strict=True)):
        assert (mine.dtype, mine.shape) == (peer.dtype, peer.shape)
        our_error, their_error = ((exact(x) - exact(expected)).norm() for x in (mine, peer))
        assert our_error <= 2 * their_error, position


def assert_compiles_alike(compiled, eager, inputs):
    """The same results and gradients, bit for bit and stride for stride."""
    assert_same(outcome(compiled, *inputs), outcome(eager, *inputs), rtol=0, atol=0, check_stride=True)


def _add_rms_norm(x, residual, weight=None):
    return F.rms_norm(total := x + residual, total.shape[-1:], weight, 1e-6), total


def _loss(function, **keywords):
    """Against fixed classes along axis 1, of which the first is ignored."""

    def loss(logits):
        shape = (logits.shape[0], *logits.shape[2:])
        target = torch.arange(math.prod(shape), device=logits.device).view(shape) % logits.shape[1]
        return function(logits, target, ignore_index=0, **keywords)

    return loss


def _losses(**keywords):
    return _loss(tw.cross_entropy, axis=1, **keywords), _loss(F.cross_entropy, **keywords), "x"


# Ours, PyTorch's, and a letter for each input: x has the whole shape, and w its last axis.
ROW_FUNCTIONS = {
    "sum": (lambda x: tw.sum(x, (0, -1)), lambda x: x.sum((0, -1)), "x"),
    "sum of all": (lambda x: tw.sum(x, ()), torch.sum, "x"),
    "mean": (lambda x: tw.mean(x, 1, keepdims=True), lambda x: x.mean(1, keepdim=True), "x"),
    "var": (lambda x: tw.var(x, -1, correction=1), lambda x: x.var(-1), "x"),
    "amax": (lambda x: tw.amax(x, 1), lambda x: x.amax(1), "x"),
    "amin": (lambda x: tw.amin(x), torch.amin, "x"),
    "softmax": (lambda x: tw.softmax(x), lambda x: x.softmax(-1), "x"),
    "log_softmax": (lambda x: tw.log_softmax(x, 1), lambda x: x.log_softmax(1), "x"),
    "rms_norm": (tw.rms_norm, lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), "xw"),
    "add_rms_norm": (tw.add_rms_norm, _add_rms_norm, "xxw"),
    "layer_norm": (tw.layer_norm, lambda x, w, bias: F.layer_norm(x, w.shape, w, bias), "xww"),
    "cross_entropy": _losses(),
    "each smoothed cross_entropy": _losses(reduction="none", label_smoothing=0.25),
    "summed cross_entropy": _losses(reduction="sum"),
}


def row_case(name, device, shape, dtype=torch.float64):
    """Our function, PyTorch's, and their inputs."""
    ours, theirs, letters = ROW_FUNCTIONS[name]
    return ours, theirs, leaves(device, *[shape if x == "x" else shape[-1:] for x in letters], dtype=dtype)
