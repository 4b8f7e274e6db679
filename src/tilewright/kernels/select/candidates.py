"""The few elements of a row among which a threshold lies, copied to every block so that each can go on alone."""

import math
import operator
from collections.abc import Callable, Iterable

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.kernels.common import divide
from tilewright.kernels.reduce.reducers import pairwise
from tilewright.kernels.select.row import SpannedRow
from tilewright.kernels.select.team import Team
from tilewright.lang import Value
from tilewright.lang.math import maximum, minimum
from tilewright.lang.values import where


class Candidates:
    """A list of floats in shared memory. Its order differs between blocks and between runs."""

    def __init__(self, team: Team, dtype: DType) -> None:
        self._team, self._count = team, lang.Variable(0)
        self._list = lang.shared(dtype, (team.config.list_size,))
        self._slots = lang.shared(lang.int32, (1,))
        self._slots.store(0, 0, mask=team.thread == 0)

    def steps(self) -> Iterable[Value]:
        return lang.loop(self._team.thread, self._count.value, self._team.config.threads, unroll=1).known_to_fit()

    def line(self, step: Value) -> Value:
        return self._list.load(step)

    @lang.function
    def gather(self, row: SpannedRow, chooses: Callable[[Value], Value]) -> tuple[Value, Value, Value]:
        """Lists the chosen elements. Returns whether they fit, and their extremes even if they do not.

        A barrier for the cluster must come before each call, and after the last.
        """
        team, room, dtype = self._team, self._team.config.list_size, self._list.dtype
        count, least, most = lang.cast(0, lang.int32), lang.cast(math.inf, dtype), lang.cast(-math.inf, dtype)
        for step in row.steps():
            x = row.line(step)
            chosen = chooses(x)
            if pairwise(operator.or_, list(chosen)):
                more = pairwise(operator.add, list(chosen.to(lang.int32)))
                slot, count = count if team.config.threads == 1 else lang.atomic_add(self._slots, 0, more), count + more
                for y, is_chosen in zip(x, chosen, strict=True):
                    self._list.store(slot, y, mask=is_chosen & (slot < room))
                    slot += is_chosen
                least = minimum(least, pairwise(minimum, list(where(chosen, x, math.inf))))
                most = maximum(most, pairwise(maximum, list(where(chosen, x, -math.inf))))
        counts, lows, highs = team.exchange(
            team.in_warp(operator.add, count), team.in_warp(minimum, least), team.in_warp(maximum, most)
        )
        self._slots.store(0, 0, mask=team.thread == 0)
        of_blocks = team.in_each_block(operator.add, counts)
        total = team.across_blocks(operator.add, of_blocks)
        self._count.value = total
        least, most = team.in_team(minimum, lows), team.in_team(maximum, highs)
        if team.config.cluster > 1 and total <= room:
            self._append_others(of_blocks)
        return total <= room, least, most

    @lang.function
    def _append_others(self, of_blocks: Value) -> None:
        """A block's own candidates stay first in its list, where the other blocks read them meanwhile."""
        team, config = self._team, self._team.config
        ranks = [(team.rank + i) % config.cluster for i in range(config.cluster)]
        counts = [lang.shuffle(of_blocks, rank * team.lanes_per_block) for rank in ranks]
        distance, thread = divide(team.thread, threads := config.threads // config.cluster)
        start = pairwise(operator.add, [where(i < distance, x, 0) for i, x in enumerate(counts)])
        rank = (team.rank + distance) % config.cluster
        count, source = (
            where(distance > 0, lang.shuffle(of_blocks, rank * team.lanes_per_block), 0),
            self._list.in_block(rank),
        )
        for first in lang.loop(thread, count, 4 * threads, unroll=1).known_to_fit():
            slots = [first + i * threads for i in range(4)]
            for slot, x in zip(slots, [source.load(slot, mask=slot < count) for slot in slots], strict=True):
                self._list.store(start + slot, x, mask=slot < count)
        lang.sync_block()
