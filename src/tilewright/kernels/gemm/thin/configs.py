"""The thin kernels of the catalog: what they take, what they cost and how they are launched."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self, TypeVar

from tilewright.arrays.view import View
from tilewright.base.options import options
from tilewright.catalog import KernelDesign, KernelMetadata, Launch, TensorAttributes
from tilewright.catalog.providers.builtin import BuiltinKernel
from tilewright.catalog.providers.language import Step
from tilewright.kernels.common import ABSENT, ceil_div
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.configs.dense import HALF_DTYPES
from tilewright.kernels.gemm.thin.arguments import DecodingGemmArguments, Pace
from tilewright.kernels.gemm.thin.kernel import Form, ThinConfig, ThinOperands, thin_gemm
from tilewright.kernels.gemm.thin.ring import LINE, PANEL, SLAB_ROWS, THREADS, mapped
from tilewright.lang.parameters import ALIGNED, ANY, UNIT, VECTOR_BYTES, Fixed, Spec, TensorSpec
from tilewright.lang.threads import HOPPER
from tilewright.runtime.specs import Scalar, is_wide, spec_of

A = TypeVar("A", bound=GemmArguments)

CONFIGS = {
    "hopper_thin_1": ThinConfig(1, 4096),
    "hopper_thin_1_long": ThinConfig(1, 8192, 2),
    "hopper_thin_1_longest": ThinConfig(1, 16384),
    "hopper_thin_8": ThinConfig(8, group=8),
    "hopper_thin_16": ThinConfig(16, group=8),
}
MAX_ROWS = 16
PACE = Pace(ahead=4, window=5)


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
        design = KernelDesign((config.rows, SLAB_ROWS * config.group, config.chunk), 1, config.stages)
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
        if not all(map(_has_aligned_rows, self._weights(args))):
            return f"the rows of the weights are not contiguous from multiples of {VECTOR_BYTES} bytes"
        return None

    def cost(self, args: A) -> float:
        return 1e12 + self.config.rows + self.config.capacity / 1e5

    def launch(self, args: A, workspace: View | None) -> Launch:
        operands = self._operands(args)
        form = Form(self.config, args.gating, self._constant_weights, tuple(map(len, operands)))
        grid = self._grid(args)
        return Launch(Fixed(form, form), args.fixed_function, args.a, *itertools.chain(*operands), grid=grid)

    def _grid(self, args: A) -> int:
        slabs, wanted = ceil_div(args.n, SLAB_ROWS), (getattr(args, "pace", None) or PACE).grid
        return min(wanted, slabs) or int(ceil_div(slabs, ceil_div(slabs, args.machine.units) or 1))

    def _weights(self, args: A) -> Sequence[View]:
        return [args.unsplit_b.transposed()]

    def _operands(self, args: A) -> ThinOperands:
        x_map, *weights = (mapped(x, self.config.chunk) for x in (args.a, *self._weights(args)))
        x_maps = [x_map] if self.config.rows > 1 else []
        return ThinOperands(x_maps, weights, args.outputs, args.extras, (), self._pace(PACE), ())

    def _pace(self, pace: Pace) -> list[Scalar]:
        return _numbers([min(pace.window, self.config.stages), *pace[1:5]])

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

    def _operands(self, args: DecodingGemmArguments) -> ThinOperands:
        norm = [ABSENT if x is None else x for x in args.norm]
        norm += [Fixed(args.centers, args.centers)] if norm else []
        pace, following = args.pace or Pace(), []
        for weight, (start, stop) in zip(args.following, pace.shares, strict=False):
            pitch = weight.shape[0] * weight.shape[1] * 2 // self._grid(args) // 128 * 128
            following += [weight, *_numbers((pitch, *(int(x * pitch) // 128 * 128 for x in (start, stop))))]
        return super()._operands(args)._replace(norm=norm, pace=self._pace(pace), following=following)


def _numbers(values: Sequence[int]) -> list[Scalar]:
    return [Scalar(x, -1) for x in values]


def _has_aligned_rows(x: View) -> bool:
    *pitches, step = x.strides
    offsets = [pitch * x.dtype.itemsize for pitch in pitches if x.shape[0] > 1]
    return step == 1 and not any(offset % VECTOR_BYTES for offset in (x.address, *offsets))


def _aligned_spec(x: View) -> TensorSpec:
    return TensorSpec(x.dtype, (ALIGNED, UNIT)[-len(x.shape) :], True, True, is_wide(x))


def _any_spec(x: View) -> TensorSpec:
    return TensorSpec(x.dtype, (ANY, ANY), False, False, is_wide(x))


FAMILIES = ThinGemm, DecodingGemm
