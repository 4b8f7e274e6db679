"""Moves tiles of the rows of Q, K, V and their like between global memory and a block."""

from collections.abc import Callable, Sequence
from typing import Any

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.arrays.view import View
from tilewright.kernels.attention.hopper.scores import first_column, unrolled
from tilewright.kernels.common import ceil_div
from tilewright.kernels.tile.mma.base import FRAGMENT_WIDTH, WARP_ROWS, BlockShape
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS, WgmmaTile
from tilewright.kernels.tile.pipeline import Pipeline, PipelineState
from tilewright.kernels.tile.stages import OperandTile, Stage, SwizzledLayout
from tilewright.kernels.tile.stores import Results, Staging, TmaStore
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index, Value
from tilewright.runtime.specs import Mapped
from tilewright.tma.spec import MapSpec

PANEL = 64  # This many columns fill the 128 bytes of the swizzle.
STORE = TmaStore(PANEL)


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


class Ring:
    """A pipeline from one producer warp to the consumer warps, with one thread's position in it."""

    def __init__(self, buffers: int, consumer_warps: int) -> None:
        self.pipeline = Pipeline(buffers, producers=1, consumers=consumer_warps, consumer_threads=WARP_SIZE)
        self.count = lang.Variable(lang.cast(0, lang.uint32))

    def state(self, behind: int = 0) -> PipelineState:
        return self.pipeline.skip(PipelineState(), self.count.value - behind)

    def acquire(self) -> tuple[Index, lang.MBarrier]:
        """Waits for the next buffer to be empty, and returns it with its "full" barrier."""
        state = self.state()
        self.count.value += 1
        return state.buffer, self.pipeline.acquire(state)

    def wait(self) -> Index:
        """Waits for the next buffer to be full, and returns it."""
        state = self.state()
        self.count.value += 1
        self.pipeline.wait(state)
        return state.buffer

    @property
    def buffer(self) -> Index:
        """The buffer that `wait` gave last."""
        return self.state(behind=1).buffer

    def release(self) -> None:
        """Tells the producer that the warp has read the buffer that `wait` gave last."""
        self.pipeline.release(self.buffer, lang.lane_index())


def store_staged(
    target: lang.TensorMap, place: Sequence[Index], columns: int, pair: Callable[[Index, int], Value], staging: Staging
) -> None:
    """Has a warp send its 16 rows to `place`, which `corner` gave. `pair(n, row)` gives two neighboring results."""
    layout = WgmmaTile().layout(BlockShape(WGMMA_ROWS, padded(columns), 0), lang.float32, 0)

    def lines(_: Index, n: Index) -> list[list[Value]]:
        return [[pair(n, row).to(target.dtype) for row in range(2)]]

    STORE.store([target], Results(layout, tuple(place[:-1]), place[-1], 0, lines), staging)
    lang.sync_warp()  # ptxas would otherwise take the code that follows for divergent, and use no uniform registers.


@lang.function
def store_direct(row: lang.Tensor, wanted: Any, columns: int, pair: Callable[[Index], Value], first: Index = 0) -> None:
    """Has a thread write its part of one row's `columns` from `first` on, if the row is `wanted`."""
    for n in unrolled(columns // FRAGMENT_WIDTH):
        column = first + n * FRAGMENT_WIDTH + first_column()
        row.store(column, pair(n), mask=wanted & (column < row.shape[0]))


def warp_rows(warp: Index) -> tuple[Index, Index]:
    """Returns a thread's two rows, where each warp has 16."""
    upper = warp * WARP_ROWS + lang.lane_index() // 4
    return upper, upper + WARP_ROWS // 2
