"""Kernels in which a block takes a patch of rows, whatever the strides and the rank."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, Self

from tilewright import lang
from tilewright.arrays.view import View
from tilewright.catalog import Launch
from tilewright.kernels.common import cluster_number, pdl_sync, permuted, unravel
from tilewright.kernels.pointwise.arguments import ElementwiseArguments, FillArguments, PointwiseArguments
from tilewright.kernels.pointwise.base import Pointwise
from tilewright.kernels.pointwise.lines import Span, spots, transform, transform_each
from tilewright.lang.trace import current
from tilewright.lang.values import where
from tilewright.runtime.kernel import kernel
from tilewright.runtime.specs import EITHER_WAY, FORWARDS
from tilewright.targets.cpu import CPU

_NARROWEST = 8  # threads side by side, so that they share whole cache lines
_HOST_SQUARE = 32  # the columns of a patch over which a transposed operand stays in the nearest cache


@kernel
def pointwise_rows(
    design: Rows, function: Callable[..., Any], backwards: Any, shift: Any, patches: Any, *operands: Any
) -> None:
    """`1 << shift` threads lie along a row, and each row is cut into `patches`."""
    tensors, index_dtype = permuted(operands, design.order), current().index_dtype
    *outer, size = tensors[-1].shape
    thread, patch = lang.thread_index(), cluster_number(backwards)
    row: tuple[lang.Value, ...] = ()
    width: Any = design.threads
    if outer:
        shift, patches = shift.to(lang.int32), patches.to(index_dtype)
        width = 1 << shift
        band, patch = unravel(patch, (0, patches))
        row = unravel(band * (design.threads >> shift) + (thread >> shift), outer)
        size, thread = where(row[0] < outer[0], size, 0), thread & (width - 1)
    columns = [((patch * design.unroll + i) * width + thread) * design.lanes for i in range(design.unroll)]
    spans = [
        Span(spots(tensors[: -design.outputs], *row, x), spots(tensors[-design.outputs :], *row, x), size - x)
        for x in columns
    ]
    pdl_sync(design.pdl)
    transform(function, spans, design.lanes)


@kernel
def pointwise_host(design: Rows, function: Callable[..., Any], height: int, width: int, *operands: Any) -> None:
    """One thread takes `height` rows of `width` elements. The compiler vectorizes the inner loop."""
    tensors = permuted(operands, design.order)
    *outer, size = tensors[-1].shape
    band, patch = unravel(lang.block_index().to(lang.int64), (0, (size + width - 1) // width))
    column = patch * width
    number: Any
    for number in range(band * height, min((band + 1) * height, math.prod(outer))):
        row = unravel(number, outer)
        inputs, results = (
            spots(tensors[: -design.outputs], *row, column),
            spots(tensors[-design.outputs :], *row, column),
        )
        transform_each(function, Span(inputs, results, min(size - column, width)))


class Rows(Pointwise):
    """Lines run along the output's innermost axis."""

    def __init__(self, args: PointwiseArguments, vector: bool) -> None:
        inner, self._on_host = args.inner_axis, args.machine.target is CPU
        across = next((axis for axis in args.contiguous_axes if axis not in (inner, None)), None)
        order = sorted(range(len(args.out.shape)), key=lambda axis: (axis == inner, axis == across))
        self._transposes, contiguous = across is not None, [axis == inner for axis in args.contiguous_axes]
        function = pointwise_host if self._on_host else pointwise_rows
        super().__init__(args, "", function, tuple(order), contiguous, vector)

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
            (patch,) = self.metadata.design.tile
            columns = min(size, _HOST_SQUARE if self._transposes else patch)
            rows = patch // columns
            settings: tuple[Any, ...] = rows, columns
        else:
            width = self._width(size) if len(self.order) > 1 else self.threads
            rows, columns = self.threads // width, width * self.unroll * self.lanes
            direction = FORWARDS if self._transposes else EITHER_WAY  # gathering leaves no register to spare
            settings = direction, width.bit_length() - 1, -(-size // columns)
        grid = -(-(args.size // size) // rows) * -(-size // columns)
        return Launch(self._design, args.fixed_function, *settings, *args.inputs, *args.outputs, grid=grid)

    def _width(self, size: int) -> int:
        """The most threads along a row that leave few of them idle at its end."""
        needed = -(-size // (self.unroll * self.lanes))
        width = min(self.threads, 1 << (needed - 1).bit_length())
        while width > _NARROWEST and -needed % width * 8 > needed:
            width //= 2
        return width


class RowsElementwise(Rows):
    operation = ElementwiseArguments


class RowsFill(Rows):
    operation = FillArguments
