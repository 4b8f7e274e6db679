"""Accumulators for wgmma that skip what lies past the end of a group.

A mixture of experts has many short groups, and a GPU at its power limit pays for every MMA.
"""

from collections.abc import Callable
from typing import Any

from tilewright import lang
from tilewright.kernels.gemm.mainloops.base import PlainAccumulator
from tilewright.kernels.tile.mma.base import Step
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS, Descriptor, start_wgmma
from tilewright.lang.values import Index


class HalvingAccumulator(PlainAccumulator):
    """One warpgroup has a tile of 128 rows. It skips the lower 64 if the group ends before them."""

    @lang.function
    def issue(self, step: Step, k: Index, release: Callable[[], None]) -> None:
        if _remaining(self.work.end, self.work.row) > WGMMA_ROWS:
            _start(self.acc, step, self.params.block.k)
        else:
            _start(self.acc[:1], step, self.params.block.k)


class ShorteningAccumulator(PlainAccumulator):
    """One warpgroup has the tile. It takes only a half or a quarter of a step if the group's K ends within that."""

    @lang.function
    def issue(self, step: Step, k: Index, release: Callable[[], None]) -> None:
        remaining, depth = _remaining(self.work.k_end, k), self.params.block.k
        if remaining > depth // 2:
            _start(self.acc, step, depth)
        elif remaining > depth // 4:
            _start(self.acc, step, depth // 2)
        else:
            _start(self.acc, step, depth // 4)


def _remaining(end: Any, start: Index) -> lang.Value:
    """The shuffle tells the compiler that a branch on the result is uniform."""
    return lang.shuffle(end - start, 0)


def _start(acc: lang.Tensor, step: Step, depth: int) -> None:
    start_wgmma(acc, Descriptor.of(step.a, step.buffer), Descriptor.of(step.b, step.buffer), depth, step.accumulate)
