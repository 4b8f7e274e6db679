"""The names in `include` and `exclude`."""

import difflib
from collections.abc import Iterable
from typing import Any

from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.torch.takeover.entries import Overload
from tilewright.torch.takeover.tables import overloads

# PyTorch's functions that reach the takeover under other names.
_BEHIND = {
    "matmul": ("mm", "bmm"),
    "linear": ("addmm", "mm"),
    "cross_entropy": ("_log_softmax", "nll_loss_forward"),
    "to": ("copy_",),
    "contiguous": ("copy_",),
}


def named(names: Any, role: str) -> set[str]:
    """The full names of the overloads that the argument called `role` stands for."""
    if not isinstance(names, Iterable):
        raise ArgumentTypeError(f"{role} is {names!r}; it must be a list of names, such as ['add', 'aten::mul.Tensor']")
    meanings: dict[str, set[str]] = {}
    for overload in overloads().values():
        for spelling in _spellings(overload):
            meanings.setdefault(spelling, set()).add(overload.name)
    chosen: set[str] = set()
    for name in [names] if isinstance(names, str) else names:
        if not isinstance(name, str):
            raise ArgumentTypeError(f"{role} holds {name!r}; it must hold names, such as 'add' or 'aten::add.Tensor'")
        if (short := name.removeprefix("aten::").removeprefix("aten.")) not in meanings:
            close = " or ".join(map(repr, _BEHIND.get(short) or difflib.get_close_matches(short, meanings)))
            raise ArgumentError(
                f"{role} names {name!r}, which is not an operator that Tilewright takes over"
                + (f"; did you mean {close}?" if close else "")
            )
        chosen |= meanings[short]
    return chosen


def _spellings(overload: Overload) -> set[str]:
    """An operator's name stands for all its forms, and with an underscore for those in place."""
    short = overload.name.removeprefix("aten::")
    return {overload.operator, short.partition(".")[0], short if "." in short else f"{short}.default"}
