"""The pointwise kernels, in which a thread loads all its lines, applies the function, and stores the results.

In one a block takes a tile of rows, whatever the strides and the rank. The other transposes through shared memory.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from tilewright import lang
from tilewright.arrays.view import View
from tilewright.catalog import KernelDesign, KernelMetadata, Launch, TensorAttributes
from tilewright.catalog.providers.builtin import BuiltinKernel
from tilewright.catalog.providers.language import Step
from tilewright.kernels.common import ceil_div, cluster_number, is_constant, pdl_sync, permuted, supports_pdl, unravel
from tilewright.kernels.pointwise.arguments import ElementwiseArguments, FillArguments, PointwiseArguments
from tilewright.lang import Tensor, Value
from tilewright.lang.parameters import VECTOR_BYTES, ZERO, Fixed, TensorSpec
from tilewright.lang.trace import current
from tilewright.lang.values import Index, where
from tilewright.runtime.kernel import KernelFunction, kernel
from tilewright.runtime.specs import EITHER_WAY, FORWARDS
from tilewright.targets.cpu import CPU

_SM_BYTES_PER_CYCLE = 18  # This is one SM's share of the memory bandwidth.
_SECTOR_BYTES = 32

_MIN_THREADS_PER_ROW = 8  # This many threads side by side share whole cache lines.
_HOST_TRANSPOSE_COLUMNS = 32  # Over this many columns, a transposed operand stays in the L1 cache.

_THREADS = 256
_MAX_STAGED = 4  # Further transposed inputs are gathered.
_BANK_BYTES = 4


class TensorRef(NamedTuple):
    """A line of `tensor` starts at `position`."""

    tensor: Tensor
    position: tuple[Index, ...]

    def advanced(self, elements: Index) -> tuple[Index, ...]:
        return *self.position[:-1], self.position[-1] + elements


class LineRefs(NamedTuple):
    """These locate one line of every operand. `remaining` counts elements to the row's end, and may be negative."""

    inputs: Sequence[TensorRef | Value]
    outputs: Sequence[TensorRef]
    remaining: Index


def refs_at(operands: Sequence[Tensor | Value], *position: Index) -> list[Any]:
    """Refers to the same position in each operand that is a tensor. A number stays as it is."""
    return [TensorRef(x, position) if isinstance(x, Tensor) else x for x in operands]


@lang.function
def transform(function: Callable[..., Any], lines: Sequence[LineRefs], lanes: int) -> None:
    """Every load of a whole line is in flight before the first result is needed."""
    loaded = [[load_line(x, 0, lanes, line.remaining >= lanes) for x in line.inputs] for line in lines]
    for line, elements in zip(lines, loaded, strict=True):
        if line.remaining >= lanes:
            _apply_and_store(function, elements, line.outputs, 0, lanes)
        elif lanes > 1:
            transform_scalars(function, line, unroll=1)


@lang.function
def transform_scalars(function: Callable[..., Any], line: LineRefs, unroll: int | None = None) -> None:
    """Goes to the row's end one element at a time."""
    for step in lang.loop(line.remaining, unroll=unroll):
        _apply_and_store(function, [load_line(x, step, 1, None) for x in line.inputs], line.outputs, step, 1)


