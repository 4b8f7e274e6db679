"""Splits a projection into the heads of q, k and v, and applies their norms and the rotary embedding."""

from typing import Any, NamedTuple

import torch

from tilewright.kernels.rope.heads import Treatment
from tilewright.ops.attention.gradient import SummedQueries
from tilewright.ops.heads import HEADS_BACKWARD, HEADS_FORWARD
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
        q, k, v = split_heads(qkv, (self.queries, self.keys, self.keys), self.size)
        has_norms = self.q_norm is not None or self.k_norm is not None
        if not has_norms and self.rotary is None:
            return q, k, v
        out, operands = qkv, self._operands()
        if has_norms and tape.is_recording:
            out = qkv.new_empty((*qkv.shape[:2], (self.queries + self.keys) * self.size))
            q, k = split_heads(out, (self.queries, self.keys), self.size)
        HEADS_FORWARD.run((qkv, *operands), out, self._settings(None), None, None, True)
        tape.save(self, qkv if has_norms else None, *operands)
        return q, k, v

    def backward(self, tape: Tape, dq: Tensor | SummedQueries, dk: Tensor, dv: Tensor) -> Tensor:
        """Takes the gradients of q, k and v, and returns that of the projection.

        If they are the heads of one matrix, as `Attend` leaves them, that matrix is overwritten and returned.
        """
        is_plain = self.q_norm is None and self.k_norm is None and self.rotary is None
        dq, source, scale = dq if isinstance(dq, SummedQueries) else (dq, dq, None)
        if (whole := self._matrix_of(dq, dk, dv)) is None:
            batch, _, length, _ = dq.shape
            whole = dq.new_empty((batch, length, (self.queries + 2 * self.keys) * self.size))
        elif is_plain and scale is None:
            return whole
        saved = (None,) * 7 if is_plain else tape.saved(self)
        needed = list(filter(tape.needs, self.parameters()))
        found = list(map(torch.empty_like, needed))
        *sizes, q, k = self._settings(tape)
        settings = *sizes, q._replace(scale=scale), k
        HEADS_BACKWARD.run((source, dk, dv, *saved), (whole, *found), settings, None, None, True)
        for parameter, gradient in zip(needed, found, strict=True):
            tape.give(parameter, gradient)
        return whole

    def _matrix_of(self, dq: Tensor, dk: Tensor, dv: Tensor) -> Tensor | None:
        """Returns the matrix whose heads are these three, if there is one."""
        (batch, _, length, size), width = dq.shape, (self.queries + 2 * self.keys) * self.size
        if length < 2 or not dq.stride()[1:] == dk.stride()[1:] == dv.stride()[1:] == (size, width, 1):
            return None
        if batch > 1 and not dq.stride(0) == dk.stride(0) == dv.stride(0) == length * width:
            return None
        first, head = dq.data_ptr(), size * dq.itemsize
        if (dk.data_ptr() - first, dv.data_ptr() - first) != (self.queries * head, (self.queries + self.keys) * head):
            return None
        return dq.as_strided((batch, length, width), (length * width, width, 1))

    def _operands(self) -> Tensors:
        """Returns the two tables, and the weight and the bias of each norm."""
        return [x for part in (self.rotary, self.q_norm, self.k_norm) for x in (part or (None, None))[:2]]

    def _settings(self, tape: Tape | None) -> tuple[Any, ...]:
        """The backward pass gives its tape."""
        width = self.rotary.width if self.rotary else 0
        return *self[:3], width, _treatment(self.q_norm, width, tape), _treatment(self.k_norm, width, tape)


def split_heads(matrix: Tensor, counts: tuple[int, ...], size: int) -> tuple[Tensor, ...]:
    """Splits (B, S, sum(counts) * size) into views of shape (B, count, S, size)."""
    heads = matrix.view(*matrix.shape[:2], sum(counts), size).transpose(1, 2)
    return heads.split_with_sizes(counts, 1)  # type: ignore[no-any-return]


def _treatment(norm: Norm | None, width: int, tape: Tape | None) -> Treatment:
    if norm is None:
        return Treatment(width > 0)
    sums = (False, False) if tape is None else (tape.needs(norm.weight), tape.needs(norm.bias))
    return Treatment(width > 0, float(norm.eps), norm.centers, float(norm.offset) or None, sums)
