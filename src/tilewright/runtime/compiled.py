"""A kernel compiled for one class of arguments, and the launch plans made from it."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright import driver
from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType
from tilewright.arrays.view import Device, View
from tilewright.base.errors import ArgumentError, CompileError
from tilewright.lang.parameters import Fixed, Layout, Spec
from tilewright.lang.tracing import Shape, trace_kernel
from tilewright.runtime import cache, loading, simulation
from tilewright.targets.cpu import CPU
from tilewright.targets.cuda import cuda_target
from tilewright.targets.simulator import SIMULATOR
from tilewright.targets.target import Target
from tilewright.tma.encode import encoder_for
from tilewright.tma.simulated import encode_simulated
from tilewright.tma.spec import MapSpec

MAX_PARAMETER_BYTES = 4096
MAX_GRID = (2**31 - 1, 65535, 65535)

# The structures of csrc/plan.h.
_LAUNCH = struct.Struct("<QQ10I")
_COUNT_AND_GRID = struct.Struct("<4I")
_PATCH = struct.Struct("<IIQQ")
_CUDA, _HOST, _SIMULATOR = 1, 2, 3
_POINTER, _TENSOR_MAP = 0, 1
_SCALAR_PATCHES = {dtypes.bool_: 2, dtypes.int64: 3, dtypes.float64: 4}


class Plan(NamedTuple):
    """A launch in the native launcher's form, and the positions of the call's values that it writes."""

    encoded: bytes = b""
    written: Sequence[int] = ()


Encoder = Callable[[View], bytes]


class _Field(NamedTuple):
    """A run-time argument's place among the arguments and in the parameters, and how the launcher patches it."""

    position: int
    offset: int
    patch: int
    encode: Encoder | None


def _patching(spec: Spec, simulated: bool) -> tuple[int, Encoder | None]:
    if isinstance(spec, MapSpec):
        # A simulated map starts with its address.
        return (_POINTER, functools.partial(encode_simulated, spec)) if simulated else (_TENSOR_MAP, encoder_for(spec))
    return _SCALAR_PATCHES[spec] if isinstance(spec, DType) else _POINTER, None


@functools.cache
def target_of(device: Device) -> Target:
    """The target that runs kernels on `device`."""
    if device.kind == "cuda":
        return cuda_target(driver.Device(device.ordinal).compute_capability)
    return SIMULATOR if device.kind == simulation.SIMULATED else CPU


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
        self._parameters = struct.Struct(layout.format)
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
        self._fields = [
            _Field(position, offset, *_patching(spec, target is SIMULATOR))
            for position, (spec, offset) in enumerate(zip(specs, layout.offsets, strict=True))
            if not isinstance(spec, Fixed)
        ]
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
        encoded = [self._launches.get(device) or self._load(device), _COUNT_AND_GRID.pack(len(self._fields), *grid)]
        numbers: list[Any] = []
        for position, offset, patch, encode in self._fields:
            x = arguments[position]
            if encode is not None:
                x = x.view
                numbers.append(encode(x))
                numbers += x.shape
            elif patch == _POINTER:
                numbers += (x.address, *x.shape, *x.strides)
            else:
                numbers.append(x.value)
            encoded.append(_PATCH.pack(patch, offset, x.slot, x.address))
        encoded.append(self._parameters.pack(*numbers))
        return Plan(b"".join(encoded), [arguments[position].slot for position in self.written])

    def _load(self, device: Device) -> bytes:
        shapes = *self.block, *self.cluster, self.shared_bytes, self._stack_bytes, self._starts_early
        if device.kind == "cuda":
            where = self.function_on(device).handle, driver.Device(device.ordinal).context, _CUDA
        else:
            where = loading.load_on_host(self.binary, self.source.entry, self.digest), 0, _HOST
        if device.kind == simulation.SIMULATED and (running := simulation.active.get()):
            return _LAUNCH.pack(where[0], running.seeds.getrandbits(32), _SIMULATOR, *shapes)  # a new seed each time
        launch = self._launches[device] = _LAUNCH.pack(*where, *shapes)
        return launch
