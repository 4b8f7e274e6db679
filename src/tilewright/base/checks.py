"""Checks on the numbers that callers pass."""

import operator
from typing import Any

from tilewright.base.errors import ArgumentError, ArgumentTypeError


def integer(name: str, value: Any, low: int | None = None, high: int | None = None) -> int:
    """Returns `value` as an int, which must lie from `low` to `high` if `low` is given."""
    try:
        number = operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{name} is {value!r}; it must be an integer") from None
    if low is not None and (number < low or (high is not None and number > high)):
        allowed = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ArgumentError(f"{name} is {number}; it must be {allowed}")
    return number


def dimensions(name: str, value: Any, limits: tuple[int, int, int]) -> tuple[int, int, int]:
    """Returns an integer, or one to three of them, as (x, y, z)."""
    sizes = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not 1 <= len(sizes) <= 3:
        raise ArgumentError(f"{name} is {value!r}; it must have one to three sizes")
    x, y, z = (
        integer(f"{name}.{axis}", size, 1, limit)
        for axis, size, limit in zip("xyz", (*sizes, 1, 1), limits, strict=False)
    )
    return x, y, z
