"""Freezes a user's function, so that a later pass uses the values that an earlier one did."""

from types import CellType, FunctionType
from typing import Any

from tilewright.base.errors import GradientError
from tilewright.lang.joins import UNSET, contents
from tilewright.lang.keys import Opaque, global_names, key_of
from tilewright.lang.origins import is_library


class Frozen:
    """A copy of a function, or of a tuple of functions, that keeps the values which it captures now."""

    def __init__(self, function: Any, name: str) -> None:
        self.function, self._name = _copied(function), name
        self.key = key_of(self.function, name)

    def is_unchanged(self) -> bool:
        return type(self.key) is Opaque or bool(key_of(self.function, self._name) == self.key)

    def require_unchanged(self) -> None:
        """Refuses to go on if state that could not be copied has changed."""
        if not self.is_unchanged():
            raise GradientError(
                f"a value that the {self._name} reads has changed since the forward pass; pass it as an argument"
            )


def _copied(x: Any) -> Any:
    if type(x) is tuple:
        return tuple(map(_copied, x))
    if type(x) is not FunctionType or is_library(x.__globals__.get("__name__")):
        return x
    cells = tuple(CellType() if (held := contents(cell)) is UNSET else CellType(held) for cell in x.__closure__ or ())
    read = global_names(x)  # A copy of the other globals would keep their arrays alive.
    scope = {name: held for name, held in x.__globals__.items() if name in read or name.startswith("__")}
    copy = FunctionType(x.__code__, scope, x.__name__, x.__defaults__, cells)
    vars(copy).update(vars(x))
    copy.__kwdefaults__ = x.__kwdefaults__
    return copy