def load_line(x: TensorRef | Value, step: Index, lanes: int, mask: Value | bool | None) -> list[Value]:
    """Returns the elements of a line, `step` further along its row."""
    if not isinstance(x, TensorRef):
        return [x] * lanes
    is_broadcast = is_constant(x.tensor.strides[-1], 0)
    elements = list(x.tensor.load(x.advanced(step), 1 if is_broadcast else lanes, mask=mask))
    return elements * (lanes // len(elements))


def _apply_and_store(
    function: Callable[..., Any], elements: Sequence[list[Value]], outputs: Sequence[TensorRef], step: Index, lanes: int
) -> None:
    returned = [function(*(x[lane] for x in elements)) for lane in range(lanes)]
    for number, out in enumerate(outputs):
        results = [x[number] if isinstance(x, tuple) else x for x in returned]
        out.tensor.store(out.advanced(step), lang.line(results, getattr(results[0], "dtype", out.tensor.dtype)))


class PointwiseKernel(BuiltinKernel[PointwiseArguments]):
    """The kernel loops over the axes in `order`, which ends with the axis `across` and the output's innermost.

    A vector kernel moves 16 bytes of the widest operand at a time. It needs alignment only of the operands that are
    `contiguous` along its lines; it gathers from the others.
    """

    fuses = True
    prefix = ""  # It comes before "vector" or "scalar" in the kernel's name.
    function: KernelFunction

    def __init__(self, args: PointwiseArguments, across: int | None, contiguous: list[bool], vector: bool) -> None:
        order = tuple(sorted(range(len(args.out.shape)), key=lambda axis: (axis == args.inner_axis, axis == across)))
        views = args.operands
        widest = max(x.dtype.itemsize for x, skip in zip(views.values(), args.broadcasts, strict=True) if not skip)
        self.order, self.lanes = order, VECTOR_BYTES // widest if vector else 1
        self.pdl = supports_pdl(args.machine.target)
        self.outputs, (self.threads, self.tile) = len(args.outputs), self.configure(args)
        operands = {
            name: TensorAttributes(
                view.dtype,
                tuple(int(axis == unit and is_contiguous) for axis in range(len(order))),
                VECTOR_BYTES // view.dtype.itemsize if vector and is_contiguous else 1,
            )
            for (name, view), unit, is_contiguous in zip(views.items(), args.contiguous_axes, contiguous, strict=True)
        }
        name = f"{args.name}_{self.prefix}{'vector' if vector else 'scalar'}"
        super().__init__(KernelMetadata(name, type(self), operands, design=KernelDesign(self.tile)))
        self._broadcast = [name for name, broadcast in zip(views, args.broadcasts, strict=True) if broadcast and vector]
        self.config = Fixed(self, repr((name, order, operands, self.tile, self.threads, self.pdl)))

    @abc.abstractmethod
    def configure(self, args: PointwiseArguments) -> tuple[int, tuple[int, ...]]:
        """Gives the threads of a block, and its tile."""

    def refusal(self, args: PointwiseArguments) -> str | None:
        for name in self._broadcast:
            view, axis = args.operands[name], self.order[-1]
            if view.strides[axis] and view.shape[axis] > 1:
                return f"{name} has stride {view.strides[axis]} on axis {axis}, which is not 0"
        return None

    def cost(self, args: PointwiseArguments) -> float:
        """Narrow accesses fall short of the memory's speed, and a gather uses little of each sector."""
        nbytes = 0.0
        for (_, attributes), broadcast in zip(self._attributes, args.broadcasts, strict=True):
            if not broadcast:
                contiguous = 1 in attributes.stride
                nbytes += max(attributes.dtype.itemsize, 4 / self.lanes) if contiguous else _SECTOR_BYTES / 2
        return (1 + args.size * (nbytes + 1 / self.lanes)) / (_SM_BYTES_PER_CYCLE * args.machine.units)

    def _steps(self, args: PointwiseArguments) -> list[Step]:
        args.require_results()
        return [(self.function, self.threads, 1)]

    def _traits(self, args: PointwiseArguments) -> dict[str, str]:
        return {"number of inputs": str(len(args.inputs)), "innermost axis": str(self.order[-1])}

    def _spec(self, args: PointwiseArguments, view: View) -> TensorSpec:
        spec = super()._spec(args, view)
        if any(args.operands[name] is view for name in self._broadcast):
            return spec._replace(strides=tuple(ZERO if i == self.order[-1] else x for i, x in enumerate(spec.strides)))
        return spec


@kernel
def pointwise_rows(
    config: RowsElementwise,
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
    config: RowsElementwise, function: Callable[..., Any], height: int, width: int, *operands: Tensor | Value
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


class RowsElementwise(PointwiseKernel):
    """Lines run along the output's innermost axis."""

    operation: ClassVar[type[PointwiseArguments]] = ElementwiseArguments
    default_threads = 128  # Blocks start at a limited rate, so each must move 8 KB or so.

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
        policy = args.machine.policy(args.name, threads=self.default_threads, unroll=2, scalar_unroll=16, patch=1 << 15)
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


class RowsFill(RowsElementwise):
    operation = FillArguments
    default_threads = 256  # A fill moves half what a copy does.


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
