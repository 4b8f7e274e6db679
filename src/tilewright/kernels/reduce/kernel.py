"""One kernel function serves every row function. `RowKernel` offers it to the catalog under each config."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from tilewright import lang
from tilewright.arrays.view import View, contiguous_strides
from tilewright.base.options import options
from tilewright.catalog import KernelDesign, KernelMetadata, Launch, TensorAttributes
from tilewright.catalog.providers.builtin import BuiltinKernel
from tilewright.catalog.providers.language import Step
from tilewright.kernels.common import ABSENT, pdl_sync, supports_pdl
from tilewright.kernels.reduce.arguments import COLUMN, FULL, ROW, SIGNATURES, TABLE, ReductionArguments
from tilewright.kernels.reduce.configs import MANY_ROWS, RAGGED, WHOLE, RowConfig, configs_for, cycles, split_count
from tilewright.kernels.reduce.layouts import AcrossLayout, AlongLayout
from tilewright.kernels.reduce.programs import PROGRAMS
from tilewright.kernels.reduce.reducers import MAX_STATE
from tilewright.kernels.reduce.row import FINAL_LAUNCH, ONLY_LAUNCH, PARTIAL_LAUNCH, Row
from tilewright.lang import Tensor, Value
from tilewright.lang.conversions import working
from tilewright.lang.parameters import VECTOR_BYTES, ZERO, Fixed, TensorSpec
from tilewright.lang.threads import HOPPER, announce_block
from tilewright.lang.trace import current
from tilewright.runtime.kernel import kernel
from tilewright.runtime.specs import EITHER_WAY, FORWARDS, NARROW_LIMIT
from tilewright.targets.cpu import CPU


class RowTraits(NamedTuple):
    """These are compiled into one launch. `kept` counts the axes that are not reduced."""

    function: str
    config: RowConfig
    kept: int
    pdl: bool
    launch: int = ONLY_LAUNCH


@kernel
def reduce_rows(
    traits: RowTraits, backwards: Value | bool, splits: Value, partials: Tensor | None, *operands: Any
) -> None:
    """`splits` blocks share each row, and keep their states in `partials`. `operands` are those of the signature."""
    config, signature = traits.config, SIGNATURES[traits.function]
    roles = [*signature.inputs.values(), *signature.outputs.values()]
    full = [x for x, role in zip(operands, roles, strict=True) if role.extent == FULL and x is not None]
    problem = config, full[0].shape, traits.kept, splits.to(current().index_dtype) if config.split else 1, backwards
    layout = AcrossLayout(*problem) if config.across else AlongLayout(*problem, aligned_operand(full))
    current().resident_blocks = config.blocks_per_sm
    if config.cluster > 1:
        announce_block()
    pdl_sync(traits.pdl)
    row = Row(layout, traits.launch, partials, is_low_precision(full))
    inputs = [
        row.read_scalar(x) if role.extent == ROW and x is not None else x
        for x, role in zip(operands, signature.inputs.values(), strict=False)
    ]
    PROGRAMS[traits.function](row, *inputs, *operands[len(inputs) :])


def aligned_operand(full: Sequence[Tensor]) -> Tensor | None:
    """Finds an operand that moves as vectors, whose alignment a ragged row's lines follow."""
    return next((x for x in full if x.memory.alignment >= VECTOR_BYTES), None)


def is_low_precision(full: Sequence[Tensor]) -> bool:
    return all(working(x.dtype) is not x.dtype for x in full)


