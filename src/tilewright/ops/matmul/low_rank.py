"""The steps that low-rank adapters add to a linear layer. They have no gradient, and their caller checks the arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.arrays.dtypes import float32
from tilewright.arrays.view import View, contiguous_strides
from tilewright.base.bounded import Choices
from tilewright.catalog.machine import machine_of
from tilewright.kernels.common import ABSENT, ceil_div
from tilewright.kernels.gemm import low_rank
from tilewright.kernels.gemm.configs.dense import HALF_DTYPES
from tilewright.kernels.gemm.kernel import OperandSpec
from tilewright.kernels.head.compaction import THREADS
from tilewright.kernels.pointwise.padding import ELEMENTS_PER_THREAD, pad_matrices
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS
from tilewright.lang.parameters import ALIGNED, ANY, UNIT, Fixed, Spec, TensorSpec
from tilewright.lang.threads import HOPPER
from tilewright.ops.arrays import Array
from tilewright.ops.head.steps import NoSettings, Step
from tilewright.ops.operator import Operator, Request
from tilewright.runtime import simulation
from tilewright.runtime.call import Call
from tilewright.runtime.kernel import KernelFunction
from tilewright.runtime.plans import Plan, chained
from tilewright.runtime.specs import Mapped, Scalar, is_wide, spec_of

RANK_ALIGNMENT = 8  # TMA needs rows of whole 16 bytes, and boxes that start on them.

_MOST_JOBS = 16  # The arguments of one launch have room for this many.
_WINDOW_GRAIN = 16
# With wider windows the partial sums cost more than plain matmuls do. The second limit is for a call with `right`.
_WIDEST_WINDOW, _WIDEST_WINDOW_OF_TWO = 48, 32
_WIDE_SPAN = 4096  # From this many columns on, wider strips still give each SM many tiles, and `x` outgrows L2.
_STEPS_OF_A_BLOCK = 2  # A block's start and end take as long as this many tiles.


class Padded(NamedTuple):
    """`out` gets `scale * source` from row `first_row` and column 0 on, and zeros elsewhere."""

    out: Array
    source: Array
    first_row: int = 0
    scale: float = 1.0


class _Pad(Step):
    def input_names(self, settings: NoSettings, count: int) -> Sequence[str]:
        return ["an adapter's weight", "its first row", "its scale"] * (count // 3)


def _padding_threads(views: Sequence[Any]) -> int:
    outputs = views[3 * len(views) // 4 :]
    largest = max(x.shape[0] * x.shape[1] for x in outputs)
    return int(len(outputs) * THREADS * ceil_div(largest, THREADS * ELEMENTS_PER_THREAD))


_PAD = _Pad(pad_matrices, (), _padding_threads)


def pad(jobs: Sequence[Padded]) -> None:
    """Writes the outputs of all the jobs, with one launch for many."""
    for start in range(0, len(jobs), _MOST_JOBS):
        some = jobs[start : start + _MOST_JOBS]
        inputs = tuple([x for job in some for x in (job.source, job.first_row, float(job.scale))])
        _PAD.evaluate(inputs, [job.out for job in some], NoSettings())


class Block(NamedTuple):
    """Some `columns` of a wide matrix, and the `ranks` of a thin one that belong to them. `out` is of that shape."""

    columns: slice
    ranks: slice
    scale: float
    out: Array


def thin_matmuls(x: Array, left: Array, blocks: Sequence[Block], right: Array = None, out: Array = None) -> bool:
    """Writes `scale * x[:, columns].T @ left[:, ranks]` for each block, and any `x @ right` to `out`, from one read.

    `right` must be zero outside the blocks, whose ranks then follow one another from 0. It returns False, having
    written nothing, if the device, the layouts or the ranks call for plain matmuls.
    """
    starts = tuple([(block.columns.start, block.ranks.start) for block in blocks])
    ends = [block.ranks.stop for block in blocks]
    if right is not None:
        ends[-1] = right.shape[1]  # The last block takes any padding, which becomes zero.
    window = max([end - rank + rank % RANK_ALIGNMENT for (_, rank), end in zip(starts, ends, strict=True)])
    widest = _WIDEST_WINDOW if right is None else _WIDEST_WINDOW_OF_TWO
    if not 0 < window <= widest or 2 * len(blocks) > _MOST_JOBS or _kind_of(x) in _unserved:
        return False
    inputs, outputs = (x, left, right, *[float(block.scale) for block in blocks]), [block.out for block in blocks]
    try:
        _THIN.evaluate(inputs, outputs if right is None else [*outputs, out], ThinSettings(starts, tuple(ends), window))
    except _NoKernel:
        return False
    return True


class ThinSettings(NamedTuple):
    starts: tuple[tuple[int, int], ...]  # These are each block's first column and first rank.
    ends: tuple[int, ...]  # Each block's ranks end here.
    window: int  # No block's ranks end further than this from the aligned place before them.


class _NoKernel(Exception):
    """The call is left to plain matmuls."""


_unserved: Choices[Any, bool] = Choices(64)  # No layout of these kinds of array has a kernel, so none is planned again.


def _kind_of(x: Array) -> Any:
    return x.device, x.dtype, simulation.active.get() is None


class ThinMatmuls(Operator[ThinSettings]):
    """Takes `x`, `left`, `right` and the blocks' scales. The outputs are the blocks' and then any `x @ right`."""

    Settings = ThinSettings

    def input_names(self, settings: ThinSettings, count: int) -> Sequence[str]:
        return "x", "left", "right", *["a scale"] * len(settings.starts)

    def plan(self, call: Call, request: Request[ThinSettings]) -> Plan:
        starts, ends, window = request.settings
        columns, ranks = zip(*starts, strict=True)
        operands, scales, outputs = call.items[:3], call.items[3 : 3 + len(ranks)], call.items[3 + len(ranks) :]
        (x, _, right), machine = operands, machine_of(call.device)
        widths, windows = [out.shape[0] for out in outputs[: len(ranks)]], [r - r % RANK_ALIGNMENT for r in ranks]
        if machine.target.capability != HOPPER or x.dtype not in HALF_DTYPES:
            if call.rehearsal is None:  # A stand-in does not tell its device.
                _unserved[_kind_of(request.inputs[0])] = True
            raise _NoKernel
        if 0 in widths or any(column % RANK_ALIGNMENT for column in columns):
            raise _NoKernel
        config = _config(x, max(widths), window, right is not None)
        maps = [view and _mapped(view, config, i) for i, view in enumerate(operands)]

        # The first launch stores partial sums.
        counts, tiles = [ceil_div(width, config.strip) for width in widths], ceil_div(x.shape[0], WGMMA_ROWS)
        firsts, strips = [sum(counts[:i]) for i in range(len(counts))], sum(counts)
        groups = _groups(strips, tiles, machine.units)
        shapes = (groups, strips * config.strip, config.window), (strips, tiles * WGMMA_ROWS, config.window)
        of_columns, of_rows = _partials(call, *shapes[: 1 + (right is not None)])
        spans = [Scalar(number, -1) for span in zip(firsts, columns, windows, strict=True) for number in span]
        arguments = [Fixed(config, config), *maps, of_columns, of_rows, *spans]
        plan = _launch(low_rank.thin_matmuls, arguments, (strips * groups, 1, 1), low_rank.THREADS, call)

        # The second adds them up, with one job for each block of each matmul.
        jobs: list[Any] = []
        for i, (first, rank) in enumerate(zip(firsts, ranks, strict=True)):
            offset = Scalar(rank - windows[i], -1)
            jobs += _sliced(of_columns, 1, first * config.strip, widths[i]), outputs[i], offset, scales[i]
            if of_rows is not None:
                part = _sliced(outputs[-1], 1, rank, ends[i] - rank)
                jobs += _sliced(of_rows, 0, first, counts[i]), part, offset, Scalar(1.0, -1)
        lines = max(out.shape[0] for out in jobs[1::4]) * config.window // low_rank.SUM_LANES
        grid = ceil_div(lines, low_rank.SUM_THREADS), len(jobs) // 4, 1
        return chained(plan, _launch(low_rank.add_thin_partials, jobs, grid, low_rank.SUM_THREADS, call))


_THIN = ThinMatmuls("thin_matmuls")


def _config(x: View, width: int, window: int, has_right: bool) -> low_rank.ThinConfig:
    """The number of rows has no say, so it changes neither a row's bits nor what is compiled."""
    is_wide_span = width >= _WIDE_SPAN
    strip = (512 if is_wide_span else 256) if has_right else 128  # Each strip has its own partial sums of `x @ right`.
    return low_rank.ThinConfig(x.dtype, strip, ceil_div(window, _WINDOW_GRAIN) * _WINDOW_GRAIN, is_wide_span)


