"""The forward pass's results, and the kernel that merges them when the keys were split."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from tilewright import lang
from tilewright.kernels.attention.hopper.rows import RowMap
from tilewright.kernels.attention.hopper.schedule import Schedule
from tilewright.kernels.attention.hopper.stream import Splits, StreamConfig
from tilewright.kernels.attention.problem import Problem
from tilewright.kernels.common import divide, pdl_sync, unravel
from tilewright.lang.math import log, maximum, minimum
from tilewright.lang.values import Index, Value, where
from tilewright.runtime.kernel import kernel

COMBINE_THREADS = 64
COMBINE_LANES = 4


class Results(NamedTuple):
    """The outputs of the forward pass."""

    out: RowMap
    lse: lang.Tensor | None
    stats: lang.Tensor | None

    @classmethod
    def of(cls, arguments: Sequence[Any]) -> tuple[Self, Splits, Schedule, Problem]:
        """Sorts a kernel's last arguments."""
        return cls(RowMap(*arguments[:2]), *arguments[2:4]), Splits._make(arguments[4:9]), *Schedule.of(arguments[9:])

    def store_statistics(self, problem: Problem, row: Sequence[Index], peak: Value, total: Value, mask: Any) -> None:
        """Writes whichever of the lse and the statistics are wanted."""
        if self.lse is not None:
            self.lse.store(tuple(row), peak * problem.unit + log(total), mask=mask)
        if self.stats is not None:
            self.stats.store((*row, 0), lang.line([peak, total]), mask=mask)


@kernel
def combine(config: StreamConfig, *arguments: Any) -> None:
    """Each block merges the parts of one row. The grid covers the slots, the heads and the queries of a work tile."""
    results, splits, _, problem = Results.of(arguments)
    assert splits.partials is not None
    rows = minimum(problem.queries, config.queries)
    slot, head, row = unravel(lang.block_index().to(lang.int32), (1, problem.heads, rows))
    tile, columns = config.tiling.tile(problem, slot), problem.traits.value_dim
    index, column = (tile.segment.batch, head, tile.rows.start + row), lang.thread_index() * COMBINE_LANES

    # Only the first part, and those that have keys, were written.
    steps, partials = config.tiling.steps(problem, tile), splits.partials[index]
    used = maximum(divide(steps.end - steps.start + splits.size(steps) - 1, splits.size(steps))[0], 1)
    pdl_sync(True)  # The lengths could be read before this, since the previous kernel does not write them.
    if index[2] >= tile.rows.end or column >= columns:
        return
    peak, total = (lang.cast(x, lang.float32) for x in (-math.inf, 0.0))
    output = lang.line([0.0] * COMBINE_LANES)
    for first in lang.loop(0, used, 16, unroll=1):
        parts = [(first + i < used, partials[minimum(first + i, used - 1)]) for i in range(16)]
        loaded = [(wanted, *part.load(columns, 2), part.load(column, COMBINE_LANES)) for wanted, part in parts]
        earlier = peak
        for _, part_peak, _, _ in loaded:
            peak = maximum(peak, part_peak)
        origin = where(peak == -math.inf, 0.0, peak)
        factor = lang.fast_exp2((earlier - origin) * problem.unit_log2)
        total, output = total * factor, output * factor
        for wanted, part_peak, part_total, part_output in loaded:
            weight = where(wanted, part_total * lang.fast_exp2((part_peak - origin) * problem.unit_log2), 0.0)
            total, output = total + weight, output + weight * part_output
    results.out.array.store((*index, column), output * where(total == 0, 0.0, lang.fast_reciprocal(total)))
    results.store_statistics(problem, index, peak, total, column == 0)
