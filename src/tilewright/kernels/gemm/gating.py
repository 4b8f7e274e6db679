"""The gating of SwiGLU and its kin, in which the epilogue gets a pair of accumulators, one from each half of B.

What is done with the pair is the epilogue's business, so one component serves every gate function.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tilewright.kernels.common import divide
from tilewright.kernels.gemm.epilogue import UNGATED, Fragments, Gating
from tilewright.kernels.tile.loaders import LoadConfig, Operand, Reader, Strategy, Tma
from tilewright.kernels.tile.stages import CHUNK_BYTES
from tilewright.lang.values import Index, multiple_of


class GatedHalves(Gating):
    """The left half of each tile holds columns of B's gate half, and its right half the same columns of the other.

    A thread's accumulators come in two such halves too, so each pair meets in one thread's registers.
    """

    width = 2

    def strategy(self, strategy: Strategy, b: Operand) -> Strategy:
        return dataclasses.replace(strategy, _min_boxes=2) if isinstance(strategy, Tma) and b.k_major else strategy

    def refusal(self, b: LoadConfig, tile_n: int) -> str | None:
        strategy, (tile, lanes, _), _ = b
        if not tile.k_major and tile_n // 2 % (strategy.layout.atom(tile)[1] if strategy.kind == "tma" else lanes):
            return "b: one load would span the gate and the other half"
        return None

    def reader(self, b: Reader, strategy: Strategy, tile_n: int) -> Reader:
        alignment = CHUNK_BYTES // b.dtype.itemsize if strategy.aligned and not b.k_major else 1
        return _InterleavingReader(b, tile_n, alignment)

    def source_column(self, column: Index, tile_n: int, n: Index) -> Index:
        column, half = _in_half(column, tile_n)
        return column + half * n

    def output_column(self, column: Index, tile_n: int) -> Index:
        return column // tile_n * (tile_n // 2)

    def combine(self, fragments: Fragments) -> Fragments:
        half = fragments.layout.columns // 2

        def pairs(row: Index, column: Index, line: Index) -> list[Any]:
            gates, ups = fragments.values(row, column, line), fragments.values(row, column + half, line)
            return list(zip(gates, ups, strict=True))

        return Fragments(fragments.layout._replace(columns=half), pairs)


GATED = GatedHalves()


def gating_of(gated: bool) -> Gating:
    """Returns the component that a `gated=` keyword stands for."""
    return GATED if gated else UNGATED


def _in_half(column: Index, tile_n: int) -> tuple[Index, Index]:
    """Returns where a column of the tiles lies within its half of B, and which half that is."""
    piece, within = divide(column, tile_n // 2)
    return piece // 2 * (tile_n // 2) + within, piece % 2


class _InterleavingReader(Reader):
    """Reads `whole` in the order of `GatedHalves`. Both halves start on a multiple of `alignment`."""

    def __init__(self, whole: Reader, tile_n: int, alignment: int) -> None:
        self.dtype, self.k_major, self.batch, self.outer, self.k = (*whole.operand, whole.batch, whole.outer, whole.k)
        vars(self).update(read=whole.read, decode=whole.decode, source=whole.source)
        vars(self).update(box=whole.box, prefetch=whole.prefetch)
        self._whole, self._tile_n, self._alignment = whole, tile_n, alignment

    def locate(self, batch: Sequence[Index], outer: Index, k: Index) -> Any:
        factor = min(self._alignment, multiple_of(outer))
        column, half = _in_half(outer, self._tile_n)
        column += half * (self.outer // 2)
        return self._whole.locate(batch, column // factor * factor, k)  # The tracer then knows the alignment.
