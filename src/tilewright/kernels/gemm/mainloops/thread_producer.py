"""The producer for operands that TMA cannot address, which all the threads of its warpgroup load."""

from tilewright import lang
from tilewright.kernels.gemm.mainloops.base import BY_THREADS, MainloopParams, Producer
from tilewright.kernels.tile.pipeline import WARPGROUP_WARPS, Pipeline, PipelineState
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.values import Index

_FEW_ACCUMULATORS = 64  # A consumer thread with no more than these needs only an equal share of the registers.
_PREFETCH_STEPS = 2


class ThreadProducer(Producer):
    """Each warp arrives at the "full" barrier for its own loads. The other operand may still come by TMA."""

    def pipeline(self, params: MainloopParams, stages: int, consumers: int) -> Pipeline:
        producers = WARPGROUP_WARPS + len(params.loaders("tma"))
        return Pipeline(stages, producers, consumers=params.mma.threads // WARPGROUP_SIZE)

    def registers(self, params: MainloopParams) -> tuple[int, int] | None:
        """The loads in flight need registers too."""
        accumulators = params.block.m * params.block.n // params.mma.threads
        return None if params.loaders("sync") and accumulators <= _FEW_ACCUMULATORS else (120, 192)

    @lang.function
    def run(self, params: MainloopParams, pipeline: Pipeline, warp: Index) -> None:
        scheduler, thread, state = params.scheduler, lang.thread_index(), PipelineState()
        for index in scheduler.indices():
            work = scheduler.work_tile(index)
            by_tma, by_threads = params.iterators(work, 0, "tma"), params.iterators(work, thread, *BY_THREADS)
            for step in lang.loop(scheduler.steps(work), unroll=1):
                k, full = params.k(work, step), pipeline.acquire(state)
                if by_tma and thread == 0:
                    full.arrive_expecting(params.loaders("tma")[0].nbytes)
                    by_tma[0].request(state.buffer, k, full)
                for iterator in by_threads:
                    iterator.prefetch(k + _PREFETCH_STEPS * params.block.k)
                    iterator.fill(state.buffer, k)
                if params.loaders("async"):
                    lang.cp_async_commit()
                    lang.cp_async_wait()

                # wgmma reads through the async proxy, so the warp's writes need a fence before it arrives.
                lang.fence_proxy_async()
                lang.sync_warp()
                if lang.lane_index() == 0:
                    full.arrive()
                state = pipeline.advance(state)
