"""These Hopper matmuls take 16-bit activations and quantized weights, which they unpack in registers."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Self

from tilewright import lang
from tilewright.base.options import options
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs import costs
from tilewright.kernels.gemm.configs.dense import HALF_DTYPES, HopperConfig
from tilewright.kernels.gemm.mainloops.warp_specialized import Cooperative
from tilewright.kernels.gemm.quantized.arguments import Coding, ScaledGemmArguments
from tilewright.kernels.gemm.quantized.kernel import ScaledGemm
from tilewright.kernels.gemm.quantized.weights import (
    DEPTH,
    FEW_COLUMNS,
    LARGEST_GROUP,
    SMALLEST_GROUP,
    UNPACKERS,
    DequantizingAccumulator,
    DequantizingTile,
    group_of,
)
from tilewright.kernels.gemm.schedulers import Persistent, SplitK
from tilewright.kernels.tile.loaders import Operand, Tma
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS
from tilewright.kernels.tile.stages import WIDEST_SWIZZLE
from tilewright.kernels.tile.stores import DirectStore
from tilewright.kernels.tile.strategies import SyncCyclic
from tilewright.lang.trace import current

_MAX_GROUPS_PER_STEP = 4  # A thread holds the scales of two steps.
_FIRST_CHOICE = 1e-6  # A cost that is multiplied by this puts a kernel before the other families, whatever the sizes.

# These counts of instructions are from the machine code. That of an MMA includes the unpacking of its four fragments.
_PER_MMA, _PER_FLOAT8_TO_BFLOAT16, _PER_GROUP, _PER_STEP = 17, 8, 6, 45
_MIN_WGMMA_CYCLES, _DRAIN_CYCLES = 16, 150
_UNHIDDEN_SHARE = 0.15  # Whatever does not set the pace still costs this share of its time.
_LONE_BLOCK_CYCLES = 1000  # A launch loses this much if no second block fits on an SM.


@dataclasses.dataclass(frozen=True, eq=False)
class WeightsConfig(HopperConfig):
    """A tile has `m` channels of the weights and `n` rows of the activations. Two blocks of 64 channels share an SM."""

    depth: int = 256  # A step of int4 is at most this deep, and one of bytes half that.
    split: bool = False
    unaligned: bool = False  # TMA need not be able to address the activations.

    @property
    def name(self) -> str:
        return self.kernel_name(f"hopper_weights_{self.n}x{self.m}", {"split": self.split, "any": self.unaligned})


CONFIGS = [
    # With few rows, reading the weights sets the pace.
    *(WeightsConfig(Cooperative, channels, rows, depth=512) for rows in (8, 16) for channels in (64, 128)),
    WeightsConfig(Cooperative, 128, 32),
    *(WeightsConfig(Cooperative, 128, 64, cluster) for cluster in (1, 2)),
    # These are for many rows.
    *(WeightsConfig(Cooperative, 128, rows) for rows in (96, 128)),
    *(WeightsConfig(Cooperative, 128, rows, cluster=2) for rows in (128, 160)),
    # These are for few channels, and for swiglu, whose halves meet in the second launch.
    *(WeightsConfig(Cooperative, 128, rows, split=True) for rows in (8, 16, 32, 64, 128)),
    WeightsConfig(Cooperative, 128, 32, unaligned=True),
]


class HopperWeightsGemm(ScaledGemm):
    """The weights take the place of A, which wgmma can have from registers."""

    @classmethod
    def generate_kernels(cls, args: ScaledGemmArguments) -> Iterator[Self]:
        swapped = args.a.dtype in HALF_DTYPES
        weights, activations = (args.b, args.a) if swapped else (args.a, args.b)
        coding, plain = args.codings[::-1] if swapped else args.codings
        if activations.dtype not in HALF_DTYPES or plain != Coding() or weights.dtype not in UNPACKERS:
            return
        bits, group = 8 // UNPACKERS[weights.dtype].packing, max(group_of(coding.block, LARGEST_GROUP), SMALLEST_GROUP)
        for config in CONFIGS:
            yield cls(args, _compose(config, bits, group, coding.zero_points), config.name, swapped, swapped=swapped)

    def _bound(self, auxiliaries: dict[str, Any]) -> Composition:
        if self.block.m == WGMMA_ROWS:
            current().resident_blocks = 2  # Otherwise the compiler takes too many registers for that.
        return super()._bound(auxiliaries)

    @functools.cached_property
    def _model(self) -> costs.CostModel:
        group = group_of(self.codings[0].block, self.block.k)
        return WeightsCostModel(self.composition, self.operands, self.swapped, group)

    def _kind_refusal(self) -> str | None:
        if (block := self.codings[0].block) and block[1] % SMALLEST_GROUP:
            return f"the weights' blocks are {block[1]} long in K, which is not a multiple of {SMALLEST_GROUP}"
        return super()._kind_refusal()


@functools.cache
def _compose(config: WeightsConfig, bits: int, group: int, zero_points: bool) -> Composition:
    channels, rows, two_blocks = config.m, config.n, config.m == WGMMA_ROWS
    depth = config.depth // 2 if zero_points and two_blocks else config.depth  # Zero points take registers too.
    depth = min(depth * 4 // bits, _MAX_GROUPS_PER_STEP * group)
    depth = max(depth, LARGEST_GROUP) if rows <= FEW_COLUMNS else LARGEST_GROUP
    stage_bytes = depth * (channels * bits // 8 + rows * 2)
    return Composition(
        (channels, rows, depth),
        Tma(l2_promotion="128B"),  # Reading further ahead slows an operand that streams from memory.
        SyncCyclic(aligned=False) if config.unaligned else Tma(multicast=config.cluster),
        config.deepest_mainloop(stage_bytes, DirectStore(), config.unaligned, two_blocks),
        DequantizingTile(config.warpgroups, bits),
        SplitK() if config.split else Persistent(overlaps=True),
        DequantizingAccumulator,
    )


class WeightsCostModel(costs.CostModel):
    """The warpgroups of an SM share its instruction issue, its tensor cores and its loads. The slowest sets the pace.

    An SM issues one instruction in a cycle to each of a warpgroup's four warps. Scales change every `group` along K.
    """

    min_waves, min_splits, min_steps_per_split = 0, 1, 2

    def __init__(self, composition: Composition, operands: tuple[Operand, Operand], swapped: bool, group: int) -> None:
        super().__init__(composition)
        (m, n, k), (stored, dtype) = composition.block, (x.dtype for x in operands)
        self._swapped, self._warpgroups = swapped, m // WGMMA_ROWS
        self._weight_bytes = 1 / composition.tile.packing(False)
        self._preference = _FIRST_CHOICE if options.batch_invariant else 1
        self.blocks_per_sm = 2 // self._warpgroups
        per_mma = _PER_MMA + (_PER_FLOAT8_TO_BFLOAT16 if stored.is_float and dtype is lang.bfloat16 else 0)
        self._issue = k / DEPTH * per_mma + k / group * (n / 2 + _PER_GROUP) + _PER_STEP
        self._mma = k / DEPTH * max(n / 2, _MIN_WGMMA_CYCLES) * (1 + costs.THROTTLE if n >= FEW_COLUMNS else 1)
        drains = 1 if n <= FEW_COLUMNS else k // group
        self._one_warpgroup = max(self._issue, self._mma) + drains * (_DRAIN_CYCLES + n / 2)
        self._rows = k * (m * self._weight_bytes + 2 * n / self.cluster) / WIDEST_SWIZZLE
        self._sync_loads = 0 if composition.b.kind == "tma" else 2 * n * k / WIDEST_SWIZZLE * costs.SYNC_ROW_CYCLES

    def cycles(self, args: GemmArguments, tiles: int, splits: int, steps: int | None = None) -> float:
        return self._preference * super().cycles(args, tiles, splits, steps)

    def step_cycles(self, args: GemmArguments, steps: int, blocks: float) -> float:
        (_, n, k), sms = self.block, args.machine.units
        together = self.blocks_per_sm if blocks > sms else 1  # The busiest SM has this many blocks at once.
        rows, _ = self._rows_and_channels(args)
        overhang = max(n - rows, 0) * 2 * k / WIDEST_SWIZZLE * costs.OUT_OF_BOUNDS_ROW_CYCLES
        loads = together * (self._rows * sms / costs.L2_ROWS_PER_CYCLE + overhang) + self._sync_loads
        shared = together * self._warpgroups * self._issue, together * self._warpgroups * self._mma, loads
        return max(*shared, self._one_warpgroup) + _UNHIDDEN_SHARE * (sum(shared) - max(shared))

    def dram_bytes(self, args: GemmArguments) -> float:
        rows, channels = self._rows_and_channels(args)
        return args.batches * (args.k * (channels * self._weight_bytes + 2 * rows) + 2 * rows * channels)

    def extra_cycles(self, waves: int, step: float) -> float:
        """Nothing hides the last step."""
        return step + (_LONE_BLOCK_CYCLES if self.blocks_per_sm == 1 else 0)

    def _rows_and_channels(self, args: GemmArguments) -> tuple[int, int]:
        m, n = args.rounded_m, args.b_columns
        return (m, n) if self._swapped else (n, m)
