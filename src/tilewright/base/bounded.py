"""A dictionary that cannot grow without limit."""

import contextlib
import weakref
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedDict(dict[K, V]):
    """Forgets its oldest entry when full. A hit costs what it costs in a plain dictionary."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity

    def __setitem__(self, key: K, value: V) -> None:
        self._make_room(key)
        super().__setitem__(key, value)

    def setdefault(self, key: K, default: V, /) -> V:
        self._make_room(key)
        return super().setdefault(key, default)

    def _make_room(self, key: K) -> None:
        while len(self) >= self.capacity and key not in self:
            with contextlib.suppress(RuntimeError, KeyError, StopIteration):  # another thread got there first
                del self[next(iter(self))]


_choices: "weakref.WeakValueDictionary[int, Choices[Any, Any]]" = weakref.WeakValueDictionary()


class Choices(BoundedDict[K, V]):
    """A cache of results that depend on the options and on the registered kernels and vendors."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        _choices[id(self)] = self


def forget_choices() -> None:
    """Empties every `Choices`."""
    for reference in _choices.valuerefs():
        if (cache := reference()) is not None:
            cache.clear()
