"""Runs pieces of the kernel language, and checks what it refuses."""

import contextlib
import functools
import inspect
import itertools
import re
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright import lang
from tilewright.arrays.dtypes import as_dtype
from tilewright.lang.functions import callee
from tilewright.lang.trace import Trace, active
from tilewright.lang.values import common_dtype
from tilewright.runtime import simulation
from tilewright.targets.cpu import CPU
from tilewright.targets.cuda import cuda_target
from tilewright.targets.simulator import SIMULATOR

PAIRS = list(itertools.product(range(-7, 9), repeat=2))


def launch(function, *arguments, grid=1, block=1, cluster=None):
    """Launches `function` as a kernel. One that is compiled for the host must compile for Hopper too."""
    target = SIMULATOR if simulation.active.get() else CPU
    with mock.patch.object(target, "emit", wraps=target.emit) as emit:
        tw.kernel(function).launch(*arguments, grid=grid, block=block, cluster=cluster)
    for call in emit.call_args_list:
        assert for_hopper(*call.args).image


def for_hopper(program):
    hopper = cuda_target((9, 0))
    return hopper.build(hopper.emit(program))


def program_of(function, *arguments, block=1):
    """Traces `function` as a kernel on host arrays. Nothing is compiled or run."""
    with mock.patch.object(CPU, "emit", side_effect=InterruptedError) as emit, contextlib.suppress(InterruptedError):
        tw.kernel(function).launch(*arguments, grid=1, block=block)
    return emit.call_args.args[0]


def numpy_dtype(dtype):
    return np.dtype(getattr(ml_dtypes, str(dtype), str(dtype)))


def to_torch(array, device):
    raw = torch.from_numpy(np.ascontiguousarray(array).view(np.uint8).copy())
    return raw.to(device).view(getattr(torch, array.dtype.name))


def to_numpy(tensor):
    return tensor.view(torch.uint8).cpu().numpy().view(numpy_dtype(as_dtype(tensor.dtype)))


def traced(function, *dtypes):
    """The items that `function` returns for run-time scalars of these dtypes. Nothing is compiled."""
    token = active.set(Trace())
    try:
        return list(callee(function)(*(lang.Value(as_dtype(dtype)) for dtype in dtypes)))
    finally:
        active.reset(token)


def mapped(function, device, *arrays):
    """`function` of each row of elements, in one kernel. It returns a sequence, and so an array for each item."""
    results = traced(function, *(array.dtype for array in arrays))
    outputs = [to_torch(np.zeros(len(arrays[0]), numpy_dtype(common_dtype(x)[0])), device) for x in results]
    count = len(arrays)

    def each(*tensors):
        i = lang.block_index()
        for output, x in zip(tensors[count:], function(*[tensor[i] for tensor in tensors[:count]]), strict=True):
            output[i] = x

    launch(each, *(to_torch(array, device) for array in arrays), *outputs, grid=len(arrays[0]))
    return [to_numpy(output) for output in outputs]


class Cases(list):
    """Functions of two small integers that must give in a kernel what they give in Python. They share one kernel."""

    def add(self, function):
        self.append(function)
        return function

    def __init__(self, functions=()):
        super().__init__(functions)
        self._results = functools.cache(self._run)

    def _run(self, device):
        functions = tuple(self)
        results = mapped(lambda a, b: [f(a, b) for f in functions], device, *np.array(PAIRS, np.int32).T)
        return dict(zip(functions, results, strict=True))

    def check(self, function, device):
        assert self._results(device)[function].tolist() == [function(a, b) for a, b in PAIRS]


class Refusals(list):
    """Parameters for `assert_refused`, collected by decorating each function with its message."""

    def __call__(self, message):
        def add(function):
            self.append(pytest.param(function, message, id=function.__name__))
            return function

        return add


def error_of(function, block=1):
    """The error from a kernel that calls `function` with two run-time int32."""

    def caller(x):
        function(x[0], x[1])

    with pytest.raises(tw.CompileError) as caught:
        tw.kernel(caller).launch(torch.zeros(2, dtype=torch.int32), grid=1, block=block)
    return str(caught.value)


def assert_refused(function, message, block=1):
    """The error must hold `message` and show the line that ends in `# refused`, or else the function's first."""
    code, error = function.__code__, error_of(function, block)
    lines = inspect.getsourcelines(inspect.getmodule(function))[0]
    own = lines[code.co_firstlineno - 1 :][: 1 if code.co_name == "<lambda>" else len(inspect.getsourcelines(code)[0])]
    offset = next((i for i, text in enumerate(own) if text.rstrip().endswith("# refused")), 0)
    assert re.match(re.escape(f"{code.co_filename}:{code.co_firstlineno + offset}: "), error), error
    assert message in error.splitlines()[0], error
    assert error.endswith(own[offset].strip()), error


def assert_same(actual, expected, what=""):
    """Equal in dtype, value and the sign of zero. Any NaN stands for any other."""
    assert actual.dtype == expected.dtype, what
    if actual.dtype.kind not in "biu":
        with np.errstate(invalid="ignore"):
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        zeros = (expected == 0) & (actual == 0)
        np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]), what)
    np.testing.assert_array_equal(actual, expected, what)