def _mapped(view: View, config: low_rank.ThinConfig, number: int) -> Mapped:
    map_spec = config.loads()[number].map_spec(2)
    assert map_spec is not None
    spec = OperandSpec(config.dtype, 2, -1, False, True, False, lambda: map_spec)
    if spec.attributes().refusal("x", view) or spec.refusal("x", view):
        raise _NoKernel
    return Mapped(view, map_spec)


def _groups(strips: int, tiles: int, units: int) -> int:
    """Returns among how many blocks to share a strip's tiles, so that the last wave ends soonest."""

    def steps(groups: int) -> Any:
        return ceil_div(strips * groups, units) * (ceil_div(tiles, groups) + _STEPS_OF_A_BLOCK)

    return min(range(1, min(tiles, units) + 1), key=steps)


def _partials(call: Call, *shapes: tuple[int, int, int]) -> tuple[View, View | None]:
    """Returns contiguous float32 arrays of one or two shapes, in the call's scratch memory."""
    sizes = [a * b * c for a, b, c in shapes]
    whole = call.lend(float32.itemsize * sum(sizes)).restrided((sum(sizes),), (1,))
    whole.dtype = float32
    parts = [
        _sliced(whole, 0, start, 0).restrided(shape, contiguous_strides(shape))
        for start, shape in zip((0, sizes[0]), shapes, strict=False)
    ]
    return parts[0], parts[1] if len(parts) > 1 else None


def _sliced(view: View, axis: int, start: int, size: int) -> View:
    part = view.restrided((*view.shape[:axis], size, *view.shape[axis + 1 :]), view.strides)
    part.address += start * view.strides[axis] * view.dtype.itemsize
    return part


def _launch(function: KernelFunction, values: Sequence[Any], grid: Any, threads: int, call: Call) -> Plan:
    arguments, target = [ABSENT if x is None else x for x in values], machine_of(call.device).target
    compiled = function.specialized(tuple(map(_spec, arguments)), (threads, 1, 1), (1, 1, 1), target)
    return compiled.plan(arguments, grid, call.device)


def _spec(x: Any) -> Spec:
    """The partial sums have three axes and aligned rows. A result may lie in any way."""
    if type(x) is not View:
        return spec_of(x)
    if len(x.shape) == 3:
        return TensorSpec(x.dtype, (ALIGNED, ALIGNED, UNIT), True, True, is_wide(x))
    return TensorSpec(x.dtype, (ANY, ANY), False, False, is_wide(x))
