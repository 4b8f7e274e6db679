"""Launches a loaded kernel, and asks the driver how many of its blocks fit."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

from tilewright.base.checks import dimensions
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.driver import api
from tilewright.driver.arguments import pack
from tilewright.driver.attributes import CLUSTER_LIMITS, Attributes
from tilewright.driver.device import activated
from tilewright.driver.errors import INVALID_VALUE, raise_for
from tilewright.driver.graph import keep_if_captured
from tilewright.driver.stream import handle_on

Sizes = int | Sequence[int]
Triple = tuple[int, int, int]

MAX_GRID = (2**31 - 1, 65535, 65535)
_BLOCK_LIMITS = (1024, 1024, 64)
_PORTABLE_CLUSTER = 8


class Function(Attributes):
    """A kernel of a `Module`, from `Module.function`. Grids, blocks and clusters are in CUDA's (x, y, z) order."""

    __slots__ = ("_parameter_sizes",)

    _parameter_sizes: tuple[int, ...]

    def launch(
        self,
        *arguments: object,
        grid: Sizes,
        block: Sizes,
        cluster: Sizes | None = None,
        shared_bytes: int = 0,
        stream: object = None,
    ) -> None:
        """Queues the kernel on `stream`, with `shared_bytes` of dynamic shared memory for each block."""
        device, sizes = self.device, self._parameters()
        if len(arguments) != len(sizes):
            raise ArgumentTypeError(f"{self.name} takes {len(sizes)} arguments, but was given {len(arguments)}")
        packed = [
            pack(f"argument {index} of {self.name}", value, size, device)
            for index, (value, size) in enumerate(zip(arguments, sizes, strict=True))
        ]
        handle = handle_on(device, stream)
        config = self._config(dimensions("grid", grid, MAX_GRID), block, self._cluster(cluster), shared_bytes)
        config.hStream = handle
        addresses = (ctypes.c_char_p * len(packed))(*(data for data, _ in packed))
        device._call("cuLaunchKernelEx", config, self.handle, ctypes.addressof(addresses) if packed else 0, 0)
        keep_if_captured(device, handle, self.module, *(owner for _, owner in packed))

    def max_active_blocks(self, block: Sizes, shared_bytes: int = 0) -> int:
        """Returns how many blocks one multiprocessor can hold at once."""
        threads = math.prod(dimensions("block", block, _BLOCK_LIMITS))
        self.reserve_shared(shared_bytes)
        query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
        return int(self.device._call(query, self.handle, threads, shared_bytes))

    def max_active_clusters(self, block: Sizes, cluster: Sizes, shared_bytes: int = 0) -> int:
        """Returns how many clusters the whole device can hold at once."""
        sizes = self._cluster(cluster)
        if sizes is None:
            return self.max_active_blocks(block, shared_bytes) * self.device.multiprocessors
        config = self._config(sizes, block, sizes, shared_bytes)
        with activated(self.device.context):  # a green context would count only its own multiprocessors
            return int(api.call("cuOccupancyMaxActiveClusters", self.handle, config))

    def __repr__(self) -> str:
        return f"<Function {self.name} on cuda:{self.device.ordinal}>"

    def _parameters(self) -> tuple[int, ...]:
        if not hasattr(self, "_parameter_sizes"):
            sizes: list[int] = []
            with activated(self.device.context):
                while True:
                    code, _, size = api.cuda().cuKernelGetParamInfo(self.handle, len(sizes))
                    if code == INVALID_VALUE:  # the driver has no other way to tell the number of parameters
                        break
                    raise_for(code, "cuKernelGetParamInfo")
                    sizes.append(size)
            self._parameter_sizes = tuple(sizes)
        return self._parameter_sizes

    def _cluster(self, cluster: Sizes | None) -> Triple | None:
        """Returns the cluster to launch with, or None for lone blocks."""
        sizes = None if cluster is None else dimensions("cluster", cluster, CLUSTER_LIMITS)
        if (capability := self.device.compute_capability) < (9, 0):
            if sizes in (None, (1, 1, 1)):
                return None
            raise ArgumentError(f"clusters need compute capability 9.0, but {self.device.name} has {capability}")
        if (required := self.required_cluster) is not None and sizes not in (None, required):
            raise ArgumentError(f"cluster is {sizes}, but {self.name} requires {required}")
        sizes = sizes or required
        if sizes is None and self.cluster_size_must_be_set:
            raise ArgumentError(f"{self.name} must be launched with cluster=")
        if sizes is not None and math.prod(sizes) > _PORTABLE_CLUSTER and not self.non_portable_cluster_allowed:
            raise ArgumentError(
                f"cluster is {sizes}, which is more than {_PORTABLE_CLUSTER} blocks; "
                "set non_portable_cluster_allowed = True to try it"
            )
        return sizes

    def _config(self, grid: Triple, block: Sizes, cluster: Triple | None, shared_bytes: int) -> Any:
        threads = dimensions("block", block, _BLOCK_LIMITS)
        if math.prod(threads) > (limit := self.max_threads_per_block):
            raise ArgumentError(f"block has {math.prod(threads)} threads, but {self.name} allows at most {limit}")
        if cluster is not None and any(blocks % size for blocks, size in zip(grid, cluster, strict=True)):
            raise ArgumentError(f"grid is {grid}, which is not a whole number of clusters of {cluster}")
        self.reserve_shared(shared_bytes)

        cuda = api.cuda()
        config = cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = threads
        config.sharedMemBytes = shared_bytes
        if cluster is not None:
            attribute = cuda.CUlaunchAttribute()
            attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            shape = attribute.value.clusterDim
            shape.x, shape.y, shape.z = cluster
            config.attrs, config.numAttrs = [attribute], 1
        return config
