"""The base of the components, which checks the types of their fields."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from tilewright.base.checks import integer
from tilewright.base.errors import ArgumentTypeError

Check = Callable[[str, Any], Any]


@dataclasses.dataclass(frozen=True)
class Component:
    """An integer field must be positive, unless it is `bounded` otherwise. A user's own fields are left alone.

    Whether the values suit the other components is for a `refusal` to say.
    """

    def __post_init__(self) -> None:
        owner: type = type(self)
        for name, label, check in _checks(owner):
            vars(self)[name] = check(label, getattr(self, name))


def bounded(default: int, low: int, high: int | None = None, kw_only: bool = False) -> int:
    """Returns a field for an integer from `low` to `high`."""
    check = functools.partial(integer, low=low, high=high)
    return dataclasses.field(default=default, metadata={"check": check}, kw_only=kw_only)


@functools.lru_cache(256)
def _checks(owner: Any) -> list[tuple[str, str, Check]]:
    declared: dict[str, Any] = {}
    for base in reversed(owner.__mro__):
        if base.__module__.startswith("tilewright.kernels."):
            declared |= inspect.get_annotations(base)
    checks = {x.name: x.metadata.get("check") or _check_of(declared.get(x.name)) for x in dataclasses.fields(owner)}
    return [(name, f"{owner.__name__}'s {name}", check) for name, check in checks.items() if check]


def _check_of(kind: Any) -> Check | None:
    if kind is bool or (isinstance(kind, type) and issubclass(kind, Component)):
        return functools.partial(_instance, kind)
    return {int: _count, int | None: _optional_count, tuple[int, int]: _pair}.get(kind)


def _instance(kind: type, name: str, value: Any) -> Any:
    if not isinstance(value, kind):
        wanted = "True or False" if kind is bool else f"an instance of {kind.__name__}"
        raise ArgumentTypeError(f"{name} is {value!r}; it must be {wanted}")
    return value


def _count(name: str, value: Any) -> int:
    return integer(name, value, 1)


def _optional_count(name: str, value: Any) -> int | None:
    return None if value is None else _count(name, value)


def _pair(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ArgumentTypeError(f"{name} is {value!r}; it must be two integers")
    return tuple(_count(f"{name}[{i}]", x) for i, x in enumerate(value))
