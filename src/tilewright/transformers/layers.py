"""Runs a proved layer, attention or MLP as fused stages."""

import functools
import inspect
import operator
from collections.abc import Collection
from typing import Any

import torch
from transformers import Cache, EncoderDecoderCache

from tilewright.torch.blocks.chain import Replayed
from tilewright.torch.blocks.tape import run
from tilewright.transformers import segments
from tilewright.transformers.attending import Attending
from tilewright.transformers.leaves import NormAt, at
from tilewright.transformers.mixtures import routes_each_token_alone
from tilewright.transformers.modules import Module, original_class, wanted_outputs
from tilewright.transformers.norms import FusedNorm
from tilewright.transformers.proof import Tensor, Unproved
from tilewright.transformers.recognition import CACHE_NAMES, parameter_names, recognize_structure
from tilewright.transformers.segments import Form, Segment, Settings, Unfused
from tilewright.transformers.structure import AttentionAt, ModuleAt
from tilewright.transformers.tensors import are_usable, is_usable_input, operand_dtype

# A layer at most hands these to the attention function. Any other argument must have its default.
_HARMLESS = {
    *("position_ids", "use_cache", "is_causal", "return_dict", "output_hidden_states", "output_router_logits"),
    *("num_items_in_batch", "shift_labels", "ignore_index"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
}


class _Declined(Exception):
    """The call is left to the module's own `forward`. Nothing has been computed."""


class FusedLayer:
    """The block of a module that has a `Structure`.

    Attributes:
        kept: The paths of the children that it calls as they are.
        float8: If FP8 was asked for, this has what `segments.float8_obstacles` returns.
    """

    def __init__(
        self, module: Module, excluded: Collection[str] = (), float8: bool = False, table_width: int | None = None
    ) -> None:
        self.structure = structure = recognize_structure(module, excluded, table_width)
        self._options, self._names = (excluded, float8), parameter_names(original_class(module))
        self._defaults = {name: x.default for name, x in inspect.signature(module.forward).parameters.items()}
        bodies = [branch.body for branch in structure.branches]
        attentions = [Attending(module, x, structure.has_plain_eager) for x in bodies if type(x) is AttentionAt]
        if len(attentions) > 1:
            raise Unproved("it has more than one attention")
        self.attending, self.kept = next(iter(attentions), None), [x.path for x in bodies if type(x) is ModuleAt]
        self._paths = segments.parameter_paths(structure.branches)
        self._getter = operator.attrgetter(*self._paths, "training")  # With two names or more it returns a tuple.
        linears = [x for body in bodies if not isinstance(body, ModuleAt) for x in (*body.inputs, body.output)]
        self._weights = [x.paths[0] for x in linears]
        self._adapters = [path for x in linears for path in x.paths[2:]]
        self._norms = {x: FusedNorm(x) for branch in structure.branches for x in branch if type(x) is NormAt}
        self.float8 = segments.float8_obstacles(structure.branches, self._read(module).get) if float8 else {}
        self._segments: dict[tuple[bool, ...], list[Segment | Unfused]] = {}
        self._keeps_tokens_apart: bool | None = None
        self._for_other_tables: dict[int, FusedLayer | None] = {}

    def __str__(self) -> str:
        return str(self.structure)

    def __call__(self, module: Module, *args: Any, **keywords: Any) -> Any:
        given, structure = dict(zip(self._names, args, strict=False)) | keywords, self.structure
        if len(given) < len(args) + len(keywords) or not structure.captured.isdisjoint(wanted_outputs()):
            return NotImplemented
        if structure.table_width:
            if not _are_tables(tables := given.get("position_embeddings", ())):
                return NotImplemented
            if (width := tables[0].shape[-1]) != structure.table_width:
                other = self._for_tables(module, width)
                return NotImplemented if other is None else other(module, *args, **keywords)
        try:
            call = _Call(self, module, given.pop(self._names[0], None), given)
        except _Declined:
            return NotImplemented
        for name, x in call.others.items():
            if name not in _HARMLESS and x is not self._defaults.get(name, False if x is False else None):
                return NotImplemented
        result = call.result()
        return result if structure.extra_results is None else (result, *[None] * structure.extra_results)

    def _for_tables(self, module: Module, width: int) -> "FusedLayer | None":
        """Only the model knows how much of a head it rotates, so the first proof may have been for other tables."""
        if width not in self._for_other_tables:
            try:
                self._for_other_tables[width] = FusedLayer(module, *self._options, width)
            except Unproved:
                self._for_other_tables[width] = None
        return self._for_other_tables[width]

    def keeps_tokens_apart(self, module: Module) -> bool:
        """Says whether only its masked attention takes one token's values to another."""
        if self._keeps_tokens_apart is None:
            self._keeps_tokens_apart = all(routes_each_token_alone(at(module, path)) for path in self.kept)
        return self._keeps_tokens_apart

    def _read(self, module: Module) -> dict[str, Any]:
        return dict(zip(self._paths, self._getter(module), strict=False))

    def tensors(self, module: Module, x: Tensor, dtype: Any) -> dict[str, Any]:
        """Returns the parameters by their paths, if they suit the input `x` and matmuls in `dtype`."""
        tensors = self._read(module)
        if not are_usable(tensors.values(), x) or not self.structure.unproved_dtypes.isdisjoint((x.dtype, dtype)):
            raise _Declined
        if not torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu"):
            # Beside float16, peft's adapters compute in float32, and may need its range.
            for path in self._weights + self._adapters if dtype is torch.float16 else self._weights:
                if tensors[path].dtype is not dtype:
                    raise _Declined
        return tensors

    def norm_dtypes(self, module: Module, stream: Any, operand: Any) -> tuple[tuple[NormAt, Any], ...]:
        """Follows the dtypes of the residual stream and of the branches through the norms whose results are stored."""
        found = {}
        for before, body, after, _, _, last in self.structure.branches:
            result = operand
            if type(body) is ModuleAt:
                result = stream
                if before:
                    result = found[before] = self._norms[before].result_dtype(module, stream)
            if after:
                result = found[after] = self._norms[after].result_dtype(module, result)
            stream = stream if stream is result else torch.promote_types(stream, result)
            if last:
                stream = found[last] = self._norms[last].result_dtype(module, stream)
        return tuple(found.items())

    def steps(self, dtype: Any, *flags: bool) -> list[Segment | Unfused]:
        """Takes the last three fields of a `Form`."""
        key = dtype is torch.float64, *flags
        if key not in self._segments:
            in_float8 = frozenset(x for x, obstacle in self.float8.items() if not obstacle and not key[0])
            self._segments[key] = segments.segments_of(Form(self.structure.branches, in_float8, *flags))
        return self._segments[key]


def _are_tables(tables: Any) -> bool:
    if type(tables) not in (tuple, list) or len(tables) != 2:
        return False
    return all(is_usable_input(x) and x.dim() == 3 and not x.requires_grad for x in tables)


class _Call:
    """One call of a fused layer. The constructor reads the parameters and checks everything, before any is used."""

    def __init__(self, layer: FusedLayer, module: Module, x: Any, given: dict[str, Any]) -> None:
        if not is_usable_input(x):
            raise _Declined
        self._layer, self._module, self._x, self._dtype, self.others = layer, module, x, operand_dtype(x), given
        self._tensors, self._batch = layer.tensors(module, x, self._dtype), x.shape[0]
        self._packing: Any = None
        self._cache: Any = None
        self._attention: Any = None  # These are the settings of attention, if that is a fused stage.
        if layer.attending is not None:
            self._read_attention_arguments(layer.attending)

    def _read_attention_arguments(self, attending: Attending) -> None:
        x, others, structure = self._x, self.others, self._layer.structure
        self._mask = mask = others.pop("attention_mask", None)
        if x.dim() != 3 or not attending.takes(mask):
            raise _Declined
        for cache in [found for name in CACHE_NAMES if (found := others.pop(name, None)) is not None]:
            if structure.cache is None or not isinstance(cache, Cache) or isinstance(cache, EncoderDecoderCache):
                raise _Declined
            self._cache = cache
        tables = others.pop("position_embeddings") if structure.table_width else ()
        if tables and (tables[0].shape != tables[1].shape or not are_usable(tables, x)):
            raise _Declined
        if tables and tables[0].shape[:2] not in (x.shape[:2], (1, x.shape[1])):
            raise _Declined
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
        for step in layer.steps(dtype, self._packing is not None, attends, attends and self._cache is not None):
            inputs = [values[name] for name in step.inputs]
            if isinstance(step, Segment):
                inputs += [tensors[name] for name in step.given]
                inputs += [self._dropout_mask(width, probability) for _, width, probability in step.masks]
                held = [tensors[name] for name in step.held]
                results = run(Replayed((step, settings), functools.partial(step.build, settings), held), dtype, *inputs)
            else:
                results = (self._unfused(step.what, *inputs),)
            values.update(zip(step.outputs, results, strict=True))
        if attends and self._cache is not None:
            self._update_cache(*[self._by_sequence(values[name]) for name in "kv"])
        return values["x"]

    def _dropout_mask(self, width: int, probability: float) -> Tensor:
        rows = self._x.shape[:-1].numel() if self._packing is None else len(self._packing.rows[0])
        return self._x.new_empty((rows, width), dtype=torch.bool).bernoulli_(1 - probability)

    def _unfused(self, what: AttentionAt | ModuleAt | float, y: Tensor, *keys_and_values: Tensor) -> Tensor:
        if isinstance(what, float):
            return torch.nn.functional.dropout(y, what)
        if isinstance(what, ModuleAt):
            found = at(self._module, what.path)(y.view(*self._x.shape[:-1], -1) if self._packing is None else y[None])
            return (found[0] if type(found) is tuple else found).reshape(len(y), -1)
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
        return self._cache.update(k, v, use.layer, **({"kwargs": self.others} if use.passes_keywords else {}))
