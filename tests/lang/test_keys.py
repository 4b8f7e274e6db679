"""A function's key changes when, and only when, it would trace to other code."""

import argparse
import collections
import contextvars
import dataclasses
import functools
import gc
import importlib
import runpy
import sys
import types
import weakref
from typing import NamedTuple

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright import lang
from tilewright.lang import origins
from tilewright.lang.keys import key_of
from tilewright.runtime import compiled

SCALE = 1
settings = types.ModuleType("settings")
settings.scale = 1


def helper(x):
    return x * SCALE


class Scaler:
    shift = 1

    def __init__(self, scale):
        self.scale, self.calls = scale, 0

    def __call__(self, x):
        return self.apply(x)

    def apply(self, x):
        return x * self.scale + self.shift

    @property
    def per_lane(self):
        return lang.lane_index() * self.scale


class Point(NamedTuple):
    x: int

    def scaled(self):
        return self.x * SCALE


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float


class Table(dict):
    pass


def key(function):
    result = key_of(function, "function")
    return hash(result), result


def capturing(value):
    return lambda x: (x, value)


def test_an_inline_lambda_has_one_key():
    scale, scaler = 2.0, Scaler(1)
    keys = set()
    for _ in range(3):
        scaler.calls += 1
        keys.add(key(lambda x, shift=[0.5]: tw.math.gelu(helper(x)) * scale + scaler.apply(shift[0])))
    assert len(keys) == 1


def values():
    return [
        *(None, 0, 1, 1.0, True, 0.0, -0.0, float("nan"), "1", b"1", range(0), range(1, 1), lang.int8, torch.int8),
        *((1,), (1.0,), [1], {1}, {1: 1}, {1: 2}, Table({1: 1}), collections.deque([Scaler(1)]), Point(1), Point(2)),
        *(np.float32(1), np.int32(1), np.ones(2), np.ones((1, 2)), np.zeros(2), Slotted(1), Slotted(2), Scaler(2)),
        *(types.SimpleNamespace(a=1), argparse.Namespace(a=1), collections.UserDict(a=1), Scaler(1).apply, helper),
        *(functools.partial(helper, 1), functools.partial(helper, 2), tw.math.exp, tw.math.floor, tw.math.ceil, abs),
        *(lang.function(capturing(1)), lang.function(capturing(2)), functools.cache(lambda x: x)),
    ]


def test_captured_values_have_a_key_each():
    first, second = ([key(capturing(value)) for value in values()] for _ in range(2))
    assert first == second
    assert len(set(first)) == len(first)


def test_a_change_behind_a_view_or_a_reference_gives_another_key():
    table, scaler, variable = {"scale": 1}, Scaler(1), contextvars.ContextVar("scale")
    functions = [capturing(x) for x in (table.values(), weakref.ref(scaler), variable, variable.get)]
    before = list(map(key, functions))
    assert list(map(key, functions)) == before
    table["scale"] = scaler.scale = 2
    variable.set(2)
    assert all(key(function) != old for function, old in zip(functions, before, strict=True))


@functools.wraps(tw.math.gelu)
def disguised(x):
    return x * SCALE


def importing(x):
    from settings import scale

    return x * scale


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * SCALE,
        lambda x: helper(x),
        lambda x: [helper(y) for y in x],
        lambda x, f=helper: f(x),
        lambda x, *, f=helper: f(x),
        capturing(Point(1)),
        capturing({"f": [helper]}),
        capturing(type("Generated", (), {"__module__": "builtins", "f": staticmethod(helper)})),
        lang.function(helper),
        functools.partial(helper),
        disguised,
    ],
)
def test_a_changed_global_gives_another_key(function, monkeypatch):
    before = key(function)
    monkeypatch.setitem(globals(), "SCALE", 2)
    assert key(function) != before


SCALER, TABLE = Scaler(1), Table()
TABLE.scale = helper.scale = 1


