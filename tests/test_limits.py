"""What is at a limit of docs/limits.md works, and what is one beyond is refused before anything is compiled."""

import contextlib
import runpy
import sys
import tracemalloc

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.runtime import cache

from support.matmuls import Kind, assert_equal, exact, ref_matmul, refused
from support.operators import OPERATORS
from support.trials import Trial, flat

HOST = Kind("cpu")


@pytest.fixture
def refused_at_once(monkeypatch):
    @contextlib.contextmanager
    def expect(builtin, words):
        with monkeypatch.context() as patch, refused(builtin, words):
            patch.setattr(cache, "digest_of", lambda *_: pytest.fail("a kernel was generated"))
            yield

    return expect


def shuffled(rank, seed=0):
    """No two of its axes merge."""
    return HOST.integers(*[2] * rank).permute([*range(seed % 2, rank, 2), *range(1 - seed % 2, rank, 2)])


BY_RANK = {
    "matmul": (lambda x: tw.matmul(x, x.mT), lambda x: x @ x.mT),
    "sum": (lambda x: tw.sum(x, axis=(0, 3, 4, 9)), lambda x: x.sum((0, 3, 4, 9))),
    "copy_": (lambda x: tw.copy_(torch.empty(x.shape), x), lambda x: x),
    "argmax": (lambda x: tw.argmax(x, 5), lambda x: x.argmax(5)),
}


@pytest.mark.parametrize("name", BY_RANK)
def test_the_rank(name, refused_at_once):
    ours, theirs = BY_RANK[name]
    assert_equal(ours(x := shuffled(16)), theirs(exact(x)))
    with refused_at_once(ValueError, "has 17 axes; the limit is 16"):
        ours(shuffled(17))


def test_the_arguments_of_an_epilogue(refused_at_once):
    a, rows = HOST.integers(8, 8), [HOST.integers(8) for _ in range(17)]

    def with_rows(count):
        return tw.matmul(a, a, epilogue=lambda acc, *more: acc + sum(more), epilogue_args=tuple(rows[:count]))

    assert_equal(with_rows(16), ref_matmul(a, a) + sum(rows[:16]))
    with refused_at_once(ValueError, "epilogue_args has 17 items; the limit is 16"):
        with_rows(17)


def test_the_inputs_of_an_elementwise_operator(refused_at_once):
    total, rows = tw.elementwise(lambda *xs: sum(xs)), [HOST.integers(8) for _ in range(17)]
    assert_equal(total(*rows[:16]), sum(rows[:16]))
    with refused_at_once(ValueError, "17 inputs; the limit is 16"):
        total(*rows)


MAKE_OUTPUTS = {
    "elementwise": lambda f, ones: tw.elementwise(f)(ones(4)),
    "matmul": lambda f, ones: tw.matmul(ones(4, 1), ones(1, 4), epilogue=f),
    "conv": lambda f, ones: tw.conv(ones(1, 1, 4), ones(4, 1, 1), epilogue=f),
    "grouped_matmul": lambda f, ones: tw.grouped_matmul(ones(4, 1), ones(1, 1, 4), torch.tensor([4]), epilogue=f),
}


@pytest.mark.parametrize("name", MAKE_OUTPUTS)
def test_the_outputs(name, refused_at_once):
    def run(count):
        return MAKE_OUTPUTS[name](lambda x: tuple(x + i for i in range(count)), HOST.ones)

    assert [x.unique().tolist() for x in run(16)] == [[i + 1] for i in range(16)]
    with refused_at_once(ValueError, "17 outputs; there must be from 1 to 16"):
        run(17)


def test_the_bytes_of_a_launch(refused_at_once):
    """Each array brings its sizes and strides, so the limits cannot all be reached in one call."""
    each = tw.elementwise(lambda *xs: xs)
    inputs = [shuffled(5, seed) for seed in range(16)]
    assert all(map(torch.equal, each(*inputs), inputs))
    orders = map(np.random.default_rng(0).permutation, [16] * 16)
    with refused_at_once(RuntimeError, r"the arguments take \d+ bytes; the limit is 4096"):
        each(*(shuffled(16).permute(order.tolist()) for order in orders))


def test_the_arguments_of_a_kernel(refused_at_once):
    @tw.kernel
    def count(out, *others):
        out[0] = len(others)

    count.launch(out := HOST.ones(1), *[None] * 1023, grid=1, block=1)
    assert out.item() == 1023
    with refused_at_once(ValueError, "is given 1025 arguments; the limit is 1024"):
        count.launch(out, *[None] * 1024, grid=1, block=1)


def test_the_nesting_of_branches(refused_at_once, tmp_path):
    def doubled(arms):
        chain = "".join(f"    elif x == {i}:\n        y = {2 * i}\n" for i in range(arms))
        path = tmp_path / f"chain_{arms}.py"
        path.write_text(f"def f(x):\n    y = -1\n    if x < 0:\n        y = 0\n{chain}    return y\n")
        return tw.elementwise(runpy.run_path(str(path))["f"])(torch.tensor([arms - 1])).item()

    assert doubled(100) == 198
    with refused_at_once(RuntimeError, "beyond Python's recursion limit"):
        doubled(1000)
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(5000)
    try:
        assert doubled(240) == 478
        with refused_at_once(RuntimeError, "more than 250 deep"):
            doubled(260)
    finally:
        sys.setrecursionlimit(usual)


def test_a_recursion_that_no_constant_ends(refused_at_once):
    def halve(x):
        return x if x < 1 else halve(x / 2)

    with refused_at_once(RuntimeError, "only a constant can end a recursion"):
        tw.elementwise(halve)(HOST.ones(4))


def test_the_tiles_of_a_matmul():
    def arguments(m):
        return tw.GemmArguments(*(tw.ArraySpec(shape, "bfloat16") for shape in ((m, 8), (8, 8), (m, 8))))

    assert tw.find_kernels(arguments(2**35), cc=90)
    explanation = tw.explain(arguments(2**40), cc=90)
    assert explanation.chosen is None and "the number of tiles does not fit in 32 bits" in str(explanation)


@pytest.mark.parametrize("name", [name for name, entry in OPERATORS.items() if entry.typical])
def test_ten_times_the_rows_take_no_more_memory_beside_the_results(name):
    """NumPy reports its arrays to tracemalloc, and a workspace is one of them."""
    extra = []
    for rows in (800, 8000):
        trial = Trial(name, "cpu", (rows, 64, 64))
        trial.call(arrays := trial.given("numpy"), new=True)
        tracemalloc.start()
        try:
            results = flat(trial.call(arrays, new=True))
            extra.append(tracemalloc.get_traced_memory()[1] - sum(x.nbytes for x in results))
        finally:
            tracemalloc.stop()
    assert 0 <= extra[1] < extra[0] + 8192
