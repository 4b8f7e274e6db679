"""The tile for quantized weights as A and 16-bit activations as B."""

import dataclasses
import math
from typing import Any

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.base.errors import CompileError
from tilewright.kernels.gemm.quantized.unpacking import UNPACKERS, Unpacker
from tilewright.kernels.gemm.quantized.weights_accumulator import DequantizingAccumulator
from tilewright.kernels.tile.geometry import BlockShape
from tilewright.kernels.tile.layouts import CHUNK_BYTES
from tilewright.kernels.tile.mma.base import WARP_ROWS, Staged, Step
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS, WgmmaTile, descriptor_of, nbytes_to
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.values import Index

DEPTH = 16  # of K, in one instruction
_SLICE = 64  # of K, that is unpacked at a time
_MAX_COLUMNS = 160  # since every sum has a total too
FEW_COLUMNS = 64  # for which there are registers to start a group before the last one is scaled


@dataclasses.dataclass(frozen=True)
class DequantizingTile(WgmmaTile):
    """Unpacks A, whose values have 4 or 8 `bits`, into wgmma's registers. It needs `DequantizingAccumulator`."""

    bits: int = 4

    def wants_k_major(self, dtype: DType, is_b: bool) -> bool | None:
        return None if is_b else True

    def accumulator_dtype(self, staged: DType) -> DType:
        return lang.float32

    def packing(self, is_b: bool) -> int:
        return 2 if self.bits == 4 and not is_b else 1

    def refusal(self, block: BlockShape, a: Staged, b: Staged, paired: bool) -> str | None:
        stored, dtype = a[1].dtype, b[1].dtype
        if stored not in UNPACKERS or UNPACKERS[stored].packing * self.bits != 8:
            return f"a is {stored}; 4 bits need uint8, and 8 need int8 or float8"
        if dtype not in (lang.bfloat16, lang.float16):
            return f"b is {dtype}; it must be bfloat16 or float16"
        if block.m != self.warpgroups * WGMMA_ROWS or block.n > _MAX_COLUMNS or block.k % (2 * DEPTH):
            most = self.warpgroups * WGMMA_ROWS, _MAX_COLUMNS
            return f"the block is {tuple(block)}; M must be {most[0]}, N at most {most[1]}, and K a multiple of 32"
        if a[0].run(a[1]) < CHUNK_BYTES:
            return f"it reads a in chunks of {CHUNK_BYTES} bytes"
        return super().refusal(block, b, b, paired)

    def multiply(self, block: BlockShape, warp: Index, step: Step, sums: lang.Tensor) -> None:
        """Each slice is unpacked while the one before is multiplied. Nothing is pending at the end."""
        accumulator, unpacker = step.accumulator, UNPACKERS[step.a.sheet.dtype](step.a.sheet.dtype, step.b.sheet.dtype)
        if not isinstance(accumulator, DequantizingAccumulator):
            raise CompileError(f"{type(self).__name__} needs a composition with accumulator=DequantizingAccumulator")
        group = accumulator.begin(step.k, unpacker)
        depth, overlaps = math.gcd(group, _SLICE), block.n <= FEW_COLUMNS and group < block.k
        turns = [sums, lang.registers(sums.dtype, accumulator.layout.shape) if overlaps else sums]
        chunks = _chunks(step, warp, unpacker.packing, 0, depth)
        scales: dict[int, list[Any]] = {}

        def finish(number: int, pending: int) -> None:
            lang.wgmma_wait(pending, turns[number % 2].reshape(block.n // 2))
            accumulator.add_group(turns[number % 2], scales[number])

        for k in range(0, block.k, depth):
            number, within = divmod(k, group)
            if not within:
                scales[number], addends = accumulator.of_group(number, unpacker)
            lefts = _fragments(unpacker, chunks, addends)
            if k + depth < block.k:
                chunks = _chunks(step, warp, unpacker.packing, k + depth, depth)
            if number and not within and not overlaps:
                finish(number - 1, 0)
            self._start(step, turns[number % 2].reshape(block.n // 2), lefts, k, within > 0)
            if number and not within and overlaps:
                finish(number - 1, 1)
            elif within and k + depth < block.k:
                lang.wgmma_wait(1)  # which frees the registers of the slice before
        # One thread releases the buffer for all that have read it.
        lang.sync_named(1 + lang.thread_index() // WARPGROUP_SIZE, WARPGROUP_SIZE)
        finish(len(scales) - 1, 0)
        step.between(0, 1)

    def wait(self, pending: int, sums: lang.Tensor) -> None:
        pass

    def _start(self, step: Step, sums: lang.Tensor, lefts: list[list[lang.Value]], k: int, continues: bool) -> None:
        b, right = step.b, descriptor_of(step.b, step.buffer, 0)
        lang.wgmma_fence()
        for i, left in enumerate(lefts):
            moved = right + nbytes_to(b, 0, k + i * DEPTH) // CHUNK_BYTES
            lang.wgmma(sums, left, moved, b.sheet.dtype, accumulate=continues or i > 0, transpose_b=not b.sheet.k_major)
        lang.wgmma_commit()


def _chunks(step: Step, warp: Index, packing: int, k: int, depth: int) -> list[list[lang.Value]]:
    """A slice of each of the thread's two rows."""
    top, firsts = warp * WARP_ROWS + lang.lane_index() // 4, range(k // packing, (k + depth) // packing, CHUNK_BYTES)
    return [[step.a.moved(down, 0).chunk(step.buffer, top, first) for first in firsts] for down in (0, 8)]


def _fragments(unpacker: Unpacker, chunks: list[list[lang.Value]], addends: list[Any]) -> list[list[lang.Value]]:
    """The four of each instruction."""
    upper, lower = (
        [x for chunk in row for x in unpacker.fragments(list(chunk), addend)]
        for row, addend in zip(chunks, addends, strict=True)
    )
    return [[upper[i], lower[i], upper[i + 1], lower[i + 1]] for i in range(0, len(upper), 2)]
