"""The matmuls of plain operands, on Hopper, on other tensor cores, and on anything.

The quantized, grouped and convolution kernels build on these configs too.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self, TypeVar

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.base.options import options
from tilewright.driver.residency import shared_limit
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs.costs import ROOMY_ACCUMULATOR, CostModel, DenseCostModel
from tilewright.kernels.gemm.epilogue import Gating
from tilewright.kernels.gemm.kernel import A, ComposedGemm
from tilewright.kernels.gemm.mainloops.base import PlainAccumulator
from tilewright.kernels.gemm.mainloops.lockstep import DoubleBuffered, Multistage, SingleStage
from tilewright.kernels.gemm.mainloops.promoted import CompensatedAccumulator
from tilewright.kernels.gemm.mainloops.warp_specialized import Cooperative, PingPong
from tilewright.kernels.gemm.schedulers import HalvedTail, Persistent, SplitK, TilePerBlock
from tilewright.kernels.tile.loaders import Tma
from tilewright.kernels.tile.mma.mma_sync import MmaTile
from tilewright.kernels.tile.mma.registers import RegisterTile
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS, WgmmaTile
from tilewright.kernels.tile.pipeline import WARPGROUP_WARPS
from tilewright.kernels.tile.staged_loads import StagedLoads
from tilewright.kernels.tile.stages import WIDEST_SWIZZLE, ContiguousLayout, StridedLayout
from tilewright.kernels.tile.stores import DirectStore, StagedStore, TmaStore
from tilewright.kernels.tile.strategies import AsyncCyclic, SyncCyclic, SyncStrided
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.threads import HOPPER
from tilewright.targets.cpu import CPU

K = TypeVar("K")
ByName = dict[str, Composition]

HALF_DTYPES = (lang.bfloat16, lang.float16)

# The stages and the store may take this much shared memory. Synchronous loads need the rest as their L1 cache.
_SHARED_BYTES, _SHARED_BYTES_OF_TWO_BLOCKS, _SHARED_BYTES_WITH_SYNC_LOADS = 226 * 1024, 112 * 1024, 195 * 1024
_MAX_STAGES = 12

ASYNC, UNALIGNED = AsyncCyclic(), SyncCyclic(line_bytes=4, aligned=False)
_WIDEST_BYTES = 145 * 1024


class BuiltinGemm(ComposedGemm[A]):
    """One of Tilewright's own. Under `options.batch_invariant` only the `invariant` run, which sum K in one order."""

    _takes_regular = False
    _invariant_cost_factor = 1.0  # Under that option it puts a family first or last, whatever the sizes.

    def __init__(self, args: A, composition: Composition, name: str, invariant: bool = False, **keywords: Any) -> None:
        super().__init__(args, composition, name, **keywords)
        self._kind, self._cost_factor = args.kind, self._invariant_cost_factor if options.batch_invariant else 1.0
        # A sum in int64 is the same in any order, and few kernels can make it.
        order_matters = options.batch_invariant and args.accumulator_dtype is not lang.int64
        self.varies_with_batch_size = order_matters and (not invariant or composition.schedule.splits)
        self.summation_order = type(self) if invariant and not composition.schedule.splits else None

    def operand_refusal(self, args: A, natively: bool = False) -> str | None:
        """Regular arguments of the kernel's kind all get one answer, and an unseen shape has no time to ask again.

        Those of another kind may pass only because an axis has size 1.
        """
        regular = args.is_regular and not args.stated_attributes and args.kind == self._kind
        if regular and self._takes_regular:
            return None
        if (reason := super().operand_refusal(args, natively)) is None and regular:
            self._takes_regular = True
        return reason

    def _kind_refusal(self) -> str | None:
        """Our components fit unless they pair, transpose or load along an odd M. A search has no time to ask."""
        transposes = any(not x.k_major and x.dtype.bits != 16 for x in self.operands)
        narrow = not self.operands[self.swapped].k_major and self.block[self.swapped] % 32
        return super()._kind_refusal() if self.gating.moves_columns or transposes or narrow else None

    def refusal(self, args: A) -> str | None:
        if self.varies_with_batch_size:
            return "its order of summation is not the batch-invariant one"
        return super().refusal(args)


