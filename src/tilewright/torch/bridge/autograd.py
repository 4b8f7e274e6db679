"""An operator's place in the autograd graph. Eager calls and custom operators share `remember` and `propagate`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright.arrays.frameworks.pytorch import FRAMEWORK, FROM_TORCH
from tilewright.arrays.frameworks.pytorch_private import is_zero_tensor, without_autocast
from tilewright.base.errors import GradientError
from tilewright.ops.operator import Backward, Inputs, Operator
from tilewright.runtime.call import Allocation

DIFFERENTIABLE = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

Tensors = Sequence[torch.Tensor | None]
Vjp = Callable[[Sequence[Allocation | None], Tensors, Tensors], Tensors]  # It takes the first fields of a `Backward`.


def autograd_function(name: str) -> Callable[..., Sequence[torch.Tensor]]:
    """Returns the function that records an eager call. It takes the bound operator, the settings and the inputs."""

    def forward(ctx: Any, operator: Operator[Any], settings: Any, *inputs: Any) -> tuple[torch.Tensor, ...]:
        outputs = tuple(operator.forward(inputs, settings, True))
        ctx.numbers, ctx.settings = tuple([None if isinstance(x, torch.Tensor) else x for x in inputs]), settings
        remember(ctx, operator, inputs, settings, outputs, True)
        return outputs

    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        def vjp(wanted: Sequence[Allocation | None], gradients: Tensors, saved: Tensors) -> Tensors:
            ctx.operator.require_unchanged()
            return ctx.operator.vjp(Backward(wanted, gradients, saved, ctx.numbers, ctx.settings, FRAMEWORK))

        return None, None, *propagate(ctx, vjp, gradients, len(ctx.numbers))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"Tilewright{name.title().replace('_', '')}", (torch.autograd.Function,), methods)
    return function.apply  # type: ignore[no-any-return]


def remember(
    ctx: Any, operator: Operator[Any], inputs: Inputs, settings: Any, outputs: Tensors, training: bool
) -> None:
    """Keeps what the backward pass needs."""
    needed = [isinstance(x, torch.Tensor) and x.requires_grad for x in inputs]
    ctx.wanted = [_gradient_of(operator, inputs[slot]) if need else None for slot, need in enumerate(needed)]
    ctx.operator, ctx.training, ctx.results = operator, training, operator.result_count(inputs, settings)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(
        *[x for i, x in enumerate(outputs) if i >= ctx.results or x.dtype not in DIFFERENTIABLE]
    )
    if training:
        ctx.save_for_backward(*operator.save(needed, inputs, outputs, settings))


def propagate(ctx: Any, vjp: Vjp, gradients: Tensors, count: int) -> tuple[Any, ...]:
    """Returns a gradient or None for each of `count` arguments, of which the arrays come first."""
    operator = ctx.operator
    if torch.is_grad_enabled():
        raise GradientError(f"{operator.name} has no second derivative, so its backward pass refuses create_graph=True")
    if not ctx.training:
        raise GradientError(f"{operator.name} was traced without gradients; trace it again with them on")
    gradients = [None if x is None else _in_memory(x) for x in gradients[: ctx.results]]
    if all(x is None for x in gradients):
        return (None,) * count
    saved = ctx.saved_tensors  # A checkpoint recomputes here, under the autocast that it recorded.
    wanted = list(ctx.wanted)
    if shared := operator.shares_first_gradient and all(wanted[:2]) and wanted[0].dtype is wanted[1].dtype:
        wanted[1] = None
    with without_autocast():
        found = list(vjp(wanted, gradients, saved))
    if shared:
        found[1] = found[0]
    return (*found, *[None] * count)[:count]


def _gradient_of(operator: Operator[Any], x: torch.Tensor) -> Allocation:
    return Allocation(tuple(x.shape), FROM_TORCH[x.dtype], operator.gradient_order(x.stride()))


def _in_memory(gradient: torch.Tensor) -> torch.Tensor:
    """Some of PyTorch's own gradients are sparse, lazily negated, or zeros with no memory."""
    if gradient.layout is not torch.strided:
        return gradient.to_dense()
    return gradient.clone() if gradient.is_neg() or is_zero_tensor(gradient) else gradient
