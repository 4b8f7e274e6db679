"""Matmuls with several weights and a low-rank term, on integers that float32 adds exactly."""

import pytest
import torch

from tilewright.kernels.gemm.configs.dense import DENSE_CONFIGS
from tilewright.ops.matmul import stacked
from tilewright.ops.matmul.stacked import Finish, stacked_linear, stacked_matmul

from support.matmuls import Kind, assert_as_accurate, assert_equal, assert_wrote, exact, refused

PLAIN = Finish()


def gate(g, u):
    return g * 2 - u


def add(acc, skip):
    return acc + skip


@pytest.fixture
def one_launch(monkeypatch):
    monkeypatch.delattr(stacked, "_in_parts")


def operands(kind, m, widths, k, rank, is_linear, layout="pitched"):
    """Returns x, the weights, the low-rank term and the exact result."""
    weights, n = [kind.integers(width, k, layout=layout) for width in widths], sum(widths)
    x, whole = kind.integers(m, k if is_linear else n, layout="pitched"), exact(torch.cat(weights))
    expected, low_rank = exact(x) @ (whole.T if is_linear else whole), None
    if rank:
        low_rank = t, u = kind.integers(m, rank), kind.integers(*((n, rank) if is_linear else (rank, k)))
        expected += exact(t) @ exact(u.T if is_linear else u)
    return x, weights, low_rank, expected


def check_linear(kind, m, widths, k, rank, kernel=None, layout="pitched"):
    for _ in range(2):  # The second call is warm, and has other addresses.
        x, weights, low_rank, expected = operands(kind, m, widths, k, rank, True, layout)
        bias, out = kind.integers(sum(widths)), kind.out(*expected.shape)
        assert stacked_linear(x, weights, bias, low_rank, Finish(out=out), kernel) is out
        assert_wrote(out, expected + exact(bias))


def check_matmul(kind, m, widths, k, rank, kernel=None, layout="pitched"):
    for _ in range(2):
        x, weights, low_rank, expected = operands(kind, m, widths, k, rank, False, layout)
        skip = kind.integers(m, k)
        found = stacked_matmul(x, weights, low_rank, Finish(epilogue=add, epilogue_args=(skip,)), kernel)
        assert_equal(found, expected + exact(skip))


def check_gate(kind, m, widths, k, rank, kernel=None):
    x, weights, low_rank, expected = operands(kind, m, widths, k, rank, True)
    bias = kind.integers(sum(widths))
    halves = (expected + exact(bias)).chunk(2, 1)
    found = stacked_linear(x, weights, bias, low_rank, Finish(gate, keeps_halves=True), kernel)
    for result, wanted in zip(found, (gate(*halves), *halves), strict=True):
        assert_equal(result, wanted)


@pytest.mark.usefixtures("one_launch")
@pytest.mark.parametrize(
    ("check", "m", "widths", "rank"),
    [
        (check_linear, 136, (192, 64, 64), 24),
        (check_matmul, 136, (72, 40, 24), 72),
        (check_gate, 136, (200, 200), 8),
        pytest.param(check_linear, 3, (192, 64, 64), 0, marks=pytest.mark.exhaustive_on_host),
        pytest.param(check_gate, 1, (128, 128), 0, marks=pytest.mark.exhaustive_on_host),
        pytest.param(check_linear, 136, (200,), 16, marks=pytest.mark.exhaustive_on_host),
    ],
)
def test_hopper_takes_one_launch(hopper, check, m, widths, rank):
    check(Kind(hopper, torch.bfloat16), m, widths, 136, rank)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [x.name for x in DENSE_CONFIGS if not x.unaligned])
@pytest.mark.parametrize("check", [check_linear, check_matmul, check_gate])
def test_every_config(hopper, check, name):
    if check is check_gate and "swapped" in name and "split" not in name:
        pytest.skip("a swapped kernel cannot pair the halves")
    check(Kind(hopper, torch.bfloat16), 200, (320, 320) if check is check_gate else (448, 64, 192), 520, 24, name)


@pytest.mark.hopper
@pytest.mark.usefixtures("one_launch")
@pytest.mark.parametrize("m", [1, 16, 64, 4700])
@pytest.mark.parametrize("widths", [(2048, 512, 512), (576, 192, 192), (896, 128, 128), (1536, 1536), (4864, 4864)])
def test_the_sizes_of_models_take_one_launch(m, widths):
    kind = Kind("cuda", torch.bfloat16)
    (check_linear if len(widths) == 3 else check_gate)(kind, m, widths, 576, 0)
    check_matmul(kind, m, widths, 576, 0)


@pytest.mark.parametrize("m", [0, 3, 40])
@pytest.mark.parametrize(("widths", "rank"), [((7, 5, 2), 0), ((7, 7), 3), ((14,), 3), ((2, 3, 4, 5), 0)])
@pytest.mark.parametrize("check", [check_linear, check_matmul, check_gate])
def test_any_sizes_are_right(device, check, m, widths, rank):
    check(Kind(device), m, widths, 19, rank)


@pytest.mark.exhaustive_on_host
@pytest.mark.parametrize("rank", [0, 8])
@pytest.mark.parametrize("layout", ["transposed", "offset"])
@pytest.mark.parametrize("check", [check_linear, check_matmul])
def test_any_layout_of_the_weights_is_right(hopper, check, layout, rank):
    check(Kind(hopper, torch.bfloat16), 24, (128, 64), 136, rank, layout=layout)


def test_a_few_rows_copy_no_weight(device, monkeypatch):
    monkeypatch.delattr(stacked, "copy_")
    for check in (check_linear, check_matmul, check_gate):
        check(Kind(device), 3, (7, 7), 19, 3)


@pytest.mark.exhaustive_on_host
@pytest.mark.parametrize("m", [5, 300])
def test_it_is_as_accurate_as_one_matmul(everywhere, m):
    kind = Kind(everywhere, torch.bfloat16)
    x, t, u, *weights = (
        kind.normal(*shape, seed=i) for i, shape in enumerate([(m, 264), (m, 8), (192, 8), (128, 264), (64, 264)])
    )
    left, right = torch.cat([x, t], 1), torch.cat([torch.cat(weights), u], 1)
    found = stacked_linear(x, weights, None, (t, u), PLAIN)
    assert_as_accurate(found, left @ right.T, exact(left) @ exact(right).T)


def test_mistakes_are_named():
    ones = Kind("cpu").ones
    with refused(ValueError, r"cannot stack weights of shapes \(4, 8\), \(4, 7\)"):
        stacked_linear(ones(2, 8), [ones(4, 8), ones(4, 7)], None, None, PLAIN)
    with refused(ValueError, "9 is not 8"):
        stacked_matmul(ones(2, 9), [ones(4, 8), ones(4, 8)], None, PLAIN)
    with refused(ValueError, r"do not make a term of shape \(2, 4\)"):
        stacked_linear(ones(2, 8), [ones(4, 8)], None, (ones(2, 3), ones(5, 3)), PLAIN)
    with refused(TypeError, r"x is float32 and weights\[1\] is float64"):
        stacked_linear(ones(2, 8), [ones(4, 8), ones(4, 8).double()], None, None, PLAIN)
    with refused(ValueError, r"out overlaps weights\[1\]"):
        stacked_linear(ones(4, 8), [ones(4, 8), weight := ones(4, 8)], None, None, Finish(out=weight))
