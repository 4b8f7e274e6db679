"""A compiled kernel that can be saved, and loaded where there is no compiler. `docs/catalog.md` gives the format."""

import hashlib
import json
import os
import struct
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.base.files import save_file, spelled
from tilewright.lang.keys import Watch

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
