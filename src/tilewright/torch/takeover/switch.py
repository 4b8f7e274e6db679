"""`enable`, `disable` and `use`, and the names of the operators that they take."""

import contextlib
import difflib
import functools
import os
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.arrays.view import Device
from tilewright.base.errors import ArgumentError, ArgumentTypeError, SetupError
from tilewright.catalog.machine import detected
from tilewright.driver import nvrtc
from tilewright.runtime import native
from tilewright.runtime.compiled import target_of
from tilewright.targets.cpu import CPU
from tilewright.torch.takeover import adam, attention, policy, registration
from tilewright.torch.takeover.entries import Overload
from tilewright.torch.takeover.families import overloads
from tilewright.torch.takeover.originals import LEFT_ON_GPU, WORKAROUNDS, Original
from tilewright.torch.takeover.report import Report, Tally
from tilewright.torch.takeover.warm import kernel_for, unseen_by_dynamo
from tilewright.torch.takeover.watching import is_logging, watched

Names = str | Iterable[str] | None
# PyTorch's functions that reach the takeover under other names.
_BEHIND = {
    "matmul": ("mm", "bmm"),
    "linear": ("addmm", "mm"),
    "cross_entropy": ("_log_softmax", "nll_loss_forward"),
    "to": ("copy_",),
    "contiguous": ("copy_",),
}


def can_take(overload: Overload, key: str) -> bool:
    """Whether a kernel of ours may stand in for the overload's under this dispatch key."""
    return (overload.has_kernel(key) or overload.name == attention.NAME) and (
        key == "CPU" or overload.name not in LEFT_ON_GPU
    )


def takeable() -> dict[str, Overload]:
    """The families' overloads, Adam's and attention's, by their full names."""
    return {**overloads(), **adam.overloads(), attention.NAME: attention.overload()}


class _Takeover:
    """The checked settings of `enable`, and the counts that go with them."""

    def __init__(self, include: Names, exclude: Names, device: Any, force: bool, check: bool) -> None:
        for name, switch in (("force", force), ("check", check)):
            if not isinstance(switch, bool):
                raise ArgumentTypeError(f"{name} is {switch!r}; it must be True or False")
        private.require(private.TAKEOVER)
        known = takeable()
        if include is None:
            chosen = {name for name, x in known.items() if force or x.operator in policy.BY_DEFAULT}
        else:
            chosen = _named(include, "include")
        chosen -= _named(() if exclude is None else exclude, "exclude")
        self.key, self.device, self.force, self.check = _dispatch_key(device), str(device), force, check
        self.tallies = {name: Tally() for name in sorted(chosen) if can_take(known[name], self.key)}
        self.report = Report(self.tallies)

    def register(self) -> None:
        """Puts its kernels in the place of PyTorch's."""
        known = takeable()
        with registration.changing(self.tallies):
            for name, tally in self.tallies.items():
                self._take(known[name], tally)
            for name, workaround in WORKAROUNDS.items() if self.tallies else ():
                if registration.builtin_kernel(name, self.key) is not None:
                    registration.register(name, self.key, unseen_by_dynamo(workaround), workaround)

    def _take(self, overload: Overload, tally: Tally) -> None:
        if (builtin := registration.builtin_kernel(overload.name, self.key)) is None:
            tally.declined.setdefault("another library has registered a kernel for it", 0)
            return
        original = Original(overload, self.key, builtin, tally)
        is_watched, alias = self.check or is_logging(), None
        if overload.name == attention.NAME:
            make = functools.partial(attention.kernel_for, original, self.device, self.force, tally)
            alias = attention.ALIAS
        elif overload.operator in policy.OPTIMIZERS:
            make = functools.partial(adam.kernel_for, overload, self.force, tally)
        else:
            make = functools.partial(kernel_for, overload, self.force, tally, original=None if is_watched else original)
        kernel = watched(overload, original, make, self.check) if is_watched else make(original.hand_back)
        registration.register(overload.name, self.key, kernel, original.pass_on, alias)


_lock = threading.RLock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
_levels: dict[object, _Takeover | None] = {None: None}  # Each open `use` block adds one. The last is in force.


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
        check: Compares each served call with PyTorch, and raises `MismatchError` at the first that differs.
    """
    takeover = _Takeover(include, exclude, device, force, check)
    _replace(takeover)
    return takeover.report


def disable() -> None:
    """Gives every operator back to PyTorch."""
    _replace(None)


@contextlib.contextmanager
def use(
    *, include: Names = None, exclude: Names = None, device: Any = "cuda", force: bool = False, check: bool = False
) -> Iterator[Report]:
    """`enable` for the length of a `with` block, after which what was in force before comes back."""
    takeover, level = _Takeover(include, exclude, device, force, check), object()
    try:
        with _lock:
            _levels[level] = None
            _replace(takeover)
        yield takeover.report
    finally:
        with _lock:  # Blocks in several threads may end in any order.
            del _levels[level]
            _replace(_levels[next(reversed(_levels))])


def _replace(takeover: _Takeover | None) -> None:
    """Puts a takeover in force, at the last level."""
    with _lock:
        registration.remove_all()
        _levels[level := next(reversed(_levels))] = None
        if takeover is not None:
            takeover.register()
            _levels[level] = takeover


def _dispatch_key(device: Any) -> str:
    if not isinstance(device, str | torch.device) or (kind := str(device)) not in ("cuda", "cpu"):
        raise ArgumentError(f"device is {device!r}; it must be 'cuda', which takes every GPU, or 'cpu'")
    if kind == "cuda" and not torch.cuda.device_count():
        raise SetupError("PyTorch has no CUDA device; pass device='cpu' to take over its operators on the CPU")
    vendor = detected(kind)
    # A takeover that could serve nothing is refused here, where the user sees why.
    if vendor.target == "cuda":
        nvrtc.version()
        _require_supported_gpu()
    elif vendor.target == "cpu":
        CPU.toolchain()
    native.make_table()
    return vendor.dispatch_key


def _require_supported_gpu() -> None:
    """One supported GPU is enough, since calls on the others are declined. Otherwise the first one says why not."""
    errors = []
    for ordinal in range(torch.cuda.device_count()):
        try:
            target_of(Device("cuda", ordinal))
        except SetupError as error:
            errors.append(error)
        else:
            return
    raise errors[0]


def _named(names: Names, role: str) -> set[str]:
    """The full names of the overloads that the argument called `role` stands for."""
    if not isinstance(names, Iterable):
        raise ArgumentTypeError(f"{role} is {names!r}; it must be a list of names, such as ['add', 'aten::mul.Tensor']")
    meanings: dict[str, set[str]] = {}
    for overload in takeable().values():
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
