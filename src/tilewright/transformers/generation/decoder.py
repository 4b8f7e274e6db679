"""A language model that is proved whole, and the checks of it that depend on the call."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import GenerationMixin, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from tilewright.arrays.frameworks.pytorch_private import CHILDREN, PARAMETERS
from tilewright.torch.blocks.tape import Tensor
from tilewright.transformers.blocks import segments
from tilewright.transformers.blocks.layer import FusedLayer
from tilewright.transformers.blocks.layer_call import Declined
from tilewright.transformers.generation.request import Request
from tilewright.transformers.modules import (
    SITE,
    Module,
    hooks_of,
    only_asks_for_gradients,
    original_class,
    parameter_names,
)
from tilewright.transformers.proofs.decoder import LayerAt, TablesAt, recognize_decoder
from tilewright.transformers.proofs.leaves import at
from tilewright.transformers.proofs.probe import Unproved, copy_of, require_plain
from tilewright.transformers.proofs.structure import AttentionAt, ModuleAt
from tilewright.transformers.reading import is_built_in
from tilewright.transformers.sites import Site
from tilewright.transformers.tensors import is_usable_input

_OF_THE_LOOP = "_sample", "_prefill", "_update_model_kwargs_for_generation", "_has_unfinished_sequences"
_PREPARING = "prepare_inputs_for_generation"
_FARTHEST = 1 << 30
_DROPOUT = "it has dropout; call model.eval()"

Tables = dict[TablesAt, list[Tensor]]


class Layer(NamedTuple):
    """A fused layer, which uses the cache's layer `number`."""

    place: LayerAt
    block: FusedLayer
    attention: AttentionAt
    number: int

    def with_tables(self, module: Module, tables: Tables) -> tuple[FusedLayer, dict[str, Any]]:
        """Returns the block for the layer's own among these tables, and those by their names in its stages."""
        if self.place.tables is None or not self.block.structure.table_width:
            return self.block, {}
        if (block := self.block.for_tables(module, (pair := tables[self.place.tables])[0].shape[-1])) is None:
            raise Declined
        return block, dict(zip(segments.TABLES, pair, strict=True))


class Decoder:
    """Holds no module and no tensor. The constructor makes the proofs."""

    def __init__(self, model: Module) -> None:
        _require_usual_methods(model)
        stacks = [x for x in model.get_decoder().modules() if isinstance(x, torch.nn.ModuleList)]
        paths = {x: path for path, x in model.named_modules()}
        blocks = {x: _block_of(x, paths[x]) for stack in stacks[:1] for x in stack}
        self.structure = structure = recognize_decoder(model, blocks.__contains__)
        if any(x.dropout for x in structure.head.adapters):
            raise Unproved(_DROPOUT)
        self.layers = [_layer(model, x, blocks[at(model, x.path)]) for x in structure.layers]
        if len({x.number for x in self.layers}) < len(self.layers):
            raise Unproved("some of its layers share their part of the cache")
        self._sites = {x.path: vars(at(model, x.path))[SITE] for x in structure.layers}
        self._rotaries = list(dict.fromkeys(x.tables for x in structure.layers if x.tables))
        self._varying = [x for x in self._rotaries if _tables_change(model, x, 1, _FARTHEST)]

    def check(self, model: Module, request: Request) -> None:
        """Refuses a call in which the model would do more than the proof has seen."""
        require_plain(model, "the model")
        if not all(map(only_asks_for_gradients, hooks_of(at(model, self.structure.embedding)))):
            raise Unproved(f"{self.structure.embedding} has a hook")
        for path, site in self._sites.items():
            if vars(at(model, path)).get(SITE) is not site:
                raise Unproved(f"{path} has been restored or optimized by itself")
        if (given := request.inputs.get("inputs_embeds")) is not None:
            weight = self.embedding(model)
            is_alike = is_usable_input(given) and (given.dtype, given.shape[2]) == (weight.dtype, weight.shape[1])
            if not (is_alike and self.structure.takes_embeddings):
                raise Unproved("it does not treat these inputs_embeds as it does its own embeddings")
        last = request.longest + request.steps - 2  # This is the position of the last token that the model reads.
        if self.structure.places and last >= len(at(model, self.structure.places).weight):
            raise Unproved("it may run out of position embeddings")
        if any(_tables_change(model, x, request.longest - 1, last) for x in self._varying):
            raise Unproved("its rotary frequencies change within this length")
        limit = getattr(model.config, "original_max_position_embeddings", None) or 0  # There Phi-3 drops its cache.
        prepares_itself = getattr(type(model), _PREPARING) is not getattr(GenerationMixin, _PREPARING)
        if prepares_itself and request.length <= limit < request.length + request.steps - 1:
            raise Unproved("it computes its cache anew within this length")
        kept = request.cache.layers
        for layer in self.layers:
            window, found = layer.place.window, kept[layer.number] if layer.number < len(kept) else None
            kind = DynamicLayer if window is None else DynamicSlidingWindowLayer
            if type(found) is not kind or getattr(found, "sliding_window", None) != window or window == 1:
                raise Unproved(f"the cache of {layer.place.path} does not keep what its mask shows")

    def tables(self, model: Module, count: int, longest: int) -> Tables:
        """Returns the cosines and sines of the first `count` positions, after prompts of up to `longest` tokens."""
        for x in self._varying:  # It remembers its longest input, and forgets that at a short one.
            _tables(model, x, at(model, x.path), torch.tensor([longest - 1]))
        positions = torch.arange(count, device=self.embedding(model).device)
        return {x: _tables(model, x, at(model, x.path), positions) for x in self._rotaries}

    def embedding(self, model: Module) -> Tensor:
        return at(model, self.structure.embedding).weight


