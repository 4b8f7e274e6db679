"""The array functions as PyTorch sees them: with gradients, under autocast, and as nodes of its graphs.

`tilewright.arrays.frameworks.hook` loads this on first need. `torch.compile` traces these functions, so they stay
simple. One that gives `NotImplemented` leaves the call to the array function, which also says what is wrong with it.
"""

from typing import Any

import torch

from tilewright.kernels.gemm.arguments import extra_names
from tilewright.kernels.reduce.signatures import SIGNATURES
from tilewright.ops.losses import Loss
from tilewright.ops.products import multiply
from tilewright.ops.rows import over_rows
from tilewright.runtime import dynamo
from tilewright.torch.convolution import convolution as convolution
from tilewright.torch.gradients.autocast import is_casting, lowered, widened_dtype, without_autocast
from tilewright.torch.gradients.calls import Roads, is_traced, needs_gradient, unless_differentiable
from tilewright.torch.gradients.losses import CROSS_ENTROPY
from tilewright.torch.gradients.products import LINEAR, MATMUL
from tilewright.torch.gradients.rows import POSITIONS, RULES
from tilewright.torch.gradients.rule import torch_dtype
from tilewright.torch.quantized_products import quantized_product as quantized_product

_ROADS = {rule.name: Roads(rule) for rule in (MATMUL, LINEAR, CROSS_ENTROPY, *RULES.values())}
_WITH_OUT = "a call with out="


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
        obstacle: str | None = "a call with an epilogue" if out is None else _WITH_OUT
        needs_gradient([*names, *extra_names(len(epilogue_args))], (*inputs, *epilogue_args), obstacle)
        if out is not None or not is_casting():
            return NotImplemented
        inputs = tuple(map(lowered, inputs))
        with without_autocast():
            return multiply(names, inputs, out, out_dtype, activation, epilogue, epilogue_args, kernel)

    a, b, bias = (*inputs, None)[:3]
    bias, offset = (bias, None) if isinstance(bias, torch.Tensor) else (None, bias)
    if not _are_tensors(a, b):
        return _with_others(names[:2], (a, b))
    if is_traced() and not (_is_named(kernel) and _is_named(activation) and _is_number(offset)):
        return NotImplemented
    if isinstance(out_dtype, (tuple, list)) and len(out_dtype) == 1:
        out_dtype = out_dtype[0]
    out_dtype = torch_dtype(out_dtype, "out_dtype")
    obstacle = unless_differentiable(out_dtype, "a result")
    roads = _ROADS["matmul" if names[0] == "a" else "linear"]
    return roads.run((lowered(a), lowered(b), lowered(bias)), (offset, activation, out_dtype, kernel), obstacle)


def with_autocast(function: Any, inputs: tuple[Any, ...], out: Any, others: tuple[Any, ...]) -> Any:
    """Calls a product that is made of several calls. Its inputs are cast once, and not at all if it has an `out`."""
    if out is None:
        return function(tuple(map(lowered, inputs)), *others)
    if dynamo.is_tracing():
        return dynamo.untraced(with_autocast, function, inputs, out, others)
    with without_autocast():
        return function(inputs, *others)


def rows(function: str, inputs: tuple[Any, ...], axis: Any, keepdims: Any, dtype: Any, out: Any, kernel: Any) -> Any:
    """A reduction, a softmax or a norm, with the arguments of `over_rows`."""
    roads = _ROADS[function]
    names = roads.rule.tensors
    tensors, number = inputs[: len(names)], (*inputs, None)[len(names)]
    if not _are_tensors(tensors[0], *[x for x in tensors if x is not None]):
        return _with_others(names, tensors)
    if function in POSITIONS:
        tensors = (tensors[0].detach(),)
        if not is_traced():
            return over_rows(function, tensors, axis, keepdims=keepdims, dtype=dtype, out=out, kernel=kernel)
    if out is not None:
        return _with_out(names, tensors)
    if is_traced():
        axis = None if axis is None else (list(axis) or None) if isinstance(axis, (tuple, list)) else [axis]
        if not (_is_named(kernel) and all(_is_axis(x) for x in axis or ())):
            return NotImplemented
    keyword = SIGNATURES[function].dtype_keyword
    dtype = widened_dtype(function, tensors[0]) if dtype is None else torch_dtype(dtype, keyword)
    return roads.run(tensors, (number, axis, keepdims, dtype, kernel), unless_differentiable(dtype, "a result"))


def cross_entropy(logits: Any, target: Any, settings: Loss, out: Any, kernel: Any) -> Any:
    """`cross_entropy`, with its settings checked."""
    if out is not None:
        return _with_out(CROSS_ENTROPY.tensors, (logits, target))
    if not _are_tensors(logits, target):
        return _with_others(CROSS_ENTROPY.tensors, (logits, target))
    if is_traced() and not (_is_named(kernel) and _is_axis(settings.axis)):
        return NotImplemented
    return _ROADS["cross_entropy"].run((logits, target), (*settings, widened_dtype("cross_entropy", logits), kernel))


def _with_out(names: tuple[str, ...], tensors: tuple[Any, ...]) -> Any:
    if not is_traced():
        needs_gradient(names, tensors, _WITH_OUT)
    return NotImplemented


def _with_others(names: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    if not is_traced():
        others = [name for name, x in zip(names, values, strict=True) if x is not None and not _are_tensors(x)]
        needs_gradient(names, values, f"a call whose {others[0]} is not a tensor" if others else "a call with None")
    return NotImplemented


def _is_axis(x: Any) -> bool:
    return isinstance(x, (int, torch.SymInt)) and not isinstance(x, bool)


def _are_tensors(*values: Any) -> bool:
    return all(isinstance(x, torch.Tensor) for x in values)


def _is_named(x: Any) -> bool:
    return x is None or isinstance(x, str)


def _is_number(x: Any) -> bool:
    return x is None or isinstance(x, (int, float, torch.SymInt, torch.SymFloat))
