"""These quantized matmuls take any format and layout, on any GPU and on the host."""

from collections.abc import Iterator
from typing import Any, Self

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.base.options import options
from tilewright.kernels.gemm.accumulators import PlainAccumulator, PromotedAccumulator
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs.base import HALF_DTYPES
from tilewright.kernels.gemm.configs.portable import compensated, compositions_for
from tilewright.kernels.gemm.mainloops.lockstep import DoubleBuffered, Multistage
from tilewright.kernels.gemm.quantized.arguments import ScaledGemmArguments
from tilewright.kernels.gemm.quantized.kernel import ScaledGemm
from tilewright.kernels.gemm.quantized.scales import ScaledAccumulator
from tilewright.kernels.gemm.schedulers import SplitK
from tilewright.kernels.tile.mma.mma_sync import MmaTile
from tilewright.kernels.tile.strategies import AsyncCyclic, SyncCyclic
from tilewright.lang.threads import HOPPER
from tilewright.lang.trace import current
from tilewright.targets.cpu import CPU

_ANY, _ASYNC = SyncCyclic(line_bytes=4, aligned=False), AsyncCyclic()
_DEPTH = 32  # A step through 16-bit stages is this deep, and a block of scales must be a multiple of it.
_FIRST_WITH_FLOAT8 = (8, 9)
_LAST_RESORT = 1e6  # A cost that is multiplied by this puts a kernel after the other families, whatever the sizes.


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
            return Composition(block, _ANY, _ANY, DoubleBuffered(), tile, **keywords)

        yield cls(args, widening(64, 64, (2, 2)), "ampere_64x64_any", True)
        yield cls(args, widening(32, 64, (2, 2), schedule=SplitK()), "ampere_32x64_any_split")
        if dtype is args.b.dtype and (dtype is lang.int8 or (dtype.is_float and capability >= _FIRST_WITH_FLOAT8)):
            if dtype.is_float and not scaled:
                accumulator = PromotedAccumulator
            block = 128, 64 if accumulator.promotes else 128, 128
            native = Composition(block, _ASYNC, _ASYNC, Multistage(3), MmaTile((2, 4)), accumulator=accumulator)
            yield cls(args, native, f"ampere_128x{block[1]}")


def _stage_dtype(args: ScaledGemmArguments) -> DType | None:
    """Finds the dtype in which tensor cores multiply both operands exactly, if any does and the blocks suit a step."""
    if any(x.block and x.block[1] % _DEPTH for x in args.codings):
        return None
    wide = {x.dtype for x in (args.a, args.b) if x.dtype.bits > 8}
    if not args.accumulator_dtype.is_float:
        return lang.int8
    return lang.float16 if not wide else wide.pop() if wide <= {*HALF_DTYPES} else None
