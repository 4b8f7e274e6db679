"""A rename in PyTorch disables one feature with a clear message, and never the array functions."""

import ast
import collections
import ctypes
import os
import sys
import threading
from pathlib import Path

import pytest

import tilewright
from tilewright.arrays.frameworks import pytorch_private

from support.matmuls import run_python

SCRIPT = Path(__file__).with_name("without_private_names.py").read_text()


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "attr", None) or getattr(node, "id", None)


def private_uses(tree):
    """The private names that a module imports from PyTorch, or reads from anything but `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
            yield from (path for path in paths if path.startswith("torch.") and "._" in path)
        elif isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__"):
            owner = ast.unparse(node.value)
            if owner != "self":
                yield f"{owner}.{node.attr}" if "torch" in owner.split(".") else node.attr


def test_no_other_module_names_a_private_attribute_of_pytorchs():
    """Any private attribute counts as PyTorch's unless Tilewright or the standard library defines it."""
    trees = {path: ast.parse(path.read_text()) for path in Path(tilewright.__file__).parent.rglob("*.py")}
    known = {name for tree in trees.values() for name in defined_names(tree)}
    known |= {*dir(collections.namedtuple("Fields", "")), *dir(threading.Lock()), *dir(sys), *dir(os), *dir(ctypes)}
    found = {path.name: names for path, tree in trees.items() if (names := set(private_uses(tree)) - known)}
    assert found == {"pytorch_private.py": {"_current_level", "_forward_hooks", "_forward_pre_hooks"}}


def test_this_pytorch_has_every_name(device):
    missing = {key for key in pytorch_private.NAMES if not pytorch_private.has(key)}
    assert missing <= ({"current_stream", "current_device"} if device == "cpu" else set())


def test_without_any_of_the_names(device):
    run_python(SCRIPT, device, ",".join(key for key in pytorch_private.NAMES if key != "dispatch_modes"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("part", range(4))
def test_without_each_name_in_turn(part, device):
    run_python(SCRIPT, device, *list(pytorch_private.NAMES)[part::4])


def test_hooks_that_cannot_be_found_are_not_taken_for_none():
    with pytest.raises(tilewright.SetupError, match=r"no torch\.nn\.Module\._forward_hooks, which quantize_ needs"):
        pytorch_private.has_forward_hooks(object())
