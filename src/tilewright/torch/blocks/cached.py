"""Attention of one new token for each sequence over a cache, as a stage of a decoding step."""

from typing import NamedTuple

import torch

from tilewright.ops.attention.cached import CACHED_ATTENTION
from tilewright.ops.heads import HeadsSettings
from tilewright.torch.blocks.heads import Heads
from tilewright.torch.blocks.tape import Tape, Tensor


class AttendCached(NamedTuple):
    """Applies the heads' norms and rotation, writes the new key and value to the cache, and attends to the cache.

    The cache is a ring of T slots. Sequence b writes slot `positions[b] % T`, and attends to the first
    `min(positions[b] + 1, T)`. So a sliding window is a cache of that size. The other slots may hold anything.

    Under PDL, all but the projection may be read while the kernel before this stage is still running.

    Attributes:
        heads: Its rotary tables are (P, C), and sequence b uses row `positions[b]`.
        keys, values: They are (B, Hkv, T, D), in the projection's dtype.
        positions: (B,) int32: how many tokens each sequence had before this one. It is not changed.
    """

    heads: Heads
    scale: float | None
    softcap: float | None
    sinks: Tensor | None
    keys: Tensor
    values: Tensor
    positions: Tensor

    def forward(self, tape: Tape, qkv: Tensor) -> tuple[Tensor]:
        """Takes (B, (H + 2 * Hkv) * D), and returns (B, H * D)."""
        heads, batch = self.heads, qkv.shape[0]
        out, queries = (qkv.new_empty((batch, heads.queries * heads.size)) for _ in range(2))
        outputs = out, self.keys, self.values, queries, qkv.new_empty((batch,), dtype=torch.int32)
        settings = HeadsSettings(*heads._settings(None)), self.scale, self.softcap
        CACHED_ATTENTION.run((qkv, self.positions, self.sinks, *heads._operands()), outputs, settings, None, None, True)
        return (out,)
