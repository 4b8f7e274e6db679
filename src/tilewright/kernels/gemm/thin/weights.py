"""Streams a block's share of the weights through a ring in shared memory.

A *slab* is eight rows of the weights, which make eight columns of the result or, under a gate, of one of its halves.
The blocks take the result's columns in turn, eight at a time. A block works on a *group* of slabs at once, and goes
along K in *chunks*. One slab's chunk fills one buffer of the ring, and each of the eight warps copies one of its rows.
"""

import copy
from collections.abc import Sequence
from typing import Any

from tilewright import lang
from tilewright.kernels.common import ceil_div, divide, pinned
from tilewright.lang.tensor import at_address
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index, where

SLAB_ROWS = WARPS = 8
THREADS = WARPS * WARP_SIZE
LINE = 8  # A thread loads this many elements at once.
QUAD = 4  # This many lanes share a row of an MMA's operand.
PADDING = QUAD * LINE  # With it the two rows that a quarter of a warp reads lie in different banks.


def slab_bytes(chunk: int) -> int:
    """Returns the size of a buffer."""
    return SLAB_ROWS * (chunk + PADDING) * 2


def multiply(x: Sequence[lang.Value], weights: Sequence[lang.Value]) -> list[Any]:
    """Returns the products of a warp's lines of eight rows of each operand.

    A thread gets those of its own row of `x` with rows 2 q and 2 q + 1 of `weights`, where q is its place in the quad.
    A line of `x` is the MMA's A as it lies: its even words are the upper rows, and its odd words the lower.
    """
    even, odd = lang.registers(lang.float32, 4, 0), lang.registers(lang.float32, 4, 0)
    for a, b in zip(x, weights, strict=True):
        words = list(b.bitcast(lang.uint32))
        lang.mma(even, list(a.bitcast(lang.uint32)), words[0::2], a.dtype)
        lang.mma(odd, list(a.bitcast(lang.uint32)), words[1::2], a.dtype)
    return [even[0] + odd[2], even[1] + odd[3]]


