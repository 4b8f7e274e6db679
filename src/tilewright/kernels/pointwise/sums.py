"""An elementwise function whose last results are added up along the rows, as the gradient of a bias is.

A block takes a strip of rows, and writes one row of partial sums. So the order of the additions is fixed.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any, Self

from tilewright import lang
from tilewright.arrays.view import View
from tilewright.catalog import Launch
from tilewright.kernels.common import ceil_div, cluster_number, divide, pdl_sync
from tilewright.kernels.pointwise.arguments import PointwiseArguments
from tilewright.kernels.pointwise.kernel import PointwiseKernel, load_line, refs_at
from tilewright.lang import Tensor, Value
from tilewright.lang.parameters import VECTOR_BYTES
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.trace import current
from tilewright.runtime.call import Call, array_at
from tilewright.runtime.kernel import kernel
from tilewright.runtime.specs import EITHER_WAY

STRIP_ROWS = 64

_WARPS = 8
_ROWS_IN_FLIGHT = 2


class ColumnSumsArguments(PointwiseArguments):
    """The first input is a matrix, and the others broadcast to it. The last `sums` outputs have a row per strip."""

    name = "elementwise_sums"
    sums: int

    @classmethod
    def of(cls, call: Call, inputs: int, sums: int, function: Callable[..., Any], key: Hashable) -> Self:
        """The arguments of a call whose values after the `inputs` are new row-major arrays, or views of such."""
        self = object.__new__(cls)
        self.function = self.user_function = function
        self.user_key, self.input_count, self.sums = key, inputs, sums
        self._bind(call)
        items = self._read_inputs(call)
        self.inputs = [x.broadcast_to(items[0].shape) if type(x) is View else x for x in items]
        self.output_slots, self.is_empty = range(inputs, len(call.items)), False
        self.outputs = [array_at(call, slot) for slot in self.output_slots]
        self._describe()
        self.kind = self.kind, sums
        return self


@kernel
def pointwise_sums(
    config: ColumnSums, function: Callable[..., Any], backwards: Value, *operands: Tensor | Value
) -> None:
    """A warp lies along a row, and the warps take the strip's rows by turns."""
    inputs, outputs, lanes = operands[: -config.outputs], operands[-config.outputs :], config.lanes
    whole: Any = outputs[: -config.sums]
    partials: Any = outputs[-config.sums :]
    rows, columns = inputs[0].shape  # type: ignore[union-attr]
    strip, tile = divide(cluster_number(backwards).to(current().index_dtype), ceil_div(columns, WARP_SIZE * lanes))
    warp, lane = divmod(lang.thread_index(), WARP_SIZE)
    column, totals = (tile * WARP_SIZE + lane) * lanes, [lang.registers(x.dtype, lanes, fill=0) for x in partials]
    pdl_sync(config.pdl)

    for turn in lang.loop(0, STRIP_ROWS, _WARPS * _ROWS_IN_FLIGHT, unroll=1):
        tops = [strip * STRIP_ROWS + turn + warp + i * _WARPS for i in range(_ROWS_IN_FLIGHT)]
        exist = [(row < rows) & (column < columns) for row in tops]
        loaded = [
            [load_line(x, 0, lanes, exists) for x in refs_at(inputs, row, column)]
            for row, exists in zip(tops, exist, strict=True)
        ]
        for row, exists, elements in zip(tops, exist, loaded, strict=True):
            if exists:
                returned = [function(*(x[i] for x in elements)) for i in range(lanes)]
                results = [lang.line(x) for x in zip(*(x if type(x) is tuple else (x,) for x in returned), strict=True)]
                for out, line in zip(whole, results, strict=False):
                    out.store((row, column), line)
                for total, line in zip(totals, results[len(whole) :], strict=True):
                    total.store(0, total.load(0, lanes) + line.to(total.dtype))

    # The warps' sums meet in shared memory, where each thread adds up one column.
    stages = {x.dtype: lang.shared(x.dtype, (_WARPS, WARP_SIZE * lanes)) for x in partials}
    for number, (out, total) in enumerate(zip(partials, totals, strict=True)):
        stage, own = stages[out.dtype], lang.thread_index()
        if number:
            lang.sync_block()
        stage.store((warp, lane * lanes), total.load(0, lanes))
        lang.sync_block()
        if own < WARP_SIZE * lanes and tile * WARP_SIZE * lanes + own < columns:
            out[strip, tile * WARP_SIZE * lanes + own] = sum(stage[i, own] for i in range(_WARPS))


class ColumnSums(PointwiseKernel):
    """It is for GPUs. On the host a second pass, which the compiler can vectorize, is the quicker."""

    operation = ColumnSumsArguments
    function = pointwise_sums

    @classmethod
    def generate_kernels(cls, args: PointwiseArguments) -> Iterator[Self]:
        for vector in (True, False):
            yield cls(args, None, [axis == 1 for axis in args.contiguous_axes], vector)

    def configure(self, args: Any) -> tuple[int, tuple[int, ...]]:
        """The partial sums are few, so their width does not shorten a line."""
        self.sums, views = args.sums, list(args.operands.values())[: -args.sums]
        if self.lanes > 1:
            widths = [x.dtype.itemsize for x, axis in zip(views, args.contiguous_axes, strict=False) if axis == 1]
            self.lanes = VECTOR_BYTES // max(widths)
        return _WARPS * WARP_SIZE, (STRIP_ROWS, WARP_SIZE * self.lanes, self.sums)

    def launch(self, args: PointwiseArguments, workspace: View | None) -> Launch:
        strips, columns = args.outputs[-1].shape
        grid = strips * ceil_div(columns, self.tile[1])
        return Launch(self.config, args.fixed_function, EITHER_WAY, *args.inputs, *args.outputs, grid=grid)
