"""The pipelines of attention's kernels, and the messages that pass through them."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

from tilewright import lang
from tilewright.kernels.attention.problem import Segment, Span
from tilewright.kernels.attention.tiling import OuterTile
from tilewright.kernels.tile.pipeline import Pipeline, PipelineState
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index, Value

_MESSAGES = 4  # With up to two buffers, the producer never runs this many work tiles ahead of a store.


def until_break() -> Any:
    """Returns a loop that ends only by `break`. The compiler would peel a pass off `while True`, doubling its code."""
    return lang.loop(2**31 - 1, unroll=1)


class Ring:
    """A pipeline between warps, with one thread's position in it."""

    def __init__(self, buffers: int, consumer_warps: int, producers: int = 1) -> None:
        self._pipeline = Pipeline(buffers, producers, consumer_warps, consumer_threads=WARP_SIZE)
        self._count = lang.Variable(lang.cast(0, lang.uint32))

    def initialize(self) -> None:
        self._pipeline.initialize()

    def acquire(self) -> tuple[Index, lang.MBarrier]:
        """Waits for the next buffer to be empty, and returns it with its "full" barrier."""
        self._count.value += 1
        return self.buffer, self._pipeline.acquire(self._state())

    def wait(self) -> Index:
        """Waits for the next buffer to be full, and returns it."""
        self._count.value += 1
        return self.wait_for_acquired()

    def wait_for_acquired(self, behind: int = 0) -> Index:
        """Has a warp that both fills and reads wait for its latest buffer, or one before it, and returns that."""
        self._pipeline.wait(state := self._state(behind))
        return state.buffer

    @property
    def buffer(self) -> Index:
        """The latest buffer."""
        return self._state().buffer

    def release(self, behind: int = 0) -> None:
        """Tells the producer that the warp has read the latest buffer, or one before it."""
        self._pipeline.release(self._state(behind).buffer, lang.lane_index())

    def _state(self, behind: int = 0) -> PipelineState:
        return self._pipeline.skip(PipelineState(), self._count.value - (1 + behind))


class Work(NamedTuple):
    """What the producer tells the consumers of a work tile: its first row, its sequence, and its part of the keys."""

    batch: Index
    head: Index
    top: Index
    number: Index
    query_start: Index
    query_end: Index
    key_start: Index
    key_end: Index
    diagonal: Index
    split: Index

    @classmethod
    def of(cls, tile: OuterTile, head: Index, split: Index = 0) -> Self:
        batch, queries, keys, diagonal = tile.segment
        return cls(batch, head, tile.top, tile.number, *queries, *keys, diagonal, split)

    @property
    def segment(self) -> Segment:
        queries, keys = Span(self.query_start, self.query_end), Span(self.key_start, self.key_end)
        return Segment(self.batch, queries, keys, self.diagonal)


class WorkRing(Ring):
    """The ring of the operands that stay for a whole work tile. Each buffer comes with a `Work`."""

    def __init__(self, buffers: int, consumer_warps: int) -> None:
        super().__init__(buffers, consumer_warps)
        self._messages = lang.shared(lang.int32, (_MESSAGES, 12))

    @lang.function
    def send(self, work: Work, load: Callable[[Index, lang.MBarrier], None]) -> None:
        """Has the producer pass on a work tile. One lane calls `load(buffer, barrier)`, which must arrive."""
        buffer, full = self.acquire()
        if lang.elect_one():
            for i, field in enumerate(work):
                self._message()[i] = field
            load(buffer, full)

    def close(self) -> None:
        """Has the producer say that there is no more work."""
        self.send(Work._make([-1] * len(Work._fields)), lambda _, full: full.arrive())

    def has_more(self) -> Value:
        """Has a consumer wait for the next work tile, and returns whether there is one."""
        self.wait()
        return lang.shuffle(self.work().batch, 0) >= 0

    def work(self, behind: int = 0) -> Work:
        """Reads the latest work tile, or one before it. It would take too many registers to keep."""
        message = self._message(behind)
        return Work._make([message[i] for i in range(len(Work._fields))])

    def _message(self, behind: int = 0) -> lang.Tensor:
        message: lang.Tensor = self._messages[(self._count.value - behind) % _MESSAGES]
        return message
