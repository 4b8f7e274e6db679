"""The thin kernels of the catalog: what they take, what they cost and how they are launched."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self, TypeVar

from tilewright import driver
from tilewright.arrays.view import View
from tilewright.base.options import options
from tilewright.catalog import KernelDesign, KernelMetadata, Launch, TensorAttributes
from tilewright.catalog.machine import Machine
from tilewright.catalog.providers.builtin import BuiltinKernel
from tilewright.catalog.providers.language import Step
from tilewright.kernels.common import ABSENT, ceil_div
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.configs.dense import HALF_DTYPES
from tilewright.kernels.gemm.kernel import MAX_COORDINATE
from tilewright.kernels.gemm.thin.arguments import DecodingGemmArguments
from tilewright.kernels.gemm.thin.kernel import Form, ThinConfig, ThinOperands, thin_gemm
from tilewright.kernels.gemm.thin.ring import (
    CHUNK,
    LINE,
    PANEL,
    SLAB_ROWS,
    STEP_BYTES,
    THREADS,
    Pace,
    count_steps,
    mapped,
)
from tilewright.lang.parameters import ALIGNED, ANY, UNIT, VECTOR_BYTES, Fixed, Spec, TensorSpec
from tilewright.lang.threads import HOPPER
from tilewright.runtime.specs import Scalar, is_wide, spec_of
from tilewright.tma.rules import STRIDE_LIMIT

A = TypeVar("A", bound=GemmArguments)

CONFIGS = {
    "hopper_thin_1": ThinConfig(1, capacity=4096),
    "hopper_thin_1_long": ThinConfig(1, capacity=8192, group=2),
    "hopper_thin_1_longest": ThinConfig(1, capacity=16384),
    "hopper_thin_8": ThinConfig(8),
    "hopper_thin_8_wide": ThinConfig(8, group=8),
    "hopper_thin_16": ThinConfig(16),
    "hopper_thin_16_wide": ThinConfig(16, group=8),
}
MAX_ROWS = 16

# These are fitted to timings on an H100 and an H200.
_LAUNCH_CYCLES, _STEP_CYCLES, _DRAM_BYTES_PER_CYCLE = 2000, 450, 2400
_LATENCY_SECONDS = 1.3e-6  # Memory is busy if so long a time's worth of bytes is in flight.
_MOST_STEPS, _STEPS_IN_WAVES = 200, 32  # SMs get unequal shares of the bandwidth, which waves of short blocks even out.
_AT_ONCE = 2**20  # With this lead, the next kernel may start as soon as the previous one has ended.
_SHORT_STEPS = 32  # The blocks of a kernel with no more steps end close together.
_LEAST_WINDOW, _LEAST_LEAD, _GAP_CYCLES, _FOLLOWING_BYTES = 2, 4, 700, 2 * STEP_BYTES


class ThinGemm(BuiltinKernel[A]):
    """The plain matmul of a few rows with 16-bit weights whose contiguous axis is K."""

    operation: ClassVar[type[GemmArguments]] = GemmArguments
    fuses = True
    costs_by_size_class = True
    _constant_weights = False

    def __init__(self, args: A, config: ThinConfig, name: str) -> None:
        self.config, self._gating = config, args.gating
        operands = {name: TensorAttributes(x.dtype, (0, 0)) for name, x in args.operands.items()}
        operands["a"] = TensorAttributes(args.a.dtype, (0, 1), LINE)
        operands |= {name: TensorAttributes(args.a.dtype, (1, 0), LINE) for name in ("b", "up") if name in operands}
        design = KernelDesign((config.rows, SLAB_ROWS * config.group, CHUNK), 1, config.stages)
        targets = "sm_90a", "simulator"
        super().__init__(KernelMetadata(name, type(self), operands, design=design, targets=targets, min_cc=HOPPER))

    @classmethod
    def generate_kernels(cls, args: A) -> Iterator[Self]:
        if args.a.dtype in HALF_DTYPES and len(args.a.shape) == 2:
            yield from (cls(args, config, name) for name, config in CONFIGS.items())

    def refusal(self, args: A) -> str | None:
        if options.batch_invariant:
            return "its order of summation is not the batch-invariant one"
        if args.gating is not self._gating:
            return "it was found for a matmul with another gating"
        if args.m > self.config.rows:
            return f"M is {args.m}, and it takes at most {self.config.rows}"
        if args.k % PANEL or not args.k:
            return f"K is {args.k}, which is not a positive multiple of {PANEL}"
        if 0 < self.config.capacity < args.k:
            return f"K is {args.k}, and it takes at most {self.config.capacity}"
        if not all(map(_has_aligned_rows, (args.a, *self._weights(args)))):
            return f"the rows of an operand are not contiguous, in order, and aligned to {VECTOR_BYTES} bytes"
        if max(args.b_columns, args.k) > MAX_COORDINATE:
            return "a size does not fit TMA's 32-bit coordinates"
        return None

    def cost(self, args: A) -> float:
        """Each step of x counts for a little, and so does a larger config, so that the leanest that fits is first."""
        grid, config = self._grid(args), self.config
        steps = self._block_steps(args, grid) * ceil_div(grid, args.machine.units)
        reading = args.b_columns * args.k * args.a.dtype.itemsize / _DRAM_BYTES_PER_CYCLE
        size = config.rows + config.capacity / 4096 + config.group / 8
        return float(_LAUNCH_CYCLES + max(reading, steps * _STEP_CYCLES) + steps + size)

    def launch(self, args: A, workspace: View | None) -> Launch:
        operands = self._operands(args, grid := self._grid(args))
        form = Form(self.config, args.gating, self._constant_weights, tuple(map(len, operands)))
        return Launch(Fixed(form, form), args.fixed_function, args.a, *itertools.chain(*operands), grid=grid)

    def _grid(self, args: A) -> int:
        """The blocks get even shares."""
        slabs, width = ceil_div(args.n, SLAB_ROWS) or 1, args.gating.width
        each = ceil_div(slabs, args.machine.units)
        if self._block_steps(args, args.machine.units) > _MOST_STEPS:
            groups = ceil_div(_STEPS_IN_WAVES, self.config.group * ceil_div(args.k, CHUNK))
            each = min(each, groups * self.config.group // width)
        return int(ceil_div(slabs, each))

    def _block_steps(self, args: A, grid: int) -> int:
        slabs = ceil_div(ceil_div(args.n, SLAB_ROWS), grid) * args.gating.width
        return int(count_steps(slabs, args.k, self.config.group, self.config.rows // SLAB_ROWS))

    def _weights(self, args: A) -> Sequence[View]:
        return [args.unsplit_b.transposed()]

    def _operands(self, args: A, grid: int) -> ThinOperands:
        x_map, weights = [mapped(args.a)] if self.config.rows > 1 else [], list(map(mapped, self._weights(args)))
        return ThinOperands(x_map, weights, args.outputs, args.extras, (), _numbers(self._pace(args)), ())

    def _pace(self, args: A) -> Pace:
        return Pace(window=self.config.stages, launch_lead=_AT_ONCE, ahead=3, gap=0)

    def _steps(self, args: A) -> list[Step]:
        args.require_results()
        return [(thin_gemm, THREADS, 1)]

    def _specs(self, args: A, arguments: Sequence[Any]) -> tuple[Spec, ...]:
        form, function, x, *others = arguments
        specs = [form, function, _aligned_spec(x)]
        of_views: dict[str, Any] = {"outputs": _any_spec, "extras": functools.partial(self._spec, args)}
        for field, count in zip(ThinOperands._fields, form.value.counts, strict=True):
            values, others = others[:count], others[count:]
            of_view = of_views.get(field, _aligned_spec)
            specs += [of_view(x) if type(x) is View else spec_of(x) for x in values]
        return tuple(specs)


class DecodingGemm(ThinGemm[DecodingGemmArguments]):
    """It loads its parameters while the kernel before it runs, and asks for those of the kernels after it."""

    operation = DecodingGemmArguments
    _constant_weights = True

    def refusal(self, args: DecodingGemmArguments) -> str | None:
        if any(x.dtype is not args.a.dtype or x.shape[1:] != (args.k,) for x in args.weights):
            return "the weights differ in dtype or in K"
        if len(args.weights) > 1 and any(x % SLAB_ROWS for x in (args.n, *(x.shape[0] for x in args.weights))):
            return f"the widths of several weights are not multiples of {SLAB_ROWS}"
        vectors = [x for x in args.norm[:2] if x is not None]
        if not all(x.shape == (args.k,) and x.dtype.is_float and _has_aligned_rows(x) for x in vectors):
            return "the norm's parameters are not aligned vectors of K floats"
        return super().refusal(args)

    def _weights(self, args: DecodingGemmArguments) -> Sequence[View]:
        return args.weights

    def _pace(self, args: DecodingGemmArguments) -> Pace:
        """Between short kernels, the next one starts so late that its first loads bridge the gap between the two.

        It must start before any block of this one has ended. An empty SM would get two of its blocks, which then take
        twice as long. So the lead grows with the steps, and beside a long kernel the next one starts at once.
        """
        config, window = self.config, min(_window(args.machine), self.config.stages)
        steps = self._block_steps(args, min(self._grid(args), args.machine.units))
        sizes = [args.b_columns * args.k, *(math.prod(x.shape) for x in args.following)]
        is_short = max(sizes) * args.a.dtype.itemsize <= _SHORT_STEPS * STEP_BYTES * args.machine.units
        if config.rows > 1 or not is_short:
            return Pace(window if is_short and args.norm else config.stages, _AT_ONCE, 0, _GAP_CYCLES)
        if steps <= config.stages:  # These loads compete with the previous kernel's, which has few if this is gated.
            return Pace(config.stages if args.gating.moves_columns else _LEAST_WINDOW, _AT_ONCE, 0, _GAP_CYCLES)
        return Pace(window, window + max(steps // 8 + 2, _LEAST_LEAD), 1, _GAP_CYCLES)

    def _operands(self, args: DecodingGemmArguments, grid: int) -> ThinOperands:
        norm = [ABSENT if x is None else x for x in args.norm]
        norm += [Fixed(args.centers, args.centers)] if norm else []
        return super()._operands(args, grid)._replace(norm=norm, following=self._following(args, grid))

    def _following(self, args: DecodingGemmArguments, grid: int) -> list[Any]:
        """If memory is idle once the ring holds all of a block's share, it asks for the start of its next one."""
        if not args.idles or self.config.rows > 1 or self._block_steps(args, grid) > self.config.stages:
            return []
        for weight in args.following[:1]:
            if weight.strides == (weight.shape[-1], 1) and _has_aligned_rows(weight):
                pitch = math.prod(weight.shape) * weight.dtype.itemsize // grid // VECTOR_BYTES * VECTOR_BYTES
                return [weight, *_numbers((pitch, min(_FOLLOWING_BYTES, pitch)))]
        return []


