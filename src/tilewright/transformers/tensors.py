"""Which tensors a fused block takes. For any others, the module's own `forward` runs."""

from collections.abc import Iterable
from typing import Any

import torch

from tilewright.torch.bridge.autograd import DIFFERENTIABLE

Tensor = Any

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
