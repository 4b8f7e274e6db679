"""The strategy that leaves the loading to the Tensor Memory Accelerator."""

import dataclasses
from typing import Any

from tilewright import lang
from tilewright.kernels.common import divide
from tilewright.kernels.tile.geometry import OperandTile
from tilewright.kernels.tile.layouts import GROUP_ROWS, SwizzledLayout
from tilewright.kernels.tile.strategies import Share, Strategy
from tilewright.lang.values import Index
from tilewright.tma.enums import TensorMapL2Promotion
from tilewright.tma.spec import MapSpec

MAX_BOX = 256
_SWIZZLED = SwizzledLayout()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tma(Strategy):
    """One thread asks for boxes. `multicast` blocks of a cluster share the sheet, and each fetches a part for all.

    In its `Share`, a line is a box, `lanes` is the box's rows, and the threads are the blocks.
    """

    kind = "tma"
    multicast: int = 1
    l2_promotion: str = "256B"
    _pieces: int = 1  # of the rows, at the least

    def share(self, sheet: OperandTile, threads: int) -> Share:
        return Share(sheet, sheet.rows // max(self.multicast, self._pieces, -(-sheet.rows // MAX_BOX)), self.multicast)

    def tasks(self, share: Share) -> int:
        return self._boxes_down(share) * (share.sheet.columns // self.layout.tile(share.sheet)[1])

    def job(self, share: Share, thread: Index) -> tuple[Any, Any]:
        return lang.cluster_rank() * (share.sheet.rows // share.threads) if share.threads > 1 else 0, 0

    def task(self, share: Share, number: Index) -> tuple[Any, Any]:
        panel, down = divide(number, self._boxes_down(share))
        return down * share.lanes, panel * self.layout.tile(share.sheet)[1]

    def refusal(self, share: Share) -> str | None:
        if not isinstance(self.layout, SwizzledLayout):
            return "TMA needs the swizzled layout"
        if self.l2_promotion not in list(TensorMapL2Promotion):
            return f"l2_promotion is {self.l2_promotion!r}; it must be one of {', '.join(TensorMapL2Promotion)}"
        if self.multicast not in (1, 2, 4, 8):
            return f"multicast is {self.multicast}; it must be 1, 2, 4 or 8"
        if not share.lanes or share.lanes % GROUP_ROWS or share.sheet.rows % (share.lanes * share.threads):
            return f"{share.sheet.rows} rows cannot be cut into boxes of whole groups of {GROUP_ROWS} for each block"
        return self.layout.refusal(share.sheet)

    def map_spec(self, sheet: OperandTile, rank: int) -> MapSpec:
        """The tensor map that the reader must have. Tensor cores would truncate float32, so the copy rounds it."""
        box = (1,) * (rank - 2) + (self.share(sheet, 1).lanes, self.layout.tile(sheet)[1])
        data_type = "tfloat32" if sheet.dtype is lang.float32 else ""
        return MapSpec(sheet.dtype, rank, box, f"{_SWIZZLED.span(sheet)}B", self.l2_promotion, data_type=data_type)

    def _boxes_down(self, share: Share) -> int:
        return share.sheet.rows // (share.lanes * share.threads)
