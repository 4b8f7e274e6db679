"""The catalogue's side of a product that is composed from components."""

import abc
from typing import Any

from tilewright.arrays.view import View
from tilewright.catalog import Artifact, KernelMetadata, LanguageKernel, Launch
from tilewright.catalog.arguments.gemm import GemmArguments
from tilewright.kernels.gemm.geometry import BlockShape
from tilewright.kernels.gemm.schedules import TilePerBlock
from tilewright.lang.parameters import Fixed
from tilewright.runtime.kernel import KernelFunction
from tilewright.runtime.plans import MAX_GRID


class ComposedGemm(LanguageKernel[GemmArguments]):
    """A subclass gives the kernel's function, and its operands for a product."""

    operation = GemmArguments
    fuses = True
    function: KernelFunction

    def __init__(self, metadata: KernelMetadata, threads: int, schedule: TilePerBlock) -> None:
        super().__init__(metadata)
        self.block, self.schedule, self._threads = BlockShape(*metadata.design.tile), schedule, threads
        self._cluster = metadata.design.cluster
        self._rows, self._columns = self.block.m * self._cluster, self.block.n
        self._design = Fixed(self, repr((metadata.name, metadata.design, metadata.operands, threads)))

    @abc.abstractmethod
    def operands(self, args: GemmArguments) -> tuple[Any, Any, Any]:
        """`a`, `b` and `out` as the function takes them."""

    def tiles(self, args: GemmArguments) -> int:
        """How many clusters' worth of output tiles there are."""
        return args.batches * (-args.m // self._rows) * (-args.n // self._columns)

    def compile(self, args: GemmArguments) -> Artifact:
        return self.build(args, self.function, block=self._threads, cluster=self._cluster)

    def launch(self, args: GemmArguments, workspace: View | None) -> Launch:
        grid = min(self.tiles(args), MAX_GRID[0] // self._cluster) * self._cluster
        operands = self.operands(args)
        return Launch(
            self._design, *operands, args._function, *args.extras, grid=grid, persistent=self.schedule.persists
        )


def stride_pattern(rank: int, unit_axis: int) -> tuple[int, ...]:
    """The pattern with its 1 on the axis that counts from the end, or with none if that is 0."""
    return tuple(int(axis == unit_axis) for axis in range(-rank, 0))
