"""Kernels that list the rows that have a label, and that move rows to and from their places in that list."""

import math

from tilewright import lang
from tilewright.kernels.common import ceil_div, divide, unravel
from tilewright.kernels.reduce.row import as_index
from tilewright.lang import Tensor, Value
from tilewright.lang.conversions import working
from tilewright.lang.math import clamp, minimum
from tilewright.lang.parameters import VECTOR_BYTES
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import multiple_of, where
from tilewright.runtime.kernel import kernel

THREADS, LISTING_THREADS = 256, WARP_SIZE * WARP_SIZE
NO_ROW = -1


@kernel
def list_labelled(
    target: Tensor,
    ignore_index: Value,
    chunk_rows: Value,
    rows: Tensor,
    places: Tensor,
    classes: Tensor,
    ends: Tensor,
    count: Tensor,
) -> None:
    """One block lists the labelled `rows` in order, with their `classes`, and gives each row its place in the list.

    `ends` counts the labelled rows in each chunk of the list, and `count` all of them.
    """
    thread, size = lang.thread_index(), rows.shape[0]
    run = ceil_div(size, LISTING_THREADS)
    first = minimum(thread * run, size)
    last = minimum(first + run, size)

    # Each thread counts the labels in its own run of rows, and then adds up the counts of the threads before it.
    own = lang.cast(0, lang.int32)
    for row in lang.loop(first, last, unroll=8):
        own += as_index(target[unravel(row, target.shape)]) != ignore_index
    warp, lane = divide(thread, WARP_SIZE)
    by_thread, by_warp = lang.shared(lang.int32, (WARP_SIZE, WARP_SIZE)), lang.shared(lang.int32, WARP_SIZE)
    by_thread[warp, lane] = own
    lang.sync_block()
    in_warp, of_warp = _sums(by_thread[warp], lane)
    by_warp.store(warp, of_warp, mask=lane == 0)
    lang.sync_block()
    before_warp, total = _sums(by_warp, warp)
    place = before_warp + in_warp

    for row in lang.loop(first, last, unroll=8):
        label = as_index(target[unravel(row, target.shape)])
        places[row] = where(label != ignore_index, place, NO_ROW)
        if label != ignore_index:
            rows[place], classes[place] = row, label
            place += 1
    for unused in lang.loop(total + thread, size, LISTING_THREADS, unroll=1):
        rows[unused], classes[unused] = NO_ROW, 0
    for chunk in lang.loop(thread, ends.shape[0], LISTING_THREADS, unroll=1):
        ends[chunk] = clamp(total - chunk * chunk_rows, 0, chunk_rows)
    count.store((), total, mask=thread == 0)


def _sums(counts: Tensor, position: Value) -> tuple[Value, Value]:
    """Returns the sum of the counts before a position, and of them all."""
    before = total = lang.cast(0, lang.int32)
    for i, x in enumerate(counts):
        before, total = before + where(i < position, x, 0), total + x
    return before, total


@kernel
def take_rows(source: Tensor, index: Tensor, scale: Tensor | None, out: Tensor) -> None:
    """Row `i` of `out` becomes `scale` times row `index[i]` of `source`, or zero for `NO_ROW`.

    The rows of both arrays are counted across all their axes but the last.
    """
    width = out.shape[-1]
    lanes = math.gcd(multiple_of(width), VECTOR_BYTES // out.dtype.itemsize)
    lines, threads = width // lanes, lang.grid_size() * THREADS
    for number in lang.loop(lang.global_index(), index.shape[0] * lines, threads, unroll=1):
        row, line = divide(number, lines)
        taken = index[row]
        start = *unravel(where(taken == NO_ROW, 0, taken), source.shape[:-1]), line * lanes
        x = source.load(start, lanes, mask=taken != NO_ROW)
        if scale is not None:
            x = where(taken == NO_ROW, 0, x.to(working(x.dtype)) * scale[()])
        out.store((*unravel(row, out.shape[:-1]), line * lanes), x)
