"""The tile of Hopper's wgmma, which reads the stages itself."""

import dataclasses

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.kernels.common import divide
from tilewright.kernels.tile.fragments import FragmentLayout
from tilewright.kernels.tile.geometry import BlockShape
from tilewright.kernels.tile.layouts import CHUNK_BYTES, GROUP_ROWS, SwizzledLayout
from tilewright.kernels.tile.mma.base import DEPTH_BYTES, TENSOR_CORE_DTYPES, WARP_ROWS, Staged, Step, TiledMma, to_tf32
from tilewright.kernels.tile.stages import Stage
from tilewright.lang.hopper.warpgroup import MIXABLE, WARPGROUP_SIZE
from tilewright.lang.values import Index

WGMMA_ROWS, WARPS = 64, 4  # of a warpgroup
_MAX_COLUMNS, _MAX_SUMS = 256, 192


@dataclasses.dataclass(frozen=True)
class WgmmaTile(TiledMma):
    """`warpgroups` lie under one another, and each takes all the columns. float32 is rounded to TF32."""

    warpgroups: int = 1

    asynchronous = True
    targets = ("sm_90a", "simulator")

    @property
    def threads(self) -> int:
        return self.warpgroups * WARPGROUP_SIZE

    def wants_k_major(self, dtype: DType, is_b: bool) -> bool | None:
        return None if dtype.bits == 16 else True

    def prepare(self, line: lang.Value) -> lang.Value:
        """float32 must round as in TMA, or a row's bits would depend on which of the two loads it."""
        if line.dtype is not lang.float32:
            return line
        return to_tf32(line.bitcast(lang.uint32), ties_to_even=True).bitcast(line.dtype)

    def refusal(self, block: BlockShape, a: Staged, b: Staged, paired: bool) -> str | None:
        dtype = a[1].dtype
        if (dtype is not b[1].dtype and {dtype, b[1].dtype} != MIXABLE) or dtype not in TENSOR_CORE_DTYPES:
            return f"wgmma cannot multiply {dtype} by {b[1].dtype}"
        wide = paired or (dtype is lang.int8 and block.n > 32)
        unit = self.warpgroups * WGMMA_ROWS, 16 if wide else 8, DEPTH_BYTES // dtype.itemsize
        if any(size % step for size, step in zip(block, unit, strict=True)):
            return f"the block {tuple(block)} is not a multiple of {unit}"
        if block.n > _MAX_COLUMNS or block.m * block.n > _MAX_SUMS * self.threads:
            return f"a block of {block.m} x {block.n} is too large for {self.warpgroups} warpgroups"
        for layout, sheet in (a, b):
            if not isinstance(layout, SwizzledLayout) and layout.tile(sheet) != (
                GROUP_ROWS,
                CHUNK_BYTES // dtype.itemsize,
            ):
                return f"wgmma reads the swizzled layout, or contiguous tiles with rows of {CHUNK_BYTES} bytes"
        return None

    def layout(self, block: BlockShape, dtype: DType, warp: Index) -> FragmentLayout:
        (group, warp), (row, pair) = self._seat(warp), divide(lang.lane_index(), 4)
        height = block.m // self.warpgroups
        top = group * height + warp * WARP_ROWS + row

        def position(i: Index, j: Index, line: Index) -> tuple[Index, Index]:
            return top + i * WGMMA_ROWS + line * 8, j * 8 + pair * 2

        return FragmentLayout(height // WGMMA_ROWS, block.n // 8, 2, 2, position)

    def multiply(self, block: BlockShape, warp: Index, step: Step, sums: lang.Tensor) -> None:
        left, right = descriptor_of(step.a, step.buffer, self.top(block, warp)), descriptor_of(step.b, step.buffer, 0)
        self.start(step, left, right, block.k, sums)
        step.between(0, 1)

    def top(self, block: BlockShape, warp: Index) -> Index:
        """The first row of the warp's warpgroup."""
        return self._seat(warp)[0] * (block.m // self.warpgroups)

    def start(self, step: Step, left: lang.Value, right: lang.Value, depth: int, sums: lang.Tensor) -> None:
        """Starts a group of products of that depth, from the descriptors of A and B."""
        a, b, dtype = step.a, step.b, step.a.sheet.dtype
        lang.wgmma_fence()
        for k in range(0, depth, DEPTH_BYTES // dtype.itemsize):
            for i, row in enumerate(_rows(sums)):
                lang.wgmma(
                    row,
                    left + nbytes_to(a, i * WGMMA_ROWS, k) // CHUNK_BYTES,
                    right + nbytes_to(b, 0, k) // CHUNK_BYTES,
                    (dtype, b.sheet.dtype),
                    accumulate=True if k else step.continues,
                    transpose_a=not a.sheet.k_major,
                    transpose_b=not b.sheet.k_major,
                )
        lang.wgmma_commit()

    def wait(self, pending: int, sums: lang.Tensor) -> None:
        lang.wgmma_wait(pending, *(() if pending else _rows(sums)))

    def _seat(self, warp: Index) -> tuple[Index, Index]:
        return divide(warp, WARPS) if self.warpgroups > 1 else (0, warp)


def _rows(sums: lang.Tensor) -> list[lang.Tensor]:
    return [row.reshape(4 * len(row)) for row in sums]


def nbytes_to(stage: Stage, outer: int, k: int) -> int:
    """From the origin of a stage to an element."""
    offset: int = stage.offset(outer, k) - stage.offset(0, 0)
    return offset * stage.sheet.dtype.itemsize


def descriptor_of(stage: Stage, buffer: Index, outer: Index) -> lang.Value:
    """For wgmma to read a buffer from `outer` on."""
    start, layout, sheet = stage.at(buffer, outer, 0), stage.layout, stage.sheet
    if isinstance(layout, SwizzledLayout):
        span = layout.span(sheet)
        return lang.wgmma_descriptor(
            start, leading_bytes=sheet.rows * span, stride_bytes=GROUP_ROWS * span, swizzle=f"{span}B"
        )
    outer_step, k_step = sheet.turn(*layout.tile(sheet))
    return lang.wgmma_descriptor(
        start, leading_bytes=nbytes_to(stage, 0, k_step), stride_bytes=nbytes_to(stage, outer_step, 0)
    )
