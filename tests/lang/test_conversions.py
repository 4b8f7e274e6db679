"""Conversions, against NumPy and ml_dtypes."""

import math

import ml_dtypes
import numpy as np
import pytest

from tilewright import lang
from tilewright.arrays.dtypes import BY_NAME

from support.kernels import assert_same, mapped, numpy_dtype

NARROW = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")


def every_value(dtype):
    bits = 8 * numpy_dtype(dtype).itemsize
    return np.arange(2**bits, dtype=f"uint{bits}").view(numpy_dtype(dtype))


def converted(x, name):
    """float8 saturates, but e5m2 keeps infinities. A float truncates to an integer, saturating at 32 or 64 bits."""
    target, is_float = numpy_dtype(name), x.dtype.kind not in "biu"
    if name in NARROW:
        limit = float(ml_dtypes.finfo(target).max) if target.itemsize == 1 else math.inf
        stays, x = np.isinf(x.astype(np.float64)) & (name == "float8_e5m2"), x.astype(np.float32)
        return np.where(stays, x, np.clip(x, -limit, limit)).astype(target)
    if is_float and target.kind in "iu":
        info = np.iinfo(target if target.itemsize >= 4 else np.int32)
        whole = [0 if v != v else int(min(max(v, info.min), info.max)) for v in x.astype(np.float64).tolist()]
        return np.array(whole, info.dtype).astype(target)
    return (x.astype(np.float64) if is_float else x).astype(target)


def samples(name):
    if name in NARROW:
        return every_value(name)
    if name == "bool":
        return np.array([False, True])
    edges = [sign * (2**power + step) for power in range(64) for step in (-1, 0, 1) for sign in (1, -1)]
    if "int" in name:
        return np.array([x % 2**64 for x in edges], np.uint64).astype(name)
    return np.array([*edges, -0.0, 0.5, -0.99, 2.5, 1e-40, 1e-300, 1e300, math.inf, -math.inf, math.nan]).astype(name)


@pytest.mark.parametrize("source", BY_NAME)
def test_to_every_dtype(source, device):
    x = samples(source)
    results = mapped(lambda value: [value.to(name) for name in BY_NAME], device, x)
    for name, result in zip(BY_NAME, results, strict=True):
        assert_same(result, x if name == source else converted(x, name), f"to {name}")


@pytest.mark.parametrize("target", NARROW)
def test_rounding_at_and_around_every_tie(target, device):
    values = np.unique(every_value(target).astype(np.float64))
    values = values[np.isfinite(values)]
    values = np.concatenate([[2 * values[0] - values[1]], values, [2 * values[-1] - values[-2]]])
    ties = ((values[1:] + values[:-1]) / 2).astype(np.float32)
    x = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), samples("float32")])

    def alone_and_in_a_line(value):
        return value.to(target), *lang.line([value, -value]).to(target)

    for result, source in zip(mapped(alone_and_in_a_line, device, x), (x, x, -x), strict=True):
        assert_same(result, converted(source, target))


def test_bitcast(device):
    x = np.array([1.5, -0.0, math.inf, 1e-40], np.float32)

    def casts(value):
        low, high = value.bitcast(lang.uint16)
        return value.bitcast("int32"), low, high, lang.line([low, high]).bitcast("float32"), high.bitcast("bfloat16")

    halves = x.view(np.uint16)
    expected = [x.view(np.int32), halves[::2], halves[1::2], x, halves[1::2].view(ml_dtypes.bfloat16)]
    for result, reference in zip(mapped(casts, device, x), expected, strict=True):
        assert_same(result, reference)