def parameters_of(module: Module) -> Iterator[Tensor]:
    """Yields what `module.parameters()` does, and any repeats, in a fifth of the time."""
    pending = [module]
    for each in pending:
        attributes = vars(each)
        yield from (x for x in attributes[PARAMETERS].values() if x is not None)
        pending += [x for x in attributes[CHILDREN].values() if x is not None]


def _require_usual_methods(model: Module) -> None:
    for each in model.modules():
        if isinstance(each, PreTrainedModel) and not is_built_in(original_class(each)):
            raise Unproved(f"{type(each).__name__} has a forward that is not transformers' own")
        if isinstance(each, PreTrainedModel) and type(each).__call__ is not torch.nn.Module.__call__:
            raise Unproved(f"{type(each).__name__} has a __call__ of its own")
        if each.training and getattr(each, "gradient_checkpointing", False):
            raise Unproved("it is training with gradient checkpointing")
    kind = original_class(model)
    for name in (*_OF_THE_LOOP, _PREPARING):
        method = getattr(kind, name)
        is_known = name == _PREPARING and method.__module__.startswith("transformers.")
        if name in vars(model) or not (is_known or method is getattr(GenerationMixin, name)):
            raise Unproved(f"it has a {name} of its own")


def _block_of(module: Module, path: str) -> FusedLayer:
    if type(site := vars(module).get(SITE)) is not Site:
        raise Unproved(f"{path} is not fused")
    if not isinstance(block := site.block(module), FusedLayer):
        raise Unproved(f"{path} is not fused: {site.reason or 'it is no layer'}")
    return block


def _layer(model: Module, place: LayerAt, block: FusedLayer) -> Layer:
    path, structure = place.path, block.structure
    if block.attending is None or structure.cache is None:
        raise Unproved(f"{path} does not attend to a cache in the usual way")
    if block.attending.obstacle:
        raise Unproved(f"{path} calls the model's attention function, since {block.attending.obstacle}")
    if not block.attending.is_causal(at(model, path), place.others):
        raise Unproved(f"{path} is not causal")
    if not block.keeps_tokens_apart(at(model, path)):
        raise Unproved(f"{path}.{block.kept[0]} is more than a router and its experts")
    bodies = [x.body for x in structure.branches if not isinstance(x.body, ModuleAt)]
    adapters = [x for body in bodies for linear in (*body.inputs, body.output) for x in linear.adapters]
    if any(x.dropout for x in structure.branches) or any(x.dropout for x in adapters):
        raise Unproved(_DROPOUT)
    attention = next(x for x in bodies if isinstance(x, AttentionAt))
    has_its_window = dict(attention.keywords).get("sliding_window") in (None, place.window)
    if not (block.ignores(place.others) and has_its_window and bool(place.tables) >= bool(structure.table_width)):
        raise Unproved(f"{path} is given arguments that no fused layer takes")
    return Layer(place, block, attention, structure.cache.layer)


def _tables(model: Module, place: TablesAt, rotary: Module, positions: Tensor) -> list[Tensor]:
    like = model.get_input_embeddings().weight.new_empty((1, 1, 0))
    given = {parameter_names(original_class(rotary))[0]: like, "position_ids": positions.to(like.device)[None]}
    return [x[0] for x in rotary.forward(**given, **dict(place.others))]


def _tables_change(model: Module, place: TablesAt, first: int, last: int) -> bool:
    """Says whether a position's rotation differs once the sequence has grown from position `first` to `last`."""
    twin = copy_of(at(model, place.path))
    probes = [_tables(model, place, twin, torch.tensor([1, end])) for end in (first, last)]
    return not all(torch.equal(before[0], after[0]) for before, after in zip(*probes, strict=True))
