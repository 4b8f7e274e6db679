"""Attention as a stage. Its backward pass writes dq, dk and dv side by side, as the projection's gradient has them."""

from typing import NamedTuple

from tilewright.arrays.frameworks.pytorch import FRAMEWORK, FROM_TORCH
from tilewright.kernels.attention.arguments import INPUTS
from tilewright.ops.attention.attention import Attention
from tilewright.ops.attention.base import AttentionSettings
from tilewright.ops.attention.gradient import gradients
from tilewright.ops.operator import Backward
from tilewright.runtime.call import Allocation
from tilewright.torch.blocks.heads import split_heads
from tilewright.torch.blocks.tape import Tape, Tensor, Tensors

_ATTENTION = Attention("attention", ("out",))
_SINKS = INPUTS.index("sinks")


class Attend(NamedTuple):
    """Takes what `Heads` returns, and gives a row for each token. `others` are the operator's further inputs.

    If it `may_sum`, it is in one chain with `Heads`, which then also turns the float32 sums of dq into its gradient.
    """

    settings: AttentionSettings
    others: tuple[Tensor | None, ...]
    may_sum: bool = False

    def parameters(self) -> Tensors:
        return [self.others[_SINKS - 3]]

    def forward(self, tape: Tape, *heads: Tensor) -> tuple[Tensor, ...]:
        outputs = _ATTENTION.forward(inputs := heads + self.others, self.settings, tape.is_recording)
        tape.save(self, *outputs, *inputs)
        return (outputs[0].transpose(1, 2).flatten(2).flatten(0, 1),)

    def backward(self, tape: Tape, gradient: Tensor) -> Tensors:
        saved, (sinks,) = tape.saved(self), self.parameters()
        inputs = tuple(saved[2:])
        wanted: list[Allocation | None] = [None] * len(INPUTS)
        (batch, queries, length, size), keys = inputs[0].shape, inputs[1].shape[1]
        whole = inputs[0].new_empty((batch, length, (queries + 2 * keys) * size))
        heads = split_heads(whole, (queries, keys, keys), size)
        wanted[0] = Allocation(tuple(inputs[0].shape), FROM_TORCH[inputs[0].dtype])
        if sinks is not None and tape.needs(sinks):
            wanted[_SINKS] = Allocation(tuple(sinks.shape), FROM_TORCH[sinks.dtype])
        gradient = gradient.reshape(batch, length, queries, size).transpose(1, 2)
        backward = Backward(wanted, (gradient,), saved, (), self.settings, FRAMEWORK)
        found = gradients(backward, inputs, None, None, heads, self.may_sum)
        tape.give(sinks, found[_SINKS])
        return found[0], *heads[1:]
