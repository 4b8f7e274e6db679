"""The online softmax of a thread's two rows."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import lang
from tilewright.kernels.attention.hopper.scores import LARGE_EXPONENT, unrolled, update
from tilewright.kernels.attention.problem import Problem
from tilewright.kernels.tile.mma.base import QUAD
from tilewright.lang.math import fma, maximum
from tilewright.lang.values import Operand, Value, where

SLACK = 8.0  # A weight may reach 2 ** SLACK before its row's peak moves, so the output is seldom rescaled.


class OnlineSoftmax:
    """Each row has a peak, which is near its largest logit so far, and the total of its weights relative to that.

    A row lies across the four lanes of a quad. They agree on the peak, and each keeps its own part of the total.
    A weight is `2 ** fma(logit, unit, offset)`. While any row of the warp has no peak yet, or one that is too large for
    that, every step goes through `_move_peaks`.
    """

    def __init__(self, problem: Problem) -> None:
        self._unit = problem.unit_log2
        self._peaks, self._offsets, self._totals = (lang.registers(lang.float32, 2) for _ in range(3))
        self._unsettled = lang.Variable(lang.cast(1, lang.uint32))

    def start(self, sinks: Sequence[Operand] | None) -> None:
        """Starts two new rows. A sink is a logit that every row has from the start."""
        self._unsettled.value = 1
        for row in range(2):
            self._peaks[row], self._offsets[row] = -math.inf if sinks is None else sinks[row], 0.0
            self._totals[row] = 0.0 if sinks is None else where(lang.lane_index() % QUAD == 0, 1.0, 0.0)

    def state(self) -> tuple[list[Value], list[Value]]:
        """Returns the rows' peaks, and this lane's part of their totals."""
        return list(self._peaks), list(self._totals)

    @lang.function
    def weigh(self, logits: lang.Tensor, is_first: bool) -> tuple[Any, tuple[Any, ...]]:
        """Turns logits into weights in place. It returns whether to rescale the earlier output, and by what."""
        factors: tuple[Operand, ...] = 1.0, 1.0
        moves = is_first or self._may_overflow(logits) | self._unsettled.value != 0
        if moves:
            factors = self._move_peaks(logits)
        update(logits, lambda x, _, e: lang.fast_exp2(fma(x, self._unit, self._offsets[e // 2])))
        for row, total in enumerate(_by_rows(logits, operator.add)):
            self._totals[row] += total
        return moves, factors

    @lang.function
    def _may_overflow(self, logits: lang.Tensor) -> Value:
        """Returns the lanes whose peaks may have to move.

        Positive floats are ordered as their bits are, and one instruction compares three integers.
        """
        bounds = tuple(lang.cast(0, lang.int32) for _ in range(2))
        for n in unrolled(len(logits)):
            bits = [x.bitcast(lang.int32) for x in logits[n]]
            bounds = tuple(maximum(maximum(bounds[row], bits[2 * row]), bits[2 * row + 1]) for row in range(2))
        exponents = [fma(x.bitcast(lang.float32), self._unit, y) for x, y in zip(bounds, self._offsets, strict=True)]
        return lang.ballot(~(maximum(*exponents) <= SLACK - 1))

    @lang.function
    def _move_peaks(self, logits: lang.Tensor) -> tuple[Value, ...]:
        """Raises each peak that has fallen `SLACK` behind, and returns the factors for the rows' earlier output."""
        factors, origins, is_unsettled = [], [], False
        for row, peak in enumerate(_by_rows(logits, maximum)):
            for distance in (1, 2):
                peak = maximum(peak, lang.shuffle_xor(peak, distance))
            drop = (self._peaks[row] - peak) * self._unit
            self._peaks[row] = peak = where(drop < -SLACK, peak, self._peaks[row])
            factors.append(where(drop < -SLACK, lang.fast_exp2(drop), 1.0))
            self._totals[row] *= factors[row]
            is_small = abs(peak * self._unit) <= LARGE_EXPONENT
            self._offsets[row], is_unsettled = where(is_small, -peak * self._unit, 0.0), is_unsettled | ~is_small
            origins.append(where(is_small | (peak == -math.inf), 0.0, peak))
        self._unsettled.value = lang.ballot(is_unsettled)
        if self._unsettled.value != 0:
            update(logits, lambda x, _, e: x - origins[e // 2])
        return tuple(factors)


@lang.function
def _by_rows(logits: lang.Tensor, function: Callable[[Value, Value], Value]) -> list[Value]:
    """Reduces the thread's part of each row, in two independent chains."""
    chains = tuple(logits[0])
    for n in lang.loop(1, len(logits), unroll=len(logits)):
        chains = tuple(function(x, y) for x, y in zip(chains, logits[n], strict=True))
    return [function(*chains[:2]), function(*chains[2:])]


def across_quad(part: Any) -> Any:
    """Returns the sum of a row's four parts."""
    for distance in (1, 2):
        part += lang.shuffle_xor(part, distance)
    return part
