"""RMSNorm and LayerNorm as a part of a stage."""

from typing import Any, NamedTuple

import torch

from tilewright.arrays.frameworks.pytorch import FROM_TORCH
from tilewright.ops.pointwise.elementwise import elementwise
from tilewright.ops.rows.base import over_rows
from tilewright.ops.rows.norms import _NORM_BACKWARD
from tilewright.torch.blocks.tape import Tape, Tensor, Tensors

_add = elementwise(lambda x, offset: x + offset)


class Norm(NamedTuple):
    """`normalized(x) * (offset + weight) + bias` along the last axis. If it `centers`, it is a LayerNorm."""

    weight: Tensor | None
    bias: Tensor | None
    eps: float
    centers: bool
    offset: float = 0.0

    def parameters(self) -> Tensors:
        return self.weight, self.bias

    def forward(self, tape: Tape, x: Tensor, dtype: Any) -> Tensor:
        """Returns the result in `dtype`. It saves `x`, and not the result."""
        weight: Any = self.weight
        if self.offset:
            weight = _add(weight, self.offset, out_dtype=torch.promote_types(weight.dtype, torch.float32))
        y, *statistics = self._normalize(x, weight, dtype)
        tape.save(self, x, weight, *(statistics if self.centers else (None, *statistics)))
        return y

    def backward(
        self, tape: Tape, gradient: Tensor, of_residual: Tensor | None = None, recompute: Any = None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the gradient of `x` plus `of_residual`, and the result again if `recompute` names a dtype."""
        x, weight, mean, rstd = tape.saved(self)
        wanted = [x, None, *[each if tape.needs(each) else None for each in self.parameters()]]
        dtypes = tuple([None if each is None else FROM_TORCH[each.dtype] for each in wanted])
        made = _NORM_BACKWARD.run((x, gradient, mean, rstd, weight, of_residual), None, dtypes, None, None, True)
        to_x, *others = made if type(made) is tuple else (made,)
        for parameter, found in zip(filter(tape.needs, self.parameters()), others, strict=True):
            tape.give(parameter, found)
        return to_x, recompute and self._normalize(x, weight, recompute)[0]

    def _normalize(self, x: Tensor, weight: Tensor | None, dtype: Any) -> Any:
        if self.centers:
            return over_rows("layer_norm", (x, weight, self.bias, self.eps), -1, dtype=dtype, outputs=3)
        return over_rows("rms_norm", (x, weight, self.eps), -1, dtype=dtype, outputs=2)
