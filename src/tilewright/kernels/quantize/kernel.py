"""The catalog offers the quantizing kernels under these configs, at these costs."""

import math
from collections.abc import Iterator
from typing import Self

from tilewright import lang
from tilewright.arrays.quantized import PARTS
from tilewright.arrays.view import View
from tilewright.base.options import options
from tilewright.catalog import KernelDesign, KernelMetadata, Launch, TensorAttributes
from tilewright.catalog.providers.builtin import BuiltinKernel, format_trait
from tilewright.catalog.providers.language import Step
from tilewright.kernels.common import ABSENT, ceil_div, supports_pdl
from tilewright.kernels.quantize import patches
from tilewright.kernels.quantize.arguments import DEQUANTIZE, STATISTICS, QuantizeArguments, is_by_rows
from tilewright.kernels.quantize.patches import PatchTraits
from tilewright.kernels.quantize.rows import QuantizeRowTraits, quantize_rows
from tilewright.kernels.reduce import configs
from tilewright.kernels.reduce.configs import GATHERED, HOST_LANES, MIN_REGISTERS, REGISTERS_PER_SM, WHOLE, RowConfig
from tilewright.lang.parameters import VECTOR_BYTES, Fixed, TensorSpec
from tilewright.lang.threads import WARP_SIZE
from tilewright.runtime.specs import NARROW_LIMIT, Scalar
from tilewright.targets.cpu import CPU

_THREADS, _GATHERED_LANES, _SPARE_REGISTERS = 128, 4, 32
_MIN_THREADS_PER_SCALE = 8  # If a block has lines for so many threads, a load takes whole cache lines.

# Each of these is the threads per row and the lines per thread.
_HELD = [(8, 2), (16, 2), (32, 2), *((threads, lines) for threads in (32, 64, 128, 256, 512) for lines in (3, 4))]
_LOOPED = [(threads, lines) for threads in (32, 256, 512) for lines in (3, 4)]
_SPLIT = [(8, 2), *((threads, lines) for threads in (32, 128, 256) for lines in (2, 3, 4))]

_LAUNCH_CYCLES, _HOST_ELEMENT_CYCLES, _SM_BYTES_PER_CYCLE = 3000, 4, 18


class QuantizeKernel(BuiltinKernel[QuantizeArguments]):
    """Lines are aligned vectors in the mode `WHOLE`, and otherwise are gathered under any strides."""

    operation = QuantizeArguments
    fuses = True

    def __init__(self, args: QuantizeArguments, name: str, mode: str, tile: tuple[int, int]) -> None:
        self._function, self._format = args.function, args.format
        self._size_multiple = _lanes(args, mode) if mode == WHOLE else 1
        operands = {}
        for operand, view in args.operands.items():
            contiguous = mode == WHOLE and operand in args.vectorized_operands
            vector = VECTOR_BYTES // view.dtype.itemsize if contiguous and args.machine.target is not CPU else 1
            operands[operand] = TensorAttributes(view.dtype, (0,) * (len(view.shape) - 1) + (int(contiguous),), vector)
        self._element_bytes = sum(x.dtype.itemsize for x in _full_size_operands(args))
        super().__init__(KernelMetadata(name, type(self), operands, design=KernelDesign(tile)))

    def refusal(self, args: QuantizeArguments) -> str | None:
        if (args.function, args.format) != (self._function, self._format):
            return f"it is for {self._function} with {self._format}"
        if args.size % self._size_multiple:
            return f"a row has {args.size} elements, which is not divisible by {self._size_multiple}"
        return None

    def _traits(self, args: QuantizeArguments) -> dict[str, str]:
        return {"format": format_trait(args.format)}

    def _spec(self, args: QuantizeArguments, view: View) -> TensorSpec:
        spec = super()._spec(args, view)  # A short row still has a warp, whose threads are counted.
        return spec._replace(wide=spec.wide or args.rows * (args.size + WARP_SIZE) >= NARROW_LIMIT)


class QuantizingRowKernel(QuantizeKernel):
    """The kernel runs `quantize_rows` under one config."""

    def __init__(self, args: QuantizeArguments, traits: QuantizeRowTraits) -> None:
        self._compiled_in, self.config = traits, traits.config
        tile = self.config.thread_rows, traits.elements_per_step
        super().__init__(args, f"quantize_{self.config.name}", self.config.mode, tile)

    @classmethod
    def generate_kernels(cls, args: QuantizeArguments) -> Iterator[Self]:
        if args.function != DEQUANTIZE and is_by_rows(args.format):
            yield from (cls(args, traits) for mode in _modes(args) for traits in _row_traits(args, mode))

    def refusal(self, args: QuantizeArguments) -> str | None:
        if not self._row_fits(args):
            return f"a row has {args.size} elements, and it holds {self._compiled_in.elements_per_step}"
        return super().refusal(args)

    def cost(self, args: QuantizeArguments) -> float:
        rows = configs.MANY_ROWS if options.batch_invariant and args.conversion.is_norm else args.rows
        return configs.cycles(self.config, args, rows, self._element_bytes) if self._row_fits(args) else math.inf

    def _steps(self, args: QuantizeArguments) -> list[Step]:
        return [(quantize_rows, self.config.threads, 1)]

    def launch(self, args: QuantizeArguments, workspace: View | None) -> Launch:
        traits, operands = self._compiled_in, _values(args, *PARTS, "summed", *STATISTICS, *args.conversion.inputs)
        splits = configs.split_count(self.config, args)
        return Launch(Fixed(traits, traits), splits, *operands, grid=self.config.row_tiles(args.rows) * splits)

    def _row_fits(self, args: QuantizeArguments) -> bool:
        return self.config.loops or args.size <= self._compiled_in.elements_per_step


