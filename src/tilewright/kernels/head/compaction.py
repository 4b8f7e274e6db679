"""Kernels that list the rows that have a label, and that move rows to and from their places in that list."""

import math
import operator
from typing import Any

from tilewright import lang
from tilewright.kernels.common import ceil_div, divide, pdl_sync, unravel
from tilewright.kernels.reduce.reducers import pairwise
from tilewright.kernels.reduce.row import as_index
from tilewright.lang import Tensor, Value
from tilewright.lang.conversions import working
from tilewright.lang.math import clamp, minimum
from tilewright.lang.parameters import VECTOR_BYTES
from tilewright.lang.values import multiple_of, where
from tilewright.runtime.kernel import kernel

_SCAN_WIDTH = 16  # A block's sums take two rounds, each among this many threads.
THREADS = _SCAN_WIDTH * _SCAN_WIDTH
NO_ROW = -1


@kernel
def list_labelled(
    pdl: lang.Constant[bool],
    target: Tensor,
    ignore_index: Value,
    chunk_rows: Value,
    rows: Tensor,
    places: Tensor,
    classes: Tensor,
    ends: Tensor,
    count: Tensor,
) -> None:
    """Lists the labelled `rows` in order, with their `classes`, and gives each row its place in the list.

    `ends` counts the labelled rows in each chunk of the list, and `count` all of them. Each thread has a run of rows.
    """
    thread, size, threads = lang.global_index(), rows.shape[0], lang.grid_size() * THREADS
    run = ceil_div(size, threads)
    first, first_of_block = minimum(thread * run, size), lang.block_index() * THREADS * run
    own_rows = first, minimum(first + run, size)
    pdl_sync(pdl)

    def label(row: Value) -> Value:
        return as_index(target[unravel(row, target.shape)])

    # Each block counts all the labels for itself, so that none waits for another.
    everywhere = earlier = own = lang.cast(0, lang.int32)
    for row in lang.loop(lang.thread_index(), size, THREADS, unroll=8).known_to_fit():
        everywhere += label(row) != ignore_index
        earlier += (label(row) != ignore_index) & (row < first_of_block)
    for row in lang.loop(*own_rows, unroll=1):
        own += label(row) != ignore_index
    total, place = _scan(everywhere)[1], _scan(earlier)[1] + _scan(own)[0]

    for row in lang.loop(*own_rows, unroll=1):
        found = label(row)
        places[row] = where(found != ignore_index, place, NO_ROW)
        if found != ignore_index:
            rows[place], classes[place] = row, found
            place += 1
        if row >= total:
            rows[row], classes[row] = NO_ROW, 0
    for chunk in lang.loop(thread, ends.shape[0], threads, unroll=1):
        ends[chunk] = clamp(total - chunk * chunk_rows, 0, chunk_rows)
    count.store((), total, mask=thread == 0)


def _scan(x: Value) -> tuple[Value, Value]:
    """Returns the sum of `x` over the block's threads before this one, and over all of them."""
    before, zero = lang.cast(0, x.dtype), lang.cast(0, x.dtype)
    group, member = divide(lang.thread_index(), _SCAN_WIDTH)
    for position, peers in ((member, group), (group, member)):
        values = lang.shared(x.dtype, (_SCAN_WIDTH, _SCAN_WIDTH))
        values[peers, position] = x
        lang.sync_block()
        found = list(values[peers])
        before, x = sum((where(i < position, y, 0) for i, y in enumerate(found)), before), sum(found, zero)
    return before, x


@kernel
def take_rows(pdl: lang.Constant[bool], source: Tensor, index: Tensor, scale: Tensor | None, out: Tensor) -> None:
    """Row `i` of `out` becomes `scale` times row `index[i]` of `source`, or zero for `NO_ROW`.

    The rows of both arrays are counted across all their axes but the last.
    """
    lanes = lanes_of(out)
    lines, threads = out.shape[-1] // lanes, lang.grid_size() * THREADS
    pdl_sync(pdl)
    for number in lang.loop(lang.global_index(), index.shape[0] * lines, threads, unroll=1):
        row, line = divide(number, lines)
        taken = index[row]
        start = *unravel(where(taken == NO_ROW, 0, taken), source.shape[:-1]), line * lanes
        x = source.load(start, lanes, mask=taken != NO_ROW)
        if scale is not None:
            x = where(taken == NO_ROW, 0, x.to(working(x.dtype)) * scale[()])
        out.store((*unravel(row, out.shape[:-1]), line * lanes), x)


@lang.function
def partial_dot(thread: Value, team: int, dtype: Any, *vectors: Tensor) -> Value:
    """Returns the part of the sum of the vectors' product that falls to one thread of a team."""
    lanes = min(map(lanes_of, vectors))
    total = lang.line([0] * lanes, dtype)
    for line in lang.loop(thread, vectors[0].shape[0] // lanes, team, unroll=4).known_to_fit():
        total += pairwise(operator.mul, [x.load(line * lanes, lanes).to(dtype) for x in vectors])
    return pairwise(operator.add, list(total)) if lanes > 1 else total


def lanes_of(x: Tensor) -> int:
    """Returns the length of the longest lines that the rows are known to be made of."""
    return math.gcd(multiple_of(x.shape[-1]), VECTOR_BYTES // x.dtype.itemsize)
