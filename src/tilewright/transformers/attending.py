"""Attention inside a fused layer. It computes what the model's own attention implementation would."""

from typing import Any

from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tilewright.kernels.attention.checks import MAX_HEAD_SIZE
from tilewright.transformers.attention import attention_forward
from tilewright.transformers.deferred_masks import DeferredMask, for_model
from tilewright.transformers.leaves import at
from tilewright.transformers.masks import TilewrightMask
from tilewright.transformers.modules import Module, implementation_of
from tilewright.transformers.padding import Packing
from tilewright.transformers.proof import Tensor
from tilewright.transformers.recognition import eager_function
from tilewright.transformers.structure import AttentionAt


class Attending:
    """The attention of one proved layer.

    Attributes:
        obstacle: Why the model's own function is called, or None if `attention` is.
    """

    def __init__(self, block: Module, structure: AttentionAt, has_plain_eager: bool) -> None:
        self._structure, keywords = structure, structure.keywords
        self._implementation = name = implementation_of(at(block, structure.path).config) or "eager"
        self.obstacle = None
        if keywords.get("dropout"):
            self.obstacle = "it has dropout"
        elif structure.heads[2] > MAX_HEAD_SIZE:
            self.obstacle = f"its heads are wider than {MAX_HEAD_SIZE}"
        elif name == "sdpa" and (keywords.get("softcap") is not None or structure.sinks):
            self.obstacle = '"sdpa" has no soft cap and no sinks; load the model with attn_implementation="eager"'
        elif not {"eager": has_plain_eager, "tilewright": True}.get(name, _is_usual_sdpa(name)):
            self.obstacle = f'the "{name}" implementation is not one that Tilewright can stand in for'

    def packing(self, mask: Any, x: Tensor, others: dict[str, Any]) -> Packing | None:
        """Returns the packing that the layer may use for the (B, S, C) input."""
        if type(mask) is not DeferredMask or self.obstacle or mask.rules is None or "cu_seq_lens_q" in others:
            return None
        packing = mask.packing
        if packing is None or packing.shape != x.shape[:2] or (packing.has_holes and self._implementation == "eager"):
            return None
        return packing

    def __call__(
        self, block: Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, packing: Packing | None, others: dict[str, Any]
    ) -> Tensor:
        """Returns (B, S, H, D). `others` are the layer's further keywords."""
        structure, name = self._structure, self._implementation
        module = at(block, structure.path)
        keywords: dict[str, Any] = others | structure.keywords
        if structure.sinks:
            keywords["s_aux"] = at(block, structure.sinks)
        if self.obstacle:
            function = ALL_ATTENTION_FUNCTIONS.get_interface(name, eager_function(module))
            return function(module, q, k, v, for_model(mask), **keywords)[0]
        if packing is not None:
            mask = packing.mask(mask.rules)
        elif type(mask) is DeferredMask:
            # Eager attention spreads a row that sees no key over all of them, which takes its own finite mask.
            is_enough = mask.rules is not None and (name != "eager" or mask.rules.array is None)
            mask = mask.rules if is_enough else mask.for_model()
        if name != "tilewright":  # The others take the window and any packing from the mask alone.
            is_causal = keywords.get("is_causal")
            is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
            keywords = {key: keywords.get(key) for key in ("scaling", "softcap", "s_aux")}
            if mask is None:
                mask = TilewrightMask(causal=name == "sdpa" and bool(is_causal) and q.shape[2] > 1)
                if mask.causal and k.shape[2] > q.shape[2]:  # This is the first call on a static cache.
                    k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
        return attention_forward(module, q, k, v, mask, **keywords | {"output_attentions": False})[0]


def _is_usual_sdpa(name: str) -> bool:
    return name == "sdpa" and ALL_ATTENTION_FUNCTIONS[name] is sdpa_attention_forward