@pytest.mark.parametrize(
    ("function", "owner", "attribute"),
    [
        (lambda x: x * settings.scale, settings, "scale"),
        (capturing(settings), settings, "scale"),
        (importing, settings, "scale"),
        (lambda x: x * SCALER.scale, SCALER, "scale"),
        (lambda x: x * (SCALER if x else settings).scale, SCALER, "scale"),
        (lambda x: x * SCALER.per_lane, SCALER, "scale"),
        (lambda x: SCALER(x), SCALER, "scale"),
        (SCALER.apply, SCALER, "scale"),
        (SCALER, Scaler, "shift"),
        (lambda x: Scaler(1).apply(x), Scaler, "apply"),
        (capturing(TABLE), TABLE, "scale"),
        (capturing(helper), helper, "scale"),
    ],
)
def test_a_changed_attribute_gives_another_key(function, owner, attribute, monkeypatch):
    monkeypatch.setitem(sys.modules, "settings", settings)
    before = key(function)
    monkeypatch.setattr(owner, attribute, 2)
    assert key(function) != before


def test_a_changed_helper_or_default_gives_another_key(monkeypatch):
    def function(x, scale=1):
        return helper(x) * scale

    keys = {key(function)}
    function.__defaults__ = (2,)
    keys.add(key(function))
    monkeypatch.setitem(globals(), "helper", lambda x: x)
    keys.add(key(function))
    assert len(keys) == 3


def test_a_module_named_like_one_of_pythons_is_still_the_users(tmp_path, monkeypatch):
    (tmp_path / "sched.py").write_text("SCALE = 1\ndef function(x):\n    return x * SCALE\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "sched", None)
    del sys.modules["sched"]
    origins.is_library.cache_clear()
    module = importlib.import_module("sched")
    before = key(module.function)
    module.SCALE = 2
    assert key(module.function) != before


def test_helpers_that_all_call_each_other(tmp_path):
    calls = " + ".join(f"f{i}(x)" for i in range(30))
    (tmp_path / "user.py").write_text("".join(f"def f{i}(x):\n    return {calls} + SCALE\n" for i in range(30)))
    first, second = (runpy.run_path(str(tmp_path / "user.py"), {"SCALE": scale})["f0"] for scale in (1, 2))
    assert key(first) == key(first) != key(second)


def test_a_captured_array_is_refused_by_name():
    bias, scaler, large = torch.ones(3), Scaler(torch.ones(3)), np.ones(5000)
    for function, name in [
        (lambda x: x + bias, "bias"),
        (lambda x: x + bias.sum(), "bias"),
        (lambda x: x + large[0], "large"),
        (lambda x, weight=bias: x + weight, "weight"),
        (scaler.apply, "self.scale"),
        (capturing({"w": bias}), r"value\['w'\]"),
    ]:
        with pytest.raises(TypeError, match=f"`{name}` is an array"):
            key(function)


def test_a_key_keeps_no_array_alive():
    scaler = Scaler(2)
    scaler.weights = torch.ones(3)
    reference = weakref.ref(scaler.weights)
    keys = key(scaler.apply), key((lambda owner: lambda x: x / owner.weights.shape[0])(scaler))
    del scaler
    assert reference() is None
    assert keys[0] != keys[1]


@tw.kernel
def apply(function, x):
    x[0] = function(x[0])


def test_a_compiled_kernel_keeps_no_array_alive(device):
    scaler, x = Scaler(2), torch.ones(1, 1, device=device)
    scaler.weights = torch.ones(3)
    reference = weakref.ref(scaler.weights)
    apply.launch(scaler.apply, x[0], grid=1, block=1)
    assert tw.matmul(x, x, epilogue=scaler.apply).item() == 19
    del scaler
    gc.collect()
    assert reference() is None


def test_a_kernel_is_traced_once_for_each_key(device, monkeypatch):
    traces, real = [], compiled.trace_kernel
    monkeypatch.setattr(compiled, "trace_kernel", lambda *arguments: traces.append(1) or real(*arguments))
    x = torch.ones(1, device=device)
    for scale in (2, 2, 3, 2, 3):
        apply.launch(lambda value: value * scale, x, grid=1, block=1)  # noqa: B023
    assert (x.item(), len(traces)) == (72, 2)
