"""`grouped_matmul` as a user calls it."""

import itertools
import math
import random

import numpy as np
import pytest
import torch

import tilewright as tw

from support.grouped import ENDS, FP8_BLOCKS, FP8_ROWS, M, ends_on, operands, reference, scaled, swiglu
from support.matmuls import (
    LAYOUTS,
    Kind,
    assert_as_accurate,
    assert_equal,
    assert_untouched,
    assert_wrote,
    each_kernel,
    exact,
    generator,
    kinds,
    options,
    refused,
)
from support.quantizing import assert_guards_stand, assert_stands_for, dequantized, guarded

INT4 = tw.QuantFormat("int4", block=(1, 32))
SMALL = {"ends": [5, 5, 37, 40], "m": 48, "n": 24, "k": 16}
BAD_ENDS = {
    "negative": [-5, 20, -(2**31), 30],
    "decreasing": [30, 10, 35, 0],
    "past the rows": [10, 49, 2**31 - 1, 20],
    "all negative": [-1, -2, -3, -4],
    "beyond 32 bits": [3, -(2**32) + 20, 2**32 + 5, 2**63 - 1],
}


def halves_on(device):
    return Kind(device, torch.bfloat16)


def test_the_same_plan_follows_the_ends(everywhere):
    kind = halves_on(everywhere)
    (x, w, ends), bias = operands(kind, n=136, layout="dense"), kind.integers(len(ENDS), 136)
    for sizes in (ENDS, [0] * 8, [M] * 8, [*range(81, M, 81)]):
        out = kind.out(M, 136)
        assert tw.grouped_matmul(x, w, ends.copy_(torch.tensor(sizes)), bias=bias, out=out) is out
        assert_wrote(out, reference(x, w, ends, bias))


@kinds(torch.float32, torch.float64, torch.int8, gpu_only=[torch.float16])
def test_other_dtypes(kind):
    x, w, ends = operands(kind, **SMALL)
    result = tw.grouped_matmul(x, w, ends)
    assert result.dtype is (torch.int32 if kind.dtype is torch.int8 else kind.dtype)
    assert_equal(result, reference(x, w, ends))


def test_numpy_arrays():
    x, w, ends = operands(Kind("cpu"), **SMALL)
    result = tw.grouped_matmul(x.numpy(), w.numpy(), ends.numpy())
    assert type(result) is np.ndarray and (result == reference(x, w, ends).numpy()).all()


@pytest.fixture
def unread_ends(monkeypatch):
    """Lets bad ends on the host reach the kernel, as those on a GPU do."""
    monkeypatch.setattr("tilewright.kernels.gemm.grouped.arguments.require_ends", lambda ends, rows: None)


@pytest.mark.parametrize("name", BAD_ENDS)
def test_the_kernel_clamps_bad_ends(everywhere, name, unread_ends):
    kind = halves_on(everywhere)
    (x, w, _), out = operands(kind, **SMALL), kind.out(48, 24)
    ends = ends_on(everywhere, BAD_ENDS[name], torch.int64)
    assert_wrote(tw.grouped_matmul(x, w, ends, out=out), reference(x, w, ends))


def test_a_decreasing_end_makes_an_empty_group(unread_ends):
    w = torch.arange(1.0, 4.0).view(3, 1, 1)
    assert tw.grouped_matmul(torch.ones(6, 1), w, torch.tensor([3, 1, 5])).flatten().tolist() == [1, 1, 1, 3, 3, 0]


