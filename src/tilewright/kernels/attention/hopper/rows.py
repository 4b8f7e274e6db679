"""Moves tiles of the rows of Q, K, V and their like between global memory and a block."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.arrays.view import View
from tilewright.kernels.attention.hopper.scores import first_column, unrolled
from tilewright.kernels.attention.problem import Span
from tilewright.kernels.common import ABSENT, ceil_div
from tilewright.kernels.tile.clipping import clippable, clipped_corner
from tilewright.kernels.tile.mma.base import FRAGMENT_WIDTH, WARP_ROWS, BlockShape
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS, WgmmaTile
from tilewright.kernels.tile.stages import OperandTile, Stage, SwizzledLayout
from tilewright.kernels.tile.stores import Results, TmaStore
from tilewright.lang.values import Index, Operand, Value
from tilewright.runtime.specs import Mapped
from tilewright.tma.spec import MapSpec

PANEL = 64  # This many columns fill the 128 bytes of the swizzle.
_STORE = TmaStore(PANEL)


def padded(columns: int, multiple: int = PANEL) -> int:
    return int(ceil_div(columns, multiple)) * multiple


@functools.cache
def _map_spec(dtype: DType, heads: int, rows: int) -> MapSpec:
    return MapSpec(dtype, 4, (1, heads, rows, PANEL), "128B", "128B")


class RowMap(NamedTuple):
    """A (batch, heads, length, size) array as a kernel has it: a tensor map for boxes of one panel, or itself, or both.

    With both it is clipped: each copy says where the rows end, so TMA neither reads nor writes past a sequence.
    """

    map: Any
    array: Any

    @classmethod
    def of(cls, view: View, rows: int, clipped: bool, heads: int = 1) -> Self:
        """Returns the arguments of a launch, on the host."""
        spec = _map_spec(view.dtype, heads, rows)
        if not clipped:
            return cls(Mapped(view, spec), ABSENT)
        return cls(Mapped(clippable(view), spec), view)

    @classmethod
    def each(cls, arguments: Sequence[Any]) -> list[Self]:
        """Pairs up a kernel's arguments."""
        return list(map(cls, arguments[::2], arguments[1::2]))

    def corner(self, batch: Index, head: Index, row: Index, end: Index) -> tuple[Index, ...]:
        """Returns a row's coordinates. In a clipped map, `end` is out of bounds."""
        if self.array is None:
            return batch, head, row
        return clipped_corner(self.array, (batch, head), row, end)


def stage_of(dtype: DType, rows: int, columns: int, buffers: int) -> Stage:
    """Allocates swizzled tiles whose rows are those of an array."""
    return Stage(SwizzledLayout(), OperandTile(dtype, rows, padded(columns), k_major=True), buffers)


def tile_bytes(stage: Stage) -> int:
    return stage.layout.buffer_bytes(stage.tile)


def load_rows(
    stage: Stage, buffer: Index, source: RowMap, place: Sequence[Index], barrier: lang.MBarrier, row: Index = 0
) -> None:
    """Has TMA bring one box of each panel from `place`, which `corner` gave, to a buffer's rows from `row` on."""
    for column in range(0, stage.tile.columns, PANEL):
        lang.tma_load(stage.at(buffer, row, column), source.map, (*place, column), barrier)


def matrix_row(stage: Stage, buffer: Index, warp: Index, number: Index) -> lang.Tensor:
    """Returns what a lane gives to ldmatrix or stmatrix, for the warp's 16 rows and the `number`th 16 columns."""
    lane = lang.lane_index()
    return stage.at(buffer, warp * WARP_ROWS + lane % WARP_ROWS, (2 * number + lane // WARP_ROWS) * FRAGMENT_WIDTH)


class RowStore:
    """Writes a warp's 16 rows of results: through shared memory and TMA if `is_staged`, or straight from registers."""

    def __init__(self, is_staged: bool, warp: Index, warps: int) -> None:
        self.staging, self._warp = _STORE.staging(warp, warps) if is_staged else None, warp

    def borrowed(self, dtype: DType) -> lang.Tensor:
        """Returns the warp's shared memory for another use, which `drain` must come before and after."""
        assert self.staging is not None
        elements = self.staging.stage.elements.bitcast(dtype)
        warps = len(elements) // 2
        part: lang.Tensor = elements.reshape(warps, _STORE.bytes_per_warp // dtype.itemsize)[self._warp]
        return part

    @staticmethod
    def argument(view: View, is_staged: bool, clipped: bool) -> RowMap:
        """Returns an output as the kernel takes it."""
        return RowMap.of(view, WARP_ROWS, clipped) if is_staged else RowMap(ABSENT, view)

    @lang.function
    def store(
        self,
        target: RowMap,
        place: Sequence[Index],
        rows: Span,
        acc: lang.Tensor,
        factors: Sequence[Operand],
        left: Index = 0,
    ) -> None:
        """Writes `acc` times each row's factor, from the batch, head and row in `place` on, but only within `rows`.

        A warp must not straddle the start of `rows`, and `acc` has whole panels. A staged store begins at `left`.
        """
        batch, head, top = place
        if self.staging is None:
            for row, index in enumerate(top + x for x in warp_rows(0)):
                exists = (index >= rows.start) & (index < rows.end)
                store_row(target.array[batch, head, index], exists, acc, row, factors[row])
        elif lang.ballot((top >= rows.start) & (top < rows.end)) != 0:
            *outer, first = target.corner(batch, head, top, rows.end)
            layout = WgmmaTile().layout(BlockShape(WGMMA_ROWS, len(acc) * FRAGMENT_WIDTH, 0), lang.float32, 0)

            def lines(_: Index, n: Index) -> list[list[Value]]:
                return [[(acc.load((n, 2 * i), 2) * factors[i]).to(target.map.dtype) for i in range(2)]]

            _STORE.store([target.map], Results(layout, tuple(outer), first, left, lines), self.staging)
            lang.sync_warp()  # ptxas would otherwise take what follows for divergent, and use no uniform registers.

    def drain(self) -> None:
        """Waits until TMA has read the shared memory."""
        if self.staging is not None:
            _STORE.drain()


@lang.function
def store_row(target: lang.Tensor, wanted: Any, acc: lang.Tensor, row: int, factor: Operand) -> None:
    """Has a thread write its part of one of its two rows, if that is `wanted`."""
    for n in unrolled(len(acc)):
        column = n * FRAGMENT_WIDTH + first_column()
        target.store(column, acc.load((n, 2 * row), 2) * factor, mask=wanted & (column < target.shape[0]))


def warp_rows(warp: Index) -> tuple[Index, Index]:
    """Returns a thread's two rows, where each warp has 16."""
    upper = warp * WARP_ROWS + lang.lane_index() // 4
    return upper, upper + WARP_ROWS // 2
