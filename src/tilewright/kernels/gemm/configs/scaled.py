"""The matmuls with a quantized operand or result.

Hopper has a family for two 8-bit operands and one for quantized weights. Two others take any format and layout.
"""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Self

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.arrays.view import View
from tilewright.catalog.providers.builtin import format_trait
from tilewright.driver.residency import shared_limit
from tilewright.kernels.common import is_constant
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs import costs, dense
from tilewright.kernels.gemm.configs.dense import HALF_DTYPES, BuiltinGemm, GemmConfig, HopperConfig
from tilewright.kernels.gemm.epilogue import PerRow
from tilewright.kernels.gemm.kernel import ComposedGemm, OperandSpec
from tilewright.kernels.gemm.mainloops.base import PlainAccumulator
from tilewright.kernels.gemm.mainloops.lockstep import DoubleBuffered, Multistage
from tilewright.kernels.gemm.mainloops.promoted import PromotedAccumulator, ScaledAccumulator
from tilewright.kernels.gemm.mainloops.warp_specialized import Cooperative, PingPong
from tilewright.kernels.gemm.quantized.arguments import Coding, ScaledGemmArguments
from tilewright.kernels.gemm.quantized.promotion import PiecewiseAccumulator, piece_depth
from tilewright.kernels.gemm.quantized.scales import (
    DequantizingReader,
    QuantizingStore,
    QuantizingTmaStore,
    ScalePair,
    Scales,
)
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
from tilewright.kernels.tile.loaders import Operand, Reader, Tma
from tilewright.kernels.tile.mma.base import DEPTH_BYTES
from tilewright.kernels.tile.mma.mma_sync import MmaTile
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS
from tilewright.kernels.tile.stages import WIDEST_SWIZZLE
from tilewright.kernels.tile.stores import DirectStore, StagedStore
from tilewright.kernels.tile.strategies import SyncCyclic
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.threads import HOPPER
from tilewright.lang.trace import current
from tilewright.targets.cpu import CPU

# Ping-pong would leave no second warpgroup's MMAs to hide a promotion behind.
_PROMOTING = [
    *(GemmConfig(Cooperative, 128, n, cluster=2) for n in (256, 192, 128)),
    GemmConfig(Cooperative, 128, 256),
    GemmConfig(Cooperative, 128, 128),
    GemmConfig(Cooperative, 128, 128, cluster=2, panels=2),
    # These are for few tiles.
    *(GemmConfig(Cooperative, 64, n, panels=2) for n in (128, 64)),
    GemmConfig(Cooperative, 128, 128, split=True),
    # These are for few rows.
    *(GemmConfig(Cooperative, 64, n, swapped=True, panels=panels) for n, panels in ((8, 4), (16, 2), (32, 2))),
    GemmConfig(Cooperative, 64, 16, swapped=True, panels=2, shallow=True),
    GemmConfig(Cooperative, 64, 32, swapped=True, panels=2, shallow=True, split=True),
    GemmConfig(Cooperative, 128, 128, unaligned=("out",)),
]
# The key says whether they promote. A tile must hold whole blocks of the result.
_QUANTIZING = {
    False: [GemmConfig(Cooperative, 128, 256, cluster=2), GemmConfig(PingPong, 128, 128)],
    True: [GemmConfig(Cooperative, 128, 256, cluster=2), GemmConfig(Cooperative, 128, 128)],
}

_SHARED_LIMIT = shared_limit(HOPPER)
_SCHEDULE_BYTES = 304  # A grouped scheduler may keep this many beside the barriers.
_PIECE_LATENCY = 130  # This many cycles pass between the MMAs of two pieces, the promotion aside.
_PROMOTION_POWER = 0.15  # A hidden promotion still takes power, and costs this share of its time.

_DEPTH = 32  # A step through 16-bit stages is this deep, and a block of scales must be a multiple of it.
_FIRST_WITH_FLOAT8 = (8, 9)


_MAX_GROUPS_PER_STEP = 4  # A thread holds the scales of two steps.


