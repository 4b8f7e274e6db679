"""The `k` largest elements of each row in order, and their gradient. The last axis of every array is the row's."""

import operator
from typing import NamedTuple

from tilewright import lang
from tilewright.kernels.common import divide, pdl_sync, unravel
from tilewright.kernels.reduce.reducers import pairwise, warp_reduce
from tilewright.kernels.select.configs import SelectConfig
from tilewright.kernels.select.keys import key_dtype, key_of
from tilewright.kernels.select.row import SpannedRow, kth_bound, least_of_groups
from tilewright.kernels.select.search import Histogram, threshold
from tilewright.kernels.select.sorting import Sorter
from tilewright.kernels.select.team import Team
from tilewright.lang import Tensor, Value
from tilewright.lang.math import maximum, minimum
from tilewright.lang.trace import current
from tilewright.lang.values import where
from tilewright.runtime.kernel import kernel

_TAKEN = lang.int32.largest
_TIE = 1 << 16  # One sum counts a step's greater elements in its low half, and its ties in its high half.


class ShortRows(NamedTuple):
    """`threads` lanes of a warp share a row, and each has `elements` of it in registers."""

    threads: int
    elements: int


@kernel
def largest_of_short_rows(
    pdl: lang.Constant[bool], config: ShortRows, x: Tensor, values: Tensor, indices: Tensor
) -> None:
    """Takes the largest element that is left, `k` times."""
    number, thread = divide(lang.global_index(), config.threads)
    index, size = unravel(number, x.shape[:-1]), lang.cast(x.shape[-1], lang.int32)
    exists, thread = index[0] < x.shape[0], lang.cast(thread, lang.int32)
    pdl_sync(pdl)
    own = [thread + i * config.threads for i in range(config.elements)]
    loaded = [x.load((*index, i), mask=exists & (i < size)) for i in own]
    keys = tuple([where(i < size, key_of(y), 0) for i, y in zip(own, loaded, strict=True)])
    positions = tuple(own)  # One past the end has the least key, and loses the tie with any element.
    for slot in lang.loop(values.shape[-1], unroll=1):
        best = warp_reduce(maximum, pairwise(maximum, keys), config.threads)
        tied = [where(key == best, i, _TAKEN) for key, i in zip(keys, positions, strict=True)]
        winner = warp_reduce(minimum, pairwise(minimum, tied), config.threads)
        keys = tuple([where(i == winner, 0, key) for key, i in zip(keys, positions, strict=True)])
        positions = tuple([where(i == winner, _TAKEN, i) for i in positions])
        indices.store((*index, slot), winner, mask=exists & (slot % config.threads == thread))

    # A thread reads back only the positions that it stored.
    if exists:
        for slot in lang.loop(thread, values.shape[-1], config.threads, unroll=1):
            values[(*index, slot)] = x[(*index, indices[(*index, slot)].to(lang.int32))]


@kernel
def largest_of_rows(pdl: lang.Constant[bool], config: SelectConfig, x: Tensor, values: Tensor, indices: Tensor) -> None:
    """Finds the `k`-th largest key, lists the positions from there up, and sorts only those."""
    team, index, dtype = Team(config), unravel(lang.cluster_index(), x.shape[:-1]), key_dtype(x.dtype)
    row, histogram = SpannedRow(team, x[index], key_of, lang.cast(0, dtype)), Histogram(team, config.cluster)
    k, current().resident_blocks = lang.cast(values.shape[-1], lang.int32), config.blocks_per_sm
    pdl_sync(pdl)
    least, most = row.read(dtype.largest)
    own = team.in_warp(maximum, most), team.in_warp(minimum, least), least_of_groups(team, most, k)
    maxima, minima, bounds = team.exchange(*own)
    low, high = kth_bound(team, bounds, k, team.in_team(minimum, minima)), team.in_team(maximum, maxima)
    _list_positions(
        row, threshold(histogram, row, lambda key: key, None, k.to(lang.uint32), low, high), k, indices[index]
    )
    Sorter(team, x[index], values[index], indices[index]).sort()


@lang.function
def _list_positions(row: SpannedRow, floor: Value, k: Value, indices: Tensor) -> None:
    """Lists the keys above `floor`, and then as many of the first ones that equal it as make `k`."""
    team, greater, tied = row.team, lang.cast(0, lang.int32), lang.cast(0, lang.int32)
    for step in row.steps():
        keys = row.line(step)
        greater += pairwise(operator.add, list((keys > floor).to(lang.int32)))
        tied += pairwise(operator.add, list((keys == floor).to(lang.int32)))
    own = team.in_warp(operator.add, greater), team.in_warp(operator.add, tied)
    of_greater, of_tied = team.exchange(*own)
    greater, tied = team.before_member(of_greater), team.in_team(operator.add, of_greater) + team.before_member(of_tied)
    if (own[0] > 0) | ((own[1] > 0) & (tied < k)):
        for step in row.steps(unroll=1):
            keys = row.line(step)
            if team.any_in_warp(pairwise(maximum, list(keys)) >= floor):
                sums, total = team.sums_before(list(where(keys == floor, _TIE, (keys > floor).to(lang.int32))))
                for i, (key, before) in enumerate(zip(keys, sums, strict=True)):
                    slot = where(key == floor, tied + before // _TIE, greater + before % _TIE)
                    indices.store(slot, row.position(step) + i, mask=(key >= floor) & (slot < k))
                greater, tied = greater + total % _TIE, tied + total // _TIE


@kernel
def scatter_rows(pdl: lang.Constant[bool], source: Tensor, indices: Tensor, out: Tensor) -> None:
    """Stores each element of `source` in its row of `out`, at the position that `indices` has for it."""
    *index, slot = unravel(lang.global_index(), source.shape)
    pdl_sync(pdl)
    if index[0] < source.shape[0]:
        out[(*index, indices[(*index, slot)].to(lang.int32))] = source[(*index, slot)]
