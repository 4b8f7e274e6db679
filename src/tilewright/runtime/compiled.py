"""A kernel compiled for one class of arguments: its code in this process, and the launch plans made from it."""

import contextlib
import ctypes
import functools
import gc
import struct
import weakref
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

from tilewright import driver
from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType
from tilewright.arrays.view import Device, View
from tilewright.base.errors import CompileError
from tilewright.base.scratch import temporary_folder
from tilewright.lang.hopper.copies import TensorMap
from tilewright.lang.parameters import Fixed, Layout, Spec
from tilewright.lang.tensor import Tensor
from tilewright.lang.tracing import Shape, trace_kernel
from tilewright.runtime import cache, outlines, plans, simulation
from tilewright.runtime.builds import Build, is_only_compiling
from tilewright.runtime.outlines import Outline as Outline
from tilewright.runtime.plans import Plan
from tilewright.runtime.specs import EITHER_WAY
from tilewright.targets.cpu import CPU
from tilewright.targets.cuda import cuda_target
from tilewright.targets.simulator import SIMULATOR
from tilewright.targets.target import Binary, Source, Target
from tilewright.tma.encode import encoder_for
from tilewright.tma.simulated import encode_simulated
from tilewright.tma.spec import MapSpec

Encoder = Callable[[View], bytes]


class HostCode:
    """A shared object that is unloaded with its last reference. Whatever keeps `address` must keep the object too."""

    def __init__(self, image: bytes, entry: str, digest: str) -> None:
        # The copy is private, so that nothing done to the cache can change running code.
        with temporary_folder() as folder:
            (path := folder / f"tilewright-{digest[:16]}.so").write_bytes(image)
            library = ctypes.CDLL(str(path))
        self.address = ctypes.cast(library[entry], ctypes.c_void_p).value or 0
        weakref.finalize(self, _dlclose, ctypes.c_void_p(library._handle)).atexit = False


_dlclose = ctypes.CDLL(None).dlclose
_on_gpus: dict[tuple[str, int], driver.Function] = {}
_on_host: weakref.WeakValueDictionary[str, HostCode] = weakref.WeakValueDictionary()


def load_on_gpu(image: bytes, entry: str, digest: str, device: driver.Device) -> driver.Function:
    """Returns the kernel's function on `device`. It is never unloaded, because a captured graph may still launch it."""
    key = digest, device.ordinal
    return _on_gpus.get(key) or _on_gpus.setdefault(key, driver.Module(image, device).function(entry))


def digests_by_function() -> dict[int, str]:
    """Returns the digest of each loaded kernel, by the handle or address that a plan holds for it."""
    on_gpus = {function.handle: digest for (digest, _), function in _on_gpus.copy().items()}
    return on_gpus | {code.address: digest for digest, code in _on_host.copy().items()}


class _Field(NamedTuple):
    """A run-time argument's place among the arguments and in the parameters, and how the launcher patches it."""

    position: int
    offset: int
    patch: int
    encode: Encoder | None


def _encoder(spec: MapSpec, simulated: bool) -> Encoder:
    return functools.partial(encode_simulated, spec) if simulated else encoder_for(spec)


def _patching(spec: Spec, simulated: bool) -> tuple[int, Encoder | None]:
    if isinstance(spec, MapSpec):
        # A simulated map starts with its address.
        return plans.POINTER if simulated else plans.TENSOR_MAP, _encoder(spec, simulated)
    return plans.SCALAR_PATCHES[spec] if isinstance(spec, DType) else plans.POINTER, None


@functools.cache
def target_of(device: Device) -> Target:
    """Returns the target that runs kernels on `device`."""
    if device.kind == "cuda":
        return cuda_target(driver.Device(device.ordinal).compute_capability)
    return SIMULATOR if device.kind == simulation.SIMULATED else CPU


class Variant(NamedTuple):
    """A kernel's function, with the classes and names of its arguments and all else that it is compiled for."""

    function: Callable[..., None]
    specs: Sequence[Spec]
    names: Sequence[str]
    block: Shape
    cluster: Shape
    target: Target


