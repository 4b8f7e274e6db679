"""Quantizes to blocks of any shape, and dequantizes. A thread takes a *patch*: one line of each of a few rows.

Quantizing is three launches. One clears each block's reach in the workspace, one raises it, and one rounds.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.arrays.quant_format import WHOLE, QuantFormat
from tilewright.kernels.common import divide, pdl_sync, unravel
from tilewright.kernels.quantize.lines import Parts, lanes_before, load_line, store_line
from tilewright.kernels.quantize.rounding import as_float32, largest_of, reciprocal
from tilewright.kernels.reduce.layouts import each_lane
from tilewright.kernels.reduce.reducers import pairwise
from tilewright.kernels.reduce.row import widened
from tilewright.lang.conversions import working
from tilewright.lang.math import clamp, isfinite, maximum
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.trace import current
from tilewright.lang.values import where
from tilewright.runtime.kernel import kernel

_MOST_REPEATS = 4
_RESIDENT_BLOCKS = 6  # left to itself, the compiler spills to fit in more


class PatchTask(NamedTuple):
    """All that is compiled in. `team` neighboring threads share a block, and a thread takes `repeats` patches."""

    fmt: QuantFormat
    height: int
    lanes: int
    whole: bool
    threads: int
    pdl: bool
    team: int = 1
    repeats: int = 1

    @property
    def block(self) -> tuple[int, int]:
        return self.fmt.block or (WHOLE, WHOLE)

    def shares(self, axis: int) -> bool:
        """Whether a patch lies in one block along the rows (0) or the columns (1)."""
        return self.block[axis] == WHOLE or self.block[axis] % (self.height, self.lanes)[axis] == 0

    def measuring(self) -> "PatchTask":
        """The task with as much in one block as can be, which spares atomics."""
        rows, columns = (0 if x == WHOLE else x for x in self.block)
        team = math.gcd(columns // self.lanes, WARP_SIZE, self.threads) if self.shares(1) else 1
        return self._replace(team=team, repeats=math.gcd(rows // self.height, _MOST_REPEATS) if self.shares(0) else 1)

    def counts(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        """The threads along each axis. A team does not go round the end of a row, unless there is only one scale."""
        team = 1 if self.fmt.block is None else self.team
        tall, wide = self.height * self.repeats, self.lanes * team
        return (*shape[:-2], (shape[-2] + (tall - 1)) // tall, (shape[-1] + (wide - 1)) // wide * team)


class Patch:
    """Where this thread's elements lie: in the matrix `batch`, from `top` and `start`."""

    def __init__(self, task: PatchTask, shape: Sequence[Any]) -> None:
        self._task, self._shape, counts = task, shape, task.counts(shape)
        current().resident_blocks = _RESIDENT_BLOCKS
        *self.batch, band, line = unravel(lang.global_index(), counts)
        self.top, self.start = band * (task.height * task.repeats), line * task.lanes
        inside = lang.global_index() < math.prod(counts)
        self._columns = lanes_before(self.start, shape[-1], task.lanes, task.whole) & inside

    def rows(self, repeat: Any = 0) -> list[Any]:
        return [self.top + repeat * self._task.height + i for i in range(self._task.height)]

    def valid(self, row: Any) -> Any:
        return self._columns & (row < self._shape[-2])

    def load(self, x: lang.Tensor, rows: Sequence[Any]) -> list[Any]:
        """As float32. Every load is under way before the first is needed."""
        lines = [load_line(x[(*self.batch, row)], self.start, self._task.lanes, self.valid(row)) for row in rows]
        return [as_float32(widened(line)) for line in lines]

    def blocks(self, row: Any) -> list[tuple[tuple[Any, ...], Any]]:
        """The index of the block of each lane, or of the one that they share, and whether it is valid."""
        task = self._task
        masks = each_lane(self.valid(row), task.lanes)[: 1 if task.shares(1) else None]
        batch = [0] * len(self.batch) if task.fmt.block is None else self.batch

        def along(axis: int, position: Any) -> Any:
            return 0 if task.block[axis] == WHOLE else divide(position, task.block[axis])[0]

        return [((*batch, along(0, row), along(1, self.start + lane)), mask) for lane, mask in enumerate(masks)]

    def for_rows(self, function: Callable[[Any], Any]) -> list[Any]:
        """`function` of the `blocks` of each row. It is called once if they are the same."""
        if self._task.shares(0):
            return [function(self.blocks(self.top))] * self._task.height
        return [function(self.blocks(row)) for row in self.rows()]


@kernel
def clear_reach(task: PatchTask, shelf: lang.Tensor) -> None:
    pdl_sync(task.pdl)
    shelf.store(lang.global_index(), 0, mask=lang.global_index() < shelf.shape[0])


