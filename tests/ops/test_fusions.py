"""SwiGLU, several outputs, and results that are no floats."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.kernels.gemm import epilogue as epilogues

from support.matmuls import (
    LAYOUTS,
    K,
    Kind,
    M,
    N,
    assert_as_accurate,
    assert_equal,
    assert_untouched,
    assert_wrote,
    each_kernel,
    exact,
    kinds,
    ref_matmul,
    refused,
)


def gated_operands(kind, first, second, layout="dense"):
    """Every gate is at least K, which SiLU leaves as it is, so the result is exact."""
    a, b = kind.integers(*first).abs() + 1, kind.integers(*second, layout=layout)
    b[..., : second[-1] // 2].abs_().add_(1)
    return a, b


def gated(acc):
    return torch.mul(*acc.chunk(2, -1))


@kinds(torch.float32, torch.bfloat16, gpu_only=[torch.float16])
def test_swiglu_is_as_accurate_as_pytorchs(kind):
    def swiglu(x):
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up

    x, w = kind.normal(M, K, seed=0), kind.normal(2 * N, K, seed=1) / 4
    assert_as_accurate(tw.linear(x, w, activation="swiglu"), swiglu(x @ w.T), swiglu(ref_matmul(x, w.T)))


@pytest.mark.parametrize(
    "layout", ["pitched", "transposed", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in LAYOUTS[1:4])]
)
def test_swiglu_with_odd_halves(everywhere, layout):
    """The rows are aligned, and the second half is not."""
    kind = Kind(everywhere, torch.bfloat16)
    for half in (1, 67, 68):
        a, b = gated_operands(kind, (M, K), (K, 2 * half), layout)
        assert_wrote(tw.matmul(a, b, activation="swiglu", out=kind.out(M, half)), gated(ref_matmul(a, b)))


def test_swiglu_of_batches_with_a_bias_and_an_epilogue(everywhere):
    kind = Kind(everywhere, torch.bfloat16)
    (x, w), bias, skip = gated_operands(kind, (3, 40, K), (K, 2 * N)), kind.integers(3, 1, 2 * N), kind.integers(40, N)
    result = tw.linear(x, w.T, bias, activation="swiglu", epilogue=lambda y, skip: y * skip, epilogue_args=(skip,))
    assert_equal(result, gated(ref_matmul(x, w) + exact(bias)) * exact(skip))


@each_kernel
@pytest.mark.parametrize(("first", "second"), [((K,), (K, 16)), ((2, 1, 5, K), (3, K, 16)), ((0, K), (K, 16))], ids=str)
def test_swiglu_follows_numpys_shapes(kind, first, second):
    a, b = gated_operands(kind, first, second)
    assert_equal(tw.matmul(a, b, activation="swiglu"), gated(ref_matmul(a, b)))


def test_swiglu_with_a_number_as_bias_and_an_empty_sum(device):
    kind = Kind(device)
    assert_equal(tw.linear(kind.ones(3, 0), kind.ones(10, 0), 64, activation="swiglu"), torch.full((3, 5), 4096))


def test_swiglu_of_reversed_columns():
    a, b = gated_operands(Kind("cpu"), (5, K), (K, 14))
    reversed_twice = np.ascontiguousarray(b.numpy()[:, ::-1])[:, ::-1]
    assert_equal(torch.from_numpy(tw.matmul(a.numpy(), reversed_twice, activation="swiglu")), gated(ref_matmul(a, b)))


def test_any_gating_reaches_the_mainloop(monkeypatch):
    monkeypatch.setattr(epilogues, "GATED", epilogues.GatedHalves())
    a, b = gated_operands(Kind("cpu"), (5, K), (K, 14))
    assert_equal(tw.matmul(a, b, activation="swiglu", epilogue=lambda x: -x), -gated(ref_matmul(a, b)))


@pytest.mark.gpu
def test_swiglu_keeps_no_intermediate():
    x, w = (torch.ones(rows, 256, dtype=torch.bfloat16, device="cuda") for rows in (4096, 8192))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = tw.linear(x, w, activation="swiglu")
    assert torch.cuda.max_memory_allocated() - before < 1.5 * result.nbytes
    assert (result == 256**2).all()


def test_swiglu_refuses_what_has_no_halves(device):
    kind = Kind(device)
    x, both = kind.ones(8, 16), kind.out(8, 16)
    for words, call in [
        ("even number of columns, and the matmul has 7", lambda: tw.matmul(x, kind.ones(16, 7), activation="swiglu")),
        ("even number of columns", lambda: tw.matmul(x, kind.ones(16), activation="swiglu")),
        (r"bias has shape \(4,\)", lambda: tw.linear(x, x, kind.ones(4), activation="swiglu")),
        (r"out has shape \(8, 8\)", lambda: tw.linear(x, x, activation="swiglu", out=both[:, :8])),
        ("out overlaps bias", lambda: tw.linear(x, x, both[:, :8], activation="swiglu", out=both[:, :4])),
    ]:
        with refused(ValueError, words):
            call()
    assert_untouched(both)


def three_results(acc, limit):
    return acc, acc > limit, tw.math.where(acc < limit, limit, acc) * 2


def test_several_new_outputs_with_a_dtype_each(everywhere):
    kind, dtypes = Kind(everywhere, torch.bfloat16), (torch.float32, torch.bool, torch.int16)
    for _ in range(2):
        a, b, limit = kind.integers(M, K), kind.integers(K, N), kind.integers(N)
        results = tw.matmul(a, b, epilogue=three_results, epilogue_args=(limit,), out_dtype=dtypes)
        assert type(results) is tuple and tuple(x.dtype for x in results) == dtypes
        acc, limit = ref_matmul(a, b), exact(limit)
        for result, expected in zip(results, (acc, acc > limit, 2 * acc.maximum(limit)), strict=True):
            assert_equal(result, expected)


@each_kernel
def test_several_given_outputs_each_in_its_own_layout(kind):
    for _ in range(2):
        a, b = kind.integers(2, M, K), kind.integers(K, N)
        first, second = kind.out(2, M, N, layout="transposed"), kind.out(2, M, N, layout="odd_pitch")
        before, versions = exact(second), (first._version, second._version)
        returned = tw.matmul(
            a, b, epilogue=lambda acc, x: (-acc, acc + x), epilogue_args=(second,), out=[first, second]
        )
        assert returned[0] is first and returned[1] is second
        assert (first._version, second._version) == (versions[0] + 1, versions[1] + 1)
        assert_wrote(first, -ref_matmul(a, b))
        assert_wrote(second, ref_matmul(a, b) + before)


def test_outputs_that_do_not_match_the_results(device):
    kind = Kind(device)
    x, out, other = kind.ones(8, 8), kind.out(8, 8), kind.out(8, 8)
    for builtin, words, keywords in [
        (ValueError, "returns 2 values, and out has 3", {"out": (out, other, kind.out(8, 8))}),
        (ValueError, "returns 1 values, and out has 2", {"out": (out, other), "epilogue": None}),
        (ValueError, "returns 2 values, and out_dtype names 3", {"out_dtype": ("float32",) * 3}),
        (ValueError, r"out\[\d\] overlaps out\[\d\]", {"out": (out, out)}),
        (ValueError, r"out\[1\] has shape \(8,\)", {"out": (out, other[0])}),
        (TypeError, "out holds None", {"out": (out, None)}),
        (TypeError, "out_dtype is float32 and bool", {"out": (out, other), "out_dtype": ("float32", "bool")}),
    ]:
        with refused(builtin, words):
            tw.matmul(x, x, **{"epilogue": lambda acc: (acc, acc)} | keywords)
    assert_untouched(out)
    assert_untouched(other)


@pytest.mark.parametrize(
    "dtype",
    [
        *(torch.uint8, torch.int64),
        *(
            pytest.param(x, marks=pytest.mark.exhaustive)
            for x in (torch.bool, torch.int8, torch.int16, torch.float8_e5m2, torch.float64)
        ),
    ],
    ids=str,
)
def test_comparisons_into_any_dtype(hopper, dtype):
    kind = Kind(hopper, torch.float16)
    a, b, limit = kind.integers(M, K), kind.integers(K, 208), kind.integers(M, 1)
    result = tw.matmul(a, b, epilogue=lambda acc, x: (acc >= x) & (acc != 7), epilogue_args=(limit,), out_dtype=dtype)
    assert result.dtype == dtype
    assert_equal(result, (ref_matmul(a, b) >= exact(limit)) & (ref_matmul(a, b) != 7))
