"""`matmul` and `linear` with a quantized operand or result."""

import gc
import math
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

import tilewright as tw

from support.matmuls import Kind, assert_as_accurate, assert_equal, assert_untouched, exact, options, refused
from support.quantizing import assert_guards_stand, assert_quantizes, assert_stands_for, guarded
from support.scaled import (
    COARSE,
    E4M3,
    E5M2,
    FINE,
    INT8_ROWS,
    ONE,
    PAIRS,
    ROWS,
    check_matmul,
    operand,
    pair,
    swiglu,
    true,
)

exhaustive = pytest.mark.exhaustive
Format = tw.QuantFormat
INT4, INT4_ZEROS = Format("int4", (1, 32)), Format("int4", (1, 32), zero_points=True)

# Of a and b, as they lie: b is (K, N), so its blocks and its packing run along N.
ODD_PAIRS = [
    pytest.param(torch.bfloat16, INT4_ZEROS, id="zero_points_along_n"),
    pytest.param(Format(E5M2, (3, 5)), INT4.mT, id="odd_blocks", marks=exhaustive),
    pytest.param(INT4_ZEROS.mT, torch.float16, id="packed_along_m", marks=exhaustive),
    pytest.param(torch.float64, Format("int8", (-1, 7)), id="float64", marks=exhaustive),
    pytest.param(Format("int4"), torch.int8, id="integers", marks=exhaustive),
    pytest.param(Format("int4", (1, -1), zero_points=True), FINE, id="whole_rows", marks=exhaustive),
    pytest.param(torch.float32, COARSE, id="float32", marks=exhaustive),
    pytest.param(torch.float8_e4m3fn, Format("int8", (64, 1)), id="plain_float8", marks=exhaustive),
]


@pytest.mark.parametrize(("of_a", "of_b"), ODD_PAIRS)
def test_any_formats_on_sizes_that_no_block_divides(everywhere, of_a, of_b):
    check_matmul(everywhere, operand(everywhere, of_a, 37, 131), operand(everywhere, of_b, 131, 45), calls=2)


@pytest.mark.parametrize(
    "layout", ["transposed", *(pytest.param(x, marks=exhaustive) for x in ("odd_pitch", "offset", "stepped"))]
)
@pytest.mark.parametrize("of_w", [COARSE, pytest.param(INT4_ZEROS, marks=exhaustive)], ids=str)
def test_values_and_scales_in_any_layout(everywhere, of_w, layout):
    x = operand(everywhere, FINE, 48, 272, layout=layout, scale_dtype=torch.bfloat16)
    check_matmul(everywhere, x, operand(everywhere, of_w, 144, 272, layout=layout).mT, layout=layout)


@pytest.mark.parametrize("name", ["blocks", *(pytest.param(x, marks=exhaustive) for x in ("rows", "int8_blocks"))])
def test_batches_broadcast_and_fold(everywhere, name):
    (of_x, of_w), k = PAIRS[name], 144
    for left, right in (((3,), ()), ((3,), (3,)), ((), (2,))):
        x, w = operand(everywhere, of_x, *left, 20, k), operand(everywhere, of_w, *right, 24, k)
        check_matmul(everywhere, x, w.mT)


def test_scales_that_differ_keep_a_shared_weight_from_folding(device):
    x, w = operand(device, FINE, 2, 20, 144), operand(device, FINE, 2, 24, 144)
    check_matmul(device, x, tw.Quantized(w.values[:1].expand(2, -1, -1), w.scales, FINE).mT)


@exhaustive
def test_vectors(device):
    x, w = pair(device, "blocks", 20, 24, 144)
    check_matmul(device, operand(device, FINE, 144), w.mT)
    check_matmul(device, x, operand(device, FINE, 144))


@pytest.mark.parametrize("name", ["rows", pytest.param("blocks", marks=exhaustive)])
def test_bias_swiglu_and_an_epilogue_come_after_the_scales(everywhere, name):
    (x, w), kind = pair(everywhere, name, 70, 256, 272), Kind(everywhere)
    bias, skip = kind.integers(256), kind.integers(70, 128)
    keywords = {"activation": "swiglu", "epilogue": lambda y, skip: y + skip, "epilogue_args": (skip,)}
    result = tw.linear(x, w, bias, out_dtype="float32", **keywords)
    expected = swiglu(true(x) @ true(w).T + exact(bias)) + exact(skip)
    torch.testing.assert_close(exact(result), expected, rtol=1e-5, atol=1e-3)


