"""Loads of scales to shared memory, by the producer's spare warps and under the barriers of the operands' stages."""

import math
from collections.abc import Sequence
from typing import Any

from tilewright import lang
from tilewright.base.errors import CompileError
from tilewright.kernels.common import divide
from tilewright.kernels.gemm.mainloops.base import BY_THREADS, MainloopParams
from tilewright.kernels.gemm.mainloops.warp_specialized import TmaProducer
from tilewright.kernels.gemm.quantized.scales import Scales
from tilewright.kernels.gemm.schedulers import WorkTile
from tilewright.kernels.tile.mma.base import BlockShape
from tilewright.kernels.tile.pipeline import WARPGROUP_WARPS, Pipeline, PipelineState
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.math import minimum
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index

_MOST_LOADS = 8  # A lane has at most this many loads in flight.
_SLEEP_NS = 300  # This is less than the time of the TMA copy that the scales are loaded beside.


class StagedScales:
    """An operand's scales in float32, with a buffer for each of the stage's.

    A cell has the scale of `depth` of a step, and of `grain` of a tile's rows or columns. A tile must start on a
    multiple of `grain`, and so must the second half of a gated operand.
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
                for cell, scale in [(x, self._scale(work, k, x)) for x in cells]:
                    self._cells.store((buffer, cell), scale, mask=cell < self._count)

    def read(self, buffer: Index, k: int, cell: Index, lanes: int = 1) -> lang.Value:
        """Loads neighboring cells, `k` into the step."""
        return self._cells.load((buffer, k // self._depth * self._across + cell), lanes)

    def _scale(self, work: WorkTile, k: Index, cell: Index) -> lang.Value:
        outer, within = self._position(work, cell)
        return self._scales.of(work, outer, k + within)

    def _position(self, work: WorkTile, cell: Index) -> tuple[Index, Index]:
        """Returns a cell's first row or column in the operand, and where in a step it starts."""
        piece, within = divide(cell, self._across) if self._count > self._across else (0, cell)
        return (work.column if self._is_b else work.row) + within * self.grain, piece * self._depth


class ScaleProducer(TmaProducer):
    """The first warp loads the operands with TMA, and the other three load the scales."""

    def __init__(self, scales: Sequence[StagedScales]) -> None:
        self._scales = scales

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
            step, steps, state, lane = warp, params.scheduler.steps, PipelineState(warp, 0), lang.lane_index()
            sleep_ns = _SLEEP_NS if params.mma.threads > WARPGROUP_SIZE else 0
            for index in params.scheduler.indices():
                work = params.scheduler.work_tile(index)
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