@functools.lru_cache(64)
def _window(machine: Machine) -> int:
    """Returns how many steps each SM must have in flight."""
    if machine.device is None or machine.device.kind != "cuda":
        return _LEAST_WINDOW
    device = driver.Device(machine.device.ordinal)
    bytes_per_second = (
        device.attribute("MEMORY_CLOCK_RATE") * 1000 * 2 * device.attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
    )
    return max(round(bytes_per_second * _LATENCY_SECONDS / machine.units / STEP_BYTES), _LEAST_WINDOW)


def _numbers(values: Sequence[int]) -> list[Scalar]:
    return [Scalar(x, -1) for x in values]


def _has_aligned_rows(x: View) -> bool:
    *pitches, step = x.strides
    offsets = [pitch * x.dtype.itemsize for pitch in pitches if x.shape[0] > 1]
    return (
        step == 1
        and x.address % VECTOR_BYTES == 0
        and all(0 < y < STRIDE_LIMIT and y % VECTOR_BYTES == 0 for y in offsets)
    )


def _aligned_spec(x: View) -> TensorSpec:
    return TensorSpec(x.dtype, (ALIGNED, UNIT)[-len(x.shape) :], True, True, is_wide(x))


def _any_spec(x: View) -> TensorSpec:
    return TensorSpec(x.dtype, (ANY, ANY), False, False, is_wide(x))


FAMILIES = ThinGemm, DecodingGemm
