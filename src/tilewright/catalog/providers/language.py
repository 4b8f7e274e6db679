"""Kernels for the catalogue that are written in Tilewright's language."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tilewright.arrays.dtypes import DType, as_dtype
from tilewright.arrays.view import View
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.catalog.artifact import Artifact, ArtifactError
from tilewright.catalog.kernel import A
from tilewright.catalog.providers.declared import DeclaredKernel, Launch
from tilewright.lang.keys import key_of
from tilewright.lang.parameters import ALIGNED, ANY, UNIT, VECTOR_BYTES, Fixed, Spec, TensorSpec
from tilewright.runtime.call import Call
from tilewright.runtime.compiled import CompiledKernel, Outline
from tilewright.runtime.kernel import KernelFunction, _check_shapes, _shape
from tilewright.runtime.plans import Plan
from tilewright.runtime.specs import Mapped, Scalar, key_of_spec, spec_of, tensor_spec, why_outside
from tilewright.targets.cpu import processor_features
from tilewright.targets.target import Binary
from tilewright.tma.descriptor import TensorMapDescriptor
from tilewright.tma.spec import MapSpec

_READY = frozenset((View, Mapped, Scalar, Fixed))


class LanguageKernel(DeclaredKernel[A]):
    """A subclass's `compile` calls `build`, and its `launch` gives the arguments of the `@tw.kernel` function.

    The function is compiled for what the metadata promises of each operand, so one artifact serves every size.
    Python numbers among the arguments are run-time values, and any other object is compiled in.
    """

    def build(self, args: A, function: KernelFunction, *, block: Any, cluster: Any = 1) -> Artifact:
        """Compiles `function` for blocks of `block` threads."""
        if not isinstance(function, KernelFunction):
            raise ArgumentTypeError(f"function is {function!r}; it must be made by @tw.kernel")
        threads, blocks = _shape(block, "block", 1), _shape(cluster, "cluster", 1)
        _check_shapes(blocks, threads, blocks)
        specs = self._specs(args, _ready(self._launch_to_compile(args), args))
        target, version = self._target(args), key_of(function._function, function._function.__name__)
        compiled = function._specialised(specs, threads, blocks, target, version)
        details = {"outline": compiled.outline._asdict(), "arguments": [_stored(spec) for spec in compiled.specs]}
        if target.kind != "cuda":
            details["processor"] = sorted(processor_features())
        artifact = Artifact(compiled.binary.image, details)
        artifact._loaded = compiled
        return artifact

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

    def _plan(self, args: A, call: Call, artifact: Artifact | None, workspace: View | None) -> Plan:
        launch = self._launch_of(args, workspace)
        arguments, device = _ready(launch, args), call.device
        if artifact is None:
            compiled = self._compiled(args, tuple(map(key_of_spec, self._specs(args, arguments))))._loaded
        else:
            compiled = _loaded(artifact, arguments, call)
        grid, (cluster, *others) = launch.grid, compiled.cluster
        if grid[0] % cluster or grid[1] % others[0] or grid[2] % others[1]:
            raise ArgumentError(f"the grid {grid} is not a whole number of clusters of {compiled.cluster}")
        if launch.persistent:
            resident = compiled.resident_clusters(device) if device.kind == "cuda" else args.machine.units // cluster
            grid = min(grid[0], max(resident, 1) * cluster), grid[1], grid[2]
        plan: Plan = compiled.plan(arguments, grid, device)
        for slot in plan.written:
            if slot not in args._written and (workspace is None or slot != workspace.slot):
                raise ArgumentError(f"the kernel {self.metadata.name} writes to {call.names[slot]}, which is an input")
        return plan


def _ready(launch: Launch, args: Any) -> list[Any]:
    return [x if type(x) in _READY else _converted(x, args) for x in launch.arguments]


def _converted(x: Any, args: Any) -> Any:
    if isinstance(x, TensorMapDescriptor) and x._view.slot >= 0:
        return Mapped(x._view, x._spec)
    if type(x) in (bool, int, float):
        return Scalar(x, -1)
    return args._function if x is args.function and x is not None else Fixed(x, key_of(x, "an argument of the launch"))


def _stored(spec: Spec | None) -> Any:
    if isinstance(spec, TensorSpec):
        return {"tensor": spec._asdict() | {"dtype": spec.dtype.name}}
    if isinstance(spec, MapSpec):
        return {"map": {x.name: getattr(spec, x.name) for x in dataclasses.fields(spec)} | {"dtype": spec.dtype.name}}
    return {"scalar": spec.name} if isinstance(spec, DType) else None


def _restored(stored: Any) -> Spec | None:
    if stored is None:
        return None
    ((kind, fields),) = stored.items()
    if kind == "scalar":
        return as_dtype(fields)
    spec: Spec = {"tensor": TensorSpec, "map": MapSpec}[kind](
        **_with_tuples(fields) | {"dtype": as_dtype(fields["dtype"])}
    )
    return spec


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()}


def _loaded(artifact: Artifact, arguments: Sequence[Any], call: Call) -> CompiledKernel:
    """The artifact's kernel, once it is known to run here and to take these arguments."""
    if artifact._loaded is None:
        try:
            outline = Outline(**_with_tuples(artifact.details["outline"]))
            specs = [_restored(stored) for stored in artifact.details["arguments"]]
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ArtifactError(f"{artifact} was not made by a kernel in the language ({error!r})") from None
        if missing := set(artifact.details.get("processor", ())) - processor_features():
            raise ArtifactError(f"{artifact} needs a processor with {', '.join(sorted(missing))}")
        artifact._loaded = CompiledKernel(outline, Binary(artifact.payload, ""), specs, artifact.target == "simulator")
    compiled: CompiledKernel = artifact._loaded
    if [spec is None for spec in compiled.specs] != [type(x) is Fixed for x in arguments]:
        raise ArtifactError("the artifact was compiled for another number or kind of arguments")
    for spec, x in zip(compiled.specs, arguments, strict=True):
        reason = spec and why_outside(spec, x)
        if not reason and type(x) is View and tensor_spec(x).wide and not compiled.wide:
            reason = "needs 64-bit offsets"
        if reason:
            name = call.names[x.slot] if x.slot >= 0 else "an argument"
            raise ArtifactError(f"the artifact was compiled for another class of arguments: {name} {reason}")
    return compiled
