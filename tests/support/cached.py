"""Random decoding steps of attention, and what they compute in plain PyTorch."""

import math
from typing import NamedTuple

import torch

from tilewright.torch.blocks.cached import AttendCached
from tilewright.torch.blocks.heads import Heads, Rotary
from tilewright.torch.blocks.tape import Tape

from support.blocks import Maker, normalized


class Case(NamedTuple):
    """`norm` is "rms", "offset" or "layer". `width` is the rotary one, and None is the whole head."""

    heads: tuple[int, int, int]
    capacity: int
    positions: tuple[int, ...]
    norm: str | None = None
    width: int | None = None
    full_tables: bool = False
    scale: float | None = None
    softcap: float | None = None
    sinks: bool = False
    gain: float = 1.0

    def make(self, device, dtype):
        """Returns the stage and its input. Every slot but those of earlier tokens that stay in the ring holds NaN."""
        make, (queries, keys, size), batch = Maker(device, dtype), self.heads, len(self.positions)
        norm = self.norm == "layer", float(self.norm == "offset")
        norms = [self.norm and make.norm(size, *norm) for _ in range(2)]
        rotary, width = None, size if self.width is None else self.width
        if width:
            shape = max(self.positions) + 1, width if self.full_tables else width // 2
            angles = make.constant(*shape, scale=3).cpu().float()
            of_tables = dtype if self.full_tables else torch.float32
            rotary = Rotary(*(x.bfloat16().to(device, of_tables) for x in (angles.cos(), angles.sin())), width)
        caches = [make.constant(batch, keys, self.capacity, size, scale=x) for x in (self.gain, 1)]
        for b, position in enumerate(self.positions):
            for x in caches:
                x[b, :, position:] = x[b, :, position % self.capacity] = math.nan
        sinks = make.constant(queries) + 2 if self.sinks else None
        positions = torch.tensor(self.positions, dtype=torch.int32, device=device)
        stage = AttendCached(Heads(*self.heads, *norms, rotary), self.scale, self.softcap, sinks, *caches, positions)
        return stage, make.constant(batch, (queries + 2 * keys) * size, scale=self.gain)


def _rotated(x, rotary, position):
    if rotary is None:
        return x
    cos, sin = (t[position].to(x.dtype).repeat(rotary.width // t.shape[1]) for t in rotary[:2])
    first, second = x[:, : rotary.width].chunk(2, 1)
    return torch.cat([x[:, : rotary.width] * cos + torch.cat([-second, first], 1) * sin, x[:, rotary.width :]], 1)


@torch.no_grad()
def eager(stage, qkv):
    """Works as the stage, and returns its result and the two caches."""
    heads, capacity, rows = stage.heads, stage.keys.shape[2], []
    for b, position in enumerate(stage.positions.tolist()):
        q, k, v = qkv[b].view(-1, heads.size).split([heads.queries, heads.keys, heads.keys])
        q, k = (_rotated(normalized(x, n), heads.rotary, position) for x, n in ((q, heads.q_norm), (k, heads.k_norm)))
        stage.keys[b, :, position % capacity], stage.values[b, :, position % capacity] = k, v
        k, v = (x[b, :, : position + 1] for x in (stage.keys, stage.values))
        scores = q.view(heads.keys, -1, heads.size) @ k.mT * (heads.size**-0.5 if stage.scale is None else stage.scale)
        if stage.softcap is not None:
            scores = stage.softcap * torch.tanh(scores / stage.softcap)
        if stage.sinks is not None:
            scores = torch.cat([scores, stage.sinks.view(heads.keys, -1, 1)], 2)
        rows.append((scores.softmax(2)[..., : k.shape[1]] @ v).flatten())
    return torch.stack(rows), stage.keys, stage.values


@torch.no_grad()
def ours(stage, qkv):
    return *stage.forward(Tape(qkv.dtype), qkv), stage.keys, stage.values


def check(case, device, dtype):
    """The result and the caches err at most twice as much as PyTorch's, and a second run gives the same bits."""
    stage, qkv = case.make(device, dtype)
    found = [x.clone() for x in ours(stage, qkv)]
    exact, peers = eager(*case.make("cpu", torch.float64)), eager(*case.make("cpu", dtype))
    for x, again, right, peer in zip(found, ours(stage, qkv), exact, peers, strict=True):
        torch.testing.assert_close(again, x, rtol=0, atol=0, equal_nan=True)
        floor = torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 16) * right.nan_to_num().abs().max()
        slack = max(2 * (peer - right).nan_to_num().abs().max(), floor)
        torch.testing.assert_close(x.cpu().double(), right, rtol=0, atol=float(slack), equal_nan=True)
    assert stage.positions.tolist() == list(case.positions)