def line_starts(warp: Index, chunk: int) -> list[Any]:
    """Returns where a thread's lines lie in a chunk of either operand.

    An MMA does not mind the order of K if both operands have the same, so a thread takes whole lines.
    """
    first = warp * (chunk // WARPS) + lang.lane_index() % QUAD * LINE
    return [first + offset for offset in range(0, chunk // WARPS, QUAD * LINE)]


class Share:
    """The block's part of the `weights`, whose stack makes `columns` results from `width` rows each."""

    def __init__(self, weights: Sequence[lang.Tensor], columns: Index, width: int, group: int, chunk: int) -> None:
        self.weights, self.columns, self.width, self.group, self.chunk = weights, columns, width, group, chunk
        self.k: Any = weights[0].shape[1]
        self.dtype = weights[0].dtype
        later = ceil_div(columns, SLAB_ROWS) - lang.block_index() - 1
        self.slabs = (divide(later, lang.grid_size())[0] + 1) * width
        self.steps = self.slabs * ceil_div(self.k, chunk)

    def first_column(self, slab: Index) -> Any:
        """Returns the first of a slab's columns of the result."""
        return (lang.block_index() + slab // self.width * lang.grid_size()) * SLAB_ROWS

    @lang.function
    def row(self, slab: Index, warp: Index) -> lang.Tensor:
        """Returns a warp's row of a slab. The last row stands in for those past the end."""
        row = min(self.first_column(slab) + warp, self.columns - 1) + slab % self.width * self.columns
        address = self.weights[0][row].address_to_read()
        for before, weight in zip(self.weights, self.weights[1:], strict=False):
            row -= before.shape[0]
            address = where(row >= 0, weight[row].address_to_read(), address)
        return at_address(address, self.dtype, self.k, 16)


class Cursor:
    """Goes through a share in the order of its use."""

    def __init__(self, share: Share, warp: Index) -> None:
        self._share, self._warp = share, warp
        self._state = [lang.Variable(lang.cast(0, share.slabs.dtype)) for _ in range(3)]

    def forked(self) -> "Cursor":
        """Returns a cursor that goes on from here by itself."""
        fork = copy.copy(self)
        fork._state = [lang.Variable(x.value) for x in self._state]
        return fork

    def has_more(self) -> Any:
        return self._state[0].value < self._share.slabs

    @lang.function
    def take(self) -> tuple[lang.Tensor, Any]:
        """Returns the first element and the bytes of the warp's next copy."""
        share, (first, slab, k) = self._share, (x.value for x in self._state)
        source, nbytes = share.row(slab, self._warp).at(k), min(share.k - k, share.chunk) * share.dtype.itemsize
        ends_chunk = slab + 1 == min(first + share.group, share.slabs)
        ends_group = ends_chunk & (k + share.chunk >= share.k)
        first = where(ends_group, slab + 1, first)
        state = first, where(ends_chunk, first, slab + 1), where(ends_group, 0, where(ends_chunk, k + share.chunk, k))
        for variable, value in zip(self._state, state, strict=True):
            variable.value = value
        return source, nbytes

    @lang.function
    def prefetch(self, steps: Index) -> None:
        """Asks for the next `steps` copies to be brought into the L2 cache, and stays where it is."""
        fork = self.forked()
        for _ in lang.loop(steps, unroll=1):
            if not fork.has_more():
                break
            source, nbytes = fork.take()
            if lang.elect_one():
                lang.bulk_prefetch(source, nbytes)


class Ring:
    """Every warp is both producer and consumer, so the block's own barrier says when a buffer is empty."""

    def __init__(self, share: Share, warp: Index, stages: int, evict_first: bool) -> None:
        self.cursor, self._share, self._warp = Cursor(share, warp), share, warp
        self._stages, self._evict_first = stages, evict_first
        self._buffers = lang.shared(share.dtype, (stages, SLAB_ROWS, share.chunk + PADDING), alignment=128)
        self._full, self._buffer, self._phase = lang.mbarriers(stages), lang.Variable(0), lang.Variable(0)

    @lang.function
    def initialize(self) -> None:
        """Sets up the barriers, and fills the rows' padding with zeros, which `offsets` points to past the end of K."""
        rows, zeros = self._buffers.reshape(self._stages * SLAB_ROWS, self._share.chunk + PADDING), [0] * LINE
        for first in range(0, len(rows), THREADS):
            row = first + lang.thread_index()
            rows.store((row, self._share.chunk), lang.line(zeros, rows.dtype), mask=row < len(rows))
        if lang.thread_index() < self._stages:
            self._full[lang.thread_index()].init(WARPS)
            lang.fence_mbarrier_init()
        lang.sync_block()

    @lang.function
    def fill(self) -> None:
        """Starts the first copy into each buffer."""
        for buffer in lang.loop(min(self._stages, self._share.steps), unroll=1):
            self._load(buffer)

    def offsets(self, k: Index) -> list[Any]:
        """Returns where the thread's lines of the chunk at `k` lie in a buffer."""
        share, row = self._share, lang.lane_index() // QUAD * (self._share.chunk + PADDING)
        starts = line_starts(self._warp, share.chunk)
        return [pinned(row + where(start < share.k - k, start, share.chunk)) for start in starts]

    def read(self, offsets: Sequence[Any]) -> list[lang.Value]:
        """Waits for the next buffer, and returns the lines at those offsets."""
        buffer = self._buffer.value
        self._full[buffer].wait(self._phase.value)
        return [self._buffers[buffer].aligned(offset, LINE).load(0, LINE) for offset in offsets]

    @lang.function
    def release(self) -> None:
        """Fills the buffer that has been read again, and goes on to the next."""
        buffer = self._buffer.value
        if self.cursor.has_more():
            lang.sync_block()
            self._load(buffer)
        wraps = buffer == self._stages - 1
        self._buffer.value, self._phase.value = where(wraps, 0, buffer + 1), self._phase.value ^ wraps

    @lang.function
    def _load(self, buffer: Index) -> None:
        source, nbytes = self.cursor.take()
        if lang.elect_one():
            self._full[buffer].arrive_expecting(nbytes)
            destination = self._buffers[buffer, self._warp]
            lang.bulk_load(destination, source, nbytes, self._full[buffer], evict_first=self._evict_first)


@lang.function
def prefetch_slabs(weight: lang.Tensor, start: Index, nbytes: Index, warp: Index) -> None:
    """Has the grid bring the same `nbytes` of each slab of a contiguous weight into the L2 cache.

    The kernel that reads it then finds the same share of every step there, and keeps DRAM busy with the rest.
    """
    if nbytes > 0:
        first, step = lang.block_index() + warp * lang.grid_size(), WARPS * lang.grid_size()
        for slab in lang.loop(first, weight.shape[0] // SLAB_ROWS, step, unroll=1):
            rows = at_address(weight[slab * SLAB_ROWS].address_to_read(), lang.uint8, start + nbytes, 16)
            if lang.elect_one():
                lang.bulk_prefetch(rows.at(start), nbytes)
