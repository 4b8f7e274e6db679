"""Leaves, and the comparison of an array function's gradients with PyTorch's own."""

import torch
import torch.nn.functional as F

from support.products import Kind, exact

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
