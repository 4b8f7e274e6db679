"""A row as a team reads it, pass after pass."""

from collections.abc import Callable, Iterable
from typing import Any

from tilewright import lang
from tilewright.kernels.common import ceil_div
from tilewright.kernels.reduce.reducers import Values, pairwise
from tilewright.kernels.select.team import Team
from tilewright.lang import Tensor, Value
from tilewright.lang.math import maximum, minimum
from tilewright.lang.values import multiple_of, where

_MOST_IN_FLIGHT = 5  # A thread starts to load this many lines before it needs the first.


class SpannedRow:
    """Each member has a contiguous span of the vector `x`, so the members' order is that of the elements.

    The team sees the elements after `convert`, and `lowest` past the end. A thread reads back only what it has held.
    """

    def __init__(self, team: Team, x: Tensor, convert: Callable[[Value], Value], lowest: Value) -> None:
        config = team.config
        self.team, self._x, self._convert, self._lowest = team, x, convert, lowest
        self.size = lang.cast(x.shape[0], lang.int32)
        self.step_count = ceil_div(self.size, config.elements_per_step)
        self._start = (team.member * self.step_count * config.warp_size + team.lane) * config.lanes
        self._at_once = config.vector if multiple_of(x.shape[0]) % config.vector == 0 else 1
        shape = config.held, config.lanes // config.vector, config.threads, config.vector
        self._held = lang.shared(lowest.dtype, shape) if config.held else None

    def steps(self, unroll: int = 1) -> Iterable[Value]:
        return lang.loop(self.step_count, unroll=unroll if self.team.config.threads > 1 else 1).known_to_fit()

    def position(self, step: Any) -> Any:
        """Returns the position of the first lane of the thread's line."""
        return self._start + step * (self.team.config.warp_size * self.team.config.lanes)

    def line(self, step: Value) -> Value:
        if self._held is None:
            return self._joined(self._load(step))
        parts = range(self.team.config.lanes // (vector := self.team.config.vector))
        return lang.line([x for part in parts for x in self._held.load((step, part, self.team.thread, 0), vector)])

    def element(self, step: Value, lane: Value) -> Any:
        """Reads one lane of a line, which must lie inside the row."""
        if self._held is None:
            return self._convert(self._x[self.position(step) + lane])
        return self._held[step, lane // (vector := self.team.config.vector), self.team.thread, lane % vector]

    @lang.function
    def read(self, highest: float) -> tuple[Value, Value]:
        """Makes the first pass, which holds the row if there is room. Returns the extremes of the thread's elements."""
        config, least, most = self.team.config, lang.cast(highest, self._lowest.dtype), self._lowest
        count = 1 if config.threads == 1 else config.held if 0 < config.held <= _MOST_IN_FLIGHT else 4
        for first in [0] if count == config.held else lang.loop(0, self.step_count, count, unroll=1).known_to_fit():
            for i, parts in enumerate([self._load(first + i) for i in range(count)]):
                if first + i < self.step_count:
                    lanes = list(self._joined(parts))
                    self._hold(first + i, lanes)
                    most = maximum(most, pairwise(maximum, lanes))
                    lows = [where(inside, pairwise(minimum, list(self._convert(x))), highest) for x, inside in parts]
                    least = minimum(least, pairwise(minimum, lows))
        return least, most

    def _load(self, step: Any) -> list[tuple[Value, Value]]:
        """Returns the parts of a line, each with whether it lies inside the row."""
        starts = [self.position(step) + i for i in range(0, self.team.config.lanes, self._at_once)]
        masks = [(step < self.step_count) & (start < self.size) for start in starts]
        return [(self._x.load(x, self._at_once, mask=mask), mask) for x, mask in zip(starts, masks, strict=True)]

    def _joined(self, parts: list[tuple[Value, Value]]) -> Value:
        return lang.line([y for x, inside in parts for y in where(inside, self._convert(x), self._lowest)])

    def _hold(self, step: Any, lanes: list[Value]) -> None:
        if self._held is not None:
            for part, first in enumerate(range(0, len(lanes), vector := self.team.config.vector)):
                self._held.store((step, part, self.team.thread, 0), lang.line(lanes[first : first + vector]))


def least_of_groups(team: Team, most: Value, k: Value) -> Value:
    """Sorts a block's threads into `k` groups or more, and returns the least of this warp's groups' maxima.

    The least of all a block's groups has `k` elements at or above it, so `kth_bound` makes a lower bound of these.
    """
    for power in range(team.config.warp_size.bit_length() - 1):
        other = lang.shuffle_xor(most, 1 << power)
        most = where(k <= team.config.threads >> power + 1, maximum(most, other), minimum(most, other))
    return most


def kth_bound(team: Team, exchanged: Values, k: Value, least: Value) -> Any:
    """Returns a value that is not above the row's `k`-th largest, nor below `least`."""
    bound = team.in_warp(maximum, team.in_each_block(minimum, exchanged))
    return where(k <= team.config.threads, maximum(bound, least), least)
