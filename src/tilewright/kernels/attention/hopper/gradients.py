"""The backward pass's config and scratch memory, and the kernels that prepare it and turn it into gradients."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from tilewright import lang
from tilewright.kernels.attention import dq_sums, sinks
from tilewright.kernels.attention.hopper.rows import PANEL, RowMap, RowStore, warp_rows
from tilewright.kernels.attention.hopper.scores import LARGE_EXPONENT, first_column, fragments, unrolled, update
from tilewright.kernels.attention.hopper.softmax import SLACK
from tilewright.kernels.attention.problem import Problem
from tilewright.kernels.attention.tiling import OuterTile, Tiling
from tilewright.kernels.common import ceil_div, divide, pdl_sync, unravel
from tilewright.kernels.tile.mma.base import FRAGMENT_WIDTH, WARP_ROWS, do_nothing
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS, wait_wgmma
from tilewright.kernels.tile.pipeline import WARPGROUP_WARPS, uniform_warp_index
from tilewright.lang.math import fma, log2, maximum, minimum
from tilewright.lang.values import Index, Value, where
from tilewright.runtime.kernel import kernel

WARPGROUPS = 2  # A block has this many consumers.
WARPS = WARPGROUPS * WARPGROUP_WARPS
PIECE = WARP_ROWS * PANEL  # A warp adds this many elements of dQ at a time.
ROW_THREADS = 256
LANES = 8

# Each query has three numbers. A weight is 2 ** ((logit - LARGE_PEAK) * unit_log2 - EXPONENT), where the first is 0
# unless the row's peak is too large to be part of the second. DELTA is the row's sum of O dO.
EXPONENT, DELTA, LARGE_PEAK = range(3)


class BackwardConfig(NamedTuple):
    """What is compiled into the backward kernels.

    Attributes:
        queries: How many a step takes.
        width: The columns that dQ is padded to if the same kernel adds it up, and otherwise 0.
        dq_lag: By how many steps dQ lags, 0 or 1. dS has one more buffer than that.
        is_wide: Whether the two warpgroups take the same keys, one for dK and one for dV.
        takes_turns: Whether the warpgroups start their MMAs by turns.
    """

    queries: int
    stages: int
    width: int = 0
    kv_buffers: int = 1
    dq_lag: int = 0
    is_wide: bool = False
    takes_turns: bool = False

    @property
    def adds_dq(self) -> bool:
        return self.width > 0

    @property
    def keys(self) -> int:
        return WGMMA_ROWS if self.is_wide else WARPGROUPS * WGMMA_ROWS

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.keys, self.queries, of_keys=True)

    @property
    def query_tiling(self) -> Tiling:
        return Tiling(self.queries, self.keys)

    def piece_corner(self, warpgroup: Index) -> tuple[Index, Index]:
        """Returns the first row and column of a warpgroup's 64 x 64 in a tile of dQ."""
        return (warpgroup * WGMMA_ROWS, 0) if self.width == PANEL else (0, warpgroup * PANEL)


class Sums(NamedTuple):
    """The scratch memory for the tiles of queries.

    Attributes:
        rows: (heads, slots, 3, queries).
        dq: (slots x heads, `WARPS`, `PIECE`): dQ in float32, as `dq_sums.py` has it, if the config adds it.
    """

    rows: lang.Tensor
    dq: lang.Tensor | None


def places_in_piece(n: Index) -> list[Index]:
    """Returns where a thread's two lines of the `n`th fragment lie in its warp's piece of dQ."""
    rows = warp_rows(0)
    return [row * PANEL + dq_sums.swizzled(rows[0], n * FRAGMENT_WIDTH) + first_column() for row in rows]


class RowNumbers(NamedTuple):
    """`of(kind, n, e)` gives a number of the query of element (n, e). `has_large_peak` is about all of a warp's."""

    of: Callable[[int, Index, int], Value]
    has_large_peak: Value

    @classmethod
    def with_peaks(cls, of: Callable[[int, Index, int], Value], peaks: Sequence[Value]) -> Self:
        """The `peaks` of a warp's lanes must cover all of its queries."""
        return cls(of, lang.ballot(sum(map(abs, peaks)) != 0) != 0)


@lang.function
def to_score_gradients(
    problem: Problem,
    scores: lang.Tensor,
    d_weights: lang.Tensor | None,
    numbers: RowNumbers,
    to_logits: Callable[[lang.Tensor | None], None],
    after_wait: Callable[[], None] = do_nothing,
) -> None:
    """Turns the scores into P. Then it waits for any dP, which is still running, and turns that into dS."""
    unit, traits = problem.unit_log2, problem.traits

    def subtract_delta(d_weights: lang.Tensor) -> None:
        wait_wgmma(0, [d_weights])
        after_wait()
        update(d_weights, lambda x, n, e: x - numbers.of(DELTA, n, e))

    def reduced(logit: Value, n: Index, e: int) -> Any:
        """Should a huge score round otherwise than in the forward pass, its weight still cannot overflow."""
        peak = numbers.of(LARGE_PEAK, n, e)
        return where(peak == 0, logit, minimum(logit - peak, SLACK * lang.fast_reciprocal(unit)))

    def weighted(x: Value, n: Index, e: int) -> Any:
        """A `score_mod` may have any slope at a hidden pair."""
        return where(scores[n, e] == 0, 0.0, x * scores[n, e]) if traits.has_slope else x * scores[n, e]

    # The exponentials run beside dP, unless a slope needs dP and the scores at once.
    if d_weights is not None and (traits.has_softcap or traits.has_slope):
        subtract_delta(d_weights)
        if not traits.has_slope:
            update(d_weights, lambda x, n, e: x * (1 - lang.fast_tanh(scores[n, e] * problem.gain) ** 2))
    to_logits(d_weights if traits.has_slope else None)
    if numbers.has_large_peak:
        update(scores, reduced)
    update(scores, lambda x, n, e: lang.fast_exp2(fma(x, unit, -numbers.of(EXPONENT, n, e))))
    if d_weights is not None:
        if not (traits.has_softcap or traits.has_slope):
            lang.compute_first(*scores[len(scores) - 1])
            subtract_delta(d_weights)
        update(d_weights, weighted)


