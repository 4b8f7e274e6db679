"""What kernels in CUDA C++ and in Triton share: a cubin with separate parameters, its PTX, and its launch plan."""

import ctypes
import hashlib
import json
import math
import re
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

from tilewright import driver
from tilewright.arrays import dtypes
from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentError
from tilewright.catalog.artifact import COMPILE_AGAIN, Artifact, ArtifactError, outside_class
from tilewright.catalog.kernel import A
from tilewright.catalog.providers.declared import DeclaredKernel
from tilewright.catalog.providers.parameters import (
    ARRAY,
    CONSTANT,
    MAP,
    NUMBER,
    Parameter,
    first_misfit,
    flattened,
    normalized,
)
from tilewright.lang.tracing import Shape
from tilewright.runtime import cache, plans
from tilewright.runtime.call import Call, Scratch
from tilewright.runtime.compiled import load_on_gpu
from tilewright.runtime.plans import Plan
from tilewright.runtime.shapes import check_whole_clusters
from tilewright.runtime.specs import Scalar, any_wide
from tilewright.targets.target import Binary, Target
from tilewright.tma.encode import MAP_BYTES, encoder_for

_NULL = bytes(8)
Built = tuple[Binary, dict[str, Any]]  # This is a binary, and facts about it that suit JSON.

_PARAMETER = re.compile(r"\.param\s+(?:\.align\s+\d+\s+)?\.[a-z](\d+)[^,\[]*(?:\[(\d+)\])?")


class Interface(NamedTuple):
    """All that a launch must know beside the binary."""

    entry: str
    parameters: Sequence[Parameter]
    block: Shape
    cluster: Shape
    shared_bytes: int
    pdl: bool = False  # The kernel uses programmatic dependent launch.
    narrow: bool = False  # Some integers were given 32 bits because the arrays were small.
    grid_in_clusters: bool = False
    scratch_bytes: Sequence[int] = ()  # Each block has so many behind each hidden pointer after the parameters.

    def misfit(self, arguments: Sequence[Any]) -> str | None:
        """Why the flattened `arguments` cannot be passed, or None."""
        return first_misfit(self.parameters, arguments, self.narrow)

    def sizes(self) -> list[int]:
        """The bytes of each parameter of the binary."""
        passed = [x for x in self.parameters if x.kind != CONSTANT]
        sizes = [
            dtypes.BY_NAME[x.type].itemsize if x.kind == NUMBER else MAP_BYTES if x.kind == MAP else 8 for x in passed
        ]
        return sizes + [8] * len(self.scratch_bytes)


