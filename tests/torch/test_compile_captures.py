"""What a user's function captures, in graphs and between the passes: it compiles once, and is never stale."""

import collections
import dataclasses
import enum
import functools
import gc
import logging
import math
import os
import sys
import weakref
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.fx.experimental.proxy_tensor import make_fx

import tilewright as tw
from tilewright.torch.bridge import registry

from support.matmuls import refused

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|prototype|deprecated)")

FACTOR = 2.0
THIS_MODULE = sys.modules[__name__]
ONE = torch.ones(1, 1)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def apply(x, function):
    return tw.matmul(x, x, epilogue=function)


def times(x, factor):
    return x * factor


def by_global(x):
    return times(x, FACTOR)


def by_factory(factor):
    return lambda x: x * factor


def power(x, factor, depth=1):
    return x * factor if depth == 0 else power(x, factor, depth - 1)


class Layer(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor, self.weight = factor, torch.nn.Parameter(torch.ones(3))

    @property
    def same_factor(self):
        return self.factor

    def scaled(self, x):
        return x * self.same_factor

    def forward(self, x):
        return apply(x, lambda y: y * self.factor)


class Scale(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor


@dataclasses.dataclass
class Scaler:
    factor: float
    function: object = times

    def __call__(self, x):
        return self.function(x, self.factor) if self.function is times else x


class Shared:
    factor = 0.0

    def __call__(self, x):
        return x * self.factor


class Derived(Scaler):
    @property
    def sign(self):
        return self.signed(1)

    @classmethod
    def signed(cls, x):
        return x

    def __call__(self, x):
        return super().__call__(x) if self.sign else x


class Table(dict):
    __getattr__ = dict.__getitem__


class Slotted:
    __slots__ = ("late",)


def late_factor(holder):
    return getattr(holder, "late", 2.0)


class Pair(NamedTuple):
    factor: float
    unused: int = 0


class Mode(enum.Enum):
    DOUBLE = 2.0
    TRIPLE = 3.0


def assigning(x, factor):
    state = Scaler(0.0)
    state.factor = factor
    result = apply(x, lambda y: y * state.factor)
    state.factor = 0.0
    return result


def assigning_a_global(x, factor):
    global FACTOR
    FACTOR = factor
    return apply(x, by_global)


def set_global(factor):
    global FACTOR
    FACTOR = factor


def set_shared(factor):
    Shared.factor = factor
    return Shared()


def first_of(table):
    return table[0]


# Each has the compiled function, and makes a new second argument for it that multiplies by the factor.
FORMS = {
    "inline lambda": (lambda x, factor: apply(x, lambda y: y * factor), float),
    "inline default": (lambda x, factor: apply(x, lambda y, a=factor, *, b=True: y * a if b else y), float),
    "inline partial": (lambda x, factor: apply(x, functools.partial(times, factor=factor)), float),
    "inline object": (lambda x, factor: apply(x, Scaler(factor)), float),
    "closure": (apply, by_factory),
    "default": (apply, lambda factor: lambda y, factor=factor: y * factor),
    "global": (lambda x, _: apply(x, by_global), set_global),
    "partial": (apply, lambda factor: functools.partial(power, factor=factor)),
    "module's attribute": (lambda x, layer: layer(x), Layer),
    "module's method": (lambda x, layer: apply(x, layer.scaled), Layer),
    "module": (apply, Scale),
    "object": (apply, Scaler),
    "subclass": (apply, Derived),
    "class attribute": (apply, set_shared),
    "class": (lambda x, _: apply(x, lambda y: y * Shared.factor), set_shared),
    "instance's class": (lambda x, shared: apply(x, lambda y: y * shared.factor), set_shared),
    "Python module": (lambda x, _: apply(x, lambda y: y * THIS_MODULE.FACTOR), set_global),
    "containers": (lambda x, table: apply(x, lambda y: y * table["a"][0]), lambda factor: {"a": [factor]}),
    "deque": (lambda x, queue: apply(x, lambda y: y * queue[0]), lambda factor: collections.deque([factor], 4)),
    "defaultdict": (
        lambda x, table: apply(x, lambda y: y * table[0]),
        lambda x: collections.defaultdict(float, {0: x}),
    ),
    "dict subclass": (lambda x, table: apply(x, lambda y: y * table.a * len(table)), lambda factor: Table(a=factor)),
    "named tuple": (lambda x, pair: apply(x, lambda y: y * first_of(pair)), Pair),
    "enumeration": (lambda x, mode: apply(x, lambda y: y * (2.0 if mode is Mode.DOUBLE else 3.0)), Mode),
    "library function": (lambda x, f: apply(x, lambda y: y * f(2.0, 3.0)), {2.0: min, 3.0: max}.get),
    "our function": (lambda x, f: apply(x, lambda y: f(y * 2, 3)), {2.0: tw.math.minimum, 3.0: tw.math.maximum}.get),
    "modules": (lambda x, factor: apply(x, lambda y: tw.math.maximum(y * math.fabs(factor), 0)), float),
    "traced assignment": (assigning, float),
    "traced global assignment": (assigning_a_global, float),
}


QUICK = (
    "inline lambda",
    "closure",
    "default",
    "global",
    "partial",
    "module's method",
    "class",
    "subclass",
    "our function",
)


@pytest.mark.parametrize("form", [x if x in QUICK else pytest.param(x, marks=pytest.mark.exhaustive) for x in FORMS])
def test_it_compiles_once_for_each_captured_value(form):
    (model, make), counter = FORMS[form], CompileCounter()
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for factor, frames in ((2.0, 1), (2.0, 1), (3.0, 2), (3.0, 2), (2.0, 2)):
        assert compiled(ONE, make(factor)).item() == factor
        assert counter.frame_count == frames


def test_it_follows_an_attribute_that_changes():
    layer = Layer(2.0)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for layer.factor in (2.0, 3.0, 2.0):
        assert compiled(ONE).item() == layer.factor


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda: Layer(0.0), lambda holder: lambda y: y * getattr(holder, "late", 2.0)),
        (Shared, lambda holder: lambda y: y * late_factor(holder)),
        pytest.param(
            Shared, lambda h: lambda y: y * (3.0 if hasattr(h, "late") else 2.0), marks=pytest.mark.exhaustive
        ),
        pytest.param(Slotted, lambda holder: lambda y: y * late_factor(holder), marks=pytest.mark.exhaustive),
        pytest.param(lambda: by_factory(0), lambda h: lambda y: y * late_factor(h), marks=pytest.mark.exhaustive),
        pytest.param(lambda: Scale(0), lambda h: lambda y: y * late_factor(h), marks=pytest.mark.exhaustive),
        pytest.param(
            lambda: type("New", (), {}), lambda h: lambda y: y * getattr(h, "late", 2.0), marks=pytest.mark.exhaustive
        ),
        pytest.param(
            lambda: type(os)("new"), lambda h: lambda y: y * getattr(h, "late", 2.0), marks=pytest.mark.exhaustive
        ),
    ],
)
def test_it_follows_an_attribute_that_is_added_and_removed(make, read):
    function, compiled = read(holder := make()), torch.compile(apply, backend="eager", fullgraph=True)
    for change, factor in (
        (lambda: None, 2),
        (lambda: setattr(holder, "late", 3.0), 3),
        (lambda: delattr(holder, "late"), 2),
    ):
        change()
        assert compiled(ONE, function).item() == apply(ONE, function).item() == factor


