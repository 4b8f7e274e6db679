"""These Hopper matmuls take two FP8 or two int8 operands, or quantize their result."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Self

from tilewright import lang
from tilewright.driver.residency import shared_limit
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs import costs, hopper
from tilewright.kernels.gemm.configs.base import HALF_DTYPES
from tilewright.kernels.gemm.configs.hopper import GemmConfig
from tilewright.kernels.gemm.gating import GATED
from tilewright.kernels.gemm.mainloops.warp_specialized import Cooperative, PingPong
from tilewright.kernels.gemm.quantized.arguments import Coding, ScaledGemmArguments
from tilewright.kernels.gemm.quantized.kernel import ScaledGemm
from tilewright.kernels.gemm.quantized.promotion import PiecewiseAccumulator, piece_depth
from tilewright.kernels.gemm.quantized.store import QuantizingStore
from tilewright.kernels.gemm.schedulers import Persistent
from tilewright.kernels.tile.loaders import Operand
from tilewright.kernels.tile.mma.base import DEPTH_BYTES
from tilewright.kernels.tile.stores import StagedStore
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.threads import HOPPER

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
        out_16_bit = hopper.has_16_bit_outputs(args)
        for config in (_PROMOTING if promotes else hopper.CONFIGS) if fmt is None else _QUANTIZING[promotes]:
            if config.sync_operands == 1 or (config.has_register_pressure and not out_16_bit):
                continue
            composition, swapped = hopper.compose(config, dtype.itemsize, column_major, args.gated, out_16_bit)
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
        if self.mainloop_gating is GATED and block and args.n % math.gcd(block[0], self.block.n // 2):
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
