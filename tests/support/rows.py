"""Each function of the reduction family as PyTorch computes it, and inputs for it."""

from unittest import mock

import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.arrays.dtypes import as_dtype
from tilewright.kernels.reduce.arguments import COLUMN, FULL, ROW, SIGNATURES

from support.matmuls import exact, generator

IGNORED, SMOOTHING, EPS = 1, 0.25, 0.125
NUMBERS = {"correction": 1.0, "eps": EPS, "offset": 1.0, "ignore_index": IGNORED, "label_smoothing": SMOOTHING}


def _rstd(x):
    return (x.square().mean(1) + EPS).rsqrt()


def _normalized(x, mean, rstd):
    return (x if mean is None else x - mean[:, None]) * rstd[:, None]


def _norm_backward(x, grad, mean, rstd, weight, more, bias, offset):
    weight = weight + (offset or 0)
    normed, grad = _normalized(x, mean, rstd), grad * weight
    centered = grad if mean is None else grad - grad.mean(1, True)
    gradient = (centered - normed * (grad * normed).mean(1, True)) * rstd[:, None] + (0 if more is None else more)
    return [gradient, gradient, normed * weight + (0 if bias is None else bias)]


def _with_offset(function):
    return lambda weight, offset, **rest: REFERENCES[function](weight=weight + offset, **rest)


def _norm_gradients(x, grad, mean, rstd, **rest):
    return [*_norm_backward(x, grad, mean, rstd, **rest), (_normalized(x, mean, rstd) * grad).sum(0), grad.sum(0)]


def _cross_entropy(x, target, ignore_index=IGNORED, label_smoothing=SMOOTHING):
    return F.cross_entropy(x, target, reduction="none", ignore_index=ignore_index, label_smoothing=label_smoothing)


def _cross_entropy_backward(x, target, ignore_index, label_smoothing, top, log_total, grad, count):
    wanted = F.one_hot(target, x.shape[1]) * (1 - label_smoothing) + label_smoothing / x.shape[1]
    return [((x - (top + log_total)[:, None]).exp() - wanted) * (grad / count * (target != ignore_index))[:, None]]


# On a float64 matrix of rows.
REFERENCES = {
    "sum": lambda x: [x.sum(1)],
    "mean": lambda x: [x.mean(1)],
    "prod": lambda x: [x.prod(1)],
    "any": lambda x: [x.any(1)],
    "all": lambda x: [x.all(1)],
    "amax": lambda x: [x.amax(1)],
    "amin": lambda x: [x.amin(1)],
    "argmax": lambda x: [x.argmax(1)],
    "argmin": lambda x: [x.argmin(1)],
    "max": lambda x: x.max(1),
    "min": lambda x: x.min(1),
    "var": lambda x, correction: torch.var_mean(x, 1, correction=correction),
    "std": lambda x, correction: torch.std_mean(x, 1, correction=correction),
    "norm": lambda x: [x.norm(dim=1)],
    "logsumexp": lambda x: [x.logsumexp(1)],
    "softmax": lambda x: [x.softmax(1)],
    "log_softmax": lambda x: [x.log_softmax(1)],
    "softmax_backward": lambda x, grad: [torch._softmax_backward_data(grad, x, 1, x.dtype)],
    "log_softmax_backward": lambda x, grad: [torch._log_softmax_backward_data(grad, x, 1, x.dtype)],
    "layer_norm": lambda x, weight, bias, eps: [
        y.reshape(len(x), -1).squeeze(1) for y in torch.native_layer_norm(x, x.shape[1:], weight, bias, eps)
    ],
    "rms_norm": lambda x, weight, eps: [F.rms_norm(x, x.shape[1:], weight, eps), _rstd(x)],
    "add_rms_norm": lambda x, residual, weight, eps: [
        F.rms_norm(x + residual, x.shape[1:], weight, eps),
        x + residual,
        _rstd(x + residual),
    ],
    "offset_layer_norm": _with_offset("layer_norm"),
    "offset_rms_norm": _with_offset("rms_norm"),
    "norm_backward": _norm_backward,
    "norm_gradients": _norm_gradients,
    "norm_parameters_backward": lambda x, grad, mean, rstd: [((x - mean) * rstd * grad).sum(1), grad.sum(1)],
    "cross_entropy": lambda x, **rest: [_cross_entropy(x, **rest), x.amax(1), x.logsumexp(1) - x.amax(1)],
    "cross_entropy_backward": _cross_entropy_backward,
}


