"""Loads the kernels and vendors that other packages offer through entry points."""

import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

KERNELS, VENDORS = "tilewright.kernels", "tilewright.vendors"

_loaded: set[str] = set()
_loading = threading.RLock()


def load_once(group: str, register: Callable[[Any], object]) -> None:
    """Registers what each entry point of `group` names. One that fails is left out, with a warning."""
    with _loading:
        if group in _loaded:
            return
        _loaded.add(group)
        for entry_point in _entry_points(group):
            try:
                register(entry_point.load())
            except Exception as error:
                message = f"the entry point {entry_point.name} = {entry_point.value} of {group} is left out: {error!r}"
                warnings.warn(message, stacklevel=1)


def _entry_points(group: str) -> Iterator[Any]:
    """Asking importlib.metadata parses every package's metadata, which takes longer than a first call may."""
    for folder in sys.path:
        with contextlib.suppress(OSError):
            for name in sorted(os.listdir(folder or ".")):
                if name.endswith((".dist-info", ".egg-info")) and _mentions(path := os.path.join(folder, name), group):
                    import importlib.metadata

                    yield from importlib.metadata.Distribution.at(path).entry_points.select(group=group)


def _mentions(distribution: str, group: str) -> bool:
    try:
        with open(os.path.join(distribution, "entry_points.txt"), "rb") as file:
            return group.encode() in file.read()
    except OSError:
        return False


os.register_at_fork(after_in_child=_loading._at_fork_reinit)  # type: ignore[attr-defined]
