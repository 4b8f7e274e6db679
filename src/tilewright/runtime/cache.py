"""The disk cache of compiled kernels.

An entry's name is the hash of its source and toolchain, so it cannot go stale. Its checksum covers that name too, so
a damaged or misplaced file is a miss, and is replaced. A cache that cannot be written only costs time.

Entries are code, so a folder or a file that anyone but this user and root could have written is never used.
"""

import contextlib
import functools
import hashlib
import os
import stat
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

from tilewright.base.errors import CompileError, warn
from tilewright.base.files import make_private_folder
from tilewright.base.options import options
from tilewright.runtime.builds import Build
from tilewright.targets.target import Binary

FORMAT = b"tilewright kernel 1\n"
BINARY, OUTLINE = ".bin", ".outline"  # The second kind of entry only spares a trace: see outlines.py.

_HEADER = struct.Struct(f"<{len(FORMAT)}s32sQ")  # the format, checksum and image length precede the image and the log
_LOCK_SECONDS = 600


class NotPrivateError(PermissionError):
    """Another user could put code in the cache's folder."""


def folder() -> Path:
    """Returns where the entries are."""
    return options.cache_dir / "kernels"


@contextlib.contextmanager
def opened(entries: Path) -> Iterator[int]:
    """Yields the descriptor of a private folder. Files are reached through it, since a path could be redirected."""
    handle = os.open(entries, os.O_PATH | os.O_DIRECTORY)
    try:
        if why := _why_not_private(entries.lstat()) or _why_not_private(os.fstat(handle)):
            raise NotPrivateError(
                f"the kernel cache in {entries} is not used, because {why}; make it private (chown, chmod go-w), or "
                "set TILEWRIGHT_CACHE_DIR to a folder of your own"
            )
        yield handle
    finally:
        os.close(handle)


def is_sound(path: Path) -> bool:
    """Returns whether the entry would be used, in a private folder."""
    return _read(path, None) is not None


def digest_of(text: str, target_name: str, toolchain: str) -> str:
    """Returns the name of the entry for a source text."""
    return hashlib.sha256(FORMAT + f"{target_name}\0{toolchain}\0{text}".encode(errors="surrogatepass")).hexdigest()


def find(digest: str, suffix: str = BINARY) -> Binary | None:
    """Returns an entry, if it is there and sound."""
    path = folder() / f"{digest}{suffix}"
    with contextlib.suppress(OSError), opened(path.parent) as entries:
        if binary := _read(path, entries):
            with contextlib.suppress(OSError):
                os.utime(path.name, dir_fd=entries)  # pruning goes by the last use
            return binary
    return None


def keep_quietly(digest: str, suffix: str, binary: Binary) -> None:
    """Writes an entry whose lack costs little."""
    path = folder() / f"{digest}{suffix}"
    with contextlib.suppress(OSError):
        make_private_folder(path.parent)
        with opened(path.parent) as entries:
            _write(path, f"{digest}.{os.urandom(8).hex()}.partial", entries, binary)


def binary_for(digest: str, build: Callable[[], Binary], kernel_name: str, target_name: str) -> Binary:
    """Returns what `build` gives, from the cache if it is there. When several processes miss, only one builds."""
    return build_for(digest, build, kernel_name, target_name).result()


def build_for(digest: str, build: Callable[[], Binary], kernel_name: str, target_name: str) -> Build:
    """Works as `binary_for`, but leaves any compiling for later."""
    if binary := find(digest):
        return Build(binary)
    path = folder() / f"{digest}{BINARY}"
    if (policy := options.on_compile) != "allow":
        # Python shows a warning once for each text and line, so the text names the entry.
        message = (
            f"the kernel {kernel_name} for {target_name} is not in the cache ({path}), and on_compile is {policy!r}"
        )
        if policy == "error":
            raise CompileError(message + _why_unused(path.parent))
        warn(message)
    return Build(functools.partial(_built, build, path))


def _why_unused(entries: Path) -> str:
    try:
        with opened(entries):
            return ""
    except OSError as error:
        return f": {error}" if isinstance(error, NotPrivateError) else ""


def _built(build: Callable[[], Binary], path: Path, complain: Callable[[str], None]) -> Binary:
    with contextlib.ExitStack() as held:
        try:
            make_private_folder(path.parent)
            entries = held.enter_context(opened(path.parent))
        except OSError as error:
            complain(_warning_of(error, path))
            entries = None
        if entries is None:
            return build()
        # A writer that holds the lock takes over the file of one that died, so that no miss has to list the folder.
        writer = "locked" if _lock(path, held) else os.urandom(8).hex()
        if not (binary := _read(path, entries)):
            binary = build()
            try:
                _write(path, f"{path.stem}.{writer}.partial", entries, binary)
            except OSError as error:
                complain(_warning_of(error, path))
        return binary


def _why_not_private(status: os.stat_result) -> str | None:
    if status.st_uid not in (os.geteuid(), 0):
        return f"it belongs to another user ({status.st_uid})"
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not stat.S_ISLNK(status.st_mode):
        return "other users can write to it"
    return None


def _warning_of(error: OSError, path: Path) -> str:
    return (
        str(error)
        if isinstance(error, NotPrivateError)
        else f"cannot write to the kernel cache in {path.parent} ({error.strerror}), so kernels will be compiled "
        "again next time; set TILEWRIGHT_CACHE_DIR to a writable folder"
    )


def _checksum(path: Path, image_bytes: int, payload: bytes) -> bytes:
    return hashlib.sha256(f"{path.stem} {image_bytes} ".encode() + payload).digest()


def _read(path: Path, entries: int | None) -> Binary | None:
    def opener(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NONBLOCK, dir_fd=entries)  # a pipe must not stall us

    try:
        with open(path if entries is None else path.name, "rb", opener=opener) as file:
            if _why_not_private(status := os.fstat(file.fileno())) or not stat.S_ISREG(status.st_mode):
                return None
            data = file.read()
        form, checksum, image_bytes = _HEADER.unpack_from(data)
    except (OSError, struct.error):
        return None
    payload = data[_HEADER.size :]
    if form != FORMAT or checksum != _checksum(path, image_bytes, payload):
        return None
    return Binary(payload[:image_bytes], payload[image_bytes:].decode())


def _write(path: Path, partial: str, entries: int, binary: Binary) -> None:
    def remove_partial() -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial, dir_fd=entries)

    payload = binary.image + binary.log.encode()
    remove_partial()
    handle = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=entries)
    try:
        with open(handle, "wb") as file:
            file.write(_HEADER.pack(FORMAT, _checksum(path, len(binary.image), payload), len(binary.image)) + payload)
        os.replace(partial, path.name, src_dir_fd=entries, dst_dir_fd=entries)
    finally:
        remove_partial()


def _lock(path: Path, held: contextlib.ExitStack) -> bool:
    """Takes the entry's lock if it can be had. The system releases the lock of a process that dies."""
    import filelock

    try:
        held.enter_context(filelock.FileLock(path.with_suffix(".lock"), timeout=_LOCK_SECONDS, mode=0o600))
    except (OSError, NotImplementedError):  # a time-out is an OSError
        return False
    return True
