"""Finds the element at which a sum from the largest down reaches a goal, by histograms of integers.

Each element has a *weight*, which is 1 for top-k and a probability in fixed point for top-p. Integer sums do not depend
on their order, so the atomics give the same result each time.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from tilewright import lang
from tilewright.kernels.reduce.reducers import pairwise
from tilewright.kernels.select.team import Team
from tilewright.lang import Value
from tilewright.lang.math import maximum, minimum
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import where

_BITS = 8
BINS = 1 << _BITS
_BINS_PER_LINE = 4

Weigher = Callable[[Value], Value] | None  # None counts the elements.


class Elements(Protocol):
    """Each thread has a line of the elements at each of its steps."""

    def steps(self) -> Iterable[Value]: ...

    def line(self, step: Value) -> Value: ...


class Found(NamedTuple):
    """The first bin at which the sum reaches the goal, the sum of the bins before it, and its own weight."""

    bin: Value
    before: Value
    weight: Value


class Histogram:
    """Each block has its own bins, and `blocks` of them add up to the histogram. A barrier must follow the set-up.

    Rounds take turns between two sets of bins, since another block may still be reading the last round's.
    """

    def __init__(self, team: Team, blocks: int) -> None:
        self._team, self._blocks, self._turn = team, blocks, lang.Variable(0)
        self._bins, self._found = lang.shared(lang.uint32, (2, BINS + WARP_SIZE)), lang.shared(lang.uint32, (4,))
        self._clear()

    @lang.function
    def add(self, elements: Elements, bins_of: Callable[[Value], tuple[Value, Value]], weigh: Weigher) -> None:
        """`bins_of` gives each lane's bin, and whether it has one."""
        bins = self._bins[self._turn.value]
        for step in elements.steps():
            x = elements.line(step)
            numbers, inside = bins_of(x)
            if pairwise(operator.or_, list(inside)):
                weights: Any = [1] * x.lanes if weigh is None else weigh(x)
                # An element outside goes to its lane's spare bin, which costs less than a branch.
                for number, weight in zip(where(inside, numbers, BINS + self._team.lane), weights, strict=True):
                    if self._team.config.threads == 1:
                        bins[number] += weight
                    else:
                        lang.atomic_add(bins, number, weight)

    @lang.function
    def find(self, goal: Value) -> Found:
        """Ends the round. If the sum never reaches `goal`, the bin is the last one."""
        team, bins = self._team, self._bins[self._turn.value]
        (lang.sync_cluster if self._blocks > 1 else lang.sync_block)()
        self._turn.value = 1 - self._turn.value
        if team.config.threads == 1:
            number, before = lang.cast(0, lang.uint32), lang.cast(0, lang.uint32)
            while number < BINS - 1 and before + bins[number] < goal:
                number, before = number + 1, before + bins[number]
            self._found.store(0, lang.line([number, before, bins[number], 0]))
        elif team.warp == 0:
            self._scan(bins, goal)
        self._clear()
        lang.sync_block()
        number, before, weight, _ = self._found.load(0, 4)
        return Found(number, before, weight)

    def _scan(self, bins: lang.Tensor, goal: Value) -> None:
        team, run = self._team, BINS // self._team.config.warp_size
        parts = [bins.in_block(rank) for rank in range(self._blocks)] if self._blocks > 1 else [bins]
        starts = [team.lane * run + i for i in range(0, run, _BINS_PER_LINE)]
        weights = [y for i in starts for y in pairwise(operator.add, [x.load(i, _BINS_PER_LINE) for x in parts])]
        for i, (before, weight) in enumerate(zip(team.sums_before(weights)[0], weights, strict=True)):
            number = (team.lane * run + i).to(lang.uint32)
            is_found = (before < goal) & ((before + weight >= goal) | (number == BINS - 1))
            self._found.store(0, lang.line([number, before, weight, 0]), mask=is_found)

    @lang.function
    def _clear(self) -> None:
        team, zeros = self._team, lang.line([0] * _BINS_PER_LINE, lang.uint32)
        thread = team.config.threads - 1 - team.thread  # The first warp is busy.
        for line in lang.loop(
            thread, (BINS + WARP_SIZE) // _BINS_PER_LINE, team.config.threads, unroll=1
        ).known_to_fit():
            self._bins.store((self._turn.value, line * _BINS_PER_LINE), zeros)


@lang.function
def threshold(
    histogram: Histogram,
    elements: Elements,
    key_of: Callable[[Value], Value],
    weigh: Weigher,
    goal: Value,
    low: Value,
    high: Value,
) -> Value:
    """Returns a key from `low` to `high` that parts the fewest largest elements that weigh `goal`, and their ties.

    Those are the elements at or above it. Only the keys in that range count, and if they weigh less, it is `low`.
    """
    while low < high:
        shift = maximum(_bit_length(high - low) - _BITS, 0).to(low.dtype)
        histogram.add(elements, _radix_bins(key_of, low, high, shift), weigh)
        found = histogram.find(goal)
        high -= minimum(found.bin.to(low.dtype) << shift, high - low)
        low = high - minimum((lang.cast(1, low.dtype) << shift) - 1, high - low)
        goal -= found.before
        if weigh is None:
            high = where(found.weight == goal, low, high)  # The whole bin is needed, so no finer key matters.
    return low


def _radix_bins(
    key_of: Callable[[Value], Value], low: Value, high: Value, shift: Value
) -> Callable[[Value], tuple[Value, Value]]:
    def bins_of(x: Value) -> tuple[Value, Value]:
        distance = high - key_of(x)  # A key above `high` wraps around, and so lies outside too.
        return (distance >> (shift & (shift.dtype.bits - 1))).to(lang.int32), distance <= high - low

    return bins_of


def _bit_length(x: Value) -> Value:
    def by_halves(x: Value) -> Value:
        zeros = lang.cast(x.dtype.bits, lang.int32)
        for power in reversed(range(x.dtype.bits.bit_length() - 1)):
            is_longer = x >> (1 << power) != 0
            x, zeros = where(is_longer, x >> (1 << power), x), zeros - where(is_longer, 1 << power, 0)
        return zeros - x.to(lang.int32)

    zeros: Value = lang.ptx(f"clz.b{x.dtype.bits} %0, %1;", x, returns=lang.int32, host=by_halves)
    return x.dtype.bits - zeros
