"""Kernels for the catalog that are written in Tilewright's language, and the form in which an artifact holds them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from tilewright.arrays.dtypes import DType, as_dtype
from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.catalog.arguments.base import Arguments
from tilewright.catalog.artifact import COMPILE_AGAIN, Artifact, ArtifactError, outside_class
from tilewright.catalog.kernel import A
from tilewright.catalog.providers.declared import DeclaredKernel, Launch
from tilewright.lang.keys import Watch, key_of
from tilewright.lang.parameters import ALIGNED, ANY, UNIT, VECTOR_BYTES, ZERO, Fixed, Spec, TensorSpec
from tilewright.runtime import builds
from tilewright.runtime.call import Call
from tilewright.runtime.compiled import CompiledKernel, Outline
from tilewright.runtime.kernel import KernelFunction
from tilewright.runtime.plans import Plan, in_sequence
from tilewright.runtime.shapes import as_shape, check_block, check_whole_clusters
from tilewright.runtime.specs import Mapped, Scalar, is_wide, key_of_spec, spec_of, tensor_spec, why_outside
from tilewright.targets.cpu import processor_features
from tilewright.targets.target import Binary
from tilewright.tma.descriptor import TensorMapDescriptor
from tilewright.tma.spec import MapSpec

if TYPE_CHECKING:
    from tilewright.catalog import schema

Step = tuple[KernelFunction, Any, Any]  # This is a launch's function, block and cluster.

_READY = frozenset((View, Mapped, Scalar, Fixed))
_STRIDES = ZERO, UNIT, ALIGNED, ANY  # A stride's class is stored as its position here.


class LanguageKernel(DeclaredKernel[A]):
    """A subclass's `compile` calls `build`, and its `launch` gives the arguments of the `@tw.kernel` function.

    The function is compiled for what the metadata promises of each operand, so one artifact serves every size.
    Python numbers among the arguments are run-time values, and any other object is compiled in.
    """

    def build(self, args: A, function: KernelFunction, *, block: Any, cluster: Any = 1) -> Artifact:
        """Compiles `function` for blocks of `block` threads."""
        return self._build(args, (function, block, cluster))

    def _build(self, args: A, *steps: Step) -> Artifact:
        """The artifact for a chain of launches, given the function, block and cluster of each."""
        target, chain, watches = self._target(args), [], []
        for (function, block, cluster), launch in zip(steps, _chain(self._launch_to_compile(args)), strict=True):
            if not isinstance(function, KernelFunction):
                raise ArgumentTypeError(f"function is {function!r}; it must be made by @tw.kernel")
            threads, blocks = as_shape(block, "block", 1), as_shape(cluster, "cluster", 1)
            check_block(threads, blocks)
            watches.append(watch := Watch(function.__wrapped__, *self._components(), *_objects_of(launch, args)))
            chain.append(
                function.specialized(self._specs(args, _ready(launch, args)), threads, blocks, target, watch.key)
            )
        artifact = ChainArtifact(chain, on_host=target.kind != "cuda")
        artifact.code_watches = tuple(filter(Watch.is_needed, watches))
        return artifact

    def is_ready(self, args: A) -> bool:
        wanted, held = (args.fixed_function.key, args.machine), self._artifacts.copy().items()
        chains = [artifact.live_form for key, artifact in held if key[1:] == wanted]
        return any(not any(compiled.build.is_running for compiled in chain) for chain in chains)

    def prepare(self, args: A) -> None:
        with builds.only_compiling():
            self._artifact_for(args, [_ready(launch, args) for launch in _chain(self._launch_to_compile(args))])

    def _components(self) -> tuple[Any, ...]:
        """The kernel's own parts that may hold a user's code."""
        return ()

    def _specs(self, args: A, arguments: Sequence[Any]) -> tuple[Spec, ...]:
        return tuple([self._spec(args, x) if type(x) is View else spec_of(x) for x in arguments])

    def _spec(self, args: A, view: View) -> TensorSpec:
        """The class of a view, with no more regularity than every size will have."""
        spec, vector = tensor_spec(view), VECTOR_BYTES // view.dtype.itemsize
        for name, attributes in self._attributes:
            if args.operands[name] is view:
                free = ANY if attributes.divisibility % vector else ALIGNED
                strides = tuple([UNIT if is_unit else free for is_unit in attributes.stride])
                return TensorSpec(view.dtype, strides, attributes.alignment >= VECTOR_BYTES, False, spec.wide)
        strides = tuple([ANY if kind == ALIGNED else kind for kind in spec.strides])
        return TensorSpec(view.dtype, strides, False, False, spec.wide)

    def _class_key(self, args: A, arguments: Sequence[Any]) -> Hashable:
        """What tells apart the artifacts for a launch's arguments."""
        return tuple(map(key_of_spec, self._specs(args, arguments)))

    def _plan(self, args: A, call: Call, artifact: Artifact | None, workspace: View | None) -> Plan:
        launch = self._launch_of(args, workspace)
        if launch.next_launch is None and artifact is None:
            arguments = _ready(launch, args)
            artifact = self._compiled(args, (self._class_key(args, arguments),))  # This is `_artifact_for`'s key.
            plan = _plan_one(artifact.live_form[0], launch, arguments, args, call)
        else:
            plan, artifact = self._plan_chain(args, call, artifact, _chain(launch))
        for slot in plan.written:
            if slot not in args.output_slots and (workspace is None or slot != workspace.slot):
                raise ArgumentError(f"the kernel {self.metadata.name} writes to {call.names[slot]}, which is an input")
        return plan._replace(watches=artifact.code_watches) if artifact.code_watches else plan

    def _plan_chain(
        self, args: A, call: Call, artifact: Artifact | None, launches: list[Launch]
    ) -> tuple[Plan, Artifact]:
        each = [_ready(launch, args) for launch in launches]
        artifact = self._artifact_for(args, each) if artifact is None else self._checked(artifact, args, each, call)
        plans = [_plan_one(*step, args, call) for step in zip(chain_of(artifact), launches, each, strict=True)]
        return in_sequence(plans), artifact

    def _artifact_for(self, args: A, each: list[Sequence[Any]]) -> Artifact:
        """The artifact that the kernel keeps for the arguments of each launch."""
        return self._compiled(args, tuple([self._class_key(args, arguments) for arguments in each]))

    def _checked(self, artifact: Artifact, args: A, each: list[Sequence[Any]], call: Call) -> Artifact:
        """The artifact to run when the caller has given one."""
        if artifact.is_stale() and self.compile(args).payload != artifact.payload:
            raise ArtifactError(f"what the kernel {self.metadata.name} refers to has changed; {COMPILE_AGAIN}")
        check_chain(artifact, each, call)
        return artifact


