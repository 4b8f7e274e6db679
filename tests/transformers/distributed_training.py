"""One of two ranks, which trains a model with and without `optimize_`."""

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import tilewright.transformers as twt

from support.ranks import descend, serve_rank
from support.tiny_models import fused_calls, layers_of, tiny_model


def data_parallel(model, mesh):
    return torch.nn.parallel.DistributedDataParallel(model)


def sharded(model, mesh, **keywords):
    for layer in layers_of(model):
        fully_shard(layer, mesh=mesh, **keywords)
    return fully_shard(model, mesh=mesh, **keywords)


def sharded_in_bfloat16(model, mesh):
    return sharded(model, mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


def sharded_with_checkpoints(model, mesh):
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return sharded(model, mesh)


def losses(spread, mesh, rank, optimizes):
    """Each rank has its own tokens, and the second has padding too."""
    model = tiny_model("llama", tie_word_embeddings=True).train()
    if optimizes == "before":
        twt.optimize_(model)
    model = spread(model, mesh)
    if optimizes == "after":
        twt.optimize_(model)
    tokens = torch.randint(3, 50, (2, 12), generator=torch.Generator().manual_seed(rank))
    is_real = torch.arange(12) < torch.tensor([[12], [12 - 7 * rank]])
    batch = {"input_ids": tokens, "attention_mask": is_real.long(), "labels": tokens.masked_fill(~is_real, -100)}
    return descend(model, lambda: model(**batch).loss, 0.2, 3)


def main(mesh, rank):
    runs, served = {}, fused_calls(pytest.MonkeyPatch())
    for spread in (data_parallel, sharded, sharded_in_bfloat16, sharded_with_checkpoints):
        eager = losses(spread, mesh, rank, None)
        for order in ("before", "after"):
            served.clear()
            ours = losses(spread, mesh, rank, order)
            count = sum("DecoderLayer" in type(module).__name__ for module in served)
            runs[f"{spread.__name__}, optimized {order}"] = {"ours": ours, "eager": eager, "fused layers": count}
    return runs


if __name__ == "__main__":
    serve_rank(main)
