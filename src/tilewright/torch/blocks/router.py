"""The router of a mixture of experts, as a stage."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from tilewright.ops.experts import choose_experts, logit_gradients
from tilewright.ops.matmul.stacked import Finish
from tilewright.torch.blocks.stages import Entry
from tilewright.torch.blocks.tape import Tape, Tensor, Tensors


class Router(NamedTuple):
    """Returns the logits of `x`, and the weights and int64 indices of each token's `top_k` experts, the best first.

    The weights are the softmax of all the logits or, if it `renormalizes`, of the chosen ones.
    """

    entry: Entry
    top_k: int
    renormalizes: bool
    logit_dtype: Any
    weight_dtype: Any

    def parameters(self) -> Iterator[Tensor | None]:
        return self.entry.parameters()

    def forward(self, tape: Tape, x: Tensor) -> tuple[Tensor, ...]:
        logits, shape = self.entry.forward(tape, x, Finish(out_dtype=self.logit_dtype)), (x.shape[0], self.top_k)
        weights, chosen = x.new_empty(shape, dtype=self.weight_dtype), x.new_empty(shape, dtype=torch.int64)
        statistics = x.new_empty((x.shape[0], 2), dtype=torch.promote_types(logits.dtype, torch.float32))
        choose_experts(weights, chosen, statistics, logits, self.renormalizes)
        tape.save(self, logits, chosen, statistics)
        return logits, weights, chosen

    def backward(self, tape: Tape, of_logits: Tensor | None, of_weights: Tensor | None, _: None) -> Tensors:
        if of_weights is not None:
            saved = tuple(tape.saved(self))
            of_logits = logit_gradients(torch.empty_like(saved[0]), saved, self.renormalizes, of_weights, of_logits)
        return [self.entry.backward(tape, of_logits, None)]
