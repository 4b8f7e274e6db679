"""A warp's attention over its own tiles, with the query heads as the narrow side of mma.sync."""

import math
import operator
from collections.abc import Sequence

from tilewright import lang
from tilewright.kernels.attention.cached.configs import TILE
from tilewright.kernels.attention.cached.ring import CHUNK, PANEL, WarpRing
from tilewright.kernels.attention.hopper.scores import first_column
from tilewright.kernels.attention.problem import Problem
from tilewright.kernels.common import unravel
from tilewright.kernels.reduce.reducers import pairwise, warp_reduce
from tilewright.kernels.tile.mma.base import QUAD
from tilewright.kernels.tile.mma.mma_sync import StageReader
from tilewright.kernels.tile.stages import GROUP_ROWS
from tilewright.lang import Tensor, Value
from tilewright.lang.math import maximum, minimum
from tilewright.lang.values import where

NO_PEAK = float(lang.float32.smallest)  # Unlike -inf, it can be subtracted from itself.


class WarpSoftmax:
    """A quad has one head's `peak` and the parts of its `total`.

    `output` is transposed, so that the weights are the right operand just as they lie. Element (n, e) is of head
    2 (lane % 4) + e % 2, and in column 16 n + 8 (e // 2) + lane // 4.
    """

    def __init__(self, problem: Problem, size: int) -> None:
        self._problem = problem
        self.peak, self.total = (lang.Variable(lang.cast(x, lang.float32)) for x in (NO_PEAK, 0.0))
        self.output = lang.registers(lang.float32, (size // TILE, 4), fill=0.0)

    def start_with(self, sink: Value, has_sink: Value) -> None:
        """A sink is a logit with no value. One warp has it for the whole sequence."""
        self.peak.value = where(has_sink, maximum(sink.to(lang.float32) / self._problem.unit, NO_PEAK), NO_PEAK)
        self.total.value = where(has_sink & (first_column() == 0), 1.0, 0.0)

    @lang.function
    def attend(self, ring: WarpRing, queries: Tensor) -> None:
        """Takes the warp's tiles, of which there must be one.

        The scores' left operand has the heads twice, with an even slice of their columns above and an odd one below.
        So half of each MMA's result is used, and the even and the odd slices have accumulators of their own.
        """
        dtype, slices, reader = queries.dtype, len(self.output), StageReader()
        half, odd, row = unravel(lang.lane_index(), (2, 2, GROUP_ROWS))
        own = queries[minimum(row, len(queries) - 1)]
        q = [lang.ldmatrix(own.at((n + odd) * TILE + half * CHUNK)) for n in range(0, slices, 2)]
        columns = [divmod(n * TILE, PANEL) for n in range(slices)]
        tile, k_buffer = ring.first, ring.first_buffer
        while True:
            scores, v_buffer = lang.registers(lang.float32, (2, 2, 4), fill=0.0), ring.after(k_buffer)
            ring.wait()
            for n, (panel, column) in enumerate(columns):
                k = reader.fragments(ring.stage.moved(0, panel * PANEL), k_buffer, 0, column, True)
                for i in range(2):
                    lang.mma(scores[i, n % 2], q[n // 2], k[2 * i : 2 * i + 2], dtype)
            weights = self._weigh([x[0, e] + x[1, 2 + e] for x in scores for e in range(2)], ring.keys_from(tile))
            packed = [lang.line(weights[i : i + 2]).to(dtype) for i in (0, 2)]
            for output, (panel, column) in zip(self.output, columns, strict=True):
                v = reader.fragments(ring.stage.transposed().moved(panel * PANEL, 0), v_buffer, column, 0, False)
                lang.mma(output, v, packed, dtype)
            if tile + ring.stride >= ring.tiles:
                break
            ring.refill((k_buffer, v_buffer), tile)
            tile, k_buffer = tile + ring.stride, ring.after(v_buffer)

    def _weigh(self, scores: Sequence[Value], keys: Value) -> list[Value]:
        """Takes a thread's four scores in a tile that has so many `keys`, and returns their weights."""
        problem, pair = self._problem, first_column()
        logits = [problem.logit(x, (), lang.fast_tanh) for x in scores]
        logits = [where(pair + i < keys, x, -math.inf) for i, x in zip((0, 1, 8, 9), logits, strict=True)]
        peak = warp_reduce(maximum, pairwise(maximum, [self.peak.value, *logits]), QUAD)
        factor, *weights = (lang.fast_exp2((x - peak) * problem.unit_log2) for x in (self.peak.value, *logits))
        self.peak.value, self.total.value = peak, self.total.value * factor + pairwise(operator.add, weights)
        factors = [lang.shuffle(factor, (pair + i) * QUAD) for i in range(2)]
        for part in self.output:
            for e in range(4):
                part[e] *= factors[e % 2]
        return weights
