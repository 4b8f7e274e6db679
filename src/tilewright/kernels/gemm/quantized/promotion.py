"""The accumulator of the fast 8-bit matmuls, which promotes to float32 while other wgmmas run.

The producer's spare warps load its scales to shared memory, under the barriers of the operands' stages.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.base.errors import CompileError
from tilewright.kernels.common import divide, pinned
from tilewright.kernels.gemm.mainloops.base import BY_THREADS, MainloopParams
from tilewright.kernels.gemm.mainloops.promoted import ScaledAccumulator
from tilewright.kernels.gemm.mainloops.warp_specialized import TmaProducer
from tilewright.kernels.gemm.quantized.scales import ScalePair, Scales
from tilewright.kernels.gemm.schedulers import WorkTile
from tilewright.kernels.tile.mma.base import DEPTH_BYTES, FRAGMENT_WIDTH, WARP_ROWS, BlockShape, FragmentLayout, Step
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS, Descriptor, WgmmaTile, start_wgmma, wait_wgmma
from tilewright.kernels.tile.pipeline import WARPGROUP_WARPS, Pipeline, PipelineState
from tilewright.kernels.tile.stages import CHUNK_BYTES, Stage
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.math import minimum
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index

PROMOTION_DEPTH = 128
_MOST_ACCUMULATORS = 192  # A thread has registers for this many, partial ones included.
_MOST_PIECES = 4  # At most this many pieces are under way at once.
_MOST_HELD = 8  # A thread keeps at most this many of a piece's scales of B in registers while it waits.
_MOST_SHARED = 2  # A step that has no more scales of B than these reads them only once.

Factors = Callable[[int, int, int], Any]  # It gives the scale, or None, for a fragment's row, column and line.

_MOST_LOADS = 8  # A lane has at most this many loads in flight.
_SLEEP_NS = 300  # This is less than the time of the TMA copy that the scales are loaded beside.


def piece_depth(depth: int, *blocks: tuple[int, int] | None) -> int:
    """Returns how much of a step is accumulated before it is promoted, given the blocks of the operands' scales."""
    return math.gcd(depth, PROMOTION_DEPTH, *(x[1] for x in blocks if x))


class _Piece(NamedTuple):
    """Some of a thread's columns of fragments over part of a step, and the registers that wgmma accumulates in."""

    columns: range
    k: int
    acc: lang.Tensor


