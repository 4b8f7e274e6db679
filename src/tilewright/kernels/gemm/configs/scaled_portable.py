"""The quantized products for any format and layout, on any GPU and on the host."""

from collections.abc import Iterator
from typing import Any, Self

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.base.options import options
from tilewright.kernels.gemm.accumulators import PlainAccumulator, PromotedAccumulator, ScaledAccumulator
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs.family import HALVES
from tilewright.kernels.gemm.configs.portable import compensated, for_a_gpu, for_the_host
from tilewright.kernels.gemm.mainloops.lockstep import DoubleBuffered, Multistage
from tilewright.kernels.gemm.quantized.kernel import ScaledGemm
from tilewright.kernels.gemm.schedulers import SplitK
from tilewright.kernels.tile.mma.mma_sync import MmaTile
from tilewright.kernels.tile.strategies import AsyncCyclic, SyncCyclic
from tilewright.lang.threads import HOPPER
from tilewright.lang.trace import current
from tilewright.targets.cpu import CPU

_ANY, _ASYNC = SyncCyclic(line_bytes=4, aligned=False), AsyncCyclic()
_DEPTH = 32  # of a step through 16-bit stages, which a block of scales must be a multiple of
_FIRST_WITH_FLOAT8 = (8, 9)
_LAST_RESORT = 1e6


class PortableScaledGemm(ScaledGemm):
    """Fused multiply-adds on values that are scaled as they are loaded."""

    @classmethod
    def generate_kernels(cls, args: Any) -> Iterator[Self]:
        if args.out_format is not None:
            return
        sums, on_host = args.accumulator_dtype, args.machine.target is CPU
        if on_host:
            careful, quick = for_the_host((args.a.dtype, args.b.dtype), sums)
        else:
            careful, quick = for_a_gpu(sums, args.gated)[0], {}
        for name, composition in careful.items():
            yield cls(args, compensated(composition, args), f"portable_{name}", on_host or _staged(args) is None)
        for name, composition in quick.items():
            yield cls(args, composition, f"portable_{name}")


class AmpereScaledGemm(ScaledGemm):
    """mma.sync on the values as they are, or widened to 16 bits, which loses nothing. The sums are then scaled."""

    costs_by_size_class = True

    def cost(self, args: Any) -> float:
        """wgmma adds up in another order, so for batch invariance the layout alone must choose between the two."""
        return super().cost(args) * (_LAST_RESORT if options.batch_invariant else 1)

    def _scales(self, auxiliaries: dict[str, Any]) -> Any:
        if all(x.block for x in self.codings):
            current().resident_blocks = 1  # or the compiler spills to fit in one more block
        return super()._scales(auxiliaries)

    @classmethod
    def generate_kernels(cls, args: Any) -> Iterator[Self]:
        if (staged := _staged(args)) is None or args.out_format is not None:
            return
        scaled, dtype = any(x.block for x in args.codings), args.a.dtype
        capability = args.machine.target.capability or HOPPER
        accumulator = ScaledAccumulator if scaled else PlainAccumulator

        def widening(m: int, n: int, warps: tuple[int, int], **keywords: Any) -> Composition:
            block, tile = (m, n, _DEPTH * 2 // staged.itemsize), MmaTile(warps)
            keywords |= {"accumulator": accumulator, "stage_dtype": staged}
            return Composition(block, _ANY, _ANY, DoubleBuffered(), tile, **keywords)

        yield cls(args, widening(64, 64, (2, 2)), "ampere_64x64_any", True)
        yield cls(args, widening(32, 64, (2, 2), schedule=SplitK()), "ampere_32x64_any_split")
        if dtype is args.b.dtype and (dtype is lang.int8 or (dtype.is_float and capability >= _FIRST_WITH_FLOAT8)):
            if dtype.is_float and not scaled:
                accumulator = PromotedAccumulator
            block = 128, 64 if accumulator.settles else 128, 128
            native = Composition(block, _ASYNC, _ASYNC, Multistage(3), MmaTile((2, 4)), accumulator=accumulator)
            yield cls(args, native, f"ampere_128x{block[1]}")


def _staged(args: Any) -> DType | None:
    """The dtype in which tensor cores multiply both operands exactly, if any does and the blocks suit a step."""
    if any(x.block and x.block[1] % _DEPTH for x in args.codings):
        return None
    wide = {x.dtype for x in (args.a, args.b) if x.dtype.bits > 8}
    if not args.accumulator_dtype.is_float:
        return lang.int8
    return lang.float16 if not wide else wide.pop() if wide <= {*HALVES} else None
