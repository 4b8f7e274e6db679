"""The quickest way to a new tensor."""

import functools
from collections.abc import Callable
from typing import Any

import torch

_guards = torch._C._dynamo.guards  # native, so nothing of torch._dynamo is imported


@functools.cache
def allocator(device: Any) -> Callable[..., Any]:
    """A function of a shape, strides and a dtype that gives a tensor on `device`, past the dispatcher."""
    on_current: Callable[..., Any] = getattr(_guards, f"_empty_strided_{device.type}")
    if device.type == "cpu" or torch.cuda.device_count() == 1:
        return on_current
    current, index = torch._C._cuda_getDevice, device.index

    def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
        if current() == index:
            return on_current(shape, strides, dtype)
        with torch.cuda.device(index):
            return on_current(shape, strides, dtype)

    return allocate
