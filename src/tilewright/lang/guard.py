"""Refuses a change to Python state under run-time control flow.

A branch or a loop body is traced exactly once, whatever happens at run time. Plain names are merged afterwards; a
changed attribute, list item or captured variable cannot be, and would silently take the traced value.
"""

import collections
import contextlib
import functools
import operator
import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

from tilewright.base.errors import CompileError
from tilewright.lang.ir import Symbol
from tilewright.lang.origins import attributes, is_library

Contents = Callable[[], dict[Any, Any]]

_LEAVES = (Symbol, int, float, str, bytes, type(None))


class Guard:
    """A record of all the state that a frame can reach, but for the `merged` names."""

    def __init__(self, frame: types.FrameType, merged: Collection[str], roots: dict[str, Any] | None = None) -> None:
        self._merged = merged
        self._locals = _locals_of(frame)
        self._records: list[tuple[str, Contents, dict[Any, Any]]] = []
        self._seen: dict[int, object] = {}
        self._queue = collections.deque((self._locals if roots is None else roots).items())
        if roots is None:
            self._records.append(("{1}", lambda: self._unmerged(frame), self._unmerged(frame)))
        self._watch_globals(frame.f_code, frame.f_globals)
        while self._queue:
            self._visit(*self._queue.popleft())

    def check(self, construct: str) -> None:
        """Raises if any of the state has changed."""
        for pattern, contents, before in self._records:
            after = contents()
            for key in (*before, *after):
                if key not in before or key not in after or not _unchanged(before[key], after[key]):
                    raise CompileError(
                        f"`{pattern.format(repr(key), key)}` is changed under this run-time {construct}, where only "
                        "plain local names can be; keep it in a tw.lang.Variable or tw.lang.registers"
                    )

    def _unmerged(self, frame: types.FrameType) -> dict[str, Any]:
        return {name: x for name, x in _locals_of(frame).items() if name not in self._merged}

    def _watch(self, pattern: str, contents: Contents) -> None:
        before = contents()
        self._records.append((pattern, contents, before))
        self._queue.extend((pattern.format(repr(k), k), x) for k, x in before.items() if not isinstance(x, _LEAVES))

    def _watch_globals(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        if not is_library(scope.get("__name__")):
            names = _names_in(code)
            self._watch("{1}", lambda: {name: scope[name] for name in names if name in scope})

    def _visit(self, path: str, x: Any) -> None:
        if isinstance(x, _LEAVES) or id(x) in self._seen:
            return
        self._seen[id(x)] = x
        path = path.replace("{", "{{").replace("}", "}}")
        if isinstance(x, list | tuple | collections.deque | bytearray):
            self._watch(path + "[{0}]", lambda: dict(enumerate(x)))
        elif isinstance(x, dict):
            self._watch(path + "[{0}]", lambda: dict(x))
        elif isinstance(x, set):
            self._watch(path, lambda: dict.fromkeys(x))
        elif isinstance(x, types.FunctionType):
            self._visit_function(x)
        elif isinstance(x, types.MethodType | types.BuiltinMethodType):
            self._queue.extend(((path, x.__self__), (path, getattr(x, "__func__", None))))
        elif isinstance(x, functools.partial):
            self._queue.extend((path, part) for part in (x.func, x.args, x.keywords))
        elif isinstance(x, types.ModuleType | type):
            if not is_library(x.__name__ if isinstance(x, types.ModuleType) else x.__module__):
                self._watch(path + ".{1}", lambda: {k: v for k, v in vars(x).items() if not k.startswith("__")})
        elif isinstance(x, types.GeneratorType):
            self._watch(path, lambda: {**x.gi_frame.f_locals, 0: x.gi_frame.f_lasti} if x.gi_frame else {})
        elif isinstance(x, getattr(sys.modules.get("numpy"), "ndarray", ())):
            self._watch(path, lambda: {0: x.tobytes()})  # type: ignore[union-attr, unused-ignore]
        elif type(x).__module__.startswith(("tilewright.kernels", "types")) or not is_library(type(x).__module__):
            self._watch(path + ".{1}", lambda: attributes(x))
            self._queue.append((type(x).__name__, type(x)))
        elif isinstance(x, Iterator):
            self._watch(path, lambda: {0: operator.length_hint(x), 1: repr(x)})
            with contextlib.suppress(TypeError):  # enumerate, zip and map advance the iterators they wrap
                self._queue.append((path, x.__reduce__()[1] if type(x) in (enumerate, zip, map) else None))

    def _visit_function(self, function: types.FunctionType) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for name, x in _cell_contents(cells).items():
            if name in self._merged and self._locals.get(name) is x:  # the frame's own variable
                del cells[name]
        for name in set(self._merged) & cells.keys() - _cell_contents(cells).keys():
            del cells[name]
        self._watch("{1}", lambda: _cell_contents(cells))
        self._watch_globals(function.__code__, function.__globals__)
        self._queue.append((function.__name__, function.__defaults__))


def _unchanged(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str | bytes) and a == b)


def _locals_of(frame: types.FrameType) -> dict[str, Any]:
    return {name: x for name, x in frame.f_locals.items() if not name.startswith("_tw")}


def _cell_contents(cells: dict[str, types.CellType]) -> dict[str, Any]:
    contents = {}
    for name, cell in cells.items():
        with contextlib.suppress(ValueError):  # an empty cell
            contents[name] = cell.cell_contents
    return contents


def _names_in(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(c) for c in code.co_consts if isinstance(c, types.CodeType)))
