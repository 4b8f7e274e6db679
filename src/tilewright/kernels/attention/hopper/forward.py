"""The forward pass on Hopper, in the manner of FlashAttention-3. `stream.py` has its producer.

In one step a consumer warpgroup starts Q K^T for these keys and P V for the keys before, and takes the softmax while
P V runs. The steps run on from one work tile into the next, so the tensor cores do not drain. Warpgroups start their
MMAs by turns, so each softmax also runs beside the MMAs of the others.
"""

import math
from collections.abc import Sequence
from typing import Any

from tilewright import lang
from tilewright.kernels.attention.hopper import scores as frag
from tilewright.kernels.attention.hopper.results import Results
from tilewright.kernels.attention.hopper.rings import until_break
from tilewright.kernels.attention.hopper.rows import RowMap, matrix_row, padded, store_row
from tilewright.kernels.attention.hopper.scores import HIDDEN, LAST
from tilewright.kernels.attention.hopper.softmax import OnlineSoftmax, across_quad
from tilewright.kernels.attention.hopper.stream import QueryRows, Splits, StepMasks, Stream, StreamConfig
from tilewright.kernels.tile.mma.base import FRAGMENT_WIDTH, QUAD, WARP_ROWS
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS, Descriptor, start_wgmma, wait_wgmma
from tilewright.lang.values import Value, where
from tilewright.runtime.kernel import kernel


@kernel
def attend(config: StreamConfig, *arguments: Any) -> None:
    """The arguments are those of a `RowMap` for Q, K and V, and of `Results`, `Splits`, `Schedule` and `Problem`."""
    (q, k, v), (results, splits, schedule, problem) = RowMap.each(arguments[:6]), Results.of(arguments[6:])
    stream = Stream(config, problem, [q], k, v)
    stream.run(schedule, splits, lambda: Consumer(stream, results, splits).run())


