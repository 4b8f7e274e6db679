"""One call of a fused layer: its mask, its cache, its rotary tables and its steps."""

from typing import TYPE_CHECKING, Any

import torch
from transformers import Cache, EncoderDecoderCache

from tilewright.torch.blocks.tape import Tensor
from tilewright.transformers.blocks import segments
from tilewright.transformers.blocks.attending import Attending
from tilewright.transformers.blocks.segments import Segment, Settings
from tilewright.transformers.modules import Module
from tilewright.transformers.proofs.leaves import at
from tilewright.transformers.proofs.recognition import CACHE_NAMES
from tilewright.transformers.proofs.structure import AttentionAt, ModuleAt
from tilewright.transformers.tensors import are_usable, is_usable_input, operand_dtype

if TYPE_CHECKING:
    from tilewright.transformers.blocks.layer import FusedLayer


class Declined(Exception):
    """The call is left to the module's own `forward`. Nothing has been computed."""


def called(layer: Module, child: Any, x: Tensor) -> Tensor:
    """Returns the result of a layer's `ModuleAt`, with a row for each token."""
    found = at(layer, child.path)(x)
    return (found[0] if type(found) is tuple else found).reshape(x.shape[:-1].numel(), -1)


class LayerCall:
    """The constructor reads the parameters and checks everything, before any is used."""

    def __init__(self, layer: "FusedLayer", module: Module, x: Any, given: dict[str, Any]) -> None:
        if not is_usable_input(x):
            raise Declined
        self._layer, self._module, self._x, self._dtype, self.others = layer, module, x, operand_dtype(x), given
        self._tensors, self._batch = layer.tensors(module, x, self._dtype), x.shape[0]
        self._packing: Any = None
        self._cache: Any = None
        self._mask: Any = None
        self._attention: Any = None  # These are the settings of attention, if that is a fused stage.
        if layer.attending is not None:
            self._read_attention_arguments(layer.attending)

    def _read_attention_arguments(self, attending: Attending) -> None:
        x, others, structure = self._x, self.others, self._layer.structure
        self._mask = mask = others.pop("attention_mask", None)
        if x.dim() != 3 or not attending.takes(mask):
            raise Declined
        for cache in [found for name in CACHE_NAMES if (found := others.pop(name, None)) is not None]:
            if structure.cache is None or not isinstance(cache, Cache) or isinstance(cache, EncoderDecoderCache):
                raise Declined
            self._cache = cache
        tables = others.pop("position_embeddings") if structure.table_width else ()
        if tables and (tables[0].shape != tables[1].shape or not are_usable(tables, x)):
            raise Declined
        if tables and tables[0].shape[:2] not in (x.shape[:2], (1, x.shape[1])):
            raise Declined
        if self._is_alone() and (fused := attending.as_stage(self._module, mask, x, others)):
            self._attention, masks, self._packing = fused
            self._tensors.update(zip(segments.MASKS, masks, strict=True))
            if self._packing is not None:
                self._batch, tables = 1, [self._packing.table(table) for table in tables]
                self._tensors.update(zip(segments.ROWS, self._packing.rows, strict=True))
            elif masks[1] is not None and self._batch > 1:  # The boundaries count through the rows of the batch.
                self._batch, tables = 1, [table.expand(*x.shape[:2], -1).flatten(0, 1)[None] for table in tables]
        self._tensors.update(zip(segments.TABLES, tables, strict=False))

    def _is_alone(self) -> bool:
        """Says whether attention sees just this call's keys: any cache is empty, and returns what it is given."""
        cache, use = self._cache, self._layer.structure.cache
        if cache is None or use is None:
            return True
        updaters = cache, *cache.layers[use.layer : use.layer + 1], cache.layer_class_to_replicate or cache
        is_usual = all(x.update.__module__ == Cache.__module__ for x in updaters)
        return is_usual and not cache.is_compileable and not cache.get_seq_length(use.layer)

    def result(self) -> Tensor:
        layer, x, dtype, tensors = self._layer, self._x, self._dtype, self._tensors
        attends, values = self._attention is not None, {"x": x}
        settings = Settings(x.shape[:-1], self._batch, self._attention, layer.norm_dtypes(self._module, x.dtype, dtype))
        returns_heads = attends and self._cache is not None
        for step in layer.steps(dtype, self._packing is not None, attends, returns_heads):
            inputs = [values[name] for name in step.inputs]
            if isinstance(step, Segment):
                masks = [self._dropout_mask(width, probability) for _, width, probability in step.masks]
                results = step.run(settings, dtype, tensors, inputs, masks)
            else:
                results = (self._unfused(step.what, *inputs),)
            values.update(zip(step.outputs, results, strict=True))
        if returns_heads:
            self._update_cache(*[self._by_sequence(values[name]) for name in "kv"])
        return values["x"]

    def _dropout_mask(self, width: int, probability: float) -> Tensor:
        rows = self._x.shape[:-1].numel() if self._packing is None else len(self._packing.rows[0])
        return self._x.new_empty((rows, width), dtype=torch.bool).bernoulli_(1 - probability)

    def _unfused(self, what: AttentionAt | ModuleAt | float, y: Tensor, *keys_and_values: Tensor) -> Tensor:
        if isinstance(what, float):
            return torch.nn.functional.dropout(y, what)
        if isinstance(what, ModuleAt):
            return called(self._module, what, y.view(*self._x.shape[:-1], -1) if self._packing is None else y[None])
        assert self._layer.attending is not None
        k, v = keys_and_values if self._cache is None else self._update_cache(*keys_and_values)
        return self._layer.attending(self._module, y, k, v, self._mask, self.others).flatten(2).flatten(0, 1)

    def _by_sequence(self, heads: Tensor) -> Tensor:
        """Returns keys or values with the batch's own shape."""
        if self._batch == len(self._x) and self._packing is None:
            return heads
        rows = heads[0].transpose(0, 1).flatten(1)
        rows = rows if self._packing is None else self._packing.restore(rows)
        return rows.view(*self._x.shape[:2], -1, heads.shape[3]).transpose(1, 2)

    def _update_cache(self, k: Tensor, v: Tensor) -> Any:
        use = self._layer.structure.cache
        assert use is not None
        if self._dtype is not self._x.dtype:  # A static cache takes only the dtype that it has had before.
            k = k.to(self._layer.key_dtype(self._module, k.dtype, self._tensors.get("cos")))
        return self._cache.update(k, v, use.layer, **({"kwargs": self.others} if use.passes_keywords else {}))
