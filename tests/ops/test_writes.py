"""`zero_`, `fill_` and `copy_`."""

import math

import numpy as np
import pytest
import torch

import tilewright as tw

from support.matmuls import LAYOUTS, Kind, assert_untouched, assert_wrote, exact, options, refused


@pytest.mark.parametrize("layout", ["dense", *LAYOUTS])
def test_only_the_array_is_written(device, layout):
    kind = Kind(device, torch.bfloat16)
    x = kind.out(37, 50, layout=layout)
    assert tw.zero_(x) is x
    assert_wrote(x, torch.zeros(37, 50))
    assert tw.fill_(x, -2.5) is x
    assert_wrote(x, torch.full((37, 50), -2.5))
    source = kind.integers(37, 50, dtype=torch.int32)
    assert tw.copy_(x, source) is x
    assert_wrote(x, exact(source))


@pytest.mark.parametrize("name", ["fill_vector", "fill_scalar"])
def test_the_gpus_fills_in_the_simulator(name):
    x = Kind("cpu", torch.bfloat16).out(37, 50, layout="pitched")
    with tw.simulate():
        assert_wrote(tw.fill_(x, -2.5, kernel=name), torch.full((37, 50), -2.5))
        assert_wrote(tw.zero_(x, kernel=name), torch.zeros(37, 50))


def test_a_strided_zero_changes_only_its_columns(device):
    b = torch.ones(3, 10, device=device)
    tw.zero_(b[:, 1::3])
    assert b.tolist() == [[1, 0, 1, 1, 0, 1, 1, 0, 1, 1]] * 3


@pytest.mark.parametrize("value", [None, 1.5])
def test_a_fill_reads_nothing(value):
    args = tw.FillArguments(tw.ArraySpec((64, 64), "float16"), value)
    for kernel in tw.find_kernels(args, cc=90):
        body = kernel.compile(args).live_form[0].source.text.partition("__global__")[2]
        assert "store<" in body and "load<" not in body


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.int64, 2**62 + 1),
        (torch.int32, -2.0),
        (torch.uint8, 255),
        (torch.bool, -0.5),
        (torch.float16, -math.inf),
        (torch.float32, math.nan),
        (torch.float32, -0.0),
        (torch.float64, 0.1),
        (torch.float8_e4m3fn, np.float32(240)),
    ],
)
def test_the_value_is_converted_as_in_pytorch(device, dtype, value):
    ours = tw.fill_(torch.empty(21, dtype=dtype, device=device), value)
    assert repr(ours.tolist()) == repr(torch.empty(21, dtype=dtype).fill_(value).tolist())


def test_each_call_has_its_own_value_and_its_own_check(device):
    x = tw.fill_(torch.empty(5, dtype=torch.int8, device=device), 1)
    with options(on_compile="error"):
        assert tw.fill_(x, -128).tolist() == [-128] * 5
        with refused(ValueError, "128, which does not fit in int8"):
            tw.fill_(x, 128)
    assert tw.fill_(x, torch.tensor(7.0, device=device)).tolist() == [7] * 5


def test_a_copy_within_a_dtype_keeps_every_bit(device):
    bits = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(256, 256)
    source = bits.view(torch.bfloat16)
    for x, expected in ((source, bits), (source.T, bits.T), (source[255, 255], bits[255, 255].expand(256, 256))):
        assert torch.equal(tw.copy_(torch.empty_like(source), x).view(torch.int16), expected)


def test_a_copy_converts_and_broadcasts(device):
    x = torch.tensor([-2.7, 0.0, 0.4, 300.9], device=device)
    for dtype in (torch.int32, torch.bool, torch.float16, torch.float64):
        assert torch.equal(tw.copy_(torch.empty(3, 4, dtype=dtype, device=device), x), x.to(dtype).expand(3, 4))
    assert tw.copy_(x, 2).tolist() == [2] * 4


def test_empty_arrays_compile_nothing(device):
    x = torch.empty(3, 0, dtype=torch.int16, device=device)
    with options(on_compile="error"):
        assert tw.zero_(x) is tw.fill_(x, 2) is tw.copy_(x, x) is x


def test_bad_arguments_are_refused_and_nothing_is_written(device):
    kind = Kind(device, torch.float16)
    x, frozen = kind.out(4, 6), np.broadcast_to(np.ones(1), (1,))
    for builtin, words, call in [
        (ValueError, "does not fit in float16", lambda: tw.fill_(x, 1e6)),
        (ValueError, "does not fit in float16", lambda: tw.FillArguments(x, 1e6)),
        (ValueError, "nan, which does not fit in int16", lambda: tw.fill_(x.view(torch.int16), math.nan)),
        (ValueError, r"value has shape \(6,\)", lambda: tw.fill_(x, kind.ones(6))),
        (ValueError, "dst overlaps src", lambda: tw.copy_(x[1:], x[:-1])),
        (ValueError, r"src has shape \(5,\)", lambda: tw.copy_(x, kind.ones(5))),
        (ValueError, "x is read-only", lambda: tw.zero_(frozen)),
        (ValueError, "overlap each other", lambda: tw.zero_(x[0].expand(4, 6))),
        (TypeError, "value is None", lambda: tw.fill_(x, None)),
        (TypeError, "value is of type complex", lambda: tw.fill_(x, 1j)),
        (TypeError, "src is None", lambda: tw.copy_(x, None)),
        (TypeError, "dst is None", lambda: tw.copy_(None, x)),
        (TypeError, "x is of type list", lambda: tw.zero_([1])),
        (TypeError, "kernel is of type list", lambda: tw.zero_(x, kernel=[])),
    ]:
        with refused(builtin, words):
            call()
    assert_untouched(x)


def test_an_integer_beyond_int64_fills_a_dtype_that_holds_it():
    assert tw.fill_(np.empty(3, np.uint64), 2**64 - 1).tolist() == [2**64 - 1] * 3
    assert tw.fill_(np.empty(3, np.float32), -(2**70)).tolist() == [-(2.0**70)] * 3
