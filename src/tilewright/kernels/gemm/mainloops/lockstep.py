"""The mainloops in which every thread both loads and multiplies."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

from tilewright import lang
from tilewright.kernels.common import pinned
from tilewright.kernels.gemm.mainloops.base import BY_THREADS, Mainloop, MainloopParams, PlainAccumulator
from tilewright.kernels.tile.loaders import TileIterator
from tilewright.kernels.tile.mma.base import TiledMma
from tilewright.lang.trace import current
from tilewright.lang.values import Index, where

_FEW_ACCUMULATORS = 32  # With no more than these in a thread, the compiler aims at too many resident blocks.


@dataclasses.dataclass(frozen=True)
class Lockstep(Mainloop):
    """A subclass gives the loop over K for one work tile, which must leave the stages free for the next."""

    kinds: ClassVar[tuple[str, ...]] = BY_THREADS

    @lang.function
    def run(self, params: MainloopParams) -> None:
        warp, thread = (lang.warp_index(), lang.thread_index()) if params.mma.threads > 1 else (0, 0)
        epilogue = params.epilogue.for_warp(warp, self.multiplying_warps(params.mma))
        for index in params.scheduler.indices():
            work = params.scheduler.work_tile(index)
            acc = params.accumulator(
                params, work, pinned(warp)
            )  # Unpinned, the stages' addresses would stay in registers.
            self.k_loop(params, params.iterators(work, thread, *self.kinds), acc)
            epilogue.write(work, acc.fragments())
        epilogue.store.drain()

    @abc.abstractmethod
    def k_loop(self, params: MainloopParams, iterators: list[TileIterator], acc: PlainAccumulator) -> None:
        """Loads and multiplies the steps of one work tile."""


def _publish(params: MainloopParams, pending: int = 0) -> None:
    """Makes what has been loaded visible to the whole block, but for the last `pending` groups of cp.async."""
    if params.loaders("async"):
        lang.cp_async_commit()
        lang.cp_async_wait(pending)
    if params.mma.asynchronous:
        lang.fence_proxy_async()
    lang.sync_block()


@dataclasses.dataclass(frozen=True)
class SingleStage(Lockstep):
    """All threads load, and then all multiply."""

    stages: int = dataclasses.field(default=1, init=False)

    @lang.function
    def k_loop(self, params: MainloopParams, iterators: list[TileIterator], acc: PlainAccumulator) -> None:
        for step in lang.loop(params.scheduler.steps(acc.work), unroll=1):
            for iterator in iterators:
                iterator.fill(0, params.k(acc.work, step))
            _publish(params)
            acc.multiply(0, step)
            acc.wait()
            lang.sync_block()


@dataclasses.dataclass(frozen=True)
class DoubleBuffered(Lockstep):
    """The next step's loads run beside this step's MMAs, and there is one barrier for each step."""

    holds_loads = True
    stages: int = dataclasses.field(default=2, init=False)

    @lang.function
    def k_loop(self, params: MainloopParams, iterators: list[TileIterator], acc: PlainAccumulator) -> None:
        for iterator in iterators:
            iterator.fill(0, params.k(acc.work, 0))
        _publish(params)
        for step in lang.loop(params.scheduler.steps(acc.work), unroll=1):
            buffer = lang.cast(step % 2, lang.int32)
            started = [iterator.start(1 - buffer, params.k(acc.work, step + 1)) for iterator in iterators]
            acc.multiply(buffer, step)
            for iterator, loads in zip(iterators, started, strict=True):
                iterator.finish(1 - buffer, loads)
            acc.wait()
            _publish(params)


@dataclasses.dataclass(frozen=True)
class Multistage(Lockstep):
    """cp.async runs `stages - 1` steps ahead of the MMAs."""

    kinds = ("async",)
    stages: int = 3

    def refusal(self, mma: TiledMma) -> str | None:
        return None if self.stages >= 2 else f"it needs at least 2 stages, not {self.stages}"

    @lang.function
    def k_loop(self, params: MainloopParams, iterators: list[TileIterator], acc: PlainAccumulator) -> None:
        if params.block.m * params.block.n <= _FEW_ACCUMULATORS * params.mma.threads:
            current().resident_blocks = 1  # The compiler would otherwise spill fragments to fit in one more block.

        # Start the copies of the first steps, and wait for those of the very first.
        ahead = self.stages - 1
        for step in lang.loop(ahead, unroll=1):
            if step > 0:
                lang.cp_async_commit()
            for iterator in iterators:
                iterator.start(step, params.k(acc.work, step))
        buffer: Index = 0
        free: Index = ahead
        _publish(params, ahead - 1)
        primed = acc.prime(0)

        # Each step refills the buffer that the step before has freed.
        for step in lang.loop(params.scheduler.steps(acc.work), unroll=1):
            following = where(buffer == ahead, 0, buffer + 1)
            copies = functools.partial(_start_some, iterators, free, params.k(acc.work, step + ahead))
            multiply = functools.partial(acc.multiply, buffer, step, between=copies, primed=primed)
            primed = self._step(params, acc, multiply, following)
            free, buffer = buffer, following
        _publish(params)

    def _step(
        self, params: MainloopParams, acc: PlainAccumulator, multiply: Callable[..., None], following: Index
    ) -> Any:
        """Multiplies a buffer, and primes the `following`. An MMA that reads ahead hides the barrier between them."""
        primed: list[Any] = []

        def after_reads() -> None:
            acc.wait()
            _publish(params, self.stages - 2)
            primed.append(acc.prime(following))

        multiply(after_reads=after_reads)
        if not primed:
            after_reads()
        return primed[0]


def _start_some(iterators: list[TileIterator], buffer: Index, k: Index, number: int, count: int) -> None:
    """Copies queue with the MMA's reads of shared memory, so a burst of them would starve the tensor cores."""
    for iterator in iterators:
        iterator.start(buffer, k, slice(number, None, count))
