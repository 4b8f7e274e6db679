"""The parts of a decoding step, which has few rows and no backward pass.

No kernel of the step writes a parameter, so each may load its own while the kernel before it is still running.
"""

from collections.abc import Sequence
from typing import Any

from tilewright.torch.blocks import projection, stages
from tilewright.torch.blocks.projection import Linear, Operands
from tilewright.torch.blocks.tape import Tensor

Entry, Mlp = stages.Entry, stages.Mlp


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
