"""A tensor whose elements are computed when something first needs them."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from tilewright.arrays.frameworks import pytorch_private
from tilewright.runtime.dynamo import untraceable

# These read a tensor's memory without an operator of the dispatcher.
_READS_MEMORY = frozenset(
    getattr(torch.Tensor, name)
    for name in (
        *("__array__", "__deepcopy__", "__dlpack__", "__format__", "__reduce_ex__", "__repr__"),
        *("apply_", "data_ptr", "is_shared", "numpy", "share_memory_", "storage", "tolist", "untyped_storage"),
    )
)
_SET_DATA = torch.Tensor.data.__set__


class Deferred(torch.Tensor):  # type: ignore[misc]
    """Has a shape, a dtype and a device, and calls `compute` when an operator first reads or writes its elements.

    The deferral lies below autograd. So a `Deferred` that an autograd function returns has a history like any other
    tensor, and `compute` gives only the numbers. A copy or a pickle of it is a plain tensor.

    A subclass takes the arguments of `__new__`, and its attributes are set afterwards.
    """

    computed: torch.Tensor | None = None
    gives_plain_memory = True  # The array functions ask this before they read `data_ptr`.

    def __new__(
        cls,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        strides: Sequence[int] | None = None,
        offset: int | None = None,
    ) -> Self:
        made: Self = pytorch_private.make_wrapper(cls, shape, strides, offset, dtype=dtype, device=device)
        pytorch_private.forbid_address(made)  # Native code that asks for it would get a null pointer.
        return made

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def compute(self) -> torch.Tensor:
        """Returns the elements, in a tensor of this shape and dtype. Gradients and autocast are off."""
        raise NotImplementedError

    def value(self) -> torch.Tensor:
        """Returns the plain tensor that holds the elements. It has no history."""
        if self.computed is None:
            with torch.inference_mode(self.is_inference()), torch.no_grad(), pytorch_private.without_autocast():
                value, strides = self.compute(), self.stride()
                is_alike = all(a == b or n == 1 for a, b, n in zip(value.stride(), strides, self.shape, strict=True))
                self.computed = value if is_alike else value.new_empty_strided(self.shape, strides).copy_(value)
        return self.computed

    @classmethod
    @untraceable
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with pytorch_private.without_subclass_functions():
            if func == _SET_DATA:
                return _set_data(*args)
            if func in _READS_MEMORY and isinstance(tensor := args[0], Deferred):
                args = tensor.value().detach().requires_grad_(tensor.requires_grad), *args[1:]
            return func(*args, **(kwargs or {}))

    @classmethod
    @untraceable
    def __torch_dispatch__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*_values(args), **{name: _values(x) for name, x in kwargs.items()})
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], Deferred):  # Its own shape must follow.
            with pytorch_private.without_subclass_dispatch():
                args[0].as_strided_(result.shape, result.stride(), result.storage_offset())
        return result


def _set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """Carries out `tensor.data = data`, where either may be deferred."""
    value = _values(data).detach()
    if isinstance(tensor, Deferred):
        tensor.value()  # A subclass then defers nothing more.
        tensor.data = Deferred(value.shape, value.dtype, value.device, value.stride(), value.storage_offset())
        tensor.computed = value
    else:
        tensor.data = value


def _values(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return [_values(x) for x in argument]
    return argument.value() if isinstance(argument, Deferred) else argument