@exhaustive
def test_swiglu_whose_halves_meet_inside_a_block(everywhere):
    x, w = pair(everywhere, "blocks", 70, 400, 272)
    result = tw.linear(x, w, activation="swiglu", out_dtype="float32")
    torch.testing.assert_close(exact(result), swiglu(true(x) @ true(w).T), rtol=1e-5, atol=1e-3)


def test_the_default_dtype_is_a_plain_operands_or_the_one_stood_for(device):
    x, w = pair(device, "int8", 4, 8, 16)
    assert tw.linear(x, w).dtype is torch.bfloat16
    assert tw.linear(tw.Quantized(x.values, x.scales, x.format, dtype="float16"), w).dtype is torch.float16
    assert tw.linear(Kind(device).ones(4, 16), w).dtype is torch.float32


def ones(device, fmt, rows, k, scale):
    scales = torch.full(fmt.scales_shape((rows, k)), scale, device=device)
    return tw.Quantized(torch.ones(rows, k, device=device).to(torch.float8_e4m3fn), scales, fmt)


def test_tails(everywhere):
    result = tw.linear(ones(everywhere, ROWS, 130, 64, 2.0), ones(everywhere, ROWS, 48, 64, 0.5))
    assert result.shape == (130, 48) and (result == 64).all()


def test_long_sums_are_promoted(everywhere):
    values = torch.full((72, 8192), 1 / 16, device=everywhere)
    values[:, 0] = 256
    x = tw.Quantized(values.to(torch.float8_e4m3fn), torch.ones(72, 1, device=everywhere), ROWS)
    assert ((tw.linear(x, x, out_dtype="float32").double() - 65568).abs() <= 0.5).all()


def test_nan_and_zeros_stay_in_their_rows(everywhere):
    kind = Kind(everywhere, torch.bfloat16)
    x, w = kind.integers(20, 144), operand(everywhere, COARSE, 24, 144)
    x[3], x[5, 130] = 0, math.nan
    result = tw.linear(tw.quantize(x, FINE), w, out_dtype="float32")
    assert (result[3] == 0).all() and result[5].isnan().all() and result.isnan().sum() == 24


def test_empty_sizes(device):
    x, w = pair(device, "blocks", 3, 5, 0)
    assert (tw.linear(x, w, 2) == 2).all()
    assert tw.linear(*pair(device, "blocks", 0, 5, 16), quantize=FINE).shape == (0, 5)


@pytest.mark.parametrize("name", ["blocks", *(pytest.param(x, marks=exhaustive) for x in ("rows", "int8"))])
@pytest.mark.parametrize("data", ["normal", "one-sided", "outliers"])
def test_accuracy(everywhere, name, data):
    kind = Kind(everywhere, torch.bfloat16)
    x, w = kind.normal(130, 1024, seed=1), kind.normal(48, 1024, seed=2)
    if data == "one-sided":
        x, w = x.relu(), w.abs()
    x[:, ::211] *= 100 if data == "outliers" else 1
    x, w = map(tw.quantize, (x, w), PAIRS[name])
    expected = true(x) @ true(w).T
    assert_as_accurate(tw.linear(x, w), expected.bfloat16(), expected)


@pytest.mark.parametrize("fmt", [FINE, *(pytest.param(x, marks=exhaustive) for x in (COARSE, INT4_ZEROS))], ids=str)
def test_quantize_comes_last(everywhere, fmt):
    (x, w), kind = pair(everywhere, "blocks", 70, 144, 272), Kind(everywhere, torch.bfloat16)
    bias = kind.integers(144)
    expected = (true(x) @ true(w).T + exact(bias)).relu()
    for _ in range(2):
        made = tw.linear(x, w, bias, activation="relu", quantize=fmt)
        assert_quantizes(made, expected)
        assert (made.format, made.dtype) == (fmt, tw.lang.bfloat16)
    out = guarded(kind, fmt, (70, 144))
    assert tw.linear(x, w, bias, activation="relu", quantize=fmt, out=out) is out
    assert_quantizes(out, expected)
    assert_guards_stand(out.values, out.scales, out.zero_points)


def test_plain_operands_quantize_after_swiglu_and_over_batches(everywhere):
    kind = Kind(everywhere, torch.float16)
    x, w = kind.integers(2, 40, 64), kind.integers(288, 64)
    made = tw.linear(x, w, activation="swiglu", quantize=Format("int8", (1, 32)))
    assert (made.shape, made.dtype) == ((2, 40, 144), tw.lang.float16)
    expected = swiglu(exact(x) @ exact(w).T)
    assert ((true(made) - expected).abs() <= expected.abs().amax(-1, keepdim=True) / 200).all()


def test_a_vector_result_is_quantized_as_one_row(device):
    x, w = operand(device, FINE, 144), operand(device, COARSE, 24, 144)
    assert_stands_for(tw.linear(x, w, quantize=FINE), true(w) @ true(x))


