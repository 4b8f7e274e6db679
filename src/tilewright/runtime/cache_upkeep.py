"""Surveys and prunes the disk cache. The folder may be anyone's, so a file is ours only by both name and content."""

import contextlib
import fcntl
import os
import re
import stat
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tilewright.base.errors import Error
from tilewright.base.files import make_private_folder
from tilewright.runtime import cache

_NAME = re.compile(r"[0-9a-f]{64}\.(?:bin|outline|lock|[a-z0-9_]+\.partial)")
_ANY_FORMAT = b"tilewright kernel "


class File(NamedTuple):
    """A file of the cache. `used` is the time when a process last wrote or read it."""

    path: Path
    nbytes: int
    used: float


class Survey(NamedTuple):
    """The cache's files. `kernels` has the least recently used first. `leftovers` are locks and partial writes."""

    kernels: list[File]
    damaged: list[File]
    leftovers: list[File]
    foreign: list[Path]


def survey() -> Survey:
    """Sorts the files of the cache's folder, and checks each entry."""
    found, folder = Survey([], [], [], []), cache.folder()
    try:
        paths = sorted(folder.iterdir())
    except FileNotFoundError:
        return found
    except OSError as error:
        raise Error(f"cannot read the cache in {folder}: {error.strerror}") from None
    for path in paths:
        try:
            _sort(path, found)
        except FileNotFoundError:
            continue  # another process has removed it
        except OSError:
            found.foreign.append(path)
    found.kernels.sort(key=lambda file: file.used)
    return found


def _sort(path: Path, found: Survey) -> None:
    status = path.lstat()
    if not (_NAME.fullmatch(path.name) and stat.S_ISREG(status.st_mode)):
        found.foreign.append(path)
        return
    with path.open("rb") as opened:
        start = opened.read(len(cache.FORMAT))
    file = File(path, status.st_size, status.st_mtime)
    if not _ANY_FORMAT.startswith(start[: len(_ANY_FORMAT)]) or (path.suffix == ".lock" and start):
        found.foreign.append(path)
    elif path.suffix != ".bin":
        found.leftovers.append(file)
    elif cache.FORMAT.startswith(start) and not cache.is_sound(path):
        found.damaged.append(file)
    else:
        found.kernels.append(file)  # it may be another version's


def require_writable() -> None:
    """Refuses a cache in which nothing could be kept. It makes the folders."""
    folder = cache.folder()
    try:
        make_private_folder(folder)
        with cache.opened(folder):
            tempfile.TemporaryFile(dir=folder).close()
    except cache.NotPrivateError as error:
        raise Error(str(error)) from None
    except OSError as error:
        raise Error(
            f"cannot write to the cache in {folder} ({error.strerror}); set TILEWRIGHT_CACHE_DIR to a writable folder"
        ) from None


def surplus(kernels: Sequence[File], max_seconds: float | None, max_bytes: int | None) -> Iterator[File]:
    """Yields the entries unused for over `max_seconds`, and the next oldest until the rest fit in `max_bytes`."""
    total, now = sum(file.nbytes for file in kernels), time.time()
    for file in kernels:
        if (max_seconds is not None and now - file.used > max_seconds) or (max_bytes is not None and total > max_bytes):
            total -= file.nbytes
            yield file


def remove(file: File, *, pretend: bool = False) -> bool:
    """Removes one of our files, unless a process is compiling its kernel or it is gone already."""
    lock = file.path.with_name(f"{file.path.name.partition('.')[0]}.lock")
    with contextlib.ExitStack() as held:
        try:
            handle = os.open(lock, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            held.callback(os.close, handle)
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:
            pass  # there is no lock, or the file system has none
        try:
            if not pretend:
                file.path.unlink()
        except FileNotFoundError:
            return False
        except OSError as error:
            raise Error(f"cannot remove {file.path}: {error.strerror}") from None
    return True
