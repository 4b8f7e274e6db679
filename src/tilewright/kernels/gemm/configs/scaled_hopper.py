"""The Hopper products of two FP8 or two int8 operands, and those that quantize their result."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, Self

from tilewright import lang
from tilewright.driver.residency import shared_limit
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs import costs, hopper
from tilewright.kernels.gemm.configs.family import HALVES
from tilewright.kernels.gemm.configs.hopper import Design
from tilewright.kernels.gemm.mainloops.warp_specialized import Cooperative, PingPong
from tilewright.kernels.gemm.quantized.arguments import Coding
from tilewright.kernels.gemm.quantized.kernel import ScaledGemm
from tilewright.kernels.gemm.quantized.promotion import PiecewiseAccumulator, piece_depth
from tilewright.kernels.gemm.quantized.store import QuantizingStore
from tilewright.kernels.gemm.schedulers import Persistent
from tilewright.kernels.tile.geometry import Operand
from tilewright.kernels.tile.mma.base import DEPTH_BYTES
from tilewright.kernels.tile.stores import StagedStore
from tilewright.lang.hopper.warpgroup import WARPGROUP_SIZE
from tilewright.lang.threads import HOPPER

# Ping-pong would leave no second warpgroup's products to hide a promotion behind.
PROMOTING = [
    *(Design(Cooperative, 128, n, cluster=2) for n in (256, 192, 128)),
    Design(Cooperative, 128, 256),
    Design(Cooperative, 128, 128),
    Design(Cooperative, 128, 128, cluster=2, panels=2),
    # Few tiles.
    *(Design(Cooperative, 64, n, panels=2) for n in (128, 64)),
    Design(Cooperative, 128, 128, split=True),
    # Few rows.
    *(Design(Cooperative, 64, n, swapped=True, panels=panels) for n, panels in ((8, 4), (16, 2), (32, 2))),
    Design(Cooperative, 64, 16, swapped=True, panels=2, shallow=True),
    Design(Cooperative, 64, 32, swapped=True, panels=2, shallow=True, split=True),
    Design(Cooperative, 128, 128, unaligned=("out",)),
]
# By whether they promote. A tile must hold whole blocks of the result.
_QUANTIZING = {
    False: [Design(Cooperative, 128, 256, cluster=2), Design(PingPong, 128, 128)],
    True: [Design(Cooperative, 128, 256, cluster=2), Design(Cooperative, 128, 128)],
}

_LIMIT = shared_limit(HOPPER)
_SCHEDULE_BYTES = 304  # that a grouped schedule may keep beside the barriers
_PIECE_LATENCY = 130  # cycles from a piece's last product to the next one's first, the promotion aside
_PROMOTION_POWER = 0.15  # the share of a hidden promotion's cycles that its power still costs


class HopperScaledGemm(ScaledGemm):
    """int8 that is scaled only at the end has the designs of plain int8."""

    @classmethod
    def generate_kernels(cls, args: Any) -> Iterator[Self]:
        dtype, codings, fmt = args.a.dtype, args.codings, args.out_format
        narrow = {(x.dtype.bits, x.dtype.kind) for x in (args.a, args.b)} in ({(8, "float")}, {(8, "int")})
        if not (narrow or (dtype is args.b.dtype and dtype in HALVES)):
            return
        promotes = narrow and (dtype.is_float or any(x.block for x in codings))
        by_columns = args.contiguous_axes[2] == -2 and fmt is None
        to_halves = all(x.dtype.bits == 16 for x in args.outputs)
        for design in (PROMOTING if promotes else hopper.DESIGNS) if fmt is None else _QUANTIZING[promotes]:
            if len({"a", "b"} & {*design.unaligned}) == 1 or (design.is_crowded and not to_halves):
                continue
            name, composition, swapped = hopper._composed(design, dtype.itemsize, by_columns, args.gated, to_halves)
            if fmt is not None:
                store, name = QuantizingStore(format=fmt), f"{name}_quantizing"
                composition = dataclasses.replace(composition, store=store, schedule=Persistent())
            if promotes:
                name += "_deep" * (design.m == design.n == 128 and design.panels > 1)
                composition = promoting(composition, codings[::-1] if swapped else codings, design.shallow)
            yield cls(args, composition, name, True, swapped=swapped)

    def refusal(self, args: Any) -> str | None:
        if self.pairs and (block := self.codings[1].block) and args.n % math.gcd(block[0], self.block.n // 2):
            return f"the halves of swiglu have {args.n} columns, and meet inside one of b's blocks of {block[0]}"
        return super().refusal(args)

    @functools.cached_property
    def _incompatibility(self) -> str | None:
        for name, coding in zip("ba" if self.swapped else "ab", self.codings, strict=True):
            if coding.block and coding.block[1] % DEPTH_BYTES:
                return f"{name}'s blocks of {coding.block[1]} along K are not a multiple of {DEPTH_BYTES}"
        return super()._incompatibility

    @functools.cached_property
    def _model(self) -> costs.Model:
        model = super()._model
        if self._scales_sums:
            model._products += _promotion_cycles(self.composition, self.codings, self.operands[0])
        return model


@functools.lru_cache(1024)
def promoting(composition: Composition, codings: tuple[Coding, Coding], shallow: bool = False) -> Composition:
    """A Hopper composition of 8-bit operands with a `PiecewiseAccumulator`, and with room for its scales."""
    composition, operand = dataclasses.replace(composition, accumulator=PiecewiseAccumulator), Operand(lang.int8, True)
    (m, n, k), store, stages = composition.block, composition.store, composition.mainloop.stages
    cells = sum(size // math.gcd(x.block[0], size // 2) for x, size in zip(codings, (m, n), strict=True) if x.block)
    nbytes = 4 * cells * (k // piece_depth(k, *(x.block for x in codings)))
    stores = [store, *([dataclasses.replace(store, columns=32)] if isinstance(store, StagedStore) else [])]
    for count in range(stages, 1, -1):
        for store in stores:
            fitted = dataclasses.replace(composition, mainloop=type(composition.mainloop)(count), store=store)
            # The scales share the last kilobyte with the barriers.
            needed = fitted.shared_bytes(operand, operand) + (count * (nbytes + 16) + _SCHEDULE_BYTES) // 1024 * 1024
            if needed <= (_LIMIT // 2 - 512 if shallow else _LIMIT):
                return fitted
    return composition


def _promotion_cycles(composition: Composition, codings: tuple[Coding, Coding], operand: Operand) -> float:
    """What promotion adds to a step. Each of the four schedulers issues an instruction for 32 sums in a cycle."""
    (m, n, k), of_b = composition.block, codings[1].block
    depth = piece_depth(k, *(x.block for x in codings))
    each = 1 + (not operand.dtype.is_float) + 1.25 * (of_b is not None and of_b[0] % 8 > 0)
    issued, pieces = k // depth * m * n * each / WARPGROUP_SIZE, k // depth * (2 if n > 192 else 1)
    if composition.tile.threads == WARPGROUP_SIZE:
        return issued / pieces + _PIECE_LATENCY
    hidden_by = m * n * k / 8192  # the cycles of the other warpgroup's products
    return max(issued / 2 + _PIECE_LATENCY * pieces - hidden_by, 0) + _PROMOTION_POWER * issued
