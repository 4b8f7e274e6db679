"""Loads the input once for a row of three taps, which cuts the traffic from the L2 cache to a third.

Each *line* of the result, its pixels along the last axis, is lengthened by the padding, so that a pixel's next tap is
the next row of the stage. The tile then reads one sheet three times, a row further each time, and the store drops the
rows that were added.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.kernels.common import divide
from tilewright.kernels.conv.arguments import ConvArguments
from tilewright.kernels.conv.composed import ComposedConv
from tilewright.kernels.conv.geometry import Divisor, Geometry
from tilewright.kernels.conv.window import Window
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.schedulers import Persistent, TileScheduler
from tilewright.kernels.tile.fragments import Fragments
from tilewright.kernels.tile.geometry import BlockShape, OperandTile, Problem, WorkTile
from tilewright.kernels.tile.layouts import CHUNK_BYTES, GROUP_ROWS, SwizzledLayout
from tilewright.kernels.tile.mma.base import DEPTH_BYTES, WARP_ROWS, Step
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS, WgmmaTile, descriptor_of, nbytes_to
from tilewright.kernels.tile.stages import Stage
from tilewright.kernels.tile.stores import StagedStore
from tilewright.kernels.tile.strategies import Share
from tilewright.kernels.tile.tma import MAX_BOX, Tma
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index, where
from tilewright.runtime.specs import Scalar

TAPS = 3
HALO = GROUP_ROWS  # rows past a tile's own, of which its last taps read the first two


@dataclasses.dataclass(frozen=True)
class HaloLayout(SwizzledLayout):
    """One swizzled panel, with room for the halo."""

    def size(self, sheet: OperandTile) -> int:
        return (sheet.rows + HALO) * sheet.columns


@dataclasses.dataclass(frozen=True, kw_only=True)
class HaloTma(Tma):
    """Loads the halo with the sheet."""

    layout: HaloLayout = HaloLayout()

    def share(self, sheet: OperandTile, threads: int) -> Share:
        rows = sheet.rows // WGMMA_ROWS * WGMMA_ROWS + HALO  # `map_spec` asks again about the longer sheet
        boxes = next(x for x in itertools.count(-(-rows // MAX_BOX)) if rows % (x * GROUP_ROWS) == 0)
        return Share(sheet._replace(outer=rows), rows // boxes, 1)


@dataclasses.dataclass(frozen=True)
class SlidingTile(WgmmaTile):
    """A step has the three taps side by side in B's stage, and the channels just once in A's."""

    def packing(self, is_b: bool) -> int:
        return 1 if is_b else TAPS

    def multiply(self, block: BlockShape, warp: Index, step: Step, sums: lang.Tensor) -> None:
        """The swizzle goes by an element's address, so a descriptor may start at any row of its pattern."""
        a, b, dtype, depth = step.a, step.b, step.a.sheet.dtype, block.k // TAPS
        left = descriptor_of(a, step.buffer, self.top(block, warp))
        right = descriptor_of(b, step.buffer, 0)
        lang.wgmma_fence()
        for tap, k in itertools.product(range(TAPS), range(0, depth, DEPTH_BYTES // dtype.itemsize)):
            for i, row in enumerate(sums):
                lang.wgmma(
                    row.reshape(4 * len(row)),
                    left + ((i * WGMMA_ROWS + tap) * depth + k) * dtype.itemsize // CHUNK_BYTES,
                    right + nbytes_to(b, 0, tap * depth + k) // CHUNK_BYTES,
                    dtype,
                    accumulate=True if tap or k else step.continues,
                )
        lang.wgmma_commit()


class _Lines(NamedTuple):
    """Of `rows` rows in lines of `lengthened`, the first `width` of each line are pixels."""

    rows: Any
    lengthened: Divisor
    width: Any

    def pixel(self, row: Index) -> Any:
        """A row's place in the outputs. That of an added one is past their end."""
        line, along = self.lengthened.divide(row)
        return where(along < self.width, line * self.width + along, self.rows)


class _AtPixels(NamedTuple):
    """A `Epilogue` that reads the epilogue's arguments at each row's pixel."""

    finisher: Any
    of: _Lines

    def lines(self, place: WorkTile, fragments: Fragments, row: Index, column: Index) -> Any:
        def position(*index: Index) -> tuple[Index, Index]:
            top, left = fragments.layout.position(*index)
            return self.of.pixel(place.row + top), left

        moved = fragments._replace(layout=fragments.layout._replace(position=position))
        return self.finisher.lines(place._replace(row=0), moved, row, column)


@dataclasses.dataclass(frozen=True)
class SlidingSchedule(Persistent):
    """Its tiles cover the lengthened lines."""

    lines: Any = None

    def walk(self, problem: Problem, block: BlockShape, may_overlap: Any) -> TileScheduler:
        return super().walk(problem._replace(m=self.lines.rows), block, may_overlap)


@dataclasses.dataclass(frozen=True)
class SlidingStore(StagedStore):
    """Threads write the rows out, 16 bytes each, since TMA cannot pass over the added ones."""

    aligned: bool = dataclasses.field(default=True, init=False)
    lines: Any = None

    def store(self, outputs: Sequence[Any], finisher: Any, place: WorkTile, fragments: Fragments, kept: Any) -> None:
        super().store(outputs, _AtPixels(finisher, self.lines), place, fragments, kept)  # type: ignore[arg-type]

    def send(self, out: Any, corner: tuple[Index, ...], stage: Stage, buffer: Index) -> None:
        lane, lanes = lang.lane_index(), CHUNK_BYTES // 2
        first, chunk = divide(lane, self.columns // lanes)
        top, left = corner[-2] - lane // 4, (corner[-1] // lanes + chunk) * lanes
        rows = [first + i for i in range(0, WARP_ROWS, WARP_SIZE * lanes // self.columns)]
        lang.sync_warp()
        for row, words in zip(rows, [stage.chunk(buffer, row, chunk * lanes) for row in rows], strict=True):
            pixel = self.lines.pixel(top + row)
            inside = (pixel < out.shape[-2]) & (left < out.shape[-1])
            out.store((*corner[:-2], pixel, left), words.bitcast(out.dtype), mask=inside)


class SlidingConv(ComposedConv):
    """Runs a composition of the components above."""

    def refusal(self, args: Any) -> str | None:
        if (args.window.taps[-1], args.window.stride[-1], args.window.dilation[-1]) != (TAPS, 1, 1):
            return f"it needs {TAPS} taps along the last axis, with a stride and a dilation of 1"
        return super().refusal(args)

    def _window(self, args: ConvArguments) -> Window:
        """One tap along the last axis. The zeros before a line also serve as those after the line before it."""
        taps, stride, dilation, before, after, outputs = args.window
        shared = min(before[-1], after[-1], TAPS - 1)
        after, outputs = (*after[:-1], after[-1] - shared), (*outputs[:-1], outputs[-1] + TAPS - 1 - shared)
        return Window((*taps[:-1], 1), stride, dilation, before, after, outputs)

    def _rows_of(self, args: ConvArguments) -> int:
        return args.m // args.window.outputs[-1] * self._window(args).outputs[-1]

    def _bound(self, auxiliaries: dict[str, Any]) -> Composition:
        composition, geometry = self.composition, Geometry.of(auxiliaries)
        lines: Any = {"lines": _Lines(geometry.rows, geometry.outputs[-1], auxiliaries["width"].to(lang.int32))}
        schedule, store = (dataclasses.replace(x, **lines) for x in (composition.schedule, composition.store))
        return dataclasses.replace(composition, schedule=schedule, store=store)  # type: ignore[arg-type]

    def _auxiliaries(self, args: Any) -> dict[str, Any]:
        return super()._auxiliaries(args) | {"width": Scalar(args.window.outputs[-1], -1)}
