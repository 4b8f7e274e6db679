"""What rewritten expressions call: `and`, `or`, `not`, chained comparisons, and builtins that meet run-time values."""

import builtins
import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

from tilewright.base.errors import CompileError
from tilewright.lang.flow import choose, condition, loop
from tilewright.lang.trace import active
from tilewright.lang.values import Value, where


def _is(a: Any, b: Any) -> bool:
    if a is not b and any(isinstance(x, Value) and isinstance(y, Value | int | float) for x, y in ((a, b), (b, a))):
        raise CompileError(f"`is` cannot compare {a!r} with {b!r}, since a run-time value has no identity; use ==")
    return a is b


def _in(item: Any, container: Any) -> Any:
    if isinstance(item, Value) and isinstance(container, tuple | list | set | frozenset | range):
        return functools.reduce(operator.or_, [item == x for x in container], False)
    return item in container


_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Is": _is,
    "IsNot": lambda a, b: not _is(a, b),
    "In": _in,
    "NotIn": lambda item, container: negate(_in(item, container)),
}


def truth(x: Any) -> Any:
    """`bool(x)`, at run time if need be."""
    return condition(x) if isinstance(x, Value) else bool(x)


def negate(x: Any) -> Any:
    """`not x`."""
    return ~condition(x) if isinstance(x, Value) else not x


def both(first: Any, second: Callable[[], Any]) -> Any:
    """`first and second()`."""
    return choose(first, second, lambda: first)


def either(first: Any, second: Callable[[], Any]) -> Any:
    """`first or second()`."""
    return choose(first, lambda: first, second)


def chain(left: Any, comparison: str, right: Any, *rest: Any) -> Any:
    """`left < right < rest[1]() < ...`, with each comparison named as in `ast`."""
    result = _COMPARISONS[comparison](left, right)
    return both(result, lambda: chain(right, rest[0], rest[1](), *rest[2:])) if rest else result


def subject(x: Any) -> Any:
    """The subject of a `match`, whose patterns test types and identities."""
    if any(isinstance(item, Value) for item in (x if isinstance(x, tuple) else (x,))):
        raise CompileError(f"`match` needs a constant, and {x!r} is known only at run time; use if and elif")
    return x


def caught() -> None:
    """Opens an `except` block, and lets through the errors that Python itself would not have raised."""
    error, trace = sys.exception(), active.get()
    if trace is not None and error is not None:
        dropped = isinstance(error, NameError) and any(f"'{name}'" in str(error) for name in trace.dropped)
        if dropped or isinstance(error, CompileError):
            raise error


def named(x: Any, name: str) -> Any:
    """Lets generated code call a value what Python calls it."""
    if isinstance(x, Value) and x.hint is None:
        x.hint = name
    return x


def _range(*bounds: Any) -> Any:
    return loop(*bounds) if any(isinstance(x, Value) for x in bounds) else range(*bounds)


def _extreme(builtin: Callable[..., Any], beats: Callable[[Any, Any], Any], *items: Any, **keywords: Any) -> Any:
    candidates = tuple(items[0]) if len(items) == 1 else items
    if keywords or not any(isinstance(x, Value) for x in candidates):
        return builtin(candidates, **keywords)
    return functools.reduce(lambda best, x: where(beats(x, best), x, best), candidates)


BUILTINS: dict[int, Callable[..., Any]] = {
    id(builtins.range): _range,
    id(builtins.min): functools.partial(_extreme, min, operator.lt),
    id(builtins.max): functools.partial(_extreme, max, operator.gt),
}
