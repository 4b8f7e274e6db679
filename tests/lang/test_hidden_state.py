"""A function never runs stale, whatever it reads and by whatever route it reaches a kernel."""

import contextlib
import dataclasses
import datetime
import enum
import fractions
import functools
import itertools
import logging
import math
import operator
import os
import pathlib
import random
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright import catalog
from tilewright.kernels import gemm
from tilewright.lang.keys import Opaque, Watch, key_of
from tilewright.runtime import cache, compiled

SCALE = 1.0
log = logging.getLogger(__name__)
OPTIMIZER = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)


def lr_of(optimizer):
    return optimizer.param_groups[0]["lr"]


class Activation(enum.Enum):
    SCALED = 1

    def __call__(self, x):
        return x * SCALE


class Mode(enum.Enum):
    FAST = 1


class Flags(enum.IntFlag):
    FIRST = 1


@dataclasses.dataclass(frozen=True)
class Settings:
    scale: float = 1.0
    shifts: tuple = dataclasses.field(default_factory=tuple)

    def __call__(self, x):
        return x * self.scale


class Pair(NamedTuple):
    first: int


class Layer(torch.nn.Module):
    def forward(self, x):
        return x


def importing(x):
    import os

    return x * float(os.environ["TEST_SCALE"])


def capturing(value):
    return lambda x: (x, value)


@pytest.fixture
def set_scale(monkeypatch):
    """Sets one number in all the places that the functions read it from."""

    def set_to(scale):
        monkeypatch.setitem(globals(), "SCALE", scale)
        monkeypatch.setitem(OPTIMIZER.param_groups[0], "lr", scale)
        monkeypatch.setenv("TEST_SCALE", str(scale))

    set_to(1.0)
    return set_to


READERS = {
    "optimizer": lambda x: x * lr_of(OPTIMIZER),
    "param_groups": lambda x: x * OPTIMIZER.param_groups[0]["lr"],
    "global": lambda x: x * SCALE,
    "enum": Activation.SCALED,
    "globals": lambda x: x * globals()["SCALE"],
    "sys.modules": lambda x: x * sys.modules[__name__].SCALE,
    "eval": lambda x: x * eval("SCALE"),
    "environ": lambda x: x * float(os.environ["TEST_SCALE"]),
    "getenv": lambda x: x * float(os.getenv("TEST_SCALE")),
    "import": importing,
}


@pytest.mark.parametrize("name", READERS)
def test_a_change_gives_another_key(name, set_scale):
    before = key_of(READERS[name], name)
    set_scale(0.5)
    assert key_of(READERS[name], name) != before


@pytest.mark.parametrize(
    "value",
    [
        *(random.random, random.Random(), np.random.normal, np.random.default_rng(), torch.rand, np.load, np, os),
        *(time.time, datetime.datetime.now, datetime.datetime, open, pathlib.Path("scale"), os.environ.get),
        *(iter([1]), itertools.count(), (x for x in "a"), type("Dice", (random.Random,), {})(), torch.get_num_threads),
        [[i] for i in range(5000)],
        functools.reduce(lambda inner, _: [inner], range(1500), []),
    ],
    ids=lambda x: type(x).__name__,
)
def test_what_is_not_known_to_be_plain_is_opaque(value):
    assert type(key_of(capturing(value), "function")) is Opaque


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tw.math.gelu(x) * tw.math.exp(x) * math.sqrt(2) * math.pi + max(abs(x), float(len("a"))),
        lambda x: x.to(torch.float16) * np.float32(2) * np.sqrt(2) * torch.finfo(torch.float16).max,
        lambda x: log.debug("traced") or logging.info("traced") or print(x),
        lambda x: functools.reduce(operator.add, itertools.repeat(x, 2)),
        lambda x: getattr(tw.math, "exp" if Mode.FAST else "log")(x),
        *map(capturing, (Settings(), Settings, Pair(1), Mode, Mode.FAST, Flags.FIRST, Layer())),
        *map(capturing, (fractions.Fraction(1, 2), slice(1), operator.itemgetter(0), torch.Size([1]), object())),
        *map(capturing, (tw.elementwise(abs), types.SimpleNamespace(a=1), np.dtype("f4"), tw.QuantFormat("int8"))),
    ],
)
def test_a_plain_function_keeps_one_key(function):
    assert key_of(function, "function") == key_of(function, "function")


@tw.kernel
def apply(function, x, out):
    out[0, 0] = function(x[0, 0])


@tw.kernel
def scale_by_name(x, out):
    out[0, 0] = x[0, 0] * globals()["SCALE"]


def launching(function, x, out):
    return lambda: apply.launch(function, x, out, grid=1, block=1)


def running(args):
    return functools.partial(tw.find_kernels(args)[0].run, args)