class PatchKernel(QuantizeKernel):
    """The kernel dequantizes, or quantizes in three launches that read `x` twice."""

    def __init__(self, args: QuantizeArguments, mode: str) -> None:
        on_host, pdl = args.machine.target is CPU, supports_pdl(args.machine.target)
        tile = 8 if mode == WHOLE and not on_host else 4, _lanes(args, mode)
        self._compiled_in = PatchTraits(args.format, *tile, mode == WHOLE, 1 if on_host else _THREADS, pdl)
        super().__init__(args, f"{args.function}_patches_{mode}", mode, tile)

    @classmethod
    def generate_kernels(cls, args: QuantizeArguments) -> Iterator[Self]:
        if not args.conversion.is_norm:
            yield from (cls(args, mode) for mode in _modes(args))

    def cost(self, args: QuantizeArguments) -> float:
        slowdown, tie_break = (1, 0) if self._compiled_in.whole else (3, 1)
        passes = 1 if args.function == DEQUANTIZE else 2
        each = _HOST_ELEMENT_CYCLES if self._compiled_in.threads == 1 else self._element_bytes / _SM_BYTES_PER_CYCLE
        return passes * (args.rows * args.size * slowdown * each / args.machine.units + _LAUNCH_CYCLES) + tie_break

    def workspace_bytes(self, args: QuantizeArguments) -> int:
        return 0 if args.function == DEQUANTIZE else 4 * _amax_words(args)

    def _steps(self, args: QuantizeArguments) -> list[Step]:
        quantizing = patches.clear_amax, patches.measure_patches, patches.round_patches
        functions = (patches.dequantize_patches,) if args.function == DEQUANTIZE else quantizing
        return [(function, self._compiled_in.threads, 1) for function in functions]

    def launch(self, args: QuantizeArguments, workspace: View | None) -> Launch:
        def launch_of(traits: PatchTraits, *operands: View | Scalar | Fixed, threads: int = 0) -> Launch:
            threads = threads or math.prod(traits.thread_shape(args.shape))
            return Launch(Fixed(traits, traits), *operands, grid=max(ceil_div(threads, traits.threads), 1))

        if workspace is None:
            return launch_of(self._compiled_in, *_values(args, "out", *PARTS))
        amaxes, operands = workspace.restrided((_amax_words(args),), (1,)), _values(args, "x", *PARTS)
        amaxes.dtype = lang.uint32
        launch = launch_of(self._compiled_in, amaxes, threads=amaxes.shape[0])
        launch.next_launch = launch_of(self._compiled_in.for_amax(), amaxes, *operands)
        launch.next_launch.next_launch = launch_of(self._compiled_in, amaxes, *operands)
        return launch


def _amax_words(args: QuantizeArguments) -> int:
    return max(math.prod(args.operands["scales"].shape) * (2 if args.format.zero_points else 1), 1)


def _lanes(args: QuantizeArguments, mode: str) -> int:
    if args.machine.target is CPU:
        return HOST_LANES
    widest = max(x.dtype.itemsize for x in _full_size_operands(args))
    return VECTOR_BYTES // widest if mode == WHOLE else _GATHERED_LANES


def _modes(args: QuantizeArguments) -> tuple[str, ...]:
    return (WHOLE, GATHERED) if args.has_unit_strides else (GATHERED,)


def _full_size_operands(args: QuantizeArguments) -> list[View]:
    return [x for name in args.vectorized_operands if len((x := args.operands[name]).shape) > 1]


def _values(args: QuantizeArguments, *names: str) -> list[View | Scalar | Fixed]:
    return [ABSENT if (x := args.values.get(name)) is None else x for name in names]


def _row_traits(args: QuantizeArguments, mode: str) -> Iterator[QuantizeRowTraits]:
    lanes, reduces = _lanes(args, mode), args.signature.reduces
    host = RowConfig(1, 1, 1, split=not reduces, mode=mode, lanes=lanes)
    traits = QuantizeRowTraits(args.function, args.format, host, 1, supports_pdl(args.machine.target))
    if mode == WHOLE and traits.block_length % lanes:
        return
    if args.machine.target is CPU:
        yield traits
        return
    # Registers hold a step's loads, or its results in float32. A gathered element takes a whole register.
    inputs = [x for x in map(args.operands.get, args.conversion.inputs) if x]
    element_bytes = max(sum(x.dtype.itemsize if mode == WHOLE else max(x.dtype.itemsize, 4) for x in inputs), 4)
    per_scale = [x for x in (1, 2, 4, 8, 16, 32) if x >= min(traits.lines_per_scale, _MIN_THREADS_PER_SCALE)]
    for shapes, loops in ((_HELD, False), (_LOOPED, True)) if reduces else ((_SPLIT, True),):
        for threads, lines in shapes:
            spare = _SPARE_REGISTERS + (8 if threads < _THREADS else 0)  # The block's threads differ in their row.
            registers = max(MIN_REGISTERS, lines * lanes * element_bytes // 4 + spare)
            config = RowConfig(threads, max(_THREADS // threads, 1), lines, loops=loops, registers=registers)
            config = config._replace(split=host.split, mode=mode, lanes=lanes)
            choices = (traits._replace(config=config, threads_per_scale=x) for x in per_scale if x <= threads)
            fitting = next((x for x in choices if lines % x.lines_per_scale == 0), None)
            if fitting is not None and registers * config.threads <= REGISTERS_PER_SM:
                yield fitting