# These counts of instructions are from the machine code. That of an MMA includes the unpacking of its four fragments.
_PER_MMA, _PER_FLOAT8_TO_BFLOAT16, _PER_GROUP, _PER_STEP = 17, 8, 6, 45
_MIN_WGMMA_CYCLES, _DRAIN_CYCLES = 16, 150
_UNHIDDEN_SHARE = 0.15  # Whatever does not set the pace still costs this share of its time.
_LONE_BLOCK_CYCLES = 1000  # A launch loses this much if no second block fits on an SM.


class ScaledGemm(BuiltinGemm[ScaledGemmArguments]):
    """Brings each operand's scales to the component that applies them.

    That is the accumulator if it is a `ScaledAccumulator`, and otherwise the reader. The reader also unpacks int4 and
    subtracts zero points, unless the tiled MMA does. `codings` are those of the composition's A and B.
    """

    operation = ScaledGemmArguments

    def __init__(self, args: ScaledGemmArguments, composition: Composition, *others: Any, **keywords: Any) -> None:
        super().__init__(args, composition, *others, **keywords)
        self.codings = args.codings[::-1] if self.swapped else args.codings
        self._scaled = composition.accumulator if issubclass(composition.accumulator, ScaledAccumulator) else None
        self._out_format = composition.store.format if isinstance(composition.store, QuantizingStore) else None
        self.quantizes = self._out_format is not None

    def operand_refusal(self, args: ScaledGemmArguments, natively: bool = False) -> str | None:
        if args.out_format != self._out_format:
            return f"it does not give a result in {args.out_format}" if args.out_format else "it quantizes its result"
        if args.codings != (self.codings[::-1] if self.swapped else self.codings):
            return "it was found for operands of other formats"
        return super().operand_refusal(args, natively)

    def _output_spec(self, out: View, axis: int) -> OperandSpec:
        spec = super()._output_spec(out, axis)
        is_quantized = isinstance(self.composition.store, QuantizingStore) and out.dtype.bits == 8
        return spec._replace(map_spec=None) if is_quantized else spec

    def _auxiliaries(self, args: ScaledGemmArguments) -> dict[str, Any]:
        named = super()._auxiliaries(args)
        for name, scaling in zip("ba" if self.swapped else "ab", args.scalings, strict=True):
            if scaling is not None:
                named[f"{name}_scales"] = scaling.scales
                named |= {} if scaling.zero_points is None else {f"{name}_zero_points": scaling.zero_points}
        return named | ({"out_scales": args.out_scales} if self._out_format else {})

    def _bound(self, auxiliaries: dict[str, Any]) -> Composition:
        composition = super()._bound(auxiliaries)
        if not isinstance(store := composition.store, QuantizingStore):
            return composition
        return dataclasses.replace(composition, store=dataclasses.replace(store, scales=auxiliaries["out_scales"]))

    def _readers(self, a: Any, b: Any, auxiliaries: dict[str, Any]) -> tuple[Reader, Reader]:
        readers = list(super()._readers(a, b, auxiliaries))
        for role, (values, scales) in enumerate(zip((a, b), self._scales_of(auxiliaries), strict=True)):
            if self._decodes(role):
                k_major, coding = self.operands[role].k_major, self.codings[role]
                readers[role] = DequantizingReader(values, k_major, coding, scales, not self._scaled)
        return readers[0], readers[1]

    def _scales(self, auxiliaries: dict[str, Any]) -> ScalePair | None:
        return self._scales_of(auxiliaries) if self._scaled else None

    def _extras(self, extras: Sequence[Any]) -> Sequence[Any]:
        return [PerRow(x) if isinstance(x, lang.Tensor) and is_constant(x.strides[-1], 0) else x for x in extras]

    def _scales_of(self, auxiliaries: dict[str, Any]) -> ScalePair:
        a, b = (
            x.block and Scales(auxiliaries[f"{name}_scales"], x.block, auxiliaries.get(f"{name}_zero_points"))
            for name, x in zip("ab", self.codings, strict=True)
        )
        return a, b

    def _decodes(self, role: int) -> bool:
        """Returns whether an operand needs a `DequantizingReader`."""
        coding = self.codings[role]
        unpacks = coding.packed is not None and self.composition.tile.packing(bool(role)) == 1
        return unpacks or (coding.block is not None and not self._scaled)

    def _kind_refusal(self) -> str | None:
        composition, names = self.composition, "ba" if self.swapped else "ab"
        for role, (strategy, coding) in enumerate(zip((composition.a, composition.b), self.codings, strict=True)):
            name, depth = names[role], composition.block[2]
            if self._decodes(role) and (strategy.kind != "sync" or composition.stage_dtype is None):
                return f"to unpack or scale {name} as it is loaded needs a synchronous strategy and a stage_dtype"
            if composition.tile.packing(bool(role)) > 1 and coding.packed != "k":
                return f"it needs {name} to be int4, packed along K"
            if self._scaled and coding.block and coding.block[1] % depth and not self._scaled.spans_blocks:
                return f"a step of {depth} would span two of {name}'s blocks of {coding.block[1]} along K"
        return ComposedGemm._kind_refusal(self)  # `BuiltinGemm`'s shortcut does not hold for these.

    def _trace_key(self) -> Hashable:
        return super()._trace_key(), self.codings

    def _traits(self, args: ScaledGemmArguments) -> dict[str, str]:
        a, b = (format_trait(scheme and scheme.format) for scheme in args.schemes)
        return {"format of a": a, "format of b": b, "format of out": format_trait(args.out_format)}


