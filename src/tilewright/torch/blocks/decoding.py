"""The parts of a decoding step, which has few rows and no backward pass.

No kernel of the step writes a parameter, so each may load its own while the kernel before it is still running.
"""

from collections.abc import Sequence
from typing import Any

from tilewright.kernels.gemm.thin.inputs import InputNorm
from tilewright.ops.matmul.decoding import decoding_linear
from tilewright.ops.matmul.stacked import Finish
from tilewright.torch.blocks import projection, stages
from tilewright.torch.blocks.norm import Norm
from tilewright.torch.blocks.projection import PLAIN, Linear, Operands
from tilewright.torch.blocks.tape import Tape, Tensor

Mlp = stages.Mlp


class Projection(projection.Projection):
    """Its operands are made once for all steps.

    Attributes:
        fixed: Those operands, which the step's builder sets.
        following: The weights that the step reads next, in that order.
    """

    fixed: Operands

    def __init__(self, linears: Sequence[Linear]) -> None:
        super().__init__(linears)
        self.following: Sequence[Tensor] = ()

    def operands(self, dtype: Any) -> Operands:
        return self.fixed

    def forward(self, tape: Tape, x: Tensor, finish: Finish = PLAIN) -> Any:
        found = self.in_one_launch(x, None, finish, ())
        return super().forward(tape, x, finish) if found is None else found

    def in_one_launch(self, x: Tensor, norm: Norm | None, finish: Finish, following: Sequence[Tensor]) -> Any:
        """Returns the projection of the norm of `x`, or None if the kernel for few rows does not take it."""
        fixed = self.fixed
        if self.adapters or x.dtype is not fixed.weights[0].dtype:
            return None
        fused = norm and InputNorm(norm.weight, norm.bias, norm.eps, float(norm.offset) or None, norm.centers)
        return decoding_linear(
            x, fused, fixed.weights, fixed.bias, finish, following, idles=norm is None and bool(following)
        )


class Entry(stages.Entry):
    """Its norm runs in the matmul's kernel, where it can. One with no norm is taken to come after attention."""

    __slots__ = ()

    def forward(self, tape: Tape, x: Tensor, finish: Finish = PLAIN) -> Any:
        own = self.projection
        found = own.in_one_launch(x, self.norm, finish, own.following) if isinstance(own, Projection) else None
        return super().forward(tape, x, finish) if found is None else found
