"""The tiled MMA of fused multiply-adds, for any dtype and any target."""

import dataclasses

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.kernels.common import divide
from tilewright.kernels.tile.mma.base import BlockShape, FragmentLayout, Staged, Step, TiledMma
from tilewright.lang.values import Index


@dataclasses.dataclass(frozen=True)
class RegisterTile(TiledMma):
    """`grid` threads lie down and across. In one pass each takes `rows` x `lines` lines of `lanes`.

    Passes repeat to cover the block. One load brings `row_lanes` values of A. With `restarts`, a step's products are
    summed apart before they are added, which costs nothing where the accumulators lie in memory.
    """

    grid: tuple[int, int] = (16, 16)
    rows: int = 4
    lines: int = 1
    lanes: int = 4
    row_lanes: int = 1
    unroll: int = 4
    restarts: bool = False

    targets = ("cuda", "simulator", "cpu")

    @property
    def threads(self) -> int:
        return self.grid[0] * self.grid[1]

    def wants_k_major(self, dtype: DType, is_b: bool) -> bool | None:
        return False if is_b or self.row_lanes > 1 else None

    def refusal(self, block: BlockShape, a: Staged, b: Staged, slices: int) -> str | None:
        rows, columns = self.grid[0] * self.rows, self.grid[1] * self.lines * self.lanes
        if block.m % rows or block.n % columns or self.rows % self.row_lanes:
            return f"passes of {rows} x {columns} do not cover a block of {block.m} x {block.n}"
        if block.n // (self.grid[1] * self.lanes) % slices:
            return "each thread needs an even number of lines across"
        return None

    def _position_in_grid(self) -> tuple[Index, Index]:
        return divide(lang.thread_index(), self.grid[1]) if self.threads > 1 else (0, 0)

    def layout(self, block: BlockShape, dtype: DType, warp: Index) -> FragmentLayout:
        down, across = self._position_in_grid()

        def position(row: Index, column: Index, _: Index) -> tuple[Index, Index]:
            group, within = divide(row, self.row_lanes)
            top = (group * self.grid[0] + down) * self.row_lanes + within
            return top, (column * self.grid[1] + across) * self.lanes

        shape = block.m // self.grid[0], block.n // (self.grid[1] * self.lanes)
        return FragmentLayout(*shape, 1, self.lanes, position, in_registers=self.threads > 1)

    @lang.function
    def multiply(self, block: BlockShape, warp: Index, step: Step, acc: lang.Tensor) -> None:
        a, b, buffer, *_ = step
        step.between(0, 1)
        layout, count = self.layout(block, acc.dtype, warp), self.rows * self.lines
        down, across = layout.rows // self.rows, layout.columns // self.lines
        for turn in lang.loop(down * across, unroll=down * across if layout.in_registers else 1):
            left, top = divide(turn, down)  # This order keeps B's panel in the nearest cache.
            top, left = top * self.rows, left * self.lines
            rows = [layout.position(top + i, 0, 0)[0] for i in range(0, self.rows, self.row_lanes)]
            columns = [layout.position(0, left + i, 0)[1] for i in range(self.lines)]
            indices = [(top + i // self.lines, left + i % self.lines, 0, 0) for i in range(count)]
            zero = lang.line([0] * self.lanes, acc.dtype)
            lines = tuple(zero if self.restarts else acc.load(index, self.lanes) for index in indices)
            for k in lang.loop(block.k, unroll=self.unroll):
                xs = [x for row in rows for x in a.read(buffer, row, k, self.row_lanes).to(acc.dtype)]
                ys = [b.read(buffer, column, k, self.lanes).to(acc.dtype) for column in columns]
                lines = tuple(lines[i] + xs[i // self.lines] * ys[i % self.lines] for i in range(count))
            for index, line in zip(indices, lines, strict=True):
                acc.store(index, acc.load(index, self.lanes) + line if self.restarts else line)
