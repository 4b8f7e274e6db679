"""Finds the syntax tree that a code object was compiled from."""

import __future__

import ast
import bisect
import dis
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
Found = tuple[Definition, str | None]

PACKAGE_DIRECTORY = os.path.dirname(LANGUAGE_DIRECTORY.rstrip(os.sep)) + os.sep
FUTURE_FLAGS = __future__.annotations.compiler_flag


def definition_of(code: CodeType, module_globals: dict[str, Any]) -> Found | None:
    """Returns a copy of the definition and the name of the class around it, or None if the source is not at hand.

    The text must still compile to `code`: a file edited since its import would give another function.
    """
    for _ in range(2):
        lines = linecache.getlines(code.co_filename, module_globals)
        # pytest compiles assertions to other code, which no plain compilation reproduces.
        if code.co_filename.startswith(PACKAGE_DIRECTORY) or any("@pytest_ar" in x.co_names for x in _nested(code)):
            return _find(code, "".join(lines))
        for text in (_statement_around(code, lines), "".join(lines)):
            if (fresh := _recompiled(code, text)) is not None:
                return _find(fresh, text)
        linecache.checkcache(code.co_filename)
    return None


def _statement_around(code: CodeType, lines: list[str]) -> str:
    """Guesses the top-level statement that holds `code`, which saves compiling the whole of a long file."""
    starts = [number for number, line in enumerate(lines) if line[:1].isidentifier() or line[:1] == "@"]
    last = max(line or 0 for inner in _nested(code) for _, _, line in inner.co_lines())
    first = max((number for number in starts if number < code.co_firstlineno), default=0)
    return "\n" * first + "".join(lines[first : min((n for n in starts if n >= last), default=len(lines))])


def _recompiled(code: CodeType, text: str) -> CodeType | None:
    module = _compile(text, code.co_flags & FUTURE_FLAGS)
    rivals = [x for x in _nested(module) if (x.co_name, x.co_firstlineno) == (code.co_name, code.co_firstlineno)]
    return code if code in rivals else next((x for x in rivals if _meaning(x) == _meaning(code)), None)


def _meaning(x: Any) -> Any:
    """Normalizes bytecode. Python compiles `name.method()` differently if it has compiled `import name` with it."""
    if not isinstance(x, CodeType):
        return x if isinstance(x, frozenset) else repr(x)
    kept = [step for step in dis.get_instructions(x) if step.opname not in ("PUSH_NULL", "EXTENDED_ARG", "NOP")]
    offsets = [step.offset for step in kept]
    steps = [
        (
            step.opname.replace("LOAD_METHOD", "LOAD_ATTR"),
            bisect.bisect_left(offsets, step.argval)
            if step.opcode in dis.hasjrel
            else (step.argval if step.opcode in dis.hasname else step.arg),
        )
        for step in kept
    ]
    signature = x.co_argcount, x.co_posonlyargcount, x.co_kwonlyargcount, x.co_flags
    return steps, signature, x.co_varnames, x.co_cellvars, x.co_freevars, [_meaning(c) for c in x.co_consts]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def compile_text(text: str, flags: int) -> Any:
    """Compiles a module. Python 3.11 fails if another thread parses meanwhile, so that failure is retried."""
    while True:
        try:
            return compile(text, "<source>", "exec", flags, dont_inherit=True)
        except SystemError as error:
            if "recursion depth mismatch" not in str(error):
                raise


@functools.lru_cache(64)
def _compile(text: str, flags: int) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the import has given them already
        try:
            return compile_text(text, flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        except (SyntaxError, ValueError):
            return compile_text("", flags)


def _around_line(node: ast.AST, line: int, owner: str | None) -> Iterator[Found]:
    """Yields the definitions that start on `line`, outermost first."""
    for child in ast.iter_child_nodes(node):
        first = min(getattr(part, "lineno", 0) for part in (child, *getattr(child, "decorator_list", ())))
        if first <= line <= getattr(child, "end_lineno", line):
            if isinstance(child, Definition) and first == line:
                yield child, owner
            yield from _around_line(child, line, child.name if isinstance(child, ast.ClassDef) else owner)


def _find(code: CodeType, text: str) -> Found | None:
    found = [
        (node, owner)
        for node, owner in _around_line(_compile(text, ast.PyCF_ONLY_AST), code.co_firstlineno, None)
        if getattr(node, "name", "<lambda>") == code.co_name
    ]
    if len(found) > 1:  # several lambdas share a line, so take the innermost whose body holds all the instructions
        spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if a and b and c is not None and d]
        found = [(node, owner) for node, owner in found if spans and _holds(node.body, spans)][-1:]
    # Pickling is the quickest deep copy, and the bytes never leave this line.
    return (pickle.loads(pickle.dumps(found[0][0])), found[0][1]) if found else None


def _holds(node: Any, spans: list[tuple[tuple[int, int], tuple[int, int]]]) -> bool:
    start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    return all(start <= first and last <= end for first, last in spans)
