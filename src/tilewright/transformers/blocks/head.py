"""A model's output embedding, whose logits wait to see whether only a loss reads them."""

from typing import Any

import torch

from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.ops.matmul.dense import linear
from tilewright.torch.bridge.calls import lowered
from tilewright.transformers.deferred.kept_operands import KeptOperands
from tilewright.transformers.deferred.logits import deferred_linear
from tilewright.transformers.labels import current_call
from tilewright.transformers.modules import Module, hooks_of, original_class
from tilewright.transformers.proofs.probe import Unproved
from tilewright.transformers.tensors import are_usable, lone_input


class FusedHead:
    def __str__(self) -> str:
        return "head and loss"

    def __call__(self, module: Module, *args: Any, **keywords: Any) -> Any:
        weight, bias, call = module.weight, module.bias, current_call()
        if (x := lone_input(args, keywords)) is None or not are_usable([weight, bias], x):
            return NotImplemented
        if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:] or not weight.numel():
            return NotImplemented
        if call is not None and id(weight) in call.shared:
            weight = call.shared[id(weight)][1]
        x, weight, bias = map(lowered, (x, weight, bias))
        if weight.dtype is not x.dtype or (
            bias is not None and (bias.dtype, bias.shape) != (x.dtype, weight.shape[:1])
        ):
            return NotImplemented
        if call is None or any(hooks_of(module)):  # A hook may free the weight before the loss, as FSDP's does.
            return linear(x, weight, bias)
        kept = KeptOperands(x, weight, bias, owns_weight=weight.dtype is not module.weight.dtype)
        # No backward pass will secure them in an evaluation, and FSDP's hook on the model may free the weight first.
        if torch.is_grad_enabled() and not any(hooks_of(call.model)):
            kept.watch()
        else:
            kept.secure(is_training=torch.is_grad_enabled())
        call.operands[key := object()] = x, weight, bias
        return deferred_linear(kept, lambda: None if (now := current_call()) is None else now.operands.get(key))


def recognize_head(module: Module) -> FusedHead:
    """No numbers are compared, since the module runs PyTorch's own `forward`."""
    if original_class(module).forward is not torch.nn.Linear.forward:
        raise Unproved(f"it is a {type(module).__name__}, and not a plain linear layer")
    if any(module.children()):
        raise Unproved("its weight or bias is computed by another module")
    private.require(private.DEFERRED_TENSORS)
    return FusedHead()
