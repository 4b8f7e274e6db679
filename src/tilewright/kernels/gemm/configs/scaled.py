"""The quantized matmuls: Hopper's for two 8-bit operands or a quantized result, and two families for any format."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, Self

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.base.options import options
from tilewright.driver.residency import shared_limit
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs import costs
from tilewright.kernels.gemm.configs.dense import (
    ASYNC,
    CONFIGS,
    HALF_DTYPES,
    UNALIGNED,
    GemmConfig,
    compensated,
    compose,
    compositions_for,
    has_16_bit_outputs,
)
from tilewright.kernels.gemm.mainloops.base import PlainAccumulator
from tilewright.kernels.gemm.mainloops.lockstep import DoubleBuffered, Multistage
from tilewright.kernels.gemm.mainloops.promoted import PromotedAccumulator, ScaledAccumulator
from tilewright.kernels.gemm.mainloops.warp_specialized import Cooperative, PingPong
from tilewright.kernels.gemm.quantized.arguments import Coding, ScaledGemmArguments
from tilewright.kernels.gemm.quantized.kernel import ScaledGemm
from tilewright.kernels.gemm.quantized.promotion import PiecewiseAccumulator, piece_depth
from tilewright.kernels.gemm.quantized.store import QuantizingStore
from tilewright.kernels.gemm.schedulers import Persistent, SplitK
from tilewright.kernels.tile.loaders import Operand
from tilewright.kernels.tile.mma.base import DEPTH_BYTES
from tilewright.kernels.tile.mma.mma_sync import MmaTile
from tilewright.kernels.tile.stores import StagedStore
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
_LAST_RESORT = 1e6  # A cost that is multiplied by this puts a kernel after the other families, whatever the sizes.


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
        out_16_bit = has_16_bit_outputs(args)
        for config in (_PROMOTING if promotes else CONFIGS) if fmt is None else _QUANTIZING[promotes]:
            if config.sync_operands == 1 or (config.has_register_pressure and not out_16_bit):
                continue
            composition, swapped = compose(config, dtype.itemsize, column_major, args.gating, out_16_bit)
            name = config.name
            if fmt is not None:
                store, name = QuantizingStore(format=fmt), f"{name}_quantizing"
                composition = dataclasses.replace(composition, store=store, schedule=Persistent())
            if promotes:
                name += "_deep" if config.m == config.n == 128 and config.panels > 1 else ""
                composition = _with_promotion(composition, codings[::-1] if swapped else codings, config.shallow)
            yield cls(args, composition, name, True, swapped=swapped)

    def refusal(self, args: GemmArguments) -> str | None:
        block = self.codings[1].block
        if self.mainloop_gating.width > 1 and block and args.n % math.gcd(block[0], self.block.n // 2):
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
        (general, fast), on_host = compositions_for(args, (args.a.dtype, args.b.dtype)), args.machine.target is CPU
        for name, composition in general.items():
            yield cls(args, compensated(composition, args), f"portable_{name}", on_host or _stage_dtype(args) is None)
        for name, composition in fast.items() if on_host else ():
            yield cls(args, composition, f"portable_{name}")


class AmpereScaledGemm(ScaledGemm):
    """mma.sync takes the values as they are, or widened to 16 bits without loss. The accumulator is then scaled."""

    costs_by_size_class = True

    def cost(self, args: GemmArguments) -> float:
        """wgmma adds up in another order, so for batch invariance the layout alone must choose between the two."""
        return super().cost(args) * (_LAST_RESORT if options.batch_invariant else 1)

    def _scales(self, auxiliaries: dict[str, Any]) -> Any:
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
            return Composition(block, UNALIGNED, UNALIGNED, DoubleBuffered(), tile, **keywords)

        yield cls(args, widening(64, 64, (2, 2)), "ampere_64x64_any", True)
        yield cls(args, widening(32, 64, (2, 2), schedule=SplitK()), "ampere_32x64_any_split")
        if dtype is args.b.dtype and (dtype is lang.int8 or (dtype.is_float and capability >= _FIRST_WITH_FLOAT8)):
            if dtype.is_float and not scaled:
                accumulator = PromotedAccumulator
            block = 128, 64 if accumulator.promotes else 128, 128
            native = Composition(block, ASYNC, ASYNC, Multistage(3), MmaTile((2, 4)), accumulator=accumulator)
            yield cls(args, native, f"ampere_128x{block[1]}")


def _stage_dtype(args: ScaledGemmArguments) -> DType | None:
    """Finds the dtype in which tensor cores multiply both operands exactly, if any does and the blocks suit a step."""
    if any(x.block and x.block[1] % _DEPTH for x in args.codings):
        return None
    wide = {x.dtype for x in (args.a, args.b) if x.dtype.bits > 8}
    if not args.accumulator_dtype.is_float:
        return lang.int8
    return lang.float16 if not wide else wide.pop() if wide <= {*HALF_DTYPES} else None