class Cubin:
    """Loads itself once on each device."""

    def __init__(self, image: bytes, interface: Interface) -> None:
        sizes = interface.sizes()
        if len(sizes) > plans.MAX_PARAMETERS or _offsets([*sizes, 1])[-1] > plans.MAX_PARAMETER_BYTES:
            limits = f"{plans.MAX_PARAMETERS} parameters and {plans.MAX_PARAMETER_BYTES} bytes"
            raise ArgumentError(f"{interface.entry} has too many parameters; the limits are {limits}")
        self.image, self.interface, self.misfit, self._offsets = image, interface, interface.misfit, _offsets(sizes)
        self._loaded: dict[int, tuple[driver.Function, bytes]] = {}

    def artifact(self) -> Artifact:
        stored = self.interface._asdict() | {"parameters": list(map(tuple, self.interface.parameters))}
        stored["starts_early"] = stored.pop("pdl")  # The format has its own name for this.
        artifact = Artifact(self.image, {"interface": stored})
        artifact.live_form = self
        return artifact

    @staticmethod
    def restored(artifact: Artifact) -> "Cubin":
        from tilewright.catalog import schema

        try:
            x = schema.CubinDetails.read(artifact.details).interface
            return Cubin(artifact.payload, Interface(**x.fields(parameters=[Parameter(*p) for p in x.parameters])))
        except (KeyError, ValueError) as error:
            raise ArtifactError(
                f"{artifact} is not from CUDA C++ or Triton, or is newer than this Tilewright ({error}); "
                f"{COMPILE_AGAIN}"
            ) from None

    def plan(self, arguments: Sequence[Any], grid: Shape, persistent: bool, call: Call) -> Plan:
        """The launch on arguments that fit."""
        interface = self.interface
        cluster = interface.cluster
        if interface.grid_in_clusters:
            grid = grid[0] * cluster[0], grid[1] * cluster[1], grid[2] * cluster[2]
        check_whole_clusters(grid, cluster)
        function, header = self._loaded.get(call.device.ordinal) or self._load(call.device.ordinal)
        if persistent:
            if math.prod(cluster) > 1:
                resident = function.max_active_clusters(interface.block, cluster, interface.shared_bytes)
            else:
                resident = function.max_active_blocks(interface.block, interface.shared_bytes)
                resident *= function.device.multiprocessors
            grid = min(grid[0], max(resident, 1) * cluster[0]), grid[1], grid[2]

        passed = [(p, x) for p, x in zip(interface.parameters, arguments, strict=True) if p.kind != CONSTANT]
        if any(interface.scratch_bytes) and call.is_on_another_stream():
            raise ArgumentError(f"{interface.entry} needs scratch memory, so it runs only on the current stream")
        for nbytes in interface.scratch_bytes:
            scratch = call.append(Scratch((nbytes * math.prod(grid),), dtypes.uint8)) if nbytes else None
            passed.append((Parameter("scratch", ARRAY), scratch))
        data, patches, reusable = b"", [], not any(interface.scratch_bytes)
        for offset, (parameter, x) in zip(self._offsets, passed, strict=True):
            field, patch, source = _field(parameter, x)
            data = data.ljust(offset, b"\0") + field
            if source is not None and source.slot >= 0:
                if patch is None:
                    reusable = False
                else:
                    patches.append(plans.PATCH.pack(patch, offset, source.slot, source.address))
        tail = plans.launch_tail(len(passed), len(patches), grid)
        offsets = struct.pack(f"<{len(passed)}I", *self._offsets)
        return Plan(b"".join([header, tail, *patches, offsets, data]), (), reusable)

    def _load(self, ordinal: int) -> tuple[driver.Function, bytes]:
        entry, _, block, cluster, shared_bytes, pdl, *_ = self.interface
        device, digest = driver.Device(ordinal), hashlib.sha256(self.image + entry.encode()).hexdigest()
        function = load_on_gpu(self.image, entry, digest, device)
        if (threads := math.prod(block)) > function.max_threads_per_block:
            raise ArgumentError(f"block has {threads} threads, and {entry} allows {function.max_threads_per_block}")
        function.reserve_shared(shared_bytes)
        header = plans.launch_header(function.handle, device.context, plans.CUDA, block, cluster, shared_bytes, pdl=pdl)
        return self._loaded.setdefault(ordinal, (function, header))


def _offsets(sizes: Sequence[int]) -> list[int]:
    offsets, end = [], 0
    for size in sizes:
        offsets.append(math.ceil(end / size) * size)
        end = offsets[-1] + size
    return offsets


def _field(parameter: Parameter, x: Any) -> tuple[bytes, int | None, Any]:
    """A parameter's bytes, the kind of patch that renews them if there is one, and what they are renewed from."""
    if x is None:
        return _NULL, None, None
    if parameter.kind == ARRAY:
        return x.address.to_bytes(8, "little"), plans.POINTER, x
    if parameter.kind == MAP:
        return encoder_for(x.spec)(x.view), plans.TENSOR_MAP, x.view
    dtype = dtypes.BY_NAME[parameter.type]
    return _bytes(x, dtype), plans.SCALAR_PATCHES.get(dtype) if _always_fits(x, dtype) else None, x