class RowKernel(BuiltinKernel[ReductionArguments]):
    """The kernel runs whichever function the arguments name, under one config."""

    operation = ReductionArguments
    fuses = True

    def __init__(self, args: ReductionArguments, config: RowConfig, operands: dict[str, TensorAttributes]) -> None:
        self.config = config
        self._compiled_in = RowTraits(args.function, config, args.kept, supports_pdl(args.machine.target))
        self._launches, self._line_axis = 2 if config.split and args.signature.reduces else 1, args.line_axis
        self._broadcast = [name for name, step in args.line_strides.items() if step == 0]
        self._vectorized = [name for name, x in operands.items() if x.alignment >= VECTOR_BYTES]
        self._element_bytes = sum(x.dtype.itemsize for name, x in operands.items() if args.roles[name].extent == FULL)
        design = KernelDesign((config.rows_per_block, config.elements_per_step), config.cluster)
        cc = HOPPER if config.cluster > 1 else (8, 0)
        super().__init__(KernelMetadata(f"reduction_{config.name}", type(self), operands, design=design, min_cc=cc))

    @classmethod
    def configs(cls, args: ReductionArguments) -> Iterable[RowConfig]:
        return () if args.signature.sums_columns else configs_for(args)

    @classmethod
    def generate_kernels(cls, args: ReductionArguments) -> Iterator[Self]:
        by_mode: dict[str, dict[str, TensorAttributes]] = {}
        for config in cls.configs(args):
            if config.mode not in by_mode:
                by_mode[config.mode] = {name: _attributes(args, name, config.mode) for name in args.operands}
            yield cls(args, config, by_mode[config.mode])

    def refusal(self, args: ReductionArguments) -> str | None:
        config, traits, axis = self.config, self._compiled_in, self._line_axis
        if (args.function, args.kept) != (traits.function, traits.kept):
            return f"it is for {traits.function} with {traits.kept} kept axes"
        if not config.loops and args.size > config.elements_per_step:
            return f"a row has {args.size} elements, and it holds {config.elements_per_step}"
        if config.mode == WHOLE and args.shape[axis] % config.lanes:
            return f"axis {axis} has size {args.shape[axis]}, which is not divisible by {config.lanes}"
        if _is_batch_invariant(args) and (config.split or (config.mode == RAGGED and self._vectorized)):
            return "a row's bits would depend on the other rows"
        for name in self._broadcast:
            if (stride := args.operands[name].strides[axis]) and args.shape[axis] > 1:
                return f"{name} has stride {stride} on axis {axis}, which is not 0"
        if config.mode == RAGGED:
            for axis, size in enumerate(args.shape):
                if size > 1 and len({args.operands[x].strides[axis] % config.lanes for x in self._vectorized}) > 1:
                    return f"the rows of {' and '.join(self._vectorized)} are not aligned alike"
        return None

    def cost(self, args: ReductionArguments) -> float:
        return self.cost_of_rows(args, MANY_ROWS if _is_batch_invariant(args) else args.rows)

    def cost_of_rows(self, args: ReductionArguments, rows: int) -> float:
        """Returns the cost if the arguments had so many rows."""
        if not self.config.loops and args.size > self.config.elements_per_step:
            return math.inf
        return cycles(self.config, args, rows, self._element_bytes)

    def workspace_bytes(self, args: ReductionArguments) -> int:
        return 8 * math.prod(self._partials_shape(args)) if self._launches == 2 else 0

    def _steps(self, args: ReductionArguments) -> list[Step]:
        return [(reduce_rows, self.config.threads, self.config.cluster)] * self._launches

    def launch(self, args: ReductionArguments, workspace: View | None) -> Launch:
        config, values = self.config, [ABSENT if x is None else x for x in args.values.values()]
        blocks, splits = config.row_tiles(args.rows) * config.cluster, split_count(config, args)
        direction = EITHER_WAY if config.loops and not config.across and config.threads > 1 else FORWARDS

        def launch_of(which: int, splits: int, partials: View | Fixed) -> Launch:
            traits = self._compiled_in._replace(launch=which)
            return Launch(Fixed(traits, traits), direction, splits, partials, *values, grid=blocks * splits)

        if workspace is None:
            return launch_of(ONLY_LAUNCH, splits, ABSENT)
        shape = self._partials_shape(args)
        partials = workspace.restrided(shape, contiguous_strides(shape))
        partials.dtype = lang.uint64
        launch = launch_of(PARTIAL_LAUNCH, splits, partials)
        launch.next_launch = launch_of(FINAL_LAUNCH, splits if args.signature.writes_elements else 1, partials)
        return launch

    def _partials_shape(self, args: ReductionArguments) -> tuple[int, int, int]:
        rows = self.config.row_tiles(args.rows) * self.config.rows_per_block
        return MAX_STATE, split_count(self.config, args), max(rows, 2)  # Only the last stride may be 1.

    def _traits(self, args: ReductionArguments) -> dict[str, str]:
        return {"number of kept axes": str(args.kept)}

    def _spec(self, args: ReductionArguments, view: View) -> TensorSpec:
        spec, name = super()._spec(args, view), next((name for name, x in args.operands.items() if x is view), None)
        if name is None or (extent := args.roles[name].extent) == TABLE:
            return spec
        rank = len(spec.strides)
        broadcast = {*(range(args.kept, rank) if extent == ROW else range(args.kept) if extent == COLUMN else ())}
        if name in self._broadcast:
            broadcast.add(self._line_axis)
        strides = tuple(ZERO if axis in broadcast else x for axis, x in enumerate(spec.strides))
        return spec._replace(strides=strides, wide=spec.wide or max(args.rows, args.size) >= NARROW_LIMIT)


def _is_batch_invariant(args: ReductionArguments) -> bool:
    """The option is about contiguous rows. Sums of columns, such as a bias's gradient, need their splits."""
    return bool(options.batch_invariant) and not args.lines_span_rows


def _attributes(args: ReductionArguments, name: str, mode: str) -> TensorAttributes:
    """Alignment is asked only of what a GPU reads or writes as vectors all along a row."""
    view, extent = args.operands[name], args.roles[name].extent
    is_unit = args.line_strides.get(name) == 1 and extent in (FULL, ROW if args.lines_span_rows else COLUMN)
    pattern = tuple(int(is_unit and axis == args.line_axis) for axis in range(len(view.shape)))
    if is_unit and args.machine.target is not CPU:
        if mode == WHOLE and extent != ROW:
            return TensorAttributes(view.dtype, pattern, VECTOR_BYTES // view.dtype.itemsize)
        if mode == RAGGED and extent == FULL:
            return TensorAttributes(view.dtype, pattern, alignment=VECTOR_BYTES)
    return TensorAttributes(view.dtype, pattern)
