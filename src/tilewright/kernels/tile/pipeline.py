"""The synchronization of warp-specialized kernels: a ring of buffers, and turns between consumer warpgroups."""

from typing import NamedTuple

from tilewright import lang
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index, where

WARPGROUP_WARPS = WARPGROUP_SIZE // WARP_SIZE


class PipelineState(NamedTuple):
    """A position in the ring: the index of a buffer, and the phase of its barriers, which flips at each wrap."""

    buffer: Index = 0
    phase: Index = 0


class Pipeline:
    """A ring of buffers between producers and consumers. Each buffer has a "full" and an "empty" mbarrier.

    A buffer is full after `producers` arrivals, and empty once `consumers` in each block of the cluster have released
    it. One consumer is `consumer_threads` threads, which is a warpgroup or a warp.
    """

    def __init__(self, buffers: int, producers: int, consumers: int, consumer_threads: int = WARPGROUP_SIZE) -> None:
        self.buffers, self.consumer_threads = buffers, consumer_threads
        self._producers, self._consumers = producers, consumers
        self._full, self._empty = lang.mbarriers(buffers), lang.mbarriers(buffers)

    def initialize(self) -> None:
        """Sets up the barriers. One thread calls this, and the cluster then synchronizes."""
        for buffer in range(self.buffers):
            self._full[buffer].init(self._producers)
            self._empty[buffer].init(self._consumers * lang.cluster_size())
        lang.fence_mbarrier_init()

    def advance(self, state: PipelineState) -> PipelineState:
        """Returns the next state."""
        wraps = state.buffer == self.buffers - 1
        return PipelineState(where(wraps, 0, state.buffer + 1), state.phase ^ wraps)

    def skip(self, state: PipelineState, steps: Index) -> PipelineState:
        """Returns the state `steps` further on."""
        wraps, buffer = divmod(state.buffer + steps, self.buffers)
        return PipelineState(lang.cast(buffer, lang.int32), state.phase ^ lang.cast(wraps % 2, lang.int32))

    def acquire(self, state: PipelineState, sleep_ns: int = 0) -> lang.MBarrier:
        """Waits until a buffer is empty, and returns its "full" barrier for the producer to arrive at.

        With `sleep_ns`, the thread sleeps between polls.
        """
        if sleep_ns:
            self._empty[state.buffer].doze(state.phase ^ 1, sleep_ns)
        else:
            self._empty[state.buffer].wait(state.phase ^ 1)
        return self._full[state.buffer]

    def wait(self, state: PipelineState) -> None:
        """Waits until a buffer is full."""
        self._full[state.buffer].wait(state.phase)

    @lang.function
    def release(self, buffer: Index, thread: Index) -> None:
        """Tells each block of the cluster that one consumer has read a buffer. `thread` counts within the consumer."""
        if self.consumer_threads == WARP_SIZE:
            lang.sync_warp()
        if thread < lang.cluster_size():
            self._empty[buffer].arrive(thread if lang.cluster_size() > 1 else None)

    @lang.function
    def discard(self, state: PipelineState, steps: Index, warp: Index, thread: Index) -> PipelineState:
        """Has a warpgroup release its next `steps` buffers unread. `warp` counts from the first consumer warp."""
        for _ in lang.loop(steps, unroll=1):
            self.wait(state)
            lang.sync_named(1 + warp // WARPGROUP_WARPS, WARPGROUP_SIZE)  # A slow warp could otherwise miss a phase.
            self.release(state.buffer, thread % self.consumer_threads)
            state = self.advance(state)
        return state


class Turns:
    """Passes the tensor cores round `consumers` warpgroups, starting with the first, as ping-pong kernels do.

    It is CUTLASS's `OrderedSequenceBarrier`. A single consumer needs no barriers, and never waits.
    """

    def __init__(self, consumers: int) -> None:
        self._consumers = consumers
        if consumers > 1:
            self._barriers, self._taken = lang.mbarriers(consumers), lang.Variable(0)

    def initialize(self) -> None:
        """Sets up the barriers. One thread calls this, and the block then synchronizes."""
        if self._consumers > 1:
            for consumer in range(self._consumers):
                self._barriers[consumer].init(1)

    def take(self, consumer: Index) -> Index:
        """Waits for a consumer's turn, and returns how many turns it has had before."""
        if self._consumers == 1:
            return 0
        taken: Index = self._taken.value
        # The first consumer starts on the phase that a new barrier lets through.
        is_later = consumer if self._consumers == 2 else where(consumer > 0, 1, 0)
        self._barriers[consumer].wait((taken + is_later + 1) % 2)
        self._taken.value = taken + 1
        return taken

    @lang.function
    def give(self, consumer: Index, thread: Index) -> None:
        """Ends a consumer's turn. `thread` counts within its warpgroup."""
        if self._consumers > 1 and thread == 0:
            following = 1 - consumer if self._consumers == 2 else (consumer + 1) % self._consumers
            self._barriers[following].arrive()


def uniform_warp_index() -> lang.Value:
    """Returns the warp's index. The shuffle tells the compiler that it may keep descriptors in uniform registers."""
    return lang.shuffle(lang.warp_index(), 0)


def wait_for_cluster() -> None:
    """Keeps a block alive until the others of its cluster have sent their last arrivals to its barriers."""
    if lang.cluster_size() > 1:
        lang.sync_warp()
        lang.sync_cluster()
