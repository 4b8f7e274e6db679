"""Hopper's wgmma, which runs asynchronously and reads its operands from the stages itself."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.kernels.common import divide
from tilewright.kernels.tile.mma.base import (
    DEPTH_BYTES,
    TENSOR_CORE_DTYPES,
    WARP_ROWS,
    BlockShape,
    FragmentLayout,
    Staged,
    Step,
    TiledMma,
    to_tf32,
)
from tilewright.kernels.tile.pipeline import WARPGROUP_WARPS
from tilewright.kernels.tile.stages import CHUNK_BYTES, GROUP_ROWS, Stage, SwizzledLayout
from tilewright.lang.hopper.warpgroup import MIXABLE, WARPGROUP_SIZE
from tilewright.lang.values import Index

WGMMA_ROWS = 64
_MAX_COLUMNS = 256
_MAX_ACCUMULATORS = 192  # A thread has registers for at most this many.

Accumulators = lang.Tensor | Sequence[lang.Tensor]  # It has one item for each 64 rows.
RegisterOperand = Sequence[Sequence[lang.Value]]  # It has four fragments for each instruction along K.


class Descriptor(NamedTuple):
    """A wgmma matrix descriptor, `bits`, that points into one buffer of a stage."""

    stage: Stage
    bits: lang.Value

    @classmethod
    def of(cls, stage: Stage, buffer: Index, outer: Index = 0) -> Self:
        """Returns the descriptor of a buffer from `outer` on."""
        start, layout, tile = stage.at(buffer, outer, 0), stage.layout, stage.tile
        if isinstance(layout, SwizzledLayout):
            span = layout.span(tile)
            leading, stride, swizzle = tile.rows * span, GROUP_ROWS * span, f"{span}B"
        else:
            outer_step, k_step = tile.orient(*layout.atom(tile))
            leading, stride, swizzle = _bytes_to(stage, 0, k_step), _bytes_to(stage, outer_step, 0), "none"
        return cls(stage, lang.wgmma_descriptor(start, leading_bytes=leading, stride_bytes=stride, swizzle=swizzle))

    def moved(self, outer: int, k: int) -> Self:
        """Returns the descriptor that starts so much further along each axis."""
        return self._replace(bits=self.bits + _bytes_to(self.stage, outer, k) // CHUNK_BYTES)


def start_wgmma(
    acc: Accumulators, a: Descriptor | RegisterOperand, b: Descriptor, depth: int, accumulate: Any, first_k: int = 0
) -> None:
    """Starts one group of wgmmas that add `a @ b.T` to `acc`, over `depth` of K from `first_k` on.

    Unless `accumulate` is true, they overwrite `acc`. An `a` in registers has 64 rows, and just that range of K.
    """
    tile = b.stage.tile
    dtype = a.stage.tile.dtype if isinstance(a, Descriptor) else tile.dtype
    transpose_a = isinstance(a, Descriptor) and not a.stage.tile.k_major
    lang.wgmma_fence()
    for number, k in enumerate(range(first_k, first_k + depth, DEPTH_BYTES // dtype.itemsize)):
        for i, row in enumerate(_rows(acc)):
            lang.wgmma(
                row,
                a.moved(i * WGMMA_ROWS, k).bits if isinstance(a, Descriptor) else a[number],
                b.moved(0, k).bits,
                (dtype, tile.dtype),
                accumulate=True if number else accumulate,
                transpose_a=transpose_a,
                transpose_b=not tile.k_major,
            )
    lang.wgmma_commit()


def wait_wgmma(pending: int, *ready: Accumulators) -> None:
    """Waits for all but the last `pending` groups. `ready` are the accumulators that may be read afterwards."""
    lang.wgmma_wait(pending, *(row for acc in ready for row in _rows(acc)))


@dataclasses.dataclass(frozen=True)
class WgmmaTile(TiledMma):
    """`warpgroups` lie under one another, and each takes all the columns. float32 is rounded to TF32."""

    warpgroups: int = 1

    asynchronous = True
    targets = ("sm_90a", "simulator")

    @property
    def threads(self) -> int:
        return self.warpgroups * WARPGROUP_SIZE

    def multiply(self, block: BlockShape, warp: Index, step: Step, acc: lang.Tensor) -> None:
        a, b = Descriptor.of(step.a, step.buffer, self.first_row(block, warp)), Descriptor.of(step.b, step.buffer)
        start_wgmma(acc, a, b, block.k, step.accumulate)
        step.between(0, 1)

    def wait(self, pending: int, acc: lang.Tensor) -> None:
        wait_wgmma(pending, *(() if pending else (acc,)))

    def first_row(self, block: BlockShape, warp: Index) -> Index:
        """Returns the first row of the warp's warpgroup."""
        return self._split(warp)[0] * (block.m // self.warpgroups)

    def layout(self, block: BlockShape, dtype: DType, warp: Index) -> FragmentLayout:
        (warpgroup, warp), (row, pair) = self._split(warp), divide(lang.lane_index(), 4)
        height = block.m // self.warpgroups
        top = warpgroup * height + warp * WARP_ROWS + row

        def position(i: Index, j: Index, line: Index) -> tuple[Index, Index]:
            return top + i * WGMMA_ROWS + line * 8, j * 8 + pair * 2

        return FragmentLayout(height // WGMMA_ROWS, block.n // 8, 2, 2, position)

    def wants_k_major(self, dtype: DType, is_b: bool) -> bool | None:
        return None if dtype.bits == 16 else True

    def prepare(self, line: lang.Value) -> lang.Value:
        """float32 must round as in TMA, or a row's bits would depend on which of the two loads it."""
        if line.dtype is not lang.float32:
            return line
        return to_tf32(line.bitcast(lang.uint32), ties_to_even=True).bitcast(line.dtype)

    def refusal(self, block: BlockShape, a: Staged, b: Staged, slices: int) -> str | None:
        dtype = a[1].dtype
        if (dtype is not b[1].dtype and {dtype, b[1].dtype} != MIXABLE) or dtype not in TENSOR_CORE_DTYPES:
            return f"wgmma cannot multiply {dtype} by {b[1].dtype}"
        columns = max(8 * slices, 16 if dtype is lang.int8 and block.n > 32 else 8)
        unit = self.warpgroups * WGMMA_ROWS, columns, DEPTH_BYTES // dtype.itemsize
        if any(size % step for size, step in zip(block, unit, strict=True)):
            return f"the block {tuple(block)} is not a multiple of {unit}"
        if block.n > _MAX_COLUMNS or block.m * block.n > _MAX_ACCUMULATORS * self.threads:
            return f"a block of {block.m} x {block.n} is too large for {self.warpgroups} warpgroups"
        core_matrix = GROUP_ROWS, CHUNK_BYTES // dtype.itemsize
        if not all(isinstance(layout, SwizzledLayout) or layout.atom(tile) == core_matrix for layout, tile in (a, b)):
            return f"wgmma reads the swizzled layout, or contiguous tiles with rows of {CHUNK_BYTES} bytes"
        return None

    def _split(self, warp: Index) -> tuple[Index, Index]:
        """Returns a warp's warpgroup, and its index within that."""
        return divide(warp, WARPGROUP_WARPS) if self.warpgroups > 1 else (0, warp)


def _rows(acc: Accumulators) -> list[lang.Tensor]:
    """Returns the flat registers of each 64 rows."""
    return [row.reshape(4 * len(row)) for row in acc]


def _bytes_to(stage: Stage, outer: int, k: int) -> int:
    offset: int = stage.offset(outer, k) - stage.offset(0, 0)
    return offset * stage.tile.dtype.itemsize
