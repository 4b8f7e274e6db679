"""The attention function that transformers calls in each layer."""

import dataclasses
import sys
from typing import Any

import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tilewright.base.errors import ArgumentError
from tilewright.kernels.attention.checks import MAX_HEAD_SIZE
from tilewright.ops.attention.attention import attention
from tilewright.transformers.deferred.masks import DeferredMask
from tilewright.transformers.masks import TilewrightMask, restricted

_USE_EAGER = 'use attn_implementation="eager"'
_UNSUPPORTED = "sinks", "block_indices"  # With these, a few models ask for a sink for each token, or a sparse pattern.


def attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: TilewrightMask | torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes (B, H, S, D) arrays, and returns the (B, S, H, Dv) result and no weights."""
    if others.get("output_attentions", getattr(getattr(module, "config", None), "output_attentions", False)):
        raise ArgumentError(f"output_attentions needs the weights, which Tilewright never stores; {_USE_EAGER}")
    for name in _UNSUPPORTED:
        if others.get(name) is not None:
            raise ArgumentError(f"{type(module).__name__} passes {name}, which Tilewright does not take; {_USE_EAGER}")
    if query.shape[0] == 1 and key.shape[0] > 1:  # Learned queries are shared by the batch.
        query = query.expand(key.shape[0], -1, -1, -1)
    mask = _mask_of(module, attention_mask, others)
    if not isinstance(attention_mask, torch.Tensor):  # A user's own mask is the whole rule.
        mask = _packed(mask, others.get("cu_seq_lens_q"), others.get("cu_seq_lens_k"), query, key)
    if mask.keys is not None and mask.keys != key.shape[2]:
        raise ArgumentError(f"the mask was made for {mask.keys} keys, and there are {key.shape[2]}; {_USE_EAGER}")
    if position_bias is not None:
        mask = dataclasses.replace(mask, array=_with_bias(mask.array, position_bias))

    array, needs_gradient = mask.array, mask.array is not None and mask.array.requires_grad and torch.is_grad_enabled()
    is_packed_batch = mask.boundaries is not None and query.shape[0] > 1
    is_wide = max(query.shape[3], value.shape[3]) > MAX_HEAD_SIZE
    if dropout or needs_gradient or is_wide:
        return _by_transformers(module, query, key, value, mask.dense(query, key), dropout, scaling, softcap, s_aux)
    if is_packed_batch and array is not None:  # Only a mask of keys survives the joining of the rows.
        if array.shape == (key.shape[0], 1, 1, key.shape[2]):
            mask = dataclasses.replace(mask, array=array.reshape(1, 1, 1, -1))
        else:
            mask, is_packed_batch = TilewrightMask(array=mask.dense(query, key)), False

    shape = query.shape[0], query.shape[2], query.shape[1], value.shape[3]
    if is_packed_batch:
        query, key, value = (x.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for x in (query, key, value))
    of_queries, of_keys = mask.boundaries or (None, None)
    out = attention(
        query,
        key,
        value,
        causal=mask.causal,
        window=mask.window,
        mask=mask.array,
        scale=scaling,
        softcap=softcap,
        sinks=s_aux,
        cu_seqlens_q=of_queries,
        cu_seqlens_k=of_keys,
        kv_lengths=mask.kv_lengths,
    )
    return out.transpose(1, 2).contiguous().view(shape), None


def _mask_of(module: torch.nn.Module, given: Any, others: dict[str, Any]) -> TilewrightMask:
    """A mask says all about causality and the window. Only without one do the layer's own settings count."""
    if isinstance(given, DeferredMask):  # A layer that `optimize_` left alone passes this.
        given = given.for_model()
    if isinstance(given, TilewrightMask):
        return given
    if given is not None:
        if given.dim() != 4:
            raise ArgumentError(f"the attention mask has shape {tuple(given.shape)}; it must have four axes")
        return TilewrightMask(array=given)
    causal = getattr(module, "is_causal", True) if others.get("is_causal") is None else others["is_causal"]
    size = others.get("sliding_window")
    return TilewrightMask(bool(causal), None if size is None else (size - 1, size - 1))


def _packed(mask: TilewrightMask, of_queries: Any, of_keys: Any, q: torch.Tensor, k: torch.Tensor) -> TilewrightMask:
    """Adds the caller's boundaries, which count through the rows of the batch. Nothing here waits for the GPU.

    As on transformers' flash path, they are void if the padding mask hides any token. Tokens after the last boundary
    stay in the sequences that they would be in without it.
    """
    if of_queries is None and of_keys is None:
        return mask
    if of_queries is None or of_keys is None or mask.kv_lengths is not None:
        raise ArgumentError("packed sequences need both cu_seq_lens_q and cu_seq_lens_k, and no static cache")
    if of_queries.dim() != 1 or of_keys.dim() != 1:
        raise ArgumentError("cu_seq_lens_q and cu_seq_lens_k must have one axis, which counts through all the rows")
    if q.shape[0] == 1 and mask.padding is None:  # A single row's last tokens are padding.
        return dataclasses.replace(mask, boundaries=(of_queries, of_keys))

    def completed(given: torch.Tensor, usual: torch.Tensor) -> torch.Tensor:
        given = given if mask.padding is None else given * mask.padding.all()
        return torch.cat([given, usual[1:].maximum(given[-1])])

    rows = torch.arange(q.shape[0] + 1, device=q.device)
    usual = mask.boundaries or (rows * q.shape[2], rows * k.shape[2])
    return dataclasses.replace(mask, boundaries=(completed(of_queries, usual[0]), completed(of_keys, usual[1])))


def _with_bias(array: torch.Tensor | None, bias: torch.Tensor) -> torch.Tensor:
    if array is None:
        return bias
    return restricted(bias, array) if array.dtype is torch.bool else bias + array


def _by_transformers(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout: float,
    scaling: float | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> tuple[torch.Tensor, None]:
    """Runs transformers' SDPA or, since that has no soft cap and no sinks, the model's own eager function."""
    if softcap is None and sinks is None:
        return sdpa_attention_forward(module, query, key, value, mask, dropout, scaling, is_causal=False)[0], None
    if (eager := getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)) is None:
        raise ArgumentError(
            f"with a soft cap or sinks, Tilewright has no dropout, no gradient for a mask, and no head size over "
            f"{MAX_HEAD_SIZE}; {_USE_EAGER}"
        )
    if mask is not None:  # A row that is all -inf would give NaN.
        additive = restricted(query.new_zeros(()), mask) if mask.dtype is torch.bool else mask
        mask = additive.clamp(min=torch.finfo(additive.dtype).min)
    out, _ = eager(module, query, key, value, mask, dropout=dropout, scaling=scaling, softcap=softcap, s_aux=sinks)
    return out, None
