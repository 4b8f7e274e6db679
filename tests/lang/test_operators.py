"""Operators mean what they mean in Python, in the dtype that PyTorch would choose."""

import itertools
import math
import operator

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright import lang
from tilewright.arrays.dtypes import as_dtype

from support.kernels import assert_refused, assert_same, launch, mapped, numpy_dtype, to_numpy, to_torch, traced

ARITHMETIC = [operator.add, operator.sub, operator.mul]
DIVISIONS = [operator.floordiv, operator.mod]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
BITWISE = [operator.and_, operator.or_, operator.xor]
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]


def pairs(values, dtype):
    return np.array(list(itertools.product(values, repeat=2)), dtype).T


def wrapped(numbers, dtype):
    return np.array([x % 2**64 for x in numbers], np.uint64).astype(dtype)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_operators(dtype, device):
    info = np.iinfo(dtype)
    a, b = pairs([x for x in (info.min, -100, -7, -2, -1, 0, 1, 2, 7, 31, 64, info.max) if x >= info.min], dtype)
    constants = [c for c in (1, 3, 4, 64, -1, -4, -5) if c >= info.min]
    references = [
        *((f, f) for f in (*ARITHMETIC, *BITWISE, *COMPARISONS)),
        *((f, lambda x, y, f=f: f(x, y) if y else 0) for f in DIVISIONS),
        (operator.lshift, lambda x, y: x << y if 0 <= y < info.bits else 0),
        (operator.rshift, lambda x, y: x >> (y if y >= 0 else 64)),
        *((lambda x, y, f=f, c=c: f(x, c),) * 2 for f in DIVISIONS for c in constants),
        *((f,) * 2 for f in (lambda x, y: -x, lambda x, y: abs(x), lambda x, y: x**2, lambda x, y: x**0)),
        *((f,) * 2 for f in (lambda x, y: ~x, lambda x, y: 100 - x, lambda x, y: 100 % (x | 1), lambda x, y: x >> 3)),
    ]
    functions = [function for function, _ in references]
    results = mapped(lambda x, y: [function(x, y) for function in functions], device, a, b)
    for position, ((function, reference), result) in enumerate(zip(references, results, strict=True)):
        exact = list(map(reference, a.tolist(), b.tolist()))
        # A GPU leaves the overflow of int32 and int64 open.
        defined = [device == "cpu" or dtype not in ("int32", "int64") or info.min <= x <= info.max for x in exact]
        expected = wrapped(exact, bool if function in COMPARISONS else dtype)
        assert_same(result[defined], expected[defined], f"operator {position}")


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_float_operators(dtype, device):
    values = [-math.inf, -7.5, -2, -0.1, -0.0, 0, 0.1, 1, 2, 6, 1000.5, math.inf, math.nan]
    a, b = pairs(values, numpy_dtype(dtype))
    functions = [*ARITHMETIC, *DIVISIONS, *COMPARISONS, operator.truediv]
    functions += [lambda x, y: -x, lambda x, y: abs(x), lambda x, y: x**2, lambda x, y: x * 0.1, lambda x, y: 2 / x]
    results = mapped(lambda x, y: [function(x, y) for function in functions], device, a, b)
    wide = "float64" if dtype == "float64" else "float32"
    for position, (function, result) in enumerate(zip(functions, results, strict=True)):
        with np.errstate(all="ignore"):
            expected = function(a.astype(wide), b.astype(wide))
            assert_same(result, expected if function in COMPARISONS else expected.astype(a.dtype), f"{position}")


