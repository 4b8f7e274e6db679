"""What autograd and the compiler need to know of an array function."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import tilewright as tw
from tilewright.arrays.dtypes import as_dtype
from tilewright.lang.conversions import working

Tensor = Any


class Wanted(NamedTuple):
    """A gradient to compute. `by_columns` says that its last two axes lie in memory in the other order."""

    shape: tuple[int, ...]
    dtype: Any
    by_columns: bool = False

    def empty(self, like: Tensor) -> Tensor:
        """A new tensor for it, on the device of `like`."""
        if not self.by_columns:
            return like.new_empty(self.shape, dtype=self.dtype)
        *batch, rows, columns = range(len(self.shape))
        return torch.empty_permuted(self.shape, (*batch, columns, rows), dtype=self.dtype, device=like.device)


class Rule(NamedTuple):
    """An operator's arguments are its `tensors`, any but the first of which may be None, and then its `settings`.

    Attributes:
        tensors: Their names.
        settings: Their declarations in a PyTorch schema.
        forward: Takes the arguments and whether a backward pass may follow. Gives the outputs, which are new tensors:
            the `results`, and then whatever else the backward pass reads.
        fake: Takes the same, and gives empty tensors that are laid out as those outputs.
        save: Takes which tensors need a gradient, the outputs and the arguments. Gives the tensors to keep.
        backward: Takes a `Wanted` or None for each tensor, the results' gradients, what was kept, and the settings.
            Gives a new tensor for each `Wanted`, and None for the others. Of several results, an unused one has None.
        results: How many outputs have a gradient.
        follows_columns: Whether a tensor that lies by columns gets such a gradient, which spares autograd a copy.
        twins: Whether the first two tensors have the same gradient. It is then computed once if their dtypes agree.
    """

    name: str
    tensors: tuple[str, ...]
    settings: tuple[str, ...]
    forward: Callable[..., Sequence[Tensor]]
    fake: Callable[..., Sequence[Tensor]]
    save: Callable[..., Sequence[Tensor]]
    backward: Callable[..., Sequence[Tensor]]
    results: int = 1
    follows_columns: bool = False
    twins: bool = False


def dense(x: Tensor, dtype: Any = None) -> Tensor:
    """A new row-major copy of `x`."""
    return tw.copy_(x.new_empty(x.shape, dtype=dtype), x)


def rounded_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """An elementwise operator that keeps float32's precision between its steps."""
    return tw.elementwise(lambda *values: function(*map(widened, values)))


def widened(x: Any) -> Any:
    """A run-time value in its working dtype."""
    return x.to(working(x.dtype))


def torch_dtype(dtype: Any, name: str) -> Any:
    """PyTorch's dtype for a name or any library's dtype. None stays."""
    return dtype if dtype is None or isinstance(dtype, torch.dtype) else getattr(torch, as_dtype(dtype, name).name)
