"""The router of a mixture of experts: a linear layer, with a softmax and a top-k in either order."""

from typing import Any

import torch
import torch.nn.functional as F

from tilewright.arrays.frameworks.pytorch_private import PARAMETERS
from tilewright.torch.blocks.projection import Linear, Projection
from tilewright.torch.blocks.router import Router
from tilewright.torch.blocks.stages import Entry
from tilewright.torch.blocks.tape import Tensor, run
from tilewright.transformers.modules import Module, original_class, parameter_names
from tilewright.transformers.proofs.leaves import is_linear
from tilewright.transformers.proofs.probe import Unproved, copy_of
from tilewright.transformers.proofs.weighted import (
    WeightedProbe,
    own_parameters,
    positional,
    probing_gradients,
    rows_agree,
)
from tilewright.transformers.tensors import are_usable, is_usable_input, operand_dtype

_ALLOWED = "linear", "softmax", "topk", "sum", "div", "truediv", "itruediv"
_MOST_EXPERTS = 4096
_TOKENS = 16
_RESULTS = 3  # These are the logits, the weights and the indices.


class FusedRouter:
    """`order` picks the module's results from the stage's. One that `flattens` takes any leading axes."""

    def __init__(self, top_k: int, renormalizes: bool, order: tuple[int, ...], flattens: bool) -> None:
        self._top_k, self._renormalizes, self.order, self._flattens = top_k, renormalizes, order, flattens
        self._dtypes: dict[Any, tuple[Any, Any]] = {}

    def __str__(self) -> str:
        return f"router to the top {self._top_k} experts"

    def __call__(self, module: Module, *args: Any, **keywords: Any) -> Any:
        if len(args := positional(module, args, keywords)) != 1 or (stage := self.stage(module, x := args[0])) is None:
            return NotImplemented
        results = run(stage, operand_dtype(x), x if x.dim() == 2 else x.reshape(-1, x.shape[-1]))
        return tuple([results[i] for i in self.order])

    def stage(self, module: Module, x: Any) -> Router | None:
        """Returns the stage for such an input, if there is one."""
        if not is_usable_input(x):
            return None
        weight, bias = parameters = module.weight, getattr(module, "bias", None)
        if not are_usable(parameters, x) or x.shape[-1:] != weight.shape[1:] or weight.shape[0] < self._top_k:
            return None
        dtype, has_other_bias = operand_dtype(x), bias is not None and bias.shape != weight.shape[:1]
        if (x.dim() != 2 and not self._flattens) or operand_dtype(weight) is not dtype or has_other_bias:
            return None
        dtypes = self._result_dtypes(module, x, dtype)
        if dtypes[0] is not dtype and not x.dtype is weight.dtype is dtype:  # The module may turn autocast off.
            return None
        return Router(Entry(None, Projection([Linear(weight, bias)])), self._top_k, self._renormalizes, *dtypes)

    def _result_dtypes(self, module: Module, x: Tensor, dtype: Any) -> tuple[Any, Any]:
        """Models differ in which of the logits and the weights they widen, so the original is asked once."""
        key = x.dtype, module.weight.dtype, x.device.type, dtype, torch.is_autocast_enabled(x.device.type)
        if key not in self._dtypes:
            with torch.no_grad():
                found = original_class(module).forward(module, x.new_zeros((1, x.shape[-1])))
            self._dtypes[key] = found[self.order.index(0)].dtype, found[self.order.index(1)].dtype
        return self._dtypes[key]


def is_router(module: Module) -> bool:
    """Says whether a module has just the parameters of a router, and takes just the tokens."""
    shapes = {name: x.dim() for name, x in module.named_parameters()}
    if shapes not in ({"weight": 2}, {"weight": 2, "bias": 1}) or len(module.weight) > _MOST_EXPERTS:
        return False
    is_layer = is_linear(module) or isinstance(module, torch.nn.Embedding)
    return not is_layer and len(parameter_names(original_class(module))) == 1


def recognize_router(module: Module) -> FusedRouter:
    """The logits range from nearly equal ones to vast ones."""
    parameters, probe = own_parameters(module), WeightedProbe(_ALLOWED)
    if not is_router(module):
        raise Unproved("it does not have the parameters of one linear layer")
    with probing_gradients():
        twin, leaves = copy_of(module), {name: probe.weight(*x.shape) for name, x in parameters.items()}
        vars(twin)[PARAMETERS].update(leaves)
        x = (probe.rows(_TOKENS, module.weight.shape[1], 0, 14) / module.weight.shape[1] ** 0.5).requires_grad_()
        found, logits = probe.call(twin, x), F.linear(x, **leaves)
        if type(found) is not tuple or len(found) != _RESULTS or not all(map(torch.is_tensor, found)):
            raise Unproved("it does not return logits, weights and indices")
        order = tuple(2 if each.dtype is torch.int64 else int(not rows_agree(each, logits)) for each in found)
        if sorted(order) != list(range(_RESULTS)) or probe.called.count("topk") != 1:
            raise Unproved("it does not choose the largest results of a linear layer")
        its_logits, weights, chosen = (found[order.index(i)] for i in range(_RESULTS))
        top_k, renormalizes = chosen.shape[-1], None
        best, indices = logits.topk(top_k)
        for flag, expected in ((False, logits.softmax(-1).gather(1, indices)), (True, best.softmax(-1))):
            # Probabilities that have become zero are tied.
            if rows_agree(weights, expected) and bool(((chosen == indices) | (expected < 1e-30)).all()):
                renormalizes = flag
                break
        if renormalizes is None:
            raise Unproved("its weights are not a softmax of its largest logits, from the largest down")
        for theirs, ours in ((weights, expected), (its_logits, logits)):
            probe.require_same_gradients(theirs, ours, [x, *leaves.values()])
    return FusedRouter(top_k, renormalizes, order, _flattens(probe, twin, x, found))


def _flattens(probe: WeightedProbe, twin: Module, x: Tensor, found: tuple[Tensor, ...]) -> bool:
    try:
        with probing_gradients():
            return all(map(torch.equal, probe.call(twin, x.unflatten(0, (2, -1))), found))
    except Unproved:
        return False
