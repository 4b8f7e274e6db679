"""Accumulators: how the partial products of successive steps add up."""

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.lang.math import isfinite
from tilewright.lang.values import Index, where


class PlainAccumulator:
    """`count` lines in a thread's registers. Each step carries on from the sum so far."""

    def __init__(self, dtype: DType, count: int, lanes: int) -> None:
        self.lanes = lanes
        self.sums = lang.registers(dtype, (count, lanes), 0)

    def begin(self, index: Index) -> lang.Value:
        """What a step's products are added to."""
        return self.sums.load((index, 0), self.lanes)

    def end(self, index: Index, partial: lang.Value) -> None:
        """Takes what the step has made of it."""
        self.sums.store((index, 0), partial)


class CompensatedAccumulator(PlainAccumulator):
    """Each step starts from what rounding has dropped so far, so the error does not grow with K."""

    def __init__(self, dtype: DType, count: int, lanes: int) -> None:
        super().__init__(dtype, count, lanes)
        self._dropped = lang.registers(dtype, (count, lanes), 0)

    def begin(self, index: Index) -> lang.Value:
        return self._dropped.load((index, 0), self.lanes)

    def end(self, index: Index, partial: lang.Value) -> None:
        before = self.sums.load((index, 0), self.lanes)
        after = before + partial
        self.sums.store((index, 0), after)
        self._dropped.store((index, 0), where(isfinite(after), partial - (after - before), 0))