def tensor_core_dtype(args: GemmArguments) -> DType:
    """Gives the operands' dtype if tensor cores may take it, or else bfloat16, so that their kernels say why not."""
    dtype = args.a.dtype
    suits = dtype in (*HALF_DTYPES, lang.int8) or (dtype is lang.float32 and options.allow_tf32)
    return dtype if suits else lang.bfloat16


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

    def store_columns(self, gating: Gating, narrow: bool = False) -> int:
        """A staged store takes this many columns at a time. A narrow one spares registers and shared memory."""
        return math.gcd(self.n // gating.width, 32 if narrow or self.has_register_pressure else 64)

    def deepest_mainloop(
        self,
        stage_bytes: int,
        store: DirectStore,
        sync_loads: bool = False,
        two_blocks: bool = False,
        loads: StagedLoads | None = None,
    ) -> Cooperative:
        """Gives the mainloop as many stages as fit in shared memory beside the epilogue's store and loads."""
        room = _SHARED_BYTES_OF_TWO_BLOCKS if two_blocks else _SHARED_BYTES
        room = _SHARED_BYTES_WITH_SYNC_LOADS if sync_loads else room
        per_warp = store.bytes_per_warp + (loads.bytes_per_warp if loads else 0)
        room -= per_warp * WARPGROUP_WARPS * self.warpgroups * self.mainloop.consumers
        return self.mainloop(min(room // stage_bytes, _MAX_STAGES))


@dataclasses.dataclass(frozen=True, eq=False)
class GemmConfig(HopperConfig):
    """This is a config of a matmul whose operands both go to the tensor cores from shared memory."""

    unaligned: tuple[str, ...] = ()  # TMA need not be able to address these: any of "a", "b" and "out".
    split: bool = False
    swapped: bool = False
    panels: int = 1  # A step takes this many times 128 bytes along K.
    shallow: bool = False  # It has so few stages that two blocks fit on an SM.
    halving: bool = False  # It cuts the tiles of a short last wave in two.

    @functools.cached_property
    def name(self) -> str:
        m, n = (self.n, self.m) if self.swapped else (self.m, self.n)
        traits = {"swapped": self.swapped, "split": self.split, "shallow": self.shallow, "halving": self.halving}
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
# Only `DenseCostModel` can tell when the last one pays.
DENSE_CONFIGS = [*CONFIGS, GemmConfig(Cooperative, 128, 256, cluster=2, halving=True)]


class DenseHopperGemm(BuiltinGemm[A]):
    """The base of the families that take `DENSE_CONFIGS`, for operands that are not quantized and have no groups."""

    @functools.cached_property
    def _model(self) -> CostModel:
        return DenseCostModel(self.composition, self.operands, self.swapped)


class HopperGemm(DenseHopperGemm[GemmArguments]):
    """These are warp-specialized, and use wgmma.

    Ping-pong is the quickest unless loads set the pace, which the wide cooperative tiles have the fewest of.
    """

    @classmethod
    def generate_kernels(cls, args: GemmArguments) -> Iterator[Self]:
        return hopper_kernels(cls, args, DENSE_CONFIGS)


def hopper_kernels(cls: Callable[..., K], args: GemmArguments, configs: list[GemmConfig]) -> Iterator[K]:
    """Gives a kernel of the class for each config that suits the arguments' kind."""
    dtype, out_16_bit = tensor_core_dtype(args), has_16_bit_outputs(args)
    column_major, staged = args.contiguous_axes[2] == -2, tuple(args.staged_extras.values())
    traffic = Traffic(staged, len(args.outputs)) if staged else None
    for config in configs:
        if dtype.itemsize == 1 and config.sync_operands == 1:
            continue  # A wide tile leaves the loading threads too few registers for lines of 16 elements.
        if out_16_bit or not config.has_register_pressure:
            composition, swapped = compose(config, dtype.itemsize, column_major, args.gating, out_16_bit, traffic)
            yield cls(args, composition, config.name, True, swapped=swapped, dtype=dtype)


def has_16_bit_outputs(args: GemmArguments) -> bool:
    """Only such outputs can be staged through shared memory."""
    return all(x.dtype.bits == 16 for x in args.outputs)


class Traffic(NamedTuple):
    """An epilogue reads matrices of these `itemsizes`, which TMA can address, and writes so many `outputs`."""

    itemsizes: tuple[int, ...]
    outputs: int


@functools.cache
def compose(
    config: GemmConfig,
    itemsize: int,
    column_major: bool,
    gating: Gating,
    out_16_bit: bool,
    traffic: Traffic | None = None,
) -> tuple[Composition, bool]:
    """Gives a config's composition, and whether that is swapped. `column_major` is about the output."""
    m, n, swapped, sync_loads = config.m, config.n, config.swapped, config.sync_operands > 0
    if min(m, n) > WGMMA_ROWS and not (config.split or gating.moves_columns or sync_loads):
        swapped = column_major  # The stores then run along the output.

    # Reading ahead by 256 bytes suits operands that are used again, and slows one that streams from memory.
    tma = Tma(l2_promotion="128B" if min(m, n) <= 32 else "256B")
    sync = SyncCyclic(line_bytes=4 if itemsize == 4 else 16, aligned=False)
    a, b = (sync if name in config.unaligned else tma for name in ("ba" if swapped else "ab"))

    any_out = config.split or config.swapped or "out" in config.unaligned
    columns = config.store_columns(gating, narrow=sync_loads)
    if config.split or columns < 32 or column_major != swapped or not out_16_bit:
        store = DirectStore(aligned=not any_out)
    else:
        store = StagedStore(columns=columns) if any_out else TmaStore(columns=columns)

    # The matrices that the epilogue reads come through TMA too. A lone output gives up one buffer to them.
    loads = None
    if traffic and columns >= 32 and column_major == swapped and not any_out:
        loads = StagedLoads(traffic.itemsizes, min(columns, WIDEST_SWIZZLE // max(traffic.itemsizes)))
        if traffic.outputs == 1 and isinstance(store, TmaStore):
            store = store.with_one_buffer()

    # SMs get unequal shares of the memory bandwidth, which handing out streamed tiles one by one evens out.
    scheduler = SplitK if config.split else TilePerBlock if n <= 32 and not config.shallow else Persistent
    step_bytes = config.panels * WIDEST_SWIZZLE
    composition = Composition(
        (m, n, step_bytes // itemsize),
        a,
        Tma(multicast=config.cluster) if config.cluster > 1 else b,
        config.deepest_mainloop((m + n) * step_bytes, store, sync_loads, config.shallow, loads),
        WgmmaTile(config.warpgroups),
        (HalvedTail if config.halving else scheduler)(overlaps=True),
        store=store,
        _loads=loads,
    )
    return composition, swapped


class AmpereGemm(BuiltinGemm[GemmArguments]):
    """These use cp.async and mma.sync. All but the widest fit in the 99 KB of shared memory that smaller GPUs have."""

    @classmethod
    def generate_kernels(cls, args: GemmArguments) -> Iterator[Self]:
        dtype = tensor_core_dtype(args)
        k, aligned = 64 // dtype.itemsize, DirectStore(aligned=True)
        small = Composition((64, 64, 2 * k), ASYNC, ASYNC, Multistage(4), MmaTile((2, 2))).widened(args)
        compositions = {
            "128x128": Composition((128, 128, k), ASYNC, ASYNC, Multistage(4), MmaTile((2, 2)), store=aligned),
            "64x64": small,
            "64x64_split": dataclasses.replace(small, schedule=SplitK()),
            "128x64_any": Composition((128, 64, k), UNALIGNED, UNALIGNED, DoubleBuffered(), MmaTile((4, 2))).widened(
                args
            ),
        }
        if shared_limit(args.machine.target.capability or HOPPER) >= _WIDEST_BYTES:
            widest = Composition((128, 256, 2 * k), ASYNC, ASYNC, Multistage(3), MmaTile((2, 4)), store=aligned)
            compositions["128x256"] = widest
        for name, composition in compositions.items():
            yield cls(args, composition, f"ampere_{name}", args.machine.target.capability != HOPPER, dtype=dtype)


class PortableGemm(BuiltinGemm[GemmArguments]):
    """These use fused multiply-adds, on any GPU and on the host. The general ones are `compensated`."""

    @classmethod
    def generate_kernels(cls, args: GemmArguments) -> Iterator[Self]:
        dtype, on_host = args.a.dtype, args.machine.target is CPU
        general, fast = portable_compositions(args, (dtype, dtype))
        for name, composition in general.items():
            invariant = on_host or tensor_core_dtype(args) is not dtype
            yield cls(args, compensated(composition, args), f"portable_{name}", invariant)
        for name, composition in fast.items():
            yield cls(args, composition, f"portable_{name}", False, dtype=dtype if on_host else lang.float32)


def portable_compositions(args: GemmArguments, dtypes: tuple[DType, DType]) -> tuple[ByName, ByName]:
    """Gives the general ones, for any strides and dtype, and those with larger tiles. `dtypes` are the operands'."""
    if args.machine.target is CPU:
        return _for_the_host(dtypes, args.accumulator_dtype)
    return _for_a_gpu(args.accumulator_dtype, args.gating)


def compensated(composition: Composition, args: GemmArguments) -> Composition:
    """The accumulator is compensated where the output would show the error, as a library's gemv avoids it."""
    shows = args.accumulator_dtype.is_float and any(x.dtype.bits >= args.accumulator_dtype.bits for x in args.outputs)
    return dataclasses.replace(composition, accumulator=CompensatedAccumulator if shows else PlainAccumulator)


def _for_a_gpu(accumulator: DType, gating: Gating) -> tuple[ByName, ByName]:
    any_strides, lines = SyncStrided(line_bytes=1, aligned=False), SyncStrided()

    def general(m: int, n: int, lanes: int) -> Composition:
        tile = RegisterTile((16, 16), m // 16, gating.width, lanes // gating.width, row_lanes=lanes)
        return Composition((m, n, 16), any_strides, any_strides, SingleStage(), tile, stage_dtype=accumulator)

    small, tile = general(32, 32, 2), RegisterTile((16, 8), 8, 4, 4, row_lanes=4, unroll=8)
    large = Composition((128, 128, 8), lines, lines, DoubleBuffered(), tile, store=DirectStore(aligned=True))
    split = dataclasses.replace(small, schedule=SplitK())
    return {"128x64": general(128, 64, 4), "32x32": small, "32x32_split": split}, {"128x128": large}


def _for_the_host(dtypes: tuple[DType, DType], accumulator: DType) -> tuple[ByName, ByName]:
    """A block is one thread. It packs B in panels as wide as one pass, which then stay in the L1 cache.

    Packing B may transpose it, so the large tiles are tall. Each just covers a power of two in passes of 6 rows.
    """
    lanes, lines = CPU.vector_bytes // accumulator.itemsize, 4 if CPU.vector_bytes == 64 else 2

    def composition(m: int, n: int, k: int, rows: int, lines: int) -> Composition:
        layouts = StridedLayout(64), ContiguousLayout("column", lines * CPU.vector_bytes)
        a, b = (
            SyncStrided(layout=layout, line_bytes=min(min(outer, 16) * dtype.itemsize, 64), aligned=False)
            for outer, layout, dtype in zip((m, n), layouts, dtypes, strict=True)
        )
        tile = RegisterTile((1, 1), rows, lines, lanes, restarts=True)
        return Composition((m, n, k), a, b, SingleStage(), tile, stage_dtype=accumulator)

    general = {"96x128": composition(96, 128, 64, 6, lines), "4x32": composition(4, 32, 64, 4, 1)}
    heights = (528, 264) if accumulator.itemsize <= 4 else (264,)  # A thread's registers are limited in bytes.
    return general, {f"{m}x128": composition(m, 128, 128, 6, lines) for m in heights}


FAMILIES = PortableGemm, AmpereGemm, HopperGemm
