"""Matmuls composed from components. Importing this package puts Tilewright's own in the catalog."""

from tilewright.catalog import register
from tilewright.kernels.gemm import problems  # noqa: F401
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs import dense, scaled
from tilewright.kernels.gemm.kernel import ComposedGemm
from tilewright.kernels.gemm.mainloops.base import PlainAccumulator
from tilewright.kernels.gemm.mainloops.lockstep import DoubleBuffered, Multistage, SingleStage
from tilewright.kernels.gemm.mainloops.promoted import CompensatedAccumulator, PromotedAccumulator, ScaledAccumulator
from tilewright.kernels.gemm.mainloops.warp_specialized import Cooperative, PingPong
from tilewright.kernels.gemm.quantized.scales import Scales
from tilewright.kernels.gemm.quantized.weights import DequantizingAccumulator, DequantizingTile
from tilewright.kernels.gemm.schedulers import Persistent, SplitK, TilePerBlock
from tilewright.kernels.gemm.stacked import StackedGemm
from tilewright.kernels.gemm.thin import configs as thin
from tilewright.kernels.tile.loaders import Operand, Reader, Strategy, Tma, TmaReader
from tilewright.kernels.tile.mma.mma_sync import MmaTile, StageReader
from tilewright.kernels.tile.mma.registers import RegisterTile
from tilewright.kernels.tile.mma.wgmma import WgmmaTile
from tilewright.kernels.tile.readers import ScaledReader, StridedReader
from tilewright.kernels.tile.stages import ContiguousLayout, StridedLayout, SwizzledLayout
from tilewright.kernels.tile.stores import DirectStore, StagedStore, TmaStore
from tilewright.kernels.tile.strategies import (
    AsyncCooperative,
    AsyncCyclic,
    AsyncStrided,
    SyncCyclic,
    SyncOrdered,
    SyncStrided,
    SyncTilewise,
)

__all__ = [
    "AsyncCooperative",
    "AsyncCyclic",
    "AsyncStrided",
    "CompensatedAccumulator",
    "ComposedGemm",
    "Composition",
    "ContiguousLayout",
    "Cooperative",
    "DequantizingAccumulator",
    "DequantizingTile",
    "DirectStore",
    "DoubleBuffered",
    "MmaTile",
    "Multistage",
    "Operand",
    "Persistent",
    "PingPong",
    "PlainAccumulator",
    "PromotedAccumulator",
    "Reader",
    "RegisterTile",
    "ScaledAccumulator",
    "ScaledReader",
    "Scales",
    "SingleStage",
    "SplitK",
    "StageReader",
    "StagedStore",
    "Strategy",
    "StridedLayout",
    "StridedReader",
    "SwizzledLayout",
    "SyncCyclic",
    "SyncOrdered",
    "SyncStrided",
    "SyncTilewise",
    "TilePerBlock",
    "Tma",
    "TmaReader",
    "TmaStore",
    "WgmmaTile",
]

for _family in (*dense.FAMILIES, *scaled.FAMILIES, *thin.FAMILIES, StackedGemm):
    register(_family)
