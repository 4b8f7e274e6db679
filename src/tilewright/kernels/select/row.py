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

_MOST_IN_FLIGHT = 10  # A thread starts this many loads before it needs the first.


class SpannedRow:
    """Each member has a contiguous span of the vector `x`, so the members' order is that of the elements.

    The team sees the elements after `convert`, and `lowest` past the end. A thread reads back only what it has held.
    """

    def __init__(self, team: Team, x: Tensor, convert: Callable[[Value], Value], lowest: Value) -> None:
        config = team.config
        self.team, self._x, self._convert, self._lowest = team, x, convert, lowest
        self.size = lang.cast(x.shape[0], lang.int32)
        self._step_count = ceil_div(self.size, config.elements_per_step)
        self._held = lang.shared(lowest.dtype, (config.held, config.threads, config.lanes)) if config.held else None

    def steps(self, unroll: int = 1) -> Iterable[Value]:
        return lang.loop(self._step_count, unroll=unroll if self.team.config.threads > 1 else 1).known_to_fit()

    def position(self, step: Any) -> Any:
        """Returns the position of the first lane of the thread's line."""
        team, config = self.team, self.team.config
        return ((team.member * self._step_count + step) * config.warp_size + team.lane) * config.lanes

    def line(self, step: Value) -> Any:
        if self._held is None:
            return self._converted(step, self._load(step))
        return self._held.load((step, self.team.thread, 0), self.team.config.lanes)

    @lang.function
    def read(self, highest: float) -> tuple[Value, Value]:
        """Makes the first pass, which holds the row if there is room. Returns the extremes of the thread's elements."""
        config = self.team.config
        count = 1 if config.threads == 1 else config.held if 0 < config.held <= _MOST_IN_FLIGHT else 8
        most = lang.line([self._lowest] * (config.lanes if config.threads == 1 else 1))
        least = lang.line([lang.cast(highest, most.dtype)] * most.lanes)
        for first in lang.loop(0, self._step_count, count, unroll=1).known_to_fit():
            loaded = [self._load(first + i) for i in range(count)]
            for i, raw in enumerate(loaded):
                if first + i < self._step_count:
                    x = self._converted(first + i, raw)
                    if self._held is not None:
                        self._held.store((first + i, self.team.thread, 0), x)
                    is_inside = self.position(first + i) + config.lanes <= self.size
                    high, low = (y if most.lanes > 1 else pairwise(f, list(y)) for f, y in ((maximum, x), (minimum, x)))
                    most = maximum(most, high)
                    if is_inside:
                        least = minimum(least, low)
                    elif not self._has_whole_lines():
                        for y, inside in zip(x, self._inside(first + i), strict=True):
                            least = minimum(least, where(inside, y, highest))
        return pairwise(minimum, list(least)), pairwise(maximum, list(most))

    def _has_whole_lines(self) -> bool:
        return multiple_of(self._x.shape[0]) % self.team.config.lanes == 0

    def _inside(self, step: Any) -> Any:
        return self.position(step) + lang.line(range(self.team.config.lanes)) < self.size

    def _load(self, step: Any) -> Value:
        start, lanes, exists = self.position(step), self.team.config.lanes, step < self._step_count
        if self._has_whole_lines():
            return self._x.load(start, lanes, mask=exists & (start < self.size))
        return lang.line([self._x.load(start + i, mask=exists & (start + i < self.size)) for i in range(lanes)])

    def _converted(self, step: Any, raw: Value) -> Any:
        inside = self.position(step) < self.size if self._has_whole_lines() else self._inside(step)
        return where(inside, self._convert(raw), self._lowest)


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
    bound = team.across_blocks(maximum, team.in_each_block(minimum, exchanged))
    return where(k <= team.config.threads, maximum(bound, least), least)
