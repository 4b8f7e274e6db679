"""A norm's whole backward pass, from one read of its inputs.

Blocks are persistent. A thread has the same columns of every row that it takes, so it adds up their terms of the
weight's and the bias's gradients in registers. Each block stores those partial sums, and a second launch adds them in a
fixed order.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from tilewright import lang
from tilewright.arrays.dtypes import DType, promote
from tilewright.arrays.view import View, contiguous_strides
from tilewright.catalog import Launch
from tilewright.catalog.providers.language import Step
from tilewright.kernels.common import ABSENT, ceil_div, pdl_sync, permuted
from tilewright.kernels.reduce.arguments import FULL, ReductionArguments
from tilewright.kernels.reduce.configs import (
    RAGGED,
    SCALAR,
    TO_BOTH,
    TO_L2,
    TO_REGISTERS,
    WHOLE,
    RowConfig,
    persistent_configs_for,
)
from tilewright.kernels.reduce.kernel import RowKernel, RowTraits, aligned_operand, is_low_precision
from tilewright.kernels.reduce.layouts import AcrossLayout, AlongLayout, splat
from tilewright.kernels.reduce.programs import norm_backward, parameter_terms
from tilewright.kernels.reduce.reducers import SUM, Reducer, State
from tilewright.kernels.reduce.row import ONLY_LAUNCH, Elementwise, Row, upcast
from tilewright.lang import Tensor, Value
from tilewright.lang.conversions import working
from tilewright.lang.parameters import Fixed
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.trace import current
from tilewright.lang.values import Index
from tilewright.runtime.kernel import kernel

Lines = tuple[Value, ...]  # It has a value for each of the thread's lines.

FINAL = RowConfig(32, 8, 5, across=True, mode=SCALAR)  # The second launch has this config.
_COST_OF_LANE = {WHOLE: 1.0, RAGGED: 1.1, SCALAR: 2.0}


class LoadedRow(Row):
    """A row whose `operands` are in registers already. So are its `weights`, which serve every row."""

    def __init__(
        self,
        layout: AlongLayout,
        low_precision: bool,
        operands: Sequence[Tensor],
        loaded: Sequence[Lines],
        weight: Tensor | None,
        weights: Lines,
    ) -> None:
        super().__init__(layout, ONLY_LAUNCH, None, low_precision)
        # Room for the next row leaves room for the upcast lines, unless there is a third input.
        self._keeps_upcast = layout.config.prefetch != TO_L2 and len(operands) == 2
        for operand, values in (*zip(operands, loaded, strict=True), (weight, weights)):
            self._held |= {(id(operand), id(line)): x for line, x in zip(self.held_lines, values, strict=False)}

    def reduce(self, reducer: Reducer, term: Elementwise, *operands: Tensor | None) -> State:
        """A line past the row's end has a gradient of zero, so its terms need no mask."""
        return super().reduce(reducer._replace(from_term=lambda terms, *_: terms), term, *operands)

    def _opaque_copy(self, x: Value) -> Value:
        return x if self._keeps_upcast else super()._opaque_copy(x)


@kernel
def norm_gradients(
    traits: RowTraits,
    partials: Tensor,
    x: Tensor,
    grad: Tensor,
    means: Tensor | None,
    rstds: Tensor,
    weight: Tensor | None,
    more: Tensor | None,
    bias: Tensor | None,
    offset: Value | None,
    out: Tensor,
    twin: Tensor | None,
    normed: Tensor | None,
    *parameters: Tensor | None,
) -> None:
    """The axes of `partials` are the `parameters` that are wanted, the blocks and the columns."""
    config, full = traits.config, [y for y in (x, grad, more, out, twin, normed) if y is not None]
    inputs, statistics = [y for y in (x, grad, more) if y is not None], [y for y in (means, rstds) if y is not None]
    layout = AlongLayout(config, x.shape, traits.kept, 1, False, aligned_operand(full))
    lines, step = layout.held_lines(), lang.grid_size() * config.thread_rows
    current().resident_blocks = config.blocks_per_sm

    def start_loads(first_row: Value) -> tuple[tuple[Lines, ...], Lines]:
        """A row past the end is all zeros."""
        moved = layout.moved_to(first_row)
        masked = [line._replace(valid=line.valid & moved.rows[0][1]) for line in lines]
        elements = tuple(tuple(moved.load(y, line) for line in masked) for y in inputs)
        return elements, tuple(map(moved.load_scalars, statistics))

    def prefetch(first_row: Value) -> None:
        moved = layout.moved_to(first_row)
        for y in inputs:
            moved.prefetch(y)
        for y in statistics:  # Many prefetches of one address are slow.
            y.prefetch((*moved.rows[0][0], 0), mask=moved.rows[0][1] & (layout.thread_in_row == 0), cache="L2")

    start = layout.row_tile * config.thread_rows
    pdl_sync(traits.pdl)
    ahead: Any = None if config.prefetch == TO_L2 else start_loads(start)
    if config.prefetch == TO_BOTH:
        prefetch(start + step)
    weights = () if weight is None else tuple(upcast(layout.load(weight, line)) for line in lines)
    zeros = tuple(splat(lang.cast(0, partials.dtype), line.lanes) for line in lines)
    sums = tuple(zeros for y in parameters if y is not None)

    for first_row in lang.loop(start, math.prod(x.shape[: traits.kept]), step, unroll=1).known_to_fit():
        if config.prefetch == TO_L2:
            loaded, scalars = start_loads(first_row)
        else:
            (loaded, scalars), ahead = ahead, start_loads(first_row + step)
        if config.prefetch != TO_REGISTERS:
            prefetch(first_row + (step if config.prefetch == TO_L2 else 2 * step))
        if config.threads_per_row > WARP_SIZE:
            layout.sync_row()  # Every warp has read the last row's totals from shared memory.
        row = LoadedRow(layout.moved_to(first_row), is_low_precision(full), inputs, loaded, weight, weights)
        mean, rstd = None if means is None else upcast(scalars[0]), upcast(scalars[-1])
        terms = [parameter_terms(a, b, mean, rstd) for a, b in row.load_lines((x, grad), row.held_lines)]
        wanted = [each for each, y in zip(zip(*terms, strict=True), parameters, strict=True) if y is not None]
        sums = tuple(tuple(a + b for a, b in zip(*pair, strict=True)) for pair in zip(sums, wanted, strict=True))
        norm_backward(row, x, grad, mean, rstd, weight, more, bias, offset, out, twin, normed)

    shape = config.thread_rows, config.elements_per_step
    columns = [(layout.first_position(line), line.valid) for line in lines]
    store_partials(shape, layout.thread_row, columns, sums, [partials[i, layout.row_tile] for i in range(len(sums))])


