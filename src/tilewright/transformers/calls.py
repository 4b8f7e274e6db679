"""What a whole model does around its own `forward`: it tells its head of the labels, and defers its masks."""

import contextvars
import dataclasses
import functools
from typing import Any, NamedTuple

import torch
from transformers import AttentionMaskInterface
from transformers.models.auto import modeling_auto

from tilewright.transformers.deferred_masks import MaskMaker, can_defer
from tilewright.transformers.layers import FusedLayer
from tilewright.transformers.leaves import at
from tilewright.transformers.modules import (
    SITE,
    Module,
    captured_output,
    hooks_of,
    implementation_of,
    original_class,
    wanted_outputs,
    with_implementation,
)
from tilewright.transformers.proof import Tensor
from tilewright.transformers.recognition import CACHE_NAMES, parameter_names
from tilewright.transformers.sites import Site, subclass_of

_IMPLEMENTATION = "tilewright_deferred"
_OF_PLACES = "attention_mask", "position_ids", *CACHE_NAMES


@dataclasses.dataclass(eq=False)
class _Labelled:
    """A call of a model with labels.

    Attributes:
        shared: By its id, each tied weight and the alias for the head to use.
        operands: Those of each head's call, with their history. Deferred logits may outlive the call, and these do not.
    """

    model: Module
    arguments: dict[str, Any]
    shared: dict[int, tuple[Tensor, Tensor]] = dataclasses.field(default_factory=dict)
    operands: dict[object, tuple[Tensor, ...]] = dataclasses.field(default_factory=dict)


_labelled: contextvars.ContextVar[_Labelled | None] = contextvars.ContextVar("labelled", default=None)
_mask_maker: contextvars.ContextVar[MaskMaker] = contextvars.ContextVar("mask_maker")


def current_call() -> _Labelled | None:
    """Returns the call of the running model, if that was given labels."""
    return _labelled.get()


class ModelSite(NamedTuple):
    """The site of a `PreTrainedModel`. `stacks` are the paths of its own lists of layers that have fused attention."""

    stacks: tuple[str, ...]

    def __call__(self, model: Module, *args: Any, **keywords: Any) -> Any:
        names = parameter_names(original_class(model))
        if "labels" not in names:
            return self._forward(model, args, keywords)
        given = dict(zip(names, args, strict=False)) | keywords
        token = _labelled.set(_Labelled(model, given) if torch.is_tensor(given.get("labels")) else None)
        try:
            return self._forward(model, args, keywords)
        finally:
            _labelled.reset(token)

    def _forward(self, model: Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        kind: Any = original_class(model)
        if not self.stacks or not can_defer(implementation := implementation_of(model.config)):
            return kind.forward(model, *args, **keywords)
        # Other models and threads may share the config, so a twin with the same attributes gets a copy of it.
        twin: Module = object.__new__(_twin_class(kind))
        object.__setattr__(twin, "__dict__", vars(model))
        object.__setattr__(twin, "config", with_implementation(model.config, _IMPLEMENTATION))
        if (ones := _mask_of_ones(model, args, keywords)) is not None:
            keywords = keywords | {"attention_mask": ones}
        token = _mask_maker.set(MaskMaker(implementation, functools.partial(self._tokens_read, model), ones))
        try:
            return kind.forward(twin, *args, **keywords)
        finally:
            _mask_maker.reset(token)

    def _tokens_read(self, model: Module) -> Tensor | None:
        """Returns the tokens whose results the loss may read, if nothing else can depend on the padding's."""
        if (call := _labelled.get()) is None or wanted_outputs() or not _is_language_model(original_class(call.model)):
            return None
        if not all(_keeps_tokens_apart(layer) for path in self.stacks for layer in at(model, path)):
            return None
        ignored, shifted = call.arguments.get("ignore_index", -100), call.arguments.get("shift_labels")
        has_label = call.arguments["labels"] != ignored
        if has_label.dim() != 2 or (shifted is not None and shifted.shape != has_label.shape):
            return None
        # A causal model's token predicts the next label, and a masked model's its own.
        read = has_label | torch.nn.functional.pad(has_label[:, 1:], (0, 1))
        return read if shifted is None else read | (shifted != ignored).to(read.device)


def _mask_of_ones(model: Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor | None:
    """Returns a mask to give a language model that has none and that numbers its own tokens.

    Without one, transformers would wait for the GPU to learn that those positions are not of packed sequences.
    """
    kind = original_class(model)
    given = {
        name: x for name, x in (*zip(parameter_names(kind), args, strict=False), *keywords.items()) if x is not None
    }
    tokens: Any = given.get("input_ids")
    if len(args) > 1 or not torch.is_tensor(tokens) or not given.keys().isdisjoint(_OF_PLACES) or tokens.dim() != 2:
        return None
    is_causal = (
        model.config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not model.config.sub_configs
    )
    if not is_causal or not _is_built_in(kind) or "attention_mask" not in parameter_names(kind):
        return None
    return tokens.new_ones(tokens.shape, dtype=torch.bool)


def _is_built_in(kind: Any) -> bool:
    return bool(kind.forward.__module__.startswith("transformers.models."))


@functools.cache
def _twin_class(kind: type) -> type:
    return subclass_of(kind, {"__slots__": ("config",)})


@functools.cache
def _is_language_model(kind: type) -> bool:
    """Says whether it is one of transformers' own, whose loss has one term for each labelled token."""
    tables = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return _is_built_in(kind) and any(kind.__name__ in table.values() for table in tables)


def _keeps_tokens_apart(layer: Module) -> bool:
    """A hook of the user's might mix the tokens too."""
    site = vars(layer).get(SITE)
    block = site.block(layer) if type(site) is Site else None
    if not isinstance(block, FusedLayer) or not block.keeps_tokens_apart(layer):
        return False
    hooks = [hook for hook in hooks_of(layer) if not captured_output(hook)]
    return all(getattr(hook, "__module__", "").startswith("torch.distributed.") for hook in hooks)


AttentionMaskInterface.register(_IMPLEMENTATION, lambda **keywords: _mask_maker.get()(**keywords))
