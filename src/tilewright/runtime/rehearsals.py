"""Lets a pass of several operators name all its kernels as soon as it has to wait for one.

A pass offers a rehearsal, and one that finds its kernels in the cache never takes it up. The rehearsal runs the pass
on stand-ins, which are arrays with no memory. A call that is given one is planned and not launched, and its results
are stand-ins too. So nothing ever reads memory that was not written.
"""

import abc
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from tilewright.arrays.view import Device, View


class Rehearsal(abc.ABC):
    """An array library's bridge gives the stand-ins.

    Attributes:
        place: Where the real arrays lie, once it runs. A planner reads no memory there.
        takes_substitutes: Whether the pass would rather run a slower kernel that gives the same bits than wait.
    """

    __slots__ = ()
    place: Device
    takes_substitutes: bool

    @abc.abstractmethod
    def run(self) -> None:
        """Runs the pass on stand-ins. It does nothing the second time."""

    @abc.abstractmethod
    def is_stand_in(self, value: Any) -> bool:
        """Takes any value of a call."""

    @abc.abstractmethod
    def view(self, array: Any, name: str, stream: int) -> View:
        """Returns a view on `place` of an array or of a stand-in. Its address is made up."""

    @abc.abstractmethod
    def plan(self, planner: Any, call: Any) -> None:
        """Plans a call that has a stand-in among its values."""


offer: ContextVar[Rehearsal | None] = ContextVar("offered rehearsal", default=None)  # A pass sets this while it runs.
active: ContextVar[Rehearsal | None] = ContextVar("rehearsal", default=None)


def first_stand_in(values: Sequence[Any]) -> int | None:
    """Returns its position among a call's values, if the call is part of a rehearsal."""
    if (rehearsal := active.get()) is None:
        return None
    return next((slot for slot, x in enumerate(values) if rehearsal.is_stand_in(x)), None)


def rehearse() -> None:
    """Runs the rehearsal that is on offer, unless one is running already."""
    if (rehearsal := offer.get()) is None or active.get() is not None:
        return
    token = active.set(rehearsal)
    try:
        rehearsal.run()
    except Exception:  # The pass itself gives the error, or does what only real arrays allow.
        pass
    finally:
        active.reset(token)
