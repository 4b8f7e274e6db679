"""Finds the syntax tree that a code object was compiled from."""

import ast
import functools
import linecache
import os
import pickle
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

from tilewright.lang.trace import LANGUAGE_DIRECTORY

Definition = ast.FunctionDef | ast.Lambda

PACKAGE_DIRECTORY = os.path.dirname(LANGUAGE_DIRECTORY.rstrip(os.sep)) + os.sep


def definition_of(code: CodeType, module_globals: dict[str, Any]) -> tuple[Definition, str | None] | None:
    """A private copy of the definition and the name of the class around it, or None if the source is not at hand."""
    for _ in range(2):
        text = "".join(linecache.getlines(code.co_filename, module_globals))
        if text and _is_current(code, text) and (found := _find(code, text)):
            return found
        linecache.checkcache(code.co_filename)
    return None


def _is_current(code: CodeType, text: str) -> bool:
    """Whether `text` still compiles to `code`. A file edited since its import would give another function."""
    if code.co_filename.startswith(PACKAGE_DIRECTORY) or not os.path.isfile(code.co_filename):
        return True
    # pytest compiles assertions to other code, which no plain compilation reproduces.
    return any("@pytest_ar" in inner.co_names for inner in _nested(code)) or code in _compiled(text)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _compile(text: str, flags: int) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the import has given them already
        try:
            return compile(text, "<source>", "exec", flags, dont_inherit=True)
        except (SyntaxError, ValueError):
            return compile("", "<source>", "exec", flags)


@functools.lru_cache(32)
def _compiled(text: str) -> frozenset[CodeType]:
    return frozenset(_nested(_compile(text, 0)))


@functools.lru_cache(32)
def _parsed(text: str) -> ast.AST:
    tree: ast.AST = _compile(text, ast.PyCF_ONLY_AST)
    return tree


def _around_line(node: ast.AST, line: int, owner: str | None) -> Iterator[tuple[Definition, str | None]]:
    """The definitions that start on `line`, outermost first."""
    for child in ast.iter_child_nodes(node):
        first = min(getattr(part, "lineno", 0) for part in (child, *getattr(child, "decorator_list", ())))
        if first <= line <= getattr(child, "end_lineno", line):
            if isinstance(child, Definition) and first == line:
                yield child, owner
            yield from _around_line(child, line, child.name if isinstance(child, ast.ClassDef) else owner)


def _find(code: CodeType, text: str) -> tuple[Definition, str | None] | None:
    found = [
        (node, owner)
        for node, owner in _around_line(_parsed(text), code.co_firstlineno, None)
        if getattr(node, "name", "<lambda>") == code.co_name
    ]
    if len(found) > 1:  # several lambdas on a line: take the innermost whose body holds all the instructions
        spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if a and b and c is not None and d]
        found = [(node, owner) for node, owner in found if spans and _holds(node.body, spans)][-1:]
    # Pickling is the quickest deep copy, and the bytes never leave this line.
    return (pickle.loads(pickle.dumps(found[0][0])), found[0][1]) if found else None


def _holds(node: Any, spans: list[tuple[tuple[int, int], tuple[int, int]]]) -> bool:
    start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    return all(start <= first and last <= end for first, last in spans)
