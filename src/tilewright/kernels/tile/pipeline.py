"""A ring of buffers between a producer and its consumers."""

from typing import NamedTuple

from tilewright import lang
from tilewright.lang.values import Index, where


class PipelineState(NamedTuple):
    """A position in the ring, and the parity of the lap."""

    buffer: Index = 0
    phase: Index = 0


class Pipeline:
    """Each buffer has a barrier that says it is full, and one that says every block of the cluster has emptied it."""

    def __init__(self, buffers: int, producers: int, consumers: int) -> None:
        self._buffers, self._producers, self._consumers = buffers, producers, consumers
        self._full, self._empty = lang.mbarriers(buffers), lang.mbarriers(buffers)

    def initialize(self) -> None:
        """One thread calls this, and the cluster then synchronizes."""
        for buffer in range(self._buffers):
            self._full[buffer].init(self._producers)
            self._empty[buffer].init(self._consumers * lang.cluster_size())
        lang.fence_mbarrier_init()

    def advance(self, cursor: PipelineState) -> PipelineState:
        wraps = cursor.buffer == self._buffers - 1
        return PipelineState(where(wraps, 0, cursor.buffer + 1), cursor.phase ^ wraps)

    def skip(self, cursor: PipelineState, steps: Index) -> PipelineState:
        laps, buffer = divmod(cursor.buffer + steps, self._buffers)
        return PipelineState(lang.cast(buffer, lang.int32), cursor.phase ^ lang.cast(laps % 2, lang.int32))

    def acquire(self, cursor: PipelineState, nap: int = 0) -> lang.MBarrier:
        """Waits for a buffer to be empty, and returns the barrier that each producer arrives at once it is full.

        With `nap`, it sleeps for so many nanoseconds at a time.
        """
        if nap:
            self._empty[cursor.buffer]._doze(cursor.phase ^ 1, nap)
        else:
            self._empty[cursor.buffer].wait(cursor.phase ^ 1)
        return self._full[cursor.buffer]

    def wait(self, cursor: PipelineState) -> None:
        """Waits for a buffer to be full."""
        self._full[cursor.buffer].wait(cursor.phase)

    @lang.function
    def release(self, buffer: Index, thread: lang.Value) -> None:
        """Tells every producer of the cluster that one consumer is done with a buffer."""
        if thread < lang.cluster_size():
            self._empty[buffer].arrive(thread if lang.cluster_size() > 1 else None)
