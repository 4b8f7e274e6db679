"""An operator's place in the autograd graph. Eager calls and custom operators share `remember` and `propagate`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.arrays.frameworks.pytorch import FRAMEWORK, FROM_TORCH
from tilewright.arrays.frameworks.pytorch_private import dispatch_modes, is_profiling, is_zero_tensor, without_autocast
from tilewright.arrays.quantized import Quantized
from tilewright.base.errors import GradientError
from tilewright.ops.operator import Backward, Inputs, Operator
from tilewright.runtime.call import Allocation
from tilewright.torch.bridge.layouts import Packed, unpacked

DIFFERENTIABLE = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

Tensors = Sequence[torch.Tensor | None]
Vjp = Callable[[Any, Backward[Any]], Tensors]  # It takes autograd's context too.

_ARRAYS = (torch.Tensor, Quantized)


def autograd_function(name: str, as_node: Vjp) -> Callable[..., Sequence[torch.Tensor]]:
    """Returns the function that records an eager call. It takes the bound operator, the settings and the inputs.

    A backward pass that a dispatch mode watches goes through `as_node`.
    """

    def forward(ctx: Any, operator: Operator[Any], settings: Any, *inputs: Any) -> tuple[torch.Tensor, ...]:
        outputs = tuple(operator.forward(inputs, settings, True))
        remember(ctx, operator, inputs, settings, outputs, True)
        return outputs

    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        return None, None, *propagate(ctx, gradients, as_node if dispatch_modes() else _eager_vjp)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"Tilewright{name.title().replace('_', '')}", (torch.autograd.Function,), methods)
    return function.apply  # type: ignore[no-any-return]


def remember(
    ctx: Any, operator: Operator[Any], inputs: Inputs, settings: Any, outputs: Sequence[torch.Tensor], training: bool
) -> None:
    """Keeps what the backward pass needs."""
    needed = [isinstance(x, torch.Tensor) and x.requires_grad for x in inputs]
    ctx.wanted = [_gradient_of(operator, inputs[slot]) if need else None for slot, need in enumerate(needed)]
    ctx.numbers, ctx.shapes = tuple([None if isinstance(x, _ARRAYS) else x for x in inputs]), shapes_of(inputs)
    ctx.operator, ctx.settings, ctx.training = operator, settings, training
    ctx.results, ctx.saved_layout = operator.result_count(inputs, settings), None
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(
        *[x for i, x in enumerate(outputs) if i >= ctx.results or x.dtype not in DIFFERENTIABLE]
    )
    if training:
        saved = operator.save(needed, inputs, outputs, settings)
        if Quantized in map(type, saved):
            packed = Packed()
            ctx.saved_layout, saved = (packed.numbers, packed.text(tuple(saved))), packed.tensors
        ctx.save_for_backward(*saved)


def propagate(ctx: Any, gradients: Tensors, vjp: Vjp) -> Tensors:
    """Returns a gradient or None for each input."""
    operator, count = ctx.operator, len(ctx.wanted)
    if torch.is_grad_enabled():
        raise GradientError(f"{operator.name} has no second derivative, so its backward pass refuses create_graph=True")
    if not ctx.training:
        raise GradientError(f"{operator.name} was traced without gradients; trace it again with them on")
    gradients = [None if x is None else _in_memory(x) for x in gradients[: ctx.results]]
    if all(x is None for x in gradients):
        return (None,) * count
    saved = ctx.saved_tensors  # A checkpoint recomputes here, under the autocast that it recorded.
    if ctx.saved_layout is not None:
        saved = unpacked(saved, *ctx.saved_layout)
    wanted = list(ctx.wanted)
    if shared := operator.shares_first_gradient and all(wanted[:2]) and wanted[0].dtype is wanted[1].dtype:
        wanted[1] = None
    with without_autocast():
        found = list(vjp(ctx, Backward(wanted, gradients, saved, ctx.numbers, ctx.settings, FRAMEWORK)))
    if shared:
        found[1] = found[0]
    return (*found, *[None] * count)[:count]


def shapes_of(inputs: Inputs) -> list[Any]:
    """Returns the shape of each array, and None for the other inputs."""
    return [getattr(x, "shape", None) for x in inputs]


def profiled(operator: Operator[Any], suffix: str, values: Sequence[Any]) -> Any:
    """Returns the profiler's range for an eager pass, under the name that its custom operator has."""
    shown = [x.values if type(x) is Quantized else x for x in values]
    return private.record_function(f"{operator.namespace}::{operator.name}{suffix}", shown)


def _eager_vjp(ctx: Any, backward: Backward[Any]) -> Tensors:
    operator: Operator[Any] = ctx.operator
    operator.require_unchanged()
    if not is_profiling():
        return operator.vjp(backward)
    with profiled(operator, "_backward", backward.gradients):
        return operator.vjp(backward)


def _gradient_of(operator: Operator[Any], x: torch.Tensor) -> Allocation:
    return Allocation(tuple(x.shape), FROM_TORCH[x.dtype], operator.gradient_order(x.stride()))


def _in_memory(gradient: torch.Tensor) -> torch.Tensor:
    """Some of PyTorch's own gradients are sparse, lazily negated, or zeros with no memory."""
    if gradient.layout is not torch.strided:
        return gradient.to_dense()
    return gradient.clone() if gradient.is_neg() or is_zero_tensor(gradient) else gradient
