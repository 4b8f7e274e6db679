"""These kernels quantize to blocks of any shape, and dequantize. A thread's *patch* is one line of each of a few rows.

Quantizing takes three launches. One clears each block's amax in the workspace, one raises it, and one rounds.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.arrays.quant_format import WHOLE, QuantFormat
from tilewright.kernels.common import ceil_div, divide, pdl_sync, unravel
from tilewright.kernels.quantize.rounding import as_float32, max_lane, reciprocal
from tilewright.kernels.quantize.tensor import QuantizedTensor, Scaling, line_mask, load_line, store_line
from tilewright.kernels.reduce.layouts import Coordinates, each_lane
from tilewright.kernels.reduce.reducers import pairwise, warp_reduce
from tilewright.kernels.reduce.row import upcast
from tilewright.lang import Tensor, Value
from tilewright.lang.conversions import working
from tilewright.lang.math import clamp, isfinite, maximum
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.trace import current
from tilewright.lang.values import Index, where
from tilewright.runtime.kernel import kernel

Blocks = Sequence[tuple[Coordinates, Any]]  # It holds the index and the mask of each block that a line lies in.
T = TypeVar("T")

_MAX_PATCHES_PER_THREAD = 4
_BLOCKS_PER_SM = 6  # Left to itself, the compiler spills to fit in more.


class PatchTraits(NamedTuple):
    """These are compiled in. `threads_per_scale` neighbouring threads take patches of one block of the format."""

    fmt: QuantFormat
    height: int
    lanes: int
    whole: bool
    threads: int
    pdl: bool
    threads_per_scale: int = 1
    patches_per_thread: int = 1

    @property
    def block(self) -> tuple[int, int]:
        return self.fmt.block or (WHOLE, WHOLE)

    def in_one_block(self, axis: int) -> bool:
        """Says whether a patch lies in one block along the rows (0) or the columns (1)."""
        return self.block[axis] == WHOLE or self.block[axis] % (self.height, self.lanes)[axis] == 0

    def for_amax(self) -> Self:
        """A warp that finds the amax takes as much of one block as it can, which spares atomics."""
        rows, columns = (0 if x == WHOLE else x for x in self.block)
        threads = math.gcd(columns // self.lanes, WARP_SIZE, self.threads) if self.in_one_block(1) else 1
        patches = math.gcd(rows // self.height, _MAX_PATCHES_PER_THREAD) if self.in_one_block(0) else 1
        return self._replace(threads_per_scale=threads, patches_per_thread=patches)

    def thread_shape(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        """Counts the threads along each axis. Those of a block do not wrap round a row, unless there is one scale."""
        threads = 1 if self.fmt.block is None else self.threads_per_scale
        height, width = self.height * self.patches_per_thread, self.lanes * threads
        return (*shape[:-2], ceil_div(shape[-2], height), ceil_div(shape[-1], width) * threads)


class Patch:
    """This thread's elements lie in the matrix `batch`, from the row `top` and the column `start`."""

    def __init__(self, traits: PatchTraits, shape: Sequence[Index]) -> None:
        self._traits, self._shape, threads = traits, shape, traits.thread_shape(shape)
        current().resident_blocks = _BLOCKS_PER_SM
        *self.batch, down, along = unravel(lang.global_index(), threads)
        self.top, self.start = down * (traits.height * traits.patches_per_thread), along * traits.lanes
        inside = lang.global_index() < math.prod(threads)
        self._valid_columns = line_mask(self.start, shape[-1], traits.lanes, traits.whole) & inside

    def rows(self, patch: Index = 0) -> list[Value]:
        return [self.top + patch * self._traits.height + i for i in range(self._traits.height)]

    def valid(self, row: Value) -> Value:
        return self._valid_columns & (row < self._shape[-2])

    def load(self, x: Tensor, rows: Sequence[Value]) -> list[Value]:
        """Loads lines as float32. Every load is in flight before the first is needed."""
        lines = [load_line(x[(*self.batch, row)], self.start, self._traits.lanes, self.valid(row)) for row in rows]
        return [as_float32(upcast(line)) for line in lines]

    def blocks(self, row: Value) -> Blocks:
        """Locates the block of each lane, or the one that they share."""
        traits = self._traits
        masks = each_lane(self.valid(row), traits.lanes)[: 1 if traits.in_one_block(1) else None]
        batch = [0] * len(self.batch) if traits.fmt.block is None else self.batch

        def along(axis: int, position: Value) -> Index:
            return 0 if traits.block[axis] == WHOLE else divide(position, traits.block[axis])[0]

        return [((*batch, along(0, row), along(1, self.start + lane)), mask) for lane, mask in enumerate(masks)]

    def map_blocks(self, function: Callable[[Blocks], T]) -> list[T]:
        """Applies `function` to the `blocks` of each row. It is called once if they are the same."""
        if self._traits.in_one_block(0):
            return [function(self.blocks(self.top))] * self._traits.height
        return [function(self.blocks(row)) for row in self.rows()]


