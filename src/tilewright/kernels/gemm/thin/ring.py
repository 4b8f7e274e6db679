"""The ring of buffers through which a producer warp streams a block's share of the weights to eight consumer warps.

A *slab* is eight rows of an operand. One of the weights makes eight columns of the result or, under a gate, of one of
its halves. A block works on a *group* of slabs at once, and goes along K in *chunks*. A *step* is one slab's chunk,
which is one TMA box and fills one buffer. If x goes through the ring too, its slabs come first in each chunk.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.arrays.view import View
from tilewright.kernels.common import ceil_div, divide
from tilewright.kernels.tile.pipeline import Pipeline, PipelineState
from tilewright.lang.hopper.copies import tma_prefetch
from tilewright.lang.tensor import at_address
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index, where
from tilewright.runtime.specs import Mapped
from tilewright.tma.spec import MapSpec

SLAB_ROWS = WARPS = 8
CONSUMERS = WARPS * WARP_SIZE
THREADS = CONSUMERS + WARP_SIZE
LINE = 8  # This many elements are 16 bytes, and a row of one of ldmatrix's matrices.
PANEL = 64  # This many are as wide as the swizzle.
CHUNK = 1024
DEPTH = CHUNK // WARPS  # A warp takes this much of each chunk.
STEP_BYTES = SLAB_ROWS * CHUNK * 2


def mapped(matrix: View) -> Mapped:
    """Returns a matrix as a tensor map of (panels, rows, `PANEL`), whose box is a step."""
    (rows, k), pitch = matrix.shape, matrix.strides[0]
    panels = matrix.restrided((k // PANEL, rows, PANEL), (PANEL, pitch if rows > 1 else k, 1))
    return Mapped(panels, MapSpec(matrix.dtype, 3, (CHUNK // PANEL, SLAB_ROWS, PANEL), "128B", "128B"))


def count_steps(slabs: Index, k: Index, group: int, x_slabs: int) -> Any:
    """Returns the steps of a block that has so many slabs of the weights."""
    return (slabs + x_slabs * ceil_div(slabs, group)) * ceil_div(k, CHUNK)


def sync_consumers() -> None:
    lang.sync_named(1, CONSUMERS)


class Share:
    """The block's run of the result's `columns`, each of which takes `width` rows of the weights."""

    @lang.function
    def __init__(self, columns: Index, k: Any, width: int, group: int, x_slabs: int) -> None:
        self.columns, self.k, self.width, self.group, self.x_slabs = columns, k, width, group, x_slabs
        least, longer = divide(ceil_div(columns, SLAB_ROWS), lang.grid_size())
        self._first = lang.block_index() * least + min(lang.block_index(), longer)
        self.slabs = (least + (lang.block_index() < longer)) * width
        self.steps = count_steps(self.slabs, k, group, x_slabs)

    def first_column(self, slab: Index) -> Any:
        """Returns the first of a slab's columns of the result."""
        return (self._first + slab // self.width) * SLAB_ROWS


class Ring:
    """The buffers, and the consumers' side of them."""

    def __init__(self, dtype: DType, stages: int, warp: Index) -> None:
        self.buffers = lang.shared(dtype, (stages, SLAB_ROWS * CHUNK), alignment=1024)
        self.pipeline = Pipeline(stages, 1, WARPS, WARP_SIZE)
        self._state, self._warp = (lang.Variable(0), lang.Variable(0)), warp

    def take(self) -> Index:
        """Waits for the next buffer, and returns its number."""
        state = PipelineState(*(x.value for x in self._state))
        self.pipeline.wait(state)
        for variable, value in zip(self._state, self.pipeline.advance(state), strict=True):
            variable.value = value
        return state.buffer

    def fragments(self, buffer: Index, lines: int) -> list[tuple[lang.Value, ...]]:
        """Loads the warp's part of a chunk, four matrices at a time, which together cover `lines` lines of K.

        With two lines, a lane's `buffer` is that of its matrix, and each line serves two matrices.
        """
        lane, found = lang.lane_index(), []
        row, own = lane % SLAB_ROWS, lane // (WARP_SIZE // lines)
        for k in range(0, DEPTH, lines * LINE):
            panel, line = self._warp * (DEPTH // PANEL) + k // PANEL, k % PANEL // LINE + own
            found.append(
                lang.ldmatrix(self.buffers.at(buffer, (panel * SLAB_ROWS + row) * PANEL + (line ^ row) * LINE))
            )
        return found

    def release(self, *buffers: Index) -> None:
        """Without the fence, a refill can land while an ldmatrix still queues behind another kernel's loads."""
        lang.fence_proxy_async()
        for buffer in buffers:
            self.pipeline.release(buffer, lang.lane_index())


class Pace(NamedTuple):
    """When the producer does what. Deep queues gain no bandwidth, and delay all that else waits for memory."""

    window: Any  # At most this many steps are in flight.
    launch_lead: Any  # The next kernel may start this many steps before the end.
    ahead: Any  # Before the wait, this many steps beyond those that are loaded are asked into the L2 cache.
    gap: Any  # This many cycles pass between two prefetches.


class Producer:
    """One thread. With `constant_weights` it fills the ring while the previous kernel is still running."""

    def __init__(
        self,
        ring: Ring,
        share: Share,
        x: Sequence[lang.TensorMap],
        weights: Sequence[lang.TensorMap],
        pace: Pace,
        constant_weights: bool,
    ) -> None:
        self._ring, self._share, self._x, self._weights, self._pace = ring, share, x, weights, pace
        self._pipeline, self._stages, self._constant = ring.pipeline, ring.pipeline.buffers, constant_weights

    @lang.function
    def run(self, following: Sequence[Any]) -> None:
        share, pace, stages, pipeline = self._share, self._pace, self._stages, self._pipeline
        for tensor_map in (*self._weights, *self._x):
            lang.tma_prefetch_map(tensor_map)

        # Before the wait. A prefetch cannot see stale data.
        cursor = _Cursor(0, -share.x_slabs, 0)
        loaded: Any = 0  # It has a bit for each buffer.
        for step in lang.loop(min(share.steps, stages * self._constant + pace.ahead), unroll=1):
            if cursor.slab >= cursor.first:
                if self._constant and step < stages:
                    if step >= pace.window and loaded >> (step - pace.window) & 1:
                        pipeline.wait(PipelineState(step - pace.window, 0))
                    self._load(PipelineState(step, 0), *self._box(cursor), True)
                    loaded |= 1 << step
                else:
                    _pause(pace.gap)
                    tma_prefetch(*self._box(cursor))
            cursor = self._advance(cursor)
        if self._x or not self._constant:
            lang.wait_for_previous_kernel()

        cursor, state, landed = _Cursor(0, -share.x_slabs, 0), PipelineState(), PipelineState()
        for step in lang.loop(share.steps, unroll=1):
            if self._x and cursor.slab < cursor.first:
                row = (cursor.slab - cursor.first + share.x_slabs) * SLAB_ROWS
                self._load(state, self._x[0], (cursor.k // PANEL, row, 0), False)
            elif not self._constant or step >= stages:
                tensor_map, corner = self._box(cursor)
                if step >= pace.window:
                    pipeline.wait(landed)
                self._load(state, tensor_map, corner, True)
            if step == max(share.steps - pace.launch_lead + pace.window, stages):  # The consumers have waited by now.
                lang.allow_next_kernel()
            if step >= pace.window:
                landed = pipeline.advance(landed)
            cursor, state = self._advance(cursor), pipeline.advance(state)

        if following:
            self._prefetch(following[0], *(x.to(lang.int32) for x in following[1:]))

    @lang.function
    def _advance(self, cursor: "_Cursor") -> "_Cursor":
        share, (first, slab, k) = self._share, (cursor.first, cursor.slab + 1, cursor.k)
        ends_chunk = slab == min(first + share.group, share.slabs)
        ends_group = ends_chunk & (k + CHUNK >= share.k)
        first, k = where(ends_group, slab, first), where(ends_group, 0, where(ends_chunk, k + CHUNK, k))
        return _Cursor(first, where(ends_chunk, first - share.x_slabs, slab), k)

    def _box(self, cursor: "_Cursor") -> tuple[lang.TensorMap, tuple[Index, ...]]:
        share, weights = self._share, self._weights
        row = rest = share.first_column(cursor.slab) + cursor.slab % share.width * share.columns
        address = weights[0]._address
        for before, weight in itertools.pairwise(weights):
            rest -= before.shape[1]
            address, row = where(rest >= 0, weight._address, address), where(rest >= 0, rest, row)
        return dataclasses.replace(weights[0], _address=address), (cursor.k // PANEL, row, 0)

    def _load(self, state: PipelineState, source: lang.TensorMap, corner: Sequence[Index], evict_first: bool) -> None:
        full = self._pipeline.acquire(state)
        full.arrive_expecting(source.transfer_bytes)
        lang.tma_load(self._ring.buffers[state.buffer], source, corner, full, evict_first=evict_first)

    @lang.function
    def _prefetch(self, weight: lang.Tensor, pitch: Any, stop: Any) -> None:
        """Asks for the first `stop` bytes of the block's part of a later kernel's weight."""
        part = at_address(weight.address_to_read() + (lang.block_index() * pitch).to(lang.uint64), lang.uint8, stop, 16)
        for offset in lang.loop(0, stop, STEP_BYTES, unroll=1):
            _pause(self._pace.gap)
            lang.bulk_prefetch(part.at(offset), min(stop - offset, STEP_BYTES))


class _Cursor(NamedTuple):
    """A step. The slabs of x have the numbers just below `first`, which is the first slab of the group."""

    first: Index
    slab: Index
    k: Index


def _pause(cycles: lang.Value) -> None:
    start, since = "mov.u32 start, %%clock;", "mov.u32 now, %%clock; sub.s32 now, now, start;"
    loop = f"AGAIN: {since} setp.lt.s32 p, now, %0; @p bra AGAIN;"
    lang.ptx(f"{{.reg .b32 start, now; .reg .pred p; {start} {loop}}}", cycles, host=lambda _: None)
