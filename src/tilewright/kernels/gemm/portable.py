"""The portable product: any shape, strides and float dtype, on any GPU and on the host."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.catalog.arguments import GemmArguments
from tilewright.catalog.kernel import SUPPORTED, KernelMetadata, Status
from tilewright.kernels.gemm.accumulators import CompensatedAccumulator, PlainAccumulator
from tilewright.kernels.gemm.composed import ComposedGemm
from tilewright.kernels.gemm.epilogues import DirectStore, Finisher
from tilewright.kernels.gemm.geometry import BlockShape, Precision, Problem, accumulator_dtype
from tilewright.kernels.gemm.loaders import CyclicLoader
from tilewright.kernels.gemm.mainloops import single_stage
from tilewright.kernels.gemm.readers import StridedReader
from tilewright.kernels.gemm.schedules import TilePerBlock
from tilewright.kernels.gemm.stages import StridedStage
from tilewright.kernels.gemm.tiles import RegisterTile
from tilewright.lang.parameters import Fixed
from tilewright.runtime.kernel import kernel
from tilewright.targets.cpu import CPU
from tilewright.targets.target import Target

_PRODUCTS_PER_CYCLE = 64
_LOAD_COST = 12  # of bringing one element to a stage, in multiply-adds of one lane


@kernel
def portable_gemm(
    design: PortableGemm, a: lang.Tensor, b: lang.Tensor, out: lang.Tensor, epilogue: Callable[..., Any], *extras: Any
) -> None:
    block, wide = design.block, accumulator_dtype(a.dtype)
    precision = Precision(a.dtype, wide, wide, out.dtype)
    problem = Problem(a.shape[:-2], a.shape[-2], b.shape[-2], a.shape[-1])
    single_stage(
        design.schedule.walk(problem, block),
        block,
        problem.k,
        precision,
        CyclicLoader(StridedReader(a), StridedStage(precision.stage, block.m, block.k, design.padding)),
        CyclicLoader(StridedReader(b), StridedStage(precision.stage, block.n, block.k, design.padding)),
        design.tile(wide),
        CompensatedAccumulator if out.dtype.bits >= wide.bits else PlainAccumulator,
        DirectStore(out, Finisher(epilogue, extras, precision.output)),
    )


class PortableGemm(ComposedGemm):
    """Single stage, cyclic loaders, a register tile for each accumulator dtype, and a direct store."""

    function = portable_gemm

    def __init__(self, block: BlockShape, tile: Callable[[DType], RegisterTile], padding: int) -> None:
        rows, columns = tile(lang.float32).threads
        super().__init__(KernelMetadata(f"portable_{block.m}x{block.n}", block), rows * columns, TilePerBlock())
        self.tile, self.padding = tile, padding
        self._fixed = Fixed(self, self)

    def supports(self, arguments: GemmArguments) -> Status:
        return SUPPORTED if arguments.a.dtype.is_float else Status(f"it takes floats, not {arguments.a.dtype}")

    def cost(self, arguments: GemmArguments) -> float:
        m, n, k = self.block
        waves = -(-self.tiles(arguments) // arguments.machine.units)
        return waves * (arguments.k // k + 1) * k * (m * n + _LOAD_COST * (m + n)) / _PRODUCTS_PER_CYCLE

    def operands(self, arguments: GemmArguments) -> list[Any]:
        return [self._fixed, arguments.a, arguments.b.transposed(), arguments.out]


def _host_tile(vector_bytes: int, rows: int, lines: int, dtype: DType) -> RegisterTile:
    return RegisterTile((1, 1), rows, lines, vector_bytes // dtype.itemsize)


def portable_kernels(target: Target) -> Iterator[PortableGemm]:
    """A large tile and a small one."""
    if target is CPU:
        yield PortableGemm(BlockShape(96, 128, 64), functools.partial(_host_tile, CPU.vector_bytes, 6, 2), 0)
        yield PortableGemm(BlockShape(4, 16, 16), functools.partial(_host_tile, CPU.vector_bytes, 4, 1), 0)
    else:
        yield PortableGemm(BlockShape(128, 64, 16), lambda _: RegisterTile((16, 16), 8, 1, 4, row_lanes=4), 4)
        yield PortableGemm(BlockShape(32, 32, 16), lambda _: RegisterTile((16, 16), 2, 1, 2, row_lanes=2), 4)
