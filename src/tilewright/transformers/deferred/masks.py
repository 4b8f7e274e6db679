"""The masks of an optimized model. The fused layers read their rules, and any other code gets the usual tensor."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from transformers import masking_utils

from tilewright.arrays.frameworks import pytorch_private
from tilewright.torch.blocks.tape import Tensor
from tilewright.transformers.deferred.base import Deferred
from tilewright.transformers.deferred.padding import Packing
from tilewright.transformers.masks import NEVER_SKIP, TilewrightMask, make_mask, mask_by_rules
from tilewright.transformers.tensors import is_being_captured

_USUAL = {"sdpa": masking_utils.sdpa_mask, "eager": masking_utils.eager_mask, "tilewright": make_mask}


def can_defer(implementation: str | None) -> bool:
    """Says whether an attention implementation has masks that `MaskMaker` can stand in for."""
    return (
        implementation in _USUAL
        and masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[implementation] is _USUAL[implementation]
    )


class DeferredMask(Deferred):
    """The (B, 1, S, T) mask that the model's attention implementation asks for."""

    implementation: str
    keywords: dict[str, Any]  # transformers called the mask function with these.
    described: TilewrightMask
    packing: Packing | None

    @property
    def rules(self) -> TilewrightMask | None:
        """None once something has written to the tensor. An inference tensor tells only that it has been read."""
        if self.computed is None:
            return self.described
        with pytorch_private.without_subclass_functions():
            is_edited = self.is_inference() or any(map(pytorch_private.version_of, (self, self.computed)))
        return None if is_edited else self.described

    def for_model(self) -> Any:
        """Returns what the model's own layers take."""
        rules = self.rules if self.implementation == "tilewright" else None
        return self.value() if rules is None else rules

    def compute(self) -> Tensor:
        function = masking_utils.eager_mask if self.implementation == "eager" else masking_utils.sdpa_mask
        return function(**self.keywords | NEVER_SKIP).contiguous()

    def detach(self) -> "DeferredMask":
        """A reentrant checkpoint detaches its arguments, and must then repeat just what it did."""
        return self


def for_model(argument: Any) -> Any:
    """Returns an argument of a layer as the original `forward` is to get it."""
    return argument.for_model() if type(argument) is DeferredMask else argument


class MaskMaker:
    """The mask function during one call of a model.

    `read()` gives the (B, S) tokens whose results a loss may read, or None if the padding must not be dropped.
    `ones` is a padding mask that is known to hide nothing.
    """

    def __init__(self, implementation: str, read: Callable[[], Tensor | None], ones: Tensor | None) -> None:
        self._implementation, self._read, self._ones = implementation, read, ones
        self._known: tuple[Tensor, Packing | None] | None = None

    def __call__(self, **keywords: Any) -> Any:
        original = _USUAL[self._implementation]
        given = keywords.get("attention_mask", ())
        if self._ones is not None and torch.is_tensor(given) and given.is_set_to(self._ones):
            keywords["attention_mask"] = None
        # A static cache counts its length in place, and the caller may refill the padding mask.
        keywords = {name: x.clone() if torch.is_tensor(x) else x for name, x in keywords.items()}
        batch, queries, keys = sizes = keywords["batch_size"], keywords["q_length"], keywords["kv_length"]
        offsets = keywords.get("q_offset", 0), keywords.get("kv_offset", 0)
        padding, device, function = keywords.get("attention_mask"), keywords["device"], keywords["mask_function"]
        if isinstance(padding, TilewrightMask) or not (
            rules := mask_by_rules(*sizes, *offsets, function, padding, device)
        ):
            return original(**keywords)
        if rules.window is not None and rules.window[0] >= keys:
            rules = dataclasses.replace(rules, window=None)
        packing = None
        if rules.array is not None and not is_being_captured(rules.array):
            seen = rules.array[:, 0, 0].cpu()
            if seen.all():
                rules = dataclasses.replace(rules, array=None, padding=None)
            elif queries == keys and rules.kv_lengths is None and seen.shape == (batch, keys):
                packing = self._packing(seen, device)
        skips = keywords.get("allow_is_causal_skip" if rules.causal else "allow_is_bidirectional_skip")
        is_plain = rules.array is rules.window is rules.boundaries is rules.kv_lengths is None
        if is_plain and self._implementation == "sdpa" and skips and queries in (1, keys):
            return original(**keywords | {"attention_mask": None})
        dtype = keywords["dtype"] if self._implementation == "eager" else torch.bool
        mask = DeferredMask((batch, 1, queries, keys), dtype, device)
        mask.implementation, mask.keywords, mask.described, mask.packing = (
            self._implementation,
            keywords,
            rules,
            packing,
        )
        return mask

    @property
    def packing(self) -> Packing | None:
        """That of the masks so far."""
        return self._known and self._known[1]

    def _packing(self, seen: Tensor, device: Any) -> Packing | None:
        """A model with sliding windows makes two masks, which share this."""
        if self._known is None or not torch.equal(self._known[0], seen):
            read = self._read()
            is_known = read is not None and read.shape == seen.shape
            self._known = seen, Packing.of(seen, read.cpu(), device) if is_known else None  # type: ignore[union-attr]
        return self._known[1]