def rotated(x, cos, sin, positions=None, interleaved=False):
    """RoPE in the dtype that `x` and the tables promote to, rounded to that of `x`."""
    rows = torch.arange(x.shape[2], device=x.device) if positions is None else positions.long()
    cos, sin, width = cos[rows].unsqueeze(-3), sin[rows].unsqueeze(-3), 2 * cos.shape[1]
    a, b = (x[..., 0:width:2], x[..., 1:width:2]) if interleaved else (x[..., : width // 2], x[..., width // 2 : width])
    pairs = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2)
    return torch.cat([pairs.flatten(-2).to(x.dtype), x[..., width:]], -1)


class Problem:
    """A function on `rows` rows of `size` small integers. With `across`, it is the rows that are contiguous."""

    def __init__(self, function, kind, rows, size, across=False, layout="dense", without=()):
        signature, self.axis = SIGNATURES[function], int(not across)
        shapes = {FULL: (size, rows) if across else (rows, size), ROW: (rows,), COLUMN: (size,)}

        def make(name, role):
            if name in NUMBERS:
                return NUMBERS[name]
            if name == "target":
                return torch.randint(size, (rows,), generator=generator()).to(kind.device)
            x = kind.integers(*shapes[role.extent], layout=layout if role.extent == FULL else "dense")
            if name in ("mean", "rstd") and role.extent == ROW:
                return x.float()
            return x.abs_().add_(1) if name == "count" else x.clamp_(-1, 1) if function == "prod" else x

        def output(role):
            dtype = getattr(torch, role.dtype(as_dtype(kind.dtype)).name)
            return kind.out(*shapes[role.extent], dtype=dtype, layout=layout if role.extent == FULL else "dense")

        self.function = function
        self.inputs = {name: None if name in without else make(name, role) for name, role in signature.inputs.items()}
        self.outputs = tuple(None if name in without else output(role) for name, role in signature.outputs.items())
        # Not all functions are public, and the public ones have no gaps among their outputs.
        with mock.patch.multiple(
            "tilewright.kernels.reduce.arguments", ARRAY_FUNCTIONS=SIGNATURES, require_outputs=tuple
        ):
            self.arguments = tw.ReductionArguments(function, out=self.outputs, axis=self.axis, **self.inputs)

    def check(self, kernel):
        def as_rows(x):
            if not isinstance(x, torch.Tensor):
                return x
            x = x.cpu() if x.dtype == torch.int64 else exact(x)
            return x.T if x.ndim == 2 and not self.axis else x

        expected = REFERENCES[self.function](**{name: as_rows(x) for name, x in self.inputs.items()})
        cases = [(out, x, out._base.clone()) for out, x in zip(self.outputs, expected, strict=True) if out is not None]
        kernel.run(self.arguments)
        for out, wanted, before in cases:
            assert_close(as_rows(out), wanted, out.dtype, kernel)
            before.as_strided(out.shape, out.stride(), out.storage_offset()).copy_(out)
            assert torch.equal(before, out._base), f"{kernel} has written around its output"


def assert_close(result, expected, dtype=None, note=""):
    """Within the rounding of `dtype`, and a little more for the float32 arithmetic before it."""
    dtype = dtype or result.dtype
    result, expected = exact(result), exact(expected)
    unit = torch.finfo(dtype).eps if dtype.is_floating_point else 0
    slack = min(20 * unit, 2e-6)
    scale = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
    tolerances = {"rtol": unit * 0.51 + slack, "atol": slack * scale + 1e-14}
    torch.testing.assert_close(result, expected, **tolerances, equal_nan=True, msg=lambda text: f"{note} {text}")
