"""Tiles: the small products that a step is made of, and where their results lie."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.kernels.gemm.accumulators import PlainAccumulator
from tilewright.kernels.gemm.geometry import BlockShape
from tilewright.kernels.gemm.stages import StridedStage, SwizzledStage
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index

WGMMA_ROWS, WGMMA_DEPTH = 64, 16
WARP_ROWS = 16  # of the 64


class Fragments(NamedTuple):
    """A thread's results and their layout, which is all that an epilogue knows of a tile.

    `sums[i]` is a line along a row of the output, and `position(i)` its row and column within the block's tile.
    """

    sums: lang.Tensor
    position: Callable[[Index], tuple[Index, Index]]
    stack: int = 1  # this many lines in a row lie under one another
    in_registers: bool = True  # so every index into `sums` must unroll to a constant


@dataclasses.dataclass(frozen=True)
class RegisterTile:
    """Fused multiply-adds. In one pass a thread takes `rows` x `lines` lines, and passes repeat to cover the block."""

    threads: tuple[int, int]
    rows: int
    lines: int
    lanes: int
    row_lanes: int = 1  # how many values of A one load brings

    def _passes(self, block: BlockShape) -> tuple[int, int]:
        return block.m // (self.threads[0] * self.rows), block.n // (self.threads[1] * self.lines * self.lanes)

    def count(self, block: BlockShape) -> int:
        """The number of lines that a thread accumulates."""
        down, across = self._passes(block)
        return down * across * self.rows * self.lines

    def _position(self, block: BlockShape, step: Index, row: Index, line: Index) -> tuple[Index, Index]:
        down, across = divmod(step, self._passes(block)[1])
        thread_row, thread_column = divmod(lang.thread_index(), self.threads[1])
        return (
            (down * self.threads[0] + thread_row) * self.rows + row,
            ((across * self.lines + line) * self.threads[1] + thread_column) * self.lanes,
        )

    @lang.function
    def multiply(self, block: BlockShape, a: StridedStage, b: StridedStage, accumulator: PlainAccumulator) -> None:
        size = self.rows * self.lines
        for step in lang.loop(self.count(block) // size):
            rows = [self._position(block, step, row, 0)[0] for row in range(0, self.rows, self.row_lanes)]
            columns = [self._position(block, step, 0, line)[1] for line in range(self.lines)]
            sums = tuple(accumulator.begin(step * size + i) for i in range(size))
            for k in lang.loop(block.k, unroll=4):
                left = [x for row in rows for x in a.read(row, k, self.row_lanes)]
                right = [b.read(column, k, self.lanes) for column in columns]
                sums = tuple(sums[i] + left[i // self.lines] * right[i % self.lines] for i in range(size))
            for i in range(size):
                accumulator.end(step * size + i, sums[i])

    def fragments(self, block: BlockShape, accumulator: PlainAccumulator) -> Fragments:
        def position(index: Index) -> tuple[Index, Index]:
            step, within = divmod(index, self.rows * self.lines)
            return self._position(block, step, *divmod(within, self.lines))

        return Fragments(accumulator.sums, position, in_registers=self.threads != (1, 1))


class WgmmaTile:
    """One warpgroup's `rows` of the block's tile, multiplied straight from the stages."""

    def __init__(self, dtype: DType, rows: int, columns: int, first_row: Index) -> None:
        self._dtype, self._first_row = dtype, first_row
        self._sums = lang.registers(lang.float32, (rows // WGMMA_ROWS, columns // 2))

    def start(self, a: SwizzledStage, b: SwizzledStage, buffer: Index, accumulate: lang.Value) -> None:
        """Starts one step's products, as one group."""
        lefts = [a.descriptor(buffer, self._first_row + i * WGMMA_ROWS) for i in range(len(self._sums))]
        right = b.descriptor(buffer, 0)
        lang.wgmma_fence()
        for k in range(0, a.k, WGMMA_DEPTH):
            for sums, left in zip(self._sums, lefts, strict=True):
                lang.wgmma(
                    sums,
                    left + a.descriptor_step(k),
                    right + b.descriptor_step(k),
                    self._dtype,
                    accumulate=True if k else accumulate,
                    transpose_a=not a.k_major,
                    transpose_b=not b.k_major,
                )
        lang.wgmma_commit()

    def finish(self) -> Fragments:
        """Waits for every product."""
        lang.wgmma_wait(0, *self._sums)
        warp, lane = divmod(lang.thread_index() % WARPGROUP_SIZE, WARP_SIZE)
        row, column = self._first_row + warp * WARP_ROWS + lane // 4, lane % 4 * 2
        pairs = len(self._sums[0]) // 2

        def position(index: Index) -> tuple[Index, Index]:
            return row + index // pairs * WGMMA_ROWS + index % 2 * 8, column + index % pairs // 2 * 8

        return Fragments(self._sums.reshape(len(self._sums) * pairs, 2), position, stack=2)
