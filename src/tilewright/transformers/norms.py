"""A norm whose result the model goes on with, and not just a fused matmul."""

from typing import Any

import torch

from tilewright.torch.blocks import stages
from tilewright.torch.blocks.tape import run
from tilewright.transformers.leaves import NormAt, at, recognize_norm
from tilewright.transformers.modules import Module, original_class
from tilewright.transformers.proof import Tensor
from tilewright.transformers.tensors import are_usable, is_usable_input


class FusedNorm:
    """It is a block of its own, or a step of a fused layer."""

    def __init__(self, structure: NormAt) -> None:
        self._structure = structure
        self._dtypes: dict[Any, Any] = {}

    def __str__(self) -> str:
        return "LayerNorm" if self._structure.centers else "RMSNorm"

    def __call__(self, module: Module, *args: Any, **keywords: Any) -> Any:
        if len(args) != 1 or keywords or not is_usable_input(x := args[0]):
            return NotImplemented
        norm = self._structure.read(module)
        if not are_usable(norm.parameters(), x) or x.shape[-1:] != norm.weight.shape:  # type: ignore[union-attr]
            return NotImplemented
        return self.apply(module, x)[0]

    def apply(self, block: Module, x: Tensor) -> tuple[Tensor, ...]:
        """Returns the result and `x`, as `stages.Normalize` does."""
        return run(stages.Normalize(self._structure.read(block), self._dtype(block, x)), x.dtype, x)

    def _dtype(self, block: Module, x: Tensor) -> Any:
        """Models differ in whether the weight or autocast widens the result, so the original is asked once."""
        module, device = at(block, self._structure.path), x.device.type
        key = x.dtype, module.weight.dtype, device, torch.is_autocast_enabled(device)
        if key not in self._dtypes:
            with torch.no_grad():
                row = x.new_ones((1, 1, x.shape[-1]))
                self._dtypes[key] = original_class(module).forward(module, row).dtype
        return self._dtypes[key]


def recognize_lone_norm(module: Module) -> FusedNorm:
    return FusedNorm(recognize_norm(module, ""))
