"""Chooses the road of a call that PyTorch must see: a custom operator, an autograd function, or the plain one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from tilewright.arrays.frameworks.pytorch_private import dispatch_modes, forward_ad_level, has_mode, in_functorch
from tilewright.base.errors import GradientError
from tilewright.torch.gradients.autocast import is_casting, without_autocast
from tilewright.torch.gradients.autograd import recorder
from tilewright.torch.gradients.operators import register
from tilewright.torch.gradients.rule import Rule, Tensor

DIFFERENTIABLE = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class Roads:
    """The ways to run one rule."""

    def __init__(self, rule: Rule) -> None:
        self.rule, self.recorded, self.operator = rule, recorder(rule), register(rule)

    def run(self, tensors: Sequence[Tensor], settings: Sequence[Any], obstacle: str | None = None) -> Any:
        """A tensor or a tuple of them, or `NotImplemented`. `obstacle` names what keeps the call from a gradient."""
        training = needs_gradient(self.rule.tensors, tensors, obstacle)
        if is_traced():
            outputs = self.operator(*tensors, *settings, training)
        elif training or is_casting():
            with without_autocast():
                outputs = (self.recorded if training else self.rule.forward)(*tensors, *settings, training)
        else:
            return NotImplemented
        return outputs[0] if self.rule.results == 1 else tuple(outputs[: self.rule.results])


def is_traced() -> bool:
    """Whether the call is to become a node of a graph, or is made on fake tensors."""
    if torch.compiler.is_dynamo_compiling():
        return True
    return bool(dispatch_modes()) and has_mode("PROXY", "FAKE", "FUNCTIONAL")


def needs_gradient(names: Sequence[str], values: Sequence[Any], obstacle: str | None) -> bool:
    """Whether autograd must record a call on `values`. Refuses a gradient that cannot be given."""
    needed = False
    for name, x in zip(names, values, strict=True):
        if not isinstance(x, torch.Tensor):
            continue
        if forward_ad_level() >= 0 and forward_ad.unpack_dual(x).tangent is not None:
            raise GradientError(f"{name} needs a gradient in forward mode, and Tilewright has only the reverse mode")
        if x.requires_grad and torch.is_grad_enabled():
            needed, why = True, obstacle or unless_differentiable(x.dtype, "a tensor")
            if in_functorch():
                why = "a call inside torch.func"
            if why:
                mend = f"call it under torch.no_grad() or pass {name}.detach()"
                raise GradientError(f"{name} needs a gradient, and {why} has none; {mend}")
    return needed


def unless_differentiable(dtype: Any, thing: str) -> str | None:
    """The obstacle that a `thing` of this dtype is to a gradient, if it is one."""
    return None if dtype is None or dtype in DIFFERENTIABLE else f"{thing} of {str(dtype).removeprefix('torch.')}"
