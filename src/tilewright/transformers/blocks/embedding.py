"""The embedding of a language model's tokens, whose weight the head may share.

Autograd would give each of the two a gradient of the weight's size, and add them. Here the head's gradient passes
through the embedding's node, which adds its own few rows to it in place.
"""

from typing import Any

import torch
import torch.nn.functional as F

from tilewright.arrays.frameworks.pytorch_private import is_zero_tensor
from tilewright.ops.head.steps import add_rows
from tilewright.torch.blocks.tape import Tensor
from tilewright.transformers.labels import current_call
from tilewright.transformers.modules import Module, hooks_of, original_class
from tilewright.transformers.proofs.probe import Unproved
from tilewright.transformers.tensors import are_usable


class TokenEmbedding:
    def __str__(self) -> str:
        return "embedding of tokens"

    def __call__(self, module: Module, *args: Any, **keywords: Any) -> Any:
        call, weight = current_call(), module.weight
        if call is None or len(args) != 1 or keywords or type(tokens := args[0]) is not torch.Tensor:
            return NotImplemented
        is_trained = weight.requires_grad and torch.is_grad_enabled()
        if not (is_trained and are_usable([weight], tokens)) or any(hooks_of(module)):
            return NotImplemented
        _, shared = call.shared.get(id(weight), (None, weight))
        embedded, shared = TilewrightEmbedding.apply(shared, tokens, module.padding_idx)
        call.shared[id(weight)] = weight, shared
        return embedded


def recognize_embedding(module: Module) -> TokenEmbedding:
    if original_class(module).forward is not torch.nn.Embedding.forward:
        raise Unproved(f"it is a {type(module).__name__}, and not a plain embedding")
    if module.max_norm is not None or module.scale_grad_by_freq or module.sparse:
        raise Unproved("it has max_norm, scale_grad_by_freq or sparse")
    return TokenEmbedding()


class TilewrightEmbedding(torch.autograd.Function):  # type: ignore[misc]
    """Returns the tokens' rows, and the weight for the head to use. Nothing else holds that one's gradient."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, tokens: Tensor, padding: int | None) -> tuple[Tensor, Tensor]:
        embedded = F.embedding(tokens, weight, padding)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(tokens)
        ctx.count, ctx.padding = len(weight), -1 if padding is None else padding % len(weight)
        return embedded, weight.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, total: Tensor | None) -> tuple[Tensor | None, None, None]:
        if gradient is None:
            return total, None, None
        (tokens,) = ctx.saved_tensors
        is_plain = type(gradient) is torch.Tensor and gradient.layout is torch.strided and not is_zero_tensor(gradient)
        if torch.is_grad_enabled() or not is_plain:
            own = torch.ops.aten.embedding_dense_backward(gradient, tokens, ctx.count, ctx.padding, False)
            return own if total is None else own + total, None, None
        if total is None:
            total = gradient.new_zeros((ctx.count, gradient.shape[-1]))
        tokens, order = tokens.flatten().int().sort(stable=True)
        ends = torch.searchsorted(tokens, tokens, right=True, out_int32=True)
        rows = gradient.resolve_neg().reshape(len(tokens), total.shape[1])
        return add_rows(total, rows, tokens, order, ends, ctx.padding), None, None
