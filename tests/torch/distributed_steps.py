"""One of two ranks, which trains with and without the takeover."""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tilewright.torch

from support.ranks import descend, serve_rank


def data_parallel(model, mesh):
    return nn.parallel.DistributedDataParallel(model)


def sharded(model, mesh):
    fully_shard(model[1], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"1": ColwiseParallel(), "3": RowwiseParallel()})


def losses(spread, mesh, rank):
    torch.manual_seed(0)
    model = spread(nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 16)), mesh)
    torch.manual_seed(1 if spread is tensor_parallel else 1 + rank)
    x, target = torch.randn(24, 32), torch.randint(16, (24,))
    return descend(model, lambda: nn.functional.cross_entropy(model(x), target), 0.5, 4)


def main(mesh, rank):
    runs = {}
    for spread in (data_parallel, sharded, tensor_parallel):
        with tilewright.torch.use(device="cpu", force=True) as report:
            ours = losses(spread, mesh, rank)
        runs[spread.__name__] = {"ours": ours, "theirs": losses(spread, mesh, rank), "served": report.served}
    return runs


if __name__ == "__main__":
    serve_rank(main)
