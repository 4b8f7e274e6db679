"""Hopper's two thin matmuls of one wide matrix, `x @ right` and `x.T @ left`, from one read of it.

A block owns a *strip* of the columns of `x`, and goes through its share of the rows. Each tile is the A operand of both
matmuls, once as it lies and once transposed. No block has a whole sum, so each stores partial sums, and a second launch
adds them in a fixed order. The strips of a *span* of columns share a *window* of the columns of `right` and `left`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.kernels.common import ceil_div, divide, pdl_sync
from tilewright.kernels.tile.loaders import LoadConfig, Loader, TileIterator, Tma, TmaReader
from tilewright.kernels.tile.mma.base import BlockShape
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS, Descriptor, WgmmaTile, start_wgmma, wait_wgmma
from tilewright.kernels.tile.pipeline import WARPGROUP_WARPS, Pipeline, PipelineState, uniform_warp_index
from tilewright.kernels.tile.stages import OperandTile
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.trace import current
from tilewright.lang.values import Index, where
from tilewright.runtime.kernel import kernel

THREADS = WARPGROUP_SIZE + WARP_SIZE  # One warpgroup multiplies, and one more warp loads.
SUM_LANES, SUM_THREADS = 4, 128

_SHARED_BYTES, _MAX_STAGES = 226 * 1024, 8
_LOADS_IN_FLIGHT = 16  # A thread asks for this many partial sums before it adds any.
_MMA = WgmmaTile()


class ThinConfig(NamedTuple):
    """A strip has `strip` columns, and a window has `window`. If it `streams`, the L2 cache gives up `x` first."""

    dtype: DType
    strip: int
    window: int
    streams: bool

    def loads(self) -> list[LoadConfig]:
        """Returns how `x`, `left` and `right` are loaded."""
        shapes = (WGMMA_ROWS, self.strip, True), (self.window, WGMMA_ROWS, False), (self.window, self.strip, False)
        strategies = Tma(l2_promotion="128B", _evicts_first=self.streams), Tma(), Tma()
        return [LoadConfig.of(x, OperandTile(self.dtype, *shape)) for x, shape in zip(strategies, shapes, strict=True)]

    @property
    def stages(self) -> int:
        x, left, right = (load.buffer_bytes for load in self.loads())
        return min((_SHARED_BYTES - right) // (x + left), _MAX_STAGES)


class _Work(NamedTuple):
    """A block's strip, and its `group` of the tiles of rows, which interleave with those of the other groups."""

    strip: Index
    column: Index
    window: Index
    group: Index
    groups: Index
    tiles: Index

    def steps(self) -> Any:
        return lang.loop(self.group, self.tiles, self.groups, unroll=1).known_to_fit()

    def row(self, step: Index) -> Index:
        """The last rows come first, since the kernel that wrote them may have left them in the L2 cache."""
        return (self.tiles - 1 - step) * WGMMA_ROWS


