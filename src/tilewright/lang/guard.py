"""Refuses a change to Python state under run-time control flow.

A branch or a loop body is traced whatever happens at run time. Plain names are merged afterwards; a changed
attribute, list item or captured variable cannot be, and would silently take the traced value.
"""

import array
import collections
import functools
import gc
import itertools
import operator
import sys
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType, CellType, CodeType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

from tilewright.base.errors import CompileError
from tilewright.lang.ir import Symbol
from tilewright.lang.joins import UNSET, Names, contents, same
from tilewright.lang.origins import attributes, installed_package, is_library, is_users, members

# Each entry has a pattern that spells a part from the object's path and a key, and the parts by their keys.
Parts = list[tuple[str, dict[Any, Any]]]

_NAME, _ATTRIBUTE, _ITEM, _INSIDE = "{1}", "{0}.{1}", "{0}[{1!r}]", "{0}"
_LEAVES = (Symbol, int, float, str, bytes, type(None))
_WATCHED_LIBRARIES = ("tilewright.kernels", "types", "argparse", "collections", "torch.nn")


class Guard:
    """A record of all the state that a frame can reach, but for the `merged` variables.

    With `outer`, it has only what those values and the frame's free variables reach, which outlives the call. The
    frame is not kept: that would be a cycle, through which its callers' arrays would stay alive.
    """

    def __init__(self, frame: FrameType, merged: dict[str, CellType], outer: Names | None = None) -> None:
        self._merged, self._only_free = merged, outer is not None
        self._variables = self._variables_of(frame)
        self._records: list[tuple[Any, Any, Parts]] = []
        seen, package = set(map(id, merged.values())), installed_package(frame.f_globals.get("__name__"))
        roots = [*self._variables, (_NAME, outer or {}), (_NAME, {k: contents(cell) for k, cell in merged.items()})]
        queue = collections.deque([(None, roots)])
        while queue:
            parent, parts = queue.popleft()
            for pattern, items in parts:
                for key, x in _containers(items):
                    if id(x) not in seen and not _is_foreign(x, package) and (inner := _parts_of(x)):
                        seen.add(id(x))
                        path: Any = pattern, parent, key
                        self._records.append((path, x, inner))
                        queue.append((path, inner))

    def check(self, frame: FrameType, construct: str) -> None:
        """Raises if any of the state has changed."""
        _compare(None, self._variables, self._variables_of(frame), construct)
        for path, x, before in self._records:
            _compare(path, before, _parts_of(x), construct)

    def _variables_of(self, frame: FrameType) -> Parts:
        scope = frame.f_locals
        own = {name: scope.get(name, UNSET) for name in frame.f_code.co_freevars} if self._only_free else dict(scope)
        for name in (*self._merged, *itertools.filterfalse(str.isidentifier, own)):  # those are the rewriter's
            own.pop(name, None)
        return [(_NAME, own), (_NAME, _globals_of(frame.f_code, frame.f_globals))]


def _is_foreign(x: Any, package: str | None) -> bool:
    """Returns whether `x` is a class, a module or a top-level function of an installed package other than that one."""
    if isinstance(x, ModuleType | type):
        module = x.__name__ if isinstance(x, ModuleType) else x.__module__
    elif type(x) is FunctionType and not x.__closure__:
        module = x.__globals__.get("__name__", "")
    else:
        return False
    return installed_package(module) not in (None, package) and not is_library(module)


def _containers(items: dict[Any, Any]) -> Iterable[tuple[Any, Any]]:
    """Every branch looks at all the state, so a long list of values must cost no Python for each."""
    kinds = {kind for kind in set(map(type, items.values())) if not issubclass(kind, _LEAVES)}
    return itertools.compress(items.items(), map(kinds.__contains__, map(type, items.values()))) if kinds else ()


def _compare(path: Any, before: Parts, after: Parts, construct: str) -> None:
    for (pattern, old), (_, new) in zip(before, after, strict=True):
        if all(map(operator.is_, old.values(), new.values())) and list(old) == list(new):
            continue
        for key in old if len(new) <= len(old) else new:
            if not same(old.get(key, UNSET), new.get(key, UNSET)):
                raise CompileError(
                    f"`{_spell((pattern, path, key))}` is changed under this run-time {construct}, where only the "
                    "function's own names can be; keep it in a tw.lang.Variable or tw.lang.registers"
                )


def _spell(path: Any) -> str:
    return "" if path is None else str(path[0].format(_spell(path[1]), path[2]))


def _parts_of(x: Any) -> Parts:
    if type(x) is CellType:
        return [(_INSIDE, {0: contents(x)})]
    if type(x) is FunctionType:
        cells = dict(zip(x.__code__.co_freevars, x.__closure__ or (), strict=True))
        defaults = {0: x.__defaults__, 1: x.__kwdefaults__}
        return [(_NAME, cells | _globals_of(x.__code__, x.__globals__)), (_INSIDE, defaults), (_ATTRIBUTE, {**vars(x)})]
    if isinstance(x, ModuleType | type):
        return [(_ATTRIBUTE, members(x)), (_INSIDE, {0: getattr(x, "__bases__", 0)})] if is_users(x) else []
    parts: Parts = []
    if isinstance(x, list | tuple | collections.deque):
        parts.append((_ITEM, dict(enumerate(x))))
    elif isinstance(x, dict):
        parts += (_ITEM, dict(x)), (_INSIDE, dict(enumerate(x)))
    elif isinstance(x, set | frozenset):
        parts.append((_INSIDE, dict(enumerate(x))))
    elif isinstance(x, bytearray | array.array | getattr(sys.modules.get("numpy"), "ndarray", bytearray)):
        parts.append((_INSIDE, {0: x.tobytes() if hasattr(x, "tobytes") else bytes(x)}))
    elif isinstance(x, GeneratorType):
        parts.append((_INSIDE, {**x.gi_frame.f_locals, 0: x.gi_frame.f_lasti} if x.gi_frame else {}))
    elif isinstance(x, MethodType | BuiltinMethodType | functools.partial | property | staticmethod | classmethod):
        parts.append((_INSIDE, dict(enumerate(gc.get_referents(x)))))
    elif isinstance(x, Iterator) and not is_users(type(x)):  # `zip` and its like advance the iterators they wrap
        parts.append((_INSIDE, dict(enumerate((operator.length_hint(x), repr(x), *gc.get_referents(x))))))
    if type(x).__module__.startswith(_WATCHED_LIBRARIES) or is_users(type(x)):
        parts += (_ATTRIBUTE, attributes(x)), (_NAME, {type(x).__name__: type(x)})
    return parts


def _globals_of(code: CodeType, scope: Names) -> Names:
    return {} if is_library(scope.get("__name__")) else {name: scope.get(name, UNSET) for name in _names_in(code)}


@functools.lru_cache(1024)
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return tuple(dict.fromkeys(itertools.chain(code.co_names, *inner)))
