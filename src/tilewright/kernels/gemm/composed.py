"""The catalogue's side of a product that is composed from components."""

import abc
from typing import Any

from tilewright.catalog.arguments import GemmArguments
from tilewright.catalog.kernel import Kernel, KernelMetadata
from tilewright.kernels.gemm.geometry import BlockShape
from tilewright.kernels.gemm.schedules import TilePerBlock
from tilewright.runtime.compiled import CompiledKernel, Plan
from tilewright.runtime.kernel import KernelFunction
from tilewright.runtime.specs import spec_of


class ComposedGemm(Kernel[GemmArguments]):
    """A subclass gives the kernel's function, and its arguments for a product."""

    function: KernelFunction

    def __init__(self, metadata: KernelMetadata, threads: int, schedule: TilePerBlock) -> None:
        self.metadata, self.schedule = metadata, schedule
        self.block = BlockShape(*metadata.tile)
        self._cluster, self._rows, self._columns = metadata.cluster, self.block.m * metadata.cluster, self.block.n
        self._shapes = (threads, 1, 1), (metadata.cluster, 1, 1)

    @abc.abstractmethod
    def operands(self, arguments: GemmArguments) -> list[Any]:
        """The function's arguments up to the epilogue."""

    def tiles(self, arguments: GemmArguments) -> int:
        """How many clusters' worth of output tiles there are."""
        return arguments.batches * (-arguments.m // self._rows) * (-arguments.n // self._columns)

    def compile(self, arguments: GemmArguments) -> CompiledKernel:
        return self._bind(arguments)[0]

    def plan(self, arguments: GemmArguments) -> Plan:
        compiled, values = self._bind(arguments)
        _, units, device = arguments.machine
        resident = compiled.resident_clusters(device) if device.kind == "cuda" else units // self._cluster
        blocks = self.schedule.clusters(self.tiles(arguments), resident) * self._cluster
        return compiled.plan(values, (blocks, 1, 1), device)

    def _bind(self, arguments: GemmArguments) -> tuple[CompiledKernel, list[Any]]:
        values = [*self.operands(arguments), arguments.epilogue, *arguments.extras]
        return self.function._specialised(tuple(map(spec_of, values)), *self._shapes, arguments.machine.target), values