@kernel
def thin_matmuls(
    config: ThinConfig,
    x: lang.TensorMap,
    left: lang.TensorMap,
    right: lang.TensorMap | None,
    of_columns: lang.Tensor,
    of_rows: lang.Tensor | None,
    *spans: lang.Value,
) -> None:
    """Each span is three numbers: its first strip, its first column, and the start of its window.

    The partial sums of `x.T @ left` are (groups, strips * strip, window), and those of `x @ right` are (strips, rows,
    window), with the rows of whole tiles.
    """
    group, strip = divide(lang.block_index(), of_columns.shape[1] // config.strip)
    place = _span_of(strip, [number.to(lang.int32) for number in spans], config.strip)
    work = _Work(strip, *place, group, of_columns.shape[0], ceil_div(x.shape[0], WGMMA_ROWS))
    loaders = [
        Loader(TmaReader(tensor_map, load.staged.k_major), load, buffers)
        for tensor_map, load, buffers in zip((x, left, right), config.loads(), (config.stages,) * 2 + (1,), strict=True)
        if tensor_map is not None
    ]
    pipeline, warp = Pipeline(config.stages, producers=1, consumers=1), uniform_warp_index()
    if lang.thread_index() == 0:
        for loader in loaders:
            loader.prefetch_map()
        pipeline.initialize()
    lang.sync_block()
    pdl_sync(True)
    if warp < WARPGROUP_WARPS:
        _multiply(config, work, pipeline, warp, loaders, of_columns, of_rows)
    elif lang.elect_one():
        _load(work, pipeline, *loaders)


def _span_of(strip: Index, spans: Sequence[lang.Value], width: int) -> tuple[Index, Index]:
    """Returns the first column of a strip, and the start of its window."""
    found = list(spans[:3])
    for i in range(3, len(spans), 3):
        found = [where(strip >= spans[i], new, old) for new, old in zip(spans[i : i + 3], found, strict=True)]
    first_strip, first_column, window = found
    return first_column + (strip - first_strip) * width, window


@lang.function
def _load(work: _Work, pipeline: Pipeline, x: Loader, left: Loader, right: Loader | None = None) -> None:
    """The strip's rows of `right` arrive with the first tile, and stay."""
    state = PipelineState()
    for step in work.steps():
        full, row, is_first = pipeline.acquire(state), work.row(step), step == work.group
        full.arrive_expecting(x.nbytes + left.nbytes + (0 if right is None else where(is_first, right.nbytes, 0)))
        TileIterator(x, (), row).request(state.buffer, work.column, full)
        TileIterator(left, (), work.window).request(state.buffer, row, full)
        if right is not None and is_first:
            TileIterator(right, (), work.window).request(0, work.column, full)
        state = pipeline.advance(state)


@lang.function
def _multiply(
    config: ThinConfig,
    work: _Work,
    pipeline: Pipeline,
    warp: Index,
    loaders: Sequence[Loader],
    of_columns: lang.Tensor,
    of_rows: lang.Tensor | None,
) -> None:
    """The strip's sums over the rows stay in registers. A tile's sums over the columns are stored at each step."""
    x, left, *right = (loader.stage for loader in loaders)
    columns, rows = _Sums(config.strip, config.window, warp), _Sums(WGMMA_ROWS, config.window, warp)
    state = PipelineState()
    for step in work.steps():
        pipeline.wait(state)
        transposed = Descriptor.of(x.transposed(), state.buffer)
        start_wgmma(columns.acc, transposed, Descriptor.of(left, state.buffer), WGMMA_ROWS, step != work.group)
        if of_rows is not None:
            start_wgmma(rows.acc, Descriptor.of(x, state.buffer), Descriptor.of(right[0], 0), config.strip, False)
        wait_wgmma(0, columns.acc, rows.acc)
        pipeline.release(state.buffer, lang.thread_index())
        if of_rows is not None:
            rows.store(of_rows[work.strip], work.row(step))
        state = pipeline.advance(state)
    columns.store(of_columns[work.group], work.strip * config.strip)


class _Sums:
    """A warpgroup's accumulators for a matrix of `height` by `width`."""

    def __init__(self, height: int, width: int, warp: Index) -> None:
        self._layout = _MMA.layout(BlockShape(height, width, 0), lang.float32, warp)
        self.acc = lang.registers(lang.float32, self._layout.shape, 0)

    def store(self, partials: lang.Tensor, first_row: Index) -> None:
        layout = self._layout
        for i in range(layout.rows):
            for j in range(layout.columns):
                for line in range(layout.lines):
                    row, column = layout.position(i, j, line)
                    partials.store((first_row + row, column), self.acc.load((i, j, line, 0), layout.lanes))


@kernel
def add_thin_partials(*jobs: Any) -> None:
    """Each job is (parts, rows, window) partial sums, a matrix for some of their columns, the first of those, and a
    scale. The grid's second axis counts the jobs.
    """
    current().resident_blocks = 1  # To spare registers, the compiler would otherwise wait for each load in turn.
    pdl_sync(True)
    for number in range(len(jobs) // 4):
        if lang.block_index(1) == number:
            _add_up(*jobs[4 * number : 4 * number + 4])


@lang.function
def _add_up(partials: lang.Tensor, out: lang.Tensor, first: lang.Value, scale: lang.Value) -> None:
    row, line = divide(lang.global_index(), partials.shape[2] // SUM_LANES)
    if row < out.shape[0]:
        total, count = lang.line([0.0] * SUM_LANES, lang.float32), partials.shape[0]
        for start in lang.loop(0, count, _LOADS_IN_FLIGHT, unroll=1).known_to_fit():
            parts = [start + i for i in range(_LOADS_IN_FLIGHT)]
            total += sum([partials.load((i, row, line * SUM_LANES), SUM_LANES, mask=i < count) for i in parts])
        for lane in range(SUM_LANES):
            column = line * SUM_LANES + lane - first.to(lang.int32)
            out.store((row, column), total[lane] * scale, mask=(column >= 0) & (column < out.shape[1]))
