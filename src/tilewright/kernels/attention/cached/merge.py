"""Merges the results over parts of the keys: those of a block's warps, of a cluster's blocks, and of the clusters."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from tilewright import lang
from tilewright.kernels.attention.cached import inbox
from tilewright.kernels.attention.cached.configs import TILE, FusedConfig
from tilewright.kernels.attention.cached.ring import WarpRing
from tilewright.kernels.attention.cached.softmax import NO_PEAK, WarpSoftmax
from tilewright.kernels.attention.hopper.softmax import across_quad
from tilewright.kernels.common import ceil_div, divide, pdl_sync
from tilewright.kernels.reduce.reducers import pairwise
from tilewright.kernels.tile.mma.base import QUAD
from tilewright.lang import Tensor, Value
from tilewright.lang.math import maximum
from tilewright.lang.threads import WARP_SIZE, announce_block
from tilewright.lang.values import where
from tilewright.runtime.kernel import kernel

PADDING = 4  # A row of partial results has this many more columns than a head.
_LOADS_IN_FLIGHT = 16


class Partial(NamedTuple):
    """A lane's columns of a head's `output` over some keys. It has not been divided by the `total` of the weights."""

    peak: Value
    total: Value
    output: Value

    def result(self) -> Value:
        return self.output * lang.fast_reciprocal(self.total)


def _merged(parts: Sequence[Partial], unit_log2: Value) -> Partial:
    peaks, *sums = zip(*parts, strict=True)
    peak = pairwise(maximum, peaks)
    factors = [lang.fast_exp2((x - peak) * unit_log2) for x in peaks]
    return Partial(peak, *(pairwise(operator.add, list(map(operator.mul, x, factors))) for x in sums))


class Merger:
    """Warp i merges head i. The blocks of a cluster own the heads by turns, and send each owner their parts.

    A warp leaves its output in its own buffers. Their padding puts the heads that a quad writes in different banks.
    """

    def __init__(self, config: FusedConfig, ring: WarpRing, unit_log2: Value) -> None:
        self._config, self._ring, self._unit_log2, self._pitch = config, ring, unit_log2, config.size + PADDING
        words = ring.stage.elements.bitcast(lang.float32)
        self._outputs = words.reshape(config.warps, config.buffers * len(words[0]))
        self._statistics = lang.shared(lang.float32, (config.rows, 2 * config.warps))
        self.column = lang.lane_index() * (config.size // WARP_SIZE)
        if (blocks := lang.cluster_size()) > 1:
            turns = ceil_div(config.rows, blocks)
            self._sent_outputs = lang.shared(lang.float32, (turns, blocks, config.size))
            self._sent_statistics = lang.shared(lang.float32, (turns, 2 * blocks))
            self._barriers = lang.mbarriers(turns)

    @lang.function
    def open(self) -> None:
        """Gets ready to receive from the cluster. `await_blocks` must follow."""
        if lang.thread_index() < len(self._sent_outputs):
            inbox.expect(self._barriers[lang.thread_index()], lang.cluster_size() * (self._config.size + 2))
            lang.fence_mbarrier_init()
        announce_block()

    @lang.function
    def offer_output(self, state: WarpSoftmax) -> None:
        column, pair = divide(lang.lane_index(), QUAD)
        own = self._outputs[self._ring.warp].at(2 * pair * self._pitch + column).rebased()
        lang.sync_warp()
        if 2 * pair < self._config.rows:
            for n, part in enumerate(state.output):
                for e in range(4):
                    Tensor(own.memory, e % 2 * self._pitch + n * TILE + e // 2 * 8, (), ()).store((), part[e])

    def offer_statistics(self, state: WarpSoftmax) -> None:
        """Every warp calls this, even one that had no tile."""
        head, lane = divide(lang.lane_index(), QUAD)
        line = lang.line([state.peak.value, across_quad(state.total.value)])
        self._statistics.store((head, 2 * self._ring.warp), line, mask=(lane == 0) & (head < self._config.rows))

    def across_block(self) -> Partial:
        ring, lanes = self._ring, self._config.size // WARP_SIZE
        outputs = [
            x.load(ring.warp * self._pitch + self.column, lanes, mask=ring.first_of(warp) < ring.tiles)
            for warp, x in enumerate(self._outputs)
        ]
        return self._gathered(self._statistics[ring.warp], outputs)

    @lang.function
    def send(self, part: Partial, rank: Value) -> Value:
        """Sends the block's part to the head's owner, and returns whether that is this block."""
        turn, owner = divide(self._ring.warp, lang.cluster_size())
        inbox.send(owner, self._sent_outputs[turn, rank], self.column, part.output, self._barriers[turn])
        if lang.lane_index() == 0:
            inbox.send(owner, self._sent_statistics[turn], 2 * rank, lang.line(part[:2]), self._barriers[turn])
        is_owner: Value = owner == rank
        return is_owner

    def across_cluster(self) -> Partial:
        turn = self._ring.warp // lang.cluster_size()
        self._barriers[turn].wait(0)
        outputs = [x.load(self.column, self._config.size // WARP_SIZE) for x in self._sent_outputs[turn]]
        return self._gathered(self._sent_statistics[turn], outputs)

    def leave(self, part: Partial, row: Tensor) -> None:
        """Writes a cluster's part for `merge_clusters`."""
        row.store(self.column, part.output)
        row.store(self._config.size, lang.line(part[:2]), mask=self.column == 0)

    def _gathered(self, statistics: Tensor, outputs: Sequence[Value]) -> Partial:
        """`statistics` has a peak and a total for each of the outputs."""
        numbers = [x for i in range(0, len(statistics), 4) for x in statistics.load(i, 4)]
        return _merged(list(map(Partial, numbers[::2], numbers[1::2], outputs)), self._unit_log2)


@kernel
def merge_clusters(size: int, unit_log2: Value, partials: Tensor, out: Tensor) -> None:
    """A block is one warp. The grid's axes are the sequences and the heads, as the first two of `partials` are."""
    sequence, head, lanes = lang.block_index(), lang.block_index(1), size // WARP_SIZE
    rows, column = partials[sequence, head], lang.lane_index() * lanes
    state = Partial(lang.cast(NO_PEAK, lang.float32), lang.cast(0, lang.float32), lang.line([0.0] * lanes))
    pdl_sync(True)
    for first in lang.loop(0, rows.shape[0], _LOADS_IN_FLIGHT, unroll=1):
        parts = [state]
        for i in range(_LOADS_IN_FLIGHT):
            row, exists = rows[first + i], first + i < rows.shape[0]
            peak, total = row.load(size, 2, mask=exists)
            parts.append(Partial(where(exists, peak, NO_PEAK), total, row.load(column, lanes, mask=exists)))
        state = _merged(parts, unit_log2)
    out.store((sequence, 0, head, column), state.result())
