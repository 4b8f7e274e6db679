"""Warp-specialized mainloops, in which one warpgroup loads and the others multiply."""

import dataclasses
import functools
from typing import Any, ClassVar

from tilewright import lang
from tilewright.base.errors import CompileError
from tilewright.kernels.common import pinned
from tilewright.kernels.gemm.mainloops.lockstep import Mainloop
from tilewright.kernels.gemm.work import MainloopParams, Product
from tilewright.kernels.tile.geometry import WorkTile
from tilewright.kernels.tile.mma.base import TiledMma
from tilewright.kernels.tile.mma.wgmma import WARPS
from tilewright.kernels.tile.pipeline import Pipeline, PipelineState
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index, where

# Of the producer and of each of two consumers. Synchronous loads in flight need the more.
_REGISTERS, _REGISTERS_WITH_SIDES, _REGISTERS_WITH_LOADS = (40, 232), (56, 224), (120, 192)
_FEW_SUMS = 64  # of a thread, for which an equal share of the registers is enough
_PREFETCH_STEPS = 2
_BY_THREADS = ("sync", "async")
_NAP = 300  # nanoseconds, which is less than the copy that a side is filled beside
_ELECT = "{.reg .pred p; elect.sync _|p, %1; selp.u32 %0, 1, 0, p;}"


class _Turns:
    """Lets consumers multiply one after another, a whole output tile each. One team never waits."""

    def __init__(self, consumers: int, pipeline: Pipeline) -> None:
        self._teams, self._pipeline = consumers, pipeline
        if consumers > 1:
            self._barriers, self._rounds = lang.mbarriers(consumers), lang.Variable(0)

    def initialize(self) -> None:
        for team in range(self._teams if self._teams > 1 else 0):
            self._barriers[team].init(1)

    def take(self, team: Index, cursor: PipelineState, steps: Index) -> PipelineState:
        """Comes before a tile's first product, and returns where its steps start in the pipeline."""
        if self._teams == 1:
            return cursor
        rounds = self._rounds.value
        self._barriers[team].wait((rounds + team + 1) % 2)
        self._rounds.value = rounds + 1
        return self._pipeline.skip(cursor, where(rounds + team > 0, steps, 0))

    @lang.function
    def give(self, team: Index, thread: lang.Value) -> None:
        """Comes when a tile's last product has been started."""
        if self._teams > 1 and thread == 0:
            self._barriers[1 - team].arrive()


