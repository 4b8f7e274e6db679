"""Brings the matrices that an epilogue reads to its registers, through TMA and shared memory.

A load that the epilogue issued itself would wait behind the stores before it, and the fence of the next store would
wait for it in turn. Each warp has its own buffers and barriers, and takes the boxes in the order that it stores them.
"""

import dataclasses
from collections.abc import Sequence

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.kernels.tile.mma.base import FRAGMENT_WIDTH, QUAD, WARP_ROWS, FragmentLayout
from tilewright.kernels.tile.stages import WIDEST_SWIZZLE, OperandTile, Stage, SwizzledLayout
from tilewright.lang.hopper.copies import tma_prefetch
from tilewright.lang.values import Index
from tilewright.tma.spec import MapSpec


@dataclasses.dataclass(frozen=True)
class StagedLoads:
    """The loads of matrices whose elements have `itemsizes` of 2 or 4, in boxes of 16 rows and `columns`."""

    itemsizes: tuple[int, ...]
    columns: int

    @property
    def depth(self) -> int:
        """A warp has buffers for this many boxes of each matrix."""
        return WIDEST_SWIZZLE // (self.columns * max(self.itemsizes))

    @property
    def bytes_per_warp(self) -> int:
        return self.depth * WARP_ROWS * self.columns * sum(self.itemsizes)

    def map_spec(self, dtype: DType, rank: int) -> MapSpec:
        """Returns the tensor map that a matrix must be given as."""
        box_dim = (1,) * (rank - 2) + (WARP_ROWS, self.columns)
        return MapSpec(dtype, rank, box_dim, swizzle=f"{self.columns * dtype.itemsize}B")

    def box(self, dtype: DType) -> OperandTile:
        return OperandTile(dtype, WARP_ROWS, self.columns, True)


class LoadRing:
    """The buffers and barriers of one of `warps`. Each slot holds a box of each of the `maps`."""

    def __init__(self, loads: StagedLoads, maps: Sequence[lang.TensorMap], warp: Index, warps: int) -> None:
        self.maps, self.depth, self.fragments = maps, loads.depth, loads.columns // FRAGMENT_WIDTH
        self._full, self._first, self._phases = lang.mbarriers(warps * self.depth), warp * self.depth, lang.Variable(0)
        self._stages = [Stage(SwizzledLayout(), loads.box(x.dtype), warps * self.depth) for x in maps]
        self._initialize()

    @lang.function
    def _initialize(self) -> None:
        if lang.elect_one():
            for slot in range(self.depth):
                self._full[self._first + slot].init(1)
            lang.fence_mbarrier_init()
        lang.sync_warp()

    def request(self, slot: Index, corner: Sequence[Index]) -> None:
        """Has TMA fill a slot. One lane calls it. A box is read once, so L2 should rather keep the operands."""
        full = self._full[self._first + slot]
        full.arrive_expecting(sum(x.transfer_bytes for x in self.maps))
        for x, stage in zip(self.maps, self._stages, strict=True):
            lang.tma_load(stage.at(self._first + slot, 0, 0), x, corner, full, evict_first=True)

    def take(self, slot: Index, words: Sequence[lang.Tensor]) -> None:
        """Waits for a slot, and moves each box to its `words`, whose first axes are the fragment and the line."""
        lane, phases, buffer = lang.lane_index(), self._phases.value, self._first + slot
        self._full[buffer].wait(phases >> slot & 1)
        self._phases.value = phases ^ 1 << slot
        for stage, cells in zip(self._stages, words, strict=True):
            for first in range(0, self.fragments, 2):
                if stage.tile.dtype.bits == 16:
                    column = (first + lane // WARP_ROWS) * FRAGMENT_WIDTH
                    lines = lang.ldmatrix(stage.at(buffer, lane % WARP_ROWS, column))
                else:
                    rows = [lane // QUAD + down for down in range(0, WARP_ROWS, WARP_ROWS // 2)]
                    columns = [(first + i) * FRAGMENT_WIDTH + lane % QUAD * 2 for i in range(2)]
                    lines = tuple(stage.elements.load((buffer, stage.offset(i, j)), 2) for j in columns for i in rows)
                for i, line in enumerate(lines):
                    cells.store((first + i // 2, i % 2, 0), line.bitcast(lang.uint32))


class TileLoads:
    """A warp's boxes of the tile that starts at `corner`. It must `visit` every fragment of `layout`, in order."""

    def __init__(self, ring: LoadRing, corner: Sequence[Index], layout: FragmentLayout) -> None:
        self._ring, self._corner, self._layout = ring, corner, layout
        self._per_row = layout.columns // ring.fragments
        self._boxes = layout.rows * self._per_row
        shapes = [(ring.fragments, layout.lines, x.dtype.itemsize // 2) for x in ring.maps]
        self._words = [lang.registers(lang.uint32, shape) for shape in shapes]

    @lang.function
    def start(self) -> None:
        """Fills the ring."""
        if lang.elect_one():
            for box in range(min(self._ring.depth, self._boxes)):
                self._ring.request(box, self._corner_of(box))

    @lang.function
    def prefetch(self) -> None:
        """Asks for the other boxes to be brought into the L2 cache."""
        if lang.elect_one():
            for box in range(self._ring.depth, self._boxes):
                for x in self._ring.maps:
                    tma_prefetch(x, self._corner_of(box))

    @lang.function
    def visit(self, row: Index, column: Index) -> None:
        """Comes before `lines` for each fragment. Its tests are of constants once the caller's loops are unrolled."""
        ring = self._ring
        if column % ring.fragments == 0:
            box = row * self._per_row + column // ring.fragments
            ring.take(box % ring.depth, self._words)
            # While wgmma keeps shared memory busy, the next box can arrive before this one has been read.
            lang.fence_proxy_async()
            lang.sync_warp()
            if box + ring.depth < self._boxes and lang.elect_one():
                ring.request(box % ring.depth, self._corner_of(box + ring.depth))

    def lines(self, matrix: int, column: Index) -> list[lang.Value]:
        """Returns the lines of the present fragment of a matrix."""
        dtype, words = self._ring.maps[matrix].dtype, self._words[matrix][column % self._ring.fragments]
        lines = [line.load(0, len(line)) for line in words]
        if dtype is lang.bfloat16:  # The compiler would take two instructions to widen the upper element.
            return [lang.line([x << 16, x & 0xFFFF0000]).bitcast(lang.float32) for x in lines]
        return [x.bitcast(dtype) for x in lines]

    def _corner_of(self, box: Index) -> tuple[Index, ...]:
        """Returns a box's coordinates, which are the same in all lanes."""
        (*batch, row, column), lane = self._corner, lang.lane_index()
        top, left = self._layout.position(box // self._per_row, box % self._per_row * self._ring.fragments, 0)
        return *batch, row + top - lane // QUAD, column + left - lane % QUAD * 2
