"""The portable product: any shape, strides and float dtype, on any GPU and on the host."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

from tilewright import lang
from tilewright.arrays.dtypes import DType
from tilewright.catalog import KernelDesign, KernelMetadata, TensorAttributes
from tilewright.catalog.arguments.gemm import GemmArguments
from tilewright.kernels.gemm.accumulators import CompensatedAccumulator, PlainAccumulator
from tilewright.kernels.gemm.composed import ComposedGemm, stride_pattern
from tilewright.kernels.gemm.epilogues import DirectStore, Finisher
from tilewright.kernels.gemm.geometry import BlockShape, Precision, Problem, accumulator_dtype
from tilewright.kernels.gemm.loaders import CyclicLoader
from tilewright.kernels.gemm.mainloops import single_stage
from tilewright.kernels.gemm.readers import StridedReader
from tilewright.kernels.gemm.schedules import TilePerBlock
from tilewright.kernels.gemm.stages import StridedStage
from tilewright.kernels.gemm.tiles import RegisterTile
from tilewright.runtime.kernel import kernel
from tilewright.targets.cpu import CPU

_PRODUCTS_PER_CYCLE = 64
_LOAD_COST = 12  # of bringing one element to a stage, in multiply-adds of one lane


@kernel
def portable_gemm(
    design: PortableGemm, a: lang.Tensor, b: lang.Tensor, out: lang.Tensor, epilogue: Callable[..., Any], *extras: Any
) -> None:
    block, wide = design.block, accumulator_dtype(a.dtype)
    precision = Precision(a.dtype, wide, wide, out.dtype)
    b = dataclasses.replace(b, shape=_swapped(b.shape), strides=_swapped(b.strides))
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


def _swapped(axes: tuple[Any, ...]) -> tuple[Any, ...]:
    return *axes[:-2], axes[-1], axes[-2]


class PortableGemm(ComposedGemm):
    """Single stage, cyclic loaders, a register tile for each accumulator dtype, and a direct store."""

    function = portable_gemm

    def __init__(self, args: GemmArguments, block: BlockShape, tile: Callable[[DType], RegisterTile], padding: int):
        operands = {
            name: TensorAttributes(view.dtype, stride_pattern(len(view.shape), axis))
            for (name, view), axis in zip(args.operands.items(), args._unit_axes, strict=True)
        }
        metadata = KernelMetadata(f"portable_{block.m}x{block.n}", type(self), operands, design=KernelDesign(block))
        super().__init__(metadata, math.prod(tile(lang.float32).threads), TilePerBlock())
        self.tile, self.padding = tile, padding

    @classmethod
    def generate_kernels(cls, args: GemmArguments) -> Iterator[Self]:
        """A large tile and a small one."""
        if args.machine.target is CPU:
            yield cls(args, BlockShape(96, 128, 64), functools.partial(_host_tile, CPU.vector_bytes, 6, 2), 0)
            yield cls(args, BlockShape(4, 16, 16), functools.partial(_host_tile, CPU.vector_bytes, 4, 1), 0)
        else:
            yield cls(args, BlockShape(128, 64, 16), lambda _: RegisterTile((16, 16), 8, 1, 4, row_lanes=4), 4)
            yield cls(args, BlockShape(32, 32, 16), lambda _: RegisterTile((16, 16), 2, 1, 2, row_lanes=2), 4)

    def cost(self, args: GemmArguments) -> float:
        m, n, k = self.block
        waves = -(-self.tiles(args) // args.machine.units)
        return waves * (args.k // k + 1) * k * (m * n + _LOAD_COST * (m + n)) / _PRODUCTS_PER_CYCLE

    def operands(self, args: GemmArguments) -> tuple[Any, Any, Any]:
        return args.a, args.b, args.out


def _host_tile(vector_bytes: int, rows: int, lines: int, dtype: DType) -> RegisterTile:
    return RegisterTile((1, 1), rows, lines, vector_bytes // dtype.itemsize)
