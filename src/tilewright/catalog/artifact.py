"""A compiled kernel that can be saved and loaded where there is no compiler, and the check of what it was made for.

`docs/catalog.md` gives the format. All that is noted in an artifact is saved, so none of it may come from the name or
`repr` of an internal class.
"""

import hashlib
import json
import os
import struct
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.base.files import save_file, spelled
from tilewright.catalog.arguments.base import Arguments
from tilewright.catalog.fingerprint import PYTHON, fingerprint
from tilewright.catalog.metadata import KernelMetadata, TensorAttributes
from tilewright.lang.digest import Traced
from tilewright.lang.keys import Watch
from tilewright.targets.target import Target

FORMAT_VERSION = 2
COMPILE_AGAIN = "make a new one with kernel.compile(args)"

# This names the kernel that runs the artifacts of one that has been renamed or removed, by operation and old name.
SUCCESSORS: dict[tuple[str, str], str] = {}

_MAGIC = b"tilewright artifact\n"
# The header has the magic, the version, and the checksum of all that follows.
_HEADER = struct.Struct(f"<{len(_MAGIC)}sI32s")
_LENGTH = struct.Struct("<Q")


class ArtifactError(ArgumentError):
    """An artifact is damaged, too new, or not the one for this kernel and these arguments."""


def outside_class(reason: str) -> ArtifactError:
    """The error for arguments that an artifact's code cannot take."""
    return ArtifactError(f"the artifact was compiled for another class of arguments: {reason}; {COMPILE_AGAIN}")


class Artifact:
    """What `Kernel.compile` gives. It serves every size of its class of arguments.

    `payload` and `details`, which must suit JSON, are whatever the kernel needs to run without compiling.
    """

    def __init__(self, payload: bytes = b"", details: dict[str, Any] | None = None) -> None:
        if not isinstance(payload, bytes) or not isinstance(details, dict | None):
            raise ArgumentTypeError("an artifact's payload must be bytes, and its details a dictionary")
        self.payload, self.details = payload, details or {}
        self.made_for: dict[str, Any] = {}  # The catalog notes the kernel, the target and the function here.
        self.kernel_design = ""
        # For a kernel of Tilewright's own, this gives a digest of each launch's code. Most artifacts are never asked.
        self.code_digests: Callable[[], list[str]] | None = None
        self.warned_of_migration = False
        self.function_key: Hashable = None  # Only the process that compiled the artifact has this exact key.
        self.live_form: Any = None  # This is the provider's live form of the payload.
        self.code_watches: tuple[Watch, ...] = ()  # These watch the user's code in the kernel itself.

    @property
    def kernel_name(self) -> str:
        """The name of the kernel that runs it."""
        name = str(self.made_for.get("kernel", ""))
        return name if self.code_digests is None else SUCCESSORS.get((self.made_for["operation"], name), name)

    @property
    def target(self) -> str:
        """What it was compiled for: "sm_90a", "cpu" or the like."""
        return str(self.made_for.get("target", ""))

    def is_stale(self) -> bool:
        """Whether compiling the kernel again might give other code."""
        return not all(watch.holds() for watch in self.code_watches)

    def __bytes__(self) -> bytes:
        code = self.code_digests and self.code_digests()
        build = {"design": self.kernel_design, "code": code} if self.made_for else None
        try:
            text = json.dumps({"made_for": self.made_for or None, "build": build, "details": self.details}).encode()
        except (TypeError, ValueError) as error:
            raise ArgumentTypeError(f"the details of {self} do not suit JSON: {error}") from None
        body = _LENGTH.pack(len(text)) + text + self.payload
        return _HEADER.pack(_MAGIC, FORMAT_VERSION, hashlib.sha256(body).digest()) + body

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the file whole or not at all. It replaces only an artifact that this version can read."""
        save_file(path, bytes(self), _require_artifact, ArtifactError)

    @staticmethod
    def load(source: str | os.PathLike[str] | bytes) -> "Artifact":
        """Reads a file, or the `bytes()` of an artifact. It is code, so load only what you trust."""
        from tilewright.catalog.schema import read_description

        source = bytes(source) if isinstance(source, bytearray | memoryview) else source
        if not isinstance(source, str | os.PathLike | bytes):
            raise ArgumentTypeError(f"source is of type {type(source).__name__}; it must be a path or bytes")
        name = "the artifact" if isinstance(source, bytes) else spelled(source, ArtifactError)
        try:
            data = source if isinstance(source, bytes) else Path(name).read_bytes()
        except OSError as error:
            raise ArtifactError(f"cannot read {name}: {error.strerror}") from error
        (version, checksum), body = _check_header(data, name), data[_HEADER.size :]
        if hashlib.sha256(body).digest() != checksum:
            raise ArtifactError(f"{name} is damaged: its checksum is wrong")
        try:
            end = _LENGTH.size + _LENGTH.unpack_from(body)[0]
            fields = read_description(json.loads(body[_LENGTH.size : end]), version)
        except (struct.error, RecursionError, ValueError) as error:
            raise ArtifactError(f"{name} is damaged: its description cannot be read ({error})") from None
        artifact = Artifact(body[end:], fields["details"])
        if fields["made_for"] and (build := fields["build"]):
            artifact.made_for, artifact.kernel_design = fields["made_for"], build["design"]
            artifact.code_digests = None if build["code"] is None else build["code"].copy
        return artifact

    def __repr__(self) -> str:
        return f"<artifact of {self.kernel_name} for {self.target}, {len(self.payload)} bytes>"


def _require_artifact(place: Path, name: str) -> None:
    with place.open("rb") as file:
        _check_header(file.read(_HEADER.size), name)


def _check_header(data: bytes, name: str) -> tuple[int, bytes]:
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise ArtifactError(f"{name} is not a Tilewright artifact, or its start is damaged")
    if len(data) < _HEADER.size:
        raise ArtifactError(f"{name} is damaged: it is cut short")
    _, version, checksum = _HEADER.unpack_from(data)
    if version > FORMAT_VERSION:
        raise ArtifactError(
            f"{name} has the newer format {version}; this Tilewright reads up to {FORMAT_VERSION}, so upgrade it"
        )
    if version < 1:
        raise ArtifactError(f"{name} is damaged: there is no format {version}")
    return version, checksum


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
    """`schema.Operand` fixes these keys."""
    return {name: vars(x) | {"dtype": x.dtype.name, "stride": list(x.stride)} for name, x in metadata.operands.items()}


def _design(metadata: KernelMetadata) -> str:
    design = metadata.design
    return f"tile {list(design.tile)}, cluster {design.cluster}, stages {design.stages}"
