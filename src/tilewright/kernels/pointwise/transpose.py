"""This kernel transposes tiles of its inputs through shared memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, Self

from tilewright import lang
from tilewright.arrays.view import View
from tilewright.catalog import Launch
from tilewright.kernels.common import ceil_div, is_constant, pdl_sync, permuted, unravel
from tilewright.kernels.pointwise.arguments import ElementwiseArguments, PointwiseArguments
from tilewright.kernels.pointwise.kernel import PointwiseKernel
from tilewright.kernels.pointwise.transform import LineRefs, TensorRef, refs_at, transform
from tilewright.lang import Tensor, Value
from tilewright.lang.values import where
from tilewright.runtime.kernel import kernel
from tilewright.targets.cpu import CPU

_THREADS = 256
_MAX_STAGED = 4  # Further transposed inputs are gathered.
_BANK_BYTES = 4


@kernel
def pointwise_tiles(config: TiledElementwise, function: Callable[..., Any], *operands: Tensor | Value) -> None:
    tensors, (height, width) = permuted(operands, config.order), config.tile
    inputs, outputs = tensors[: -config.outputs], tensors[-config.outputs :]
    *outer, rows, columns = outputs[0].shape
    tiles = ceil_div(rows, height), ceil_div(columns, width)
    *batch, down, along = unravel(lang.block_index(), (*outer, *tiles))
    top, left = down * height, along * width

    # Transposed inputs go to shared memory, whose rows are padded by a bank to avoid conflicts.
    staged = [i for i, x in enumerate(inputs) if isinstance(x, Tensor) and is_constant(x.strides[-2], 1)]
    sources = permuted([inputs[i] for i in staged], (*range(len(outer)), -1, -2))
    stages = [lang.shared(x.dtype, (width, height + ceil_div(_BANK_BYTES, x.dtype.itemsize))) for x in sources]
    lines = [
        LineRefs(
            refs_at(sources, *batch, left + x, top + y),
            refs_at(stages, x, y),
            where(left + x < columns, rows - top - y, 0),
        )
        for x, y in _line_starts(width, height, config.lanes)
    ]
    pdl_sync(config.pdl)
    transform(lambda *elements: elements, lines, config.lanes)
    lang.sync_block()

    # The function reads them back along the output's rows.
    transposed, lines = dict(zip(staged, permuted(stages, (1, 0)), strict=True)), []
    for y, x in _line_starts(height, width, config.lanes):
        direct, results = refs_at(inputs, *batch, top + y, left + x), refs_at(outputs, *batch, top + y, left + x)
        reads = [TensorRef(transposed[i], (y, x)) if i in transposed else ref for i, ref in enumerate(direct)]
        lines.append(LineRefs(reads, results, where(top + y < rows, columns - left - x, 0)))
    transform(function, lines, config.lanes)


def _line_starts(rows: int, columns: int, lanes: int) -> list[tuple[Value, Value]]:
    """Locates the start of each of the thread's lines in a tile."""
    lines = columns // lanes
    row, column = divmod(lang.thread_index(), lines)
    return [(row + first, column * lanes) for first in range(0, rows, lang.block_size() // lines)]


class TiledElementwise(PointwiseKernel):
    """Inputs that are contiguous `across` the output's rows are read along that axis, and all else along the rows."""

    operation = ElementwiseArguments
    prefix, function = "tiled_", pointwise_tiles

    def __init__(self, args: PointwiseArguments, across: int, vector: bool) -> None:
        inner, arrays = args.inner_axis, len(args.operands) - len(args.outputs)
        staged = [i for i, axis in enumerate(args.contiguous_axes[:arrays]) if axis == across]
        contiguous = [axis == inner or i in staged[:_MAX_STAGED] for i, axis in enumerate(args.contiguous_axes)]
        super().__init__(args, across, contiguous, vector)

    @classmethod
    def generate_kernels(cls, args: PointwiseArguments) -> Iterator[Self]:
        of_inputs = args.contiguous_axes[: -len(args.outputs)]
        across = next((axis for axis in of_inputs if axis not in (args.inner_axis, None)), None)
        if across is not None and args.machine.target is not CPU:
            yield cls(args, across, vector=True)
            yield cls(args, across, vector=False)

    def configure(self, args: PointwiseArguments) -> tuple[int, tuple[int, ...]]:
        widest = max(x.dtype.itemsize for x in args.operands.values())
        return _THREADS, (128 if self.lanes >= 8 else 32 if widest == 8 and self.lanes <= 2 else 64, 64)

    def cost(self, args: PointwiseArguments) -> float:
        covered = self._tiles(args) * math.prod(self.tile)
        return super().cost(args) * max(1.0, covered / max(2 * args.size, 1))

    def launch(self, args: PointwiseArguments, workspace: View | None) -> Launch:
        return Launch(self.config, args.fixed_function, *args.inputs, *args.outputs, grid=self._tiles(args))

    def _tiles(self, args: PointwiseArguments) -> int:
        *outer, rows, columns = (args.out.shape[axis] for axis in self.order)
        height, width = self.tile
        return int(math.prod(outer) * ceil_div(rows, height) * ceil_div(columns, width))
