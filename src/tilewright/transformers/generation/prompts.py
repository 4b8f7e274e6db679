"""Reads the prompts: the layers' stages on the tokens of all of them, packed into one row with no padding."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from tilewright.kernels.common import ceil_div
from tilewright.kernels.gemm.shortlist import any_length
from tilewright.ops.attention.base import AttentionSettings
from tilewright.torch.blocks.choosing import Embedding
from tilewright.torch.blocks.tape import Tensor
from tilewright.transformers.blocks import segments
from tilewright.transformers.blocks.layer_call import called
from tilewright.transformers.blocks.segments import Segment, Settings
from tilewright.transformers.generation.caches import RingFiller
from tilewright.transformers.generation.decoder import Decoder, Layer, Tables
from tilewright.transformers.generation.request import Request
from tilewright.transformers.modules import Module
from tilewright.transformers.proofs.leaves import at
from tilewright.transformers.tensors import operand_dtype

_FEW_ROWS, _ROWS = 16, 64  # The row is rounded up to such a multiple, so that a new length seldom needs a recording.


def read_prompts(
    model: Module, decoder: Decoder, request: Request, embedding: Embedding, tables: Tables, rings: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Fills the layers' `rings`. Returns the last layer's result for each prompt's last token, and their lengths."""
    lengths, device = request.lengths, embedding.weight.device
    unit = _FEW_ROWS if sum(lengths) <= _ROWS else _ROWS
    count, starts = ceil_div(sum(lengths), unit) * unit, [0, *itertools.accumulate(lengths)]
    boundaries = torch.tensor(starts, dtype=torch.int32, device=device)

    # The rows past the last boundary repeat the last token. Nothing attends to them.
    rows = torch.arange(count, dtype=torch.int32, device=device).clamp_(max=starts[-1] - 1)
    positions, columns = rows, rows + (request.length - lengths[0])
    if len(lengths) > 1:
        sequences = torch.bucketize(rows, boundaries, right=True)
        positions, columns = rows - boundaries[sequences - 1], rows - boundaries[sequences] + sequences * request.length

    x = _embedded(request, embedding, decoder.structure.scale, columns, positions)
    given = {name: [table.index_select(0, positions)[None] for table in pair] for name, pair in tables.items()}
    filler = RingFiller(boundaries, count, request.longest)
    with any_length():
        for layer, ring in zip(decoder.layers, rings, strict=True):
            x, *heads = _through_layer(at(model, layer.place.path), layer, x, given, boundaries)
            filler.fill(ring, heads)
    return x.index_select(0, boundaries[1:] - 1), boundaries.diff()


def _embedded(request: Request, embedding: Embedding, scale: float, columns: Tensor, positions: Tensor) -> Tensor:
    """`columns` count through the padded batch. `scale` is for embeddings that the caller has given."""
    if (given := request.inputs.get("inputs_embeds")) is None:
        tokens, scale = request.tokens.to(columns.device).flatten(), embedding.scale
        x = F.embedding(tokens.index_select(0, columns), embedding.weight)
    else:
        x = given.to(columns.device).flatten(0, 1).index_select(0, columns)
    x = x if scale == 1 else x * scale
    return x if embedding.places is None else x + F.embedding(positions, embedding.places)


def _through_layer(module: Module, layer: Layer, x: Tensor, tables: Tables, boundaries: Tensor) -> list[Tensor]:
    """Returns the layer's result, its keys and its values."""
    (block, given), dtype, window = layer.with_tables(module, tables), operand_dtype(x), layer.place.window
    tensors = block.tensors(module, x, dtype) | given | dict(zip(segments.MASKS, (None, boundaries), strict=True))
    scale, cap = layer.attention.scale_and_cap
    attention = AttentionSettings._make((True, window and (window - 1, 0), scale, cap, ("out",), None))
    settings = Settings(x.shape[:1], 1, attention, block.norm_dtypes(module, x.dtype, dtype))
    values: dict[str, Any] = {"x": x}
    for step in block.steps(dtype, False, True, True):
        inputs = [values[name] for name in step.inputs]
        if isinstance(step, Segment):
            results = step.run(settings, dtype, tensors, inputs)
        else:
            results = (called(module, step.what, inputs[0][None]),)
        values.update(zip(step.outputs, results, strict=True))
    return [values[name] for name in "xkv"]