def _bytes(x: Scalar, dtype: dtypes.DType) -> bytes:
    if dtype.is_float:
        return bytes((ctypes.c_float if dtype is dtypes.float32 else ctypes.c_double)(x.value))
    return int(x.value).to_bytes(dtype.itemsize, "little", signed=dtype.kind == "int")


def _always_fits(x: Scalar, dtype: dtypes.DType) -> bool:
    """A patch checks no range and turns no integer into a float, so other numbers are planned at every call."""
    return dtype.is_float == x.dtype.is_float and (x.dtype is not dtypes.int64 or dtype is dtypes.int64)


class ExternalKernel(DeclaredKernel[A]):
    """An artifact's live form has `misfit` and `plan`, as a `Cubin` does."""

    def _plan(self, args: A, call: Call, artifact: Artifact | None, workspace: View | None) -> Plan:
        launch = self._launch_of(args, workspace)
        if 0 in launch.grid:
            return Plan()
        arguments = list(flattened(normalized(launch.arguments)))
        if artifact is None:
            program = self._specialized(args, arguments)
        elif reason := (program := self._program(artifact, args, arguments)).misfit(arguments):
            raise outside_class(reason)
        plan: Plan = program.plan(arguments, launch.grid, launch.persistent, call)
        return plan._replace(written=args.output_slots)

    def _specialized(self, args: A, arguments: Sequence[Any]) -> Any:
        """Only a compiled kernel knows what it has assumed, so the reason why one does not fit leads to the next."""
        types = tuple([getattr(x, "dtype", None) for x in arguments])
        key: tuple[Hashable, ...] = args.kind, types, any_wide(arguments)
        while reason := (program := self._program(self._compiled(args, key), args, arguments)).misfit(arguments):
            if reason in key:
                self._refuse(reason)
            key += (reason,)
        return program

    def _program(self, artifact: Artifact, args: A, arguments: Sequence[Any]) -> Any:
        if artifact.live_form is None:
            artifact.live_form = Cubin.restored(artifact)
        return artifact.live_form

    def _is_workspace(self, args: A, view: View) -> bool:
        """Whether an argument of `_launch_to_compile` starts at the workspace."""
        return view.address == args.stand_in_workspace(0).address

    def _refuse(self, reason: str) -> NoReturn:
        raise ArgumentError(f"the launch of {self.metadata.name} does not suit its function: {reason}")


def cached(name: str, text: str, target: Target, toolchain: str, build: Callable[[], Built]) -> Built:
    """What `build` gives, from the disk cache if it is there. `text` and `toolchain` must decide it."""

    def with_facts_in_log() -> Binary:
        binary, facts = build()
        return Binary(binary.image, f"{binary.log}\n{json.dumps(facts)}")

    binary = cache.binary_for(cache.digest_of(text, target.name, toolchain), with_facts_in_log, name, target.name)
    return binary, json.loads(binary.log.rpartition("\n")[2])


class Entry(NamedTuple):
    """`sizes` are the parameters' bytes. `most_threads` is 0 where the kernel sets no limit."""

    sizes: list[int]
    cluster: list[int]
    most_threads: int


def entry_of(ptx: str, name: str) -> Entry | None:
    """Reads what the PTX declares about the kernel called `name`, if there is one."""
    if not (found := re.search(rf"\.entry\s+{re.escape(name)}\s*\(([^)]*)\)([^{{;]*)\{{", ptx)):
        return None
    sizes = [math.ceil(int(bits) / 8) * int(count or 1) for bits, count in _PARAMETER.findall(found[1])]
    threads = _directive(found[2], "maxntid") or _directive(found[2], "reqntid") or [0]
    return Entry(sizes, [*_directive(found[2], "reqnctapercluster"), 1, 1, 1][:3], math.prod(threads))


def _directive(text: str, name: str) -> list[int]:
    found = re.search(rf"\.{name}\s+([\d, ]+)", text)
    return list(map(int, found[1].split(","))) if found else []
