"""What rewritten expressions call: `and`, `or`, `not`, chained comparisons, and builtins that meet run-time values."""

import builtins
import functools
import operator
from collections.abc import Callable
from typing import Any

from tilewright.lang.flow import choose, condition, loop
from tilewright.lang.values import Value, where

_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Is": operator.is_,
    "IsNot": operator.is_not,
    "In": lambda item, container: item in container,
    "NotIn": lambda item, container: item not in container,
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


def chain(left: Any, comparison: str, right: Callable[[], Any], *rest: Any) -> Any:
    """`left < right() < ...`, with each comparison named as in `ast`."""
    middle = right()
    result = _COMPARISONS[comparison](left, middle)
    return both(result, lambda: chain(middle, *rest)) if rest else result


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
