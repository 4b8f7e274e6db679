"""Runs the compiler in threads, so that several kernels compile at once while tracing goes on."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from tilewright.base.errors import warn
from tilewright.runtime import rehearsals
from tilewright.targets.target import Binary

Job = Callable[[Callable[[str], None]], Binary]  # It is given the function to warn with.

_required: ContextVar[list["Build"] | None] = ContextVar("required builds", default=None)
_only_compiling = ContextVar("only compiling", default=False)
_may_wait = ContextVar("may wait", default=True)
_running: set[threading.Event] = set()  # Each is set when its build ends.

is_only_compiling = _only_compiling.get


class StillCompiling(Exception):
    """A binary was asked for inside `without_waiting`, and is not there yet."""


class Build:
    """A binary, or the job that makes it. A job that has failed runs again when the binary is next asked for."""

    def __init__(self, work: Binary | Job) -> None:
        self._outcome: Binary | Exception | None = work if isinstance(work, Binary) else None
        self._job = None if isinstance(work, Binary) else work
        self._ended: threading.Event | None = None
        self._warnings: list[str] = []

    @property
    def is_running(self) -> bool:
        return self._ended in _running

    def require(self) -> None:
        """Waits for the binary, or leaves that to the end of the `side_by_side` block that it is called in."""
        if self._job is not None:
            if (required := _required.get()) is not None:
                self._start()
                required.append(self)
            else:
                self.result()

    def result(self) -> Binary:
        """Returns the binary. While it waits, it rehearses the pass in progress, whose kernels then compile too."""
        while (job := self._job) is not None:
            if rehearsals.offer.get() is not None or not _may_wait.get():
                self._start()
                if self.is_running:
                    if not _may_wait.get():
                        raise StillCompiling
                    rehearsals.rehearse()
            if (ended := self._ended) is not None and ended in _running:
                ended.wait()
            if (outcome := self._outcome) is None:
                outcome = self._outcome = job(warn)
            if isinstance(outcome, Exception):
                self._outcome = None
                raise outcome
            self._job = None
        while self._warnings:
            warn(self._warnings.pop())
        assert isinstance(self._outcome, Binary)
        return self._outcome

    def _start(self) -> None:
        if (job := self._job) is None or self._outcome is not None or self.is_running:
            return
        # A thread of autograd's would start a daemon, and a process that ends during a compile aborts.
        _running.add(ended := threading.Event())
        self._ended = ended
        try:
            threading.Thread(target=self._run, args=(job, ended), name="tilewright", daemon=False).start()
        except RuntimeError:  # Python is ending, or has no thread to give. `result` then runs the job.
            _end(ended)

    def _run(self, job: Job, ended: threading.Event) -> None:
        try:
            with _cores():
                self._outcome = job(self._warnings.append)
        except Exception as error:
            self._outcome = error
        finally:
            _end(ended)


def _end(ended: threading.Event) -> None:
    _running.discard(ended)
    ended.set()


@contextlib.contextmanager
def side_by_side() -> Iterator[None]:
    """The kernels that the block asks for compile at once. The outermost such block waits for them at its end."""
    if _required.get() is not None:
        yield
        return
    required: list[Build] = []
    token = _required.set(required)
    try:
        yield
    finally:
        _required.reset(token)
    for build in required:
        build.result()


@contextlib.contextmanager
def only_compiling() -> Iterator[None]:
    """The plans that the block makes are empty, and their kernels compile in the background."""
    tokens = _required.set([]), _only_compiling.set(True)
    try:
        yield
    finally:
        _required.reset(tokens[0])
        _only_compiling.reset(tokens[1])


@contextlib.contextmanager
def without_waiting() -> Iterator[None]:
    """Where the block would wait for a kernel, it raises `StillCompiling`. That kernel compiles in the background."""
    token = _may_wait.set(False)
    try:
        yield
    finally:
        _may_wait.reset(token)


def are_running() -> bool:
    """Says whether any kernel is being compiled in a thread."""
    return bool(_running)


def finish() -> None:
    """Waits for the kernels that are being compiled in threads."""
    for ended in _running.copy():
        ended.wait()


@functools.cache
def _cores() -> threading.Semaphore:
    return threading.Semaphore(len(os.sched_getaffinity(0)))


def _forget_threads() -> None:
    _running.clear()
    _cores.cache_clear()


os.register_at_fork(after_in_child=_forget_threads)
