"""A loaded kernel: its attributes, how many of its blocks fit, and its launch on Python values."""

import ctypes
import math
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.base.checks import dimensions, integer
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.driver import api, pointers
from tilewright.driver.device import Device, activated
from tilewright.driver.errors import INVALID_VALUE, raise_for
from tilewright.driver.graph import keep_if_captured
from tilewright.driver.resource import Resource
from tilewright.driver.stream import handle_on

_CLUSTER_LIMITS = (16, 16, 16)

_CLUSTER_AXES = ("REQUIRED_CLUSTER_WIDTH", "REQUIRED_CLUSTER_HEIGHT", "REQUIRED_CLUSTER_DEPTH")
_POLICIES = ("default", "spread", "load_balancing")

# This lock stops a thread that reserves little from undoing the larger limit that another has just set.
_reserving = threading.Lock()
Sizes = int | Sequence[int]
Triple = tuple[int, int, int]

MAX_GRID = (2**31 - 1, 65535, 65535)
_BLOCK_LIMITS = (1024, 1024, 64)
_PORTABLE_CLUSTER = 8
_FLOATS = {4: "<f", 8: "<d"}
_BY_VALUE = (bytes, ctypes._SimpleCData, ctypes.Structure, ctypes.Union, ctypes.Array)


def _read_only(name: str, convert: Callable[[int], object] = int) -> Any:
    """Returns the property for a `CUfunction_attribute`, given the rest of its name."""
    return property(lambda function: convert(function._get(name)))


def _version(number: int) -> tuple[int, int]:
    return divmod(number, 10)


class Function:
    """A kernel of a `Module`, from `Module.function`. Grids, blocks and clusters are in CUDA's (x, y, z) order.

    It keeps its module alive, and has a property for every `CUfunction_attribute` of cuda.h.
    """

    __slots__ = ("_handle", "_parameter_sizes", "device", "module", "name")
    _parameter_sizes: tuple[int, ...]

    registers: int = _read_only("NUM_REGS")  # These are per thread.
    static_shared_bytes: int = _read_only("SHARED_SIZE_BYTES")
    local_bytes: int = _read_only("LOCAL_SIZE_BYTES")  # These are a thread's stack and spills.
    constant_bytes: int = _read_only("CONST_SIZE_BYTES")
    max_threads_per_block: int = _read_only("MAX_THREADS_PER_BLOCK")
    ptx_version: tuple[int, int] = _read_only("PTX_VERSION", _version)  # This is the virtual architecture.
    binary_version: tuple[int, int] = _read_only("BINARY_VERSION", _version)  # This is the real architecture.
    cache_mode_ca: bool = _read_only("CACHE_MODE_CA", bool)  # It was compiled with `-Xptxas --dlcm=ca`.
    cluster_size_must_be_set: bool = _read_only("CLUSTER_SIZE_MUST_BE_SET", bool)

    def __init__(self, module: Resource, name: str, handle: int) -> None:
        self.module, self.device, self.name, self._handle = module, module.device, name, handle

    @property
    def handle(self) -> int:
        """The CUkernel, as an integer."""
        if self.module.is_closed:
            raise ArgumentError(f"the module of {self.name} has been closed")
        return self._handle

    @property
    def max_dynamic_shared_bytes(self) -> int:
        """The most dynamic shared memory that a launch may ask for."""
        return self._get("MAX_DYNAMIC_SHARED_SIZE_BYTES")

    @max_dynamic_shared_bytes.setter
    def max_dynamic_shared_bytes(self, nbytes: int) -> None:
        nbytes = integer("max_dynamic_shared_bytes", nbytes, 0)
        static, limit = self.static_shared_bytes, self.device.shared_memory_per_block
        if static + nbytes > limit:
            raise ArgumentError(
                f"{self.name} asks for {nbytes} bytes of dynamic shared memory on top of {static} static, "
                f"but a block on {self.device.name} can have {limit} in all"
            )
        self._set("MAX_DYNAMIC_SHARED_SIZE_BYTES", nbytes)

    def reserve_shared(self, nbytes: int) -> None:
        """Raises `max_dynamic_shared_bytes` to `nbytes`, if it is lower."""
        nbytes = integer("shared_bytes", nbytes, 0)
        if nbytes:
            with _reserving:
                if nbytes > self.max_dynamic_shared_bytes:
                    self.max_dynamic_shared_bytes = nbytes

    @property
    def shared_carveout(self) -> int:
        """The percentage of the L1 cache's storage wanted as shared memory. -1 leaves it to the driver."""
        return self._get("PREFERRED_SHARED_MEMORY_CARVEOUT")

    @shared_carveout.setter
    def shared_carveout(self, percent: int) -> None:
        self._set("PREFERRED_SHARED_MEMORY_CARVEOUT", integer("shared_carveout", percent, -1, 100))

    @property
    def required_cluster(self) -> tuple[int, int, int] | None:
        """The cluster that every launch must use, if there is one. One fixed by the source cannot be set."""
        x, y, z = _CLUSTER_AXES
        return (width, self._get(y), self._get(z)) if (width := self._get(x)) else None

    @required_cluster.setter
    def required_cluster(self, cluster: int | Sequence[int] | None) -> None:
        sizes = (0, 0, 0) if cluster is None else dimensions("required_cluster", cluster, _CLUSTER_LIMITS)
        for axis, size in zip(_CLUSTER_AXES, sizes, strict=True):
            self._set(axis, size)

    @property
    def non_portable_cluster_allowed(self) -> bool:
        """Whether a cluster may have more than 8 blocks."""
        return bool(self._get("NON_PORTABLE_CLUSTER_SIZE_ALLOWED"))

    @non_portable_cluster_allowed.setter
    def non_portable_cluster_allowed(self, allowed: bool) -> None:
        self._set("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", integer("non_portable_cluster_allowed", allowed, 0, 1))

    @property
    def cluster_scheduling_policy(self) -> str:
        """How a cluster's blocks are placed: "default", "spread" or "load_balancing"."""
        return _POLICIES[self._get("CLUSTER_SCHEDULING_POLICY_PREFERENCE")]

    @cluster_scheduling_policy.setter
    def cluster_scheduling_policy(self, policy: str) -> None:
        if policy not in _POLICIES:
            raise ArgumentError(
                f"cluster_scheduling_policy is {policy!r}; it must be one of {', '.join(map(repr, _POLICIES))}"
            )
        self._set("CLUSTER_SCHEDULING_POLICY_PREFERENCE", _POLICIES.index(policy))

    def _get(self, name: str) -> int:
        return int(api.call("cuKernelGetAttribute", _attribute(name), self.handle, self.device.handle))

    def _set(self, name: str, value: int) -> None:
        api.call("cuKernelSetAttribute", _attribute(name), int(value), self.handle, self.device.handle)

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
            _pack(f"argument {index} of {self.name}", value, size, device)
            for index, (value, size) in enumerate(zip(arguments, sizes, strict=True))
        ]
        handle = handle_on(device, stream)
        config = self._config(dimensions("grid", grid, MAX_GRID), block, self._cluster(cluster), shared_bytes)
        config.hStream = handle
        addresses = (ctypes.c_char_p * len(packed))(*(data for data, _ in packed))
        device.call("cuLaunchKernelEx", config, self.handle, ctypes.addressof(addresses) if packed else 0, 0)
        keep_if_captured(device, handle, self.module, *(owner for _, owner in packed))

    def max_active_blocks(self, block: Sizes, shared_bytes: int = 0) -> int:
        """Returns how many blocks one multiprocessor can hold at once."""
        threads = math.prod(dimensions("block", block, _BLOCK_LIMITS))
        self.reserve_shared(shared_bytes)
        query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
        return int(self.device.call(query, self.handle, threads, shared_bytes))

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
        sizes = None if cluster is None else dimensions("cluster", cluster, _CLUSTER_LIMITS)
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


