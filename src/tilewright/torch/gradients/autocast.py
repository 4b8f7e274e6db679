"""What autocast does to the array functions: whatever it does to PyTorch's own, which differs by device and version."""

from typing import Any

import torch

from tilewright.arrays.frameworks import pytorch_private as private

is_casting = private.is_casting
without_autocast = private.without_autocast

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
_DEVICES = ("cpu", "cuda")
_WIDENED = {
    device: tuple(
        ours
        for ours, theirs in _COUNTERPARTS.items()
        if private.has_kernel_for_key(f"aten::{theirs}", f"Autocast{device.upper()}")
    )
    for device in _DEVICES
    if private.has("has_kernel_for_key")
}


def lowered(x: Any) -> Any:
    """`x` as autocast gives it to a product."""
    return x.to(torch.get_autocast_dtype(x.device.type)) if _is_cast(x) else x


def widened_dtype(function: str, x: Any) -> Any:
    """float32 if autocast asks that of the function of `x`, and otherwise None. The kernels read `x` as it is."""
    if not (function in _COUNTERPARTS and _is_cast(x)):
        return None
    if not _WIDENED:
        private.refuse(private.NAMES["has_kernel_for_key"].path, f"{function} under autocast")
    return torch.float32 if function in _WIDENED[x.device.type] else None


def _is_cast(x: Any) -> bool:
    if not isinstance(x, torch.Tensor) or x.dtype not in _ELIGIBLE:
        return False
    return bool(x.device.type in _DEVICES and torch.is_autocast_enabled(x.device.type))
