"""Which tensors a fused block takes. For any others, the module's own `forward` runs."""

from collections.abc import Iterable
from typing import Any

import torch

from tilewright.torch.blocks.tape import Tensor
from tilewright.torch.bridge.autograd import DIFFERENTIABLE

_PLAIN = torch.Tensor, torch.nn.Parameter


def is_usable_input(x: Any) -> bool:
    """Says whether `x` is a plain, dense tensor of floats that has elements, on the host or an NVIDIA GPU."""
    if type(x) not in _PLAIN or x.dtype not in DIFFERENTIABLE or x.layout is not torch.strided or x.is_nested:
        return False
    return bool((x.is_cuda or x.is_cpu) and x.dim() and x.numel())


def are_usable(tensors: Iterable[Tensor | None], x: Tensor) -> bool:
    """Says whether parameters are plain floats on the device of the input `x`."""
    device = x.device
    return all(t is None or (type(t) in _PLAIN and t.dtype in DIFFERENTIABLE and t.device == device) for t in tensors)


def operand_dtype(x: Tensor) -> Any:
    """Returns the dtype in which a linear layer multiplies `x`."""
    device = x.device.type
    is_cast = x.dtype is not torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else x.dtype


def is_being_captured(x: Tensor) -> bool:
    """Says whether work on `x` now goes into a CUDA graph, so that nothing may wait for it."""
    return bool(x.is_cuda and torch.cuda.is_current_stream_capturing())


def lone_input(args: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor | None:
    """Returns a call's only argument, if it is usable."""
    return args[0] if len(args) == 1 and not keywords and is_usable_input(args[0]) else None
