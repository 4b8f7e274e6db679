"""Loading strategies: which thread moves which line of a sheet, and with what instruction.

A thread's *job* is the row and column of its first line. Each of its *tasks* is a constant displacement from there.
"""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

from tilewright.kernels.common import divide
from tilewright.kernels.tile.component import Component
from tilewright.kernels.tile.geometry import OperandTile
from tilewright.kernels.tile.layouts import CHUNK_BYTES, ContiguousLayout, Layout, StridedLayout, SwizzledLayout
from tilewright.lang.threads import WARP_SIZE
from tilewright.lang.values import Index

_ROWS = StridedLayout(0)


class Share(NamedTuple):
    """A sheet as it lies in global memory, to be moved by `threads` threads in lines of `lanes`."""

    sheet: OperandTile
    lanes: int
    threads: int

    @property
    def warps(self) -> int:
        return self.threads // WARP_SIZE


@dataclasses.dataclass(frozen=True, kw_only=True)
class Strategy(Component, abc.ABC):
    """A subclass gives `job` and `task`.

    Attributes:
        kind: "sync" goes through registers, and so can convert, scale and transpose. "async" is cp.async.
        layout: The stage's.
        line_bytes: What a thread moves at a time.
        aligned: Whether a kernel asks for rows that are whole, aligned lines. If not, it reads any strides.
        precompute_job: Whether lines are located once for each output tile, which takes registers, or at each step.
    """

    kind: ClassVar[str]

    layout: Layout = SwizzledLayout()
    line_bytes: int = CHUNK_BYTES
    aligned: bool = True
    precompute_job: bool = False

    @abc.abstractmethod
    def job(self, share: Share, thread: Index) -> tuple[Any, Any]:
        """The row and column of the thread's first line."""

    @abc.abstractmethod
    def task(self, share: Share, number: Index) -> tuple[Any, Any]:
        """The rows and columns from a thread's first line to another of its lines."""

    def share(self, sheet: OperandTile, threads: int) -> Share:
        return Share(sheet, max(self.line_bytes // sheet.dtype.itemsize, 1), threads)

    def tasks(self, share: Share) -> int:
        """How many lines each thread moves."""
        return share.sheet.rows * share.sheet.columns // (share.lanes * share.threads)

    def refusal(self, share: Share) -> str | None:
        """Why the threads cannot share the sheet in this way, or None."""
        sheet, lanes, threads = share
        if self.line_bytes not in (1, 2, 4, 8, 16, 32, 64):
            return f"line_bytes is {self.line_bytes}; it must be a power of two up to 64"
        if self.kind == "async" and (lanes * sheet.dtype.itemsize not in (4, 8, 16) or lanes > 1 > self.aligned):
            return "cp.async moves 4, 8 or 16 aligned bytes"
        if sheet.columns % lanes or sheet.rows * sheet.columns % (lanes * threads):
            return f"{threads} threads cannot share a sheet of {sheet} in lines of {lanes}"
        return self.layout.refusal(sheet)


def _unless_nested(layout: Layout, sheet: OperandTile, *steps: int) -> str | None:
    """A job and a task add up only if neither carries into the other's digits."""
    for step in steps:
        if period := next((x for x in layout.periods(sheet) if x % step and step % x), None):
            return f"a step of {step} elements does not fit the period of {period} in a sheet of {sheet}"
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
        return self.order().position(share.sheet, thread * share.lanes)

    def task(self, share: Share, number: Index) -> tuple[Any, Any]:
        return self.order().position(share.sheet, number * (share.threads * share.lanes))

    def refusal(self, share: Share) -> str | None:
        if reason := super().refusal(share):
            return reason
        if share.lanes > self.order().tile(share.sheet)[1]:
            return f"a line of {share.lanes} is wider than the layout's tiles"
        return _unless_nested(self.order(), share.sheet, share.lanes, share.threads * share.lanes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SyncStrided(SyncCyclic):
    """The threads lie along whole rows, whatever the layout, and stride down the sheet."""

    layout: Layout = StridedLayout()

    def order(self) -> Layout:
        return _ROWS


@dataclasses.dataclass(frozen=True, kw_only=True)
class SyncTilewise(SyncCyclic):
    """Each warp takes whole tiles of the layout, which lie together in the stage."""

    layout: Layout = ContiguousLayout("row")

    def job(self, share: Share, thread: Index) -> tuple[Any, Any]:
        warp, lane = divide(thread, WARP_SIZE)
        return self.layout.position(share.sheet, (warp * (self.tasks(share) * WARP_SIZE) + lane) * share.lanes)

    def task(self, share: Share, number: Index) -> tuple[Any, Any]:
        return super().task(share._replace(threads=WARP_SIZE), number)

    def refusal(self, share: Share) -> str | None:
        if reason := _unless_whole_warps(share) or Strategy.refusal(self, share):
            return reason
        (rows, columns), each = self.layout.tile(share.sheet), self.tasks(share) * WARP_SIZE * share.lanes
        if each % (rows * columns):
            return f"{share.warps} warps cannot take whole tiles of {rows} x {columns} from a sheet of {share.sheet}"
        return super().refusal(share._replace(threads=WARP_SIZE)) or _unless_nested(self.layout, share.sheet, each)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SyncOrdered(SyncCyclic):
    """Each warp takes a band of the outer axis, and goes through it in the order of K."""

    layout: Layout = ContiguousLayout("column")

    def _band(self, share: Share) -> Share:
        return Share(share.sheet._replace(outer=share.sheet.outer // share.warps), share.lanes, WARP_SIZE)

    def job(self, share: Share, thread: Index) -> tuple[Any, Any]:
        (warp, lane), band = divide(thread, WARP_SIZE), self._band(share)
        outer, k = share.sheet.turn(*super().job(band, lane))
        return share.sheet.turn(warp * band.sheet.outer + outer, k)

    def task(self, share: Share, number: Index) -> tuple[Any, Any]:
        return super().task(self._band(share), number)

    def refusal(self, share: Share) -> str | None:
        if reason := _unless_whole_warps(share):
            return reason
        if share.sheet.outer % share.warps:
            return f"{share.warps} warps cannot take equal bands of {share.sheet.outer}"
        return super().refusal(self._band(share))


@dataclasses.dataclass(frozen=True, kw_only=True)
class AsyncCyclic(SyncCyclic):
    """`SyncCyclic` with cp.async."""

    kind = "async"


@dataclasses.dataclass(frozen=True, kw_only=True)
class AsyncStrided(SyncStrided):
    """`SyncStrided` with cp.async."""

    kind = "async"


@dataclasses.dataclass(frozen=True, kw_only=True)
class AsyncCooperative(Strategy):
    """A warp's lanes copy one row together, in lines as short as that takes. The warps take the rows in turn."""

    kind = "async"
    layout: Layout = StridedLayout()

    def share(self, sheet: OperandTile, threads: int) -> Share:
        share = super().share(sheet, threads)
        return share._replace(lanes=max(min(share.lanes, (sheet.columns & -sheet.columns) // WARP_SIZE), 1))

    def job(self, share: Share, thread: Index) -> tuple[Any, Any]:
        warp, lane = divide(thread, WARP_SIZE)
        return warp, lane * share.lanes

    def task(self, share: Share, number: Index) -> tuple[Any, Any]:
        turn, piece = divide(number, share.sheet.columns // (WARP_SIZE * share.lanes))
        return turn * share.warps, piece * (WARP_SIZE * share.lanes)

    def refusal(self, share: Share) -> str | None:
        sheet = share.sheet
        if sheet.columns % WARP_SIZE or sheet.columns * sheet.dtype.itemsize % (4 * WARP_SIZE):
            return f"the rows of a sheet of {sheet} do not give each lane of a warp a multiple of 4 bytes"
        if reason := _unless_whole_warps(share) or super().refusal(share):
            return reason
        return f"{share.warps} warps cannot take {sheet.rows} rows in turn" if sheet.rows % share.warps else None