def compile_kernel(
    variant: Variant, known: "MutableMapping[Any, CompiledKernel] | None" = None, key: Any = None
) -> "CompiledKernel":
    """Finds the variant's binary among those `known` or in the cache, or else prepares its build. Needs no GPU.

    It traces the function, unless the cache has an outline for `key`, which must stand for all that the trace reads.
    """
    function, specs, *_, target = variant
    traced = functools.cache(functools.partial(_traced, variant))
    if (name := key and outlines.name_of(key, target)) and (recalled := outlines.recall(name)):
        return CompiledKernel(recalled[0], Build(recalled[1]), specs, False, lambda: traced()[1])
    outline, source = traced()
    known, identity = {} if known is None else known, (outline, *(None if isinstance(x, Fixed) else x for x in specs))
    if (compiled := known.get(identity)) is None:
        build = cache.build_for(outline.digest, functools.partial(target.build, source), function.__name__, target.name)
        compiled = known[identity] = CompiledKernel(outline, build, specs, target is SIMULATOR, lambda: source)
    if name:
        outlines.remember(name, outline)
    return compiled


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A trace makes so many objects that Python would search all of a program's for cycles, at 0.2 s each time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collections()
def _traced(variant: Variant) -> tuple[Outline, Source]:
    function, specs, names, block, cluster, target = variant
    layout = Layout(specs, names)
    if layout.nbytes > plans.MAX_PARAMETER_BYTES:
        raise CompileError(f"the arguments take {layout.nbytes} bytes; the limit is {plans.MAX_PARAMETER_BYTES}")
    program = trace_kernel(function, layout, block, cluster)
    written = tuple(i for i, x in enumerate(layout.arguments) if isinstance(x, Tensor | TensorMap) and x.memory.written)
    source = target.emit(program)
    digest = cache.digest_of(source.text, target.name, target.toolchain())
    # Each local takes more bytes of source than of stack. The odd 64 bytes keep stacks apart in the caches.
    stack = ((65536 + 2 * program.register_bytes + 4 * len(source.text)) // 4096 * 4096 + 64) * source.synchronizes
    return Outline(source.entry, digest, block, cluster, program.shared_bytes, stack, program.pdl, written), source


class CompiledKernel:
    """A binary, and the way to launch it. `specs` has None for each compile-time argument."""

    def __init__(
        self,
        outline: Outline,
        build: Build,
        specs: Sequence[Spec | None],
        simulated: bool,
        source: Callable[[], Source] | None = None,
    ) -> None:
        self.outline, self.build, self._source = outline, build, source
        self.specs = [None if isinstance(spec, Fixed) else spec for spec in specs]
        self.block, self.cluster, self.shared_bytes = outline.block, outline.cluster, outline.shared_bytes
        self.written = outline.written
        layout = Layout([spec or Fixed(None, None) for spec in self.specs], [""] * len(specs))
        self.wide = layout.index_dtype is dtypes.int64
        self._parameters = struct.Struct(layout.format)
        self._fields = [
            _Field(position, offset, *_patching(spec, simulated))
            for position, (spec, offset) in enumerate(zip(self.specs, layout.offsets, strict=True))
            if spec is not None
        ]
        self._maps: list[tuple[Any, ...]] = [()] * len(specs)
        self._launches: dict[Device, tuple[bytes, tuple[object, ...]]] = {}  # each header comes with its code
        self._resident: dict[Device, int] = {}

    @property
    def binary(self) -> Binary:
        """It waits for the compiler, if need be."""
        return self.build.result()

    @property
    def source(self) -> Source | None:
        """It traces the kernel, if the cache has spared that so far. A kernel that was loaded from a file has none."""
        return None if self._source is None else self._source()

    def function_on(self, device: Device) -> driver.Function:
        """Returns the kernel loaded on a GPU, with room for its shared memory."""
        function = load_on_gpu(
            self.binary.image, self.outline.entry, self.outline.digest, driver.Device(device.ordinal)
        )
        function.reserve_shared(self.shared_bytes)
        return function

    def resident_clusters(self, device: Device) -> int:
        """Returns how many clusters a GPU runs at once."""
        if (count := self._resident.get(device)) is None:
            if is_only_compiling():
                return 1
            count = self.function_on(device).max_active_clusters(self.block, self.cluster, self.shared_bytes)
            count = self._resident[device] = max(count, 1)
        return count

    def plan(self, arguments: Sequence[Any], grid: Shape, device: Device) -> Plan:
        """Returns the launch plan for these arguments, which must be of the classes compiled for."""
        if 0 in grid or is_only_compiling():
            return Plan()
        patches: list[bytes] = []
        numbers: list[Any] = []
        for position, offset, patch, encode in self._fields:
            x = arguments[position]
            if encode is not None:
                x, actual = x.view, x.actual
                # A weight's map is the same for every M.
                if (last := self._maps[position])[:4] != (key := (x.address, x.shape, x.strides, actual)):
                    encode = encode if actual is None else _encoder(actual, patch == plans.POINTER)
                    last = self._maps[position] = *key, encode(x)
                numbers.append(last[4])
                numbers += x.shape
            elif patch == plans.POINTER:
                numbers += (x.address, *x.shape, *x.strides)
            else:
                numbers.append(x.value)
            if x.slot >= 0:
                patches.append(plans.PATCH.pack(patch, offset, x.slot, x.address))
            elif x is EITHER_WAY:
                patches.append(plans.PATCH.pack(plans.DIRECTION, offset, 0, 0))
        header, code = self._launches.get(device) or self._load(device)
        encoded = b"".join(
            [header, plans.launch_tail(0, len(patches), grid), *patches, self._parameters.pack(*numbers)]
        )
        return Plan(encoded, [arguments[position].slot for position in self.written], True, code)

    def _load(self, device: Device) -> tuple[bytes, tuple[object, ...]]:
        entry, digest, block, cluster, shared_bytes, stack_bytes, pdl, _ = self.outline
        if device.kind == "cuda":
            code: Any = self.function_on(device)
            function, context, backend = code.handle, driver.Device(device.ordinal).context, plans.CUDA
        else:
            code = _on_host.get(digest) or _on_host.setdefault(digest, HostCode(self.binary.image, entry, digest))
            self._host_code = code  # Simulated launches share it.
            function, context, backend = code.address, 0, plans.HOST
        if device.kind == simulation.SIMULATED and (running := simulation.active.get()):
            # Each launch takes a new seed. A simulated device's ordinal counts its multiprocessors.
            context, backend = device.ordinal << 32 | running.seeds.getrandbits(32), plans.SIMULATED
        header = plans.launch_header(function, context, backend, block, cluster, shared_bytes, stack_bytes, pdl)
        return (header, (code,)) if backend == plans.SIMULATED else self._launches.setdefault(device, (header, (code,)))
