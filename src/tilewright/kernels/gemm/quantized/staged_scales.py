"""The side that puts each step's scales in shared memory."""

import math
from typing import Any

from tilewright import lang
from tilewright.kernels.common import divide
from tilewright.kernels.gemm.quantized.scale_loads import ScaleLoad
from tilewright.kernels.gemm.quantized.scales import Scales
from tilewright.kernels.tile.geometry import BlockShape, WorkTile
from tilewright.lang.math import minimum
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index

_MOST_LOADS = 8  # that a lane has in flight


class StagedScales(ScaleLoad):
    """An operand's scales in float32. A *cell* has one, for `depth` of a step and `grain` of a tile's rows or columns.

    A tile must start on a multiple of `grain`, and so must the second half of a gated operand.
    """

    def __init__(self, scales: Scales, is_b: bool, block: BlockShape, depth: int, stages: int) -> None:
        self._scales, self._is_b, self._depth, outer = scales, is_b, depth, block[is_b]
        self.grain = math.gcd(scales.block[0], outer if scales._halves is None else outer // 2)
        self._across = outer // self.grain
        self._count = block.k // depth * self._across
        self._cells = lang.shared(lang.float32, (stages, self._count), alignment=8)

    def locate(self, place: WorkTile, lane: Index) -> Any:
        if self._count > _MOST_LOADS * WARP_SIZE:
            return place
        firsts, last = range(0, self._count, WARP_SIZE), self._count - 1
        cells = [x + lane if x + WARP_SIZE <= self._count else minimum(x + lane, last) for x in firsts]
        return [(self._scales.row(place, outer), k) for outer, k in (self._position(place, x) for x in cells)]

    def load(self, located: Any, k: Index) -> Any:
        if self._count > _MOST_LOADS * WARP_SIZE:
            return located, k
        return [row(k + within) for row, within in located]

    @lang.function
    def store(self, buffer: Index, lane: Index, loaded: Any) -> None:
        if self._count > _MOST_LOADS * WARP_SIZE:
            place, k = loaded
            for start in lang.loop(lane, self._count, _MOST_LOADS // 2 * WARP_SIZE, unroll=1):
                cells = [start + i * WARP_SIZE for i in range(_MOST_LOADS // 2)]
                for cell, scale in [(x, self._scale(place, k, x)) for x in cells]:
                    self._cells.store((buffer, cell), scale, mask=cell < self._count)
        else:
            for first, scale in zip(range(0, self._count, WARP_SIZE), loaded, strict=True):
                inside = True if first + WARP_SIZE <= self._count else first + lane < self._count
                self._cells.store((buffer, first + lane), scale, mask=inside)

    def read(self, buffer: Index, k: int, cell: Index, lanes: int = 1) -> lang.Value:
        """Neighboring cells, `k` into the step."""
        return self._cells.load((buffer, k // self._depth * self._across + cell), lanes)

    def _scale(self, place: WorkTile, k: Index, cell: Index) -> lang.Value:
        outer, within = self._position(place, cell)
        return self._scales.of(place, outer, k + within)

    def _position(self, place: WorkTile, cell: Index) -> tuple[Index, Index]:
        """A cell's first row or column in the operand, and where in a step it starts."""
        piece, within = divide(cell, self._across) if self._count > self._across else (0, cell)
        return (place.column if self._is_b else place.row) + within * self.grain, piece * self._depth
