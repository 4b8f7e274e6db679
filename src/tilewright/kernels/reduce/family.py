"""The kernel function of the family, and its side of the catalog."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from tilewright import lang
from tilewright.arrays.view import View, contiguous_strides
from tilewright.base.options import options
from tilewright.catalog import KernelDesign, KernelMetadata, Launch, TensorAttributes
from tilewright.catalog.providers.builtin import BuiltinKernel
from tilewright.catalog.providers.language import Step
from tilewright.kernels.common import pdl_sync, supports_pdl
from tilewright.kernels.reduce import configs
from tilewright.kernels.reduce.arguments import ReductionArguments
from tilewright.kernels.reduce.config import RAGGED, WHOLE, Design
from tilewright.kernels.reduce.layouts import Across, Along
from tilewright.kernels.reduce.programs import PROGRAMS
from tilewright.kernels.reduce.reducers import MAX_STATE
from tilewright.kernels.reduce.row import COLLECTING, LEAVING, WHOLLY, Row
from tilewright.kernels.reduce.signatures import COLUMN, FULL, ROW, SIGNATURES, TABLE
from tilewright.lang.conversions import working
from tilewright.lang.parameters import VECTOR_BYTES, ZERO, Fixed, TensorSpec
from tilewright.lang.threads import HOPPER, announce_block
from tilewright.lang.trace import current
from tilewright.runtime.kernel import kernel
from tilewright.runtime.specs import EITHER_WAY, FORWARDS, NARROW_LIMIT
from tilewright.targets.cpu import CPU

_NONE = Fixed(None, None)
_MANY_ROWS = 1 << 20


class Task(NamedTuple):
    """All that is compiled into one launch."""

    function: str
    design: Design
    kept: int
    pdl: bool
    phase: int = WHOLLY


@kernel
def reduce_rows(task: Task, backwards: Any, parts: Any, shelf: Any, *operands: Any) -> None:
    """`parts` blocks share each row, and `shelf` is their workspace. `operands` are those of the signature."""
    design, signature = task.design, SIGNATURES[task.function]
    roles = [*signature.inputs.values(), *signature.outputs.values()]
    full = [x for x, role in zip(operands, roles, strict=True) if role.extent == FULL and x is not None]
    where = design, full[0].shape, task.kept, parts.to(current().index_dtype) if design.splits else 1, backwards
    aligned = next((x for x in full if x._memory.alignment >= VECTOR_BYTES), None)
    layout = Across(*where) if design.across else Along(*where, aligned)
    current().resident_blocks = configs.resident_blocks(design)
    if design.cluster > 1:
        announce_block()
    pdl_sync(task.pdl)
    row = Row(layout, task.phase, shelf, coarse=all(working(x.dtype) is not x.dtype for x in full))
    inputs = [
        row.value(x) if role.extent == ROW and x is not None else x
        for x, role in zip(operands, signature.inputs.values(), strict=False)
    ]
    PROGRAMS[task.function](row, *inputs, *operands[len(inputs) :])


class RowKernel(BuiltinKernel[ReductionArguments]):
    """One design, for whichever function the arguments name."""

    operation = ReductionArguments
    fuses = True

    def __init__(self, args: ReductionArguments, design: Design, operands: dict[str, TensorAttributes]) -> None:
        self._task = Task(args.function, design, args.kept, supports_pdl(args.machine.target))
        self._chains, self._line_axis = design.splits and args.signature.reduces, args.line_axis
        self._repeated = [name for name, step in args.line_strides.items() if step == 0]
        self._lined = [name for name, x in operands.items() if x.alignment >= VECTOR_BYTES]
        self._element_bytes = sum(x.dtype.itemsize for name, x in operands.items() if args.roles[name].extent == FULL)
        shape = KernelDesign((design.rows_per_block, design.elements_per_step), design.cluster)
        cc = HOPPER if design.cluster > 1 else (8, 0)
        super().__init__(KernelMetadata(f"reduction_{design.name}", type(self), operands, design=shape, min_cc=cc))

    @classmethod
    def generate_kernels(cls, args: ReductionArguments) -> Iterator[Self]:
        by_mode: dict[str, dict[str, TensorAttributes]] = {}
        for design in configs.designs_for(args):
            if design.mode not in by_mode:
                by_mode[design.mode] = {name: _attributes(args, name, design.mode) for name in args.operands}
            yield cls(args, design, by_mode[design.mode])

    def refusal(self, args: ReductionArguments) -> str | None:
        design, axis = self._task.design, self._line_axis
        if (args.function, args.kept) != (self._task.function, self._task.kept):
            return f"it is for {self._task.function} with {self._task.kept} kept axes"
        if not design.loops and args.size > design.elements_per_step:
            return f"a row has {args.size} elements, and it holds {design.elements_per_step}"
        if design.mode == WHOLE and args.shape[axis] % design.lanes:
            return f"axis {axis} has size {args.shape[axis]}, which is not divisible by {design.lanes}"
        if _is_invariant(args) and (design.splits or (design.mode == RAGGED and self._lined)):
            return "a row's bits would depend on the other rows"
        for name in self._repeated:
            if (stride := args.operands[name].strides[axis]) and args.shape[axis] > 1:
                return f"{name} has stride {stride} on axis {axis}, which is not 0"
        if design.mode == RAGGED:
            for axis, size in enumerate(args.shape):
                if size > 1 and len({args.operands[name].strides[axis] % design.lanes for name in self._lined}) > 1:
                    return f"the rows of {' and '.join(self._lined)} are not aligned alike"
        return None

    def cost(self, args: ReductionArguments) -> float:
        design = self._task.design
        if not design.loops and args.size > design.elements_per_step:
            return math.inf
        return configs.cycles(design, args, _MANY_ROWS if _is_invariant(args) else args.rows, self._element_bytes)

    def workspace_bytes(self, args: ReductionArguments) -> int:
        return 8 * math.prod(self._shelf_shape(args)) if self._chains else 0

    def _steps(self, args: ReductionArguments) -> list[Step]:
        design = self._task.design
        return [(reduce_rows, design.threads, design.cluster)] * (1 + self._chains)

    def launch(self, args: ReductionArguments, workspace: View | None) -> Launch:
        design, values = self._task.design, [_NONE if x is None else x for x in args.values.values()]
        blocks, parts = configs.groups(design, args.rows) * design.cluster, configs.parts(design, args)
        direction = EITHER_WAY if design.loops and not design.across and design.threads > 1 else FORWARDS

        def phase(number: int, parts: int, shelf: Any) -> Launch:
            task = self._task._replace(phase=number)
            return Launch(Fixed(task, task), direction, parts, shelf, *values, grid=blocks * parts)

        if workspace is None:
            return phase(WHOLLY, parts, _NONE)
        shape = self._shelf_shape(args)
        shelf = workspace.restrided(shape, contiguous_strides(shape))
        shelf.dtype = lang.uint64
        launch = phase(LEAVING, parts, shelf)
        launch.next_launch = phase(COLLECTING, parts if args.signature.writes_elements else 1, shelf)
        return launch

    def _shelf_shape(self, args: ReductionArguments) -> tuple[int, int, int]:
        design = self._task.design
        slots = configs.groups(design, args.rows) * design.rows_per_block
        return MAX_STATE, configs.parts(design, args), max(slots, 2)  # so that no other stride is 1

    def _traits(self, args: ReductionArguments) -> dict[str, str]:
        return {"number of kept axes": str(args.kept)}

    def _spec(self, args: ReductionArguments, view: View) -> TensorSpec:
        spec, name = super()._spec(args, view), next((name for name, x in args.operands.items() if x is view), None)
        if name is None or (extent := args.roles[name].extent) == TABLE:
            return spec
        rank = len(spec.strides)
        constant = {*(range(args.kept, rank) if extent == ROW else range(args.kept) if extent == COLUMN else ())}
        constant |= {self._line_axis} if name in self._repeated else set()
        strides = tuple(ZERO if axis in constant else x for axis, x in enumerate(spec.strides))
        return spec._replace(strides=strides, wide=spec.wide or max(args.rows, args.size) >= NARROW_LIMIT)


def _is_invariant(args: ReductionArguments) -> bool:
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
