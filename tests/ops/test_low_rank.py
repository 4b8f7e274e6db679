"""The steps of low-rank adapters, on integers that float32 adds exactly."""

import itertools

import pytest
import torch

from tilewright.ops.matmul.low_rank import Block, Padded, ThinMatmuls, pad, thin_matmuls

from support.matmuls import Kind, assert_wrote, exact


def check(kind, m, n, adapters, layout="pitched", has_right=True, is_served=True):
    """Each adapter is its first column, its width and its rank."""
    ends = list(itertools.accumulate(rank for _, _, rank in adapters))
    total = -(-ends[-1] // 8) * 8
    for _ in range(2):  # The second call is warm, and has other addresses.
        x, left = kind.integers(m, n, layout=layout), kind.integers(m, total)
        right, out, blocks = kind.integers(n, total).zero_(), kind.out(m, total), []
        for i, ((start, width, rank), end) in enumerate(zip(adapters, ends, strict=True)):
            result = kind.out(width, rank, layout="dense" if has_right else "transposed", dtype=torch.float32)
            blocks.append(Block(slice(start, start + width), slice(end - rank, end), 0.5 * (i + 1), result))
            right[blocks[-1][:2]] = kind.integers(width, rank)
        assert thin_matmuls(x, left, blocks, *(right, out) if has_right else ()) is is_served
        if not is_served:
            return
        for columns, ranks, scale, result in blocks:
            assert_wrote(result, scale * exact(x[:, columns].T) @ exact(left[:, ranks]))
        if has_right:
            assert_wrote(out, exact(x) @ exact(right))


slow = pytest.mark.exhaustive_on_host


@pytest.mark.parametrize(
    ("m", "n", "adapters"),
    [
        (600, 136, [(0, 136, 16)]),
        (70, 440, [(0, 296, 5), (296, 72, 3), (368, 72, 6)]),
        pytest.param(1, 64, [(0, 64, 8)], marks=slow),
        pytest.param(130, 400, [(0, 200, 4), (0, 200, 23), (328, 72, 29)], marks=slow),
        pytest.param(130, 4200, [(64, 4136, 32)], marks=slow),
        pytest.param(200, 8320, [(0, 4160, 16), (4160, 4160, 16)], marks=slow),
    ],
)
def test_hopper_reads_once(hopper, m, n, adapters):
    check(Kind(hopper, torch.bfloat16), m, n, adapters)


@pytest.mark.parametrize("rank", [pytest.param(16, marks=slow), 48])
def test_one_matmul_alone(hopper, rank):
    check(Kind(hopper, torch.float16), 200, 264, [(0, 264, rank)], has_right=False)


@pytest.mark.hopper
@pytest.mark.parametrize("rank", [8, 16, 32])
@pytest.mark.parametrize("widths", [(2048, 512, 512), (896,), (8960, 8960)])
def test_the_sizes_of_models(widths, rank):
    starts = itertools.accumulate(widths, initial=0)
    check(Kind("cuda", torch.bfloat16), 2100, sum(widths), list(zip(starts, widths, [rank] * 3, strict=False)))


@pytest.mark.parametrize(
    ("m", "adapters", "layout"),
    [
        (0, [(0, 72, 8)], "pitched"),
        (20, [(0, 72, 8)], "transposed"),
        (20, [(0, 72, 33)], "pitched"),
        (20, [(0, 35, 8), (35, 37, 8)], "pitched"),
        (20, [(8 * i, 8, 8) for i in range(9)], "pitched"),
    ],
)
def test_other_calls_are_left_to_plain_matmuls(hopper, m, adapters, layout):
    check(Kind(hopper, torch.bfloat16), m, 72, adapters, layout, is_served=False)


@pytest.mark.parametrize("kind", [Kind("cpu", torch.bfloat16), pytest.param(Kind("cuda"), marks=pytest.mark.gpu)])
def test_other_devices_and_dtypes_are_left_to_plain_matmuls(kind):
    check(kind, 20, 72, [(0, 72, 8)], is_served=False)


@pytest.mark.parametrize("count", [2, pytest.param(18, marks=slow)])
def test_padding(device, count):
    kind = Kind(device)
    sources = [kind.integers(300 - i, 5, layout="transposed") for i in range(count)]
    jobs = [Padded(kind.out(310 + i, 7, dtype=torch.bfloat16), x, i, 0.5) for i, x in enumerate(sources)]
    pad(jobs)
    for out, source, first, scale in jobs:
        expected = torch.zeros(out.shape, dtype=torch.float64)
        expected[first : first + len(source), :5] = scale * exact(source)
        assert_wrote(out, expected)


@pytest.mark.parametrize("rank", [8, 64])
def test_a_call_that_is_left_is_not_planned_again(rank, monkeypatch):
    kind = Kind("cpu", torch.bfloat16)
    check(kind, 20, 72, [(0, 72, rank)], is_served=False)
    monkeypatch.delattr(ThinMatmuls, "plan")
    check(kind, 30, 72, [(0, 72, rank)], is_served=False)
