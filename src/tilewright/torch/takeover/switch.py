"""`enable`, `disable` and `use`."""

import contextlib
import difflib
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from tilewright.base.errors import ArgumentError, ArgumentTypeError, SetupError
from tilewright.catalog.vendor import detected
from tilewright.torch.takeover import policy
from tilewright.torch.takeover.entries import Overload
from tilewright.torch.takeover.originals import Original
from tilewright.torch.takeover.report import Report, Tally
from tilewright.torch.takeover.tables import overloads
from tilewright.torch.takeover.warm import kernel_for
from tilewright.torch.takeover.watching import is_logging, watched

Names = str | Iterable[str] | None


class _Takeover:
    """The checked settings of `enable`, and the counts that go with them."""

    def __init__(self, include: Names, exclude: Names, device: Any, force: bool, check: bool) -> None:
        for name, switch in (("force", force), ("check", check)):
            if not isinstance(switch, bool):
                raise ArgumentTypeError(f"{name} is {switch!r}; it must be True or False")
        if include is None:
            chosen = {name for name, x in overloads().items() if force or x.operator in policy.BY_DEFAULT}
        else:
            chosen = _named(include, "include")
        chosen -= _named(() if exclude is None else exclude, "exclude")
        self.key, self.force, self.check = _dispatch_key(device), force, check
        self.tallies = {name: Tally() for name in sorted(chosen) if overloads()[name].has_kernel(self.key)}
        self.report = Report(self.tallies)

    def register(self, library: Any) -> None:
        for name, tally in self.tallies.items():
            overload = overloads()[name]
            original = Original(overload, self.key, tally)
            if self.check or is_logging():
                kernel = watched(overload, original, self.force, tally, self.check)
            else:
                kernel = kernel_for(overload, self.force, tally, original.hand_back)
            library.impl(name.removeprefix("aten::"), kernel, self.key, allow_override=True)


_lock = threading.RLock()
_current: _Takeover | None = None
_library: Any = None


def enable(
    *, include: Names = None, exclude: Names = None, device: Any = "cuda", force: bool = False, check: bool = False
) -> Report:
    """Runs PyTorch's operators on Tilewright's kernels, in all threads, and returns a report that counts the calls.

    It replaces any takeover that is in force.

    Args:
        include: The operators to take, such as "add" or "aten::add.Tensor". By default, those that can be faster.
        exclude: Operators to leave alone.
        device: "cuda" or "cpu".
        force: Takes every operator, and serves a call even where PyTorch is faster.
        check: Compares each served call with PyTorch, and raises an error at the first that differs.
    """
    takeover = _Takeover(include, exclude, device, force, check)
    _install(takeover)
    return takeover.report


def disable() -> None:
    """Gives every operator back to PyTorch."""
    _install(None)


@contextlib.contextmanager
def use(
    *, include: Names = None, exclude: Names = None, device: Any = "cuda", force: bool = False, check: bool = False
) -> Iterator[Report]:
    """`enable` for the length of a `with` block, after which what was in force before comes back."""
    before = _current
    report = enable(include=include, exclude=exclude, device=device, force=force, check=check)
    try:
        yield report
    finally:
        _install(before)


def _install(takeover: _Takeover | None) -> None:
    global _current, _library
    with _lock:
        if _library is not None:
            _library._destroy()
        _current = _library = None
        if takeover is None:
            return
        library = torch.library.Library("aten", "IMPL")
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                takeover.register(library)
        except BaseException:
            library._destroy()
            raise
        _current, _library = takeover, library


def _dispatch_key(device: Any) -> str:
    if not isinstance(device, str | torch.device) or (kind := str(device)) not in ("cuda", "cpu"):
        raise ArgumentError(f"device is {device!r}; it must be 'cuda', which takes every GPU, or 'cpu'")
    if kind == "cuda" and not torch.cuda.device_count():
        raise SetupError("PyTorch has no CUDA device; pass device='cpu' to take over its operators on the CPU")
    return detected(kind).dispatch_key


def _named(names: Any, role: str) -> set[str]:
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
        if (short := name.removeprefix("aten::")) not in meanings:
            close = " or ".join(map(repr, difflib.get_close_matches(short, meanings)))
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
