"""Groups of rows whose ends lie in device memory, and the search for a tile's group."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.kernels.common import ceil_div
from tilewright.lang.math import maximum
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index, where

_RUNS = WARP_SIZE
_SEARCH = (8, 4), (1, 8)  # Each round has a step and a width. Its loads do not wait for one another.


class Group(NamedTuple):
    """A group's number and rows, and how many tiles the groups before it have."""

    number: Index
    start: Index
    end: Index
    before: Index


class Groups:
    """Reads `ends` as rows up to `rows`. An end below an earlier one counts as that one, so groups share no row.

    The groups are cut into 32 runs, and a table in shared memory has each run's first row and first tile.
    `tiles(size)` counts a group's tiles.
    """

    def __init__(self, ends: lang.Tensor, rows: Index, tiles: Callable[[Index], Index]) -> None:
        self._ends, self._rows, self._tiles = ends, rows, tiles
        self._count = lang.cast(ends.shape[0], lang.int32)
        self._length = ceil_div(self._count, _RUNS)
        self._starts, self._before = (lang.shared(lang.int32, _RUNS + 1) for _ in range(2))

    @property
    def tiles(self) -> Index:
        """The number of tiles in all the groups."""
        count: Index = self._before[_RUNS]
        return count

    @lang.function
    def survey(self, writes: Any) -> Index:
        """Gives the last end. Whole warps call it, and the one that `writes`, or the one thread, fills the table."""
        if lang.block_size() % WARP_SIZE:
            start = before = lang.cast(0, lang.int32)
            for run in lang.loop(_RUNS, unroll=1):
                self._note(run, start, before, writes)
                start, before = self._through(run, start, before)
            self._note(_RUNS, start, before, writes)
            return start
        lane, zero = lang.lane_index(), lang.cast(0, lang.int32)
        end = _prefix_scan(maximum, self._through(lane, zero, zero)[0])
        start = where(lane > 0, lang.shuffle_up(end, 1), 0)
        tiles = self._through(lane, start, zero)[1]
        after = _prefix_scan(operator.add, tiles)
        self._note(lane, start, after - tiles, writes)
        self._note(_RUNS, end, after, writes & (lane == _RUNS - 1))
        return lang.shuffle(end, _RUNS - 1)

    @lang.function
    def find(self, tile: Index) -> Group:
        """Returns the group of one of the `tiles`."""
        run: Index = 0
        for step, width in _SEARCH:
            run += step * sum([self._before[run + step * i] <= tile for i in range(1, width)])
        number, start, before = run * self._length, self._starts[run], self._before[run]
        end = self._end(number, start)
        # The first bound holds whatever another kernel writes to the ends meanwhile.
        while number + 1 < self._count and before + self._tiles(end - start) <= tile:
            number, start, before = number + 1, end, before + self._tiles(end - start)
            end = self._end(number, start)
        return Group(number, start, end, before)

    @lang.function
    def _through(self, run: Index, start: Any, tiles: Any) -> tuple[Any, Any]:
        """Returns the row and the count of tiles at the end of a run, given those at its start."""
        first = run * self._length
        for number in lang.loop(first, min(first + self._length, self._count), unroll=4):
            end = self._end(number, start)
            start, tiles = end, tiles + self._tiles(end - start)
        return start, tiles

    def _end(self, number: Index, start: Index) -> Any:
        end = self._ends[number]
        return lang.cast(where(end < start, start, where(end < self._rows, end, self._rows)), lang.int32)

    def _note(self, run: Index, start: Index, before: Index, writes: Any) -> None:
        self._starts.store(run, start, mask=writes)
        self._before.store(run, before, mask=writes)


@lang.function
def _prefix_scan(join: Callable[[Any, Any], Any], x: lang.Value) -> lang.Value:
    """Joins each lane's value with those of the lanes below it."""
    for distance in (1, 2, 4, 8, 16):
        x = where(lang.lane_index() >= distance, join(x, lang.shuffle_up(x, distance)), x)
    return x
