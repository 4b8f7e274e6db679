"""Mainloops: a block's loop over its tiles and over K, and the synchronisation between loading and multiplying."""

from collections.abc import Callable

from tilewright import lang
from tilewright.kernels.gemm.accumulators import PlainAccumulator
from tilewright.kernels.gemm.epilogues import DirectStore, TmaStore
from tilewright.kernels.gemm.geometry import BlockShape, Precision
from tilewright.kernels.gemm.loaders import CyclicLoader, TmaLoader
from tilewright.kernels.gemm.pipeline import Cursor, Pipeline
from tilewright.kernels.gemm.schedules import Walk
from tilewright.kernels.gemm.tiles import WGMMA_ROWS, RegisterTile, WgmmaTile
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.values import Index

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


@lang.function
def warp_specialised(
    walk: Walk,
    block: BlockShape,
    depth: Index,
    precision: Precision,
    a: TmaLoader,
    b: TmaLoader,
    buffers: int,
    make_epilogue: Callable[[Index], DirectStore | TmaStore],
) -> None:
    """The first warpgroup loads, and the others each multiply 64 rows of the tile. `depth` is at least 1."""
    pipeline = Pipeline(buffers, consumers=block.m // WGMMA_ROWS)
    thread = lang.thread_index() % WARPGROUP_SIZE
    # The shuffle tells the compiler that a warp agrees, so descriptors stay in uniform registers.
    warpgroup = lang.shuffle(lang.thread_index() // WARPGROUP_SIZE, 0)
    if lang.thread_index() == 0:
        lang.tma_prefetch_map(a.reader.tensor_map)
        lang.tma_prefetch_map(b.reader.tensor_map)
        pipeline.initialise()
    lang.sync_cluster()
    lang.wait_for_previous_kernel()
    lang.allow_next_kernel()

    cursor = Cursor()
    if warpgroup == 0:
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
        tile, epilogue = WgmmaTile(precision.stage, block.n, warpgroup - 1), make_epilogue(warpgroup - 1)
        for number in walk.tiles():
            place = walk.place(number)
            epilogue.finisher.prefetch(place, block, thread, WARPGROUP_SIZE)
            previous: Index = 0
            for k in lang.loop(0, depth, block.k, unroll=1):
                pipeline.wait(cursor)
                tile.start(a.stage, b.stage, cursor.buffer, accumulate=k > 0)
                lang.wgmma_wait(1)
                if k > 0:
                    pipeline.release(previous, thread)
                previous, cursor = cursor.buffer, pipeline.advance(cursor)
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
