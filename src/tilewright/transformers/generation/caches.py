"""Moves keys and values between transformers' cache, which has the padding, and our rings, which do not."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from tilewright.torch.blocks.tape import Tensor
from tilewright.transformers.generation.decoder import Layer


def fill_rings(rings: Sequence[Tensor], cache: Any, layers: Sequence[Layer], lengths: list[int]) -> None:
    """Copies the prompts, which have these lengths and end together. `cache` may hold only their last tokens."""
    longest = max(lengths)

    @functools.cache
    def sources(slots: int, held: int) -> Tensor:
        # Each slot gets the latest position that belongs there. One that has none is not read.
        ends, slot = torch.tensor(lengths, device=rings[0].device)[:, None], torch.arange(slots, device=rings[0].device)
        return (held - 1 - (ends - 1 - slot[:longest]) % slots).clamp_(min=0)[:, None, :, None]

    for ring, layer in zip(rings, layers, strict=True):
        kept, slots = cache.layers[layer.number], ring.shape[3]
        for own, x in zip(ring[..., :longest, :], (kept.keys, kept.values), strict=True):
            is_in_place = min(lengths) == x.shape[2] == longest <= slots
            own.copy_(x if is_in_place else x.gather(2, sources(slots, x.shape[2]).expand_as(own)))


def extend_cache(cache: Any, rings: Sequence[Tensor], layers: Sequence[Layer], lengths: list[int], count: int) -> None:
    """Adds the `count` tokens that follow the prompts. Those that a ring has dropped, `cache` drops too."""
    device = rings[0].device
    positions = torch.tensor(lengths, device=device)[:, None] + torch.arange(count, device=device)
    for ring, layer in zip(rings, layers, strict=True):
        slots = (positions % ring.shape[3])[:, None, :, None].expand(*ring.shape[:3], -1, ring.shape[4])
        cache.update(*ring.gather(3, slots), layer.number)
