"""Moves the rows of a matrix, which drops a batch's padding and restores it."""

from typing import NamedTuple

from tilewright.ops.head.steps import take_rows
from tilewright.torch.blocks.tape import Tape, Tensor, Tensors


def gathered(x: Tensor, indices: Tensor) -> Tensor:
    """Returns the rows of the matrix `x` that a vector of int32 or int64 `indices` names, and zeros for -1.

    The caller makes sure that every other index lies inside `x`.
    """
    return take_rows(x.new_empty((indices.shape[0], x.shape[1])), x, indices)


class MoveRows(NamedTuple):
    """Returns `gathered(x, indices)`. No row is taken twice, and `inverse` says where each one went, or has -1."""

    indices: Tensor
    inverse: Tensor

    def parameters(self) -> Tensors:
        return ()

    def forward(self, tape: Tape, x: Tensor) -> tuple[Tensor, ...]:
        tape.save(self, self.inverse)
        return (gathered(x, self.indices),)

    def backward(self, tape: Tape, gradient: Tensor) -> Tensors:
        return [gathered(gradient, *tape.saved(self))]
