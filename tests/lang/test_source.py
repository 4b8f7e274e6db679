"""Rewriting needs a function's source, and must never use the source of another."""

import ast
import linecache
import runpy
import sys
import textwrap

import numpy as np
import pytest

from support.kernels import Cases, error_of, mapped

LARGER = "def function(a, b):\n    if a > b:\n        return a\n    return b\n"


@pytest.fixture
def load(tmp_path):
    def run(text):
        (tmp_path / "user.py").write_text(textwrap.dedent(text))
        return runpy.run_path(str(tmp_path / "user.py"))["function"]

    return run


def agrees(function, device):
    Cases([function]).check(function, device)


@pytest.mark.parametrize(
    "edited",
    [
        LARGER.replace(">", "<"),
        LARGER.replace("return a", "return 1"),
        "def function(a, b):\n    if a > b:\n        return a\n        return b\n",
        "\n\n" + LARGER,
        "def function(:\n",
        "",
    ],
)
def test_a_branch_in_an_edited_file_is_refused(edited, load, tmp_path):
    function = load(LARGER)
    (tmp_path / "user.py").write_text(edited)
    error = error_of(function)
    assert error.startswith(f"{tmp_path / 'user.py'}:2: ")
    assert "unchanged source" in error


def test_straight_code_in_an_edited_file_runs_as_imported(load, tmp_path, device):
    function = load("def function(a, b):\n    return a + b\n")
    (tmp_path / "user.py").write_text("def function(a, b):\n    return a - b\n")
    agrees(function, device)


def test_a_reloaded_file_gives_the_new_code(load, device):
    old = load(LARGER)
    agrees(old, device)
    cases = Cases([old, load(LARGER.replace(">", "<") + "\n")])
    for function in cases:
        cases.check(function, device)


def test_lambdas_that_swap_places_are_told_apart(load, tmp_path, device):
    function = load("function, other = lambda a, b: a or b, lambda a, b: b or a\n")
    (tmp_path / "user.py").write_text("other, function = lambda a, b: b or a, lambda a, b: a or b\n")
    agrees(function, device)


def test_a_function_without_source_runs_unless_it_branches(device):
    agrees(eval("lambda a, b: a * b + 1"), device)
    assert "unchanged source" in error_of(eval("lambda a, b: a if a > b else b"))


def test_text_that_only_shares_the_file_name_is_not_used(monkeypatch, device):
    monkeypatch.setitem(linecache.cache, "<shared>", (0, None, ["lambda a, b: a - b\n"], "<shared>"))
    agrees(eval(compile("lambda a, b: a + b", "<shared>", "eval")), device)


def test_a_notebook_cell(monkeypatch, device):
    """A notebook keeps a cell's text in `linecache`, and compiles its statements one by one."""
    cell = "import operator\nif True:\n    import math\n" + LARGER.replace("a > b", "operator.gt(a, math.floor(2.5))")
    cell += "\nresult = function(1, 2)\n"
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, cell.splitlines(keepends=True), "<cell>"))
    scope = {"__name__": "__main__"}
    for statement in ast.parse(cell).body:
        exec(compile(ast.Module([statement], []), "<cell>", "exec"), scope)
    agrees(scope["function"], device)


def test_unusual_definitions(load, device):
    generic = "[T]" * (sys.version_info >= (3, 12))
    function = load(f'''
from __future__ import annotations
import operator

def identity(x):
    return x

@identity
def function{generic}(a, b, /, _tw=1, *, _tw_1=2):
    """A docstring with
text at the margin."""
    def inner(x: NotDefined) -> NotDefined:
        return x if x > _tw else _tw_1

    class Local:
        def method(self, x):
            return operator.neg(x) if x % 2 else x

    é = [a for a in range(3)]
    if a > b: a = é[2]; b += 1
    return inner(a) + Local().method(b)
''')
    agrees(function, device)


def test_a_long_elif_chain(load, device):
    arms = "".join(f"    elif a == {i}:\n        return {i * i}\n" for i in range(1, 60))
    function = load(f"def function(a):\n    if a < 1:\n        return -1\n{arms}    return 0\n")
    (result,) = mapped(lambda a: [function(a)], device, np.arange(64, dtype=np.int32))
    assert result.tolist() == [function(a) for a in range(64)]
