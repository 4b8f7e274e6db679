"""Loads the input once for a row of three taps, which cuts the traffic from the L2 cache to a third.

Each scanline of the result, its pixels along the last axis, is lengthened by the padding, so that a pixel's next tap is
the next row of the stage. The MMA then reads one operand tile three times, a row further each time, and the store
drops the rows that were added.
"""

import dataclasses
import itertools
from typing import Any, NamedTuple, Self

from tilewright import lang
from tilewright.kernels.common import ceil_div, divide
from tilewright.kernels.conv.readers import Divisor
from tilewright.kernels.gemm.schedulers import Persistent, Problem, TileScheduler
from tilewright.kernels.tile.loaders import MAX_BOX, Share, Tma
from tilewright.kernels.tile.mma.base import WARP_ROWS, BlockShape, Step
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS, Descriptor, WgmmaTile, start_wgmma
from tilewright.kernels.tile.stages import CHUNK_BYTES, GROUP_ROWS, OperandTile, Stage, SwizzledLayout
from tilewright.kernels.tile.stores import StagedStore
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index, where

TAPS = 3
HALO = GROUP_ROWS  # A tile has this many rows past its own, of which its last taps read the first two.


@dataclasses.dataclass(frozen=True)
class HaloLayout(SwizzledLayout):
    """It is one swizzled panel, with room for the halo."""

    def size(self, tile: OperandTile) -> int:
        return (tile.rows + HALO) * tile.columns


@dataclasses.dataclass(frozen=True, kw_only=True)
class HaloTma(Tma):
    """Loads the halo with the operand tile."""

    layout: HaloLayout = HaloLayout()

    def share(self, tile: OperandTile, threads: int) -> Share:
        rows = tile.rows // WGMMA_ROWS * WGMMA_ROWS + HALO  # `map_spec` asks again about the longer tile.
        boxes = next(x for x in itertools.count(ceil_div(rows, MAX_BOX)) if rows % (x * GROUP_ROWS) == 0)
        return Share(tile._replace(outer=rows), rows // boxes, 1)


@dataclasses.dataclass(frozen=True)
class SlidingTile(WgmmaTile):
    """A step has the three taps side by side in B's stage, and the channels just once in A's."""

    def packing(self, is_b: bool) -> int:
        return 1 if is_b else TAPS

    def multiply(self, block: BlockShape, warp: Index, step: Step, acc: lang.Tensor) -> None:
        a = _SlidingDescriptor.of(step.a, step.buffer, self.first_row(block, warp))
        start_wgmma(acc, a, Descriptor.of(step.b, step.buffer), block.k, step.accumulate)


class _SlidingDescriptor(Descriptor):
    """Past the channels, K runs on a row further down. The swizzle goes by address, so any row may come first."""

    def moved(self, outer: int, k: int) -> Self:
        tile = self.stage.tile
        tap, channel = divmod(k, tile.k)
        return self._replace(bits=self.bits + ((outer + tap) * tile.k + channel) * tile.dtype.itemsize // CHUNK_BYTES)


class Scanlines(NamedTuple):
    """There are `rows` rows, in scanlines of `lengthened`. The first `width` of each scanline are pixels."""

    rows: lang.Value
    lengthened: Divisor
    width: lang.Value

    def pixel(self, row: Index) -> Any:
        """Returns a row's index in the outputs. That of an added one is past their end."""
        line, along = self.lengthened.divide(row)
        return where(along < self.width, line * self.width + along, self.rows)


@dataclasses.dataclass(frozen=True)
class SlidingSchedule(Persistent):
    """Its tiles cover the lengthened scanlines."""

    scanlines: Any = None

    def scheduler(self, problem: Problem, block: BlockShape, may_overlap: lang.Value | bool) -> TileScheduler:
        return super().scheduler(problem._replace(m=self.scanlines.rows), block, may_overlap)


@dataclasses.dataclass(frozen=True)
class SlidingStore(StagedStore):
    """Threads write the rows out, 16 bytes each, since TMA cannot pass over the added ones."""

    aligned: bool = dataclasses.field(default=True, init=False)
    scanlines: Any = None

    def output_row(self, row: Index) -> Index:
        pixel: Index = self.scanlines.pixel(row)
        return pixel

    def send(self, out: Any, corner: tuple[Index, ...], stage: Stage, buffer: Index) -> None:
        lane, lanes = lang.lane_index(), CHUNK_BYTES // 2
        first, chunk = divide(lane, self.columns // lanes)
        top, left = corner[-2] - lane // 4, (corner[-1] // lanes + chunk) * lanes
        rows = [first + i for i in range(0, WARP_ROWS, WARP_SIZE * lanes // self.columns)]
        lang.sync_warp()
        for row, words in zip(rows, [stage.chunk(buffer, row, chunk * lanes) for row in rows], strict=True):
            pixel = self.scanlines.pixel(top + row)
            inside = (pixel < out.shape[-2]) & (left < out.shape[-1])
            out.store((*corner[:-2], pixel, left), words.bitcast(out.dtype), mask=inside)
