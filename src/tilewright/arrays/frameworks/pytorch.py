"""The adapter for PyTorch tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from tilewright.arrays.dtypes import BY_NAME, DType, as_dtype
from tilewright.arrays.frameworks import hook
from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.arrays.frameworks.base import Framework, Repeater
from tilewright.arrays.frameworks.pytorch_private import (
    any_requires_grad,
    current_stream,
    dispatch_modes,
    forward_ad_level,
    has_mode,
    increment_version,
    is_casting,
    is_jit_tracing,
    is_profiling,
)
from tilewright.arrays.view import HOST, Device, View
from tilewright.base.errors import ArgumentError, ArgumentTypeError, GradientError

_TO_TORCH = {dtype: getattr(torch, name) for name, dtype in BY_NAME.items()}
FROM_TORCH = {theirs: ours for ours, theirs in _TO_TORCH.items()}
_TENSOR, _PARAMETER = _PLAIN = torch.Tensor, torch.nn.Parameter
_ORDINARY_ADDRESS = 1 << 40
_NUMBERS = frozenset((int, float, bool))

_grad_enabled = torch.is_grad_enabled
hook.casting, hook.profiling = is_casting, private.may_be_profiling


class PyTorch(Framework):
    name = hook.PYTORCH

    def __init__(self) -> None:
        self._devices: dict[Any, Device] = {torch.device("cpu"): HOST}

    def device(self, array: Any, name: str) -> Device:
        theirs = array.device
        if (device := self._devices.get(theirs)) is None:
            if theirs.type != "cuda":
                raise ArgumentError(f"{name} is on {theirs}; only cpu and cuda tensors are supported")
            device = self._devices[theirs] = Device("cuda", theirs.index)
        return device

    def view(self, array: Any, name: str, stream: int) -> View:
        if not self.passes_directly((array,)):
            _refuse_hidden_meaning(array, name)
        return self.direct_view(array, name, stream)

    def direct_view(self, array: Any, name: str, stream: int) -> View:
        dtype = FROM_TORCH.get(array.dtype) or as_dtype(array.dtype, f"the dtype of {name}")
        try:
            address, shape, strides = array.data_ptr(), tuple(array.shape), array.stride()
        except RuntimeError as error:
            raise ArgumentTypeError(f"{name} is not a dense tensor with memory of its own: {error}") from error
        if 0 < address < _ORDINARY_ADDRESS and address == array.storage_offset() * dtype.itemsize:
            raise ArgumentError(f"{name} has no memory")  # Its address is an offset from a null pointer.
        device = self._devices.get(array.device) or self.device(array, name)
        return View(address, shape, strides, dtype, device, False, array)

    def empty(self, shape: tuple[int, ...], dtype: DType, like: Any) -> Any:
        return like.new_empty(size=shape, dtype=_TO_TORCH[dtype])  # PyTorch parses a positional size slowly.

    def empty_in_order(self, shape: tuple[int, ...], dtype: DType, like: Any, order: tuple[int, ...]) -> Any:
        return torch.empty_permuted(shape, order, dtype=_TO_TORCH[dtype], device=like.device)

    def maker(self, array: Any) -> Callable[[], Any]:
        return functools.partial(allocator(array.device), tuple(array.shape), array.stride(), array.dtype)

    def strides(self, array: Any) -> tuple[int, ...]:
        strides: tuple[int, ...] = array.stride()
        return strides

    def permuted(self, array: Any, axes: tuple[int, ...]) -> Any:
        return array.permute(axes)

    def reshaped(self, array: Any, shape: tuple[int, ...]) -> Any:
        return array.view(shape)

    def to_host(self, array: Any, name: str) -> Any:
        from tilewright.arrays.frameworks.numpy import numpy_dtype

        dtype = self.view(array := array.detach(), name, 0).dtype
        return array.view(getattr(torch, f"int{dtype.bits}")).cpu().numpy().view(numpy_dtype(dtype))

    def from_host(self, array: Any, device: Any) -> Any:
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return torch.as_tensor(bits, device=device).view(_TO_TORCH[as_dtype(array.dtype)])

    is_deterministic = staticmethod(torch.are_deterministic_algorithms_enabled)

    def stream(self, device: Device) -> int:
        handle: int = current_stream(device.ordinal)
        return handle

    def passes_directly(self, values: Sequence[Any]) -> bool:
        for value in values:
            if type(value) is _TENSOR or type(value) is _PARAMETER:
                if (value.requires_grad and _grad_enabled()) or value.is_neg():
                    return False
            elif value is not None and type(value) not in _NUMBERS:
                return False
        return not (forward_ad_level() >= 0 or dispatch_modes() or is_jit_tracing())

    def repeater(self, values: Sequence[Any], outputs: Sequence[Any], launched: type) -> Repeater:
        tensors = tuple(x for x in values if type(x) in _PLAIN)

        def repeat(run: Callable[..., Any]) -> Any:
            if any_requires_grad(*tensors) and _grad_enabled():
                return None
            if forward_ad_level() >= 0 or dispatch_modes() or is_jit_tracing():
                return None
            if type(outcome := run(*values)) is launched:
                increment_version(outputs)
            return outcome

        return repeat

    def wants_hook(self, values: Sequence[Any]) -> bool:
        if is_casting() or dispatch_modes() or forward_ad_level() >= 0 or is_profiling():
            return True
        return bool(_grad_enabled() and any_requires_grad(*values))

    mark_written = staticmethod(increment_version)  # This spares a warm call a Python frame.


@functools.cache
def allocator(device: torch.device) -> Callable[..., Any]:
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


def _refuse_hidden_meaning(array: Any, name: str) -> None:
    is_wrapper = type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper and not getattr(array, "gives_plain_memory", False):
        raise ArgumentTypeError(f"{name} is a {type(array).__name__}, whose values are not plain memory")
    if (array.requires_grad and _grad_enabled()) or forward_ad.unpack_dual(array).tangent is not None:
        raise GradientError(
            f"{name} needs a gradient, and this operation has none; "
            f"call it under torch.no_grad() or pass {name}.detach()"
        )
    if is_jit_tracing() or (dispatch_modes() and has_mode("PROXY")):
        raise ArgumentTypeError(f"{name} is being traced by PyTorch, which would leave this call out of its graph")
    if array.is_neg():
        raise ArgumentError(f"{name} is a lazily negated view; pass {name}.resolve_neg()")


FRAMEWORK = PyTorch()
