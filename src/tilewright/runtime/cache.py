"""The disk cache of compiled kernels.

An entry's name is the hash of its source and toolchain, so it cannot go stale. Its checksum covers that name too, so
a damaged or misplaced file is a miss, and is replaced. A cache that cannot be written only costs time.
"""

import contextlib
import hashlib
import os
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tilewright.base.callers import warn
from tilewright.base.errors import CompileError
from tilewright.base.options import options
from tilewright.targets.target import Binary, Source, Target

FORMAT = b"tilewright kernel 1\n"

_HEADER = struct.Struct(f"<{len(FORMAT)}s32sQ")  # the format, the checksum, the length of the image; then image and log
_LOCK_SECONDS = 600


def folder() -> Path:
    """Where the entries are."""
    return options.cache_dir / "kernels"


def make_folders(entries: Path) -> None:
    """Makes the folder of entries and the cache around it, private to their owner."""
    for path in (entries.parent, entries):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)


def is_sound(path: Path) -> bool:
    """Whether the entry would be used."""
    return _read(path) is not None


def digest_of(source: Source, target: Target) -> str:
    """The name of the entry for `source`."""
    return hashlib.sha256(FORMAT + f"{target.name}\0{target.toolchain()}\0{source.text}".encode()).hexdigest()


def binary_for(source: Source, target: Target, digest: str, kernel_name: str) -> Binary:
    """The compiled `source`, from the cache if it is there. Of several processes that miss, one compiles."""
    path = folder() / f"{digest}.bin"
    if binary := _read(path):
        with contextlib.suppress(OSError):
            os.utime(path)  # pruning goes by the last use
        return binary
    if (policy := options.on_compile) != "allow":
        # Python shows a warning once for each text and line, so the text names the entry.
        message = (
            f"the kernel {kernel_name} for {target.name} is not in the cache ({path}), and on_compile is {policy!r}"
        )
        if policy == "error":
            raise CompileError(message)
        warn(message)
    with _locked(path):
        if not (binary := _read(path)):
            _write(path, binary := target.build(source))
    return binary


def _checksum(path: Path, image_bytes: int, payload: bytes) -> bytes:
    return hashlib.sha256(f"{path.stem} {image_bytes} ".encode() + payload).digest()


def _read(path: Path) -> Binary | None:
    try:
        data = path.read_bytes()
        form, checksum, image_bytes = _HEADER.unpack_from(data)
    except (OSError, struct.error):
        return None
    payload = data[_HEADER.size :]
    if form != FORMAT or checksum != _checksum(path, image_bytes, payload):
        return None
    return Binary(payload[:image_bytes], payload[image_bytes:].decode())


def _write(path: Path, binary: Binary) -> None:
    payload = binary.image + binary.log.encode()
    try:
        handle, partial = tempfile.mkstemp(dir=path.parent, prefix=f"{path.stem}.", suffix=".partial")
        try:
            with open(handle, "wb") as file:
                file.write(
                    _HEADER.pack(FORMAT, _checksum(path, len(binary.image), payload), len(binary.image)) + payload
                )
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)
    except OSError as error:
        warn(
            f"cannot write to the kernel cache in {path.parent} ({error.strerror}), so kernels will be compiled again "
            "next time; set TILEWRIGHT_CACHE_DIR to a writable folder"
        )


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Holds the entry's lock if it can be had. The system releases the lock of a process that dies."""
    import filelock

    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):  # a time-out is an OSError
            make_folders(path.parent)
            held.enter_context(filelock.FileLock(path.with_suffix(".lock"), timeout=_LOCK_SECONDS))
            for abandoned in path.parent.glob(f"{path.stem}.*.partial"):  # by a writer that died
                abandoned.unlink()
        yield
