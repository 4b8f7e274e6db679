"""Runs child processes, for what can be measured only once in a process."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec.structs import asdict

from tilewright.base.errors import Error
from tilewright.base.options import options
from tilewright.base.scratch import temporary_folder
from tilewright.bench.accuracy import WrongResultError

_TIMEOUT_SECONDS = 600


class ChildError(Error, RuntimeError):
    """A process that was to measure something failed."""


class Child:
    """A Python process that answers in lines that each hold a JSON object."""

    def __init__(self, case: str, arguments: Sequence[str], variables: Mapping[str, str]) -> None:
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
        environment |= {"TILEWRIGHT_AUTOTUNE": "0", "TILEWRIGHT_USE_TUNING": str(options.use_tuning)}
        with temporary_folder() as folder:  # the open file outlasts its name
            self._case, self._errors = case, (folder / "stderr").open("w+", errors="replace")
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        try:
            command = [sys.executable, "-P", *arguments]
            self._process: Any = subprocess.Popen(command, env=environment, bufsize=0, **pipes)
        except OSError as error:
            self._errors.close()
            raise ChildError(f"{case}: {error}") from None

    def proceed(self) -> None:
        """Closes its input, which it may be waiting for."""
        self._process.stdin.close()

    def answer(self) -> Any:
        """Waits for its next answer."""
        timer = threading.Timer(_TIMEOUT_SECONDS, self._process.kill)
        timer.start()
        try:
            for line in self._process.stdout:
                if line.startswith(b'{"'):
                    if "wrong" in (answer := json.loads(line)):
                        raise WrongResultError(answer["wrong"])
                    return answer
            status, late = self._process.wait(), timer.finished.is_set()
        finally:
            timer.cancel()
        self._errors.seek(0)
        how = f"gave no answer in {_TIMEOUT_SECONDS} s" if late else f"ended with status {status}"
        raise ChildError(f"{self._case}: the process {how}\n{self._errors.read().strip()}")

    def close(self) -> None:
        """Ends the process, which frees all that it holds."""
        with self._process:
            self._process.kill()
        self._errors.close()


def reply(work: Callable[[], Mapping[str, Any]]) -> None:
    """Sends the next answer from a child."""
    try:
        answer = work()
    except WrongResultError as error:
        answer = {"wrong": str(error)}
    except Error as error:
        sys.exit(str(error))
    print(json.dumps(answer, default=asdict), flush=True)
