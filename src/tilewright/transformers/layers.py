"""Runs a proved layer, attention or MLP as fused stages."""

import inspect
from collections.abc import Collection, Sequence
from typing import Any

import torch
from transformers import Cache, EncoderDecoderCache

from tilewright.torch.blocks import float8 as float8_stages
from tilewright.torch.blocks import stages
from tilewright.torch.blocks.activations import activation_of
from tilewright.torch.blocks.heads import Heads, Rotary
from tilewright.torch.blocks.tape import run
from tilewright.transformers.attending import Attending
from tilewright.transformers.leaves import LinearAt, NormAt, at
from tilewright.transformers.modules import Module, original_class, wanted_outputs
from tilewright.transformers.norms import FusedNorm
from tilewright.transformers.padding import Packing
from tilewright.transformers.proof import Tensor, Unproved
from tilewright.transformers.recognition import CACHE_NAMES, parameter_names, recognize_structure
from tilewright.transformers.structure import AttentionAt, Branch, MlpAt, ModuleAt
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
    """The block of a module that has a `Structure`."""

    def __init__(
        self, module: Module, excluded: Collection[str] = (), float8: bool = False, table_width: int | None = None
    ) -> None:
        self.structure = structure = recognize_structure(module, excluded, table_width)
        self._options = excluded, float8
        self._names = parameter_names(original_class(module))
        self._defaults = {name: x.default for name, x in inspect.signature(module.forward).parameters.items()}
        bodies = [branch.body for branch in structure.branches]
        attentions = [Attending(module, x, structure.has_plain_eager) for x in bodies if type(x) is AttentionAt]
        if len(attentions) > 1:
            raise Unproved("it has more than one attention")
        self.attending = attentions[0] if attentions else None
        self.kept = [x.path for x in bodies if type(x) is ModuleAt]
        self.norms = {x: FusedNorm(x) for branch in structure.branches for x in branch if type(x) is NormAt}
        # This has each group of projections that float8 was asked for, and why it stays in 16 bits if it does.
        self.float8 = {group: _float8_obstacle(module, group) for x in bodies if float8 for group in _groups_of(x)}
        self._for_other_tables: dict[int, FusedLayer | None] = {}

    def __str__(self) -> str:
        return str(self.structure)

    def __call__(self, module: Module, *args: Any, **keywords: Any) -> Any:
        given, structure = dict(zip(self._names, args, strict=False)) | keywords, self.structure
        if len(given) < len(args) + len(keywords) or not structure.captured.isdisjoint(wanted_outputs()):
            return NotImplemented
        tables: Any = given.get("position_embeddings")
        if structure.table_width and _are_tables(tables) and tables[0].shape[-1] != structure.table_width:
            other = self._for_tables(module, tables[0].shape[-1])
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


Group = tuple[tuple[LinearAt, ...], ...]  # The projections of one stage, which share their precision.


def _groups_of(body: AttentionAt | MlpAt | ModuleAt) -> list[Group]:
    if isinstance(body, ModuleAt):
        return []
    return [(body.inputs, (body.output,))] if isinstance(body, MlpAt) else [(body.inputs,), ((body.output,),)]


def _float8_obstacle(module: Module, group: Group) -> str | None:
    is_gated = len(group) > 1 and sum(x.outputs for x in group[0]) > group[1][0].inputs
    found = [float8_stages.obstacle([x.read(module) for x in each], is_gated and each is group[0]) for each in group]
    return next(filter(None, found), None)


def _are_tables(tables: Any) -> bool:
    if type(tables) not in (tuple, list) or len(tables) != 2:
        return False
    return all(is_usable_input(x) and x.dim() == 3 and x.shape == tables[0].shape for x in tables)


