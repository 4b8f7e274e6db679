"""`tw.math`, against PyTorch in float64."""

import functools
import math

import numpy as np
import pytest
import torch
from torch.nn import functional

import tilewright as tw
from tilewright import lang
from tilewright.arrays.dtypes import as_dtype
from tilewright.lang.trace import current

from support.kernels import assert_refused, assert_same, mapped, numpy_dtype, to_numpy, to_torch

ACTIVATIONS = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}
# The same functions without the cancellation that PyTorch's forms have for negative inputs.
EXACT = ACTIVATIONS | {
    "gelu": lambda x: x * torch.erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * torch.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)),
}
REFERENCES = {name: EXACT.get(name) or getattr(torch, name, None) for name in tw.math.__all__} | {
    "fma": lambda a, b, c: a * b + c,
    "clamp": lambda x, low, high: torch.minimum(torch.maximum(x, low), high),
    "where": lambda test, a, b: torch.where(test != 0, a, b),
}
ARITY = {"atan2": 2, "copysign": 2, "maximum": 2, "minimum": 2, "pow": 2, "fma": 3, "clamp": 3, "where": 3}
POINTS = [-math.inf, -100, -6, -2.5, -1, -0.5, -1e-3, -0.0, 0, 1e-3, 0.5, 1, 1.5, 2.5, 7, 100, math.inf, math.nan]


def apply_all(*operands):
    return [getattr(tw.math, name)(*operands[: ARITY.get(name, 1)]) for name in REFERENCES]


def grid(dtype):
    return [x.ravel().astype(numpy_dtype(dtype)) for x in np.meshgrid(POINTS, POINTS, [-1, 0.25, math.nan])]


def check_all(results, inputs, rtol):
    exact = [torch.from_numpy(x.astype(np.float64)) for x in inputs]
    for (name, reference), result in zip(REFERENCES.items(), results, strict=True):
        assert result.dtype == (bool if name.startswith("is") else inputs[0].dtype), name
        with np.errstate(over="ignore"):
            expected = reference(*exact[: ARITY.get(name, 1)]).numpy().astype(result.dtype).astype(np.float64)
        floor = 1e-7 if result.dtype == np.float16 else 1e-37
        np.testing.assert_allclose(result.astype(np.float64), expected, rtol=rtol, atol=floor, err_msg=name)


@pytest.mark.parametrize(
    ("dtype", "rtol"), [("float64", 1e-13), ("float32", 5e-6), ("float16", 2**-10), ("bfloat16", 2**-7)]
)
def test_every_function(dtype, rtol, device):
    check_all(mapped(apply_all, device, *grid(dtype)), grid(dtype), rtol)


def test_every_function_on_lines(device):
    def last_lanes(*operands):
        return [result[1] for result in apply_all(*(lang.line([0, x]) for x in operands))]

    check_all(mapped(last_lanes, device, *grid("float32")), grid("float32"), 5e-6)


def test_every_function_on_python_numbers():
    inputs = grid("float64")
    rows = [apply_all(*point) for point in zip(*(x.tolist() for x in inputs), strict=True)]
    assert {type(x) for row in rows for x in row} == {bool, float}
    check_all([np.array(column) for column in zip(*rows, strict=True)], inputs, 1e-13)


def test_integers_stay_integers_where_pytorch_keeps_them(device):
    x = np.array([-7, 0, 4, 2**24 + 1], np.int32)

    def apply(m, x):
        exact = m.floor(x), m.ceil(x), m.round(x), m.trunc(x), m.abs(x), m.relu(x), m.maximum(x, -x), m.pow(x % 5, 3)
        return *exact, m.clamp(x, -1, 3), m.clamp(x, max=2.5), m.isnan(x), m.isinf(x), m.isfinite(x), m.sqrt(x & 4)

    for result, expected in zip(
        mapped(lambda x: apply(tw.math, x), device, x), apply(torch, torch.tensor(x)), strict=True
    ):
        assert_same(result, expected.numpy())


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_float8_is_classified_without_saturating(dtype, device):
    x = np.arange(256, dtype=np.uint8).view(numpy_dtype(dtype))
    results = mapped(lambda x: [tw.math.isnan(x), tw.math.isinf(x), tw.math.isfinite(x)], device, x)
    for result, reference in zip(results, (np.isnan, np.isinf, np.isfinite), strict=True):
        assert_same(result, reference(x.astype(np.float32)))