@pytest.mark.parametrize("groups", [33, 300])
def test_many_groups_of_few_rows(everywhere, groups, unread_ends):
    chance, kind = random.Random(groups), halves_on(everywhere)
    ends = list(itertools.accumulate(chance.choice([0, 0, 0, 0, 1, 2, 5]) for _ in range(groups)))
    ends[groups // 3], ends[groups // 2] = ends[groups // 2], -1
    x, w, _ = operands(kind, ends, max(ends) + 3, 24, 16)
    ends = ends_on(everywhere, ends, torch.int64)
    assert_equal(tw.grouped_matmul(x, w, ends), reference(x, w, ends))


@each_kernel
@pytest.mark.parametrize(
    "layout", [pytest.param(x, marks=[pytest.mark.exhaustive] * (x != "stepped")) for x in LAYOUTS]
)
def test_every_array_in_any_layout(kind, layout):
    x, w, bias, skip = (kind.integers(*shape, layout=layout) for shape in ((48, 19), (4, 19, 21), (4, 21), (48, 21)))
    ends, out = ends_on(kind.device, [5, 0, 5, 0, 37, 0, 40, 0])[::2], kind.out(48, 21, layout=layout)
    tw.grouped_matmul(x, w, ends, bias=bias, epilogue=lambda acc, y: acc + y, epilogue_args=(skip,), out=out)
    assert_wrote(out, reference(x, w, ends, bias, lambda sums, _, rows: sums + exact(skip)[rows]))


@pytest.mark.parametrize(
    "fmt", [None, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in (FP8_BLOCKS, INT4))], ids=str
)
def test_groups_start_at_any_row_of_a_column_major_x(everywhere, fmt):
    kind, ends = halves_on(everywhere), ends_on(everywhere, [5, 5, 131, 157])
    columns, w = kind.integers(32, 160), kind.integers(4, 32, 24)
    columns[:, 128:] *= 4  # so that a group spans two scales
    x = columns.mT if fmt is None else tw.quantize(columns, fmt).mT
    result, expected = tw.grouped_matmul(x, w, ends), reference(dequantized(x) if fmt else x, w, ends)
    torch.testing.assert_close(exact(result), expected, rtol=2**-8, atol=1e-4)


def test_epilogue_arguments_for_all_rows_and_for_each_group(everywhere):
    kind = halves_on(everywhere)
    (x, w, ends), gain, out = operands(kind, **SMALL), kind.integers(4, 1, 24), kind.out(48, 24)
    before = exact(out.copy_(kind.integers(48, 24)))
    expected = reference(x, w, ends, None, lambda sums, g, rows: (sums + 2).relu() * exact(gain)[g] + before[rows])

    def epilogue(acc, gain, skip):
        return acc * gain + skip, acc + 1

    other = kind.out(48, 24)
    tw.grouped_matmul(
        x, w, ends, bias=2, activation="relu", epilogue=epilogue, epilogue_args=(gain, out), out=(out, other)
    )
    assert_wrote(out, expected)
    assert_wrote(other, reference(x, w, ends, None, lambda sums, *_: (sums + 2).relu() + 1))


def test_swiglu(everywhere):
    kind = halves_on(everywhere)
    (x, w, ends), bias = operands(kind, SMALL["ends"], 48, 272), kind.integers(4, 272)
    result = tw.grouped_matmul(x, w, ends, bias=bias, activation="swiglu")
    torch.testing.assert_close(exact(result), reference(x, w, ends, bias, swiglu), rtol=2**-7, atol=2e-2)


def test_a_nan_stays_in_its_group(everywhere):
    x, w, ends = operands(halves_on(everywhere), **SMALL)
    x[5], x[40:], w[1], w[3, 0, 0] = math.nan, math.nan, math.nan, math.inf
    assert_equal(result := tw.grouped_matmul(x, w, ends.long()), reference(x, w, ends))
    assert result[:37].isnan().any(1).nonzero().tolist() == [[5]]


@pytest.mark.parametrize("data", ["normal", "one-sided", "outliers"])
def test_accuracy(everywhere, data):
    kind, ends = halves_on(everywhere), ends_on(everywhere, [30, 30, 64], torch.int64)
    x, w = kind.normal(64, 2048, seed=1), kind.normal(3, 24, 2048, seed=2).mT
    if data == "one-sided":
        x, w = x.relu(), w.abs()
    elif data == "outliers":
        x[:, torch.randperm(2048, generator=generator(3))[:8]] *= 1000
    theirs = torch.cat([x[:30] @ w[0], x[30:] @ w[2]])
    assert_as_accurate(tw.grouped_matmul(x, w, ends), theirs, reference(x, w, ends))


