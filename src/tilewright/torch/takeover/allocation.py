"""The quickest way to a new tensor."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tilewright.arrays.frameworks import pytorch_private as private


@functools.cache
def allocator(device: Any) -> Callable[..., Any]:
    """A function of a shape, strides and a dtype that gives a tensor on `device`, past the dispatcher."""
    on_current: Callable[..., Any] = private.empty_strided_cpu if device.type == "cpu" else private.empty_strided_cuda
    if device.type == "cpu" or torch.cuda.device_count() == 1:
        return on_current
    current, index = private.current_device, device.index

    def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
        if current() == index:
            return on_current(shape, strides, dtype)
        with torch.cuda.device(index):
            return on_current(shape, strides, dtype)

    return allocate
