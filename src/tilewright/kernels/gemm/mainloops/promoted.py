"""The consumer's K loop for an accumulator that promotes, and so waits for each step's MMAs within that step."""

import functools
from typing import Any

from tilewright import lang
from tilewright.kernels.common import pinned
from tilewright.kernels.gemm.mainloops.base import MainloopParams, OutputTile
from tilewright.kernels.tile.pipeline import Pipeline, PipelineState
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE


@lang.function
def promoted_k_loop(
    params: MainloopParams, pipeline: Pipeline, tile: OutputTile, state: PipelineState
) -> PipelineState:
    """Multiplies the steps of one work tile, and returns the state after them. The accumulator releases each buffer."""
    steps, thread = params.scheduler.steps, pinned(lang.thread_index() % pipeline.consumer_threads)
    # Waiting for the next buffer within a step holds this one longer, which pays only if the tensor cores set the pace.
    looks_ahead = tile.accumulator.looks_ahead and params.mma.threads > WARPGROUP_SIZE
    if looks_ahead:
        pipeline.wait(state)
    for step in lang.loop(steps, unroll=1):
        following = pipeline.advance(state)
        if not looks_ahead:
            pipeline.wait(state)
        between = functools.partial(_wait_if, pipeline, following, looks_ahead and step + 1 < steps)
        tile.multiply(state.buffer, step, functools.partial(pipeline.release, state.buffer, thread), between=between)
        state = following
    return state


@lang.function
def _wait_if(pipeline: Pipeline, state: PipelineState, condition: Any, *_: int) -> None:
    if condition:
        pipeline.wait(state)
