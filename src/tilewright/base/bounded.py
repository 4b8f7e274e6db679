"""A dictionary that cannot grow without limit."""

import contextlib
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedDict(dict[K, V]):
    """Forgets its oldest entry when full. A hit costs what it costs in a plain dictionary."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity

    def __setitem__(self, key: K, value: V) -> None:
        while len(self) >= self.capacity and key not in self:
            with contextlib.suppress(RuntimeError, KeyError, StopIteration):  # another thread got there first
                del self[next(iter(self))]
        super().__setitem__(key, value)
