"""What an artifact was made for, and the check that it is run for nothing else.

All that is noted here is saved, so it is spelled out: none of it may come from the name or `repr` of an internal class.
"""

from typing import Any

from tilewright.catalog.arguments.base import Arguments
from tilewright.catalog.artifact import COMPILE_AGAIN, Artifact, ArtifactError
from tilewright.catalog.fingerprint import PYTHON, fingerprint
from tilewright.catalog.metadata import KernelMetadata, TensorAttributes
from tilewright.lang.digest import Traced
from tilewright.targets.target import Target


def stamp(
    artifact: Artifact, metadata: KernelMetadata, target: Target, args: Arguments, traits: dict[str, str]
) -> None:
    """Notes what a new artifact is for. `traits` are the facts of the arguments that their attributes do not show."""
    artifact.made_for = {
        "operation": args.name,
        "kernel": metadata.name,
        "target": target.name,
        "operands": _operands(metadata),
        "traits": traits,
        "named_function": args.builtin_function,
        "function": _fingerprint_of(args),
        "python": PYTHON,
    }
    artifact.kernel_design, artifact.function_key = _design(metadata), args.fixed_function.key


def check_purpose(artifact: Artifact, kernel_name: str, target: Target, args: Arguments) -> None:
    """Refuses an artifact of another operation, kernel, target or function."""
    if not (made_for := artifact.made_for):
        raise ArtifactError("the artifact does not come from a kernel's compile")
    require_same("operation", made_for["operation"], args.name)
    require_same("kernel", artifact.kernel_name, kernel_name)
    require_same("target", artifact.target, target.name)
    require_same("named function", made_for["named_function"], args.builtin_function)
    if artifact.function_key is not None:
        same = artifact.function_key == args.fixed_function.key
    elif artifact.code_digests is not None and type(args.user_key) is Traced:
        same = True  # Tilewright's own kernel compares the whole of its code, and compiles again if that differs.
    else:
        same = made_for["function"] == _fingerprint_of(args)
    if not same:
        message = f"the artifact was compiled for another function, and the arguments have {args.function_name}"
        if (python := made_for["python"]) != PYTHON:
            message += f"; functions cannot be compared between Python {python} and {PYTHON}"
        raise ArtifactError(f"{message}; {COMPILE_AGAIN}")


def check_metadata(artifact: Artifact, metadata: KernelMetadata) -> None:
    """Refuses an artifact unless a user's kernel still describes itself as it did."""
    if artifact.code_digests is not None:
        raise ArtifactError(f"the artifact was compiled for Tilewright's own kernel {metadata.name}; {COMPILE_AGAIN}")
    require_same("operands", artifact.made_for["operands"], _operands(metadata))
    require_same("design", artifact.kernel_design, _design(metadata), ", so the kernel has changed since")


def check_operands(artifact: Artifact, args: Arguments) -> None:
    """Refuses operands that lack the attributes which the artifact's kernel had when it was compiled."""
    operands = artifact.made_for["operands"]
    require_same("operands", ", ".join(sorted(operands)), ", ".join(sorted(args.operands)))
    for name, x in operands.items():
        attributes = TensorAttributes(x["dtype"], x["stride"], x["divisibility"], x["alignment"])
        if reason := attributes.refusal(name, args.operands[name]):
            raise ArtifactError(f"the artifact was compiled for other operands: {reason}; {COMPILE_AGAIN}")


def require_same(what: str, saved: object, wanted: object, consequence: str = "") -> None:
    """Refuses an artifact that has another value for one fact."""
    if saved != wanted:
        raise ArtifactError(
            f"the artifact was compiled for the {what} {saved or 'none'}, not {wanted or 'none'}{consequence}; "
            f"{COMPILE_AGAIN}"
        )


def _fingerprint_of(args: Arguments) -> str:
    return args.user_key.digest if type(args.user_key) is Traced else fingerprint(args.user_function)


def _operands(metadata: KernelMetadata) -> dict[str, Any]:
    return {
        name: {
            "dtype": x.dtype.name,
            "stride": list(x.stride),
            "divisibility": x.divisibility,
            "alignment": x.alignment,
        }
        for name, x in metadata.operands.items()
    }


def _design(metadata: KernelMetadata) -> str:
    design = metadata.design
    return f"tile {list(design.tile)}, cluster {design.cluster}, stages {design.stages}"