class PiecewiseAccumulator(ScaledAccumulator):
    """Takes a step of wgmma in pieces, and promotes each with one multiply-add for each accumulator.

    A piece is at most 128 deep, and half as wide as the tile if registers are short. As many are under way at once as
    fit. Where that is one, the other warpgroup's wgmmas hide the promotion, provided that little else comes between
    two pieces. So a step's last promotion is put off, to run beside the arithmetic that starts the next step.
    """

    spans_blocks = looks_ahead = True

    @classmethod
    def producer(cls, scales: ScalePair, block: BlockShape, stages: int) -> ScaleProducer | None:
        if (depth := piece_depth(block.k, *(x.block for x in scales if x))) % DEPTH_BYTES:
            raise CompileError(f"a block of scales must be a multiple of {DEPTH_BYTES} along K")
        return ScaleProducer(scales, block, depth, stages) if any(scales) else None

    def allocate(self, dtype: DType) -> None:
        params, layout = self.params, self.layout
        if not isinstance(params.mma, WgmmaTile):
            raise CompileError("PiecewiseAccumulator needs a wgmma tile")
        a, b = params.producer.staged if isinstance(params.producer, ScaleProducer) else (None, None)
        self._mma, self._of_a, self._of_b = params.mma, a, b
        self._depth = piece_depth(params.block.k, *(x.block for x in params.scales if x))
        self.acc = self.total = lang.registers(lang.float32, layout.shape, 0)
        self._pieces, self._ahead = _pieces(layout, dtype, params.block.k, self._depth)
        self._top = pinned(layout.position(0, 0, 0)[0]) if a else 0  # Each step would otherwise recompute it.
        last = self._pieces[-1]
        self._holds = b is None or len(last.columns) * FRAGMENT_WIDTH <= _MOST_HELD * b.grain
        # If all the pieces of a step have few scales between them, these are read once, at its start.
        self._shares = not last.k and (b is None or layout.columns * FRAGMENT_WIDTH <= _MOST_SHARED * b.grain)
        self._defers = self._holds and (b is None or b.grain % FRAGMENT_WIDTH == 0)
        if self._defers:
            self._kept = lang.registers(lang.float32, (layout.rows, self._cell(last.columns[-1]) + 1, layout.lines), 0)
            flat = last.acc.reshape(layout.rows * len(last.columns) * layout.lines * layout.lanes)
            for i in range(len(flat)):
                flat[i] = 0

    def issue(self, step: Step, k: Index, release: Callable[[], None]) -> None:
        pieces, ahead = self._pieces, self._ahead
        self.finish()  # It comes first, or the compiler would wait for the wgmmas that have been started.
        first_row = self._mma.first_row(self.params.block, self.warp)
        a, b = _descriptor(step.a, step.buffer, first_row), _descriptor(step.b, step.buffer, 0)

        def start(piece: _Piece) -> None:
            left, right = a.moved(0, piece.k), b.moved(piece.columns[0] * FRAGMENT_WIDTH, piece.k)
            start_wgmma(piece.acc, left, right, self._depth, step.accumulate)

        for piece in pieces[:ahead]:
            start(piece)
        shared = self._factors(step.buffer, 0) if self._shares else None
        if shared:
            for at in (at for piece in pieces for at in self._lines(piece)):
                shared(*at)
        for number, piece in enumerate(pieces):
            factors, is_last = shared or self._factors(step.buffer, piece.k), piece is pieces[-1]
            for row, column, line in self._lines(piece) if self._holds else ():
                scale = factors(row, column, line)  # These loads end while the wgmmas run.
                if is_last and self._defers and scale is not None:
                    self._kept[row, self._cell(column), line] = scale
            if is_last:
                step.between(0, 1)
            pending = min(ahead, len(pieces) - number) - 1
            wait_wgmma(pending, piece.acc)
            if is_last and self._holds:
                release()
            if not (is_last and self._defers):
                self._promote(piece, factors)
            if is_last and not self._holds:
                release()
            if number + ahead < len(pieces):
                start(pieces[number + ahead])

    def finish(self) -> None:
        def kept(row: int, column: int, line: int) -> Any:
            return self._kept[row, self._cell(column), line] if self._of_a or self._of_b else None

        if self._defers:
            self._promote(self._pieces[-1], functools.cache(kept))

    def _cell(self, column: int) -> int:
        """Returns which of B's scales a column of fragments has, if it has only one."""
        return 0 if self._of_b is None else column * FRAGMENT_WIDTH // self._of_b.grain

    def _lines(self, piece: _Piece) -> list[tuple[int, int, int]]:
        layout = self.layout
        return [(i, j, line) for j in piece.columns for i in range(layout.rows) for line in range(layout.lines)]

    def _factors(self, buffer: Any, k: int) -> Factors:
        """Reads each scale, and makes each product of two, only once."""
        layout, a, b = self.layout, self._of_a, self._of_b

        @functools.cache
        def of_a(row: int, line: int) -> Any:
            return a and a.read(buffer, k, divide(self._top + row * WGMMA_ROWS + line * WARP_ROWS // 2, a.grain)[0])

        @functools.cache
        def of_b(column: int) -> Any:
            if b is None or b.grain % FRAGMENT_WIDTH == 0:
                return b and b.read(buffer, k, self._cell(column))
            first = layout.position(0, column, 0)[1]
            if b.grain == 1:
                return b.read(buffer, k, first, layout.lanes)
            return lang.line([b.read(buffer, k, divide(first + i, b.grain)[0]) for i in range(layout.lanes)])

        @functools.cache
        def of_both(row: int, column: int, line: int) -> Any:
            x, y = of_a(row, line), of_b(column)
            return y if x is None else x if y is None else x * y

        alike = layout.columns if b is None else 1 if b.grain % FRAGMENT_WIDTH else b.grain // FRAGMENT_WIDTH
        return lambda row, column, line: of_both(row, column // alike * alike, line)

    def _promote(self, piece: _Piece, factors: Factors) -> None:
        lanes = self.layout.lanes
        for row, column, line in self._lines(piece):
            partial = piece.acc.load((row, column - piece.columns[0], line, 0), lanes).to(lang.float32)
            scale, total = factors(row, column, line), self.total.load((row, column, line, 0), lanes)
            self.total.store((row, column, line, 0), total + (partial if scale is None else partial * scale))


def _descriptor(stage: Stage, buffer: Index, outer: Index) -> Descriptor:
    """Is `Descriptor.of` in fewer instructions: one multiply-add for the buffer, and one add for each move from it."""
    first, step = Descriptor.of(stage, 0, outer).bits, stage.layout.buffer_bytes(stage.tile) // CHUNK_BYTES
    low = first.to(lang.uint32) + lang.cast(buffer, lang.uint32) * step
    return Descriptor(stage, pinned(low.to(lang.uint64) | first >> 32 << 32))


def _pieces(layout: FragmentLayout, dtype: DType, step_depth: int, depth: int) -> tuple[list[_Piece], int]:
    """Returns the pieces of a step, and how many are under way at once."""
    rows, columns, lines, lanes = layout.shape
    room = _MOST_ACCUMULATORS - rows * columns * lines * lanes
    width = columns if 2 * room >= _MOST_ACCUMULATORS else columns // 2
    starts = [(left, k) for k in range(0, step_depth, depth) for left in range(0, columns, width)]
    ahead = min(room // (rows * width * lines * lanes), len(starts), _MOST_PIECES)
    if not ahead or columns % width:
        raise CompileError("the tile leaves too few registers for partial accumulators")
    partials = [lang.registers(dtype, (rows, width, lines, lanes)) for _ in range(ahead)]
    return [_Piece(range(x, x + width), k, partials[i % ahead]) for i, (x, k) in enumerate(starts)], ahead


class StagedScales:
    """An operand's scales in float32, with a buffer for each of the stage's.

    A cell has the scale of `depth` of a step, and of `grain` of a tile's rows or columns. A tile must start on a
    multiple of `grain`, and so must the second half of an operand under a gate.
    """

    def __init__(self, scales: Scales, is_b: bool, block: BlockShape, depth: int, stages: int) -> None:
        self._scales, self._is_b, self._depth = scales, is_b, depth
        outer = block.n if is_b else block.m
        self.grain = math.gcd(scales.block[0], outer // scales.gating.width)
        self._across = outer // self.grain
        self._count = block.k // depth * self._across
        self._fits_registers = self._count <= _MOST_LOADS * WARP_SIZE
        self._cells = lang.shared(lang.float32, (stages, self._count), alignment=8)

    def locate(self, work: WorkTile, lane: Index) -> Any:
        """Works out the addresses that all the steps of a work tile share."""
        if not self._fits_registers:
            return work
        firsts, last = range(0, self._count, WARP_SIZE), self._count - 1
        cells = [x + lane if x + WARP_SIZE <= self._count else minimum(x + lane, last) for x in firsts]
        return [(self._scales.row(work, outer), k) for outer, k in (self._position(work, x) for x in cells)]

    def load(self, located: Any, k: Index) -> Any:
        """Starts the loads for the step at `k`, before its buffer is free."""
        return [row(k + within) for row, within in located] if self._fits_registers else (located, k)

    @lang.function
    def store(self, buffer: Index, lane: Index, loaded: Any) -> None:
        """Fills a buffer with what `load` gave. Scales that are too many for registers are loaded only now."""
        if self._fits_registers:
            for first, scale in zip(range(0, self._count, WARP_SIZE), loaded, strict=True):
                inside = True if first + WARP_SIZE <= self._count else first + lane < self._count
                self._cells.store((buffer, first + lane), scale, mask=inside)
        else:
            work, k = loaded
            for start in lang.loop(lane, self._count, _MOST_LOADS // 2 * WARP_SIZE, unroll=1):
                cells = [start + i * WARP_SIZE for i in range(_MOST_LOADS // 2)]
                positions = (self._position(work, cell) for cell in cells)
                scales = [self._scales.of(work, outer, k + within) for outer, within in positions]
                for cell, scale in zip(cells, scales, strict=True):
                    self._cells.store((buffer, cell), scale, mask=cell < self._count)

    def read(self, buffer: Index, k: int, cell: Index, lanes: int = 1) -> lang.Value:
        """Loads neighboring cells, `k` into the step."""
        return self._cells.load((buffer, k // self._depth * self._across + cell), lanes)

    def _position(self, work: WorkTile, cell: Index) -> tuple[Index, Index]:
        """Returns a cell's first row or column in the operand, and where in a step it starts."""
        piece, within = divide(cell, self._across) if self._count > self._across else (0, cell)
        return (work.column if self._is_b else work.row) + within * self.grain, piece * self._depth


class ScaleProducer(TmaProducer):
    """The first warp loads the operands with TMA, and the other three load the scales."""

    def __init__(self, scales: ScalePair, block: BlockShape, depth: int, stages: int) -> None:
        self.staged = [StagedScales(x, i == 1, block, depth, stages) if x else None for i, x in enumerate(scales)]
        self._scales = [x for x in self.staged if x]
        self.can_move_tiles = all(x.block[0] == 1 for x in scales if x)  # A tile must start on a block of scales.

    def pipeline(self, params: MainloopParams, stages: int, consumers: int) -> Pipeline:
        """Each consumer warp reads the scales for itself, and so releases the buffer for itself."""
        if consumers > 1 or params.loaders(*BY_THREADS):
            raise CompileError("scales in shared memory need the mainloop Cooperative, and Tma for both operands")
        return Pipeline(stages, producers=2, consumers=params.mma.threads // WARP_SIZE, consumer_threads=WARP_SIZE)

    def registers(self, params: MainloopParams) -> tuple[int, int]:
        return 56, 224

    @lang.function
    def run(self, params: MainloopParams, pipeline: Pipeline, warp: Index) -> None:
        if warp > -WARPGROUP_WARPS:  # On a branch that whole warps take, the counters stay in uniform registers.
            # With more warps than buffers, one could mistake a barrier's phase for that of two rounds before.
            self._load_scales(params, pipeline, warp + WARPGROUP_WARPS - 1, min(WARPGROUP_WARPS - 1, pipeline.buffers))
        elif lang.elect_one():
            self.load_operands(params, pipeline)

    @lang.function
    def _load_scales(self, params: MainloopParams, pipeline: Pipeline, warp: Index, warps: int) -> None:
        """The `warps` take the steps by turns, so each has several steps' time for its loads.

        They share warp schedulers with the consumers' promotions, so what they do in a step is kept short.
        """
        if warp < warps:
            step, state, lane = warp, PipelineState(warp, 0), lang.lane_index()
            sleep_ns = _SLEEP_NS if params.mma.threads > WARPGROUP_SIZE else 0
            for index in params.scheduler.indices():
                work = params.scheduler.work_tile(index)
                steps = params.scheduler.steps(work)
                located = [scales.locate(work, lane) for scales in self._scales]
                while step < steps:
                    k = params.k(work, step)
                    loaded = [scales.load(x, k) for scales, x in zip(self._scales, located, strict=True)]
                    full = pipeline.acquire(state, sleep_ns)
                    for scales, x in zip(self._scales, loaded, strict=True):
                        scales.store(state.buffer, lane, x)
                    lang.sync_warp()
                    if lane == 0:
                        full.arrive()
                    state, step = pipeline.skip(state, warps), step + warps
                step -= steps
