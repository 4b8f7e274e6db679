"""The accumulators that promote each step's result to a separate total, and the consumer's K loop for them."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.base.errors import CompileError
from tilewright.kernels.common import pinned
from tilewright.kernels.gemm.mainloops.base import MainloopParams, PlainAccumulator
from tilewright.kernels.gemm.quantized.scales import ScalePair, Scales
from tilewright.kernels.tile.mma.base import Step
from tilewright.kernels.tile.pipeline import Pipeline, PipelineState
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.math import isfinite
from tilewright.lang.values import Index, where


class PromotedAccumulator(PlainAccumulator):
    """Each step starts from zero, and is then added to the total. Tensor cores keep too few bits of a long FP8 sum."""

    promotes = True

    def allocate(self, dtype: DType) -> None:
        super().allocate(dtype)
        self.total = lang.registers(dtype, self.layout.shape, 0)

    def accumulates(self, step: Index) -> lang.Value | bool:
        return False

    def issue(self, step: Step, k: Index, release: Callable[[], None]) -> None:
        def promote(row: Index, column: Index) -> None:
            for line in range(self.layout.lines):
                index, lanes = (row, column, line, 0), self.layout.lanes
                total, rest = self.add(self.total.load(index, lanes), self.acc.load(index, lanes), index[:3], k)
                self.total.store(index, total)
                self.acc.store(index, rest if isinstance(rest, lang.Value) else lang.line([rest] * lanes))

        super().issue(step, k, release)
        self.wait()
        release()
        self.layout.for_each(promote)

    def add(
        self, total: lang.Value, partial: lang.Value, index: tuple[Index, ...], k: Index
    ) -> tuple[lang.Value, Index]:
        """Returns a line's new total, and what its next step starts from."""
        return total + partial, 0


class CompensatedAccumulator(PromotedAccumulator):
    """Each step starts from what rounding has dropped so far, as in Kahan's sum, so the error does not grow with K."""

    def accumulates(self, step: Index) -> lang.Value | bool:
        return True

    def add(
        self, total: lang.Value, partial: lang.Value, index: tuple[Index, ...], k: Index
    ) -> tuple[lang.Value, Index]:
        after = total + partial
        return after, where(isfinite(after), partial - (after - total), 0)


class WideningAccumulator(PromotedAccumulator):
    """Adds each step's int32 accumulators to an int64 total, for a K so long that int32 could wrap."""

    def allocate(self, dtype: DType) -> None:
        super().allocate(dtype)
        self.total = lang.registers(lang.int64, self.layout.shape, 0)


class ScaledAccumulator(PromotedAccumulator):
    """Multiplies each step's accumulators by the `scales` that `Composition.multiply` is given."""

    spans_blocks: ClassVar[bool] = False  # A step may lie in several blocks of scales along K.

    @classmethod
    def check_scales(cls, scales: ScalePair | None, batch_axes: int, depth: int) -> None:
        if scales is None:
            return
        if not (isinstance(scales, tuple) and len(scales) == 2 and all(isinstance(x, Scales | None) for x in scales)):
            raise CompileError("scales must be a pair, with Scales or None for each of a and b")
        for name, x in zip("ab", scales, strict=True):
            if type(x) is Scales and x.tensor.ndim != batch_axes + 2:
                raise CompileError(f"the scales of {name} have {x.tensor.ndim} axes, and {name} has {batch_axes + 2}")
            if x and x.block[1] % depth and not cls.spans_blocks:
                raise CompileError(f"a step of {depth} would span two of {name}'s blocks of {x.block[1]} along K")

    def allocate(self, dtype: DType) -> None:
        super().allocate(dtype)
        if any(self.params.scales) and not dtype.is_float:
            self.total = lang.registers(lang.float32, self.layout.shape, 0)

    def add(
        self, total: lang.Value, partial: lang.Value, index: tuple[Index, ...], k: Index
    ) -> tuple[lang.Value, Index]:
        work, (row, column), (a, b) = self.work, self.layout.position(*index), self.params.scales
        scale: Any = 1 if a is None else a.of(work, work.row + row, k)
        if b is not None:
            lanes = 1 if b.shared_by(partial.lanes) else partial.lanes
            scale = scale * lang.line([b.of(work, work.column + column + i, k) for i in range(lanes)])
        return total + partial * scale, 0


@lang.function
def promoted_k_loop(
    params: MainloopParams, pipeline: Pipeline, acc: PlainAccumulator, state: PipelineState
) -> PipelineState:
    """Multiplies the steps of one work tile, and returns the state after them. The accumulator releases each buffer."""
    steps, thread = params.scheduler.steps(acc.work), pinned(lang.thread_index() % pipeline.consumer_threads)
    # Waiting for the next buffer within a step holds this one longer, which pays only if the tensor cores set the pace.
    looks_ahead = acc.looks_ahead and params.mma.threads > WARPGROUP_SIZE
    if looks_ahead:
        pipeline.wait(state)
    for step in lang.loop(steps, unroll=1):
        following = pipeline.advance(state)
        if not looks_ahead:
            pipeline.wait(state)
        between = functools.partial(_wait_if, pipeline, following, looks_ahead and step + 1 < steps)
        acc.multiply(state.buffer, step, functools.partial(pipeline.release, state.buffer, thread), between=between)
        state = following
    return state


@lang.function
def _wait_if(pipeline: Pipeline, state: PipelineState, condition: lang.Value | bool, *_: int) -> None:
    if condition:
        pipeline.wait(state)
