"""A rule's place in PyTorch's autograd graph. Eager calls and the custom operators share `remember` and `propagate`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright.arrays.frameworks.pytorch_private import is_zero_tensor
from tilewright.base.errors import GradientError
from tilewright.torch.gradients.autocast import without_autocast
from tilewright.torch.gradients.rule import Rule, Tensor, Wanted


def remember(rule: Rule, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    """Keeps what the backward pass needs. `inputs` are those of `rule.forward`."""
    *arguments, ctx.training = inputs
    tensors, ctx.settings = arguments[: len(rule.tensors)], arguments[len(rule.tensors) :]
    needed = [x is not None and x.requires_grad for x in tensors]
    ctx.wanted = [_wanted(rule, x) if need else None for x, need in zip(tensors, needed, strict=True)]
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[rule.results :])
    if ctx.training:
        ctx.save_for_backward(*rule.save(needed, output, *arguments))


def propagate(rule: Rule, backward: Callable[..., Any], ctx: Any, gradients: Sequence[Tensor]) -> tuple[Any, ...]:
    """A gradient or None for each input of `rule.forward`. `backward` is the rule's, or its custom operator."""
    if torch.is_grad_enabled():
        raise GradientError(f"{rule.name} has no second derivative, so its backward pass refuses create_graph=True")
    if not ctx.training:
        raise GradientError(f"{rule.name} was traced without gradients; trace it again with them on")
    gradients = [None if x is None else _in_memory(x) for x in gradients[: rule.results]]
    found = [None] * len(ctx.wanted)
    if any(x is not None for x in gradients):
        saved = ctx.saved_tensors  # a checkpoint recomputes here, under the autocast that it recorded
        wanted = list(ctx.wanted)
        if shared := rule.twins and all(wanted[:2]) and wanted[0].dtype == wanted[1].dtype:
            wanted[1] = None
        with without_autocast():
            found = list(backward(wanted, gradients, saved, *ctx.settings))
        if shared:
            found[1] = found[0]
    return *found, *[None] * (len(ctx.settings) + 1)


def recorder(rule: Rule) -> Callable[..., Sequence[Tensor]]:
    """`rule.forward` for eager calls that need a gradient."""

    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        outputs = tuple(rule.forward(*inputs))
        remember(rule, ctx, inputs, outputs)
        return outputs

    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        return propagate(rule, rule.backward, ctx, gradients)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"Tilewright{rule.name.title().replace('_', '')}", (torch.autograd.Function,), methods)
    return function.apply  # type: ignore[no-any-return]


def _wanted(rule: Rule, x: Tensor) -> Wanted:
    units = [type(stride) is int and stride == 1 for stride in x.stride()[-2:]]  # to compare a symbol would fix it
    return Wanted(tuple(x.shape), x.dtype, rule.follows_columns and units == [True, False])


def _in_memory(gradient: Tensor) -> Tensor:
    """Some of PyTorch's own gradients are sparse, lazily negated, or zeros with no memory."""
    if gradient.layout is not torch.strided:
        return gradient.to_dense()
    return gradient.clone() if gradient.is_neg() or is_zero_tensor(gradient) else gradient
