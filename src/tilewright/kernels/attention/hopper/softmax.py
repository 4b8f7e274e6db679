"""The online softmax of a thread's two rows."""

import math
from collections.abc import Sequence

from tilewright import lang
from tilewright.kernels.attention.hopper.scores import LARGE_EXPONENT, update
from tilewright.kernels.attention.problem import Problem
from tilewright.lang.math import fma, maximum
from tilewright.lang.values import Operand, Value, where

SLACK = 8.0  # A weight may reach 2 ** SLACK before its row's peak moves, so the output is seldom rescaled.


class OnlineSoftmax:
    """Each row has a peak, which is near its largest logit so far, and the total of its weights relative to that.

    A row lies across the four lanes of a quad. They agree on the peak, and each keeps its own part of the total.
    """

    def __init__(self, problem: Problem, exact: bool = True) -> None:
        self._unit, self._exact = problem.unit_log2, exact
        self._peaks, self._totals = lang.registers(lang.float32, 2), lang.registers(lang.float32, 2)

    def start(self, sinks: Sequence[Operand] | None) -> None:
        """Starts two new rows. A sink is a logit that every row has from the start."""
        for row in range(2):
            self._peaks[row] = -math.inf if sinks is None else sinks[row]
            self._totals[row] = 0.0 if sinks is None else where(lang.lane_index() % 4 == 0, 1.0, 0.0)

    def state(self) -> tuple[list[Value], list[Value]]:
        """Returns the rows' peaks, and this lane's part of their totals."""
        return list(self._peaks), list(self._totals)

    @lang.function
    def weigh(self, logits: lang.Tensor) -> list[Value]:
        """Turns logits into weights in place, and returns the factor for each row's earlier output."""
        largest = tuple(logits[0])
        for n in lang.loop(1, len(logits), unroll=len(logits)):
            largest = tuple(maximum(x, y) for x, y in zip(largest, logits[n], strict=True))
        factors, peaks = [], []
        for row in range(2):
            peak = maximum(largest[2 * row], largest[2 * row + 1])
            for distance in (1, 2):
                peak = maximum(peak, lang.shuffle_xor(peak, distance))
            drop = (self._peaks[row] - peak) * self._unit
            self._peaks[row] = peak = where(drop < -SLACK, peak, self._peaks[row])
            factors.append(where(drop < -SLACK, lang.fast_exp2(drop), 1.0))
            peaks.append(where(peak == -math.inf, 0.0, peak))  # A row that has seen nothing gets weights of zero.

        # One fused multiply-add scales a logit and subtracts the peak, unless the peak is too large for that.
        offsets = [-peak * self._unit for peak in peaks]
        if self._exact:
            is_large = [abs(offset) > LARGE_EXPONENT for offset in offsets]
            if lang.ballot(is_large[0] | is_large[1]) != 0:
                update(logits, lambda x, _, e: x - where(is_large[e // 2], peaks[e // 2], 0.0))
            offsets = [where(large, 0.0, offset) for large, offset in zip(is_large, offsets, strict=True)]
        update(logits, lambda x, _, e: lang.fast_exp2(fma(x, self._unit, offsets[e // 2])))

        sums = tuple(logits[0])
        for n in lang.loop(1, len(logits), unroll=len(logits)):
            sums = tuple(x + y for x, y in zip(sums, logits[n], strict=True))
        for row in range(2):
            self._totals[row] = fma(self._totals[row], factors[row], sums[2 * row] + sums[2 * row + 1])

        # ptxas would otherwise wait for P V, which runs meanwhile, before it takes the exponentials.
        lang.compute_first(*self._totals)
        return factors


def across_quad(part: Value) -> Value:
    """Returns the sum of a row's four parts."""
    for distance in (1, 2):
        part += lang.shuffle_xor(part, distance)
    return part