def quantized(x):
    return tw.Quantized(x.to(torch.int8), torch.ones_like(x), tw.QuantFormat("int8"), dtype=torch.float32)


ROUTES = {
    "matmul": lambda f, x, out: lambda: tw.matmul(x, x, out=out, epilogue=f),
    "elementwise": lambda f, x, out: functools.partial(tw.elementwise(f), x, out=out),
    "launch": launching,
    "run a matmul": lambda f, x, out: running(tw.GemmArguments(x, x, out, epilogue=f)),
    "run elementwise": lambda f, x, out: running(tw.ElementwiseArguments(x, out=out, function=f)),
}
RARER_ROUTES = {
    "quantized": lambda f, x, out: lambda: tw.linear(x, quantized(x), out=out, epilogue=f),
    "run quantized": lambda f, x, out: running(tw.GemmArguments(x, quantized(x).mT, out, epilogue=f)),
    "conv": lambda f, x, out: lambda: tw.conv(x[None], x[None], out=out[None], epilogue=f),
    "grouped": lambda f, x, out: lambda: tw.grouped_matmul(x, x[None], x[0].int(), out=out, epilogue=f),
    "kernel": lambda _, x, out: lambda: scale_by_name.launch(x, out, grid=1, block=1),
}


@pytest.mark.parametrize(
    ("route", "reader"),
    [
        *((route, "optimizer") for route in ROUTES),
        ("run elementwise", "global"),
        *(pytest.param(x, y, marks=pytest.mark.exhaustive) for x in RARER_ROUTES for y in ("optimizer", "global")),
    ],
)
def test_every_route_gives_the_new_value(device, route, reader, set_scale):
    x, out = torch.ones(1, 1, device=device), torch.zeros(1, 1, device=device)
    call = (ROUTES | RARER_ROUTES)[route](READERS[reader], x, out)
    for scale in (1.0, 1.0, 0.5, 0.5, 1.0):
        set_scale(scale)
        call()
        assert out.item() == scale


@pytest.mark.parametrize("route", ROUTES)
def test_an_unchanged_trace_finds_its_kernel_in_memory(route, set_scale, monkeypatch):
    x, out = torch.ones(1, 1), torch.zeros(1, 1)
    (call := ROUTES[route](READERS["optimizer"], x, out))()
    monkeypatch.delattr(cache, "binary_for")
    if route != "launch":
        monkeypatch.delattr(compiled, "trace_kernel")
    out.zero_()
    call()
    assert out.item() == 1


def test_the_results_dtype_follows_the_state(set_scale):
    function = tw.elementwise(lambda x: x if lr_of(OPTIMIZER) == 1 else x > 0)
    assert function(torch.ones(0)).dtype == torch.float32
    set_scale(0.5)
    assert function(torch.ones(0)).dtype == torch.bool


@pytest.mark.parametrize("source", [np.random.normal, time.perf_counter_ns])
def test_a_function_whose_elements_would_disagree_is_refused_by_name(source):
    def noisy(x):
        return x + float(source() % 1000)

    with pytest.raises(tw.CompileError, match="the function noisy gives other code each time"):
        tw.elementwise(noisy)(torch.zeros(4))


@pytest.mark.parametrize(("reader", "saved"), [("optimizer", False), ("global", False), ("global", True)])
def test_an_artifact_runs_only_for_the_state_that_it_was_compiled_in(reader, saved, set_scale):
    args = tw.ElementwiseArguments(torch.ones(1, 1), out=(out := torch.zeros(1, 1)), function=READERS[reader])
    kernel = tw.find_kernels(args)[0]
    artifact = tw.Artifact.load(bytes(kernel.compile(args))) if saved else kernel.compile(args)
    kernel.run(args, artifact)
    set_scale(0.5)
    with pytest.raises(tw.Error, match="another function"):
        kernel.run(args, artifact)
    set_scale(1.0)
    kernel.run(args, artifact)
    assert out.item() == 1


@pytest.mark.parametrize("reader", ["optimizer", "enum"])
def test_a_saved_artifact_of_an_opaque_function_is_compiled_again_for_another_state(reader, set_scale):
    args = tw.ElementwiseArguments(torch.ones(1, 1), out=(out := torch.zeros(1, 1)), function=READERS[reader])
    kernel = tw.find_kernels(args)[0]
    artifact = tw.Artifact.load(bytes(kernel.compile(args)))
    for scale in (1.0, 0.5, 1.0):
        set_scale(scale)
        kernel.run(args, artifact)
        assert out.item() == scale


def scaling_accumulator(function):
    class Scaling(gemm.PlainAccumulator):
        def finish(self):
            self.total[0, 0, 0, 0] = function(self.total[0, 0, 0, 0])

    return Scaling


