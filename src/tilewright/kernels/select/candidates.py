"""The few elements of a row among which a threshold lies, copied to every block so that each can go on alone."""

import math
import operator
from collections.abc import Callable, Iterable

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.kernels.common import divide
from tilewright.kernels.reduce.reducers import pairwise
from tilewright.kernels.select.keys import bit_length
from tilewright.kernels.select.row import SpannedRow
from tilewright.kernels.select.team import Team
from tilewright.lang import Value
from tilewright.lang.math import maximum, minimum
from tilewright.lang.values import where

_AT_ONCE = 4  # A thread reads this many candidates before it needs the first.
_MOST_STEPS = 5


class Candidates:
    """A list of floats in shared memory. Its order differs between blocks and between runs."""

    def __init__(self, team: Team, dtype: DType) -> None:
        self._team, self._count = team, lang.Variable(0)
        self._list = lang.shared(dtype, (team.config.list_size,))
        self._slots = lang.shared(lang.int32, (1,))
        self._slots.store(0, 0, mask=team.thread == 0)

    def steps(self) -> Iterable[Value]:
        step = self._team.config.threads * _AT_ONCE
        return lang.loop(self._team.thread, self._count.value, step, unroll=1).known_to_fit()

    def line(self, step: Value) -> Value:
        """The lanes past the end are -inf."""
        slots = [step + i * self._team.config.threads for i in range(_AT_ONCE)]
        return lang.line([self._list.load(slot, mask=slot < self._count.value, other=-math.inf) for slot in slots])

    @lang.function
    def gather(self, row: SpannedRow, chooses: Callable[[Value], Value]) -> tuple[Value, Value, Value]:
        """Lists the chosen elements. Returns whether they fit, and their extremes even if they do not.

        The team must `sync` before each call, and after the last.
        """
        team, config, dtype = self._team, self._team.config, self._list.dtype
        count, least, most = lang.cast(0, lang.int32), lang.cast(math.inf, dtype), lang.cast(-math.inf, dtype)
        # Few elements are chosen. So a thread marks those of several steps with no branch, and then visits the marks.
        at_once = 1 if config.threads == 1 else config.held if 0 < config.held <= _MOST_STEPS else _MOST_STEPS - 1
        word = lang.uint32 if at_once * config.lanes <= 32 else lang.uint64
        for first in lang.loop(0, row.step_count, at_once, unroll=1).known_to_fit():
            marks = lang.cast(0, word)
            for i in range(at_once):
                if first + i < row.step_count:
                    bits = lang.line([1 << lane for lane in range(config.lanes)], lang.uint32)
                    own = pairwise(operator.or_, list(where(chooses(row.line(first + i)), bits, 0)))
                    marks |= own.to(word) << i * config.lanes
            while marks != 0:
                mark = bit_length(marks) - 1
                x = row.element(first + mark // config.lanes, mark % config.lanes)
                slot = count if config.threads == 1 else lang.atomic_add(self._slots, 0, 1)
                self._list.store(slot, x, mask=slot < config.list_size)
                count, least, most = count + 1, minimum(least, x), maximum(most, x)
                marks ^= lang.cast(1, word) << mark.to(word)
        counts, lows, highs = team.exchange(
            team.in_warp(operator.add, count), team.in_warp(minimum, least), team.in_warp(maximum, most)
        )
        self._slots.store(0, 0, mask=team.thread == 0)
        self._count.value = total = team.in_team(operator.add, counts)
        least, most = team.in_team(minimum, lows), team.in_team(maximum, highs)
        if config.cluster > 1 and total <= config.list_size:
            self._append_others(pairwise(operator.add, counts))
        return total <= config.list_size, least, most

    @lang.function
    def _append_others(self, counts: Value) -> None:
        """A block's own candidates stay first in its list, where the other blocks read them meanwhile.

        The warps share out the blocks by their distance from this one. A block's lanes have its `counts` between them.
        """
        team, config = self._team, self._team.config
        distance, thread = divide(team.thread, threads := config.threads // config.cluster)
        of_lane = (team.lane // team.lanes_per_block - team.rank) % config.cluster
        start = team.in_warp(operator.add, where(of_lane < distance, counts, 0))
        count = team.in_warp(operator.add, where((of_lane == distance) & (distance > 0), counts, 0))
        source = self._list.in_block((team.rank + distance) % config.cluster)
        for first in lang.loop(thread, count, _AT_ONCE * threads, unroll=1).known_to_fit():
            slots = [first + i * threads for i in range(_AT_ONCE)]
            for slot, x in zip(slots, [source.load(slot, mask=slot < count) for slot in slots], strict=True):
                self._list.store(start + slot, x, mask=slot < count)
        lang.sync_block()
