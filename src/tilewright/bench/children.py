"""New Python processes that answer a suite's requests. A request and an answer are each a line of JSON."""

import contextlib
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
_LAST_CHARACTERS = 4000  # An error quotes this much of what the process wrote.


class ChildError(Error):
    """A process ended, or gave no answer in time."""


class Child:
    """A process that runs Python with these arguments. Errors call it `case`."""

    def __init__(self, case: str, arguments: Sequence[str], variables: Mapping[str, str]) -> None:
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
        environment |= {"TILEWRIGHT_AUTOTUNE": "0", "TILEWRIGHT_USE_TUNING": str(options.use_tuning)}
        with temporary_folder() as folder:  # the open file outlasts its name
            self._case, self._errors = case, (folder / "stderr").open("w+", errors="replace")
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        try:
            self._process: Any = subprocess.Popen([sys.executable, "-P", *arguments], env=environment, **pipes)
        except OSError as error:
            self._errors.close()
            raise ChildError(f"{case}: {error}") from None

    def ask(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the object that the process gave to `serve`, and returns its answer."""
        with contextlib.suppress(BrokenPipeError):  # `answer` says how the process ended.
            os.write(self._process.stdin.fileno(), json.dumps([method, *arguments]).encode() + b"\n")
        return self.answer()

    def answer(self) -> Any:
        """Waits for its next answer."""
        timer = threading.Timer(_TIMEOUT_SECONDS, self._process.kill)
        timer.start()
        try:
            for line in self._process.stdout:
                if line.startswith(b'{"'):
                    if "wrong" in (answer := json.loads(line)):
                        raise WrongResultError(answer["wrong"])
                    return answer["value"]
            status, late = self._process.wait(), timer.finished.is_set()
        finally:
            timer.cancel()
        self._errors.seek(0)
        how = f"gave no answer in {_TIMEOUT_SECONDS} s" if late else f"ended with status {status}"
        raise ChildError(f"{self._case}: the process {how}\n{self._errors.read().strip()[-_LAST_CHARACTERS:]}")

    def kill(self) -> None:
        """Ends the process, and with it any wait for an answer."""
        self._process.kill()

    def close(self) -> None:
        """Ends the process, and waits until it has freed all that it holds."""
        with self._process:
            self.kill()
        self._errors.close()


def reply(work: Callable[..., Any], *arguments: Any) -> None:
    """Sends the next answer from a child."""
    try:
        answer = {"value": work(*arguments)}
    except WrongResultError as error:
        answer = {"wrong": str(error)}
    except Error as error:
        sys.exit(str(error))
    print(f"\n{json.dumps(answer, default=asdict)}", flush=True)  # A library may have left a line unfinished.


def serve(worker: object) -> None:
    """Answers requests with the worker's methods, until the parent ends."""
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        reply(getattr(worker, method), *arguments)
