"""Lines, tensors, registers, shared memory and variables."""

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright import lang

from support.kernels import assert_refused, assert_same, launch, mapped, numpy_dtype, to_numpy, to_torch


@pytest.mark.parametrize(
    ("dtype", "count"),
    [
        *((dtype, lambda x: x.to(lang.bool_)) for dtype in ("int8", "uint32", "int64", "bfloat16", "float64")),
        ("bfloat16", lambda x: tw.math.where(x != 0, 1, 0)),  # g++ 12 with AVX-512 has made -1 of either
    ],
)
def test_a_line_acts_as_its_lanes_do(dtype, count, device):
    def compute(x, y):
        results = [x + y, 3 - x, x * y, x // y, x % 3, x / y, -x, abs(x), x**2, x**0, x < y, (x > 2) & ~(y > 2)]
        results += [tw.math.where(x > y, x, 1), tw.math.maximum(x, y), x.to(lang.int16), count(x) + 1]
        return results if x.dtype.is_float else [*results, x << 1, x >> y, x ^ y, ~x]

    def both_ways(x, y):
        lines = compute(lang.line([y, y, x, y]), lang.line([y, y, y, y])) + compute(lang.line([y, x]), y)
        return [result[-2 if result.lanes == 4 else 1] for result in lines] + compute(x, y)

    x, y = (np.array(values).astype(numpy_dtype(dtype)) for values in ([-9, 0, 3, 11], [2, 5, 3, 4]))
    results = mapped(both_ways, device, x, y)
    third = len(results) // 3
    for position, result in enumerate(results[: 2 * third]):
        assert_same(result, results[2 * third + position % third], f"result {position}")


def test_indexing_and_windows(device):
    def gather(x, out):
        i = lang.thread_index()
        column = x[:, 1]
        out[i, 0], out[i, 1], out[i, 2] = x[i, 2], x[i][-1], column[i]
        out[i, 3] = x[-1, i.to(lang.uint8)] + 100 * x.shape[1] + x.ndim
        out[i, 3] += (x[0] if i == 1 else x[2])[i]

    x = torch.arange(30, device=device).reshape(5, 6)[1:, ::2].T
    out = torch.zeros(3, 4, dtype=torch.int64, device=device)
    launch(gather, x, out, block=3)
    rows = x.tolist()
    last = [rows[-1][i] + 402 + rows[0 if i == 1 else 2][i] for i in range(3)]
    assert out.tolist() == [[row[2], row[-1], row[1], extra] for row, extra in zip(rows, last, strict=True)]


def test_a_window_is_carried_through_a_loop(device):
    def follow(x, out):
        row = x[0]
        for i in range(out.shape[0]):
            out[i] = row[1]
            row = x[row[0]]

    out = torch.zeros(4, dtype=torch.int64, device=device)
    launch(follow, torch.tensor([[2, 10], [0, 11], [1, 12]], device=device), out)
    assert out.tolist() == [10, 12, 11, 10]


def test_a_load_keeps_its_value_after_a_store(device):
    def swap(x, y):
        first = x[0]
        x[0], x[1] = x[1], x[0]
        y[2] = first + 10 * y[0]

    x = torch.tensor([1, 2, 0], device=device)
    launch(swap, x, x)
    assert x.tolist() == [2, 1, 21]


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float64"])
@pytest.mark.parametrize("window", [slice(0, 32), slice(1, 33), slice(0, 64, 2)], ids=["aligned", "offset", "stepped"])
def test_masked_lines(dtype, window, device):
    def copy(x, out):
        i = lang.thread_index()
        x.prefetch(i * 8, mask=i < 3)
        out.store(i * 8, x.load(i * 8, 8, mask=i != 1, other=7) + x.load(0, mask=False, other=1), mask=i != 2)

    x, expected = np.arange(64).astype(dtype), np.zeros(64, dtype)
    out = to_torch(expected, device)
    launch(copy, to_torch(x, device)[window], out[window], block=4)
    expected[window] = np.concatenate([x[window][:8] + 1, [8] * 8, [0] * 8, x[window][24:] + 1])
    assert_same(to_numpy(out), expected)


def test_a_masked_or_skipped_access_touches_nothing(device):
    def far_away(x, far):
        x.store(far, x.load(far, 4, mask=far < 4), mask=far < 4)
        x[0] = 5 if far >= 4 or x[far] > 0 else x[far]

    x = torch.zeros(4, device=device)
    launch(far_away, x, 2**44)
    assert x.tolist() == [5, 0, 0, 0]


def test_registers_and_variables(device):
    class Tally:
        def __init__(self):
            self.total, self.pair = lang.Variable(0), lang.Variable(lang.line([0.5, 1.5]))

        def add(self, x):
            if x % 2:
                self.total.value += x
                self.pair.value *= 2

    def histogram(n):
        counts, tally = lang.registers(lang.int32, (2, 2), 10), Tally()
        before = tally.total.value
        for i in range(n):
            counts.reshape(4)[i % 4] += 1
            tally.add(i)
        return *counts[0], *counts.load((1, 0), 2), before, tally.total.value, tally.pair.value[1]

    results = mapped(histogram, device, np.array([0, 7], np.int32))
    assert np.transpose(results).tolist() == [[10, 10, 10, 10, 0, 0, 1.5], [12, 12, 12, 11, 0, 9, 12]]


def test_shared_memory_belongs_to_the_block(device):
    def transpose(x, out):
        flags, tile = lang.shared(lang.int8, 3), lang.shared(x.dtype, (4, 8), alignment=128)
        block, row, column = lang.block_index(), lang.thread_index(1), lang.thread_index(0)
        tile[row, column] = x[block, row, column]
        if row == 0 and column < 3:
            flags[column] = block + tile.address % 128
        lang.sync_block()
        rank = row * 8 + column
        out[block, rank // 4, rank % 4] = tile[rank % 4, rank // 4] + flags[2]

    x = torch.arange(5 * 32.0, device=device).reshape(5, 4, 8)
    out = torch.zeros(5, 8, 4, device=device)
    launch(transpose, x, out, grid=5, block=(8, 4))
    assert torch.equal(out, x.mT + torch.arange(5, device=device)[:, None, None])


def table():
    return lang.registers(lang.int32, (2, 4))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, b: lang.line([a, b, a]), "a line has 1, 2, 4, 8, 16, 32 or 64 lanes, not 3"),
        (lambda a, b: lang.line([a] * 64).bitcast(lang.int8), "lanes, not 256"),
        (lambda a, b: lang.line([a, b]) + lang.line([a] * 4), "cannot combine lines of 2 and 4 lanes"),
        (lambda a, b: lang.line([lang.line([a, b]), a]), "made of scalars"),
        (lambda a, b: lang.line([a, b])[2], "IndexError"),
        (lambda a, b: lang.line([a, b])[a], "Python needs the number"),
        (lambda a, b: a[0], "is a scalar"),
        (lambda a, b: table()[2, 0], "index 2 is outside an axis of size 2"),
        (lambda a, b: table().load((0, 2), 4), "index 2 with 4 lanes is outside"),
        (lambda a, b: table()[0, 0, 0], "3 indices"),
        (lambda a, b: table()[a / b], "an index must be an integer"),
        (lambda a, b: table()[a > b], "an index must be an integer"),
        (lambda a, b: table()[0:a], "has constant bounds and no step"),
        (lambda a, b: table()[::2], "has constant bounds and no step"),
        (lambda a, b: table()[1:3], "the slice 1:3 is empty, or leaves an axis of size 2"),
        (lambda a, b: table()[1:1], "the slice 1:1 is empty"),
        (lambda a, b: table()[0, 1:3][2], "index 2 is outside an axis of size 2"),
        (lambda a, b: table().store(0, a), "needs 2 indices"),
        (lambda a, b: table().store((0, 0), 2**31), "does not fit in int32"),
        (lambda a, b: table().load((0, 0), 2, mask=lang.line([a, b]) > 0), "differs by lane"),
        (lambda a, b: table().reshape(3, 3), "cannot reshape"),
        (lambda a, b: table().address, "needs global memory"),
        (lambda a, b: 1 if table() else 0, "has no truth value"),
        (lambda a, b: table() == 0, "cannot be compared"),
        (lambda a, b: lang.registers(lang.int32, a), "Python needs the number"),
        (lambda a, b: lang.registers(lang.int32, 0), "every size must be at least 1"),
        (lambda a, b: lang.registers(lang.int32, 2**20), "register tensors exceed"),
        (lambda a, b: lang.shared(lang.int32, 2**20), "bytes of shared memory"),
        (lambda a, b: lang.shared(lang.int32, 4, alignment=24), "alignment must be a power of two"),
        (lambda a, b: 1 if lang.Variable(a) else 0, "test its .value"),
        (lambda a, b: setattr(lang.Variable(a), "value", lang.line([a, b])), "cannot assign a line of 2 int32"),
        (lambda a, b: setattr(lang.Variable(0), "value", a / b), "cannot assign float32 to int32"),
    ],
)
def test_is_refused(function, message):
    assert_refused(function, message)


@pytest.mark.parametrize("allocate", [lang.registers, lang.shared])
def test_a_slice_is_a_view(allocate, device):
    def write(x):
        for view in (x[1:3][0], x[2][2:5], x[3, -3:], x[:2, 1:-1][:, 0], x[1:][1:, :4][1][1:3]):
            for i in range(len(view)):
                view[i] = view[i] * 2 + len(view)

    def fill(out):
        x = allocate(lang.int32, (4, 6))
        for i in range(24):
            x[i // 6, i % 6] = i
        write(x)
        for i in range(24):
            out[i] = x[i // 6, i % 6]

    launch(fill, out := torch.zeros(24, dtype=torch.int32, device=device))
    write(expected := np.arange(24).reshape(4, 6))
    assert out.tolist() == expected.ravel().tolist()
