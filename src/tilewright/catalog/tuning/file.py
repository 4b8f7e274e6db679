"""The tuning file. Readers take no lock, because it is only ever replaced whole."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.base.errors import Error
from tilewright.base.files import make_private_folder, replace_file

FORMAT, VERSION = "tilewright tuning", 1

_LOCK_SECONDS = 600


class TuningFileError(Error, OSError):
    """The tuning file is damaged, too new, or cannot be read or written."""


class Winner(NamedTuple):
    """`microseconds` has each kernel that ran, with None for one whose result was wrong."""

    kernel: str
    microseconds: dict[str, float | None]


def read(path: Path, device: str) -> dict[str, Winner]:
    """The device's winners, by class."""
    entries = _document(path)["devices"].get(device, {})
    return {key: Winner(entry["kernel"], entry.get("microseconds", {})) for key, entry in entries.items()}


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps other writers out, and refuses a file that must not be replaced. A process that dies releases its lock."""
    import filelock

    _document(path)
    with contextlib.ExitStack() as held:
        with _writing(path) as place:
            make_private_folder(place.parent)
            with contextlib.suppress(FileNotFoundError):
                place.open("r+b").close()  # Renaming over it would ignore that it is read-only.
            held.enter_context(filelock.FileLock(f"{place}.lock", timeout=_LOCK_SECONDS))
        yield


def add(path: Path, device: str, key: str, winner: Winner) -> None:
    """Keeps all else that the file holds. Call it within `locked`."""
    document = _document(path)
    document["devices"].setdefault(device, {})[key] = winner._asdict()
    with _writing(path) as place:
        replace_file(place, json.dumps(document, indent=1).encode() + b"\n")


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[Path]:
    try:
        yield Path(os.path.realpath(path))  # A link stays a link.
    except (OSError, NotImplementedError) as error:
        raise TuningFileError(
            f"cannot write the tuning file {path} ({getattr(error, 'strerror', None) or error}); "
            "set TILEWRIGHT_TUNING_FILE to a file that can be written"
        ) from None


def _document(path: Path) -> Any:
    try:
        data = None if path.exists() and not path.is_file() else path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        data = b""
    except OSError as error:
        raise _refusal(path, f"cannot be read ({error.strerror})") from None
    if data is None:
        raise _refusal(path, "is not a regular file")
    if not data.strip():
        return {"format": FORMAT, "version": VERSION, "devices": {}}
    from tilewright.catalog.tuning import schema

    try:
        return schema.checked(data, VERSION, FORMAT)
    except ValueError as error:
        raise _refusal(path, str(error)) from None


def _refusal(path: Path, why: str) -> TuningFileError:
    return TuningFileError(
        f"the tuning file {path} {why}, and is left as it is; move it away, or name another in TILEWRIGHT_TUNING_FILE"
    )
