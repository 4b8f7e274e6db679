"""Mainloops: a block's loop over its tiles and over K, and the synchronisation between loading and multiplying."""

from collections.abc import Callable

from tilewright import lang
from tilewright.kernels.gemm.accumulators import PlainAccumulator
from tilewright.kernels.gemm.epilogues import DirectStore, TmaStore
from tilewright.kernels.gemm.geometry import BlockShape, Precision, ceil_div
from tilewright.kernels.gemm.loaders import CyclicLoader, TmaLoader
from tilewright.kernels.gemm.pipeline import Cursor, Pipeline
from tilewright.kernels.gemm.schedules import Walk
from tilewright.kernels.gemm.tiles import RegisterTile, WgmmaTile
from tilewright.lang.flow import Range
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.values import Index, where

CONSUMERS = 2
WARPS = 4  # of a warpgroup

_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232


@lang.function
def single_stage(
    walk: Walk,
    block: BlockShape,
    depth: Index,
    precision: Precision,
    a: CyclicLoader,
    b: CyclicLoader,
    tile: RegisterTile,
    accumulation: type[PlainAccumulator],
    epilogue: DirectStore,
) -> None:
    """All threads load, then all multiply."""
    for number in walk.tiles():
        place = walk.place(number)
        accumulator = accumulation(precision.accumulator, tile.count(block), tile.lanes)
        for k in lang.loop(0, depth, block.k, unroll=1):
            a.fill(place.batch, place.row, k)
            b.fill(place.batch, place.column, k)
            lang.sync_block()
            tile.multiply(block, a.stage, b.stage, accumulator)
            lang.sync_block()
        epilogue.store(place, tile.fragments(block, accumulator))


class Cooperative:
    """The two consumers share each tile, half the rows each."""

    sharers = CONSUMERS

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def initialise(self) -> None:
        self._pipeline.initialise()

    def tiles(self, walk: Walk, consumer: Index) -> Range:
        return walk.tiles()

    def begin(self, cursor: Cursor, consumer: Index, steps: Index) -> Cursor:
        """Comes before a tile's first product, and returns where its steps start in the pipeline."""
        return cursor

    def end(self, consumer: Index, thread: lang.Value) -> None:
        """Comes when a tile's last product has been started."""


class PingPong(Cooperative):
    """The consumers take whole tiles by turns, so that one's epilogue runs beside the other's products."""

    sharers = 1

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline)
        self._turns, self._rounds = lang.mbarriers(CONSUMERS), lang.Variable(0)

    def initialise(self) -> None:
        for turn in range(CONSUMERS):
            self._turns[turn].init(1)
        super().initialise()

    def tiles(self, walk: Walk, consumer: Index) -> Range:
        return walk.tiles(consumer, CONSUMERS)

    def begin(self, cursor: Cursor, consumer: Index, steps: Index) -> Cursor:
        rounds = self._rounds.value
        self._turns[consumer].wait((rounds + consumer + 1) % 2)
        self._rounds.value = rounds + 1
        return self._pipeline.skip(cursor, where(rounds + consumer > 0, steps, 0))

    @lang.function
    def end(self, consumer: Index, thread: lang.Value) -> None:
        if thread == 0:
            self._turns[1 - consumer].arrive()


@lang.function
def warp_specialised(
    walk: Walk,
    block: BlockShape,
    depth: Index,
    precision: Precision,
    a: TmaLoader,
    b: TmaLoader,
    buffers: int,
    teamwork: type[Cooperative],
    make_epilogue: Callable[[Index], DirectStore | TmaStore],
) -> None:
    """The first warpgroup loads, and the other two multiply. `depth` is at least 1."""
    pipeline = Pipeline(buffers, teamwork.sharers)
    team, steps = teamwork(pipeline), ceil_div(depth, block.k)
    thread = lang.thread_index() % WARPGROUP_SIZE
    # The shuffle tells the compiler that a warp agrees, so descriptors stay in uniform registers.
    warp = lang.shuffle(lang.warp_index(), 0) - WARPS
    if lang.thread_index() == 0:
        lang.tma_prefetch_map(a.reader.tensor_map)
        lang.tma_prefetch_map(b.reader.tensor_map)
        team.initialise()
    lang.sync_cluster()
    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()

    cursor = Cursor()
    if warp < 0:
        lang.release_registers(_PRODUCER_REGISTERS)
        if thread == 0:
            for number in walk.tiles():
                place = walk.place(number)
                for k in lang.loop(0, depth, block.k, unroll=1):
                    barrier = pipeline.acquire(cursor, a.stage.nbytes + b.stage.nbytes)
                    a.start(cursor.buffer, place.batch, place.row, k, barrier)
                    b.start(cursor.buffer, place.batch, place.column, k, barrier)
                    cursor = pipeline.advance(cursor)
        _leave_together()
    else:
        lang.claim_registers(_CONSUMER_REGISTERS)
        consumer, rows = warp // WARPS, block.m // team.sharers
        tile, epilogue = WgmmaTile(precision.stage, rows, block.n, consumer % team.sharers * rows), make_epilogue(warp)
        for number in team.tiles(walk, consumer):
            place = walk.place(number)
            epilogue.finisher.prefetch(place, block, thread, WARPGROUP_SIZE)
            cursor = team.begin(cursor, consumer, steps)
            previous: Index = 0
            for step in lang.loop(steps, unroll=1):
                pipeline.wait(cursor)
                tile.start(a.stage, b.stage, cursor.buffer, accumulate=step > 0)
                lang.wgmma_wait(1)
                if step > 0:
                    pipeline.release(previous, thread)
                previous, cursor = cursor.buffer, pipeline.advance(cursor)
            team.end(consumer, thread)
            fragments = tile.finish()
            pipeline.release(previous, thread)
            epilogue.store(place, fragments)
        epilogue.drain()
        _leave_together()


def _leave_together() -> None:
    """A block must outlive the arrivals that the others of its cluster send to it."""
    if lang.cluster_size() > 1:
        lang.sync_warp()
        lang.sync_cluster()