class Consumer(QueryRows):
    """A thread holds two rows of the scores, of the weights and of the output."""

    def __init__(self, stream: Stream, results: Results, splits: Splits) -> None:
        super().__init__(stream)
        self.results, self.splits, traits = results, splits, self.problem.traits
        self.depth = padded(traits.dim, frag.DEPTH)
        self.query, self.weights = frag.left_operand(self.depth), frag.left_operand(self.config.keys)
        self.padded_output = frag.fragments(padded(traits.value_dim), fill=0.0)
        self.output = self.padded_output[: traits.value_dim // FRAGMENT_WIDTH]
        self.softmax = OnlineSoftmax(self.problem)

    @lang.function
    def run(self) -> None:
        if not self.stream.q_ring.has_more():
            return
        flags = self._first_step(ends_previous=False)
        for _ in until_break():
            while flags & LAST == 0:
                flags = self._step()
            if not self.stream.q_ring.has_more():
                break
            flags = self._first_step(ends_previous=True)
        self._start_values()
        self._finish_values()
        self._store(*self.softmax.state())

    @lang.function
    def _first_step(self, ends_previous: bool) -> Value:
        """Starts a work tile, while the last P V of the one before it runs."""
        stream = self.stream
        if self.config.q_in_registers:
            for i in frag.unrolled(len(self.query)):
                row = matrix_row(stream.kept[0], stream.q_ring.buffer, self.warp, i)
                for j, fragment in enumerate(lang.ldmatrix(row)):
                    self.query[i, j] = fragment.bitcast(lang.uint32)
            lang.fence_proxy_async()  # Otherwise the next tile's Q can arrive before this one has been read.
            stream.q_ring.release()
        scores, masks = self._scores(with_values=ends_previous)
        finished = self.softmax.state() if ends_previous else ()
        self.softmax.start(self._sinks())
        self._weigh(scores, masks, is_first=True)
        if ends_previous:
            self._finish_values()
            self._store(*finished)
            frag.update(self.output, lambda *_: 0.0)
        frag.pack(scores, stream.dtype, self.weights)
        self._drop_weights(masks)
        return masks.flags

    @lang.function
    def _step(self) -> Value:
        scores, masks = self._scores(with_values=True)
        rescales, factors = self._weigh(scores, masks, is_first=False)
        self._finish_values()
        frag.pack(scores, self.stream.dtype, self.weights)
        if rescales | masks.has(HIDDEN):  # Both are rare.
            frag.update(self.output, lambda x, _, e: x * factors[e // 2])
            self._drop_weights(masks)
        return masks.flags

    @lang.function
    def _scores(self, with_values: bool) -> tuple[lang.Tensor, StepMasks]:
        """Returns a step's scores, with P V of the step before still running."""
        config, stream, scores = self.config, self.stream, frag.fragments(self.config.keys)
        keys = Descriptor.of(stream.k, stream.k_ring.wait())
        in_shared = Descriptor.of(stream.kept[0], stream.q_ring.buffer, self.warpgroup * WGMMA_ROWS)
        self.take_turn()
        start_wgmma([scores], frag.words(self.query) if config.q_in_registers else in_shared, keys, self.depth, False)
        if with_values:
            self._start_values()
        self.give_turn()
        masks = StepMasks(self, scores)
        wait_wgmma(int(with_values), [scores])
        stream.k_ring.release()
        if not config.q_in_registers and masks.has(LAST):
            stream.q_ring.release()
        return scores, masks

    @lang.function
    def _weigh(self, scores: lang.Tensor, masks: StepMasks, is_first: bool) -> tuple[Any, tuple[Any, ...]]:
        """Turns scores into weights. A warp that sees none of the keys leaves the arithmetic units to the others.

        The branch also ends a basic block, or ptxas would wait for P V before it takes the exponentials.
        """
        rescales, factors = False, (1.0, 1.0)
        if not masks.has(HIDDEN):
            masks.to_logits()
            rescales, factors = self.softmax.weigh(scores, is_first)
        return rescales, factors

    def _drop_weights(self, masks: StepMasks) -> None:
        """Clears the weights of a warp that `_weigh` passed over."""
        frag.update(self.weights, lambda x, *_: where(masks.has(HIDDEN), 0, x))

    def _start_values(self) -> None:
        values = Descriptor.of(self.stream.v.transposed(), self.stream.v_ring.wait())
        start_wgmma([self.output], frag.words(self.weights), values, self.config.keys, accumulate=True)

    def _finish_values(self) -> None:
        wait_wgmma(0, [self.output])
        self.stream.v_ring.release()

    def _sinks(self) -> list[Value] | None:
        """Returns the rows' sinks as logits. Only the first split counts them."""
        if (sinks := self.problem.sinks) is None:
            return None
        work = self.stream.q_ring.work()
        wanted = [(head, exists & (work.split == 0)) for head, _, exists in self.rows(work)]
        return [where(x, sinks.load(h, mask=x).to(lang.float32) / self.problem.unit, -math.inf) for h, x in wanted]

    @lang.function
    def _store(self, peaks: Sequence[Value], parts: Sequence[Value]) -> None:
        """Normalizes and writes the output of the work tile before the latest message."""
        work, results, splits = self.stream.q_ring.work(behind=1), self.results, self.splits
        totals, is_leader = list(map(across_quad, parts)), lang.lane_index() % QUAD == 0
        factors = [where(total == 0, 0.0, lang.fast_reciprocal(total)) for total in totals]
        if splits.partials is None:
            place = work.batch, work.head, work.top + self.warp * WARP_ROWS
            self.stream.output.store(results.out, place, work.segment.queries, self.padded_output, factors)
        for row, (head, query, exists) in enumerate(self.rows(work)):
            index = work.batch, head, query
            if splits.partials is None or splits.parts == 1:
                if splits.partials is not None:
                    store_row(results.out.array[index], exists, self.output, row, factors[row])
                results.store_statistics(self.problem, index, peaks[row], totals[row], exists & is_leader)
            else:
                partial, statistics = splits.partials[(*index, work.split)], lang.line([peaks[row], totals[row]])
                store_row(partial, exists, self.output, row, factors[row])
                partial.store(self.problem.traits.value_dim, statistics, mask=exists & is_leader)