@lang.function
def store_partials(
    shape: tuple[int, int],
    thread_row: Index,
    columns: Sequence[tuple[Index, Any]],
    sums: Sequence[Lines],
    outputs: Sequence[Tensor],
) -> None:
    """Adds up each of the `sums` over the block's rows of threads, in shared memory of this shape, into a vector.

    `columns` has where each of the thread's lines starts, and whether it is valid. Ragged rows give unlike columns.
    """
    buffer = lang.shared(outputs[0].dtype, shape)
    for number, (values, out) in enumerate(zip(sums, outputs, strict=True)):
        if number:
            lang.sync_block()
        for (column, valid), value in zip(columns, values, strict=True):
            buffer.store((thread_row, column), value, mask=valid)
        lang.sync_block()
        for column in lang.loop(lang.thread_index(), out.shape[0], lang.block_size(), unroll=4).known_to_fit():
            (out[column],) = SUM.merged([(buffer[i, column],) for i in range(shape[0])])


@kernel
def add_partials(pdl: bool, config: RowConfig, partials: Tensor, *parameters: Tensor) -> None:
    """Each of the `parameters` is a vector."""
    columns = permuted([partials[i] for i in range(len(parameters))], (1, 0))
    row = Row(AcrossLayout(config, columns[0].shape, 1, 1, False), ONLY_LAUNCH, None, low_precision=False)
    pdl_sync(pdl)
    for parameter, total in zip(parameters, row.reduce(SUM, lambda *terms: terms, *columns), strict=True):
        row.write_scalar(parameter, total)


class NormGradientsKernel(RowKernel):
    """Its config depends only on the rows' length, so a row's gradient has the same bits in any batch."""

    @classmethod
    def configs(cls, args: ReductionArguments) -> Iterator[RowConfig]:
        return persistent_configs_for(args)

    def refusal(self, args: ReductionArguments) -> str | None:
        return "there are no rows" if not args.rows else super().refusal(args)

    def cost(self, args: ReductionArguments) -> float:
        """Idle lanes cost as much as busy ones."""
        return self.config.elements_per_step * _COST_OF_LANE[self.config.mode]

    def workspace_bytes(self, args: ReductionArguments) -> int:
        return _sum_dtype(args).itemsize * math.prod(self._partials_shape(args))

    def _steps(self, args: ReductionArguments) -> list[Step]:
        return [(norm_gradients, self.config.threads, 1), (add_partials, FINAL.threads, 1)]

    def launch(self, args: ReductionArguments, workspace: View | None) -> Launch:
        assert workspace is not None
        traits, shape = self._compiled_in, self._partials_shape(args)
        partials = workspace.restrided((*shape[:2], args.size), contiguous_strides(shape))
        partials.dtype = _sum_dtype(args)
        values: list[Any] = [ABSENT if x is None else x for x in args.values.values()]
        launch = Launch(Fixed(traits, traits), partials, *values, grid=shape[1])
        vectors = [x.restrided(x.shape[-1:], x.strides[-1:]) for x in _parameters(args)]
        pdl = Fixed(traits.pdl, traits.pdl)
        launch.next_launch = Launch(pdl, Fixed(FINAL, FINAL), partials, *vectors, grid=FINAL.row_tiles(args.size))
        return launch

    def _partials_shape(self, args: ReductionArguments) -> tuple[int, int, int]:
        """A thread's ragged rows must be aligned alike, so they lie a multiple of `lanes` rows apart."""
        config = self.config
        multiple = config.lanes // math.gcd(config.lanes, config.thread_rows) if config.mode == RAGGED else 1
        resident = max(args.machine.units * config.blocks_per_sm // multiple, 1) * multiple
        pitch = WARP_SIZE * ceil_div(args.size, WARP_SIZE)
        return len(_parameters(args)), min(config.row_tiles(args.rows), resident), pitch


def _parameters(args: ReductionArguments) -> list[View]:
    return [args.operands[x] for x in args.signature.outputs if x in args.operands and args.roles[x].extent != FULL]


def _sum_dtype(args: ReductionArguments) -> DType:
    terms = (args.operands[name].dtype for name in ("x", "grad", "mean", "rstd") if name in args.operands)
    return functools.reduce(promote, map(working, terms))