@functools.cache
def in_an_epilogue(dtype, device):
    """Inputs that `dtype` holds exactly, which spares PyTorch a rounding, and each activation's results."""
    x = np.arange(2**16, dtype=np.uint16).view(numpy_dtype(dtype))

    def activations(value):
        current().result_dtype = as_dtype(dtype)
        return [getattr(tw.math, name)(value.to(lang.float32)).to(dtype) for name in ACTIVATIONS]

    return x, dict(zip(ACTIVATIONS, mapped(activations, device, x), strict=True))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_approximate_forms_err_at_most_twice_as_much_as_pytorch(name, dtype, device):
    x, results = in_an_epilogue(dtype, device)
    exact = EXACT[name](to_torch(x, "cpu").double())
    ours = (to_torch(results[name], "cpu").double() - exact).abs()
    theirs = (ACTIVATIONS[name](to_torch(x, device)).cpu().double() - exact).abs()
    wide = to_torch(x, "cpu").double()
    for low, high in [(-1e4, 1e4), (-0.01, 0.01), (0, 1), (1, 4), *((-limit - 2, -limit) for limit in range(9))]:
        band = (low <= wide) & (wide <= high)
        assert ours[band].max() <= 2 * theirs[band].max(), (low, high)
        assert ours[band].mean() <= 2 * theirs[band].mean(), (low, high)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_approximate_forms_at_the_extremes(name, dtype, device):
    x, results = in_an_epilogue(dtype, device)
    wide = to_torch(x, "cpu").double()
    extreme = ~(wide.abs() < 200)
    expected = to_numpy(EXACT[name](wide[extreme]).to(getattr(torch, dtype)))
    np.testing.assert_array_equal(results[name][extreme.numpy()].astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("name", ["exp", "exp2", "expm1", "tanh", "erf", "erfc"])
def test_float32_on_the_host_is_all_but_correctly_rounded(name):
    x = np.concatenate([np.arange(0, 2**32, 4099).astype(np.uint32).view(np.float32), POINTS], dtype=np.float32)
    ours, exact = tw.elementwise(getattr(tw.math, name))(x), getattr(torch, name)(torch.from_numpy(x).double())
    nearest, exact = exact.float().numpy(), exact.numpy()
    finite = np.isfinite(nearest)
    np.testing.assert_array_equal(ours[~finite], nearest[~finite])
    assert (np.signbit(ours) == np.signbit(nearest))[finite].all()
    assert (np.abs(ours[finite] - exact[finite]) / np.spacing(np.abs(nearest[finite]))).max() <= 0.53


def test_the_fast_functions_are_close_and_keep_their_limits(device):
    x = np.array([*np.linspace(-20, 20, 81), 1e-3, 1e30, -1e30, np.inf, -np.inf, np.nan], np.float32)
    functions = lang.fast_exp2, lang.fast_log2, lang.fast_reciprocal, lang.fast_tanh
    results = mapped(lambda x: [function(x) for function in functions], device, x)
    with np.errstate(all="ignore"):
        expected = [function(x) for function in (np.exp2, np.log2, np.reciprocal, np.tanh)]
    for actual, wanted, rtol, atol in zip(results, expected, (1e-6, 1e-6, 1e-6, 1e-3), (0, 1e-6, 0, 0), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol, atol)


def test_the_fast_functions_take_only_float32():
    assert_refused(lambda a, b: lang.fast_exp2(a.to("float64")), "fast_exp2 takes float32, not float64")
