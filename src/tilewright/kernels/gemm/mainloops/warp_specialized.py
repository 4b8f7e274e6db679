"""Hopper's warp-specialized mainloops: one warpgroup loads with TMA, and one or two others multiply with wgmma.

This file is the whole of the dense kernel's control flow, in the order that it runs. Its variants are elsewhere:
`thread_producer.py` loads what TMA cannot address, `promoted.py` has the K loop of FP8 and other promoted accumulators,
`quantized/promotion.py` loads scales, and `grouped/` has the work tiles of the grouped matmuls.
"""

import dataclasses

from tilewright import lang
from tilewright.kernels.gemm.mainloops.base import BY_THREADS, Mainloop, MainloopParams, Producer
from tilewright.kernels.gemm.mainloops.promoted import promoted_k_loop
from tilewright.kernels.gemm.mainloops.thread_producer import ThreadProducer
from tilewright.kernels.tile.mma.base import TiledMma
from tilewright.kernels.tile.pipeline import (
    WARPGROUP_WARPS,
    Pipeline,
    PipelineState,
    Turns,
    uniform_warp_index,
    wait_for_cluster,
)
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.values import Index, where


@dataclasses.dataclass(frozen=True)
class Cooperative(Mainloop):
    """The one or two warpgroups of the tiled MMA share each output tile."""

    kinds = ("tma", *BY_THREADS)
    handles_pdl = True
    producer_threads = WARPGROUP_SIZE

    stages: int = 4

    def refusal(self, mma: TiledMma) -> str | None:
        if not mma.asynchronous or self.multiplying_warps(mma) > 2 * WARPGROUP_WARPS:
            return f"it needs a wgmma tile of {'one warpgroup' if self.consumers > 1 else 'one or two warpgroups'}"
        return None if self.stages >= 2 else f"it needs at least 2 stages, not {self.stages}"

    @lang.function
    def run(self, params: MainloopParams) -> None:
        producer = params.producer or (ThreadProducer() if params.loaders(*BY_THREADS) else TmaProducer())
        pipeline, turns = producer.pipeline(params, self.stages, self.consumers), Turns(self.consumers)

        # The first warpgroup is the producer. Warps are counted from the first consumer.
        warp = uniform_warp_index() - WARPGROUP_WARPS

        # One thread prefetches the tensor maps and sets up the barriers, which the whole cluster then waits for.
        if lang.thread_index() == 0:
            params.a.prefetch_map()
            params.b.prefetch_map()
            turns.initialize()
            pipeline.initialize()
        lang.sync_cluster()

        # Under programmatic dependent launch (PDL), all of that has overlapped the previous kernel.
        lang.wait_for_previous_kernel()
        lang.allow_next_kernel()

        # Two consumer warpgroups need more than an equal share of the registers, so the producer gives some up.
        registers = producer.registers(params) if self.multiplying_warps(params.mma) > WARPGROUP_WARPS else None
        if warp < 0:
            if registers:
                lang.release_registers(registers[0])
            producer.run(params, pipeline, warp)
            wait_for_cluster()
        else:
            if registers:
                lang.claim_registers(registers[1])
            _consume(self, params, pipeline, turns, warp)
            wait_for_cluster()


@dataclasses.dataclass(frozen=True)
class PingPong(Cooperative):
    """Two warpgroups take whole output tiles by turns, so that one's epilogue runs beside the other's MMAs."""

    consumers = 2


class TmaProducer(Producer):
    """One thread loads both operands with TMA."""

    def pipeline(self, params: MainloopParams, stages: int, consumers: int) -> Pipeline:
        return Pipeline(stages, producers=1, consumers=params.mma.threads // WARPGROUP_SIZE)

    def registers(self, params: MainloopParams) -> tuple[int, int]:
        return 40, 232

    @lang.function
    def run(self, params: MainloopParams, pipeline: Pipeline, warp: Index) -> None:
        if lang.thread_index() == 0:
            self.load_operands(params, pipeline)

    @lang.function
    def load_operands(self, params: MainloopParams, pipeline: Pipeline) -> None:
        """Runs ahead of the consumers by as many steps as there are stages, from one work tile into the next."""
        scheduler, thread, state = params.scheduler, lang.thread_index(), PipelineState()
        for index in scheduler.indices():
            work = scheduler.work_tile(index)
            a, b = params.iterators(work, thread, "tma")
            for step in lang.loop(scheduler.steps(work), unroll=1):
                k = params.k(work, step)

                # Wait until the consumers of the whole cluster have released the buffer.
                full = pipeline.acquire(state)

                # Start the copies. The "full" barrier flips when their bytes have arrived.
                full.arrive_expecting(params.a.nbytes + params.b.nbytes)
                a.request(state.buffer, k, full)
                b.request(state.buffer, k, full)
                state = pipeline.advance(state)


@lang.function
def _consume(mainloop: Cooperative, params: MainloopParams, pipeline: Pipeline, turns: Turns, warp: Index) -> None:
    """Multiplies and stores one consumer's work tiles."""
    scheduler, consumers = params.scheduler, mainloop.consumers
    epilogue = params.epilogue.for_warp(warp, mainloop.multiplying_warps(params.mma))
    consumer, warp = divmod(warp, WARPGROUP_WARPS) if consumers > 1 else (0, warp)
    thread, state = lang.thread_index() % WARPGROUP_SIZE, PipelineState()

    for index in scheduler.indices(first=consumer, every=consumers):
        work = scheduler.work_tile(index)

        # Ask for the bias now, so that it is in the cache when the epilogue reads it.
        epilogue.prefetch(work, thread, WARPGROUP_SIZE)
        acc = params.accumulator(params, work, warp)

        # Under ping-pong, wait for the tensor cores, and skip the buffers of the other consumer's work tile.
        if consumers > 1:
            skipped = scheduler.previous_steps(index)
            turns_taken = turns.take(consumer)
            state = pipeline.skip(state, where(turns_taken + consumer > 0, skipped, 0))

        # A warpgroup that has no rows in this work tile only passes the buffers on.
        if scheduler.is_idle(work, params.mma, warp):
            state = pipeline.discard(state, scheduler.steps(work), warp, thread)
            continue

        # Any matrices that the epilogue reads start on their way to shared memory.
        tile_epilogue = epilogue.start(work, acc.layout)

        if acc.promotes:
            state = promoted_k_loop(params, pipeline, acc, state)
            turns.give(consumer, thread)
        else:
            previous: Index = 0
            for step in lang.loop(scheduler.steps(work), unroll=1):
                # Wait for this step's operands, and start its wgmmas.
                pipeline.wait(state)
                acc.multiply(state.buffer, step)
                tile_epilogue.look_ahead(step, scheduler.steps(work))

                # While those run, wait for the previous step's, and release their buffer.
                acc.wait(pending=1)
                if step > 0:
                    pipeline.release(previous, thread)
                previous, state = state.buffer, pipeline.advance(state)

            # The last wgmmas have started, so the other consumer may queue its own behind them.
            turns.give(consumer, thread)
            acc.wait(pending=0)
            pipeline.release(previous, thread)

        # Apply the epilogue, and store the results.
        tile_epilogue.write(work, acc.fragments())

    # Shared memory must outlive the last TMA stores.
    epilogue.store.drain()
