"""The entry points of every composed matmul, and the kernel of the catalog that launches them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, cast

from tilewright import lang
from tilewright.arrays.dtypes import DType, int64
from tilewright.arrays.view import View, contiguous_strides
from tilewright.catalog import KernelDesign, KernelMetadata, Launch, TensorAttributes
from tilewright.catalog.providers.builtin import BuiltinKernel
from tilewright.catalog.providers.language import Step
from tilewright.driver.function import MAX_GRID
from tilewright.driver.residency import shared_limit
from tilewright.kernels.common import ABSENT, ceil_div, pdl_sync, supports_pdl, unravel
from tilewright.kernels.gemm.arguments import DEEPEST_INT32_SUM, GemmArguments
from tilewright.kernels.gemm.composition import KERNEL_CLASSES, Composition
from tilewright.kernels.gemm.configs import costs
from tilewright.kernels.gemm.epilogue import UNGATED, Epilogue, Fragments
from tilewright.kernels.gemm.mainloops.promoted import CompensatedAccumulator
from tilewright.kernels.gemm.quantized.scales import ScalePair
from tilewright.kernels.gemm.schedulers import HalvedTail, SplitK, WorkTile
from tilewright.kernels.tile.loaders import Operand, Reader, Strategy, Tma, TmaReader
from tilewright.kernels.tile.mma.base import BlockShape, FragmentLayout
from tilewright.kernels.tile.readers import RealigningReader, StridedReader
from tilewright.kernels.tile.stores import DirectStore, TmaStore
from tilewright.lang.keys import key_of
from tilewright.lang.parameters import ALIGNED, ANY, UNIT, VECTOR_BYTES, Fixed, Spec, TensorSpec
from tilewright.lang.threads import HOPPER
from tilewright.lang.trace import current
from tilewright.runtime.kernel import kernel
from tilewright.runtime.specs import Mapped, Scalar, any_wide, is_wide, key_of_spec, spec_of, tensor_spec
from tilewright.tma.spec import MapSpec

A = TypeVar("A", bound=GemmArguments)
Array = lang.Tensor | lang.TensorMap

MAX_COORDINATE = 2**31 - 2**16  # A tile's far corner must fit int32 too.
_MAX_MAP_RANK = 5
_NO, _YES = Scalar(False, -1), Scalar(True, -1)
_SUM_LANES, _SUM_THREADS = 4, 128


@kernel
def composed_gemm(
    gemm: ComposedGemm[Any], epilogue: Callable[..., Any] | None, a: Array, b: Array, *others: Any
) -> None:
    """`gemm` and `epilogue` are compiled in. The other arguments are `KernelOperands`."""
    operands = KernelOperands.of((a, b, *others), len(gemm._stored))
    if not gemm.composition.mainloop.handles_pdl:
        pdl_sync(gemm.pdl)
    gemm._bound(operands.auxiliaries).multiply_under(
        gemm.mainloop_gating,
        *gemm._readers(operands.a, operands.b, operands.auxiliaries),
        tuple(operands.outputs),
        epilogue,
        gemm._extras(operands.extras),
        gemm._scales(operands.auxiliaries),
        operands.may_overlap,
    )


class KernelOperands(NamedTuple):
    """The run-time arguments of `composed_gemm`, by name. A launch takes them as one flat list.

    Attributes:
        a, b: The composition's operands, as tensors or tensor maps.
        outputs: The call's outputs or, under split-K, the workspace.
        extras: The epilogue's arguments.
        may_overlap: Whether a result may be stored twice.
        auxiliaries: What a subclass of `ComposedGemm` adds, such as scales or the ends of groups.
    """

    a: Any
    b: Any
    outputs: Sequence[Any]
    extras: Sequence[Any]
    may_overlap: Any
    auxiliaries: dict[str, Any]

    def flattened(self) -> list[Any]:
        """Returns the list. If there are auxiliaries, it ends with their names, which are compiled in."""
        flat = [self.a, self.b, *self.outputs, *self.extras, self.may_overlap]
        names = tuple(self.auxiliaries)
        return [*flat, *self.auxiliaries.values(), Fixed(names, names)] if names else flat

    @staticmethod
    def of(flat: Sequence[Any], outputs: int) -> KernelOperands:
        """Reverses `flattened`, on the host or in the kernel."""
        a, b, *rest = flat
        names, auxiliaries = rest[-1].value if type(rest[-1]) is Fixed else rest[-1], {}
        if type(names) is tuple:
            first = len(rest) - 1 - len(names)
            rest, auxiliaries = rest[:first], dict(zip(names, rest[first:-1], strict=True))
        return KernelOperands(a, b, rest[:outputs], rest[outputs:-1], rest[-1], auxiliaries)


class ComposedGemm(BuiltinKernel[A]):
    """A composition as a kernel of the catalog. To register some, yield them from a subclass's `generate_kernels`.

    A `swapped` kernel computes the transposed matmul: the composition's A is the call's B, and its M the call's N.
    `dtype` is the operands', if the kernel is not for whichever they have.
    """

    operation: ClassVar[type[GemmArguments]] = GemmArguments
    fuses = True
    _cost_factor = 1.0

    def __init__(
        self, args: A, composition: Composition, name: str, *, swapped: bool = False, dtype: DType | None = None
    ) -> None:
        self.composition, self.block, self.swapped = composition, BlockShape(*composition.block), swapped
        self._splits, self._cluster = composition.schedule.splits, composition.cluster
        # Under split-K the halves of a gate meet only in the second kernel.
        self.gating, self.mainloop_gating = args.gating, UNGATED if self._splits else args.gating
        self.pdl, self._capability = supports_pdl(args.machine.target), args.machine.target.capability
        self._accumulator_dtype = args.accumulator_dtype
        self._compensates = composition.accumulator is CompensatedAccumulator
        (a_axis, b_axis, *out_axes), operands = args.contiguous_axes, self._operands(args, dtype)
        self.operands = operands[::-1] if swapped else operands  # These are the composition's A and B.
        self._a, self._b = self._input_spec(args, a_axis, swapped), self._input_spec(args, b_axis, not swapped)
        self._outs = [self._output_spec(x, axis) for x, axis in zip(args.outputs, out_axes, strict=True)]
        specs = [self._a, *[self._b] * self.gating.width, *self._outs]
        self._operand_specs = dict(zip(args.operands, specs, strict=True))
        targets = composition.tile.targets
        metadata = KernelMetadata(
            name,
            type(self),
            {name: spec.attributes() for name, spec in self._operand_specs.items()},
            design=KernelDesign(self.block, self._cluster, composition.mainloop.stages),
            targets=tuple(x for x in targets if x != "cpu") if composition.a.kind != "sync" else targets,
            min_cc=HOPPER if "sm_90a" in targets else (8, 0),
        )
        super().__init__(metadata)

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls.costs_by_size_class = cls.cost is ComposedGemm.cost
        KERNEL_CLASSES.setdefault(cls.operation, cls)

    @classmethod
    def generate_kernels(cls, args: A) -> Iterable[Self]:
        return ()

    def refusal(self, args: A) -> str | None:
        if self._incompatibility or args.is_empty:
            return self._incompatibility
        needs_int64, found_for_int64 = args.accumulator_dtype is int64, self._accumulator_dtype is int64
        if needs_int64 and (not found_for_int64 or self.composition.accumulates_in_int32(args.a.dtype)):
            return f"K is {args.k}, and its int32 accumulators may wrap beyond {DEEPEST_INT32_SUM}"
        if found_for_int64 and not needs_int64:
            return f"it was found for a K beyond {DEEPEST_INT32_SUM}"
        for name, view in args.operands.items():
            if reason := self._operand_specs[name].refusal(name, view):
                return reason
        if args.m * args.n * args.batches > MAX_COORDINATE and self._tiles(args.m, args) > MAX_COORDINATE:
            return "the number of tiles does not fit in 32 bits"
        return None

    def cost(self, args: A) -> float:
        return self._cost_factor * self._model.cycles(args, self._tiles(args.rounded_m, args), self._parts(args))

    def workspace_bytes(self, args: A) -> int:
        if not self._splits:
            return 0
        return self._parts(args) * args.batches * args.m * self._pitch(args) * args.accumulator_dtype.itemsize

    def launch(self, args: A, workspace: View | None) -> Launch:
        a, b = self._a.argument(args.a), self._b.argument(args.unsplit_b)
        a, b = (b, a) if self.swapped else (a, b)
        outputs = [spec.argument(x) for spec, x in zip(self._outs, args.outputs, strict=True)]
        parts, persistent = self._parts(args), self.composition.schedule.persists
        grid = min(self._clusters(args) * parts, MAX_GRID[0] // self._cluster) * self._cluster
        if workspace is None:
            extras = self._extra_arguments(args) if args.extras else ()
            may_overlap = _NO if extras and _reads_an_output(args) else _YES
            operands = KernelOperands(a, b, outputs, extras, may_overlap, self._auxiliaries(args))
            return Launch(self._config, args.fixed_function, *operands.flattened(), grid=grid, persistent=persistent)

        # Under split-K the first kernel stores its accumulators in the workspace, and a second one finishes them.
        shape = parts, *args.out.shape[:-1], self._pitch(args)
        partials = workspace.restrided(shape, contiguous_strides(shape))
        partials.dtype = args.accumulator_dtype
        operands = KernelOperands(a, b, [self._stored[0].argument(partials)], (), _YES, self._auxiliaries(args))
        launch = Launch(self._config, ABSENT, *operands.flattened(), grid=grid, persistent=persistent)
        grid = ceil_div(args.batches * args.m * ceil_div(args.n, _SUM_LANES), _SUM_THREADS)
        launch.next_launch = Launch(self._sum_config, args.fixed_function, partials, *outputs, *args.extras, grid=grid)
        return launch

    def _extra_arguments(self, args: A) -> list[Any]:
        """Returns what a launch passes for the extras. Those that the composition has buffers for are tensor maps."""
        extras = [x.transposed() if type(x) is View and self.swapped else x for x in args.extras]
        if (loads := self.composition._loads) and loads.itemsizes == tuple(args.staged_extras.values()):
            for i in args.staged_extras:
                extras[i] = Mapped(extras[i], loads.map_spec(extras[i].dtype, len(extras[i].shape)))
        return extras

    # The quantized, grouped and convolution kernels override these. The last four run while the kernel is traced.

    def _operands(self, args: A, dtype: DType | None) -> tuple[Operand, Operand]:
        """Describes the call's a and b."""
        a_axis, b_axis, *_ = args.contiguous_axes
        return Operand(dtype or args.a.dtype, a_axis != -2), Operand(dtype or args.b.dtype, b_axis == -2)

    def _auxiliaries(self, args: A) -> dict[str, Any]:
        """Returns the kernel's further arguments, by name."""
        return {}

    def _bound(self, auxiliaries: dict[str, Any]) -> Composition:
        """Returns the composition, with any component that holds run-time values put in."""
        return self.composition

    def _readers(self, a: Array, b: Array, auxiliaries: dict[str, Any]) -> tuple[Reader, Reader]:
        """Returns the readers of the composition's A and B."""
        composition = self.composition
        return reader_of(a, self.operands[0], composition.a), reader_of(b, self.operands[1], composition.b)

    def _scales(self, auxiliaries: dict[str, Any]) -> ScalePair | None:
        """Returns the scales of the composition's A and B, if the accumulator applies them."""
        return None

    def _extras(self, extras: Sequence[Any]) -> Sequence[Any]:
        """Returns the epilogue's arguments, as it is to read them."""
        return extras

    # These size the launch.

    def _tiles(self, rows: int, args: A) -> int:
        """Returns how many clusters' worth of output tiles there are."""
        m, n = (args.b_columns, rows) if self.swapped else (rows, args.b_columns)
        return int(args.batches * ceil_div(m, self.block.m * self._cluster) * ceil_div(n, self.block.n))

    def _clusters(self, args: A) -> int:
        """Returns how many clusters the tiles can keep busy. Under `HalvedTail` the waves must not be made even."""
        tiles = self._tiles(args.m, args)
        if isinstance(self.composition.schedule, HalvedTail):
            return min(2 * tiles, args.machine.units // self._cluster or 1)
        return tiles

    def _parts(self, args: A) -> int:
        """Returns how many parts K is cut into. None of them is empty."""
        if not isinstance(schedule := self.composition.schedule, SplitK):
            return 1
        steps = ceil_div(args.k, self.block.k) or 1
        wanted = schedule.parts or self._model.split_count(args, self._tiles(args.rounded_m, args))
        return int(ceil_div(steps, ceil_div(steps, wanted)))

    def _pitch(self, args: A) -> int:
        """Returns the length of a row in the workspace."""
        return int(ceil_div(args.b_columns, _SUM_LANES) * _SUM_LANES)

    @functools.cached_property
    def _model(self) -> costs.CostModel:
        return costs.GemmCostModel(self.composition, self.operands, self.swapped)

    # These say which arrays the kernel takes.

    def _input_spec(self, args: A, axis: int, is_b: bool) -> OperandSpec:
        """`is_b` says that the array is the composition's B."""
        operand, rank = self.operands[is_b], len(args.a.shape)
        strategy = self.composition.b if is_b else self.composition.a
        if isinstance(strategy, Tma):
            map_spec = functools.cache(lambda: self._map_spec(is_b, rank))
            return OperandSpec(operand.dtype, rank, axis or -1, axis == -2, True, False, map_spec)
        aligned = strategy.aligned and strategy.line_bytes > operand.dtype.itemsize
        return OperandSpec(operand.dtype, rank, axis or (-1 if aligned else 0), axis == -2, aligned, aligned)

    def _map_spec(self, is_b: bool, rank: int) -> MapSpec:
        config = self.composition.load_config(self.operands[is_b], is_b, self.mainloop_gating)
        return cast(MapSpec, config.map_spec(rank))

    def _output_spec(self, out: View, axis: int) -> OperandSpec:
        store, dtype, rank = self.composition.store, out.dtype, len(out.shape)
        if self._splits or not store.aligned:
            return OperandSpec(dtype, rank, axis, self.swapped and not self._splits, False, False)
        map_spec = functools.cache(lambda: store.map_spec(dtype, rank)) if isinstance(store, TmaStore) else None
        return OperandSpec(dtype, rank, -2 if self.swapped else -1, self.swapped, True, True, map_spec)

    @functools.cached_property
    def _stored(self) -> list[OperandSpec]:
        """What `composed_gemm` writes: the outputs or, under split-K, the workspace."""
        if not self._splits:
            return self._outs
        return [OperandSpec(self._accumulator_dtype, self._a.rank + 1, -1, self.swapped, True, not self.swapped)]

    @functools.cached_property
    def _incompatibility(self) -> str | None:
        return self._kind_refusal()

    def _kind_refusal(self) -> str | None:
        """Returns why the composition cannot take arguments of this kind, whatever their sizes."""
        composition, gating = self.composition, self.mainloop_gating
        if self.swapped and gating.moves_columns:
            return "a swapped kernel cannot pair the halves of swiglu"
        if reason := composition.refusal_under(gating, *self.operands, [x.dtype for x in self._stored]):
            return reason
        needed = composition.shared_bytes(*self.operands)
        if self._capability and needed > (limit := shared_limit(self._capability)):
            return f"it needs {needed} bytes of shared memory, and a block has {limit}"
        return None

    # These say what is compiled.

    def _steps(self, args: A) -> list[Step]:
        args.require_results()
        first = composed_gemm, self.composition.threads, self._cluster
        return [first, (sum_of_parts, _SUM_THREADS, 1)] if self._splits else [first]

    @functools.cached_property
    def _config(self) -> Fixed:
        return Fixed(self, (self.operation, self._trace_key(), key_of(self.composition, "the composition")))

    @functools.cached_property
    def _sum_config(self) -> Fixed:
        """Kernels that agree in all that `sum_of_parts` reads share its binary."""
        return Fixed(self, (len(self._outs), self.gating, self._compensates, self.pdl))

    def _trace_key(self) -> Hashable:
        """Returns all that a trace depends on beside the composition. It holds only within this process."""
        specs = [(name, x._replace(map_spec=None)) for name, x in self._operand_specs.items()]  # The rest decides maps.
        return self.swapped, self.operands, tuple(specs), self.gating, self.pdl

    def _components(self) -> tuple[Any, ...]:
        return (self.composition,)

    def _specs(self, args: A, arguments: Sequence[Any]) -> tuple[Spec, ...]:
        config, epilogue, *flat = arguments
        if config is not self._config:  # The launch is that of `sum_of_parts`.
            arrays = [self._stored[0]._replace(transposed=False, whole=True), *self._outs]
            extras = [self._extra_spec(args, x) for x in flat[len(arrays) :]]
            return config, epilogue, *map(OperandSpec.spec, arrays, flat), *extras
        operands = KernelOperands.of(flat, len(self._stored))
        a, b = (self._b, self._a) if self.swapped else (self._a, self._b)
        specs = KernelOperands(
            a=a.spec(operands.a),
            b=b.spec(operands.b),
            outputs=list(map(OperandSpec.spec, self._stored, operands.outputs)),
            extras=[self._extra_spec(args, x) for x in operands.extras],
            may_overlap=spec_of(operands.may_overlap),
            auxiliaries={name: self._auxiliary_spec(args, x) for name, x in operands.auxiliaries.items()},
        )
        return config, epilogue, *specs.flattened()

    def _class_key(self, args: A, arguments: Sequence[Any]) -> Hashable:
        if args.extras or type(arguments[-1]) is Fixed:
            return tuple(map(key_of_spec, self._specs(args, arguments)[2:]))
        if args.is_regular and not self._splits:
            return False
        return any_wide(arguments)

    def _auxiliary_spec(self, args: A, x: Any) -> Spec:
        """An array's strides are 0, 1 or any, and nothing is known of its alignment."""
        return self._spec(args, x) if type(x) is View else spec_of(x)

    def _extra_spec(self, args: A, x: Any) -> Spec:
        if type(x) is not View:
            return spec_of(x)
        # Every size that such a kernel takes gives the view whole rows, so its own class does not depend on sizes.
        whole = self._outs[0].whole and x.dtype.itemsize >= self._outs[0].dtype.itemsize
        return tensor_spec(x) if whole else self._spec(args, x)


KERNEL_CLASSES[GemmArguments] = ComposedGemm


@kernel
def sum_of_parts(gemm: ComposedGemm[Any], function: Callable[..., Any], parts: lang.Tensor, *others: Any) -> None:
    """Split-K's second kernel. Each thread adds up one line of results in the order of K, so their bits never vary."""
    outputs, extras = others[: len(gemm._outs)], others[len(gemm._outs) :]
    shape = outputs[0].shape
    *batch, row, line = index = unravel(lang.global_index(), (*shape[:-1], ceil_div(shape[-1], _SUM_LANES)))
    column = line * _SUM_LANES
    current().resident_blocks = 1  # The compiler would otherwise spill a register to fit in more blocks than there are.
    pdl_sync(gemm.pdl)
    if index[0] < shape[0]:
        in_float64 = gemm._compensates and parts.dtype.is_float
        layout = FragmentLayout(1, gemm.gating.width, 1, _SUM_LANES, lambda *_: (0, 0))
        acc = lang.registers(lang.float64 if in_float64 else parts.dtype, layout.shape, 0)
        for part in lang.loop(parts.shape[0], unroll=2 if in_float64 else 4):
            found = parts[(part, *batch, row)]
            acc.store((0, 0, 0, 0), acc.load((0, 0, 0, 0), _SUM_LANES) + found.load(column, _SUM_LANES))
            for half in range(1, layout.columns):  # The second half of a row of pairs may start anywhere.
                for lane in range(_SUM_LANES):
                    acc[0, half, 0, lane] += found.load(shape[-1] + column + lane, mask=column + lane < shape[-1])
        fragments = Fragments(layout, lambda *at: list(acc.load((*at, 0), _SUM_LANES).to(parts.dtype)))
        epilogue = Epilogue(function, extras, outputs, DirectStore(), gemm.gating, _SUM_LANES)
        epilogue.store.store(outputs, epilogue.results(WorkTile(tuple(batch), row, column), fragments))


def reader_of(x: Array, operand: Operand, strategy: Strategy) -> Reader:
    """Returns the plain reader of a tensor or a tensor map."""
    if isinstance(x, lang.TensorMap):
        return TmaReader(x, operand.k_major)
    realigns = not strategy.aligned and x.dtype.itemsize < 4 and lang.block_size() > 1
    return (RealigningReader if realigns else StridedReader)(x, operand.k_major)


def _reads_an_output(args: GemmArguments) -> bool:
    return any(extra.address == out.address for extra in args.extras if type(extra) is View for out in args.outputs)


class OperandSpec(NamedTuple):
    """What one array of a call must be like, and the form in which the kernel gets it.

    Attributes:
        axis: The axis with a unit stride: -1, -2, or 0 for none.
        transposed: Whether the kernel gets the array with its last two axes exchanged.
        aligned: Whether its rows start on 16 bytes.
        whole: Whether they end there too.
        map_spec: Gives the tensor map, if the array goes through TMA. Most kernels are never run, so it is made late.
    """

    dtype: DType
    rank: int
    axis: int
    transposed: bool
    aligned: bool
    whole: bool
    map_spec: Callable[[], MapSpec] | None = None

    def attributes(self) -> TensorAttributes:
        return _attributes(self.dtype, self.rank, self.axis, self.aligned)

    def refusal(self, name: str, view: View) -> str | None:
        """Checks what the attributes cannot say."""
        if self.whole and (size := view.shape[self.axis]) * self.dtype.itemsize % VECTOR_BYTES:
            what = "columns" if self.axis == -1 else "rows"
            return f"the {size} {what} of {name} are not divisible by {VECTOR_BYTES // self.dtype.itemsize}"
        if self.map_spec is not None:
            if self.rank > _MAX_MAP_RANK or 0 in view.shape or min(view.strides) < 0:
                return f"TMA cannot address an empty axis, a negative stride or more than {_MAX_MAP_RANK} axes"
            if max(view.shape) > MAX_COORDINATE:
                return f"a size of {name} does not fit TMA's 32-bit coordinates"
        return None

    def argument(self, view: View) -> View | Mapped:
        """Returns what a launch passes for the array."""
        view = view.transposed() if self.transposed else view
        return view if self.map_spec is None else Mapped(view, self.map_spec())

    def spec(self, argument: View | Mapped) -> TensorSpec | MapSpec:
        """Returns the class that the argument is compiled for, which assumes only what every size has."""
        if self.map_spec is not None:
            return self.map_spec()
        unit = -3 - self.axis if self.transposed and self.axis else self.axis
        strides = tuple([UNIT if axis == unit else ALIGNED if self.aligned else ANY for axis in range(-self.rank, 0)])
        wide = type(argument) is View and is_wide(argument)
        return TensorSpec(self.dtype, strides, self.aligned, self.whole, wide)


@functools.cache
def _attributes(dtype: DType, rank: int, unit: int, aligned: bool) -> TensorAttributes:
    pattern = tuple([int(axis == unit) for axis in range(-rank, 0)])
    return TensorAttributes(dtype, pattern, VECTOR_BYTES // dtype.itemsize if aligned else 1)
