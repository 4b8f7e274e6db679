"""What autocast does to the array functions: whatever it does to PyTorch's own, which differs by device and version."""

from typing import Any

import torch

is_casting = torch._C._is_any_autocast_enabled
without_autocast = torch._C._DisableAutocast

_ELIGIBLE = (torch.float32, torch.float16, torch.bfloat16)

# Each of these that autocast has a policy for gives float32. The other reductions have none.
_COUNTERPARTS = {
    "sum": "sum.dim_IntList",
    "softmax": "softmax.int",
    "log_softmax": "log_softmax.int",
    "rms_norm": "rms_norm",
    "add_rms_norm": "rms_norm",
    "layer_norm": "layer_norm",
    "cross_entropy": "nll_loss",
}
_WIDENED = {
    device: tuple(
        ours
        for ours, theirs in _COUNTERPARTS.items()
        if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{theirs}", f"Autocast{device.upper()}")
    )
    for device in ("cpu", "cuda")
}


def lowered(x: Any) -> Any:
    """`x` as autocast gives it to a product."""
    return x.to(torch.get_autocast_dtype(x.device.type)) if _is_cast(x) else x


def widened_dtype(function: str, x: Any) -> Any:
    """float32 if autocast asks that of the function of `x`, and otherwise None. The kernels read `x` as it is."""
    return torch.float32 if _is_cast(x) and function in _WIDENED[x.device.type] else None


def _is_cast(x: Any) -> bool:
    if not isinstance(x, torch.Tensor) or x.dtype not in _ELIGIBLE:
        return False
    return bool(x.device.type in _WIDENED and torch.is_autocast_enabled(x.device.type))