class HopperScaledGemm(ScaledGemm):
    """int8 that is scaled only at the end has the configs of plain int8."""

    @classmethod
    def generate_kernels(cls, args: ScaledGemmArguments) -> Iterator[Self]:
        dtype, codings, fmt = args.a.dtype, args.codings, args.out_format
        narrow = {(x.dtype.bits, x.dtype.kind) for x in (args.a, args.b)} in ({(8, "float")}, {(8, "int")})
        if not (narrow or (dtype is args.b.dtype and dtype in HALF_DTYPES)):
            return
        promotes = narrow and (dtype.is_float or any(x.block for x in codings))
        column_major = args.contiguous_axes[2] == -2 and fmt is None
        out_16_bit, staged = dense.has_16_bit_outputs(args), tuple(args.staged_extras.values())
        traffic = dense.Traffic(staged, len(args.outputs)) if staged and promotes and fmt is None else None
        for config in (_PROMOTING if promotes else dense.CONFIGS) if fmt is None else _QUANTIZING[promotes]:
            if config.sync_operands == 1 or (config.has_register_pressure and not out_16_bit):
                continue
            composition, swapped = dense.compose(config, dtype.itemsize, column_major, args.gating, out_16_bit, traffic)
            name = config.name
            if fmt is not None:
                kind = QuantizingStore if len(args.outputs) == 1 else QuantizingTmaStore
                store, name = kind(format=fmt), f"{name}_quantizing"
                composition = dataclasses.replace(composition, store=store, schedule=Persistent())
            if promotes:
                name += "_deep" if config.m == config.n == 128 and config.panels > 1 else ""
                composition = _with_promotion(composition, codings[::-1] if swapped else codings, config.shallow)
            yield cls(args, composition, name, True, swapped=swapped)

    def refusal(self, args: ScaledGemmArguments) -> str | None:
        block, gating = self.codings[1].block, self.mainloop_gating
        if gating.moves_columns and block and args.n % math.gcd(block[0], self.block.n // gating.width):
            return f"the halves of swiglu have {args.n} columns, and meet inside one of b's blocks of {block[0]}"
        return super().refusal(args)

    def _kind_refusal(self) -> str | None:
        for name, coding in zip("ba" if self.swapped else "ab", self.codings, strict=True):
            if coding.block and coding.block[1] % DEPTH_BYTES:
                return f"{name}'s blocks of {coding.block[1]} along K are not a multiple of {DEPTH_BYTES}"
        return super()._kind_refusal()

    @functools.cached_property
    def _model(self) -> costs.CostModel:
        promotion = _promotion_cycles(self.composition, self.codings, self.operands[0]) if self._scaled else 0
        return costs.GemmCostModel(self.composition, self.operands, self.swapped, promotion)


@functools.lru_cache(1024)
def _with_promotion(composition: Composition, codings: tuple[Coding, Coding], shallow: bool = False) -> Composition:
    """Gives a composition of 8-bit operands a `PiecewiseAccumulator`, and room for its scales."""
    composition, operand = dataclasses.replace(composition, accumulator=PiecewiseAccumulator), Operand(lang.int8, True)
    (m, n, k), store, stages = composition.block, composition.store, composition.mainloop.stages
    scales = sum(size // math.gcd(x.block[0], size // 2) for x, size in zip(codings, (m, n), strict=True) if x.block)
    nbytes = 4 * scales * (k // piece_depth(k, *(x.block for x in codings)))
    stores = [store, *([dataclasses.replace(store, columns=32)] if isinstance(store, StagedStore) else [])]
    for count in range(stages, 1, -1):
        for store in stores:
            fitted = dataclasses.replace(composition, mainloop=type(composition.mainloop)(count), store=store)
            # The scales share the last kilobyte with the barriers.
            needed = fitted.shared_bytes(operand, operand) + (count * (nbytes + 16) + _SCHEDULE_BYTES) // 1024 * 1024
            if needed <= (_SHARED_LIMIT // 2 - 512 if shallow else _SHARED_LIMIT):
                return fitted
    return composition


def _promotion_cycles(composition: Composition, codings: tuple[Coding, Coding], operand: Operand) -> float:
    """Estimates what promotion adds to a step. In a cycle, an SM issues one instruction for each of 128 threads."""
    (m, n, k), of_b = composition.block, codings[1].block
    depth = piece_depth(k, *(x.block for x in codings))
    each = 1.0 if operand.dtype.is_float else 2.0  # An integer is converted before its multiply-add.
    if of_b is not None and of_b[0] % 8:
        each += 1.25  # Neighbouring columns then differ in their scales.
    issued, pieces = k // depth * m * n * each / WARPGROUP_SIZE, k // depth * (2 if n > 192 else 1)
    if composition.tile.threads == WARPGROUP_SIZE:
        return issued / pieces + _PIECE_LATENCY
    hidden_by = m * n * k / 8192  # The other warpgroup's MMAs take this long.
    return max(issued / 2 + _PIECE_LATENCY * pieces - hidden_by, 0) + _PROMOTION_POWER * issued


class PortableScaledGemm(ScaledGemm):
    """The values are scaled as they are loaded, and go to fused multiply-adds."""

    @classmethod
    def generate_kernels(cls, args: ScaledGemmArguments) -> Iterator[Self]:
        if args.out_format is not None:
            return
        (general, fast), on_host = (
            dense.portable_compositions(args, (args.a.dtype, args.b.dtype)),
            args.machine.target is CPU,
        )
        for name, composition in general.items():
            yield cls(
                args, dense.compensated(composition, args), f"portable_{name}", on_host or _stage_dtype(args) is None
            )
        for name, composition in fast.items() if on_host else ():
            yield cls(args, composition, f"portable_{name}")


class AmpereScaledGemm(ScaledGemm):
    """mma.sync takes the values as they are, or widened to 16 bits without loss. The accumulator is then scaled."""

    _invariant_cost_factor = 1e6  # wgmma adds up in another order, so the layout alone must choose between the two.

    def _scales(self, auxiliaries: dict[str, Any]) -> ScalePair | None:
        if all(x.block for x in self.codings):
            current().resident_blocks = 1  # Otherwise the compiler spills to fit in one more block.
        return super()._scales(auxiliaries)

    @classmethod
    def generate_kernels(cls, args: ScaledGemmArguments) -> Iterator[Self]:
        if (staged := _stage_dtype(args)) is None or args.out_format is not None:
            return
        scaled, dtype = any(x.block for x in args.codings), args.a.dtype
        capability = args.machine.target.capability or HOPPER
        accumulator = ScaledAccumulator if scaled else PlainAccumulator

        def widening(m: int, n: int, warps: tuple[int, int], **keywords: Any) -> Composition:
            block, tile = (m, n, _DEPTH * 2 // staged.itemsize), MmaTile(warps)
            keywords |= {"accumulator": accumulator, "stage_dtype": staged}
            return Composition(block, dense.UNALIGNED, dense.UNALIGNED, DoubleBuffered(), tile, **keywords)

        yield cls(args, widening(64, 64, (2, 2)), "ampere_64x64_any", True)
        yield cls(args, widening(32, 64, (2, 2), schedule=SplitK()), "ampere_32x64_any_split")
        if dtype is args.b.dtype and (dtype is lang.int8 or (dtype.is_float and capability >= _FIRST_WITH_FLOAT8)):
            if dtype.is_float and not scaled:
                accumulator = PromotedAccumulator
            block = 128, 64 if accumulator.promotes else 128, 128
            native = Composition(
                block, dense.ASYNC, dense.ASYNC, Multistage(3), MmaTile((2, 4)), accumulator=accumulator
            )
            yield cls(args, native, f"ampere_128x{block[1]}")


def _stage_dtype(args: ScaledGemmArguments) -> DType | None:
    """Finds the dtype in which tensor cores multiply both operands exactly, if any does and the blocks suit a step."""
    if any(x.block and x.block[1] % _DEPTH for x in args.codings):
        return None
    wide = {x.dtype for x in (args.a, args.b) if x.dtype.bits > 8}
    if not args.accumulator_dtype.is_float:
        return lang.int8
    return lang.float16 if not wide else wide.pop() if wide <= {*HALF_DTYPES} else None


@dataclasses.dataclass(frozen=True, eq=False)
class WeightsConfig(HopperConfig):
    """A tile has `m` channels of the weights and `n` rows of the activations. Two blocks of 64 channels share an SM."""

    depth: int = 256  # A step of int4 is at most this deep, and one of bytes half that.
    split: bool = False
    unaligned: bool = False  # TMA need not be able to address the activations.

    @property
    def name(self) -> str:
        return self.kernel_name(f"hopper_weights_{self.n}x{self.m}", {"split": self.split, "any": self.unaligned})


WEIGHTS_CONFIGS = [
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
    """It takes 16-bit activations and quantized weights. The weights go as A, which wgmma can have from registers."""

    _invariant_cost_factor = 1e-6

    @classmethod
    def generate_kernels(cls, args: ScaledGemmArguments) -> Iterator[Self]:
        swapped = args.a.dtype in HALF_DTYPES
        weights, activations = (args.b, args.a) if swapped else (args.a, args.b)
        coding, plain = args.codings[::-1] if swapped else args.codings
        if activations.dtype not in HALF_DTYPES or plain != Coding() or weights.dtype not in UNPACKERS:
            return
        bits, group = 8 // UNPACKERS[weights.dtype].packing, max(group_of(coding.block, LARGEST_GROUP), SMALLEST_GROUP)
        for config in WEIGHTS_CONFIGS:
            yield cls(
                args, _compose_weights(config, bits, group, coding.zero_points), config.name, swapped, swapped=swapped
            )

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
def _compose_weights(config: WeightsConfig, bits: int, group: int, zero_points: bool) -> Composition:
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
        self.blocks_per_sm = 2 // self._warpgroups
        per_mma = _PER_MMA + (_PER_FLOAT8_TO_BFLOAT16 if stored.is_float and dtype is lang.bfloat16 else 0)
        self._issue = k / DEPTH * per_mma + k / group * (n / 2 + _PER_GROUP) + _PER_STEP
        self._mma = k / DEPTH * max(n / 2, _MIN_WGMMA_CYCLES) * (1 + costs.THROTTLE if n >= FEW_COLUMNS else 1)
        drains = 1 if n <= FEW_COLUMNS else k // group
        self._one_warpgroup = max(self._issue, self._mma) + drains * (_DRAIN_CYCLES + n / 2)
        self._rows = k * (m * self._weight_bytes + 2 * n / self.cluster) / WIDEST_SWIZZLE
        self._sync_loads = 0 if composition.b.kind == "tma" else 2 * n * k / WIDEST_SWIZZLE * costs.SYNC_ROW_CYCLES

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


FAMILIES = PortableScaledGemm, AmpereScaledGemm, HopperScaledGemm, HopperWeightsGemm
