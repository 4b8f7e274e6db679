"""Attention inside a fused layer. It computes what the model's own attention implementation would."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tilewright.kernels.attention.checks import MAX_HEAD_SIZE
from tilewright.ops.attention.base import AttentionSettings
from tilewright.torch.blocks.tape import Tensor
from tilewright.transformers.attention import attention_forward
from tilewright.transformers.deferred.masks import DeferredMask, for_model
from tilewright.transformers.deferred.padding import Packing
from tilewright.transformers.masks import TilewrightMask
from tilewright.transformers.modules import Module, implementation_of
from tilewright.transformers.proofs.leaves import at
from tilewright.transformers.proofs.recognition import eager_function
from tilewright.transformers.proofs.structure import AttentionAt

# This has a stage's settings, its mask and its boundaries, and the packing of its tokens.
AsStage = tuple[AttentionSettings, tuple[Tensor, Tensor], Packing | None]

_CAUSAL, _FULL = TilewrightMask(causal=True), TilewrightMask()


class Attending:
    """The attention of one proved layer.

    Attributes:
        obstacle: Why the model's own function is called, or None if `attention` is.
    """

    def __init__(self, block: Module, structure: AttentionAt, has_plain_eager: bool) -> None:
        self._structure, self._keywords = structure, (keywords := dict(structure.keywords))
        self._implementation = name = implementation_of(at(block, structure.path).config)
        self.obstacle = None
        if keywords.get("dropout"):
            self.obstacle = "it has dropout"
        elif structure.heads[2] > MAX_HEAD_SIZE:
            self.obstacle = f"its heads are wider than {MAX_HEAD_SIZE}"
        elif name == "sdpa" and (keywords.get("softcap") is not None or structure.sinks):
            self.obstacle = '"sdpa" has no soft cap and no sinks; load the model with attn_implementation="eager"'
        elif not _is_usual(name, has_plain_eager):
            self.obstacle = f'the "{name}" implementation is not one that Tilewright can stand in for'

    def takes(self, mask: Any) -> bool:
        """Says whether a layer's mask is of the kind that the implementation expects. Eager attention adds any mask."""
        if self.obstacle or type(mask) is not torch.Tensor:
            return True
        return bool(mask.dim() == 4 and (mask.is_floating_point() or self._implementation != "eager"))

    def as_stage(self, block: Module, mask: Any, x: Tensor, others: dict[str, Any]) -> AsStage | None:
        """Returns how a fused stage attends among the tokens of the (B, S, C) input, or None if none can."""
        if self.obstacle or (self._implementation == "tilewright" and (mask is None or "cu_seq_lens_q" in others)):
            return None
        packing = mask.packing if type(mask) is DeferredMask and mask.rules is not None else None
        if packing and packing.shape == x.shape[:2] and not (packing.has_holes and self._implementation == "eager"):
            rules = packing.mask(mask.rules)
        else:
            rules, packing = self._rules(block, mask, x.shape[1], others), None
        array, (boundaries, of_keys) = rules.array, rules.boundaries or (None, None)
        if rules.kv_lengths is not None or rules.keys not in (None, x.shape[1]) or boundaries is not of_keys:
            return None
        if array is not None and (array.requires_grad or (boundaries is not None and packing is None)):
            return None
        scale, cap = self._structure.scale_and_cap
        settings = AttentionSettings._make((rules.causal, rules.window, scale, cap, ("out",), None))
        return settings, (array, boundaries), packing

    def __call__(self, block: Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, others: dict[str, Any]) -> Tensor:
        """Returns (B, S, H, D), for any keys and any mask. `others` are the layer's further keywords."""
        structure, name = self._structure, self._implementation
        module = at(block, structure.path)
        keywords: dict[str, Any] = others | self._keywords
        if structure.sinks:
            keywords["s_aux"] = at(block, structure.sinks)
        if self.obstacle:
            function = ALL_ATTENTION_FUNCTIONS.get_interface(name, eager_function(module))
            return function(module, q, k, v, for_model(mask), **keywords)[0]
        if name != "tilewright":  # The others take the window and any packing from the mask alone.
            keywords = {key: keywords.get(key) for key in ("scaling", "softcap", "s_aux")}
            rules = self._rules(block, mask, q.shape[2], others)
            if mask is None and rules.causal:  # SDPA's queries are the first of the keys, as in a static cache.
                k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
            mask = rules
        keywords["output_attentions"] = False
        return attention_forward(module, q, k, v, mask, **keywords)[0]

    def _rules(self, block: Module, mask: Any, queries: int, others: dict[str, Any]) -> TilewrightMask:
        """Returns what a mask, or the lack of one, means to the model's implementation."""
        if type(mask) is DeferredMask:
            # Eager attention spreads a row that sees no key over all of them, which takes its own finite mask.
            is_enough = mask.rules is not None and (self._implementation != "eager" or mask.rules.array is None)
            mask = mask.rules if is_enough else mask.for_model()
        if mask is not None:
            return mask if isinstance(mask, TilewrightMask) else TilewrightMask(array=mask)
        return _CAUSAL if self._implementation == "sdpa" and queries > 1 and self.is_causal(block, others) else _FULL

    def is_causal(self, block: Module, others: dict[str, Any]) -> bool:
        """Says what SDPA is told when there is no mask."""
        if (is_causal := self._keywords.get("is_causal", others.get("is_causal"))) is None:
            is_causal = getattr(at(block, self._structure.path), "is_causal", True)
        return bool(is_causal)


def _is_usual(name: str, has_plain_eager: bool) -> bool:
    """Says whether nobody has put another function in the place of a known implementation's."""
    function = ALL_ATTENTION_FUNCTIONS.get(name)
    if name == "sdpa":
        return function is sdpa_attention_forward and inspect.isbuiltin(F.scaled_dot_product_attention)
    return function is attention_forward or (name == "eager" and function is None and has_plain_eager)
