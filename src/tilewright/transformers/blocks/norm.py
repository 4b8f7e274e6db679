"""A norm whose result the model goes on with, and not just a fused matmul."""

import functools
from typing import Any

import torch

from tilewright.torch.blocks import stages
from tilewright.torch.blocks.tape import run
from tilewright.transformers.modules import Module, original_class
from tilewright.transformers.proofs.leaves import NormAt, at, recognize_norm
from tilewright.transformers.tensors import are_usable, lone_input


class FusedNorm:
    """The block of a norm. A fused layer has one for each of its own, to ask for the dtype."""

    def __init__(self, structure: NormAt) -> None:
        self._structure = structure
        self._dtypes: dict[Any, Any] = {}

    def __str__(self) -> str:
        return "LayerNorm" if self._structure.centers else "RMSNorm"

    def __call__(self, module: Module, *args: Any, **keywords: Any) -> Any:
        if (x := lone_input(args, keywords)) is None:
            return NotImplemented
        norm = self._structure.read(functools.partial(getattr, module))
        if not are_usable(norm.parameters(), x) or x.shape[-1:] != module.weight.shape:
            return NotImplemented
        return run(stages.Normalize(norm, self.result_dtype(module, x.dtype)), x.dtype, x)[0]

    def result_dtype(self, block: Module, dtype: Any) -> Any:
        """Models differ in whether the weight or autocast widens the result, so the original is asked once."""
        module = at(block, self._structure.path)
        weight, device = module.weight, "cuda" if module.weight.is_cuda else "cpu"
        key = dtype, weight.dtype, device, torch.is_autocast_enabled(device)
        if key not in self._dtypes:
            with torch.no_grad():
                row = weight.new_ones((1, 1, len(weight)), dtype=dtype)
                self._dtypes[key] = original_class(module).forward(module, row).dtype
        return self._dtypes[key]


def recognize_lone_norm(module: Module) -> FusedNorm:
    return FusedNorm(recognize_norm(module, ""))
