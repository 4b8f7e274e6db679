"""The array functions as PyTorch sees them: with gradients, under autocast, and as nodes of its graphs.

`tilewright.arrays.frameworks.hook` loads this on first need. `torch.compile` traces these functions, so they stay
simple. One that gives `NotImplemented` leaves the call to the array function, which also says what is wrong with it.
"""

from typing import Any

import torch

from tilewright.catalog.arguments.gemm import extra_names
from tilewright.ops import products as plain
from tilewright.torch.gradients import products
from tilewright.torch.gradients.autograd import without_autocast
from tilewright.torch.gradients.calls import (
    Roads,
    is_casting,
    is_traced,
    lowered,
    needs_gradient,
    torch_dtype,
    unless_differentiable,
)

_MATMUL, _LINEAR = Roads(products.MATMUL), Roads(products.LINEAR)


def product(
    names: tuple[str, ...],
    inputs: tuple[Any, ...],
    out: Any,
    out_dtype: Any,
    activation: Any,
    epilogue: Any,
    epilogue_args: Any,
    kernel: Any,
) -> Any:
    """`matmul` or `linear`, which `names` tell apart."""
    if out is not None or epilogue is not None or not isinstance(epilogue_args, (tuple, list)) or epilogue_args:
        if is_traced():
            return NotImplemented
        obstacle: str | None = "a call with an epilogue" if out is None else "a call with out="
        needs_gradient([*names, *extra_names(len(epilogue_args))], (*inputs, *epilogue_args), obstacle)
        if out is not None or not is_casting():
            return NotImplemented
        inputs = tuple(map(lowered, inputs))
        with without_autocast():
            return plain._product(names, inputs, out, out_dtype, activation, epilogue, epilogue_args, kernel)

    a, b, bias = (*inputs, None)[:3]
    bias, offset = (bias, None) if isinstance(bias, torch.Tensor) else (None, bias)
    if not _are_tensors(a, b):
        return NotImplemented
    if is_traced() and not (_is_named(kernel) and _is_named(activation) and _is_number(offset)):
        return NotImplemented
    if isinstance(out_dtype, (tuple, list)) and len(out_dtype) == 1:
        out_dtype = out_dtype[0]
    out_dtype = torch_dtype(out_dtype, "out_dtype")
    obstacle = unless_differentiable(out_dtype, "a result")
    roads = _MATMUL if names[0] == "a" else _LINEAR
    return roads.run((lowered(a), lowered(b), lowered(bias)), (offset, activation, out_dtype, kernel), obstacle)


def _are_tensors(*values: Any) -> bool:
    return all(isinstance(x, torch.Tensor) for x in values)


def _is_named(x: Any) -> bool:
    return x is None or isinstance(x, str)


def _is_number(x: Any) -> bool:
    return x is None or isinstance(x, (int, float, torch.SymInt, torch.SymFloat))
