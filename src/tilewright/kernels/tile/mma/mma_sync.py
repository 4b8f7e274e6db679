"""The tiled MMA of mma.sync, for compute capability 8.0 and later."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.kernels.common import Component, divide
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
from tilewright.kernels.tile.stages import CHUNK_BYTES, Stage
from tilewright.lang.matrices import words
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index


@dataclasses.dataclass(frozen=True)
class StageReader(Component):
    """Brings a stage's elements to fragments with ldmatrix. A subclass may unpack or transform them."""

    packing: ClassVar[int] = 1  # One stored element has this many values of K.

    def dtype(self, stored: DType) -> DType:
        """Returns the dtype of the fragments."""
        return stored

    def wants_k_major(self, stored: DType) -> bool | None:
        return None if stored.bits == 16 else True

    def fragments(self, stage: Stage, buffer: Index, outer: Index, k: int, is_b: bool) -> Sequence[lang.Value]:
        """Returns four fragments of 8 rows by 16 bytes of K. For A the outer axis runs first, and for B, K does."""
        slow, lane = divide(lang.lane_index(), 16)
        fast, row = divide(lane, 8)
        down, along = (slow, fast) if is_b else (fast, slow)
        outer, first = outer + down * 8, k + along * (CHUNK_BYTES // stage.tile.dtype.itemsize)
        if not stage.tile.k_major:
            return lang.ldmatrix(stage.at(buffer, outer, first + row), transpose=True)
        loaded = lang.ldmatrix(stage.at(buffer, outer + row, first))
        return [to_tf32(x.bitcast(lang.uint32)) for x in loaded] if stage.tile.dtype is lang.float32 else loaded


@dataclasses.dataclass(frozen=True)
class MmaTile(TiledMma):
    """`warps` lie down and across, and take the columns by turns, 16 at a time. float32 is rounded to TF32."""

    warps: tuple[int, int] = (2, 2)
    a: StageReader = StageReader()
    b: StageReader = StageReader()

    @property
    def threads(self) -> int:
        return self.warps[0] * self.warps[1] * WARP_SIZE

    def wants_k_major(self, dtype: DType, is_b: bool) -> bool | None:
        return (self.b if is_b else self.a).wants_k_major(dtype)

    def accumulator_dtype(self, staged: DType) -> DType:
        return super().accumulator_dtype(self.a.dtype(staged))

    def packing(self, is_b: bool) -> int:
        return (self.b if is_b else self.a).packing

    def refusal(self, block: BlockShape, a: Staged, b: Staged, slices: int) -> str | None:
        dtype, other = self.a.dtype(a[1].dtype), self.b.dtype(b[1].dtype)
        if dtype is not other or dtype not in TENSOR_CORE_DTYPES:
            return f"mma.sync cannot multiply {dtype} by {other}"
        unit = self.warps[0] * WARP_ROWS, self.warps[1] * 16 * slices, DEPTH_BYTES // dtype.itemsize
        if any(size % step for size, step in zip(block, unit, strict=True)):
            return f"the block {tuple(block)} is not a multiple of {unit}"
        if any(tile.columns * tile.dtype.itemsize % CHUNK_BYTES for _, tile in (a, b)):
            return f"ldmatrix needs rows of whole chunks of {CHUNK_BYTES} bytes"
        return None

    def layout(self, block: BlockShape, dtype: DType, warp: Index) -> FragmentLayout:
        (down, across), (row, pair) = divide(warp, self.warps[1]), divide(lang.lane_index(), 4)
        height = block.m // self.warps[0]

        def position(i: Index, j: Index, line: Index) -> tuple[Index, Index]:
            turn, half = divide(j, 2)
            top = down * height + i * WARP_ROWS + line * 8 + row
            return top, (turn * self.warps[1] + across) * 16 + half * 8 + pair * 2

        return FragmentLayout(height // WARP_ROWS, block.n // (8 * self.warps[1]), 2, 2, position)

    def prime(self, block: BlockShape, warp: Index, a: Stage, b: Stage, buffer: Index, k: int = 0) -> tuple[Any, ...]:
        (down, across), height, width = divide(warp, self.warps[1]), block.m // self.warps[0], self.warps[1] * 16
        lefts = [self.a.fragments(a.moved(i, 0), buffer, down * height, k, False) for i in range(0, height, WARP_ROWS)]
        rights = [self.b.fragments(b.moved(j, 0), buffer, across * 16, k, True) for j in range(0, block.n, width)]
        return tuple(tuple(tuple(words(x, 4, "a stage reader")) for x in operand) for operand in (lefts, rights))

    def multiply(self, block: BlockShape, warp: Index, step: Step, acc: lang.Tensor) -> None:
        """Each slice's fragments are read while the slice before is multiplied."""
        a, b, buffer, *_ = step
        dtype = self.a.dtype(a.tile.dtype)
        k_slices = range(0, block.k, DEPTH_BYTES // dtype.itemsize)
        ahead = step.primed or self.prime(block, warp, a, b, buffer)
        for number, k in enumerate(k_slices):
            lefts, rights = ahead
            if k != k_slices[-1]:
                ahead = self.prime(block, warp, a, b, buffer, k + k_slices.step)
            step.between(number, len(k_slices))
            if k == k_slices[-1] and step.after_reads is not None:
                step.after_reads()
            for j, right in enumerate(rights):
                for i, left in enumerate(lefts):
                    lang.mma(acc[i, 2 * j].reshape(4), left, right[:2], dtype)
                    lang.mma(acc[i, 2 * j + 1].reshape(4), left, right[2:], dtype)