@pytest.mark.parametrize("reader", ["global", pytest.param("optimizer", marks=pytest.mark.exhaustive)])
def test_a_component_of_a_composition_gives_the_new_value(reader, set_scale):
    x, out = torch.ones(1, 1), torch.zeros(1, 1)
    args = tw.GemmArguments(x, x, out)
    portable = tw.find_kernels(args, filter=lambda x: "split" not in x.name)[0].composition
    composition = dataclasses.replace(portable, accumulator=scaling_accumulator(READERS[reader]))
    kernel = composition.kernel(args)
    artifact = tw.Artifact.load(bytes(kernel.compile(args)))
    for scale in (1.0, 1.0, 0.5, 0.5, 1.0):
        set_scale(scale)
        assert tw.matmul(x, x, kernel=composition).item() == scale
        assert tw.matmul(x.numpy(), x.numpy(), kernel=composition).item() == scale
        for given in (None, artifact):
            out.zero_()
            kernel.run(args, given)
            assert out.item() == scale


class Scaled(catalog.LanguageKernel):
    operation = tw.ElementwiseArguments

    @classmethod
    def generate_kernels(cls, args):
        yield cls(
            tw.KernelMetadata("scaled", cls, dict.fromkeys(args.operands, tw.TensorAttributes("float32", (0, 1))))
        )

    def compile(self, args):
        return self.build(args, apply, block=1)

    def launch(self, args, workspace):
        return catalog.Launch(self.function, args.a, args.out, grid=1)


@pytest.mark.parametrize("reader", ["global", "optimizer"])
def test_a_providers_kernel_gives_the_new_value(device, reader, set_scale):
    x, out = torch.ones(1, 1, device=device), torch.zeros(1, 1, device=device)
    (kernel,) = Scaled.generate_kernels(args := tw.ElementwiseArguments(x, out=out))
    kernel.function = READERS[reader]
    artifact = kernel.compile(args)
    for scale in (1.0, 0.5, 0.5, 1.0):
        set_scale(scale)
        kernel.run(args)
        assert out.item() == scale
    kernel.run(args, artifact)
    set_scale(0.5)
    with pytest.raises(tw.Error, match="what the kernel scaled refers to has changed"):
        kernel.run(args, artifact)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float8_e4m3fn"])
def test_the_librarys_compositions_need_no_check_on_a_warm_call(dtype):
    a, out = tw.ArraySpec((4096, 4096), dtype), tw.ArraySpec((4096, 4096), "float32")
    kernels = tw.find_kernels(tw.GemmArguments(a, a.T, out))
    assert {Watch(kernel.composition).is_needed() for kernel in kernels} == {False}


class Noisy:
    @property
    def scale(self):
        return random.random()


class Rounding(float):
    def __repr__(self):
        return "about 1"


@pytest.mark.parametrize("chance", [0.5, 0.02])
def test_a_function_that_tosses_a_coin_never_mixes_its_outcomes(chance, monkeypatch):
    a, b = np.ones((16, 1), np.float32), np.ones((1, 64), np.float32)
    random.seed(0)
    for _ in range(8):
        with contextlib.suppress(tw.CompileError):
            result = tw.matmul(a, b, epilogue=lambda acc: acc * (7.0 if random.random() < chance else 9.0))
            assert np.unique(result).size == 1
    monkeypatch.setenv("SCALE", "9")
    assert (tw.matmul(a, b, epilogue=lambda acc: acc * float(os.environ["SCALE"])) == 9).all()


def test_a_random_property_is_refused():
    a, noisy = np.ones((4, 4), np.float32), Noisy()
    with pytest.raises(tw.CompileError, match="gives other code each time"):
        tw.matmul(a, a, epilogue=lambda acc: acc * noisy.scale)


def test_keys_see_a_members_attributes_a_numbers_every_digit_and_no_cached_result(monkeypatch):
    before = key_of(Mode.FAST, "mode")
    monkeypatch.setattr(Mode.FAST, "scale", 2, raising=False)
    assert key_of(Mode.FAST, "mode") != before
    assert key_of(Rounding(1.01), "x") == key_of(Rounding(1.01), "x") != key_of(Rounding(1.02), "x")
    assert type(key_of(functools.cache(lambda: SCALE), "helper")) is Opaque


def test_threads_that_share_arguments_do_not_lose_the_functions_key(monkeypatch):
    a, out, interval = np.ones((1, 1), np.float32), np.zeros((1, 1), np.float32), sys.getswitchinterval()
    monkeypatch.setenv("SCALE", "1")
    args = tw.GemmArguments(a, a, out, epilogue=lambda acc: acc * float(os.environ["SCALE"]))
    (kernel := tw.find_kernels(args)[0]).run(args)
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(kernel.run, [args] * 2000))
    finally:
        sys.setswitchinterval(interval)
    monkeypatch.setenv("SCALE", "2")
    kernel.run(args)
    assert out == 2