@each_kernel
def test_empty_axes(kind):
    def multiply(groups, m, n, k):
        ends = ends_on(kind.device, [min(m, 2)] * groups)
        return tw.grouped_matmul(kind.ones(m, k), kind.ones(groups, k, n), ends, bias=2, out=kind.out(m, n))

    assert (multiply(2, 0, 8, 8).shape, multiply(2, 3, 0, 8).shape) == ((0, 8), (3, 0))
    assert_wrote(multiply(0, 3, 8, 8), torch.zeros(3, 8))
    assert_wrote(multiply(2, 3, 8, 0), torch.tensor([[2.0], [2], [0]]).expand(3, 8))


def test_one_weight_for_all_groups(everywhere):
    x, w, ends = operands(halves_on(everywhere), **SMALL)
    assert_equal(tw.grouped_matmul(x, shared := w[:1].expand(4, -1, -1), ends.long()), reference(x, shared, ends))


@each_kernel
def test_new_sizes_compile_nothing(kind):
    tw.grouped_matmul(*operands(kind, **SMALL))
    name = tw.find_kernels(tw.GroupedArguments(*operands(kind, **SMALL), kind.out(48, 24)))[0].metadata.name
    with options(on_compile="error"):
        for groups, m in ((2, 7), (40, 600), (7, 129)):
            x, w, ends = operands(kind, [m * (g + 1) // groups for g in range(groups)], m, 24, 16)
            assert_equal(tw.grouped_matmul(x, w, ends, kernel=name), reference(x, w, ends))


def test_block_scaled_fp8(everywhere):
    kind, ends = halves_on(everywhere), ends_on(everywhere)
    (x, rows), (w, weights) = scaled(kind, FP8_ROWS, M, 272), scaled(kind, FP8_BLOCKS, len(ENDS), 136, 272)
    bias, out = kind.integers(len(ENDS), 136), kind.out(M, 136)
    assert_wrote(tw.grouped_matmul(x, w.mT, ends, bias=bias, out=out), reference(rows, weights.mT, ends, bias))


@pytest.mark.parametrize(
    ("of_x", "of_w"),
    [
        (tw.QuantFormat("float8_e4m3fn", block=(1, -1)),) * 2,
        (None, tw.QuantFormat("int8", block=(1, 32))),
        pytest.param(FP8_BLOCKS, FP8_BLOCKS, marks=pytest.mark.exhaustive),
    ],
    ids=["rows", "weights", "square blocks"],
)
def test_other_formats(everywhere, of_x, of_w):
    kind, ends = halves_on(everywhere), ends_on(everywhere, [70, 70, 135, 150])
    x, rows = scaled(kind, of_x, 160, 64) if of_x else (kind.integers(160, 64),) * 2
    w, weights = scaled(kind, of_w, 4, 24, 64)
    assert_equal(tw.grouped_matmul(x, w.mT, ends), reference(rows, weights.mT, ends))


@pytest.mark.exhaustive
def test_int4_weights(everywhere):
    kind = halves_on(everywhere)
    x, w, ends = operands(kind, **SMALL | {"k": 64})
    w = tw.quantize(w.mT, tw.QuantFormat("int4", block=(1, 32), zero_points=True)).mT
    result = tw.grouped_matmul(x, w, ends)
    torch.testing.assert_close(exact(result), reference(x, dequantized(w), ends), rtol=2**-8, atol=1e-4)


@pytest.mark.parametrize("fp8", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_quantized_result(everywhere, fp8):
    kind, ends = halves_on(everywhere), ends_on(everywhere, [70, 70, 135, 150])
    x, rows = scaled(kind, FP8_ROWS, 160, 64) if fp8 else (kind.integers(160, 64),) * 2
    w, weights = scaled(kind, FP8_BLOCKS, 4, 144, 64) if fp8 else (kind.integers(4, 144, 64),) * 2
    out, expected = guarded(kind, FP8_ROWS, (160, 144)), reference(rows, weights.mT, ends)
    assert tw.grouped_matmul(x, w.mT, ends, quantize=FP8_ROWS, out=out) is out
    assert_guards_stand(out.values, out.scales)
    for result in (out, tw.grouped_matmul(x, w.mT, ends, quantize=FP8_ROWS)):
        assert_stands_for(result, expected)


@pytest.mark.gpu
def test_the_ends_change_between_replays():
    kind = halves_on("cuda")
    (x, w, ends), graph = operands(kind, m=M + 8), torch.cuda.CUDAGraph()
    sizes, chance = torch.zeros_like(ends), random.Random(0)
    with torch.cuda.graph(graph):
        torch.cumsum(sizes, 0, out=ends)
        result = tw.grouped_matmul(x, w, ends)
    for _ in range(20):
        sizes.copy_(torch.tensor([chance.choice([0, 1, 64, 65, 129]) for _ in ENDS]))
        graph.replay()
        assert_equal(result, reference(x, w, sizes.cumsum(0)))


@pytest.mark.hopper
def test_the_ends_are_read_after_the_kernel_that_writes_them():
    """Both kernels may start before the one in front has ended, and the first of the three is slow."""
    kind, results = halves_on("cuda"), []
    (x, w, ends), large = operands(kind), kind.ones(4096, 4096)
    choices = [ends.clone(), ends // 2]
    for turn in range(20):
        tw.matmul(large, large)
        results.append(tw.grouped_matmul(x, w, tw.copy_(ends, choices[turn % 2])))
    for turn, expected in enumerate([reference(x, w, choice) for choice in choices] * 10):
        assert_equal(results[turn], expected)


@pytest.mark.parametrize(
    ("change", "builtin", "words"),
    [
        ({"x": torch.ones(2, 24, 16)}, ValueError, r"x has shape \(2, 24, 16\); it must be \(M, K\)"),
        ({"w": torch.ones(16, 24)}, ValueError, r"w has shape \(16, 24\); it must be \(G, K, N\)"),
        ({"w": torch.ones(4, 17, 24)}, ValueError, "cannot multiply x .* by w .*: 16 is not 17"),
        ({"w": torch.ones(4, 16, 24).half()}, TypeError, "x is float32 and w is float16"),
        ({"ends": [5, 5, 37, 40]}, TypeError, "ends is a list; it must be an array on the device of x"),
        ({"ends": None}, TypeError, "ends is None; it must be an array"),
        ({"ends": torch.ones(4)}, TypeError, "ends is float32; it must be int32 or int64"),
        ({"ends": torch.ones(5).int()}, ValueError, r"ends has shape \(5,\), and w has 4 groups"),
        ({"ends": np.ones(4, np.int32)}, TypeError, "ends is from NumPy and x from PyTorch"),
        ({"bias": torch.ones(48, 24)}, ValueError, r"bias has shape \(48, 24\), which does not broadcast to \(4, 24\)"),
        (
            {"epilogue": lambda acc, y: acc, "epilogue_args": (torch.ones(4, 24),)},
            ValueError,
            r"epilogue_args\[0\] has shape \(4, 24\), which broadcasts neither to the result's \(48, 24\)",
        ),
        ({"w": torch.ones(4, 16, 24, requires_grad=True)}, RuntimeError, "w needs a gradient"),
        ({"kernel": "portable_32x32_split"}, ValueError, "kernel is 'portable_32x32_split'; those for"),
    ],
)
def test_errors(change, builtin, words):
    kind = Kind("cpu")
    arguments, out = dict(zip(("x", "w", "ends"), operands(kind, **SMALL), strict=True)), kind.out(48, 24)
    with refused(builtin, words):
        tw.grouped_matmul(**arguments | change, out=out)
    assert_untouched(out)


def test_an_output_may_overlap_neither_the_ends_nor_the_bias():
    x, w, out = torch.ones(4, 8), torch.ones(4, 8, 8), torch.zeros(4, 8)
    with refused(ValueError, "out overlaps ends"):
        tw.grouped_matmul(x, w, out.view(torch.int32)[0, :4], out=out)
    with refused(ValueError, "out overlaps bias"):
        tw.grouped_matmul(x, w, torch.tensor([4, 4, 4, 4]), bias=out, out=out)
    assert not out.any()


def test_the_arguments_have_the_names_of_the_array_function():
    x, w, ends, out = torch.ones(4, 16), torch.ones(2, 16, 8), torch.tensor([1, 4]), torch.zeros(4, 8)
    args = tw.GroupedArguments(x=x, w=w, ends=ends, out=out)
    tw.find_kernels(args)[0].run(args)
    assert (out == 16).all()
    with refused(ValueError, r"w has shape \(16, 8\)"):
        tw.GroupedArguments(x=x, w=w[0], ends=ends, out=out)
