"""RMSNorm and LayerNorm as a part of a stage."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright.arrays.frameworks.pytorch import FROM_TORCH
from tilewright.kernels.gemm.shortlist import shortlist
from tilewright.kernels.reduce.arguments import SIGNATURES
from tilewright.kernels.reduce.many_rows import FOR_MANY_ROWS
from tilewright.ops.operator import Inputs
from tilewright.ops.rows.base import over_rows
from tilewright.ops.rows.norms import norm_gradients
from tilewright.torch.blocks.tape import Tape, Tensor, Tensors


def _normalize(function: str, inputs: Inputs, dtype: Any) -> Any:
    kernel = FOR_MANY_ROWS if shortlist() else None
    return over_rows(function, inputs, -1, dtype=dtype, outputs=len(SIGNATURES[function].outputs), kernel=kernel)


class Norm(NamedTuple):
    """`normalized(x) * (offset + weight) + bias` along the last axis. If it `centers`, it is a LayerNorm.

    Only a LayerNorm has a bias.
    """

    weight: Tensor | None
    bias: Tensor | None
    eps: float
    centers: bool
    offset: float = 0.0

    def parameters(self) -> Tensors:
        return self.weight, self.bias

    def forward(self, tape: Tape, x: Tensor, dtype: Any, normalize: Callable[..., Any] = _normalize) -> Tensor:
        """Returns the result in `dtype`, or as `normalize` stores it. It saves `x`, and not the result."""
        function = "layer_norm" if self.centers else "rms_norm"
        inputs: Inputs = (x, self.weight, self.bias, self.eps) if self.centers else (x, self.weight, self.eps)
        if self.offset:
            function, inputs = f"offset_{function}", (*inputs, float(self.offset))
        y, *statistics = normalize(function, inputs, dtype)
        tape.save(self, x, self.weight, self.bias, *(statistics if self.centers else (None, *statistics)))
        return y

    def backward(
        self, tape: Tape, gradient: Tensor, of_residual: Tensor | None = None, recompute: Any = None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the gradient of `x` plus `of_residual`, and the result again if `recompute` names a dtype."""
        x, weight, bias, mean, rstd = tape.saved(self)
        inputs = x, gradient, mean, rstd, weight, of_residual, bias if recompute else None, float(self.offset) or None
        dtypes = [FROM_TORCH[each.dtype] if each is not None and tape.needs(each) else None for each in self[:2]]
        to_x, *others = norm_gradients(inputs, (FROM_TORCH[x.dtype], None, FROM_TORCH.get(recompute), *dtypes))
        result = others.pop(0) if recompute else None
        for parameter, found in zip(filter(tape.needs, self.parameters()), others, strict=True):
            tape.give(parameter, found)
        return to_x, result