@exhaustive
def test_a_row_does_not_depend_on_the_others_under_batch_invariance(hopper):
    kind = Kind(hopper, torch.bfloat16)
    x, w = kind.normal(200, 512, seed=1), tw.quantize(kind.normal(136, 512, seed=2), COARSE)
    with options(batch_invariant=True):
        few, many = (tw.linear(tw.quantize(x[:m], FINE), w, out_dtype="float32") for m in (3, 200))
    assert torch.equal(few, many[:3])


@exhaustive
def test_scales_more_than_32_bits_apart(hopper):
    x, w = pair(hopper, "blocks", 3, 24, 144)
    far = torch.empty((1 << 31) + 2, dtype=torch.float16, device=hopper).as_strided((3, 2), (1 << 30, 1))
    check_matmul(hopper, tw.Quantized(x.values, far.copy_(x.scales), FINE), w.mT)


def test_numpy_arrays():
    x = tw.Quantized(np.full((3, 16), 2, ml_dtypes.float8_e4m3fn), np.full((3, 1), 0.5, np.float32), ROWS)
    result = tw.matmul(x, np.ones((16, 5), np.float32))
    assert type(result) is np.ndarray and (result == 16).all()


def test_a_call_keeps_no_array_alive(device):
    x, w = pair(device, "blocks", 21, 24, 144)
    tw.linear(x, w, quantize=FINE)
    alive = weakref.ref(w.scales)
    gc.disable()
    try:
        del w
        assert alive() is None
    finally:
        gc.enable()


def test_what_is_refused_is_named_and_nothing_is_written(device):
    (x, w), out = pair(device, "blocks", 20, 24, 144), Kind(device).out(20, 24)
    with refused(ValueError, r"x of shape \(20, 144\) by weight of shape \(24, 31\): 144 is not 31"):
        tw.linear(x, operand(device, INT4, 24, 31), out=out)
    with refused(TypeError, "x is int32; it must be a float or int8"):
        tw.linear(operand(device, torch.int32, 20, 144), w, out=out)
    with refused(TypeError, "out is of type Tensor; with quantize= it must be a tw.Quantized"):
        tw.linear(x, w, quantize=FINE, out=out)
    with refused(TypeError, "quantize is of type str"):
        tw.linear(x, w, quantize=E4M3)
    with refused(ValueError, "out has the format .*int8"):
        tw.linear(x, w, quantize=FINE, out=guarded(Kind(device), INT8_ROWS, (20, 24)))
    with refused(ValueError, "pass its format as quantize="):
        tw.linear(x, w, out=guarded(Kind(device), FINE, (20, 24)))
    with refused(ValueError, "the epilogue returns 2 values, and quantize= takes one"):
        tw.linear(x, w, epilogue=lambda y: (y, y), quantize=ONE)
    with refused(ValueError, "out overlaps x.scales"):
        tw.linear(x, operand(device, COARSE, 2, 144), out=x.scales)
    w.scales = w.scales[:, :1]
    with refused(ValueError, r"weight.scales has shape \(1, 1\), .* needs \(1, 2\)"):
        tw.linear(x, w, out=out)
    assert_untouched(out)


@pytest.mark.hopper
def test_no_dequantized_copy_is_made():
    x, w = pair("cuda", "blocks", 2048, 2048, 1024)
    out = torch.empty(2048, 2048, dtype=torch.bfloat16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    tw.linear(x, w, out=out)
    assert torch.cuda.max_memory_allocated() == before
    assert_equal(out, true(x) @ true(w).T)


@pytest.mark.gpu
def test_a_captured_call_reads_new_scales():
    (x, w), graph = pair("cuda", "blocks", 71, 144, 272), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        made = tw.linear(x, w, quantize=FINE)
    w.scales.mul_(4)
    graph.replay()
    assert_quantizes(made, true(x) @ true(w).T)


@pytest.mark.parametrize(
    ("of_w", "k"),
    [
        (INT8_ROWS, 2**17),
        pytest.param(INT8_ROWS, 2**17 - 1, marks=exhaustive),
        pytest.param(Format("int8"), 140000, marks=exhaustive),
        pytest.param(None, 140000, marks=exhaustive),
    ],
    ids=str,
)
def test_a_long_sum_of_int8_does_not_wrap(everywhere, of_w, k):
    x, w = operand(everywhere, INT8_ROWS, 2, k), operand(everywhere, of_w or torch.int8, 8, k)
    for values in (x.values, w.values if of_w else w):
        values.fill_(-128)
    check_matmul(everywhere, x, w.mT)
