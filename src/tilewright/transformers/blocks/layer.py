"""The block of a proved layer, attention or MLP. It decides which calls it takes."""

import inspect
from collections.abc import Collection, Sequence
from typing import Any

import torch

from tilewright.torch.blocks import float8 as float8_stages
from tilewright.torch.blocks.tape import Tensor
from tilewright.transformers.blocks import segments
from tilewright.transformers.blocks.attending import Attending
from tilewright.transformers.blocks.layer_call import Declined, LayerCall
from tilewright.transformers.blocks.mixture import MixtureAt, mixture_of
from tilewright.transformers.blocks.norm import FusedNorm
from tilewright.transformers.blocks.segments import Form, Segment, Unfused
from tilewright.transformers.modules import (
    Module,
    attribute_at,
    named_arguments,
    original_class,
    parameter_names,
    wanted_outputs,
)
from tilewright.transformers.proofs.leaves import Getter, LinearAt, NormAt, at
from tilewright.transformers.proofs.probe import Unproved
from tilewright.transformers.proofs.recognition import recognize_structure
from tilewright.transformers.proofs.structure import AttentionAt, Branch, MlpAt, ModuleAt
from tilewright.transformers.tensors import are_usable, is_usable_input

# A layer at most hands these to the attention function. Any other argument must have its default.
_HARMLESS = {
    *("position_ids", "use_cache", "is_causal", "return_dict", "output_hidden_states", "output_router_logits"),
    *("num_items_in_batch", "shift_labels", "ignore_index"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
}


class FusedLayer:
    """The block of a module that has a `Structure`.

    Attributes:
        kept: The paths of the children that it calls as they are.
        float8: If FP8 was asked for, this has what `_float8_obstacles` returns.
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
        self._paths = {path: path.split(".") for path in segments.parameter_paths(structure.branches)}
        linears = [x for body in bodies if not isinstance(body, ModuleAt) for x in (*body.inputs, body.output)]
        self._weights = [x.paths[0] for x in linears]
        self._adapters = [path for x in linears for path in x.paths[2:]]
        self._key_norm = next((x.k_norm for x in bodies if type(x) is AttentionAt), None)
        parts = self._key_norm, *(x for branch in structure.branches for x in branch)
        self._norms = {x: FusedNorm(x) for x in parts if type(x) is NormAt}
        self.float8 = _float8_obstacles(structure.branches, self._read(module).get) if float8 else {}
        self._segments: dict[tuple[bool, ...], list[Segment | Unfused]] = {}
        self._mixtures: dict[str, MixtureAt | None] | None = None
        self._for_other_tables: dict[int, FusedLayer | None] = {}

    def __str__(self) -> str:
        return str(self.structure)

    def __call__(self, module: Module, *args: Any, **keywords: Any) -> Any:
        given, structure = named_arguments(module, args, keywords), self.structure
        if len(given) < len(args) + len(keywords) or not structure.captured.isdisjoint(wanted_outputs()):
            return NotImplemented
        if structure.table_width:
            if not _are_tables(tables := given.get("position_embeddings", ())):
                return NotImplemented
            if (other := self.for_tables(module, tables[0].shape[-1])) is not self:
                return NotImplemented if other is None else other(module, *args, **keywords)
        try:
            call = LayerCall(self, module, given.pop(self._names[0], None), given)
        except Declined:
            return NotImplemented
        if not self.ignores(call.others):
            return NotImplemented
        result = call.result()
        return result if structure.extra_results is None else (result, *[None] * structure.extra_results)

    def ignores(self, arguments: dict[str, Any]) -> bool:
        """Says whether these arguments leave what the layer computes as it was proved."""
        return all(name in _HARMLESS or self._is_default(name, x) for name, x in arguments.items())

    def _is_default(self, name: str, value: Any) -> bool:
        """A keyword that `forward` does not name is taken to be off if it is None or False."""
        return value is self._defaults[name] if name in self._defaults else value is None or value is False

    def for_tables(self, module: Module, width: int) -> "FusedLayer | None":
        """Only the model knows how much of a head it rotates, so the first proof may have been for other tables."""
        if width == self.structure.table_width:
            return self
        if width not in self._for_other_tables:
            try:
                self._for_other_tables[width] = FusedLayer(module, *self._options, width)
            except Unproved:
                self._for_other_tables[width] = None
        return self._for_other_tables[width]

    def keeps_tokens_apart(self, module: Module) -> bool:
        """Says whether only its masked attention takes one token's values to another."""
        return all(self.mixtures(module).values())

    def mixtures(self, module: Module) -> dict[str, MixtureAt | None]:
        """Returns the parts of each `kept` child, or None if it is no plain mixture of experts."""
        if self._mixtures is None:
            self._mixtures = {path: mixture_of(at(module, path)) for path in self.kept}
        return self._mixtures

    def _read(self, module: Module) -> dict[str, Any]:
        return {path: attribute_at(module, names) for path, names in self._paths.items()}

    def tensors(self, module: Module, x: Tensor, dtype: Any) -> dict[str, Any]:
        """Returns the parameters by their paths, if they suit the input `x` and matmuls in `dtype`."""
        tensors = self._read(module)
        if not are_usable(tensors.values(), x) or not self.structure.unproved_dtypes.isdisjoint((x.dtype, dtype)):
            raise Declined
        if not torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu"):
            # Beside float16, peft's adapters compute in float32, and may need its range.
            for path in self._weights + self._adapters if dtype is torch.float16 else self._weights:
                if tensors[path].dtype is not dtype:
                    raise Declined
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

    def key_dtype(self, module: Module, operand: Any, table: Tensor | None) -> Any:
        """Returns the dtype of the model's own keys under autocast, where their norm or rotation may widen them."""
        dtype = self._norms[self._key_norm].result_dtype(module, operand) if self._key_norm else operand
        return dtype if table is None else torch.promote_types(dtype, table.dtype)

    def steps(self, dtype: Any, drops_padding: bool, attends: bool, returns_heads: bool) -> list[Segment | Unfused]:
        """Returns the steps of a call that has this `Form`, with matmuls in `dtype`."""
        is_double, flags = dtype is torch.float64, (drops_padding, attends, returns_heads)
        key = is_double, *flags
        if key not in self._segments:
            in_float8 = frozenset(x for x, obstacle in self.float8.items() if not obstacle and not is_double)
            self._segments[key] = segments.segments_of(Form(self.structure.branches, in_float8, *flags))
        return self._segments[key]


def _are_tables(tables: Any) -> bool:
    if type(tables) not in (tuple, list) or len(tables) != 2:
        return False
    return all(is_usable_input(x) and x.dim() == 3 and not x.requires_grad for x in tables)


def _float8_obstacles(branches: tuple[Branch, ...], get: Getter) -> dict[LinearAt, str | None]:
    """Returns, by the first linear layer of each stage that has matmuls, why that stage cannot run in FP8, or None."""

    def obstacle(linears: Sequence[LinearAt], is_gated: bool = False) -> str | None:
        return float8_stages.obstacle([linear.read(get) for linear in linears], is_gated)

    found: dict[LinearAt, str | None] = {}
    for body in (branch.body for branch in branches):
        if isinstance(body, AttentionAt):
            found |= {body.inputs[0]: obstacle(body.inputs), body.output: obstacle([body.output])}
        elif isinstance(body, MlpAt):
            found[body.inputs[0]] = obstacle(body.inputs, body.is_gated) or obstacle([body.output])
    return found
