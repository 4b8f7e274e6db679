"""`convolution`, unless it is transposed. Autograd records the call above us, so its backward pass stays PyTorch's."""

import functools
from typing import Any

import torch

import tilewright.kernels.conv  # noqa: F401  (registers the kernels)
from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.arrays.view import contiguous_strides
from tilewright.base.errors import SetupError
from tilewright.base.options import options
from tilewright.catalog.selection import plan_of
from tilewright.kernels.conv.arguments import ConvArguments, Settings, settings_of, window_of
from tilewright.runtime.call import Call, part_of
from tilewright.runtime.plans import Plan
from tilewright.torch.takeover.entries import Decline, Entry, Job, Layout, Read, require
from tilewright.torch.takeover.families.matmuls import fused
from tilewright.torch.takeover.rules import Ints, channels_last, in_order, suggests_channels_last

# The names of those whose results' strides are known start with one of these.
_BACKENDS = "Cudnn", "CudaDepthwise", "Mkldnn", "Slow"

_FLOAT32 = torch.float32


def _read(x: torch.Tensor, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, *others: Any) -> Read:
    """PyTorch's switches decide its backend, and so the result's strides."""
    transposed, output_padding, groups = others
    call = tuple(stride), tuple(padding), tuple(dilation), transposed, tuple(output_padding), groups
    precision = x.dtype is _FLOAT32 and private.fp32_precision("cuda", "conv")
    return (call, precision, private.cudnn_enabled(), private.mkldnn_enabled()), (x, weight, bias)


def _prepare(settings: Any, x: torch.Tensor, weight: Any, bias: Any) -> Job:
    call, precision, *_ = settings
    stride, padding, dilation, transposed, output_padding, groups = call
    require(not transposed, "a transposed convolution is not supported")
    require(not any(output_padding), "output padding is not supported")
    require(x.dtype is weight.dtype and (bias is None or bias.dtype is x.dtype), "the tensors differ in dtype")
    require(x.is_floating_point(), f"{x.dtype} is not supported")
    require(x.dim() == weight.dim() and (bias is None or bias.shape == weight.shape[:1]), "the shapes do not match")
    if precision and x.is_cuda:
        require((precision == "tf32") == options.allow_tf32, "options.allow_tf32 differs from cuDNN's setting")
    moves = settings_of(stride, padding, dilation, groups)
    shape = x.shape[0], weight.shape[0], *window_of(moves, x.shape, weight.shape).outputs
    try:
        backend = private.conv_backend(x, weight, bias, *call)
    except SetupError:
        raise
    except RuntimeError:
        raise Decline("the arguments are not valid together") from None
    require(backend.name.startswith(_BACKENDS), f"PyTorch's backend {backend.name} is not supported")
    return Job([Layout(shape, _strides(shape, x, weight, backend), x.dtype)], functools.partial(_plan, moves))


def _strides(shape: Ints, x: torch.Tensor, weight: Any, backend: Any) -> Ints:
    if len(shape) == 3:  # PyTorch makes it an image of one row, after it has made x contiguous
        x = x if x.is_contiguous() else x.as_strided(x.shape, (0, 0, 0))
        first, second, _, last = _strides((*shape[:2], 1, shape[2]), x.unsqueeze(2), weight.unsqueeze(2), backend)
        return first, second, last
    if private.conv_memory_format(x, weight, backend) == torch.contiguous_format:
        return contiguous_strides(shape)
    # A backend decides again from its own copies, and a slow one from each group's part and result.
    groups = x.shape[1] // weight.shape[1] if backend.name.startswith("Slow") else 1
    is_clear = any(suggests_channels_last(y) and _tells(y.shape, parts) for y, parts in ((x, groups), (weight, 1)))
    require(is_clear and (groups == 1 or _tells(shape, groups)), "an ambiguous memory format is not supported")
    return in_order(shape, channels_last(len(shape)))


def _tells(shape: Ints, groups: int) -> bool:
    """Whether the two memory formats differ for a group's part of an array."""
    return shape[1] > groups and max(shape[2:]) > 1


def _plan(moves: Settings, call: Call, *items: Any) -> Plan:
    part = part_of(call, *(x for x in items if x is not None))
    inputs = len(part.items) - 1
    return plan_of(ConvArguments.from_call(part, fused(inputs == 3), inputs, None, conv_params=moves), call)


ENTRIES = [Entry("convolution", _read, _prepare)]