def _chain(launch: Launch) -> list[Launch]:
    return [launch] if launch.next_launch is None else [launch, *_chain(launch.next_launch)]


def _plan_one(compiled: CompiledKernel, launch: Launch, arguments: Sequence[Any], args: Arguments, call: Call) -> Plan:
    grid, cluster, device = launch.grid, compiled.cluster, call.device
    check_whole_clusters(grid, cluster)
    if launch.persistent:
        resident = compiled.resident_clusters(device) if device.kind == "cuda" else args.machine.units // cluster[0]
        # The waves are made even, since a short last wave would run alone.
        clusters = grid[0] // cluster[0]
        waves = math.ceil(clusters / (resident or 1)) or 1
        grid = math.ceil(clusters / waves) * cluster[0], grid[1], grid[2]
    return compiled.plan(arguments, grid, device)


def _objects_of(launch: Launch, args: Arguments) -> list[Any]:
    """The arguments of a user's launch that are compiled in, but for the function of `args`."""
    others = (*_READY, TensorMapDescriptor, int, float)
    return [x for x in launch.arguments if not isinstance(x, others) and x is not args.function]


def _ready(launch: Launch, args: Arguments) -> Sequence[Any]:
    if _READY.issuperset(map(type, launch.arguments)):
        return launch.arguments
    return [x if type(x) in _READY else _converted(x, args) for x in launch.arguments]


def _converted(x: Any, args: Arguments) -> Any:
    if isinstance(x, TensorMapDescriptor) and x.view.slot >= 0:
        return Mapped(x.view, x.spec)
    if type(x) in (bool, int, float):
        return Scalar(x, -1)
    if x is args.function and x is not None:
        return args.fixed_function
    return Fixed(x, key_of(x, "an argument of the launch"))


