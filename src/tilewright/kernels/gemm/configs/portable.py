"""The portable matmuls use fused multiply-adds, on any shape, strides and dtype, on any GPU and on the host."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, Self

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.kernels.gemm.accumulators import CompensatedAccumulator, PlainAccumulator
from tilewright.kernels.gemm.arguments import GemmArguments
from tilewright.kernels.gemm.composition import Composition
from tilewright.kernels.gemm.configs.base import BuiltinGemm, tensor_core_dtype
from tilewright.kernels.gemm.mainloops.lockstep import DoubleBuffered, SingleStage
from tilewright.kernels.gemm.schedulers import SplitK
from tilewright.kernels.tile.mma.registers import RegisterTile
from tilewright.kernels.tile.stages import ContiguousLayout, StridedLayout
from tilewright.kernels.tile.stores import DirectStore
from tilewright.kernels.tile.strategies import SyncStrided
from tilewright.targets.cpu import CPU


class Compositions(NamedTuple):
    """These are by name. The `general` ones take any strides and dtype, and the `fast` ones have larger tiles."""

    general: dict[str, Composition]
    fast: dict[str, Composition]


class PortableGemm(BuiltinGemm):
    """The general kernels are `compensated`."""

    @classmethod
    def generate_kernels(cls, args: GemmArguments) -> Iterator[Self]:
        dtype, on_host = args.a.dtype, args.machine.target is CPU
        general, fast = compositions_for(args, (dtype, dtype))
        for name, composition in general.items():
            invariant = on_host or tensor_core_dtype(args) is not dtype
            yield cls(args, compensated(composition, args), f"portable_{name}", invariant)
        for name, composition in fast.items():
            yield cls(args, composition, f"portable_{name}", False, dtype=dtype if on_host else lang.float32)


def compositions_for(args: GemmArguments, dtypes: tuple[DType, DType]) -> Compositions:
    """Gives the compositions for the machine of the arguments. `dtypes` are those of the operands in memory."""
    if args.machine.target is CPU:
        return _for_the_host(dtypes, args.accumulator_dtype)
    return _for_a_gpu(args.accumulator_dtype, args.gated)


def compensated(composition: Composition, args: GemmArguments) -> Composition:
    """The accumulator is compensated where the output would show the error, as a library's gemv avoids it."""
    shows = args.accumulator_dtype.is_float and any(x.dtype.bits >= args.accumulator_dtype.bits for x in args.outputs)
    return dataclasses.replace(composition, accumulator=CompensatedAccumulator if shows else PlainAccumulator)


def _for_a_gpu(accumulator: DType, gated: bool) -> Compositions:
    any_strides, lines = SyncStrided(line_bytes=1, aligned=False), SyncStrided()

    def general(m: int, n: int, lanes: int) -> Composition:
        halves = 2 if gated else 1
        tile = RegisterTile((16, 16), m // 16, halves, lanes // halves, row_lanes=lanes)
        return Composition((m, n, 16), any_strides, any_strides, SingleStage(), tile, stage_dtype=accumulator)

    small, tile = general(32, 32, 2), RegisterTile((16, 8), 8, 4, 4, row_lanes=4, unroll=8)
    large = Composition((128, 128, 8), lines, lines, DoubleBuffered(), tile, store=DirectStore(aligned=True))
    return Compositions(
        {"128x64": general(128, 64, 4), "32x32": small, "32x32_split": dataclasses.replace(small, schedule=SplitK())},
        {"128x128": large},
    )


def _for_the_host(dtypes: tuple[DType, DType], accumulator: DType) -> Compositions:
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
    return Compositions(general, {f"{m}x128": composition(m, 128, 128, 6, lines) for m in heights})