def _tile_of_block(config: BackwardConfig, problem: Problem) -> tuple[Value, Value, OuterTile]:
    """Returns a block's head, slot and tile. Neighboring blocks have neighboring heads, as memory usually has."""
    slot, head = divide(lang.block_index().to(lang.int32), problem.heads)
    return head, slot, config.query_tiling.tile(problem, slot)


@kernel
def prepare_rows(
    config: BackwardConfig,
    out: lang.Tensor,
    d_out: lang.Tensor,
    stats: lang.Tensor,
    d_lse: lang.Tensor | None,
    sink_terms: lang.Tensor | None,
    *arguments: Any,
) -> None:
    """Each block fills the `rows` of one tile of queries, and clears any `dq`."""
    sums, problem, thread = Sums(*arguments[:2]), Problem.of(arguments[2:]), lang.thread_index()

    # It runs beside the kernels that make the schedule, which have waited for all before them. It must not end first.
    lang.allow_next_kernel()
    if lang.block_index() == lang.grid_size() - 1:
        lang.wait_for_previous_kernel()
    head, slot, tile = _tile_of_block(config, problem)
    across = max(1 << (problem.traits.value_dim // LANES - 1).bit_length(), 8)
    (down, line), passes = divide(thread, across), ceil_div(config.queries * across, ROW_THREADS)

    # Start every load before the first use.
    loaded = []
    for i in range(passes):
        query = tile.top + down + i * (ROW_THREADS // across)
        index, exists = (tile.segment.batch, head, query), query < tile.rows.end
        inside = exists & (line * LANES < problem.traits.value_dim)
        lines = [x.load((*index, line * LANES), LANES, mask=inside) for x in (out, d_out)]
        peak, total = (stats.load((*index, x), mask=exists & (line == 0)) for x in range(2))
        loaded.append((index, exists, lines, peak, total))

    if sums.dq is not None:
        for piece in unrolled(WARPS):
            sums.dq.store((lang.block_index(), piece, thread * 4), lang.line([0.0] * 4))

    for index, exists, (x, y), peak, total in loaded:
        delta: Any = sum(x.to(lang.float32) * y.to(lang.float32))
        for distance in (16, 8, 4, 2, 1):
            delta += lang.shuffle_xor(delta, distance) if distance < across else 0.0
        if line == 0 and index[2] - tile.top < config.queries:
            delta -= 0.0 if d_lse is None else d_lse.load(index, mask=exists).to(lang.float32)
            # A row that sees nothing gets weights of zero, and its dO has no effect.
            is_empty = (total == 0) | (peak == -math.inf) | problem.is_padding(tile.number)
            is_large = ~is_empty & (abs(peak * problem.unit_log2) > LARGE_EXPONENT)
            exponent = where(is_large, 0.0, peak * problem.unit_log2) + log2(total)
            numbers = where(is_empty, math.inf, exponent), where(is_empty, 0.0, delta), where(is_large, peak, 0.0)
            for kind, number in enumerate(numbers):
                sums.rows[head, slot, kind, index[2] - tile.top] = number
            if sink_terms is not None:
                sink_terms.store(index, sinks.term(problem, head, peak, total, delta, is_empty), mask=exists)


@kernel
def finish_dq(config: BackwardConfig, sums: lang.Tensor, *arguments: Any) -> None:
    """Each block scales and stores one tile of dQ. Its threads have the elements that those which added them had."""
    dq, problem = RowMap(*arguments[:2]), Problem.of(arguments[2:])
    warp, acc = uniform_warp_index(), fragments(PANEL)
    output = RowStore(True, warp, WARPS)
    pdl_sync(True)
    head, _, tile = _tile_of_block(config, problem)
    for n in unrolled(len(acc)):
        for half, place in enumerate(places_in_piece(n)):
            acc.store((n, 2 * half), sums.load((lang.block_index(), warp, place), 2))
    (top, left), row = config.piece_corner(warp // WARPGROUP_WARPS), warp % WARPGROUP_WARPS * WARP_ROWS
    output.store(dq, (tile.segment.batch, head, tile.top + top + row), tile.rows, acc, [problem.scale] * 2, left)
    output.drain()


@kernel
def sum_parts(dk: lang.Tensor, dv: lang.Tensor, dk_parts: lang.Tensor, dv_parts: lang.Tensor, parts: Value) -> None:
    """Adds up dK and dV, where the query heads of a group were cut into `parts`. A thread has a line of each."""
    shape = [lang.cast(x, lang.int32) for x in (*dk.shape[:3], maximum(dk.shape[3], dv.shape[3]) // LANES)]
    batch, head, key, line = unravel(lang.block_index().to(lang.int32) * ROW_THREADS + lang.thread_index(), shape)
    pdl_sync(True)
    for target, source in ((dk, dk_parts), (dv, dv_parts)):
        if batch < shape[0] and line * LANES < target.shape[3]:
            total = lang.line([0.0] * LANES)
            for part in lang.loop(head * parts, (head + 1) * parts, unroll=4).known_to_fit():
                total += source.load((batch, part, key, line * LANES), LANES).to(lang.float32)
            target.store((batch, head, key, line * LANES), total)