@kernel
def clear_amax(traits: PatchTraits, amaxes: Tensor) -> None:
    pdl_sync(traits.pdl)
    amaxes.store(lang.global_index(), 0, mask=lang.global_index() < amaxes.shape[0])


@kernel
def measure_patches(traits: PatchTraits, amaxes: Tensor, x: Tensor, *arrays: Tensor) -> None:
    patch, out = Patch(traits, x.shape), QuantizedTensor(traits.fmt, *arrays)
    pdl_sync(traits.pdl)
    if traits.in_one_block(0):
        amax = out.amax_terms(lang.line([0.0] * traits.lanes))
        for number in lang.loop(0, traits.patches_per_thread, unroll=1):
            found = zip(amax, *map(out.amax_terms, patch.load(x, patch.rows(number))), strict=True)
            amax = tuple([pairwise(maximum, terms) for terms in found])
        _raise_amax(traits, out, amaxes, patch.blocks(patch.top), amax)
    else:
        for row, line in zip(patch.rows(), patch.load(x, patch.rows()), strict=True):
            _raise_amax(traits, out, amaxes, patch.blocks(row), [maximum(term, 0.0) for term in out.amax_terms(line)])


@lang.function
def _raise_amax(
    traits: PatchTraits, out: QuantizedTensor, amaxes: Tensor, blocks: Blocks, amax: Sequence[Value]
) -> None:
    """Magnitudes are ordered as their bits are, with NaN above all."""
    is_leader = lang.thread_index() % traits.threads_per_scale == 0
    for term, x in enumerate(amax):
        x = warp_reduce(maximum, max_lane(x) if traits.in_one_block(1) else x, traits.threads_per_scale)
        for (block, valid), bits in zip(blocks, abs(x).bitcast(lang.uint32), strict=True):
            if valid & is_leader:
                lang.atomic_max(amaxes, _amax_offset(out, block) + term, bits)


@kernel
def round_patches(traits: PatchTraits, amaxes: Tensor, x: Tensor, *arrays: Tensor) -> None:
    patch, out = Patch(traits, x.shape), QuantizedTensor(traits.fmt, *arrays)
    terms = range(2 if traits.fmt.zero_points else 1)

    def scaling(blocks: Blocks) -> Scaling:
        amax = [lang.line([amaxes.load(_amax_offset(out, at) + i, mask=mask) for at, mask in blocks]) for i in terms]
        return out.scaling([bits.bitcast(lang.float32) for bits in amax])

    def inverse_scaling(blocks: Blocks) -> Scaling:
        scale, zero = scaling(blocks)
        return reciprocal(scale), zero

    pdl_sync(traits.pdl)
    lines = patch.load(x, patch.rows())
    for row, line, (inverse, zero) in zip(patch.rows(), lines, patch.map_blocks(inverse_scaling), strict=True):
        out.store((*patch.batch, row), patch.start, line, inverse, zero, patch.valid(row))
    count = math.prod(out.scales.shape)
    for number in lang.loop(lang.global_index(), count, lang.grid_size() * traits.threads, unroll=1).known_to_fit():
        block = unravel(number, out.scales.shape)
        out.store_scaling(block, scaling([(block, None)]))


@kernel
def dequantize_patches(traits: PatchTraits, out: Tensor, *arrays: Tensor) -> None:
    patch, source, real = Patch(traits, out.shape), QuantizedTensor(traits.fmt, *arrays), working(out.dtype)

    def scaling(blocks: Blocks) -> Scaling:
        def load(x: Tensor) -> Value:
            return lang.line([x.load(at, mask=mask) for at, mask in blocks]).to(real)

        return load(source.scales), None if source.zero_points is None else load(source.zero_points)

    pdl_sync(traits.pdl)
    lines = [source.load((*patch.batch, row), patch.start, traits.lanes, patch.valid(row)) for row in patch.rows()]
    for row, stored, (scale, zero) in zip(patch.rows(), lines, patch.map_blocks(scaling), strict=True):
        x = source.unpack(stored).to(real)
        scaled = _saturating_scale(x if zero is None else x - zero, scale, traits.fmt, out.dtype)
        store_line(out[(*patch.batch, row)], patch.start, scaled, patch.valid(row))


def _saturating_scale(x: Value, scale: Value, fmt: QuantFormat, dtype: DType) -> Value:
    """`x * scale` stays in the range of `dtype` if both are finite. Rounding may have taken a block's ends past it."""
    scaled = x * scale
    if dtype is not lang.float64:
        finite = isfinite(scale) & isfinite(x) if fmt.dtype == "float8_e5m2" else isfinite(scale)
        scaled = where(finite, clamp(scaled, dtype.smallest, dtype.largest), scaled)
    return scaled


def _amax_offset(out: QuantizedTensor, block: Coordinates) -> Index:
    """Locates a block's amax in the workspace."""
    number: Index = 0
    for position, size in zip(block, out.scales.shape, strict=True):
        number = number * size + position
    return number * (2 if out.fmt.zero_points else 1)
