"""Autocast does to an operator whatever it does to PyTorch's own, which differs by device and version."""

from typing import Any

import torch

from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.ops.operator import Inputs, Operator

is_casting = private.is_casting
without_autocast = private.without_autocast

_ELIGIBLE = (torch.float32, torch.float16, torch.bfloat16)
_DEVICES = ("cpu", "cuda")


class Autocast:
    """The policy for one operator."""

    def __init__(self, operator: Operator[Any]) -> None:
        self._operator = operator
        self._widens_on: tuple[str, ...] | None = None  # It stays None if PyTorch cannot say.
        if operator.widens_like is not None and private.has("has_kernel_for_key"):
            name = f"aten::{operator.widens_like}"
            self._widens_on = tuple(x for x in _DEVICES if private.has_kernel_for_key(name, f"Autocast{x.upper()}"))

    def apply(self, inputs: Inputs, settings: Any) -> tuple[Inputs, Any]:
        """Lowers the inputs of a matmul, or asks for a float32 result. The kernels then read the input as it is."""
        operator = self._operator
        if operator.widens_like is not None and settings.out_dtype is None and _is_cast(inputs[0]):
            if self._widens_on is None:
                private.refuse(private.NAMES["has_kernel_for_key"].path, f"{operator.name} under autocast")
            if inputs[0].device.type in self._widens_on:
                settings = settings._replace(out_dtype=torch.float32)
        count = operator.lowered_inputs(settings)
        return (*map(lowered, inputs[:count]), *inputs[count:]), settings


def lowered(x: Any) -> Any:
    """Returns `x` as autocast gives it to a matmul."""
    return x.to(torch.get_autocast_dtype(x.device.type)) if _is_cast(x) else x


def _is_cast(x: Any) -> bool:
    if not isinstance(x, torch.Tensor) or x.dtype not in _ELIGIBLE:
        return False
    return bool(x.device.type in _DEVICES and torch.is_autocast_enabled(x.device.type))
