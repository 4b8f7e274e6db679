"""These convolutions load their input through im2col maps on Hopper, or have their threads gather it anywhere."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Self

from tilewright.kernels.conv.arguments import ConvArguments
from tilewright.kernels.conv.kernel import ComposedConv
from tilewright.kernels.conv.sliding import HALO, TAPS, HaloTma, SlidingConv, SlidingSchedule, SlidingStore, SlidingTile
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs.dense import (
    HopperConfig,
    compensated,
    compositions_for,
    has_16_bit_outputs,
    tensor_core_dtype,
)
from tilewright.kernels.gemm.epilogue import Gating
from tilewright.kernels.gemm.mainloops.lockstep import DoubleBuffered, Multistage, SingleStage
from tilewright.kernels.gemm.mainloops.warp_specialized import Cooperative, PingPong
from tilewright.kernels.gemm.schedulers import Persistent
from tilewright.kernels.tile.loaders import Tma
from tilewright.kernels.tile.mma.mma_sync import MmaTile
from tilewright.kernels.tile.mma.registers import RegisterTile
from tilewright.kernels.tile.mma.wgmma import WgmmaTile
from tilewright.kernels.tile.stages import WIDEST_SWIZZLE
from tilewright.kernels.tile.stores import DirectStore, TmaStore
from tilewright.kernels.tile.strategies import AsyncCyclic, SyncCyclic, SyncStrided
from tilewright.targets.cpu import CPU


@dataclasses.dataclass(frozen=True, eq=False)
class ConvConfig(HopperConfig):
    """A tile has `m` pixels and `n` filters."""

    span: int = WIDEST_SWIZZLE  # A step takes this many bytes of channels.
    sliding: bool = False
    any_out: bool = False  # The result may have any strides.

    @property
    def name(self) -> str:
        traits = {f"{self.span}B": self.span < WIDEST_SWIZZLE, "sliding": self.sliding, "any_out": self.any_out}
        return self.kernel_name(f"conv_hopper_{self.mainloop.__name__.lower()}_{self.m}x{self.n}", traits)


CONFIGS = [
    *(ConvConfig(PingPong, m, n, cluster) for m, n in ((128, 128), (256, 64)) for cluster in (1, 2)),
    *(ConvConfig(PingPong, m, n, 2) for m, n in ((192, 128), (64, 256))),
    *(ConvConfig(Cooperative, m, n, 2) for m, n in ((128, 256), (256, 128))),
    *(ConvConfig(PingPong, m, n, cluster, sliding=True) for m, n in ((128, 128), (256, 64)) for cluster in (1, 2)),
    # These are for few tiles, few filters and few channels.
    ConvConfig(PingPong, 128, 64),
    ConvConfig(PingPong, 256, 32),
    ConvConfig(Cooperative, 64, 64),
    *(ConvConfig(PingPong, 128, n, span=span) for n, span in ((128, 64), (64, 64), (64, 32))),
    ConvConfig(PingPong, 128, 64, any_out=True),
]


class HopperConv(ComposedConv):
    """The data is channels-last. The sliding kernels win with few filters, where the input's traffic sets the pace."""

    @classmethod
    def generate_kernels(cls, args: ConvArguments) -> Iterator[ComposedConv]:  # type: ignore[override]
        dtype, row_major = tensor_core_dtype(args), all(axis == -1 for axis in args.contiguous_axes[2:])
        for config in CONFIGS:
            composition = _compose(config, dtype.itemsize, args.gating, row_major, has_16_bit_outputs(args))
            yield (SlidingConv if config.sliding else cls)(args, composition, config.name, dtype=dtype)


@functools.cache
def _compose(config: ConvConfig, itemsize: int, gating: Gating, row_major: bool, out_16_bit: bool) -> Composition:
    m, n, span, b = config.m, config.n, config.span, Tma(multicast=config.cluster)
    store: DirectStore
    if config.sliding:  # A narrow store leaves the wide tile room for a third stage.
        store = SlidingStore(columns=config.store_columns(gating, narrow=n > 64))
        block, mainloop = (m, n, TAPS * span // itemsize), config.deepest_mainloop((m + HALO + TAPS * n) * span, store)
        tile, scheduler = SlidingTile(config.warpgroups), SlidingSchedule(overlaps=True)
        return Composition(block, HaloTma(l2_promotion="128B"), b, mainloop, tile, scheduler, store=store)
    columns, aligned = config.store_columns(gating), row_major and not config.any_out
    store = TmaStore(columns=columns) if aligned and out_16_bit and columns >= 32 else DirectStore(aligned=aligned)
    a, block = Tma(l2_promotion="128B"), (m, n, span // itemsize)
    mainloop = config.deepest_mainloop((m + n) * span, store)
    return Composition(block, a, b, mainloop, WgmmaTile(config.warpgroups), Persistent(overlaps=True), store=store)


class AmpereConv(ComposedConv):
    """cp.async brings whole vectors of channels. The kernels named "any" take any strides and sizes."""

    @classmethod
    def generate_kernels(cls, args: ConvArguments) -> Iterator[Self]:
        dtype, aligned = tensor_core_dtype(args), DirectStore(aligned=True)
        k, a, b = 64 // dtype.itemsize, AsyncCyclic(precompute_job=True), AsyncCyclic()
        compositions = {
            "128x128": Composition((128, 128, k), a, b, Multistage(4), MmaTile((2, 4)), store=aligned),
            "64x64": Composition((64, 64, k), a, b, Multistage(4), MmaTile((2, 2))).widened(args),
        }
        scalar = SyncCyclic(line_bytes=1, aligned=False)
        for m, n, warps in ((128, 64, (4, 2)), (64, 128, (2, 4)), (128, 32, (8, 1))):
            gathering = Composition((m, n, min(k, 32)), scalar, scalar, DoubleBuffered(), MmaTile(warps))
            compositions[f"{m}x{n}_any"] = gathering.widened(args)
        for name, composition in compositions.items():
            yield cls(args, composition, f"conv_ampere_{name}", dtype=dtype)


class PortableConv(ComposedConv):
    """It has the portable matmuls' tiles, and a thin one for groups of few filters, such as the depthwise."""

    @classmethod
    def generate_kernels(cls, args: ConvArguments) -> Iterator[Self]:
        dtype, scalar = args.accumulator_dtype, SyncStrided(line_bytes=1, aligned=False)
        if args.machine.target is CPU:
            tile, block = RegisterTile((1, 1), 8, 1, 4, restarts=True), (64, 4, 16)
        else:
            tile, block = RegisterTile((64, 1), 2, 1, 4), (128, 4, 16)
        thin = Composition(block, scalar, scalar, SingleStage(), tile, stage_dtype=dtype)
        general = compositions_for(args, (args.x.dtype, args.x.dtype)).general
        for composition in (*(x for x in general.values() if not x.schedule.splits), thin):
            yield cls(args, compensated(composition, args), "conv_portable_{}x{}".format(*composition.block))