@kernel
def measure_patches(task: PatchTask, shelf: lang.Tensor, x: lang.Tensor, *arrays: Any) -> None:
    patch, parts = Patch(task, x.shape), Parts(task.fmt, *arrays)
    pdl_sync(task.pdl)
    if task.shares(0):
        reach = parts.reach(lang.line([0.0] * task.lanes))
        for repeat in lang.loop(0, task.repeats, unroll=1):
            found = zip(reach, *map(parts.reach, patch.load(x, patch.rows(repeat))), strict=True)
            reach = tuple([pairwise(maximum, terms) for terms in found])
        _raise_reach(task, parts, shelf, patch.blocks(patch.top), reach)
    else:
        for row, line in zip(patch.rows(), patch.load(x, patch.rows()), strict=True):
            _raise_reach(task, parts, shelf, patch.blocks(row), [maximum(term, 0.0) for term in parts.reach(line)])


@lang.function
def _raise_reach(task: PatchTask, parts: Parts, shelf: lang.Tensor, blocks: Any, reach: Sequence[Any]) -> None:
    """Magnitudes are ordered as their bits are, with NaN above all."""
    leads = lang.thread_index() % task.team == 0
    for term, x in enumerate(reach):
        x = largest_of(x) if task.shares(1) else x
        for power in range(task.team.bit_length() - 1):
            x = maximum(x, lang.shuffle_xor(x, 1 << power))
        for (block, valid), bits in zip(blocks, abs(x).bitcast(lang.uint32), strict=True):
            if valid & leads:
                lang.atomic_max(shelf, _slot(parts, block) + term, bits)


@kernel
def round_patches(task: PatchTask, shelf: lang.Tensor, x: lang.Tensor, *arrays: Any) -> None:
    patch, parts = Patch(task, x.shape), Parts(task.fmt, *arrays)
    terms = range(1 + task.fmt.zero_points)

    def scaling(blocks: Any) -> tuple[Any, Any]:
        reach = [lang.line([shelf.load(_slot(parts, at) + term, mask=mask) for at, mask in blocks]) for term in terms]
        return parts.scaling([bits.bitcast(lang.float32) for bits in reach])

    def factors(blocks: Any) -> tuple[Any, Any]:
        scale, zero = scaling(blocks)
        return reciprocal(scale), zero

    pdl_sync(task.pdl)
    lines = patch.load(x, patch.rows())
    for row, line, (inverse, zero) in zip(patch.rows(), lines, patch.for_rows(factors), strict=True):
        parts.put((*patch.batch, row), patch.start, line, inverse, zero, patch.valid(row))
    count = math.prod(parts.scales.shape)
    for number in lang.loop(lang.global_index(), count, lang.grid_size() * task.threads, unroll=1).known_to_fit():
        block = unravel(number, parts.scales.shape)
        parts.put_scaling(block, scaling([(block, None)]))


@kernel
def dequantize_patches(task: PatchTask, out: lang.Tensor, *arrays: Any) -> None:
    patch, parts, real = Patch(task, out.shape), Parts(task.fmt, *arrays), working(out.dtype)

    def scaling(blocks: Any) -> list[Any]:
        return [
            None if x is None else lang.line([x.load(at, mask=mask) for at, mask in blocks]).to(real)
            for x in (parts.scales, parts.zero_points)
        ]

    pdl_sync(task.pdl)
    lines = [parts.load((*patch.batch, row), patch.start, task.lanes, patch.valid(row)) for row in patch.rows()]
    for row, stored, (scale, zero) in zip(patch.rows(), lines, patch.for_rows(scaling), strict=True):
        x = parts.unpacked(stored).to(real)
        product = _saturated(x if zero is None else x - zero, scale, task.fmt, out.dtype)
        store_line(out[(*patch.batch, row)], patch.start, product, patch.valid(row))


def _saturated(x: Any, scale: Any, fmt: QuantFormat, dtype: DType) -> Any:
    """`x * scale`, within the range of `dtype` if both are finite. Rounding may have taken a block's ends beyond it."""
    product = x * scale
    if dtype is lang.float64:
        return product
    finite = isfinite(scale) & isfinite(x) if fmt.dtype == "float8_e5m2" else isfinite(scale)
    return where(finite, clamp(product, dtype.smallest, dtype.largest), product)


def _slot(parts: Parts, block: Sequence[Any]) -> Any:
    """Where a block's reach starts in the workspace."""
    number: Any = 0
    for position, size in zip(block, parts.scales.shape, strict=True):
        number = number * size + position
    return number * (1 + parts.fmt.zero_points)
