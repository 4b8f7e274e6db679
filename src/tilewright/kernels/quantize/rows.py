"""Quantizes rows, or a norm of them, in one launch: with a scale for each row, or for each block along it.

The norms are the reduction family's own programs. They run on a `Row` whose `write` quantizes.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tilewright import lang
from tilewright.kernels.common import pdl_sync
from tilewright.kernels.quantize.arguments import QUANTIZE
from tilewright.kernels.quantize.lines import Parts
from tilewright.kernels.quantize.rounding import as_float32, largest_of, reciprocal
from tilewright.kernels.quantize.teams import InTeams, RowTask
from tilewright.kernels.reduce import configs, exchange
from tilewright.kernels.reduce.layouts import Line
from tilewright.kernels.reduce.programs import PROGRAMS
from tilewright.kernels.reduce.reducers import LARGEST, pairwise
from tilewright.kernels.reduce.row import WHOLLY, Row
from tilewright.kernels.reduce.signatures import SIGNATURES
from tilewright.lang.conversions import working
from tilewright.lang.math import maximum
from tilewright.lang.trace import current
from tilewright.lang.values import where
from tilewright.runtime.kernel import kernel


class QuantizingRow(Row):
    """The first output of `write` goes to `parts`, whatever the program has in its place."""

    _layout: InTeams

    def __init__(self, task: RowTask, layout: InTeams, parts: Parts, coarse: bool) -> None:
        super().__init__(layout, WHOLLY, None, coarse)
        self._task, self._parts = task, parts
        self._of_row: tuple[Any, Any] | None = None

    def write(self, outputs: Any, function: Callable[..., Any], *operands: Any) -> None:
        def results(*elements: Any) -> tuple[Any, Any]:
            first, summed = function(*elements) if isinstance(outputs, tuple) else (function(*elements), None)
            return as_float32(first), summed

        if self._task.by_row and self._design.loops:
            reach = self.reduce(LARGEST, lambda *elements: self._parts.reach(results(*elements)[0]), *operands)
            self._of_row = self._settled(reach, 0, self._layout.seat == 0)
        summed = outputs[1] if isinstance(outputs, tuple) else None
        if self._alone and not self._task.by_row:
            self._write_alone(summed, results, operands)
        else:
            super().write(summed, results, *operands)

    def _write(self, outputs: Any, function: Callable[..., Any], operands: Any, lines: Sequence[Line]) -> None:
        row, own = self._layout.rows[0]
        results = list(zip(lines, self._results(outputs, function, operands, lines), strict=True))
        count = len(lines) if self._task.by_row else self._task.deep
        for first in range(0, len(lines), count):
            inverse, zero = self._of_row or self._scaling(results[first : first + count])
            for line, x in results[first : first + count]:
                self._parts.put(row, line.start[0], x, inverse, zero, line.valid & own)

    @lang.function
    def _write_alone(self, summed: Any, function: Callable[..., Any], operands: Any) -> None:
        """The host's compiler would take seconds over a block's lines side by side, so they wait in an array."""
        layout, parts, (row, own) = self._layout, self._parts, self._layout.rows[0]
        staged = lang.registers(lang.float32, (self._task.deep, self._design.lanes))
        for block in lang.loop(layout.part, layout.blocks, layout.parts, unroll=1).known_to_fit():
            reach = parts.reach(lang.line([0.0] * self._design.lanes))
            for number in lang.loop(0, self._task.deep, unroll=1):
                line = layout.line_of(block, number)
                x = where(line.valid, self._results(summed, function, operands, [line])[0], 0.0)
                staged.store((number, 0), x)
                reach = tuple(map(maximum, reach, parts.reach(x)))
            inverse, zero = self._settled(tuple(map(largest_of, reach)), block, True)
            for number in lang.loop(0, self._task.deep, unroll=1):
                line = layout.line_of(block, number)
                parts.put(row, line.start[0], staged.load((number, 0), line.lanes), inverse, zero, line.valid & own)

    def _results(self, summed: Any, function: Callable[..., Any], operands: Any, lines: Sequence[Line]) -> list[Any]:
        """The lines to quantize. Single lanes that are not valid are zero, and whole lines need not be."""
        results = []
        for line, elements in zip(lines, self._elements(operands, lines), strict=True):
            x, total = function(*elements)
            if summed is not None:
                self._layout.store(summed, line, total)
            results.append(x if line.valid.lanes == 1 else where(line.valid, x, 0.0))
        return results

    def _scaling(self, results: Sequence[tuple[Line, Any]]) -> tuple[Any, Any]:
        """Of the block or the row of which the thread holds these lines."""
        layout, lines = self._layout, [line for line, _ in results]
        reach = [_largest(terms, lines) for terms in zip(*(self._parts.reach(x) for _, x in results), strict=True)]
        if self._task.by_row:
            return self._settled(exchange.among_threads(layout, LARGEST, [tuple(reach)]), 0, layout.seat == 0)
        for power in range(self._task.seats.bit_length() - 1):
            reach = [maximum(x, lang.shuffle_xor(x, 1 << power)) for x in reach]
        leads = (layout.seat % self._task.seats == 0) & (lines[0].start[0] < layout.size)
        return self._settled(reach, lines[0].position, leads)

    def _settled(self, reach: Any, block: Any, leads: Any) -> tuple[Any, Any]:
        """Stores a block's scaling, and gives its scale's reciprocal and its zero point."""
        (row, own), (scale, zero) = self._layout.rows[0], self._parts.scaling(reach)
        self._parts.put_scaling((*row, block), (scale, zero), own & leads)
        return reciprocal(scale), zero


def _largest(terms: Sequence[Any], lines: Sequence[Line]) -> Any:
    if lines[0].valid.lanes > 1:
        return largest_of(pairwise(maximum, terms))
    return pairwise(maximum, [where(line.valid, largest_of(x), 0.0) for x, line in zip(terms, lines, strict=True)])


@kernel
def quantize_rows(task: RowTask, shares: Any, values: Any, scales: Any, zeros: Any, summed: Any, *inputs: Any) -> None:
    """`shares` blocks take each row. `inputs` are those of the function."""
    x, design = inputs[0], task.design
    layout = InTeams(task, x.shape, shares.to(current().index_dtype) if design.splits else 1)
    current().resident_blocks = configs.resident_blocks(design)
    pdl_sync(task.pdl)
    row = QuantizingRow(task, layout, Parts(task.fmt, values, scales, zeros), working(x.dtype) is not x.dtype)
    if task.function == QUANTIZE:
        row.write(None, lambda x: x, x)
    else:
        outputs = [summed if name == "summed" else None for name in SIGNATURES[task.function].outputs]
        PROGRAMS[task.function](row, *inputs, *outputs)
