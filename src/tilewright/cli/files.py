"""The files that a command line names."""

import contextlib
import math
import os
from pathlib import Path
from typing import Self

import charset_normalizer

from tilewright.base.errors import ArgumentError, Error
from tilewright.base.files import replace_file
from tilewright.base.scratch import claim
from tilewright.cli.output import size

MOST_BYTES = 16 << 20


def read_small(path: str | Path) -> bytes:
    """The contents of a file that should be text. A model or a device named by mistake is not read to its end."""
    try:
        with open(path, "rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MOST_BYTES:
        raise ArgumentError(f"cannot read {path}: it is larger than {size(MOST_BYTES)}")
    return data


def read_text(path: str) -> str:
    """The text of a file in UTF-8, in UTF-16 with a byte-order mark, or in Windows-1252."""
    # A table has too few words to judge by, so nothing is sampled or scored: the first encoding that fits is taken.
    match = charset_normalizer.from_bytes(
        read_small(path), steps=1, chunk_size=1, threshold=math.inf, cp_isolation=["utf_8", "utf_16", "cp1252"]
    ).best()
    if match is None:
        raise ArgumentError(f"cannot read {path}: it is not text in UTF-8, UTF-16 or Windows-1252")
    return str(match)


class NewFile:
    """Claims a name before the work starts, and gives it up if nothing is ever written.

    The claim is a lock on an empty file, so the empty file of a run that was killed is free to take.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._is_new = path, not os.path.lexists(path)
        if not (self._is_new or _is_empty(path)):
            raise ArgumentError(f"{path} already exists; remove it, or name another file")
        try:
            self._handle = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        except OSError as error:
            raise ArgumentError(f"cannot create {path}: {error.strerror}") from None
        if not (claim(self._handle) and _is_empty(path)):
            os.close(self._handle)
            raise ArgumentError(f"{path} is being written by another run; name another file")

    def write(self, data: bytes) -> None:
        """Replaces the contents in one step, so that an interrupted run keeps what it had."""
        try:
            replace_file(self.path, data)
        except OSError as error:
            raise Error(f"cannot write {self.path}: {error.strerror}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_new and _is_empty(self.path):
            with contextlib.suppress(OSError):
                self.path.unlink()
        os.close(self._handle)


def _is_empty(path: Path) -> bool:
    """Whether it is a regular file, and no link, with nothing in it."""
    return os.path.isfile(path) and not os.path.islink(path) and not os.path.getsize(path)
