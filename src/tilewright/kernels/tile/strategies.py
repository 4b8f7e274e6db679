"""The loading strategies in which threads move the data, through registers or with cp.async."""

import dataclasses
from typing import Any

from tilewright.kernels.common import divide
from tilewright.kernels.tile.loaders import Share, Strategy
from tilewright.kernels.tile.stages import ContiguousLayout, Layout, OperandTile, StridedLayout
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index

_ROWS = StridedLayout(0)


def _unless_nested(layout: Layout, tile: OperandTile, *steps: int) -> str | None:
    """A job and a task add up only if neither carries into the other's digits."""
    for step in steps:
        if period := next((x for x in layout.periods(tile) if x % step and step % x), None):
            return f"a step of {step} elements does not fit the period of {period} in an operand tile of {tile}"
    return None


def _unless_whole_warps(share: Share) -> str | None:
    return f"it needs whole warps, not {share.threads} threads" if share.threads % WARP_SIZE else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class SyncCyclic(Strategy):
    """The threads take the lines in turn, in the order that the layout stores them."""

    kind = "sync"

    def order(self) -> Layout:
        return self.layout

    def job(self, share: Share, thread: Index) -> tuple[Any, Any]:
        return self.order().position(share.tile, thread * share.lanes)

    def task(self, share: Share, number: Index) -> tuple[Any, Any]:
        return self.order().position(share.tile, number * (share.threads * share.lanes))

    def refusal(self, share: Share) -> str | None:
        if reason := super().refusal(share):
            return reason
        if share.lanes > self.order().atom(share.tile)[1]:
            return f"a line of {share.lanes} is wider than the layout's atoms"
        return _unless_nested(self.order(), share.tile, share.lanes, share.threads * share.lanes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SyncStrided(SyncCyclic):
    """The threads lie along whole rows, whatever the layout, and stride down the operand tile."""

    layout: Layout = StridedLayout()

    def order(self) -> Layout:
        return _ROWS


@dataclasses.dataclass(frozen=True, kw_only=True)
class SyncTilewise(SyncCyclic):
    """Each warp takes whole atoms of the layout, which lie together in the stage."""

    layout: Layout = ContiguousLayout("row")

    def job(self, share: Share, thread: Index) -> tuple[Any, Any]:
        warp, lane = divide(thread, WARP_SIZE)
        return self.layout.position(share.tile, (warp * (self.tasks(share) * WARP_SIZE) + lane) * share.lanes)

    def task(self, share: Share, number: Index) -> tuple[Any, Any]:
        return super().task(share._replace(threads=WARP_SIZE), number)

    def refusal(self, share: Share) -> str | None:
        if reason := _unless_whole_warps(share) or Strategy.refusal(self, share):
            return reason
        (rows, columns), each = self.layout.atom(share.tile), self.tasks(share) * WARP_SIZE * share.lanes
        if each % (rows * columns):
            return f"{share.warps} warps cannot take whole atoms of {rows} x {columns} from a tile of {share.tile}"
        return super().refusal(share._replace(threads=WARP_SIZE)) or _unless_nested(self.layout, share.tile, each)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SyncOrdered(SyncCyclic):
    """Each warp takes a band of the outer axis, and goes through it in the order of K."""

    layout: Layout = ContiguousLayout("column")

    def _band(self, share: Share) -> Share:
        return Share(share.tile._replace(outer=share.tile.outer // share.warps), share.lanes, WARP_SIZE)

    def job(self, share: Share, thread: Index) -> tuple[Any, Any]:
        (warp, lane), band = divide(thread, WARP_SIZE), self._band(share)
        outer, k = share.tile.orient(*super().job(band, lane))
        return share.tile.orient(warp * band.tile.outer + outer, k)

    def task(self, share: Share, number: Index) -> tuple[Any, Any]:
        return super().task(self._band(share), number)

    def refusal(self, share: Share) -> str | None:
        if reason := _unless_whole_warps(share):
            return reason
        if share.tile.outer % share.warps:
            return f"{share.warps} warps cannot take equal bands of {share.tile.outer}"
        return super().refusal(self._band(share))


@dataclasses.dataclass(frozen=True, kw_only=True)
class AsyncCyclic(SyncCyclic):
    """It is `SyncCyclic` with cp.async."""

    kind = "async"


@dataclasses.dataclass(frozen=True, kw_only=True)
class AsyncStrided(SyncStrided):
    """It is `SyncStrided` with cp.async."""

    kind = "async"


@dataclasses.dataclass(frozen=True, kw_only=True)
class AsyncCooperative(Strategy):
    """A warp's lanes copy one row together, in lines as short as that takes. The warps take the rows in turn."""

    kind = "async"
    layout: Layout = StridedLayout()

    def share(self, tile: OperandTile, threads: int) -> Share:
        share = super().share(tile, threads)
        return share._replace(lanes=max(min(share.lanes, (tile.columns & -tile.columns) // WARP_SIZE), 1))

    def job(self, share: Share, thread: Index) -> tuple[Any, Any]:
        warp, lane = divide(thread, WARP_SIZE)
        return warp, lane * share.lanes

    def task(self, share: Share, number: Index) -> tuple[Any, Any]:
        turn, piece = divide(number, share.tile.columns // (WARP_SIZE * share.lanes))
        return turn * share.warps, piece * (WARP_SIZE * share.lanes)

    def refusal(self, share: Share) -> str | None:
        tile = share.tile
        if tile.columns % WARP_SIZE or tile.columns * tile.dtype.itemsize % (4 * WARP_SIZE):
            return f"the rows of an operand tile of {tile} do not give each lane of a warp a multiple of 4 bytes"
        if reason := _unless_whole_warps(share) or super().refusal(share):
            return reason
        return f"{share.warps} warps cannot take {tile.rows} rows in turn" if tile.rows % share.warps else None