def test_only_a_literal_name_narrows_what_getattr_reads():
    holder, suffix = Scaler(2.0), "tor"
    for function in (lambda y: y * getattr(holder, "fac" + suffix), lambda y: y * getattr(holder, f"fac{suffix}", 0)):
        for holder.factor in (2.0, 3.0):
            assert apply(ONE, function).item() == holder.factor
    own = eval('lambda y: y * getattr(holder, "other")', {"getattr": lambda x, _: x.factor, "holder": holder})
    for holder.factor in (2.0, 3.0):
        assert apply(ONE.clone().requires_grad_(), own).item() == holder.factor


MISSING, ITEMS, LOG, CONSTANTS = object(), [1.0, 1.0], logging.getLogger(__name__), np.array([2.0])


def unless_given(x, other=MISSING):
    return x * 2.0 if other is MISSING else x


def renamed(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return function(*arguments)

    return wrapper


class Odd:
    factor, items = 2.0, ITEMS

    def by_class(self, x):
        return x * self.__class__.factor

    def recursive(self, x, depth=2):
        return self.recursive(x, depth - 1) if depth else x * self.factor

    @functools.cached_property
    def cached(self):
        return 2.0

    def __call__(self, x):
        return x * float(len(self.items))


ODD, WRAPPED, BY_FUNCTION = Odd(), renamed(times), weakref.WeakKeyDictionary({times: 2.0})
HOLDER, SAME = Scaler(ITEMS), weakref.ref(times)

# Each doubles its argument, but only if its snapshot is true to it. The flag says whether it is one node.
DOUBLING = {
    "sentinel": (unless_given, True),
    "one list by two routes": (lambda y: y * float(len(ITEMS)) if HOLDER.factor is ITEMS else y, True),
    "a list that a class shares": (lambda y: ODD(y) if len(ITEMS) == 2 else y, True),
    "name": (lambda y: y * 2.0 if WRAPPED.__name__ == "times" else y, True),
    "recursive method": (ODD.recursive, True),
    "equal methods": (lambda y, method=ODD.recursive: y * 2.0 if method == ODD.recursive else y, True),
    "logging": (lambda y: LOG.debug("traced") or y * 2.0, True),
    "__class__": (ODD.by_class, True),
    "cached property": (lambda y: y * ODD.cached, True),
    "NumPy": (lambda y: y * float(CONSTANTS[0]), False),
    "weak reference": (lambda y: y * 2.0 if SAME() is times else y, False),
    "weak dictionary": (lambda y: y * BY_FUNCTION.get(times, 1.0), False),
}


@pytest.mark.parametrize("name", DOUBLING)
def test_a_snapshot_is_the_function(name):
    y = apply(x := ONE.clone().requires_grad_(), DOUBLING[name][0])
    assert (y.item(), torch.autograd.grad(y, x)[0].item(), ITEMS) == (2, 4, [1, 1])


@pytest.mark.parametrize(
    "name", [x if i < 2 else pytest.param(x, marks=pytest.mark.exhaustive) for i, x in enumerate(DOUBLING)]
)
def test_a_traced_snapshot_is_the_function(name):
    function, is_node = DOUBLING[name]
    assert torch.compile(apply, backend="eager", fullgraph=is_node)(ONE, function).item() == 2
    assert ITEMS == [1, 1]


def test_a_misspelt_attribute_names_its_owner():
    with pytest.raises(Exception, match="`HOLDER` has no attribute 'fatcor'"):
        apply(ONE.clone().requires_grad_(), lambda y: y * HOLDER.fatcor)


def test_a_captured_size_is_fixed_and_the_others_stay_dynamic():
    def by_shape(x):
        return tw.linear(x, x, epilogue=lambda y: y * float(x.shape[1]))

    def by_size(x):
        depth = x.shape[1]
        return tw.linear(x, x, epilogue=lambda y: y * float(depth))

    compiled = torch.compile(by_size, backend=(counter := CompileCounter()), fullgraph=True, dynamic=True)
    for rows, depth, frames in ((4, 2, 1), (5, 2, 1), (5, 3, 2)):
        assert torch.equal(compiled(torch.ones(rows, depth)), torch.full((rows, rows), depth**2.0))
        assert counter.frame_count == frames
    assert make_fx(by_size, tracing_mode="symbolic")(x := torch.ones(4, 2))(x).unique().item() == 4
    assert torch.compile(by_shape, backend="eager", fullgraph=True)(x).unique().item() == 4


def test_state_that_cannot_be_guarded_breaks_the_graph(monkeypatch):
    def model(x):
        return apply(x, lambda y: y * float(os.environ["FACTOR"]))

    compiled = torch.compile(model, backend="eager")
    for factor in (2.0, 3.0):
        monkeypatch.setenv("FACTOR", str(factor))
        assert compiled(ONE).item() == factor
    torch.compiler.reset()
    with pytest.raises(Exception, match=r"In a call of tilewright\.matmul, the epilogue reads `os\.environ"):
        torch.compile(model, backend="eager", fullgraph=True)(ONE)
    with refused(ValueError, "the epilogue reads state that no key can see"):
        make_fx(model)(ONE)


def test_a_captured_array_is_refused():
    def model(x):
        return apply(x, lambda y: y * x)

    with pytest.raises(Exception, match="the epilogue reads `x`, which is an array"):
        torch.compile(model, backend="eager", fullgraph=True)(ONE)
    with refused(TypeError, "`x` is an array"):
        torch.compile(model, backend="eager")(ONE)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_the_values_that_it_was_traced_with(strict):
    program = torch.export.export(layer := Layer(2.0), (ONE,), strict=strict)
    layer.factor = 3.0
    assert program.module()(2 * ONE).item() == 8


def test_a_graph_whose_class_has_changed_is_refused():
    graph = make_fx(lambda x: apply(x, Shared()))(set_shared(2.0) and ONE)
    assert graph(ONE).item() == 2
    set_shared(3.0)
    with refused(RuntimeError, "has changed since the graph was traced"):
        graph(ONE)


def test_the_registry_holds_no_model_and_does_not_grow():
    sizes, weights = set(), []
    for _ in range(3):
        layer = Layer(2.0)
        weights.append(weakref.ref(layer.weight))
        torch.compile(lambda x, layer=layer: apply(x, layer.scaled), backend="eager", fullgraph=True)(ONE)
        make_fx(layer)(ONE)
        del layer
        torch.compiler.reset()
        gc.collect()
        sizes.add(len(registry._functions))
    assert len(sizes) == 1
    assert [x() for x in weights] == [None] * 3


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_the_backward_pass_uses_the_values_of_the_forward_pass(backend):
    layer, x = Layer(2.0), ONE.clone().requires_grad_()
    y = (layer if backend is None else torch.compile(layer, backend=backend, fullgraph=True))(x)
    layer.factor = 3.0
    assert torch.autograd.grad(y, x)[0].item() == 4


def test_a_function_with_a_gradient_may_read_an_optimizers_settings():
    optimizer = torch.optim.SGD([x := ONE.clone().requires_grad_()], lr=0)
    for optimizer.param_groups[0]["lr"] in (2.0, 2.0, 3.0):
        y = apply(x, lambda y: y * optimizer.param_groups[0]["lr"])
        assert torch.autograd.grad(y, x)[0].item() == 2 * y.item() == 2 * optimizer.param_groups[0]["lr"]


def test_an_eager_gradient_does_not_keep_the_model():
    weight = weakref.ref((layer := Layer(5.0)).weight)
    layer(ONE.clone().requires_grad_()).backward()
    del layer
    assert weight() is None
