"""Freezes a user's function, so that a later pass, or a graph, uses the values that the function read at the call."""

from typing import Any

from tilewright.base.bounded import BoundedDict
from tilewright.base.errors import GradientError
from tilewright.lang.keys import Opaque, key_of
from tilewright.ops.snapshots import Reader, shallow_copy, snapshot


class Frozen:
    """A snapshot of a function, or of a tuple of functions and Nones.

    Attributes:
        function, key: The snapshot and its key.
        bound: The operators that hold it, by the operator that each is a copy of.
    """

    def __init__(self, function: Any, name: str, is_whole: bool) -> None:
        self.function, self.key, self.name, self._is_whole = function, key_of(function, name), name, is_whole
        self.bound: dict[Any, Any] = {}

    def is_unchanged(self) -> bool:
        """Says whether the state that could not be copied is as it was. A function with no key cannot tell."""
        return self._is_whole or type(self.key) is Opaque or bool(key_of(self.function, self.name) == self.key)

    def require_unchanged(self, since: str = "the forward pass") -> None:
        """Refuses to go on if state that could not be copied has changed."""
        if not self.is_unchanged():
            raise changed_error(self.name, since)


def changed_error(name: str, since: str = "the forward pass") -> GradientError:
    """Returns the error for a function that no longer reads what it did."""
    return GradientError(f"a value that the {name} reads has changed since {since}; pass it as an argument")


_frozen: BoundedDict[Any, Frozen] = BoundedDict(1024)


def freeze(function: Any, name: str, reader: Reader | None = None) -> Frozen:
    """Returns a snapshot of the function as it is now. Equal functions share one."""
    key = key_of(function, name)
    if (frozen := _frozen.get((key, name))) is None or not frozen.is_unchanged():
        frozen = _faithful_snapshot(function, name, reader or Reader(), key) or Frozen(
            shallow_copy(function), name, False
        )
        if type(key) is not Opaque:
            _frozen[key, name] = frozen
    return frozen


def _faithful_snapshot(function: Any, name: str, reader: Reader, key: Any) -> Frozen | None:
    """Returns None unless the snapshot is sure to trace as the function does, whose key is `key`.

    An object that is not copied may hold one that is, and would then tell the two apart. Keys show that.
    """
    try:
        copy, is_whole, met_unknown = snapshot(function, name, reader)
        frozen = Frozen(copy, name, is_whole)
    except Exception:  # The user's objects may raise anything, and the function works without a snapshot.
        return None
    return frozen if (not met_unknown if type(key) is Opaque else frozen.key == key) else None
