"""Kernels that list the rows that have a label, and that move rows to and from their places in that list."""

import math

from tilewright import lang
from tilewright.kernels.common import ceil_div, divide, unravel
from tilewright.kernels.reduce.row import as_index
from tilewright.lang import Tensor, Value
from tilewright.lang.conversions import working
from tilewright.lang.math import clamp, minimum
from tilewright.lang.parameters import VECTOR_BYTES
from tilewright.lang.values import multiple_of, where
from tilewright.runtime.kernel import kernel

THREADS = 256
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
    run = ceil_div(size, THREADS)
    first = minimum(thread * run, size)
    last = minimum(first + run, size)

    # Each thread counts the labels in its own run of rows, and then adds up the counts of the threads before it.
    counts, own = lang.shared(lang.int32, THREADS), lang.cast(0, lang.int32)
    for row in lang.loop(first, last, unroll=8):
        own += as_index(target[unravel(row, target.shape)]) != ignore_index
    counts[thread] = own
    lang.sync_block()
    place = total = lang.cast(0, lang.int32)
    for other in lang.loop(THREADS, unroll=8):
        place += where(other < thread, counts[other], 0)
        total += counts[other]

    for row in lang.loop(first, last, unroll=8):
        label = as_index(target[unravel(row, target.shape)])
        places[row] = where(label != ignore_index, place, NO_ROW)
        if label != ignore_index:
            rows[place], classes[place] = row, label
            place += 1
    for unused in lang.loop(total + thread, size, THREADS, unroll=1):
        rows[unused], classes[unused] = NO_ROW, 0
    for chunk in lang.loop(thread, ends.shape[0], THREADS, unroll=1):
        ends[chunk] = clamp(total - chunk * chunk_rows, 0, chunk_rows)
    count.store((), total, mask=thread == 0)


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
