"""The helpers for rewritten expressions: `and`, `or`, `not`, chained comparisons, and builtins on run-time values."""

import builtins
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, KeysView, ValuesView
from typing import Any

from tilewright.base.errors import CompileError
from tilewright.lang.flow import Range, choose, condition, loop
from tilewright.lang.tables import is_numpy_array
from tilewright.lang.trace import active
from tilewright.lang.values import Value, where

_CONTAINERS = (tuple, list, set, frozenset, dict, KeysView, ValuesView)


def _is(a: Any, b: Any) -> bool:
    if a is not b and any(isinstance(x, Value) and isinstance(y, Value | int | float) for x, y in ((a, b), (b, a))):
        raise CompileError(f"`is` cannot compare {a!r} with {b!r}, since a run-time value has no identity; use ==")
    return a is b


def _in(item: Any, container: Any) -> Any:
    if isinstance(container, Range | range) and (isinstance(item, Value) or isinstance(container, Range)):
        start, stop, step = container.start, container.stop, container.step
        rising, falling = (start <= item) & (item < stop), (start >= item) & (item > stop)
        return where(step > 0, rising, falling & (step < 0)) & (item % step == start % step)
    if isinstance(container, Iterator):
        return _any(_equal(item, x) for x in container)
    if is_numpy_array(container) and isinstance(item, Value):
        container = container.ravel().tolist()
    if isinstance(container, _CONTAINERS) and (_has_value(item) or any(map(_has_value, container))):
        return _any([_equal(item, x) for x in container])
    return item in container


def _has_value(x: Any) -> bool:
    return isinstance(x, Value) or (isinstance(x, tuple | list) and any(map(_has_value, x)))


def _equal(a: Any, b: Any) -> Any:
    """Evaluates `a == b`, where either may be a run-time value or a sequence that holds some."""
    if not (_has_value(a) or _has_value(b)):
        return a is b or a == b
    if any(isinstance(a, kind) and isinstance(b, kind) for kind in (tuple, list)):
        return len(a) == len(b) and _all(map(_equal, a, b))
    return False if any(isinstance(x, tuple | list | str | None) for x in (a, b)) else a == b


def _any(items: Iterable[Any]) -> Any:
    """Returns whether an item is true. All those after a run-time one are computed."""
    items = iter(items)
    for x in items:
        if isinstance(x, Value):
            return functools.reduce(operator.or_, map(truth, items), condition(x))
        if x:
            return True
    return False


def _all(items: Iterable[Any]) -> Any:
    return negate(_any(map(negate, items)))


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
    """Evaluates `bool(x)`, at run time if need be."""
    return condition(x) if isinstance(x, Value) else bool(x)


def negate(x: Any) -> Any:
    """Evaluates `not x`."""
    return ~condition(x) if isinstance(x, Value) else not x


def both(first: Any, second: Callable[[], Any]) -> Any:
    """Evaluates `first and second()`."""
    return choose(first, second, lambda: first)


def either(first: Any, second: Callable[[], Any]) -> Any:
    """Evaluates `first or second()`."""
    return choose(first, lambda: first, second)


def chain(left: Any, comparison: str, right: Any, *rest: Any) -> Any:
    """Evaluates `left < right < rest[1]() < ...`, with each comparison named as in `ast`."""
    result = _COMPARISONS[comparison](left, right)
    return both(result, lambda: chain(right, rest[0], rest[1](), *rest[2:])) if rest else result


def subject(x: Any) -> Any:
    """Checks the subject of a `match`, whose patterns test types and identities."""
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
