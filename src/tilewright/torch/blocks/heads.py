"""Splits a projection into the heads of q, k and v, and applies their norms and the rotary embedding."""

from typing import NamedTuple

import torch

from tilewright.ops.pointwise.writes import copy_
from tilewright.ops.rope import _ROTATION
from tilewright.torch.blocks.norm import Norm
from tilewright.torch.blocks.tape import Tape, Tensor, Tensors


class Rotary(NamedTuple):
    """Rotates the first `width` elements of each head, in pairs i and i + width / 2.

    The tables have a row for each token, as (B, S, C) or (1, S, C). C is `width / 2`, or else `width`: each element
    then has its own cosine and sine, as in `x * cos + rotate_half(x) * sin`. They need no gradient.
    """

    cos: Tensor
    sin: Tensor
    width: int


class Heads(NamedTuple):
    """`queries` and `keys` count the heads, which have `size` elements each. The norms are along one head."""

    queries: int
    keys: int
    size: int
    q_norm: Norm | None
    k_norm: Norm | None
    rotary: Rotary | None

    def parameters(self) -> Tensors:
        return [x for norm in (self.q_norm, self.k_norm) if norm for x in norm.parameters()]

    def forward(self, tape: Tape, qkv: Tensor) -> tuple[Tensor, ...]:
        """Takes (B, S, (queries + 2 * keys) * size), which it may overwrite, and returns (B, H, S, size) q, k and v."""
        q, k, v = self._split(qkv)
        q, k = (
            x if norm is None else norm.forward(tape, x, x.dtype) for x, norm in ((q, self.q_norm), (k, self.k_norm))
        )
        return self._rotate(q, q, False), self._rotate(k, k, False), v

    def backward(self, tape: Tape, *gradients: Tensor) -> Tensor:
        """Takes the gradients of q, k and v, and returns that of the projection."""
        batch, _, length, _ = gradients[0].shape
        whole = gradients[0].new_empty((batch, length, (self.queries + 2 * self.keys) * self.size))
        parts = self._split(whole)
        for part, gradient, norm in zip(parts[:2], gradients, (self.q_norm, self.k_norm), strict=False):
            gradient = self._rotate(gradient, part, True)
            if norm is not None:
                gradient = norm.backward(tape, gradient)[0]
            if gradient is not part:
                copy_(part, gradient)
        copy_(parts[2], gradients[2])
        return whole

    def _split(self, qkv: Tensor) -> tuple[Tensor, ...]:
        heads = qkv.view(*qkv.shape[:2], -1, self.size).transpose(1, 2)
        return heads.split_with_sizes((self.queries, self.keys, self.keys), 1)  # type: ignore[no-any-return]

    def _rotate(self, x: Tensor, out: Tensor, inverse: bool) -> Tensor:
        if self.rotary is None:
            return x
        cos, sin = (table[..., : self.rotary.width // 2].flatten(0, 1) for table in self.rotary[:2])
        positions = torch.arange(len(cos), device=x.device).view(-1, x.shape[2]).expand(len(x), -1)
        return _ROTATION.run((x, cos, sin, positions), out, (False, inverse, None), None, None, True)