class _Call:
    """One call of a fused layer. The constructor reads the parameters and checks everything, before any is used."""

    def __init__(self, layer: FusedLayer, module: Module, x: Any, given: dict[str, Any]) -> None:
        if not is_usable_input(x):
            raise _Declined
        self._layer, self._module, self._x, self._dtype = layer, module, x, operand_dtype(x)
        self._is_cast, self.others = torch.is_autocast_enabled(x.device.type), given
        self._packing: Packing | None = None
        if layer.attending is not None:
            self._read_attention_arguments(layer.attending)
        if not all(are_usable(norm.read(module).parameters(), x) for norm in layer.norms):
            raise _Declined
        self._stages = [self._stages_of(branch) for branch in layer.structure.branches]

    def _read_attention_arguments(self, attending: Attending) -> None:
        x, others, structure = self._x, self.others, self._layer.structure
        self._mask = mask = others.pop("attention_mask", None)
        caches = [cache for name in CACHE_NAMES if (cache := others.pop(name, None)) is not None]
        self._cache = cache = caches[0] if caches else None
        tables: Any = others.pop("position_embeddings", None) if structure.table_width else ()
        self._tables = tables
        if x.dim() != 3 or (torch.is_tensor(mask) and mask.dim() != 4 and not attending.obstacle):
            raise _Declined
        if caches and (
            structure.cache is None or not isinstance(cache, Cache) or isinstance(cache, EncoderDecoderCache)
        ):
            raise _Declined
        if structure.table_width:
            if not _are_tables(tables) or tables[0].shape[:2] not in (x.shape[:2], (1, x.shape[1])):
                raise _Declined
            if tables[0].requires_grad or tables[1].requires_grad or not are_usable(tables, x):
                raise _Declined
        if (packing := attending.packing(mask, x, others)) is not None:
            self._packing, self._tables = packing, [packing.table(table) for table in tables]

    def _stages_of(self, branch: Branch) -> Sequence[Any]:
        body, module = branch.body, self._module
        if isinstance(body, ModuleAt):
            return ()
        kinds: list[Any] = [stages] * 2
        if self._layer.float8 and self._dtype is not torch.float64:
            kinds = [stages if self._layer.float8[group] else float8_stages for group in _groups_of(body)]
        entry = kinds[0].Entry(branch.before and branch.before.read(module), self._projection(kinds[0], body.inputs))
        output = self._projection(kinds[-1], [body.output])
        if isinstance(body, MlpAt):
            return [kinds[0].Mlp(entry, activation_of(body.activation, body.is_gated), output, _adds_at_once(branch))]
        q_norm, k_norm = (norm and norm.read(module) for norm in (body.q_norm, body.k_norm))
        rotary = Rotary(self._tables[0], self._tables[1], body.rotated) if body.rotated else None
        heads = Heads(*body.heads, q_norm, k_norm, rotary)
        if not are_usable([*heads.parameters(), body.sinks and at(module, body.sinks)], self._x):
            raise _Declined
        return stages.Qkv(entry, heads, 1 if self._packing else len(self._x)), stages.Output(
            kinds[1].Entry(None, output)
        )

    def _projection(self, kind: Any, linears: Sequence[LinearAt]) -> Any:
        projection = kind.Projection([linear.read(self._module) for linear in linears])
        if not are_usable(projection.parameters(), self._x):
            raise _Declined
        if not self._is_cast:
            weights = [linear.weight for linear in projection.linears]
            if self._dtype is torch.float16:  # peft's adapters would compute in float32, and may need its range.
                weights += [adapter.up for adapter, _, _ in projection.adapters]
            if any(weight.dtype is not self._dtype for weight in weights):
                raise _Declined
        return projection

    def result(self) -> Tensor:
        packing, leading = self._packing, self._x.shape[:-1]
        x = self._x.reshape(-1, self._x.shape[-1])
        x = x if packing is None else packing.drop(x)
        for branch, its_stages in zip(self._layer.structure.branches, self._stages, strict=True):
            x = self._branch(branch, its_stages, x)
        return (x if packing is None else packing.restore(x)).view(*leading, -1)

    def _branch(self, branch: Branch, its_stages: Sequence[Any], x: Tensor) -> Tensor:
        body, is_added = branch.body, _adds_at_once(branch)
        if isinstance(body, AttentionAt):
            q, k, v, x = run(its_stages[0], self._dtype, x)
            attended = self._attend(q, k, v).reshape(len(x), -1)
            (y,) = run(its_stages[1], self._dtype, attended, x if is_added else None)
        elif isinstance(body, MlpAt):
            y, x = run(its_stages[0], self._dtype, x)
        else:
            y, x = self._normalize(branch.before, x) if branch.before else (x, x)
            y = at(self._module, body.path)(y.view(*self._x.shape[:-1], -1))
            y, is_added = (y[0] if type(y) is tuple else y).reshape(len(x), -1), False
        if branch.after:
            y = self._normalize(branch.after, y)[0]
        if branch.dropout:
            y = torch.nn.functional.dropout(y, branch.dropout)
        if branch.adds_input and not is_added:
            y = x + y
        return self._normalize(branch.last, y)[0] if branch.last else y

    def _normalize(self, norm: NormAt, x: Tensor) -> tuple[Tensor, ...]:
        return self._layer.norms[norm].apply(self._module, x)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        layer, packing = self._layer, self._packing
        assert layer.attending is not None
        if self._cache is not None and (use := layer.structure.cache) is not None:
            keywords = {"kwargs": self.others} if use.passes_keywords else {}
            if packing is None:
                k, v = self._cache.update(k, v, use.layer, **keywords)
            else:  # The cache was empty.
                self._cache.update(packing.restore_heads(k), packing.restore_heads(v), use.layer, **keywords)
        return layer.attending(self._module, q, k, v, self._mask, packing, self.others)


def _adds_at_once(branch: Branch) -> bool:
    """Says whether the residual is added in the epilogue of the branch's last matmul."""
    return branch.adds_input and branch.after is None and not branch.dropout
