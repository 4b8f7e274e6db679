"""A decoding step: the stages of a proved model, from one token's embedding to the next one's."""

from collections.abc import Sequence
from typing import Any

import torch

from tilewright.lang import math
from tilewright.ops.head.steps import scaled
from tilewright.ops.matmul.stacked import Finish
from tilewright.torch.blocks import decoding, projection
from tilewright.torch.blocks.chain import Link, Names, parts_of
from tilewright.torch.blocks.choosing import Chooser, Embedding
from tilewright.torch.blocks.tape import Tape, Tensor
from tilewright.transformers.blocks import segments
from tilewright.transformers.blocks.layer import FusedLayer
from tilewright.transformers.blocks.layer_call import Declined
from tilewright.transformers.blocks.segments import Form, Segment, Settings
from tilewright.transformers.generation.decoder import Decoder, Layer, Tables
from tilewright.transformers.modules import Module
from tilewright.transformers.proofs.leaves import at
from tilewright.transformers.proofs.probe import Unproved
from tilewright.transformers.proofs.structure import ModuleAt
from tilewright.transformers.tensors import are_usable, is_usable_input, operand_dtype

_LOOKAHEAD = 2  # A projection is told of the weights of so many later ones.


class Step:
    """Has the three passes of a `Program`. `caches` has the keys and the values of each layer."""

    def __init__(
        self,
        model: Module,
        decoder: Decoder,
        chooser: Chooser,
        caches: Sequence[Tensor],
        tables: Tables,
        embedding: Embedding,
    ) -> None:
        structure, x = decoder.structure, chooser.x
        self._chooser, self._embedding, self._dtype = chooser, embedding, operand_dtype(x)
        self._links: list[tuple[Link, Any]] = []  # Each comes with the dtype of its matmuls.
        for layer, cache in zip(decoder.layers, caches, strict=True):
            try:
                self._add_layer(at(model, layer.place.path), layer, cache, tables)
            except Declined:
                raise Unproved(f"{layer.place.path} has tensors that no fused layer takes") from None

        get = {path: at(model, path) for part in (structure.head, structure.norm) if part for path in part.paths}.get
        head, norm = structure.head.read(get), structure.norm and structure.norm.read(get)
        self._head = decoding.Entry(norm, decoding.Projection([head]))
        if not (is_usable_input(embedding.weight) and are_usable([*self._head.parameters(), embedding.places], x)):
            raise Unproved("its embedding or its head has tensors that no fused block takes")
        if operand_dtype(head.weight) is not self._dtype or len(head.weight) > len(embedding.weight):
            raise Unproved("its head does not suit its embedding")
        self._finish = Finish(out=chooser.logits, out_dtype=torch.float32)
        if structure.cap is not None:
            numbers = structure.multiplier / structure.cap, structure.cap
            self._finish = self._finish._replace(epilogue=_capped, epilogue_args=numbers)
        elif structure.multiplier != 1:
            self._finish = self._finish._replace(epilogue=scaled, epilogue_args=(structure.multiplier,))

    def _add_layer(self, module: Module, layer: Layer, cache: Tensor, tables: Tables) -> None:
        x, dtype, (block, given) = self._chooser.x, self._dtype, layer.with_tables(module, tables)
        given |= zip(segments.CACHE, (*cache, self._chooser.positions), strict=True)
        tensors = block.tensors(module, x, dtype) | given
        settings = Settings(x.shape[:1], len(x), None, block.norm_dtypes(module, x.dtype, dtype))
        for step in segments.segments_of(Form(block.structure.branches, frozenset(), False, True, False, True)):
            if isinstance(step, Segment):
                self._links += [(Link(y.make(tensors.get, settings), y.inputs, y.outputs), dtype) for y in step.steps]
            else:
                assert isinstance(step.what, ModuleAt)
                self._add_mixture(module, block, step.what.path, step.inputs, step.outputs)

    def _add_mixture(self, module: Module, block: FusedLayer, path: str, takes: Names, gives: Names) -> None:
        """The experts keep their dtype, since autocast's copy would read every one."""
        parts: Any = block.mixtures(module)[path]
        router, experts = (part.stage(at(module, f"{path}.{name}"), self._chooser.x) for name, part in parts)
        if router is None or experts is None:
            raise Declined
        router = router._replace(entry=decoding.Entry(None, decoding.Projection(router.entry.projection.linears)))
        self._links.append((Link(router, takes[:1], ("_", "weights", "chosen")), self._dtype))
        self._links.append((Link(experts, (takes[0], "chosen", "weights", *takes[1:]), gives), experts.up.weight.dtype))

    def prepare(self, _: Tensor) -> None:
        """Makes the projections' operands, which serve every step until the parameters change."""
        parts = parts_of([*(link.stage for link, _ in self._links), self._head])
        projections = [x for x in parts if isinstance(x, decoding.Projection)]
        for each in projections:
            each.fixed = projection.Projection.operands(each, self._dtype)
        for i, each in enumerate(projections, 1):
            each.following = [x for later in projections[i : i + _LOOKAHEAD] for x in later.fixed.weights]

    def __call__(self, x: Tensor) -> None:
        values = {"x": x}
        for (stage, takes, gives), dtype in self._links:
            values.update(zip(gives, stage.forward(Tape(dtype), *map(values.get, takes)), strict=True))
        self.choose(values["x"])

    def choose(self, x: Tensor) -> None:
        """Goes on from the last layer's result."""
        self._head.forward(Tape(self._dtype), x, self._finish)
        self._chooser.choose(self._embedding)


def _capped(x: Any, scale: Any, cap: Any) -> Any:
    return cap * math.tanh(x * scale)
