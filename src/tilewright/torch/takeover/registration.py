"""Kernels in the place of PyTorch's own, beside those of other libraries.

The dispatcher keeps a stack of kernels for each overload and key. A kernel hands a call down through a handle, which
raises once its kernel has been removed. So ours go only on kernels that are never removed, and stay while they are
under another.
"""

import collections
import contextlib
import functools
import re
import time
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import torch

from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.torch.takeover.warm import Kernel

_GRACE_SECONDS = 30
_REGISTERED_IN_CPP = re.compile(r"\.(cpp|cc|cu):\d")  # A handle's repr names the line that registered its kernel.


class _Slot:
    """Our place in one stack. It calls a kernel that can be changed, and `idle` is the one for between takeovers."""

    def __init__(self, name: str, key: str, kernel: Kernel, idle: Kernel, alias: str | None) -> None:
        self.beneath, self.idle = torch.library.get_kernel(name, key), idle
        self.library, self._forwarder = torch.library.Library("aten", "IMPL"), functools.partial(kernel)
        self.library.impl(name.removeprefix("aten::"), self._forwarder, alias or key, allow_override=True)
        self.handle = torch.library.get_kernel(name, key)

    def redirect(self, kernel: Kernel) -> None:
        """A `partial` forwards in C, so a warm call pays for no Python frame."""
        self._forwarder.__setstate__((kernel, (), {}, None))  # type: ignore[attr-defined]


_slots: dict[tuple[str, str], _Slot] = {}

# Removing a kernel frees it, though another thread may be inside it, waiting for the GIL. A handle keeps it alive.
_retired: collections.deque[tuple[float, Any]] = collections.deque()

_paused = contextlib.ExitStack()  # Closing it brings back the kernels that PyTorch has written in Python.


@contextlib.contextmanager
def changing(names: Collection[str]) -> Iterator[None]:
    """The block in which kernels are registered for these overloads. After an error, none is left."""
    try:
        with _overriding():
            _pause_python_kernels(names)
            yield
    except BaseException:
        remove_all()
        raise


def builtin_kernel(name: str, key: str) -> Any:
    """A handle of the C++ kernel that ours hands calls back to, or None if a library has put a Python one over it."""
    if (slot := _slots.get((name, key))) is not None:
        return slot.beneath
    kernel = torch.library.get_kernel(name, key)
    return kernel if _REGISTERED_IN_CPP.search(repr(kernel)) else None


def register(name: str, key: str, kernel: Kernel, idle: Kernel, alias: str | None = None) -> None:
    """Puts `kernel` over the built-in one. `idle` takes its place if `remove_all` finds it under another.

    If `key` has its kernel from an `alias` key, which stands for many, ours is registered there.
    """
    if (slot := _slots.get((name, key))) is None:
        _slots[name, key] = _Slot(name, key, kernel, idle, alias)
    else:
        slot.redirect(kernel)


def remove_all() -> None:
    """Gives every overload back."""
    now = time.monotonic()
    while _retired and _retired[0][0] < now - _GRACE_SECONDS:
        _retired.popleft()
    for (name, key), slot in list(_slots.items()):
        if repr(torch.library.get_kernel(name, key)) == repr(slot.handle):
            private.destroy_library(_slots.pop((name, key)).library)
            _retired.append((now, slot.handle))
        else:
            slot.redirect(slot.idle)
    with _overriding():
        _paused.close()


def _pause_python_kernels(names: Collection[str]) -> None:
    """PyTorch 2.13 has Python kernels of its own, and rebuilds them on any change of settings unless they are off."""
    if (backend := getattr(torch.backends, "python_native", None)) is not None:
        theirs = {operator for dsl in backend.all_dsls for operator in backend.get_dsl_operations(dsl)}
        if shared := [operator for operator in theirs if f"aten::{operator}" in names]:
            _paused.enter_context(backend.operations_disabled(*shared))


@contextlib.contextmanager
def _overriding() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        yield
