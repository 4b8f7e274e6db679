"""Kernels of the language as an artifact holds them. Its details describe the first, and under "next" the others."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tilewright.arrays.dtypes import DType, as_dtype
from tilewright.arrays.view import View
from tilewright.catalog.artifact import COMPILE_AGAIN, Artifact, ArtifactError, outside_class
from tilewright.lang.parameters import ALIGNED, ANY, UNIT, ZERO, Fixed, Spec, TensorSpec
from tilewright.runtime.call import Call
from tilewright.runtime.compiled import CompiledKernel, Outline
from tilewright.runtime.specs import tensor_spec, why_outside
from tilewright.targets.cpu import processor_features
from tilewright.targets.target import Binary
from tilewright.tma.spec import MapSpec

if TYPE_CHECKING:
    from tilewright.catalog import schema

_STRIDES = ZERO, UNIT, ALIGNED, ANY  # A stride's class is stored as its position here.


def artifact_of(chain: Sequence[CompiledKernel], on_host: bool) -> Artifact:
    """The artifact of kernels that run one after another."""
    details: dict[str, Any] = {}
    for compiled in reversed(chain):
        following = {"bytes": len(compiled.binary.image), "next": details} if details else {}
        arguments = list(map(_stored_spec, compiled.specs))
        details = {"outline": _stored_outline(compiled.outline), "arguments": arguments, **following}
    if on_host:
        details["processor"] = sorted(processor_features())
    artifact = Artifact(b"".join(compiled.binary.image for compiled in chain), details)
    artifact.live_form = list(chain)
    return artifact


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
            if not reason and type(x) is View and tensor_spec(x).wide and not compiled.wide:
                reason = "needs 64-bit offsets"
            if reason:
                name = call.names[x.slot] if x.slot >= 0 else "an argument"
                raise outside_class(f"{name} {reason}")


def _unpacked(details: schema.LanguageDetails, payload: bytes, simulated: bool) -> list[CompiledKernel]:
    end = len(payload) if details.size is None else details.size
    specs = [None if x is None else _restored_spec(x) for x in details.arguments]
    first = CompiledKernel(Outline(**details.outline.fields()), Binary(payload[:end], ""), specs, simulated)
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
