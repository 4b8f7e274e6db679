"""A kernel compiled for one class of arguments, and the launch plans made from it."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright import driver
from tilewright.arrays import dtypes
from tilewright.arrays.view import Device, View
from tilewright.base.errors import ArgumentError, CompileError
from tilewright.lang.parameters import Layout, Spec
from tilewright.lang.tracing import Shape, trace_kernel
from tilewright.runtime import cache, loading
from tilewright.runtime.specs import Mapped, Scalar
from tilewright.targets.cpu import CPU
from tilewright.targets.cuda import cuda_target
from tilewright.targets.target import Target
from tilewright.tma.encode import encode

MAX_PARAMETER_BYTES = 4096
MAX_GRID = (2**31 - 1, 65535, 65535)

# The structures of csrc/plan.h.
_LAUNCH = struct.Struct("<QQ10I")
_COUNT_AND_GRID = struct.Struct("<4I")
_PATCH = struct.Struct("<IIQQ")
_CUDA, _HOST = 1, 2
_POINTER, _TENSOR_MAP = 0, 1
_SCALAR_PATCHES = {dtypes.bool_: 2, dtypes.int64: 3, dtypes.float64: 4}


class Plan(NamedTuple):
    """A launch in the native launcher's form, and the positions of the call's values that it writes."""

    encoded: bytes = b""
    written: tuple[int, ...] = ()


@functools.cache
def target_of(device: Device) -> Target:
    """The target that runs kernels on `device`."""
    return cuda_target(driver.Device(device.ordinal).compute_capability) if device.kind == "cuda" else CPU


class CompiledKernel:
    """Traces `function`, and finds its binary in the cache or compiles it. Needs no GPU until it is loaded."""

    def __init__(
        self,
        function: Callable[..., None],
        specs: Sequence[Spec],
        names: Sequence[str],
        block: Shape,
        cluster: Shape,
        target: Target,
    ) -> None:
        layout = Layout(specs, names)
        self._parameters, self._offsets = struct.Struct(layout.format), layout.offsets
        if self._parameters.size > MAX_PARAMETER_BYTES:
            raise CompileError(f"the arguments take {self._parameters.size} bytes; the limit is {MAX_PARAMETER_BYTES}")
        program = trace_kernel(function, layout, block, cluster)
        self.block, self.cluster, self.shared_bytes = block, cluster, program.shared_bytes
        self.written = [i for i, x in enumerate(layout.arguments) if getattr(getattr(x, "_memory", 0), "written", 0)]
        self.source = target.emit(program)
        self.digest = cache.digest_of(self.source, target)
        self.binary = cache.binary_for(self.source, target, self.digest, program.name)
        self._starts_early = program.starts_early
        # Each local takes more bytes of source than of stack. The odd 64 bytes keep stacks apart in the caches.
        stack_bytes = (65536 + 2 * program.register_bytes + 4 * len(self.source.text)) // 4096 * 4096 + 64
        self._stack_bytes = stack_bytes if self.source.synchronises else 0
        self._launches: dict[Device, bytes] = {}
        self._resident: dict[Device, int] = {}

    def function_on(self, device: Device) -> driver.Function:
        """The kernel loaded on a GPU, with room for its shared memory."""
        function = loading.load_on_gpu(self.binary, self.source.entry, self.digest, driver.Device(device.ordinal))
        function.reserve_shared(self.shared_bytes)
        return function

    def resident_clusters(self, device: Device) -> int:
        """How many clusters a GPU runs at once."""
        if (count := self._resident.get(device)) is None:
            count = self.function_on(device).max_active_clusters(self.block, self.cluster, self.shared_bytes)
            count = self._resident[device] = max(count, 1)
        return count

    def plan(self, arguments: Sequence[Any], grid: Shape, device: Device) -> Plan:
        """The launch on these arguments, which must be of the classes compiled for."""
        if 0 in grid:
            return Plan()
        if grid[0] > MAX_GRID[0] or grid[1] > MAX_GRID[1] or grid[2] > MAX_GRID[2]:
            raise ArgumentError(f"the grid {grid} is beyond the limit of {MAX_GRID}")
        fields: list[Any] = []
        patches, slots = [], []
        for argument, offset in zip(arguments, self._offsets, strict=True):
            kind, slot = type(argument), -1
            if kind is View:
                slot = argument.slot
                fields += (argument.address, *argument.shape, *argument.strides)
                patches.append(_PATCH.pack(_POINTER, offset, slot, argument.address))
            elif kind is Mapped:
                view = argument.view
                slot = view.slot
                fields += (encode(argument.spec, view), *view.shape)
                patches.append(_PATCH.pack(_TENSOR_MAP, offset, slot, view.address))
            elif kind is Scalar:
                fields.append(argument.value)
                patches.append(_PATCH.pack(_SCALAR_PATCHES[argument.dtype], offset, argument.slot, 0))
            slots.append(slot)
        launch = self._launches.get(device) or self._load(device)
        encoded = b"".join(
            (launch, _COUNT_AND_GRID.pack(len(patches), *grid), *patches, self._parameters.pack(*fields))
        )
        return Plan(encoded, tuple([slots[position] for position in self.written]))

    def _load(self, device: Device) -> bytes:
        if device.kind == "cuda":
            where = self.function_on(device).handle, driver.Device(device.ordinal).context, _CUDA
        else:
            where = loading.load_on_host(self.binary, self.source.entry, self.digest), 0, _HOST
        launch = _LAUNCH.pack(
            *where, *self.block, *self.cluster, self.shared_bytes, self._stack_bytes, self._starts_early
        )
        self._launches[device] = launch
        return launch