def test_powers_and_true_division(device):
    x, n = np.array([0.25, 2, 9], np.float32), np.array([-3, 1, 7], np.int32)
    results = mapped(lambda x, n: [x**0.5, x**-2, x**n, 2.0**n, x**9, n / 2, n // 2.0], device, x, n)
    for result, expected in zip(results, [x**0.5, x**-2, x**n, 2.0**n, x**9, n / 2, n // 2], strict=True):
        assert result.dtype == np.float32
        np.testing.assert_allclose(result, expected, rtol=1e-6)


def test_bools_count_as_in_python(device):
    a, b = pairs([False, True], bool)
    functions = [*ARITHMETIC, *BITWISE, *COMPARISONS, lambda x, y: -x, lambda x, y: x * 2.5, lambda x, y: x << 4]
    *results, inverted = mapped(lambda x, y: [*(function(x, y) for function in functions), ~x], device, a, b)
    for function, result in zip(functions, results, strict=True):
        assert result.tolist() == list(map(function, a.tolist(), b.tolist()))
    assert_same(inverted, ~a)


def test_promotion_follows_pytorch():
    names = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
    for first, second, f in itertools.product(names[1:], names, [operator.add, operator.truediv, operator.lt]):
        x, y = (torch.ones(1, dtype=getattr(torch, name)) for name in (first, second))
        results = traced(lambda a, b, f=f: [f(a, b), f(b, a), f(a, 2), f(2.5, a), f(a, np.float64(2))], first, second)
        expected = [f(x, y), f(y, x), f(x, 2), f(2.5, x), f(x, 2.0)]
        assert [r.dtype for r in results] == [as_dtype(e.dtype) for e in expected], (first, second, f)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_comparisons_with_a_literal_follow_pytorch(dtype, device):
    x = np.array([0.1, 0.3, 2049, math.inf], numpy_dtype(dtype))

    def compare(x):
        return [f(x, literal) for f in COMPARISONS for literal in (0.1, 0.3, 2049, math.inf)]

    for result, expected in zip(mapped(compare, device, x), compare(to_torch(x, "cpu")), strict=True):
        assert_same(result, to_numpy(expected))


def test_literals_keep_their_value(device):
    literals = {
        "int32": [-(2**31), -1, 2**31 - 1],
        "int64": [-(2**63), -(2**31) - 1, 2**63 - 1],
        "uint64": [2**64 - 1],
        "int8": [-128, 2.9],
        "float32": [0.1, -0.0, 1e-45, 3.4028235e38, 16777217, 1e10, -math.inf, math.nan],
        "float64": [0.1, 5e-324, 1e300, 1e16, math.inf, True],
        "bfloat16": [0.1, -3e38, math.inf],
    }
    flat = [(x, dtype) for dtype, numbers in literals.items() for x in numbers]
    results = mapped(lambda _: [lang.cast(x, dtype) for x, dtype in flat], device, np.zeros(1))
    for (x, dtype), result in zip(flat, results, strict=True):
        assert_same(result, np.array([x], numpy_dtype(dtype)), f"{x} as {dtype}")


def test_number_arguments_act_as_python_numbers(device):
    def scale(alpha: float, count: int, flag: bool, half, double):
        assert (half[0] * alpha).dtype is lang.float16
        assert (half[0] * tw.math.sqrt(alpha + 1)).dtype is lang.float16
        half[0] *= alpha / 2
        double[0] *= alpha * alpha
        double[1] = count + flag

    half, double = torch.ones(1, dtype=torch.float16, device=device), torch.ones(2, dtype=torch.float64, device=device)
    launch(scale, 0.1, 2**40, True, half, double)
    assert half.item() == np.float16(0.05)
    assert double.tolist() == [0.1 * 0.1, 2**40 + 1]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, b: a // 0, "division by zero"),
        (lambda a, b: a << -1, "negative shift count"),
        (lambda a, b: a**b, "exponent must be a constant"),
        (lambda a, b: a**-1, "exponent must be a constant"),
        (lambda a, b: a / b & 1, "`&` needs integers, not float32"),
        (lambda a, b: ~(a / b), "`~` needs an integer or a bool"),
        (lambda a, b: a.to(lang.uint64) + b, "no dtype holds both uint64 and int32"),
        (lambda a, b: a + "1", "expected a number or a run-time value, and got str"),
        (lambda a, b: a + 1j, "got complex"),
        (lambda a, b: a.to("complex64"), "complex64, which is not supported"),
        (lambda a, b: lang.cast(1e5, lang.float16), "does not fit in float16"),
        (lambda a, b: lang.cast(math.nan, lang.int32), "does not fit in int32"),
        (lambda a, b: a.bitcast(lang.int64), "cannot read the bits"),
    ],
)
def test_is_refused(function, message):
    assert_refused(function, message)
