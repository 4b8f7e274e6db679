"""Matrix products composed from components. Importing this package puts Tilewright's own in the catalogue."""

from tilewright.catalog import register
from tilewright.kernels.gemm.accumulators import (
    CompensatedAccumulator,
    PlainAccumulator,
    PromotedAccumulator,
    ScaledAccumulator,
)
from tilewright.kernels.gemm.ampere import AmpereGemm
from tilewright.kernels.gemm.composed import ComposedGemm
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.geometry import Operand
from tilewright.kernels.gemm.hopper import HopperGemm
from tilewright.kernels.gemm.layouts import ContiguousLayout, StridedLayout, SwizzledLayout
from tilewright.kernels.gemm.mainloops import DoubleBuffered, Multistage, SingleStage
from tilewright.kernels.gemm.portable import PortableGemm
from tilewright.kernels.gemm.readers import Reader, ScaledReader, StridedReader, TmaReader
from tilewright.kernels.gemm.scaled_hopper import HopperScaledGemm
from tilewright.kernels.gemm.scaled_portable import AmpereScaledGemm, PortableScaledGemm
from tilewright.kernels.gemm.scales import Scales
from tilewright.kernels.gemm.schedules import Persistent, SplitK, TilePerBlock
from tilewright.kernels.gemm.specialised import Cooperative, PingPong
from tilewright.kernels.gemm.stores import DirectStore, StagedStore, TmaStore
from tilewright.kernels.gemm.strategies import (
    AsyncCooperative,
    AsyncCyclic,
    AsyncStrided,
    Strategy,
    SyncCyclic,
    SyncOrdered,
    SyncStrided,
    SyncTilewise,
)
from tilewright.kernels.gemm.tiles.dequantizing import DequantizingTile
from tilewright.kernels.gemm.tiles.mma import MmaTile, StageReader
from tilewright.kernels.gemm.tiles.registers import RegisterTile
from tilewright.kernels.gemm.tiles.wgmma import WgmmaTile
from tilewright.kernels.gemm.tma import Tma
from tilewright.kernels.gemm.weights import HopperWeightsGemm
from tilewright.kernels.gemm.weights_accumulator import DequantizingAccumulator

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

for _family in (
    PortableGemm,
    AmpereGemm,
    HopperGemm,
    PortableScaledGemm,
    AmpereScaledGemm,
    HopperScaledGemm,
    HopperWeightsGemm,
):
    register(_family)
