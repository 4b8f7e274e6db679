import math
import types

import pytest

from tilewright.bench import contest, matmuls, timing
from tilewright.bench.accuracy import WrongResultError
from tilewright.bench.libraries import NumPy, PyTorch
from tilewright.bench.matmuls import GemmProblem
from tilewright.bench.results import OURS, Memory, Row, Target


@pytest.fixture(params=[NumPy, lambda: PyTorch("cpu")], ids=["numpy", "torch"])
def library(request, monkeypatch):
    monkeypatch.setattr(timing, "race", lambda runners: dict.fromkeys(runners, 10.0))
    return request.param()


@pytest.mark.parametrize(("layout", "strides"), [("nt", [7, 1, 1, 7]), ("nn", [7, 1, 5, 1]), ("tn", [1, 3, 5, 1])])
def test_a_layout_says_how_the_operands_are_stored(layout, strides):
    a, b = GemmProblem(3, 5, 7, layout, batches=2).operands(PyTorch("cpu"))
    assert (a.shape, b.shape) == ((2, 3, 7), (2, 7, 5))
    assert [*a.stride()[1:], *b.stride()[1:]] == strides


@pytest.mark.parametrize(("row", "error"), [(-1, 1.0), (-2, math.nan)], ids=["sampled", "unwritten"])
def test_a_huge_product_is_checked_by_a_sample_of_rows(library, monkeypatch, row, error):
    monkeypatch.setattr(contest, "MOST_CHECKED", 1000)
    monkeypatch.setattr(contest, "SAMPLED_ROWS", 40)
    widened, widen, matmul = [], type(library).widen, matmuls.matmul
    monkeypatch.setattr(type(library), "widen", lambda self, x: widened.append(tuple(x.shape)) or widen(self, x))
    assert matmuls.measure(library, GemmProblem(200, 160, 64)).flops_per_second == pytest.approx(2 * 200 * 160 * 64e5)
    assert widened == [(40, 64), (64, 160)]

    def spoiled(*arguments, **keywords):
        result = matmul(*arguments, **keywords)
        result[row, 3] += error
        return result

    monkeypatch.setattr(matmuls, "matmul", spoiled)
    with pytest.raises(WrongResultError, match="200 x 160 x 64: the result is wrong"):
        matmuls.measure(library, GemmProblem(200, 160, 64))


def test_both_libraries_gate_with_the_left_half(library):
    x = library.unwritten(1, 2)
    x[0, 0], x[0, 1] = 1, 3
    assert float(library.swiglu(x)[0, 0]) == pytest.approx(3 / (1 + math.exp(-1)))


@pytest.mark.parametrize(
    ("peer", "memory", "met"), [(108.1, Memory(0, 0), True), (107.9, Memory(0, 0), False), (200, Memory(512, 0), False)]
)
def test_a_target_takes_both_speed_and_memory(monkeypatch, peer, memory, met):
    row = Row("", {OURS: 100, "eager": peer}, extra_memory=memory)
    monkeypatch.setattr(matmuls, "measure", lambda *_, **__: row)
    (judged,) = matmuls.swiglu(types.SimpleNamespace(on_gpu=True), print)
    assert judged.target == Target("1.08x eager, no memory", met)


def test_a_target_for_the_mean():
    assert Target.of_mean({"cuBLAS": 1.019}, 1.02) == Target("1.02x cuBLAS", False)
    assert Target.of_mean({"cuBLAS": 1.021}, 1.02).met
