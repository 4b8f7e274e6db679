"""Scratch folders, which the next process removes if their owner was killed.

Each has a lock file beside it, which its owner holds for as long as the folder is in use. The locks are POSIX record
locks, because a forked child does not inherit those.
"""

import contextlib
import fcntl
import functools
import os
import re
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from tilewright.base.errors import SetupError

_LOCK_NAME = re.compile(r"\.tilewright-([0-9a-f]{8})-[0-9a-f]{16}\.lock")  # the groups are the host and a random number
_OTHER_HOSTS_SECONDS = 3600  # a shared file system may not show one host's locks to another

_ours: set[str] = set()  # a record lock does not keep out the other threads of its process


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yields a new private folder in `parent`, and removes it after the block."""
    while True:
        lock = parent / f".tilewright-{_host()}-{os.urandom(8).hex()}.lock"
        with contextlib.ExitStack() as held:
            _ours.add(lock.name)
            held.callback(_ours.discard, lock.name)
            handle = os.open(lock, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            held.callback(os.close, handle)
            held.callback(_remove, lock)
            # Until it is locked, another process may take the file for an abandoned one.
            if claim(handle) and lock.exists():
                (folder := lock.with_suffix("")).mkdir(mode=0o700)
                yield folder
                return


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """Yields a scratch folder in the system's temporary folder, and blames that for any `OSError` in the block."""
    parent = None
    try:
        _remove_abandoned_once(parent := Path(tempfile.gettempdir()))
        with scratch_folder(parent) as folder:
            yield folder
    except OSError as error:
        raise SetupError(
            f"cannot use the temporary folder{f' {parent}' if parent else ''} ({error.strerror or error}); "
            "set TMPDIR to a writable folder that has room and allows programs"
        ) from error


def claim(handle: int) -> bool:
    """Locks an open file, unless another process has. A file system that has no locks grants every claim."""
    try:
        fcntl.lockf(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError | PermissionError)
    return True


def remove_abandoned(parent: Path) -> None:
    """Removes this user's scratch folders in `parent` whose owners have died."""
    try:
        names = os.listdir(parent)
    except OSError:
        return  # a folder may be writable and not readable
    for name in names:
        if (match := _LOCK_NAME.fullmatch(name)) and name not in _ours:
            with contextlib.suppress(OSError), contextlib.ExitStack() as held:
                handle = os.open(parent / name, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
                held.callback(os.close, handle)
                status = os.fstat(handle)
                trusted = match[1] == _host() or time.time() - status.st_mtime > _OTHER_HOSTS_SECONDS
                if trusted and status.st_uid == os.geteuid():
                    fcntl.lockf(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove(parent / name)


_remove_abandoned_once = functools.cache(remove_abandoned)  # the temporary folder may take long to list


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"


def _remove(lock: Path) -> None:
    """The lock file goes last, so that a folder which cannot be removed now is found again."""
    shutil.rmtree(folder := lock.with_suffix(""), ignore_errors=True)
    with contextlib.suppress(OSError):
        if not folder.exists():
            lock.unlink()
