"""The backward pass's config and scratch memory, and the kernels that prepare that memory and turn it into dQ."""

import math
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.kernels.attention.hopper.rows import PANEL
from tilewright.kernels.attention.hopper.scores import LARGE_EXPONENT, unrolled
from tilewright.kernels.attention.problem import Problem
from tilewright.kernels.attention.tiling import OuterTile, Tiling
from tilewright.kernels.common import divide, pdl_sync
from tilewright.kernels.tile.mma.base import WARP_ROWS
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS
from tilewright.kernels.tile.pipeline import WARPGROUP_WARPS
from tilewright.lang.math import exp, log2
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index, Value, where
from tilewright.runtime.kernel import kernel

WARPS = 2 * WARPGROUP_WARPS  # The backward pass has this many consumer warps.
PIECE = WARP_ROWS * PANEL  # A warp adds this many elements of dQ at a time.
ROW_THREADS = 256
_LANES = 8

# A tile of queries has three numbers for each row. A weight is 2 ** ((logit - LARGE_PEAK) * unit_log2 - EXPONENT), where
# the first is 0 unless the row's peak is too large to be part of the second. DELTA is the row's sum of O dO.
EXPONENT, DELTA, LARGE_PEAK = range(3)


class BackwardConfig(NamedTuple):
    """What is compiled into the backward kernels.

    Attributes:
        width: The columns that both head sizes are padded to.
        queries: How many a step takes.
        stages_output: Whether dK and dV leave through shared memory and TMA, and not straight from registers.
    """

    width: int
    queries: int
    stages: int
    kv_buffers: int = 1
    stages_output: bool = True
    stages_dq: bool = False
    early_dv: bool = False
    heads_inner: bool = False
    direction: int = -1
    registers: tuple[int, int] = (24, 240)

    @property
    def is_wide(self) -> bool:
        """Whether both warpgroups take the same keys, and half the columns each."""
        return self.width > 128

    @property
    def keys(self) -> int:
        return WGMMA_ROWS if self.is_wide else 2 * WGMMA_ROWS

    @property
    def pieces(self) -> int:
        """How many pieces of 64 x 64 each warpgroup has, of a tile of dQ."""
        return self.queries * self.width // (WARPS * PIECE)

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.keys, self.queries, of_keys=True)

    @property
    def query_tiling(self) -> Tiling:
        return Tiling(self.queries, self.keys)

    def piece_corner(self, number: Index) -> tuple[Index, Index]:
        row, column = divide(number, self.width // PANEL)
        return row * WGMMA_ROWS, column * PANEL


class Sums(NamedTuple):
    """The scratch memory. The first two axes of each array are the heads and the slots of the tiles of queries.

    Attributes:
        rows: (3, queries) for each tile.
        dq: The tile's dQ in float32, one `PIECE` after another, each in the order of a warp's registers.
        turns: For each consumer warp, how many work tiles have added their dQ. It is None unless the order is fixed.
    """

    rows: lang.Tensor
    dq: lang.Tensor
    turns: lang.Tensor | None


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
    """Each block fills the `rows` of one tile of queries, and clears its `dq` and `turns`."""
    sums, problem, thread = Sums(*arguments[:3]), Problem.of(arguments[3:]), lang.thread_index()
    pdl_sync(True)
    head, slot, tile = _tile_of_block(config, problem)
    across = config.width // _LANES
    (down, line), passes = divide(thread, across), config.queries * across // ROW_THREADS

    # Start every load before the first use.
    loaded = []
    for i in range(passes):
        query = tile.top + down + i * (ROW_THREADS // across)
        index, exists = (tile.segment.batch, head, query), query < tile.rows.end
        inside = exists & (line * _LANES < problem.traits.value_dim)
        lines = [x.load((*index, line * _LANES), _LANES, mask=inside) for x in (out, d_out)]
        peak, total = (stats.load((*index, x), mask=exists & (line == 0)) for x in range(2))
        loaded.append((index, exists, lines, peak, total))

    dq = sums.dq[head, slot]
    for i in unrolled(config.queries * config.width // (4 * ROW_THREADS)):
        dq.store(divide((i * ROW_THREADS + thread) * 4, PIECE), lang.line([0.0] * 4))
    if sums.turns is not None and thread < WARPS:
        sums.turns[head, slot, thread] = 0

    for index, exists, (x, y), peak, total in loaded:
        delta = sum(x.to(lang.float32) * y.to(lang.float32))
        for distance in (16, 8, 4, 2, 1):
            delta += lang.shuffle_xor(delta, distance) if distance < across else 0.0
        if line == 0:
            delta -= 0.0 if d_lse is None else d_lse.load(index, mask=exists).to(lang.float32)
            # A row that sees nothing gets weights of zero, and its dO has no effect.
            is_empty = (total == 0) | (peak == -math.inf) | problem.is_padding(tile.number)
            is_large = ~is_empty & (abs(peak * problem.unit_log2) > LARGE_EXPONENT)
            exponent = where(is_large, 0.0, peak * problem.unit_log2) + log2(total)
            numbers = where(is_empty, math.inf, exponent), where(is_empty, 0.0, delta), where(is_large, peak, 0.0)
            for kind, number in enumerate(numbers):
                sums.rows[head, slot, kind, index[2] - tile.top] = number
            if sink_terms is not None:
                weight = exp((problem.sinks[head].to(lang.float32) / problem.unit - peak) * problem.unit) / total
                sink_terms.store(index, where(is_empty, 0.0, -weight * delta), mask=exists)


@kernel
def finish_dq(config: BackwardConfig, dq: lang.Tensor, sums: lang.Tensor, *arguments: Any) -> None:
    """Each block scales one tile of dQ and writes it by rows. A thread takes what the four lanes of a quad had."""
    problem, thread = Problem.of(arguments), lang.thread_index()
    pdl_sync(True)
    head, slot, tile = _tile_of_block(config, problem)
    warp, within = divide(thread, ROW_THREADS // WARPGROUP_WARPS)
    (row, n), count = divide(within, PANEL // _LANES), 2 * config.pieces
    pieces = [sums[head, slot, i * WARPGROUP_WARPS + warp] for i in range(count)]
    quads = [[piece.load((n * WARP_SIZE + row * 4 + lane) * 4, 4) for lane in range(4)] for piece in pieces]
    for number, quad in enumerate(quads):
        top, left = config.piece_corner(number)
        for half in range(2):
            query, column = tile.top + top + warp * WARP_ROWS + row + 8 * half, left + n * _LANES
            values = lang.line([x[2 * half + e] for x in quad for e in range(2)]) * problem.scale
            inside = (query < tile.rows.end) & (column < problem.traits.dim)
            dq.store((tile.segment.batch, head, query, column), values, mask=inside)
