"""Finds the element at which a sum from the largest down reaches a goal, by histograms of integers.

Each element has a *weight*, which is 1 for top-k and a probability in fixed point for top-p. Integer sums do not depend
on their order, so the atomics give the same result each time.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from tilewright import lang
from tilewright.kernels.reduce.reducers import pairwise
from tilewright.kernels.select.keys import bit_length, number_of
from tilewright.kernels.select.team import Team
from tilewright.lang import Value
from tilewright.lang.math import maximum, minimum
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import where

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
        self._team, self._blocks, self._turn, self.size = team, blocks, lang.Variable(0), team.config.bins
        self._bins = lang.shared(lang.uint32, (2, self.size + WARP_SIZE))
        self._of_warps, self._found = lang.shared(lang.uint32, (team.config.warps,)), lang.shared(lang.uint32, (4,))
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
                for number, weight in zip(where(inside, numbers, self.size + self._team.lane), weights, strict=True):
                    if self._team.config.threads == 1:
                        bins[number] += weight
                    else:
                        lang.atomic_add(bins, number, weight)

    @lang.function
    def find(self, goal: Value) -> Found:
        """Ends the round. If the sum never reaches `goal`, the bin is the last one."""
        team, bins = self._team, self._bins[self._turn.value]
        (team.sync if self._blocks > 1 else lang.sync_block)()
        self._turn.value = 1 - self._turn.value
        if team.config.threads > 1:
            return self._scan(bins, goal)
        number, before = lang.cast(0, lang.uint32), lang.cast(0, lang.uint32)
        while number < self.size - 1 and before + bins[number] < goal:
            number, before = number + 1, before + bins[number]
        self._clear()
        return Found(number, before, bins[number])

    def _scan(self, bins: lang.Tensor, goal: Value) -> Found:
        """Each thread takes a run of bins."""
        team, run = self._team, self.size // self._team.config.threads
        parts = [bins.in_block(rank) for rank in range(self._blocks)] if self._blocks > 1 else [bins]
        weights = list(pairwise(operator.add, [x.load(team.thread * run, run) for x in parts]))
        self._clear()
        sums, total = team.sums_before(weights)
        self._of_warps.store(team.warp, total, mask=team.lane == 0)
        lang.sync_block()
        earlier = team.in_warp(operator.add, self._of_warps.load(team.lane, mask=team.lane < team.warp))
        for i, (in_warp, weight) in enumerate(zip(sums, weights, strict=True)):
            number, before = (team.thread * run + i).to(lang.uint32), earlier + in_warp
            is_found = (before < goal) & ((before + weight >= goal) | (number == self.size - 1))
            self._found.store(0, lang.line([number, before, weight, 0]), mask=is_found)
        lang.sync_block()
        return Found(*list(self._found.load(0, 4))[:3])

    @lang.function
    def _clear(self) -> None:
        """Clears the next round's bins. Only the host reads the spare ones."""
        team, bins = self._team, self._bins[self._turn.value]
        if team.config.threads == 1:
            for number in lang.loop(self.size + 1):
                bins[number] = 0
        else:
            run = self.size // team.config.threads
            bins.store(team.thread * run, lang.line([0] * run, lang.uint32))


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
    `weigh` takes floats, and must not give a larger one less.
    """
    while low < high:
        shift = maximum(bit_length(high - low) - (histogram.size.bit_length() - 1), 0).to(low.dtype)
        histogram.add(elements, _radix_bins(key_of, low, high, shift), weigh)
        found = histogram.find(goal)
        high -= minimum(found.bin.to(low.dtype) << shift, high - low)
        low = high - minimum((lang.cast(1, low.dtype) << shift) - 1, high - low)
        goal -= found.before
        # If the bin falls short without even its lightest element, no finer key matters.
        lightest = 1 if weigh is None else weigh(number_of(low))
        high = where((found.weight >= goal) & (found.weight - goal < lightest), low, high)
    return low


def _radix_bins(
    key_of: Callable[[Value], Value], low: Value, high: Value, shift: Value
) -> Callable[[Value], tuple[Value, Value]]:
    def bins_of(x: Value) -> tuple[Value, Value]:
        distance = high - key_of(x)  # A key above `high` wraps around, and so lies outside too.
        return (distance >> (shift & (shift.dtype.bits - 1))).to(lang.int32), distance <= high - low

    return bins_of
