"""The catalog's side of quantizing: the designs on offer, and what each would cost."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, Self

from tilewright import lang
from tilewright.arrays.quantized import PARTS
from tilewright.arrays.view import View
from tilewright.base.options import options
from tilewright.catalog import KernelDesign, KernelMetadata, Launch, TensorAttributes
from tilewright.catalog.providers.builtin import BuiltinKernel, format_trait
from tilewright.catalog.providers.language import Step
from tilewright.kernels.common import supports_pdl
from tilewright.kernels.quantize import patches
from tilewright.kernels.quantize.arguments import DEQUANTIZE, NORMS, QuantizeArguments, is_by_rows
from tilewright.kernels.quantize.patches import PatchTask
from tilewright.kernels.quantize.rows import quantize_rows
from tilewright.kernels.quantize.teams import RowTask
from tilewright.kernels.reduce import configs
from tilewright.kernels.reduce.config import GATHERED, WHOLE, Design
from tilewright.lang.parameters import VECTOR_BYTES, Fixed, TensorSpec
from tilewright.lang.threads import WARP_SIZE
from tilewright.runtime.specs import NARROW_LIMIT
from tilewright.targets.cpu import CPU

_NONE = Fixed(None, None)
_MANY_ROWS = 1 << 20
_THREADS, _HOST_LANES, _GATHERED_LANES = 128, 16, 4
_FEWEST_SEATS = 8  # in a team, if a block has lines for them: a load then takes whole cache lines

# Threads along a row, and lines of each.
_HELD = [(8, 2), (16, 2), (32, 2), *((width, depth) for width in (32, 64, 128, 256, 512) for depth in (3, 4))]
_LOOPED = [(width, depth) for width in (32, 256, 512) for depth in (3, 4)]
_SPLIT = [(8, 2), *((width, depth) for width in (32, 128, 256) for depth in (2, 3, 4))]
_LEAST_REGISTERS, _SPARE_REGISTERS = 64, 32

# In cycles.
_LAUNCH, _HOST_ELEMENT, _BYTES_PER_CYCLE = 3000, 4, 18


class Quantizer(BuiltinKernel[QuantizeArguments]):
    """A kernel whose lines are aligned vectors in the mode `WHOLE`, and else are gathered under any strides."""

    operation = QuantizeArguments
    fuses = True

    def __init__(self, args: QuantizeArguments, name: str, task: Any, mode: str, tile: tuple[int, int]) -> None:
        self._task, self._kind = task, (args.function, args.format)
        self._grain = _lanes(args, mode) if mode == WHOLE else 1
        operands = {}
        for operand, view in args.operands.items():
            is_lined = mode == WHOLE and operand in args.vectorized_operands
            vector = VECTOR_BYTES // view.dtype.itemsize if is_lined and args.machine.target is not CPU else 1
            operands[operand] = TensorAttributes(view.dtype, (0,) * (len(view.shape) - 1) + (int(is_lined),), vector)
        self._element_bytes = sum(x.dtype.itemsize for x in _elements(args))
        super().__init__(KernelMetadata(name, type(self), operands, design=KernelDesign(tile)))

    def refusal(self, args: QuantizeArguments) -> str | None:
        if (args.function, args.format) != self._kind:
            return f"it is for {self._kind[0]} with {self._kind[1]}"
        if args.size % self._grain:
            return f"a row has {args.size} elements, which is not divisible by {self._grain}"
        return None

    def _traits(self, args: QuantizeArguments) -> dict[str, str]:
        return {"format": format_trait(args.format)}

    def _spec(self, args: QuantizeArguments, view: View) -> TensorSpec:
        spec = super()._spec(args, view)  # a short row still has a warp, whose threads are counted
        return spec._replace(wide=spec.wide or args.rows * (args.size + WARP_SIZE) >= NARROW_LIMIT)


class QuantizingRowKernel(Quantizer):
    """One design of `quantize_rows`."""

    _task: RowTask

    @classmethod
    def generate_kernels(cls, args: QuantizeArguments) -> Iterator[Self]:
        if args.function == DEQUANTIZE or not is_by_rows(args.format):
            return
        for mode in _modes(args):
            for task in _row_tasks(args, mode):
                tile = task.design.breadth, task.elements_per_step
                yield cls(args, f"quantize_{task.design.name}", task, mode, tile)

    def refusal(self, args: QuantizeArguments) -> str | None:
        if not self._holds(args):
            return f"a row has {args.size} elements, and it holds {self._task.elements_per_step}"
        return super().refusal(args)

    def cost(self, args: Any) -> float:
        rows = _MANY_ROWS if options.batch_invariant and args.function in NORMS else args.rows
        return configs.cycles(self._task.design, args, rows, self._element_bytes) if self._holds(args) else math.inf

    def _steps(self, args: QuantizeArguments) -> list[Step]:
        return [(quantize_rows, self._task.design.threads, 1)]

    def launch(self, args: Any, workspace: View | None) -> Launch:
        task, operands = self._task, _named(args, *PARTS, "summed", *args.conversion.inputs)
        shares = configs.parts(task.design, args)
        return Launch(Fixed(task, task), shares, *operands, grid=configs.groups(task.design, args.rows) * shares)

    def _holds(self, args: QuantizeArguments) -> bool:
        return self._task.design.loops or args.size <= self._task.elements_per_step


class PatchKernel(Quantizer):
    """Dequantizes, or quantizes in three launches that read `x` twice."""

    _task: PatchTask

    @classmethod
    def generate_kernels(cls, args: QuantizeArguments) -> Iterator[Self]:
        on_host, early = args.machine.target is CPU, supports_pdl(args.machine.target)
        for mode in _modes(args) if args.function not in NORMS else ():
            tile = 8 if mode == WHOLE and not on_host else 4, _lanes(args, mode)
            task = PatchTask(args.format, *tile, mode == WHOLE, 1 if on_host else _THREADS, early)
            yield cls(args, f"{args.function}_patches_{mode}", task, mode, tile)

    def cost(self, args: QuantizeArguments) -> float:
        count: int = args.rows * args.size * (1 if self._task.whole else 3)
        passes = 1 if args.function == DEQUANTIZE else 2
        each: float = _HOST_ELEMENT if self._task.threads == 1 else self._element_bytes / _BYTES_PER_CYCLE
        return passes * (count * each / args.machine.units + _LAUNCH) + (not self._task.whole)

    def workspace_bytes(self, args: QuantizeArguments) -> int:
        return 0 if args.function == DEQUANTIZE else 4 * self._words(args)

    def _steps(self, args: QuantizeArguments) -> list[Step]:
        steps = patches.clear_reach, patches.measure_patches, patches.round_patches
        functions = (patches.dequantize_patches,) if args.function == DEQUANTIZE else steps
        return [(function, self._task.threads, 1) for function in functions]

    def launch(self, args: QuantizeArguments, workspace: View | None) -> Launch:
        def step(task: PatchTask, *operands: Any, threads: int = 0) -> Launch:
            threads = threads or math.prod(task.counts(args.shape))
            return Launch(Fixed(task, task), *operands, grid=max(-(-threads // task.threads), 1))

        if workspace is None:
            return step(self._task, *_named(args, "out", *PARTS))
        shelf, operands = workspace.restrided((self._words(args),), (1,)), _named(args, "x", *PARTS)
        shelf.dtype = lang.uint32
        launch = step(self._task, shelf, threads=shelf.shape[0])
        launch.next_launch = step(self._task.measuring(), shelf, *operands)
        launch.next_launch.next_launch = step(self._task, shelf, *operands)
        return launch

    def _words(self, args: QuantizeArguments) -> int:
        return max(math.prod(args.operands["scales"].shape) * (1 + args.format.zero_points), 1)


def _lanes(args: QuantizeArguments, mode: str) -> int:
    """The elements in a line."""
    if args.machine.target is CPU:
        return _HOST_LANES
    return VECTOR_BYTES // max(x.dtype.itemsize for x in _elements(args)) if mode == WHOLE else _GATHERED_LANES


def _modes(args: QuantizeArguments) -> tuple[str, ...]:
    return (WHOLE, GATHERED) if args.has_unit_strides else (GATHERED,)


def _elements(args: QuantizeArguments) -> list[View]:
    """The operands that have a value for each element."""
    return [x for name in args.vectorized_operands if len((x := args.operands[name]).shape) > 1]


def _named(args: QuantizeArguments, *names: str) -> list[Any]:
    return [_NONE if (x := args.values.get(name)) is None else x for name in names]


def _row_tasks(args: QuantizeArguments, mode: str) -> Iterator[RowTask]:
    lanes, reduces = _lanes(args, mode), args.signature.reduces
    host = Design(1, 1, 1, splits=not reduces, mode=mode, lanes=lanes)
    task = RowTask(args.function, args.format, host, 1, supports_pdl(args.machine.target))
    if mode == WHOLE and task.length % lanes:
        return
    if args.machine.target is CPU:
        yield task
        return
    read = [max(x.dtype.itemsize, 4 * (mode != WHOLE)) for x in map(args.operands.get, args.conversion.inputs) if x]
    teams = [1 << power for power in range(6) if 1 << power >= min(task.deep, _FEWEST_SEATS)]
    for sizes, loops in ((_HELD, False), (_LOOPED, True)) if reduces else ((_SPLIT, True),):
        for width, depth in sizes:
            # The loads of a step or its results in float32, and more where a block's threads differ in their row.
            spare = _SPARE_REGISTERS + 8 * (width < _THREADS)
            registers = max(_LEAST_REGISTERS, depth * lanes * max(sum(read), 4) // 4 + spare)
            design = host._replace(
                width=width, breadth=max(_THREADS // width, 1), depth=depth, loops=loops, registers=registers
            )
            tasks = (task._replace(design=design, seats=seats) for seats in teams if seats <= width)
            fitting = next((x for x in tasks if depth % x.deep == 0), None)
            if fitting is not None and registers * design.threads <= configs.REGISTERS:
                yield fitting
