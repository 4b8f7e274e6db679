"""Prepares a new token's heads, and writes its key and value to the cache. Any attention kernel can then follow."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.kernels.common import divide, pdl_sync
from tilewright.kernels.rope.heads import HeadsConfig, HeadThread, Part, Treatment
from tilewright.lang import Tensor, Value
from tilewright.lang.math import maximum, minimum
from tilewright.runtime.kernel import kernel


class Token(NamedTuple):
    """A new token's `position`, its `slot` in the ring, and the `length` of the ring's used part with that slot."""

    position: Value
    slot: Value
    length: Value

    @classmethod
    def of(cls, positions: Tensor, sequence: Value, capacity: Any) -> "Token":
        position, capacity = maximum(positions[sequence], 0), lang.cast(capacity, lang.int32)
        return cls(position, divide(position, capacity)[1], minimum(position, capacity - 1) + 1)

    def row_of(self, table: Tensor) -> Tensor:
        """Returns the token's row of a (P, C) rotary table. A position past the table gets its last row."""
        row: Tensor = table[minimum(self.position, table.shape[0] - 1)]
        return row


@kernel
def append_token(
    config: HeadsConfig,
    treatments: Sequence[Treatment],
    positions: Tensor,
    lengths: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    *operands: Tensor | None,
) -> None:
    """`operands` are the fields of the `Part` of q, k and v. Each `out` is (B, slots, H, D), and q has one slot.

    The grid's axes are the sequences and the three parts.
    """
    sequence, fields = lang.block_index(), len(Part._fields)
    parts = [Part(*operands[first : first + fields]) for first in range(0, len(operands), fields)]
    token = Token.of(positions, sequence, parts[1].out.shape[1])
    thread = HeadThread(config, parts[0].source.shape, sequence, lang.cast(1, lang.int32))
    tables = [_for_every_token(token.row_of(x), positions.shape[0]) for x in (cos, sin) if x is not None]
    pdl_sync(config.pdl)
    if lang.thread_index() == 0 and lang.block_index(1) == 0:
        lengths[sequence] = token.length
    for number, (part, treatment) in enumerate(zip(parts, treatments, strict=True)):
        if lang.block_index(1) == number:
            out = dataclasses.replace(part.out, offset=token.slot * part.out.strides[1]) if number else part.out
            thread.transform(part._replace(out=out), treatment, tables if treatment.rotates else (), None)


def _for_every_token(row: Tensor, batch: Any) -> Tensor:
    return Tensor(row.memory, row.offset, (batch, 1, *row.shape), (0, 0, *row.strides))
