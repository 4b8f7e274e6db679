"""The catalog's side of a product that is composed from components."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

from tilewright.arrays.dtypes import DType, int64
from tilewright.arrays.view import View, contiguous_strides
from tilewright.base.bounded import Choices
from tilewright.base.errors import ArgumentTypeError
from tilewright.catalog import KernelDesign, KernelMetadata, Launch
from tilewright.catalog.providers.builtin import BuiltinKernel
from tilewright.catalog.providers.language import Step
from tilewright.driver.function import MAX_GRID
from tilewright.driver.residency import shared_limit
from tilewright.kernels.common import supports_pdl
from tilewright.kernels.gemm.arguments import DEEPEST_INT32_SUM, GemmArguments
from tilewright.kernels.gemm.configs import costs
from tilewright.kernels.gemm.kernel import SUM_LANES, SUM_THREADS, composed_gemm, reader_of, sum_of_parts
from tilewright.kernels.gemm.operand_specs import MAX_COORDINATE, Later, OperandSpec
from tilewright.kernels.gemm.quantized.scales import Scales
from tilewright.kernels.tile.geometry import BlockShape, Operand
from tilewright.kernels.tile.readers import Reader
from tilewright.kernels.tile.stores import TmaStore
from tilewright.kernels.tile.tma import Tma
from tilewright.lang.keys import key_of
from tilewright.lang.parameters import Fixed, Spec
from tilewright.lang.threads import HOPPER
from tilewright.runtime.specs import Scalar, key_of_spec, spec_of, tensor_spec

if TYPE_CHECKING:
    from tilewright.kernels.gemm.composition import Composition

_NO_EPILOGUE = Fixed(None, None)
_NO, _YES = Scalar(False, -1), Scalar(True, -1)

_made: Choices[Any, ComposedGemm] = Choices(256)
_FOR_COMPOSITIONS: dict[type, type[ComposedGemm]] = {}  # by the class of the arguments


class ComposedGemm(BuiltinKernel[GemmArguments]):
    """A composition as a kernel of the catalog. To register some, yield them from a subclass's `generate_kernels`.

    A `swapped` kernel computes the transposed product: the composition's A is the call's B, and its M the call's N.
    `dtype` is the operands', if the kernel is not for whichever they have.
    """

    operation = GemmArguments
    fuses = True

    def __init__(
        self, args: GemmArguments, composition: Composition, name: str, *, swapped: bool = False, dtype: Any = None
    ) -> None:
        self.composition, self.block, self.swapped = composition, BlockShape(*composition.block), swapped
        self.gated, self.outputs, self._splits = args.gated, len(args.outputs), composition.schedule.splits
        self.pairs, self._cluster = self.gated and not self._splits, composition.cluster
        self.pdl = supports_pdl(args.machine.target)
        self._capability, self._sums = args.machine.target.capability, args.accumulator_dtype
        (a_axis, b_axis, *out_axes), operands = args.contiguous_axes, self._operands(args, dtype)
        self.operands = operands[::-1] if swapped else operands
        self._a = self._input_spec(args, a_axis, int(swapped))
        self._b = self._input_spec(args, b_axis, int(not swapped))
        self._outs = [self._output_spec(x, axis) for x, axis in zip(args.outputs, out_axes, strict=True)]
        self._operand_specs = dict(
            zip(args.operands, [self._a, *[self._b] * (1 + self.gated), *self._outs], strict=True)
        )
        targets = composition.tile.targets
        metadata = KernelMetadata(
            name,
            type(self),
            {name: passage.attributes() for name, passage in self._operand_specs.items()},
            design=KernelDesign(self.block, self._cluster, composition.mainloop.stages),
            targets=tuple(x for x in targets if x != "cpu") if composition.a.kind != "sync" else targets,
            min_cc=HOPPER if "sm_90a" in targets else (8, 0),
        )
        super().__init__(metadata)

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls.costs_by_size_class = vars(cls).get("costs_by_size_class", cls.cost is ComposedGemm.cost)
        _FOR_COMPOSITIONS.setdefault(cls.operation, cls)

    @classmethod
    def generate_kernels(cls, args: GemmArguments) -> Iterable[Self]:
        return ()

    def refusal(self, args: GemmArguments) -> str | None:
        if self._incompatibility or args.is_empty:
            return self._incompatibility
        if args.accumulator_dtype is int64 and (
            self._sums is not int64 or self.composition._sums_in_int32(args.a.dtype)
        ):
            return f"K is {args.k}, and its int32 sums may wrap beyond {DEEPEST_INT32_SUM}"
        if self._sums is int64 and args.accumulator_dtype is not int64:
            return f"it was found for a K beyond {DEEPEST_INT32_SUM}"
        for name, view in args.operands.items():
            if reason := self._operand_specs[name].refusal(name, view):
                return reason
        if args.m * args.n * args.batches > MAX_COORDINATE and self._tiles(args.m, args) > MAX_COORDINATE:
            return "the number of tiles does not fit in 32 bits"
        return None

    def cost(self, args: GemmArguments) -> float:
        return self._model.cycles(args, self._tiles(args.rounded_m, args), self._parts(args))

    def workspace_bytes(self, args: GemmArguments) -> int:
        if not self._splits:
            return 0
        return self._parts(args) * args.batches * args.m * self._pitch(args) * args.accumulator_dtype.itemsize

    def _steps(self, args: GemmArguments) -> list[Step]:
        args.require_results()
        first = composed_gemm, self.composition.threads, self._cluster
        return [first, (sum_of_parts, SUM_THREADS, 1)] if self._splits else [first]

    def launch(self, args: GemmArguments, workspace: View | None) -> Launch:
        a, b, persistent = (
            self._a.argument(args.a),
            self._b.argument(args.unsplit_b),
            self.composition.schedule.persists,
        )
        factors, parts = (b, a) if self.swapped else (a, b), self._parts(args)
        grid = min(self._tiles(args.m, args) * parts, MAX_GRID[0] // self._cluster) * self._cluster
        rest = [passage.argument(x) for passage, x in zip(self._outs, args.outputs, strict=True)]
        named = self._auxiliaries(args)
        last = (*named.values(), Fixed(tuple(named), tuple(named))) if named else ()
        if workspace is None:
            rest += [x.transposed() if type(x) is View else x for x in args.extras] if self.swapped else args.extras
            rest.append(_NO if args.extras and _reads_an_output(args) else _YES)
            return Launch(self._design, args.fixed_function, *factors, *rest, *last, grid=grid, persistent=persistent)
        shape = parts, *args.out.shape[:-1], self._pitch(args)
        sums = workspace.restrided(shape, contiguous_strides(shape))
        sums.dtype = args.accumulator_dtype
        stored = self._partials.argument(sums)
        launch = Launch(self._design, _NO_EPILOGUE, *factors, stored, _YES, *last, grid=grid, persistent=persistent)
        lines = args.batches * args.m * -(-args.n // SUM_LANES)
        launch.next_launch = Launch(
            self._design, args.fixed_function, sums, *rest, *args.extras, grid=-(-lines // SUM_THREADS)
        )
        return launch

    def _operands(self, args: GemmArguments, dtype: DType | None) -> tuple[Operand, Operand]:
        """The call's a and b."""
        a_axis, b_axis, *_ = args.contiguous_axes
        return Operand(dtype or args.a.dtype, a_axis != -2), Operand(dtype or args.b.dtype, b_axis == -2)

    def _auxiliaries(self, args: GemmArguments) -> dict[str, Any]:
        """Further arguments of the kernel, by name. The hooks below get them as the kernel has them, while tracing."""
        return {}

    def _readers(self, a: Any, b: Any, auxiliaries: dict[str, Any]) -> tuple[Reader, Reader]:
        """Those of the composition's A and B."""
        composition = self.composition
        return reader_of(a, self.operands[0], composition.a), reader_of(b, self.operands[1], composition.b)

    def _scales(self, auxiliaries: dict[str, Any]) -> tuple[Scales | None, Scales | None] | None:
        """What the accumulator scales the sums of the composition's A and B by."""
        return None

    def _bound(self, auxiliaries: dict[str, Any]) -> Composition:
        """The composition, with any component that holds run-time values put in."""
        return self.composition

    def _extras(self, extras: Sequence[Any]) -> Sequence[Any]:
        """The epilogue's arguments, as the finisher is to read them."""
        return extras

    def _tiles(self, rows: int, args: GemmArguments) -> int:
        """How many clusters' worth of output tiles there are."""
        m, n = (args.n << self.gated, rows) if self.swapped else (rows, args.n << self.gated)
        return args.batches * (-m // (self.block.m * self._cluster)) * (-n // self.block.n)

    def _parts(self, args: GemmArguments) -> int:
        if not self._splits:
            return 1
        steps, fixed = -(-args.k // self.block.k) or 1, getattr(self.composition.schedule, "parts", None)
        wanted = fixed or self._model.split_count(args, self._tiles(args.rounded_m, args))
        return -(-steps // -(-steps // wanted))  # no part is empty

    def _pitch(self, args: GemmArguments) -> int:
        return -(-(args.n << self.gated) // SUM_LANES) * SUM_LANES

    def _input_spec(self, args: GemmArguments, axis: int, role: int) -> OperandSpec:
        strategy, operand, rank = (self.composition.a, self.composition.b)[role], self.operands[role], len(args.a.shape)
        if isinstance(strategy, Tma):
            spec = Later(self.composition._map_spec, operand, bool(role), self.pairs, rank)
            return OperandSpec(operand.dtype, rank, axis or -1, axis == -2, True, False, spec)
        aligned = strategy.aligned and strategy.line_bytes > operand.dtype.itemsize
        return OperandSpec(operand.dtype, rank, axis or -aligned, axis == -2, aligned, aligned)

    def _output_spec(self, out: View, axis: int) -> OperandSpec:
        store, rank = self.composition.store, len(out.shape)
        if self._splits or not store.aligned:
            return OperandSpec(out.dtype, rank, axis, self.swapped and not self._splits, False, False)
        spec = Later(store.map_spec, out.dtype, rank) if isinstance(store, TmaStore) else None
        return OperandSpec(out.dtype, rank, -1 - self.swapped, self.swapped, True, True, spec)

    @functools.cached_property
    def _partials(self) -> OperandSpec:
        return OperandSpec(self._sums, self._a.rank + 1, -1, self.swapped, True, not self.swapped)

    @functools.cached_property
    def _model(self) -> costs.CostModel:
        return costs.GemmCostModel(self.composition, self.operands, self.swapped)

    @functools.cached_property
    def _design(self) -> Fixed:
        return Fixed(self, (self.operation, self._trace_key(), key_of(self.composition, "the composition")))

    @functools.cached_property
    def _incompatibility(self) -> str | None:
        """Why the composition cannot take arguments of this kind, whatever their sizes."""
        composition = self.composition
        outputs: list[DType] = [self._partials.dtype] if self._splits else [x.dtype for x in self._outs]
        if self.swapped and self.pairs:
            return "a swapped kernel cannot pair the halves of swiglu"
        if reason := composition.refusal(*self.operands, outputs, self.pairs):
            return reason
        needed = composition.shared_bytes(*self.operands)
        if self._capability and needed > (limit := shared_limit(self._capability)):
            return f"it needs {needed} bytes of shared memory, and a block has {limit}"
        return None

    def _trace_key(self) -> Hashable:
        """All that a trace depends on beside the composition. It holds only within this process."""
        return self.swapped, self.operands, tuple(self._operand_specs.items()), self.pdl

    def _components(self) -> tuple[Any, ...]:
        return (self.composition,)

    def _specs(self, args: GemmArguments, arguments: Sequence[Any]) -> tuple[Spec, ...]:
        factors = [self._b, self._a] if self.swapped else [self._a, self._b]
        if not self._splits:
            passages = factors + self._outs
        elif arguments[1] is _NO_EPILOGUE:
            passages = [*factors, self._partials]
        else:
            passages = [self._partials._replace(transposed=False, whole=True), *self._outs]
        ours = (
            x.spec(type(view) is View and tensor_spec(view).wide)
            for x, view in zip(passages, arguments[2:], strict=False)
        )
        first = end = len(arguments)
        if type(last := arguments[-1]) is Fixed and type(last.value) is tuple:
            first, end = end - 1 - len(last.value), end - 1
        extras = (self._extra_spec(args, x) for x in arguments[2 + len(passages) : first])
        auxiliaries = (self._auxiliary_spec(args, x) for x in arguments[first:end])
        return *arguments[:2], *ours, *extras, *auxiliaries, *arguments[end:]

    def _class_key(self, args: GemmArguments, arguments: Sequence[Any]) -> Hashable:
        if args.extras or type(arguments[-1]) is Fixed:
            return tuple(map(key_of_spec, self._specs(args, arguments)[2:]))
        if args.is_regular and not self._splits:
            return False
        return any(tensor_spec(x).wide for x in arguments if type(x) is View)

    def _auxiliary_spec(self, args: GemmArguments, x: Any) -> Spec:
        """An array's strides are 0, 1 or any, and nothing is known of its alignment."""
        return self._spec(args, x) if type(x) is View else spec_of(x)

    def _extra_spec(self, args: GemmArguments, x: Any) -> Spec:
        if type(x) is not View:
            return spec_of(x)
        # Every size that such a kernel takes gives the view whole rows, so its own class does not depend on sizes.
        whole = self._outs[0].whole and x.dtype.itemsize >= self._outs[0].dtype.itemsize
        return tensor_spec(x) if whole else self._spec(args, x)


def _reads_an_output(args: GemmArguments) -> bool:
    return any(extra.address == out.address for extra in args.extras if type(extra) is View for out in args.outputs)


_FOR_COMPOSITIONS[GemmArguments] = ComposedGemm


def kernel_of(composition: Composition, args: GemmArguments) -> ComposedGemm:
    """The kernel that a composition passed as `kernel=` stands for. It is of the operation's first class."""
    if (kernel_class := _FOR_COMPOSITIONS.get(type(args))) is None:
        raise ArgumentTypeError(f"a Composition takes GemmArguments, not {type(args).__name__}")
    key = key_of(composition, "the composition"), args.kind, args.machine
    if (kernel := _made.get(key)) is None:
        kernel = _made[key] = kernel_class(args, composition, "composition").bound_to_machine(args.machine)
    return kernel
