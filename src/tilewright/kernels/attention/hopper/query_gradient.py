"""dQ in a kernel of its own, which computes the scores and dP once more. `stream.py` has its producer.

It needs no atomics, so its bits are the same on every run. In one step a consumer warpgroup computes

    P = exp(Q K^T - lse),   dS = P (dO V^T - delta),   dQ += dS K.
"""

from typing import Any

from tilewright import lang
from tilewright.kernels.attention.hopper import scores as frag
from tilewright.kernels.attention.hopper.gradients import RowNumbers, to_score_gradients
from tilewright.kernels.attention.hopper.rings import until_break
from tilewright.kernels.attention.hopper.rows import RowMap, padded
from tilewright.kernels.attention.hopper.schedule import Schedule
from tilewright.kernels.attention.hopper.scores import LAST
from tilewright.kernels.attention.hopper.stream import NO_SPLITS, QueryRows, StepMasks, Stream, StreamConfig
from tilewright.kernels.common import divide
from tilewright.kernels.tile.mma.base import FRAGMENT_WIDTH, WARP_ROWS
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS, Descriptor, start_wgmma, wait_wgmma
from tilewright.lang.values import Index, Value
from tilewright.runtime.kernel import kernel


@kernel
def query_gradient(config: StreamConfig, tile_rows: lang.Constant[int], *arguments: Any) -> None:
    """The arguments are a `RowMap` for Q, dO, K, V and dQ, then the rows of `Sums`, and `Schedule` and `Problem`."""
    (q, d_out, k, v, dq), numbers = RowMap.each(arguments[:10]), arguments[10]
    schedule, problem = Schedule.of(arguments[11:])
    stream = Stream(config, problem, [q, d_out], k, v)
    stream.run(schedule, NO_SPLITS, lambda: Consumer(stream, numbers, tile_rows).run(dq))


class Consumer(QueryRows):
    """A thread holds two rows of the scores, of dP and of dQ. `numbers` has those of each tile of `tile_rows` rows."""

    def __init__(self, stream: Stream, numbers: lang.Tensor, tile_rows: int) -> None:
        super().__init__(stream)
        self.numbers, self.tile_rows, dim = numbers, tile_rows, self.problem.traits.dim
        self.padded_dq, self.d_scores = frag.fragments(padded(dim), fill=0.0), frag.left_operand(self.config.keys)
        self.dq = self.padded_dq[: dim // FRAGMENT_WIDTH]

    @lang.function
    def run(self, target: RowMap) -> None:
        stream = self.stream
        for _work in until_break():
            if not stream.q_ring.has_more():
                break
            numbers = self._row_numbers()
            for step in until_break():
                if self._step(numbers, step):
                    break
            wait_wgmma(0, [self.dq])
            stream.k_ring.release()
            work = stream.q_ring.work()
            if self.problem.is_padding(work.number):  # Weights of zero do not cancel a NaN in the padding's dO.
                frag.update(self.dq, lambda *_: 0.0)
            place = work.batch, work.head, work.top + self.warp * WARP_ROWS
            stream.output.store(target, place, work.segment.queries, self.padded_dq, [self.problem.scale] * 2)
            frag.update(self.dq, lambda *_: 0.0)

    def _row_numbers(self) -> RowNumbers:
        work, found = self.stream.q_ring.work(), []
        first = self.problem.first_slot(work.number, self.tile_rows)
        for head, query, exists in self.rows(work):
            tile, row = divide(query - work.query_start, self.tile_rows)
            found.append([self.numbers.load((head, first + tile, kind, row), mask=exists) for kind in range(3)])
        return RowNumbers.with_peaks(lambda kind, _, e: found[e // 2][kind], [x[2] for x in found])

    @lang.function
    def _step(self, numbers: RowNumbers, step: Index) -> Value:
        """Takes a step while dS K of the one before it still runs, and returns whether it was the last."""
        config, stream, traits, first_row = self.config, self.stream, self.problem.traits, self.warpgroup * WGMMA_ROWS
        q, d_out = (Descriptor.of(stage, stream.q_ring.buffer, first_row) for stage in stream.kept)
        scores, d_weights, buffer = frag.fragments(config.keys), frag.fragments(config.keys), stream.k_ring.wait()
        self.take_turn()
        start_wgmma([scores], q, Descriptor.of(stream.k, buffer), padded(traits.dim, frag.DEPTH), accumulate=False)

        # dP takes the registers of the previous dS, so that step must end first.
        wait_wgmma(1)
        if step > 0:
            stream.k_ring.release(behind=1)
        values = Descriptor.of(stream.v, stream.v_ring.wait())
        start_wgmma([d_weights], d_out, values, padded(traits.value_dim, frag.DEPTH), accumulate=False)
        masks = StepMasks(self, scores)
        wait_wgmma(1, [scores])
        self.give_turn()

        def release() -> None:
            stream.v_ring.release()
            if masks.has(LAST):
                stream.q_ring.release()

        to_score_gradients(self.problem, scores, d_weights, numbers, masks.to_logits, lang.function(release))
        frag.pack(d_weights, stream.dtype, self.d_scores)
        keys = Descriptor.of(stream.k.transposed(), buffer)
        start_wgmma([self.dq], frag.words(self.d_scores), keys, config.keys, accumulate=True)
        return masks.has(LAST)
