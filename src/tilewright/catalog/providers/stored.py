"""Kernels of the language as an artifact holds them. Its details describe the first, and under "next" the others."""

from __future__ import annotations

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
            details = schema.read_details(artifact.details, schema.LanguageDetails)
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
    first = CompiledKernel(_restored_outline(details.outline), Binary(payload[:end], ""), specs, simulated)
    return [first, *(_unpacked(details.next, payload[end:], simulated) if details.next else ())]


def _stored_outline(x: Outline) -> dict[str, Any]:
    return {
        "entry": x.entry,
        "digest": x.digest,
        "block": x.block,
        "cluster": x.cluster,
        "shared_bytes": x.shared_bytes,
        "stack_bytes": x.stack_bytes,
        "starts_early": x.pdl,
        "written": x.written,
    }


def _restored_outline(x: schema.Outline) -> Outline:
    return Outline(x.entry, x.digest, x.block, x.cluster, x.shared_bytes, x.stack_bytes, x.starts_early, x.written)


def _stored_spec(x: Spec | None) -> dict[str, Any] | None:
    if isinstance(x, TensorSpec):
        tensor = {
            "dtype": x.dtype.name,
            "strides": tuple(map(_STRIDES.index, x.strides)),
            "aligned_address": x.aligned_address,
            "aligned_rows": x.aligned_rows,
            "wide": x.wide,
        }
        return {"tensor": tensor}
    if isinstance(x, MapSpec):
        tensor_map = {
            "dtype": x.dtype.name,
            "rank": x.rank,
            "box_dim": x.box_dim,
            "swizzle": x.swizzle,
            "l2_promotion": x.l2_promotion,
            "kind": x.kind,
            "element_strides": x.element_strides,
            "data_type": x.data_type,
            "interleave": x.interleave,
            "oob_fill": x.oob_fill,
            "lower_corner": x.lower_corner,
            "upper_corner": x.upper_corner,
            "mode": x.mode,
        }
        return {"map": tensor_map}
    return {"scalar": x.name} if isinstance(x, DType) else None


def _restored_spec(argument: schema.Argument) -> Spec:
    if tensor := argument.tensor:
        strides = tuple(_STRIDES[x] for x in tensor.strides)
        return TensorSpec(as_dtype(tensor.dtype), strides, tensor.aligned_address, tensor.aligned_rows, tensor.wide)
    if x := argument.map:
        box = x.rank, x.box_dim, x.swizzle, x.l2_promotion, x.kind, x.element_strides
        return MapSpec(
            as_dtype(x.dtype), *box, x.data_type, x.interleave, x.oob_fill, x.lower_corner, x.upper_corner, x.mode
        )
    return as_dtype(argument.scalar)
