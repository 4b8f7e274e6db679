"""Decides which tokens' results a model's call may read. The padding among the others can be dropped."""

import functools
from typing import Any

import torch
from transformers.models.auto import modeling_auto

from tilewright.torch.blocks.tape import Tensor
from tilewright.transformers.blocks.layer import FusedLayer
from tilewright.transformers.modules import (
    SITE,
    Module,
    captured_output,
    hooks_of,
    original_class,
    wanted_outputs,
)
from tilewright.transformers.sites import Site


def tokens_read(model: Module, arguments: dict[str, Any], layers: list[Module]) -> Tensor | None:
    """Returns the (B, S) tokens whose results the model's loss reads, or None if anything else may depend on others."""
    if wanted_outputs() or not _is_language_model(original_class(model)) or "_loss_function" in vars(model):
        return None
    if SITE not in getattr(model.get_output_embeddings(), "__dict__", ()) or not all(map(_keeps_tokens_apart, layers)):
        return None
    if any(_has_users_hook(x) for x in _modules(model, set(layers)) if not isinstance(x, torch.nn.Embedding)):
        return None
    ignored, shifted = arguments.get("ignore_index", -100), arguments.get("shift_labels")
    has_label = arguments["labels"] != ignored
    if has_label.dim() != 2 or (shifted is not None and shifted.shape != has_label.shape):
        return None
    # A causal model's token predicts the next label, and a masked model's its own.
    read = has_label | torch.nn.functional.pad(has_label[:, 1:], (0, 1))
    return read if shifted is None else read | (shifted != ignored).to(read.device)


def is_built_in(kind: Any) -> bool:
    """Says whether a model's class has one of transformers' own `forward`s."""
    return bool(kind.forward.__module__.startswith("transformers.models."))


@functools.cache
def _is_language_model(kind: type) -> bool:
    """Says whether its loss has one term for each labelled token."""
    tables = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return is_built_in(kind) and any(kind.__name__ in table.values() for table in tables)


def _keeps_tokens_apart(layer: Module) -> bool:
    site = vars(layer).get(SITE)
    block = site.block(layer) if type(site) is Site else None
    return isinstance(block, FusedLayer) and block.keeps_tokens_apart(layer)


def _modules(parent: Module, layers: set[Module]) -> list[Module]:
    """Returns the descendants, but for those inside the layers."""
    return [x for child in parent.children() for x in (child, *(() if child in layers else _modules(child, layers)))]


def _has_users_hook(module: Module) -> bool:
    """Such a hook might mix the tokens. Those that shard a model or collect its outputs do not."""
    hooks = (hook for hook in hooks_of(module) if not captured_output(hook))
    return any(not getattr(hook, "__module__", "").startswith("torch.distributed.") for hook in hooks)
