"""In these kernels a block takes a tile of rows, whatever the strides and the rank."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, Self

from tilewright import lang
from tilewright.arrays.view import View
from tilewright.catalog import Launch
from tilewright.kernels.common import ceil_div, cluster_number, pdl_sync, permuted, unravel
from tilewright.kernels.pointwise.arguments import ElementwiseArguments, FillArguments, PointwiseArguments
from tilewright.kernels.pointwise.kernel import PointwiseKernel
from tilewright.kernels.pointwise.transform import LineRefs, refs_at, transform, transform_scalars
from tilewright.lang import Tensor, Value
from tilewright.lang.trace import current
from tilewright.lang.values import Index, where
from tilewright.runtime.kernel import kernel
from tilewright.runtime.specs import EITHER_WAY, FORWARDS
from tilewright.targets.cpu import CPU

_MIN_THREADS_PER_ROW = 8  # This many threads side by side share whole cache lines.
_HOST_TRANSPOSE_COLUMNS = 32  # Over this many columns, a transposed operand stays in the L1 cache.


@kernel
def pointwise_rows(
    config: RowsKernel,
    function: Callable[..., Any],
    backwards: Value | bool,
    shift: Value,
    tiles_per_row: Value,
    *operands: Tensor | Value,
) -> None:
    """`1 << shift` threads lie along a row, and each row is cut into `tiles_per_row` tiles."""
    tensors, index_dtype = permuted(operands, config.order), current().index_dtype
    inputs, outputs = tensors[: -config.outputs], tensors[-config.outputs :]
    *outer, size = tensors[-1].shape
    thread, tile = lang.thread_index(), cluster_number(backwards)
    row: tuple[Value, ...] = ()
    width: Index = config.threads
    if outer:
        shift, tiles_per_row = shift.to(lang.int32), tiles_per_row.to(index_dtype)
        width = 1 << shift
        row_tile, tile = unravel(tile, (0, tiles_per_row))
        row = unravel(row_tile * (config.threads >> shift) + (thread >> shift), outer)
        size, thread = where(row[0] < outer[0], size, 0), thread & (width - 1)
    columns = [((tile * config.unroll + i) * width + thread) * config.lanes for i in range(config.unroll)]
    lines = [LineRefs(refs_at(inputs, *row, x), refs_at(outputs, *row, x), size - x) for x in columns]
    pdl_sync(config.pdl)
    transform(function, lines, config.lanes)


@kernel
def pointwise_host(
    config: RowsKernel, function: Callable[..., Any], height: int, width: int, *operands: Tensor | Value
) -> None:
    """One thread takes `height` rows of `width` elements. The compiler vectorizes the inner loop."""
    tensors = permuted(operands, config.order)
    inputs, outputs = tensors[: -config.outputs], tensors[-config.outputs :]
    *outer, size = tensors[-1].shape
    row_tile, tile = unravel(lang.block_index().to(lang.int64), (0, (size + width - 1) // width))
    column = tile * width
    number: Any
    for number in range(row_tile * height, min((row_tile + 1) * height, math.prod(outer))):
        row = unravel(number, outer)
        line = LineRefs(refs_at(inputs, *row, column), refs_at(outputs, *row, column), min(size - column, width))
        transform_scalars(function, line)


class RowsKernel(PointwiseKernel):
    """Lines run along the output's innermost axis."""

    def __init__(self, args: PointwiseArguments, vector: bool) -> None:
        inner, self._on_host = args.inner_axis, args.machine.target is CPU
        across = next((axis for axis in args.contiguous_axes if axis not in (inner, None)), None)
        self._transposes, contiguous = across is not None, [axis == inner for axis in args.contiguous_axes]
        self.function = pointwise_host if self._on_host else pointwise_rows
        super().__init__(args, across, contiguous, vector)

    @classmethod
    def generate_kernels(cls, args: PointwiseArguments) -> Iterator[Self]:
        if args.contiguous_axes[-len(args.outputs)] == args.inner_axis:
            yield cls(args, vector=True)
        yield cls(args, vector=False)

    def configure(self, args: PointwiseArguments) -> tuple[int, tuple[int, ...]]:
        # Blocks start at a limited rate, so each must move 8 KB or so. A fill moves half what a copy does.
        threads = 256 if isinstance(args, FillArguments) else 128
        policy = args.machine.policy(args.name, threads=threads, unroll=2, scalar_unroll=16, patch=1 << 15)
        if self._on_host:
            return 1, (policy["patch"],)
        self.unroll = policy["unroll" if self.lanes > 1 else "scalar_unroll"]
        return policy["threads"], (policy["threads"] * self.unroll * self.lanes,)

    def launch(self, args: PointwiseArguments, workspace: View | None) -> Launch:
        size = args.out.shape[self.order[-1]] or 1
        if self._on_host:
            (elements,) = self.tile
            columns = min(size, _HOST_TRANSPOSE_COLUMNS if self._transposes else elements)
            rows = elements // columns
            settings: tuple[Any, ...] = rows, columns
        else:
            width = self._threads_per_row(size) if len(self.order) > 1 else self.threads
            rows, columns = self.threads // width, width * self.unroll * self.lanes
            direction = FORWARDS if self._transposes else EITHER_WAY  # Gathering leaves no register to spare.
            settings = direction, width.bit_length() - 1, ceil_div(size, columns)
        grid = ceil_div(args.size // size, rows) * ceil_div(size, columns)
        return Launch(self.config, args.fixed_function, *settings, *args.inputs, *args.outputs, grid=grid)

    def _threads_per_row(self, size: int) -> int:
        """Finds the most threads along a row that leave few of them idle at its end."""
        needed = ceil_div(size, self.unroll * self.lanes)
        width = min(self.threads, 1 << (needed - 1).bit_length())
        while width > _MIN_THREADS_PER_ROW and -needed % width * 8 > needed:
            width //= 2
        return width


class RowsElementwise(RowsKernel):
    operation = ElementwiseArguments


class RowsFill(RowsKernel):
    operation = FillArguments
