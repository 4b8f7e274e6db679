"""One launch quantizes rows, or a norm of them, with a scale for each row or for each block along it.

The norms are the reduction family's own programs. They run on a `Row` whose `write` quantizes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.arrays.quant_format import WHOLE as WHOLE_AXIS
from tilewright.arrays.quant_format import QuantFormat
from tilewright.kernels.common import ceil_div, divide, pdl_sync
from tilewright.kernels.quantize.arguments import QUANTIZE
from tilewright.kernels.quantize.rounding import as_float32, max_lane, reciprocal
from tilewright.kernels.quantize.tensor import QuantizedTensor, Scaling, line_mask, load_line, store_line
from tilewright.kernels.reduce.arguments import SIGNATURES
from tilewright.kernels.reduce.configs import WHOLE, RowConfig
from tilewright.kernels.reduce.layouts import AlongLayout, Line
from tilewright.kernels.reduce.programs import PROGRAMS
from tilewright.kernels.reduce.reducers import MAX, block_reduce, pairwise
from tilewright.kernels.reduce.row import ONLY_LAUNCH, Elementwise, Operands, Outputs, Row
from tilewright.lang import Tensor, Value
from tilewright.lang.conversions import working
from tilewright.lang.math import maximum
from tilewright.lang.trace import current
from tilewright.lang.values import Index, where
from tilewright.runtime.kernel import kernel


class QuantizeRowTraits(NamedTuple):
    """These are compiled in. `threads_per_scale` neighbouring threads take each block of the format."""

    function: str
    fmt: QuantFormat
    config: RowConfig
    threads_per_scale: int
    pdl: bool

    @property
    def per_row(self) -> bool:
        return self.fmt.block == (1, WHOLE_AXIS)

    @property
    def block_length(self) -> int:
        """With one scale for the row, each line is laid out as a block."""
        return self.config.lanes if self.per_row or self.fmt.block is None else self.fmt.block[1]

    @property
    def lines_per_scale(self) -> int:
        """This many of a thread's lines lie in one block."""
        return int(ceil_div(self.block_length, self.threads_per_scale * self.config.lanes))

    @property
    def elements_per_step(self) -> int:
        blocks_per_thread = max(self.config.lines_per_thread // self.lines_per_scale, 1)
        return self.config.threads_per_row // self.threads_per_scale * blocks_per_thread * self.block_length


@kernel
def quantize_rows(
    traits: QuantizeRowTraits,
    splits: Value,
    values: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    summed: Tensor | None,
    means: Tensor | None,
    rstds: Tensor | None,
    *inputs: Any,
) -> None:
    """`splits` thread blocks share each row. `inputs` are those of the function."""
    x, config = inputs[0], traits.config
    layout = BlockwiseLayout(traits, x.shape, splits.to(current().index_dtype) if config.split else 1)
    current().resident_blocks = config.blocks_per_sm
    pdl_sync(traits.pdl)
    out = QuantizedTensor(traits.fmt, values, scales, zeros)
    row = QuantizingRow(traits, layout, out, low_precision=working(x.dtype) is not x.dtype)
    if traits.function == QUANTIZE:
        row.write(None, lambda x: x, x)
    else:
        outputs = {"summed": summed, "mean": means, "rstd": rstds}
        PROGRAMS[traits.function](row, *inputs, *map(outputs.get, SIGNATURES[traits.function].outputs))


class BlockwiseLayout(AlongLayout):
    """No line crosses the end of a block of the format. A line's `position` is the number of its block."""

    def __init__(self, traits: QuantizeRowTraits, shape: Sequence[Index], splits: Index) -> None:
        super().__init__(traits.config, shape, len(shape) - 1, splits, backwards=False, aligned=None)
        self._traits = traits
        self.blocks = divide(self.size + (traits.block_length - 1), traits.block_length)[0]
        self.lines_in_row = self.blocks * (traits.threads_per_scale * traits.lines_per_scale)

    def lines(self, step: Index) -> list[Line]:
        config, threads, lines = self.config, self._traits.threads_per_scale, self._traits.lines_per_scale
        if config.threads == 1:
            return [self.line_in_block(*divide(step, lines))]
        count, side_by_side = config.lines_per_thread // lines, config.threads_per_row // threads
        first = step * count
        blocks = [(first + i) * side_by_side + self.thread_in_row // threads for i in range(count)]
        return [self.line_in_block(block, i) for block in blocks for i in range(lines)]

    def line_in_block(self, block: Value, number: Index) -> Line:
        traits, lanes, whole = self._traits, self.config.lanes, self.config.mode == WHOLE
        offset = (number * traits.threads_per_scale + self.thread_in_row % traits.threads_per_scale) * lanes
        valid = line_mask(start := block * traits.block_length + offset, self.size, lanes, whole)
        if traits.lines_per_scale * traits.threads_per_scale * lanes > traits.block_length:
            valid = valid & line_mask(offset, traits.block_length, lanes, whole)
        return Line((start,), block, lanes, valid)

    def load(self, tensor: Tensor, line: Line) -> Value:
        return load_line(tensor[self.rows[0][0]] if tensor.ndim > 1 else tensor, line.start[0], line.lanes, line.valid)

    def store(self, tensor: Tensor, line: Line, value: Value) -> None:
        store_line(tensor[self.rows[0][0]], line.start[0], value, line.valid & self.rows[0][1])


class QuantizingRow(Row):
    """The first output of `write` goes to `out`, whatever the program has in its place."""

    layout: BlockwiseLayout

    def __init__(
        self, traits: QuantizeRowTraits, layout: BlockwiseLayout, out: QuantizedTensor, low_precision: bool
    ) -> None:
        super().__init__(layout, ONLY_LAUNCH, None, low_precision)
        self._traits, self._out = traits, out
        self._row_scaling: Scaling | None = None

    def write(self, outputs: Outputs, function: Elementwise, *operands: Tensor | None) -> None:
        def results(*elements: Value | None) -> tuple[Value, Value | None]:
            first, summed = function(*elements) if isinstance(outputs, tuple) else (function(*elements), None)
            return as_float32(first), summed

        if self._traits.per_row and self.config.loops:
            amax = self.reduce(MAX, lambda *elements: self._out.amax_terms(results(*elements)[0]), *operands)
            self._row_scaling = self._store_scaling(amax, 0, self.layout.thread_in_row == 0)
        summed = outputs[1] if isinstance(outputs, tuple) else None
        if self.on_host and not self._traits.per_row:
            self._write_on_host(summed, results, operands)
        else:
            super().write(summed, results, *operands)

    def write_lines(self, outputs: Outputs, function: Elementwise, operands: Operands, lines: Sequence[Line]) -> None:
        row, in_bounds = self.layout.rows[0]
        results = list(zip(lines, self._results(outputs, function, operands, lines), strict=True))
        count = len(lines) if self._traits.per_row else self._traits.lines_per_scale
        for first in range(0, len(lines), count):
            inverse, zero = self._row_scaling or self._scaling(results[first : first + count])
            for line, x in results[first : first + count]:
                self._out.store(row, line.start[0], x, inverse, zero, line.valid & in_bounds)

    @lang.function
    def _write_on_host(self, summed: Tensor | None, function: Elementwise, operands: Operands) -> None:
        """The host's compiler would take seconds over a block's lines side by side, so they wait in an array."""
        layout, out, lines, (row, in_bounds) = self.layout, self._out, self._traits.lines_per_scale, self.layout.rows[0]
        staged = lang.registers(lang.float32, (lines, self.config.lanes))
        for block in lang.loop(layout.split, layout.blocks, layout.splits, unroll=1).known_to_fit():
            amax = out.amax_terms(lang.line([0.0] * self.config.lanes))
            for number in lang.loop(0, lines, unroll=1):
                line = layout.line_in_block(block, number)
                x = where(line.valid, self._results(summed, function, operands, [line])[0], 0.0)
                staged.store((number, 0), x)
                amax = tuple(map(maximum, amax, out.amax_terms(x)))
            inverse, zero = self._store_scaling(tuple(map(max_lane, amax)), block, True)
            for number in lang.loop(0, lines, unroll=1):
                line = layout.line_in_block(block, number)
                x = staged.load((number, 0), line.lanes)
                out.store(row, line.start[0], x, inverse, zero, line.valid & in_bounds)

    def _results(
        self, summed: Outputs, function: Elementwise, operands: Operands, lines: Sequence[Line]
    ) -> list[Value]:
        """Computes the lines to quantize. Single lanes that are not valid are zero, and whole lines need not be."""
        results = []
        for line, elements in zip(lines, self.load_lines(operands, lines), strict=True):
            x, total = function(*elements)
            if isinstance(summed, Tensor):
                self.layout.store(summed, line, total)
            results.append(x if line.valid.lanes == 1 else where(line.valid, x, 0.0))
        return results

    def _scaling(self, results: Sequence[tuple[Line, Value]]) -> Scaling:
        """Finds the scaling of the block, or the row, of which the thread holds these lines."""
        layout, threads, lines = self.layout, self._traits.threads_per_scale, [line for line, _ in results]
        amax = [_max_of(terms, lines) for terms in zip(*(self._out.amax_terms(x) for _, x in results), strict=True)]
        if self._traits.per_row:
            return self._store_scaling(block_reduce(layout, MAX, [tuple(amax)]), 0, layout.thread_in_row == 0)
        for power in range(threads.bit_length() - 1):  # The shuffles of the terms are interleaved.
            amax = [maximum(x, lang.shuffle_xor(x, 1 << power)) for x in amax]
        is_leader = (layout.thread_in_row % threads == 0) & (lines[0].start[0] < layout.size)
        return self._store_scaling(amax, lines[0].position, is_leader)

    def _store_scaling(self, amax: Sequence[Value], block: Index, is_leader: Value | bool) -> Scaling:
        """Stores a block's scaling, and gives its scale's reciprocal and its zero point."""
        (row, in_bounds), (scale, zero) = self.layout.rows[0], self._out.scaling(amax)
        self._out.store_scaling((*row, block), (scale, zero), in_bounds & is_leader)
        return reciprocal(scale), zero


def _max_of(terms: Sequence[Value], lines: Sequence[Line]) -> Value:
    if lines[0].valid.lanes > 1:
        return max_lane(pairwise(maximum, terms))
    return pairwise(maximum, [where(line.valid, max_lane(x), 0.0) for x, line in zip(terms, lines, strict=True)])