@dataclasses.dataclass(frozen=True)
class Cooperative(Mainloop):
    """The tile's one or two warpgroups share each output tile."""

    kinds = ("tma", *_BY_THREADS)
    handles_pdl = True
    consumers: ClassVar[int] = 1

    stages: int = 4

    def threads(self, tile: TiledMma) -> int:
        return WARPGROUP_SIZE + self.consumers * tile.threads

    def loading_threads(self, tile: TiledMma) -> int:
        return WARPGROUP_SIZE

    def multiplying_warps(self, tile: TiledMma) -> int:
        return self.consumers * super().multiplying_warps(tile)

    def refusal(self, tile: TiledMma) -> str | None:
        if not tile.asynchronous or self.multiplying_warps(tile) > 2 * WARPS:
            return f"it needs a wgmma tile of {'one warpgroup' if self.consumers > 1 else 'one or two warpgroups'}"
        return None if self.stages >= 2 else f"it needs at least 2 stages, not {self.stages}"

    @lang.function
    def run(self, work: MainloopParams) -> None:
        if work.sides and (self.consumers > 1 or work.uses(*_BY_THREADS)):
            raise CompileError("scales in shared memory need the mainloop Cooperative, and Tma for both operands")
        producers = work.uses("tma") + WARPS * work.uses(*_BY_THREADS) + bool(work.sides)
        pipeline = Pipeline(self.stages, producers, work.tile.threads // _releasers(work))
        turns = _Turns(self.consumers, pipeline)
        # The shuffle tells the compiler that a warp agrees, so descriptors stay in uniform registers.
        warp = lang.shuffle(lang.warp_index(), 0) - WARPS
        if lang.thread_index() == 0:
            work.a.prefetch_map()
            work.b.prefetch_map()
            turns.initialize()
            pipeline.initialize()
        lang.sync_cluster()
        lang.wait_for_previous_kernel()
        lang.allow_next_kernel()

        registers = _REGISTERS_WITH_LOADS if work.uses(*_BY_THREADS) else _REGISTERS
        registers = _REGISTERS_WITH_SIDES if work.sides else registers
        sums = work.block.m * work.block.n // work.tile.threads
        rebalances = self.multiplying_warps(work.tile) > WARPS and not (work.uses("sync") and sums <= _FEW_SUMS)
        if warp < 0:
            if rebalances:
                lang.release_registers(registers[0])
            if not work.sides:
                if work.uses(*_BY_THREADS) or lang.thread_index() == 0:
                    _produce(work, pipeline)
            elif warp > -WARPS:  # on a branch that whole warps take, the sides' counters stay in uniform registers
                _produce_sides(work, pipeline, warp + WARPS - 1, min(WARPS - 1, self.stages))
            elif lang.ptx(_ELECT, -1, returns=lang.uint32, host=lambda _: lang.lane_index() == 0):
                _produce(work, pipeline)
            _leave_together()
        else:
            if rebalances:
                lang.claim_registers(registers[1])
            self._consume(work, pipeline, turns, warp)
            _leave_together()

    @lang.function
    def _consume(self, work: MainloopParams, pipeline: Pipeline, turns: _Turns, warp: Index) -> None:
        writer, steps = work.writer(warp, self.multiplying_warps(work.tile)), work.walk.steps
        team, warp = divmod(warp, WARPS) if self.consumers > 1 else (0, warp)
        thread, cursor = lang.thread_index() % WARPGROUP_SIZE, PipelineState()
        for number in work.walk.tiles(team, self.consumers):
            place = work.walk.place(number)
            writer.prefetch(place, thread, WARPGROUP_SIZE)
            product, cursor = Product(work, place, warp), turns.take(team, cursor, steps)
            if _is_idle(work, place, warp):
                for _ in lang.loop(steps, unroll=1):
                    pipeline.wait(cursor)
                    lang.sync_named(1 + warp // WARPS, WARPGROUP_SIZE)  # or a slow warp could miss a lap
                    _release(work, pipeline, cursor.buffer, thread % _releasers(work))
                    cursor = pipeline.advance(cursor)
                continue
            if work.accumulator_has("settles"):
                cursor = _settled_steps(work, pipeline, product, cursor)
                turns.give(team, thread)
            else:
                previous: Index = 0
                for step in lang.loop(steps, unroll=1):
                    pipeline.wait(cursor)
                    product.multiply(cursor.buffer, step)
                    product.wait(1)
                    if step > 0:
                        pipeline.release(previous, thread)
                    previous, cursor = cursor.buffer, pipeline.advance(cursor)
                turns.give(team, thread)
                product.wait()
                pipeline.release(previous, thread)
            writer.store(place, product.fragments())
        writer.drain()


@dataclasses.dataclass(frozen=True)
class PingPong(Cooperative):
    """Two warpgroups take whole output tiles by turns, so that one's epilogue runs beside the other's products."""

    consumers = 2


@lang.function
def _settled_steps(work: MainloopParams, pipeline: Pipeline, product: Product, cursor: PipelineState) -> PipelineState:
    """A tile's steps, each of which is done with its buffer when it ends. It returns the cursor after them."""
    steps, thread = work.walk.steps, pinned(lang.thread_index() % _releasers(work))
    # This holds a buffer for longer, which pays only where the tensor cores set the pace.
    early = work.accumulator_has("looks_ahead") and work.tile.threads > WARPGROUP_SIZE
    if early:
        pipeline.wait(cursor)
    for step in lang.loop(steps, unroll=1):
        following = pipeline.advance(cursor)
        if not early:
            pipeline.wait(cursor)
        between = functools.partial(_wait_if, pipeline, following, early and step + 1 < steps)
        release = functools.partial(_release, work, pipeline, cursor.buffer, thread)
        product.multiply(cursor.buffer, step, between, release=release)
        cursor = following
    return cursor


@lang.function
def _wait_if(pipeline: Pipeline, cursor: PipelineState, condition: Any, *_: int) -> None:
    if condition:
        pipeline.wait(cursor)


@lang.function
def _produce(work: MainloopParams, pipeline: Pipeline) -> None:
    thread, cursor = lang.thread_index(), PipelineState()
    nbytes = sum(loader.nbytes for loader in (work.a, work.b) if loader.strategy.kind == "tma")
    for number in work.walk.tiles():
        place = work.walk.place(number)
        by_engine, by_threads = work.feeds(place, 0, "tma"), work.feeds(place, thread, *_BY_THREADS)
        for step in lang.loop(work.walk.steps, unroll=1):
            k, full = place.k + step * work.block.k, pipeline.acquire(cursor)
            if by_engine and (not by_threads or thread == 0):
                full.arrive_expecting(nbytes)
                for feed in by_engine:
                    feed.request(cursor.buffer, k, full)
            for feed in by_threads:
                feed.prefetch(k + _PREFETCH_STEPS * work.block.k)
                feed.fill(cursor.buffer, k)
            if work.uses("async"):
                lang.cp_async_commit()
                lang.cp_async_wait()
            if by_threads:
                lang.fence_proxy_async()
                lang.sync_warp()
                if lang.lane_index() == 0:
                    full.arrive()
            cursor = pipeline.advance(cursor)


@lang.function
def _produce_sides(work: MainloopParams, pipeline: Pipeline, warp: Index, warps: int) -> None:
    """The spare warps take the steps by turns, so each has several steps' time for its loads.

    They share schedulers with the promotions, so what they do in a step is kept short. With more of them than buffers,
    one could take a barrier's phase for that of two laps before.
    """
    if warp < warps:
        step, steps, cursor, lane = warp, work.walk.steps, PipelineState(warp, 0), lang.lane_index()
        nap = _NAP * (work.tile.threads > WARPGROUP_SIZE)
        for number in work.walk.tiles():
            place = work.walk.place(number)
            located = [side.locate(place, lane) for side in work.sides]
            while step < steps:
                k = place.k + step * work.block.k
                loaded = [side.load(x, k) for side, x in zip(work.sides, located, strict=True)]
                full = pipeline.acquire(cursor, nap)
                for side, x in zip(work.sides, loaded, strict=True):
                    side.store(cursor.buffer, lane, x)
                lang.sync_warp()
                if lane == 0:
                    full.arrive()
                cursor, step = pipeline.skip(cursor, warps), step + warps
            step -= steps


def _is_idle(work: MainloopParams, place: WorkTile, warp: Index) -> Any:
    """Whether the rows of this one of two warpgroups all lie past the end of the tile's group."""
    if place.end is None or work.tile.threads == WARPGROUP_SIZE:
        return False
    return place.row + warp // WARPS * (work.block.m * WARPGROUP_SIZE // work.tile.threads) >= place.end


def _releasers(work: MainloopParams) -> int:
    """How many threads release a buffer together. Each warp reads a side for itself."""
    return WARP_SIZE if work.sides else WARPGROUP_SIZE


def _release(work: MainloopParams, pipeline: Pipeline, buffer: Index, thread: lang.Value) -> None:
    if work.sides:
        lang.sync_warp()
    pipeline.release(buffer, thread)


def _leave_together() -> None:
    """A block must outlive the arrivals that the others of its cluster send to it."""
    if lang.cluster_size() > 1:
        lang.sync_warp()
        lang.sync_cluster()
