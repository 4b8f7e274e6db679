"""Moves tiles of the rows of Q, K, V and their like between global memory and a block."""

from collections.abc import Sequence
from typing import Any

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.arrays.view import View
from tilewright.kernels.attention.hopper.scores import first_column, unrolled
from tilewright.kernels.attention.problem import Span
from tilewright.kernels.common import ceil_div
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


def row_map(view: View, rows: int, clipped: bool, heads: int = 1) -> Mapped:
    """Returns the tensor map of a (batch, heads, length, size) array, for boxes of one panel.

    In a `clipped` map each copy says where the rows end, so TMA neither reads nor writes past a sequence. The map
    starts `length` rows before the array, and has the rows' axis twice: see `corner`.
    """
    box: tuple[int, ...] = 1, heads, rows, PANEL
    if clipped:
        (*outer, length, size), (*steps, pitch, _) = view.shape, view.strides
        pitch = pitch if length > 1 else size
        view = view.restrided((*outer, length + 1, length, size), (*steps, pitch, pitch, 1))
        view.address -= length * pitch * view.dtype.itemsize
        box = 1, heads, 1, rows, PANEL
    return Mapped(view, MapSpec(view.dtype, len(box), box, "128B", "128B"))


def corner(source: lang.TensorMap, batch: Index, head: Index, row: Index, end: Index) -> tuple[Index, ...]:
    """Returns a row's coordinates. In a clipped map the last two add up to its place, and `end` is out of bounds."""
    return (batch, head, row) if len(source.shape) == 4 else (batch, head, end, source.shape[3] - end + row)


def stage_of(dtype: DType, rows: int, columns: int, buffers: int) -> Stage:
    """Allocates swizzled tiles whose rows are those of an array."""
    return Stage(SwizzledLayout(), OperandTile(dtype, rows, padded(columns), k_major=True), buffers)


def tile_bytes(stage: Stage) -> int:
    return stage.layout.buffer_bytes(stage.tile)


def load_rows(
    stage: Stage, buffer: Index, source: lang.TensorMap, place: Sequence[Index], barrier: lang.MBarrier, row: Index = 0
) -> None:
    """Has TMA bring one box of each panel from `place`, which `corner` gave, to a buffer's rows from `row` on."""
    for column in range(0, stage.tile.columns, PANEL):
        lang.tma_load(stage.at(buffer, row, column), source, (*place, column), barrier)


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
    def argument(view: View, is_staged: bool, clipped: bool) -> View | Mapped:
        """Returns an output as the kernel takes it."""
        return row_map(view, WARP_ROWS, clipped) if is_staged else view

    @lang.function
    def store(
        self,
        target: Any,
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
                store_row(target[batch, head, index], exists, acc, row, factors[row])
        elif lang.ballot((top >= rows.start) & (top < rows.end)) != 0:
            *outer, first = corner(target, batch, head, top, rows.end)
            layout = WgmmaTile().layout(BlockShape(WGMMA_ROWS, len(acc) * FRAGMENT_WIDTH, 0), lang.float32, 0)

            def lines(_: Index, n: Index) -> list[list[Value]]:
                return [[(acc.load((n, 2 * i), 2) * factors[i]).to(target.dtype) for i in range(2)]]

            _STORE.store([target], Results(layout, tuple(outer), first, left, lines), self.staging)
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