class ChainArtifact(Artifact):
    """The artifact of kernels that run one after another. Only its stored form waits for their binaries."""

    def __init__(self, chain: Sequence[CompiledKernel], on_host: bool) -> None:
        super().__init__()
        del self.payload, self.details
        self.live_form, self._on_host = list(chain), on_host

    @functools.cached_property
    def payload(self) -> bytes:  # type: ignore[override]
        return b"".join(compiled.binary.image for compiled in self.live_form)

    @functools.cached_property
    def details(self) -> dict[str, Any]:  # type: ignore[override]
        """They describe the first kernel, and under "next" the rest."""
        details: dict[str, Any] = {}
        for compiled in reversed(self.live_form):
            following = {"bytes": len(compiled.binary.image), "next": details} if details else {}
            arguments = list(map(_stored_spec, compiled.specs))
            details = {"outline": _stored_outline(compiled.outline), "arguments": arguments, **following}
        return details | {"processor": sorted(processor_features())} if self._on_host else details


def chain_of(artifact: Artifact) -> list[CompiledKernel]:
    """The artifact's kernels. No code is loaded until one of them is planned."""
    if artifact.live_form is None:
        from tilewright.catalog import schema

        try:
            details = schema.LanguageDetails.read(artifact.details)
            artifact.live_form = _unpacked(details, artifact.payload, artifact.target == "simulator")
        except (TypeError, ValueError) as error:
            raise ArtifactError(
                f"{artifact} is not that of a kernel in the language, or is newer than this Tilewright ({error}); "
                f"{COMPILE_AGAIN}"
            ) from None
    chain: list[CompiledKernel] = artifact.live_form
    return chain


def takes_as_many(chain: Sequence[CompiledKernel], each: Sequence[Sequence[Any]]) -> bool:
    """Whether there is a kernel for each launch, with its run-time and compile-time arguments in the same places."""
    return [[x is None for x in compiled.specs] for compiled in chain] == [
        [type(x) is Fixed for x in xs] for xs in each
    ]


def check_chain(artifact: Artifact, each: Sequence[Sequence[Any]], call: Call) -> None:
    """Refuses an artifact unless its kernels run here and each takes its arguments."""
    chain = chain_of(artifact)
    if missing := set(artifact.details.get("processor", ())) - processor_features():
        raise ArtifactError(f"{artifact} needs a processor with {', '.join(sorted(missing))}; {COMPILE_AGAIN}")
    if not takes_as_many(chain, each):
        raise outside_class("the launch gives another number or kind of them")
    for compiled, arguments in zip(chain, each, strict=True):
        for spec, x in zip(compiled.specs, arguments, strict=True):
            reason = spec and why_outside(spec, x)
            if not reason and type(x) is View and is_wide(x) and not compiled.wide:
                reason = "needs 64-bit offsets"
            if reason:
                name = call.names[x.slot] if x.slot >= 0 else "an argument"
                raise outside_class(f"{name} {reason}")


def _unpacked(details: schema.LanguageDetails, payload: bytes, simulated: bool) -> list[CompiledKernel]:
    end = len(payload) if details.size is None else details.size
    specs = [None if x is None else _restored_spec(x) for x in details.arguments]
    first = CompiledKernel(
        Outline(**details.outline.fields()), builds.Build(Binary(payload[:end], "")), specs, simulated
    )
    return [first, *(_unpacked(details.next, payload[end:], simulated) if details.next else ())]


# Our classes' fields have the names that the format gives them, but for `pdl`. The schema refuses any other.


def _stored_outline(x: Outline) -> dict[str, Any]:
    return {"starts_early" if name == "pdl" else name: value for name, value in x._asdict().items()}


def _stored_spec(x: Spec | None) -> dict[str, Any] | None:
    if isinstance(x, TensorSpec):
        return {"tensor": x._asdict() | {"dtype": x.dtype.name, "strides": tuple(map(_STRIDES.index, x.strides))}}
    if isinstance(x, MapSpec):
        return {
            "map": {field.name: getattr(x, field.name) for field in dataclasses.fields(x)} | {"dtype": x.dtype.name}
        }
    return {"scalar": x.name} if isinstance(x, DType) else None


def _restored_spec(argument: schema.Argument) -> Spec:
    if x := argument.tensor:
        return TensorSpec(**x.fields(dtype=as_dtype(x.dtype), strides=tuple(_STRIDES[i] for i in x.strides)))
    if argument.map:
        return MapSpec(**argument.map.fields(dtype=as_dtype(argument.map.dtype)))
    return as_dtype(argument.scalar)
