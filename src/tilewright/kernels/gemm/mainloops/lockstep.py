"""Mainloops in which every thread both loads and multiplies. A mainloop owns a block's loop over K and its barriers."""

import abc
import dataclasses
import functools
from typing import Any, ClassVar

from tilewright import lang
from tilewright.kernels.common import pinned
from tilewright.kernels.gemm.work import MainloopParams, Product
from tilewright.kernels.tile.component import Component
from tilewright.kernels.tile.loaders import TileIterator
from tilewright.kernels.tile.mma.base import TiledMma
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.trace import current
from tilewright.lang.values import Index, where

_FEW_SUMS = 32  # of a thread


@dataclasses.dataclass(frozen=True)
class Mainloop(Component, abc.ABC):
    """`kinds` are those of the strategies that it can run. Each stage has `stages` buffers."""

    kinds: ClassVar[tuple[str, ...]]
    holds_loads: ClassVar[bool] = False  # a whole sheet's synchronous loads are in registers at once
    handles_pdl: ClassVar[bool] = False  # it waits for the previous kernel itself

    stages: int

    def threads(self, tile: TiledMma) -> int:
        """Of a block."""
        return tile.threads

    def loading_threads(self, tile: TiledMma) -> int:
        return tile.threads

    def multiplying_warps(self, tile: TiledMma) -> int:
        return -(-tile.threads // WARP_SIZE)

    def refusal(self, tile: TiledMma) -> str | None:
        return None

    @abc.abstractmethod
    def run(self, work: MainloopParams) -> None:
        """Computes and stores all the block's tiles."""


@dataclasses.dataclass(frozen=True)
class Lockstep(Mainloop):
    """A subclass gives the loop over K for one output tile. It leaves the stages free for the next."""

    kinds: ClassVar[tuple[str, ...]] = ("sync", "async")

    @lang.function
    def run(self, work: MainloopParams) -> None:
        warp, thread = (lang.warp_index(), lang.thread_index()) if work.tile.threads > 1 else (0, 0)
        writer = work.writer(warp, self.multiplying_warps(work.tile))
        for number in work.walk.tiles():
            place = work.walk.place(number)
            product = Product(work, place, pinned(warp))  # or the stages' addresses stay in registers throughout
            self.steps(work, work.feeds(place, thread, *self.kinds), product)
            writer.store(place, product.fragments())
        writer.drain()

    @abc.abstractmethod
    def steps(self, work: MainloopParams, feeds: list[TileIterator], product: Product) -> None:
        """Multiplies `work.walk.steps` steps."""


def _publish(work: MainloopParams, pending: int = 0) -> None:
    """Makes what has been loaded visible to the whole block, but for the last `pending` groups of cp.async."""
    if work.uses("async"):
        lang.cp_async_commit()
        lang.cp_async_wait(pending)
    if work.tile.asynchronous:
        lang.fence_proxy_async()
    lang.sync_block()


@dataclasses.dataclass(frozen=True)
class SingleStage(Lockstep):
    """All load, and then all multiply."""

    stages: int = dataclasses.field(default=1, init=False)

    @lang.function
    def steps(self, work: MainloopParams, feeds: list[TileIterator], product: Product) -> None:
        for step in lang.loop(work.walk.steps, unroll=1):
            for feed in feeds:
                feed.fill(0, product.k(step))
            _publish(work)
            product.multiply(0, step)
            product.wait()
            lang.sync_block()


@dataclasses.dataclass(frozen=True)
class DoubleBuffered(Lockstep):
    """The next step's loads are under way while this one's products are, and there is one barrier for each step."""

    holds_loads = True
    stages: int = dataclasses.field(default=2, init=False)

    @lang.function
    def steps(self, work: MainloopParams, feeds: list[TileIterator], product: Product) -> None:
        for feed in feeds:
            feed.fill(0, product.k(0))
        _publish(work)
        for step in lang.loop(work.walk.steps, unroll=1):
            buffer = lang.cast(step % 2, lang.int32)
            started = [feed.start(1 - buffer, product.k(step + 1)) for feed in feeds]
            product.multiply(buffer, step)
            for feed, loads in zip(feeds, started, strict=True):
                feed.finish(1 - buffer, loads)
            product.wait()
            _publish(work)


@dataclasses.dataclass(frozen=True)
class Multistage(Lockstep):
    """cp.async runs `stages - 1` steps ahead of the products."""

    kinds = ("async",)
    stages: int = 3

    def refusal(self, tile: TiledMma) -> str | None:
        return None if self.stages >= 2 else f"it needs at least 2 stages, not {self.stages}"

    @lang.function
    def steps(self, work: MainloopParams, feeds: list[TileIterator], product: Product) -> None:
        if work.block.m * work.block.n <= _FEW_SUMS * work.tile.threads:
            current().resident_blocks = 1  # or the compiler spills fragments to fit in one more block
        ahead = self.stages - 1
        for step in lang.loop(ahead, unroll=1):
            if step > 0:
                lang.cp_async_commit()
            for feed in feeds:
                feed.start(step, product.k(step))
        buffer: Any = 0
        free: Any = ahead
        _publish(work, ahead - 1)
        primed = product.prime(0)
        for step in lang.loop(work.walk.steps, unroll=1):
            following = where(buffer == ahead, 0, buffer + 1)
            copies = functools.partial(_start_some, feeds, free, product.k(step + ahead))
            primed = _step(work, product, step, (buffer, following), copies, primed, ahead - 1)
            free, buffer = buffer, following
        _publish(work)


def _step(
    work: MainloopParams, product: Product, step: Index, buffers: Any, copies: Any, primed: Any, pending: int
) -> Any:
    """Multiplies one buffer and publishes the next. A tile that reads ahead has its last products hide the barrier."""
    read: list[Any] = []

    def turn() -> None:
        product.wait()
        _publish(work, pending)
        read.append(product.prime(buffers[1]))

    product.multiply(buffers[0], step, copies, primed, turn)
    if not read:
        turn()
    return read[0]


def _start_some(feeds: list[TileIterator], buffer: Index, k: Index, number: int, count: int) -> None:
    """Copies queue with the tile's reads of shared memory, so a burst of them would starve the tensor cores."""
    for feed in feeds:
        feed.start(buffer, k, slice(number, None, count))
