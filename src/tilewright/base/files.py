"""Reads and writes a user's files and folders."""

import contextlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.base.scratch import remove_abandoned, scratch_folder


def make_private_folder(path: Path) -> None:
    """Makes the folder and any that are missing above it, for their owner alone whatever the umask."""
    for folder in (*reversed(path.parents), path):
        if not folder.is_dir():
            with contextlib.suppress(FileExistsError):  # another process has made it, or its use will fail
                folder.mkdir(mode=0o700)
                folder.chmod(0o700)


def replace_file(path: Path, data: bytes) -> None:
    """Writes the file atomically. An existing file keeps its permissions."""
    remove_abandoned(path.parent)
    with scratch_folder(path.parent) as folder:
        with (partial := folder / "partial").open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)


def spelled(path: Any, refusal: type[ArgumentError] = ArgumentError) -> str:
    """Returns a `path` argument as a string."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"path is of type {type(path).__name__}; it must be a path")
    if "\0" in (name := os.fsdecode(path)):
        raise refusal(f"path is {name!r}, and a path cannot hold a NUL character")
    return name


def save_file(
    path: Any, data: bytes, require_ours: Callable[[Path, str], object], refusal: type[ArgumentError] = ArgumentError
) -> None:
    """Replaces a file only if it is empty or passes `require_ours`, which gets its path and its name for errors."""
    if os.path.basename(name := spelled(path, refusal)) in ("", os.curdir, os.pardir):
        raise refusal(f"path is {name!r}, which names a directory; it must end in the name of a file")
    try:
        place, kept = Path(os.path.realpath(name)), f"{name}, which is left as it is,"  # a link stays a link
        if os.path.lexists(place):
            if not place.is_file():
                raise refusal(f"{kept} is not a regular file")
            with place.open("r+b") as file:  # renaming over it would ignore that it is read-only
                if file.read(1):
                    require_ours(place, kept)
        replace_file(place, data)
    except OSError as error:
        raise refusal(f"cannot write {name}: {error.strerror or error}") from error