def _attribute(name: str) -> object:
    return getattr(api.cuda().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")


def _pack(name: str, value: Any, size: int, device: Device) -> tuple[bytes, object]:
    """Returns `value` packed for a parameter of `size` bytes, and the object that must outlive those bytes.

    A type of a higher layer takes part by giving that pair from `_kernel_argument(name, device)`.
    """
    owner: Any = value
    if hasattr(value, "_kernel_argument"):
        data, owner = value._kernel_argument(name, device)
    elif isinstance(value, getattr(sys.modules.get("numpy"), "generic", ())):  # a float64 is also a float
        data = owner.tobytes()
    elif isinstance(value, int):
        data = _pack_integer(name, value, size)
    elif isinstance(value, float):
        data = _pack_float(name, value, size)
    elif isinstance(value, _BY_VALUE):
        data = bytes(value)
    else:
        address = 0 if value is None else _address_of(name, value)
        if address:
            pointers.require_reachable(name, pointers.locate(address), device.ordinal, device.context)
        data = address.to_bytes(8, "little")
    if len(data) != size:
        raise ArgumentTypeError(
            f"{name} ({type(value).__name__}) takes {len(data)} bytes, but the parameter has {size}"
        )
    return data, owner


def _pack_integer(name: str, value: int, size: int) -> bytes:
    if size > 16:
        raise ArgumentTypeError(f"{name} is an int, but the parameter has {size} bytes")
    try:
        return value.to_bytes(size, "little", signed=value < 0)
    except OverflowError:
        raise ArgumentError(f"{name} is {value}, which does not fit in the parameter's {size} bytes") from None


def _pack_float(name: str, value: float, size: int) -> bytes:
    if size not in _FLOATS:
        raise ArgumentTypeError(f"{name} is a float, but the parameter has {size} bytes; pass a typed NumPy scalar")
    try:
        return struct.pack(_FLOATS[size], value)
    except OverflowError:
        raise ArgumentError(f"{name} is {value}, which is too large for float32") from None


def _address_of(name: str, array: Any) -> int:
    # PyTorch comes first, because its CUDA array interface refuses FP8 and tensors that need a gradient.
    if hasattr(array, "data_ptr"):
        return int(array.data_ptr())
    for protocol in ("__cuda_array_interface__", "__array_interface__"):
        if (interface := getattr(array, protocol, None)) is not None:
            return int(interface["data"][0])
    raise ArgumentTypeError(
        f"{name} is a {type(array).__name__}; a kernel takes arrays, buffers, tensor maps, numbers, None, "
        "and NumPy scalars, ctypes values or bytes by value"
    )
