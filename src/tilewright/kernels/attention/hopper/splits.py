"""The forward pass's config and results, and the splitting of the keys when there are too few queries to fill a GPU."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from tilewright import lang
from tilewright.kernels.attention.hopper.schedule import Schedule
from tilewright.kernels.attention.problem import Problem, Segment, Span
from tilewright.kernels.attention.tiling import Tiling
from tilewright.kernels.common import ceil_div, divide, pdl_sync, unravel
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.math import log, maximum, minimum
from tilewright.lang.values import Index, Value, where
from tilewright.runtime.kernel import kernel

COMBINE_THREADS = 64
COMBINE_LANES = 4


class ForwardConfig(NamedTuple):
    """What is compiled into the forward kernel.

    Attributes:
        keys: How many a step takes.
        stages_output: Whether the output leaves through shared memory and TMA, and not straight from registers.
        heads: How many query heads share the rows of a work tile.
        box_rows: The keys in one TMA box, which must lie in one page.
    """

    warpgroups: int
    keys: int
    k_stages: int
    v_stages: int
    q_buffers: int = 1
    q_in_registers: bool = False
    stages_output: bool = True
    heads: int = 1
    box_rows: int = 0
    turns: str = "named"
    exact: bool = True
    producer_registers: int = 0

    @property
    def rows(self) -> int:
        return self.warpgroups * WGMMA_ROWS

    @property
    def queries(self) -> int:
        """How many queries of each head a work tile has."""
        return self.rows // self.heads

    @property
    def threads(self) -> int:
        return (1 + self.warpgroups) * WARPGROUP_SIZE

    @property
    def registers(self) -> tuple[int, int] | None:
        """The registers per thread for the producer and for each consumer warpgroup, unless equal shares will do."""
        if self.producer_registers:
            return 24, 240
        return {2: (40, 232), 3: (32, 160), 4: (32, 112)}.get(self.warpgroups)

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.queries, self.keys, granule=min(self.queries, WGMMA_ROWS))

    def row(
        self, problem: Problem, head: Value, top: Value, segment: Segment, row: Index
    ) -> tuple[Value, Value, Value]:
        """Returns the head and the query of a work tile's row, and whether it exists."""
        offset, query = divide(row, self.queries) if self.heads > 1 else (0, row)
        exists = (top + query >= segment.queries.start) & (top + query < segment.queries.end)
        if self.heads > 1:
            exists &= divide(head, problem.group)[1] + offset < problem.group
        return head + offset, top + query, exists


class Splits(NamedTuple):
    """Cuts a tile's keys into `count` parts of at least `least` steps, so a short sequence leaves some parts empty.

    `partials` is (batch, heads, queries, count, head size + 4). Each row has an output, then its peak and its total.
    """

    count: Value
    least: Value
    partials: lang.Tensor | None

    def head_and_split(self, config: ForwardConfig, problem: Problem, number: Value) -> tuple[Value, Index]:
        """Returns the first query head and the part of the keys, for a work tile's number within its slot."""
        number, split = (number, 0) if self.partials is None else divide(number, self.count)
        if config.heads == 1:
            return number, split
        kv_head, chunk = divide(number, ceil_div(problem.group, config.heads))
        return kv_head * problem.group + chunk * config.heads, split

    def size(self, steps: Span) -> Value:
        """Returns how many steps a part has."""
        size: Value = maximum(divide(steps.end - steps.start + self.count - 1, self.count)[0], self.least)
        return size

    def share(self, steps: Span, split: Index) -> Span:
        """Returns the steps of one part."""
        if self.partials is None:
            return steps
        start = steps.start + split * self.size(steps)
        return Span(start, minimum(start + self.size(steps), steps.end))


class Results(NamedTuple):
    """The outputs of the forward pass. `out` is a tensor map if the config stages it."""

    out: Any
    lse: lang.Tensor | None
    stats: lang.Tensor | None

    @classmethod
    def of(cls, arguments: Sequence[Any]) -> tuple[Self, Splits, Schedule, Problem]:
        """Sorts a kernel's last arguments."""
        return cls._make(arguments[:3]), Splits._make(arguments[3:6]), *Schedule.of(arguments[6:])

    def store_statistics(self, problem: Problem, row: Sequence[Index], peak: Value, total: Value, mask: Any) -> None:
        """Writes whichever of the lse and the statistics are wanted."""
        if self.lse is not None:
            self.lse.store(tuple(row), peak * problem.unit + log(total), mask=mask)
        if self.stats is not None:
            self.stats.store((*row, 0), lang.line([peak, total]), mask=mask)


@kernel
def combine(config: ForwardConfig, *arguments: Any) -> None:
    """Each block merges the parts of one row. The grid covers the slots, the heads and the queries of a work tile."""
    results, splits, _, problem = Results.of(arguments)
    assert splits.partials is not None
    pdl_sync(True)
    rows = minimum(problem.queries, config.queries)
    slot, head, row = unravel(lang.block_index().to(lang.int32), (1, problem.heads, rows))
    tile, columns = config.tiling.tile(problem, slot), problem.traits.value_dim
    index, column = (tile.segment.batch, head, tile.rows.start + row), lang.thread_index() * COMBINE_LANES
    if index[2] >= tile.rows.end or column >= columns:
        return

    # Only the first part, and those that have keys, were written.
    steps, partials = config.tiling.steps(problem, tile), splits.partials[index]
    used = maximum(divide(steps.end - steps.start + splits.size(steps) - 1, splits.size(steps))[0], 1)
    peak, total, output = lang.cast(-math.inf, lang.float32), 0.0, lang.line([0.0] * COMBINE_LANES)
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
    results.out.store((*index, column), output * where(total == 0, 0.0, lang.fast_reciprocal(total)))
    results.store_statistics(problem, index, peak, total, column == 0)
