"""The Hopper matmuls are warp-specialized, and use wgmma. Other families build their configs on `HopperConfig` too."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Self

from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs.base import BuiltinGemm, tensor_core_dtype
from tilewright.kernels.gemm.configs.costs import ROOMY_ACCUMULATOR
from tilewright.kernels.gemm.mainloops.warp_specialized import Cooperative, PingPong
from tilewright.kernels.gemm.schedulers import Persistent, SplitK, TilePerBlock
from tilewright.kernels.tile.loaders import Tma
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS, WgmmaTile
from tilewright.kernels.tile.pipeline import WARPGROUP_WARPS
from tilewright.kernels.tile.stages import WIDEST_SWIZZLE
from tilewright.kernels.tile.stores import DirectStore, StagedStore, TmaStore
from tilewright.kernels.tile.strategies import SyncCyclic
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE

# The stages and the store may take this much shared memory. Synchronous loads need the rest as their L1 cache.
_SHARED_BYTES, _SHARED_BYTES_OF_TWO_BLOCKS, _SHARED_BYTES_WITH_SYNC_LOADS = 226 * 1024, 112 * 1024, 195 * 1024
_MAX_STAGES = 12


@dataclasses.dataclass(frozen=True, eq=False)
class HopperConfig:
    """A block computes `m` x `n` tiles under `mainloop`, and a `cluster` of blocks shares B."""

    mainloop: type[Cooperative]
    m: int
    n: int
    cluster: int = 1

    @property
    def warpgroups(self) -> int:
        """This many warpgroups share a tile."""
        return min(self.m // WGMMA_ROWS, 2) if self.mainloop is Cooperative else 1

    @property
    def has_register_pressure(self) -> bool:
        return self.m * self.n > ROOMY_ACCUMULATOR * WARPGROUP_SIZE * self.warpgroups

    def kernel_name(self, stem: str, traits: dict[str, bool]) -> str:
        """Joins the stem, the cluster and the traits that hold."""
        traits = {f"cluster{self.cluster}": self.cluster > 1} | traits
        return "_".join([stem, *(trait for trait, holds in traits.items() if holds)])

    def store_columns(self, gated: bool, narrow: bool = False) -> int:
        """A staged store takes this many columns at a time. A narrow one spares registers and shared memory."""
        return math.gcd(self.n // 2 if gated else self.n, 32 if narrow or self.has_register_pressure else 64)

    def deepest_mainloop(
        self, stage_bytes: int, store: DirectStore, sync_loads: bool = False, two_blocks: bool = False
    ) -> Cooperative:
        """Gives the mainloop as many stages as fit in shared memory beside the store."""
        room = _SHARED_BYTES_OF_TWO_BLOCKS if two_blocks else _SHARED_BYTES
        room = _SHARED_BYTES_WITH_SYNC_LOADS if sync_loads else room
        room -= store.bytes_per_warp * WARPGROUP_WARPS * self.warpgroups * self.mainloop.consumers
        return self.mainloop(min(room // stage_bytes, _MAX_STAGES))


@dataclasses.dataclass(frozen=True, eq=False)
class GemmConfig(HopperConfig):
    """This is a config of a matmul whose operands both go to the tensor cores from shared memory."""

    unaligned: tuple[str, ...] = ()  # TMA need not be able to address these: any of "a", "b" and "out".
    split: bool = False
    swapped: bool = False
    panels: int = 1  # A step takes this many times 128 bytes along K.
    shallow: bool = False  # It has so few stages that two blocks fit on an SM.

    @functools.cached_property
    def name(self) -> str:
        m, n = (self.n, self.m) if self.swapped else (self.m, self.n)
        traits = {"swapped": self.swapped, "split": self.split, "shallow": self.shallow}
        traits["_".join(["any", *self.unaligned])] = bool(self.unaligned)
        return self.kernel_name(f"hopper_{self.mainloop.__name__.lower()}_{m}x{n}", traits)

    @property
    def sync_operands(self) -> int:
        """Counts the operands that threads load in place of TMA."""
        return len({"a", "b"} & {*self.unaligned})


CONFIGS = [
    # There are several widths, so that one of them fills its last wave.
    *(GemmConfig(PingPong, m, n) for m, n in ((128, 128), (128, 160), (128, 96), (64, 128), (64, 96))),
    *(GemmConfig(PingPong, m, n, cluster=2) for m, n in ((128, 128), (64, 128), (128, 192), (192, 96))),
    *(GemmConfig(Cooperative, 128, 256, cluster=cluster) for cluster in (2, 4)),
    GemmConfig(Cooperative, 128, 224, cluster=2),
    # These are for few tiles.
    *(GemmConfig(Cooperative, 64, n, panels=2) for n in (64, 32)),
    GemmConfig(Cooperative, 128, 128, split=True),
    GemmConfig(Cooperative, 64, 32, split=True, panels=2),
    # These are for few rows. The weights take the place of A, of which wgmma needs 64 rows.
    *(GemmConfig(Cooperative, 64, n, swapped=True, panels=panels) for n, panels in ((8, 4), (16, 2), (32, 2))),
    GemmConfig(Cooperative, 64, 16, swapped=True, panels=2, shallow=True),
    GemmConfig(Cooperative, 64, 32, swapped=True, panels=2, shallow=True, split=True),
    GemmConfig(Cooperative, 64, 128, cluster=2, swapped=True, split=True),
    # These are for what TMA cannot address.
    GemmConfig(PingPong, 128, 128, unaligned=("out",)),
    GemmConfig(Cooperative, 128, 256, unaligned=("a", "out")),
    GemmConfig(Cooperative, 256, 128, unaligned=("b", "out")),
    GemmConfig(Cooperative, 128, 128, unaligned=("a", "b", "out")),
    GemmConfig(Cooperative, 128, 128, unaligned=("a", "b", "out"), split=True),
]


class HopperGemm(BuiltinGemm):
    """Ping-pong is the quickest unless loads set the pace, which the wide cooperative tiles have the fewest of."""

    @classmethod
    def generate_kernels(cls, args: GemmArguments) -> Iterator[Self]:
        dtype, out_16_bit = tensor_core_dtype(args), has_16_bit_outputs(args)
        column_major = args.contiguous_axes[2] == -2
        for config in CONFIGS:
            if dtype.itemsize == 1 and config.sync_operands == 1:
                continue  # A wide tile leaves the loading threads too few registers for lines of 16 elements.
            if out_16_bit or not config.has_register_pressure:
                composition, swapped = compose(config, dtype.itemsize, column_major, args.gated, out_16_bit)
                yield cls(args, composition, config.name, True, swapped=swapped, dtype=dtype)


def has_16_bit_outputs(args: GemmArguments) -> bool:
    """Only such outputs can be staged through shared memory."""
    return all(x.dtype.bits == 16 for x in args.outputs)


@functools.cache
def compose(
    config: GemmConfig, itemsize: int, column_major: bool, gated: bool, out_16_bit: bool
) -> tuple[Composition, bool]:
    """Gives a config's composition, and whether that is swapped. `column_major` is about the output."""
    m, n, swapped, sync_loads = config.m, config.n, config.swapped, config.sync_operands > 0
    if min(m, n) > WGMMA_ROWS and not (config.split or gated or sync_loads):
        swapped = column_major  # The stores then run along the output.

    # Reading ahead by 256 bytes suits operands that are used again, and slows one that streams from memory.
    tma = Tma(l2_promotion="128B" if min(m, n) <= 32 else "256B")
    sync = SyncCyclic(line_bytes=4 if itemsize == 4 else 16, aligned=False)
    a, b = (sync if name in config.unaligned else tma for name in ("ba" if swapped else "ab"))

    any_out = config.split or config.swapped or "out" in config.unaligned
    columns = config.store_columns(gated, narrow=sync_loads)
    if config.split or columns < 32 or column_major != swapped or not out_16_bit:
        store = DirectStore(aligned=not any_out)
    else:
        store = StagedStore(columns=columns) if any_out else TmaStore(columns=columns)

    # SMs get unequal shares of the memory bandwidth, which handing out streamed tiles one by one evens out.
    scheduler = SplitK if config.split else TilePerBlock if n <= 32 and not config.shallow else Persistent
    step_bytes = config.panels * WIDEST_SWIZZLE
    composition = Composition(
        (m, n, step_bytes // itemsize),
        a,
        Tma(multicast=config.cluster) if config.cluster > 1 else b,
        config.deepest_mainloop((m + n) * step_bytes, store, sync_loads, two_blocks=config.shallow),
        WgmmaTile(config.warpgroups),
        scheduler(overlaps=True),
        store=store,
    )
    return composition, swapped
