"""The JSON file of a run."""

import json
import os
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from tilewright.base.errors import ArgumentError, Error


class SaveError(Error, OSError):
    """The results could not be written."""


class Record:
    """Claims a new file before anything is measured, and gives it up if nothing ever is."""

    def __init__(self, path: Path) -> None:
        self.path, self._saved = path, False
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            raise ArgumentError(f"{path} already exists; remove it, or name another file") from None
        except OSError as error:
            raise ArgumentError(f"cannot create {path}: {error.strerror}") from None

    def save(self, results: dict[str, Any]) -> None:
        """Replaces the contents in one step, so that an interrupted run keeps what it had."""
        partial = self.path.with_name(f".tilewright-{os.getpid()}.partial")
        try:
            partial.write_text(json.dumps(results, indent=2) + "\n")
            partial.replace(self.path)
        except OSError as error:
            raise SaveError(f"cannot write the results to {self.path}: {error.strerror}") from None
        finally:
            partial.unlink(missing_ok=True)
        self._saved = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        if not self._saved:
            self.path.unlink(missing_ok=True)
