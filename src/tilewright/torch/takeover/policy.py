"""Where Tilewright is faster than PyTorch. `force=True` sets all of this aside."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright.kernels.common import ceil_div
from tilewright.lang.threads import HOPPER

_MATMULS = frozenset(("mm", "addmm", "bmm", "baddbmm"))
GEMMS = _MATMULS | {"_int_mm", "_scaled_mm", "_grouped_mm", "convolution"}
ATTENTION = "scaled_dot_product_attention"
ADAM, ADAMW = OPTIMIZERS = "_fused_adam_", "_fused_adamw_"

# The operators that are registered unless `include` names others. Casts and clones arrive as `copy_`.
BY_DEFAULT = GEMMS | {
    ATTENTION,
    *OPTIMIZERS,
    *("add", "sub", "mul", "div", "neg", "pow", "where", "masked_fill", "addcmul", "addcdiv", "lerp"),
    *("gelu", "gelu_backward", "silu", "silu_backward", "tanh", "sigmoid", "mish", "mish_backward"),
    *("copy_", "cat", "fill", "zero"),
    *("sum", "mean", "_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"),
    *("native_layer_norm", "native_layer_norm_backward", "_fused_rms_norm", "_fused_rms_norm_backward"),
}

_SMALL_ON_HOST = 1024  # Up to this many elements, handing a call back costs more than serving it.
_FEW_ROWS, _DEEP, _ALIGNMENT, _BLOCK = 128, 3, 16, 128
_CHANNELS, _LARGE_IMAGES, _MANY_PIXELS, _MOST_TAPS = 64, 1 << 22, 1 << 13, 3
_MEAN_PARAMETER = 1 << 19  # On smaller parameters, the host's look at each tensor costs more than the GPU saves.

TOO_SMALL = "PyTorch is faster on tensors this small"

# Tests of an operator's first argument, made before any lookup. They suit calls whose shapes seldom repeat.
SMALL: dict[str, Callable[[Any], bool]] = {
    "cat": lambda tensors: not tensors or tensors[-1].numel() < 1 << 20,
}


def why_slower(operator: str, values: Sequence[Any]) -> str | None:
    """Why PyTorch would be faster on values that can be served, or None. It is asked once for each layout."""
    tensors = [x for x in values if isinstance(x, torch.Tensor)]
    if tensors[0].is_cpu and (operator in GEMMS or max(x.numel() for x in tensors) > _SMALL_ON_HOST):
        return "PyTorch is faster on the CPU"
    if operator in GEMMS and tensors[0].dtype.itemsize > 2:
        return "PyTorch's float32 and float64 matmuls are faster"
    if operator in GEMMS and tensors[0].is_cuda and torch.cuda.get_device_capability(tensors[0].device) != HOPPER:
        return "PyTorch's matmuls are faster on GPUs other than Hopper"
    if operator in _MATMULS and _is_deep(*tensors[:2]):
        return "PyTorch is as fast when K is long beside the result"
    if operator == "_scaled_mm" and not _has_usual_blocks(*tensors[:2], *tensors[-2:]):
        return "PyTorch is about as fast, except with scales for blocks of 1 x 128 by 128 x 128"
    if operator == "convolution" and not _suits_im2col(*tensors[:2]):
        return "cuDNN is faster unless small filters meet large channels-last images, ungrouped and in whole tiles"
    if operator == "cat" and all(x.is_contiguous() for x in tensors):
        return "PyTorch joins contiguous tensors in one launch"
    return None


def why_attention_is_slower(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> str | None:
    """Why a call would miss the Hopper kernels, or None. It is asked on each call, since lengths seldom repeat."""
    if q.is_cpu:
        return "PyTorch is faster on the CPU"
    if q.itemsize != 2:
        return "PyTorch's attention is faster but in float16 and bfloat16"
    if not _is_hopper(q.device):
        return "PyTorch's attention is faster on GPUs other than Hopper"
    for x in (q, k, v):
        batch, head, row, column = x.stride()
        if column != 1 or ((batch | head | row | x.shape[3]) * x.itemsize | x.data_ptr()) % _ALIGNMENT:
            return "PyTorch is faster unless each head's row is whole, aligned vectors of 16 bytes"
    return None


def why_adam_is_slower(parameters: Sequence[torch.Tensor]) -> str | None:
    """Why PyTorch would update these parameters sooner, or None."""
    if parameters[0].is_cpu:
        return "PyTorch is faster on the CPU"
    if sum(map(torch.Tensor.numel, parameters)) < _MEAN_PARAMETER * len(parameters):
        return TOO_SMALL
    return None


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    return bool(torch.cuda.get_device_capability(device) == HOPPER)


def _is_deep(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether a matmul is like a weight's gradient, with operands that cuBLAS's fast kernels can address."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    starts = [max(x.stride()[-2:]) * x.itemsize | x.data_ptr() for x in (a, b)]
    is_aligned = not (starts[0] | starts[1] | n * b.itemsize) % _ALIGNMENT
    return bool(min(m, n) > _FEW_ROWS and k >= _DEEP * max(m, n) and is_aligned)


def _has_usual_blocks(a: torch.Tensor, b: torch.Tensor, of_a: torch.Tensor, of_b: torch.Tensor) -> bool:
    steps = a.shape[1] // _BLOCK
    return bool(steps > 1 and of_a.shape == (len(a), steps) and of_b.shape == (steps, ceil_div(b.shape[1], _BLOCK)))


def _suits_im2col(x: torch.Tensor, weight: Any) -> bool:
    is_channels_last = x.dim() == 4 and x.stride(1) == weight.stride(1) == 1
    in_whole_tiles = x.shape[1] == weight.shape[1] and not (x.shape[1] | len(weight)) % _CHANNELS
    is_large = x.numel() >= max(_LARGE_IMAGES, _MANY_PIXELS * x.shape[1])
    return bool(is_channels_last and in_whole_tiles and is_large and max(weight.shape[2:]) <= _MOST_TAPS)
