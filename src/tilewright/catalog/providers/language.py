"""Kernels for the catalog that are written in Tilewright's language."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.catalog.arguments.base import Arguments
from tilewright.catalog.artifact import COMPILE_AGAIN, Artifact, ArtifactError
from tilewright.catalog.kernel import A
from tilewright.catalog.providers.declared import DeclaredKernel, Launch
from tilewright.catalog.providers.stored import artifact_of, chain_of, check_chain
from tilewright.lang.keys import Watch, key_of
from tilewright.lang.parameters import ALIGNED, ANY, UNIT, VECTOR_BYTES, Fixed, Spec, TensorSpec
from tilewright.runtime.call import Call
from tilewright.runtime.compiled import CompiledKernel
from tilewright.runtime.kernel import KernelFunction
from tilewright.runtime.plans import Plan, in_sequence
from tilewright.runtime.shapes import as_shape, check_block, check_whole_clusters
from tilewright.runtime.specs import Mapped, Scalar, key_of_spec, spec_of, tensor_spec
from tilewright.tma.descriptor import TensorMapDescriptor

Step = tuple[KernelFunction, Any, Any]  # This is a launch's function, block and cluster.

_READY = frozenset((View, Mapped, Scalar, Fixed))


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
        artifact = artifact_of(chain, on_host=target.kind != "cuda")
        artifact.code_watches = tuple(filter(Watch.is_needed, watches))
        return artifact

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
            artifact = self._compiled(args, self._class_key(args, arguments))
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
