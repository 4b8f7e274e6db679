"""Moves keys and values into our rings, where position p has slot p % T, and from there to transformers' cache."""

from collections.abc import Sequence
from typing import Any

import torch

from tilewright.kernels.head.compaction import NO_ROW
from tilewright.ops.head.steps import take_rows
from tilewright.torch.blocks.tape import Tensor
from tilewright.transformers.generation.decoder import Layer

_SLOTS = 64  # A multiple of so many slots is filled, so that a new length seldom needs a plan.


class RingFiller:
    """Takes the heads of `count` packed tokens. The sequences have these `boundaries`, and at most `longest` tokens."""

    def __init__(self, boundaries: Tensor, count: int, longest: int) -> None:
        self._boundaries, self._count, self._filled = boundaries, count, -(-longest // _SLOTS) * _SLOTS
        self._indices: dict[Any, Tensor] = {}

    def fill(self, ring: Tensor, heads: Sequence[Tensor]) -> None:
        """Copies the (1, H, count, D) keys and values to a (2, B, H, T, D) ring."""
        if (index := self._indices.get(sizes := ring.shape[2:4])) is None:
            index = self._indices[sizes] = self._index(*sizes)
        for own, x in zip(ring[..., : self._filled, :].unbind(), heads, strict=True):
            take_rows(own, x, index)

    def _index(self, heads: int, slots: int) -> Tensor:
        """Each slot gets the latest token that belongs there, if there is one."""
        starts, last = self._boundaries[:-1, None, None], self._boundaries[1:, None, None] - 1
        slot, head = (torch.arange(x, dtype=last.dtype, device=last.device) for x in (min(slots, self._filled), heads))
        token = last - (last - starts - slot) % slots
        return torch.where(token >= starts, token + head[:, None] * self._count, NO_ROW).flatten()


def fill_cache(cache: Any, rings: Sequence[Tensor], layers: Sequence[Layer], lengths: list[int], width: int) -> None:
    """Pads sequences of these lengths to `width`, with zeros on the left. `cache` drops what a ring has dropped."""
    device = rings[0].device
    positions = torch.tensor(lengths, device=device).view(-1, 1, 1, 1) + torch.arange(-width, 0, device=device)[:, None]
    for ring, layer in zip(rings, layers, strict=True):
        slots = (positions % ring.shape[3]).expand(*ring.shape[:3], -1, ring.shape[4])
        cache.update(*ring.gather(3, slots).masked_fill_(positions < 0, 0), layer.number)
