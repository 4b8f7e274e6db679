import functools

import pytest
import torch

import tilewright as tw
from tilewright.bench import bandwidth, first_call, matmuls, timing, user
from tilewright.bench.accuracy import WrongResultError
from tilewright.bench.contest import input_sets
from tilewright.bench.libraries import NumPy, PyTorch
from tilewright.bench.results import OURS, Target
from tilewright.runtime.dispatch import Dispatcher

needs_cuda_torch = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of PyTorch")


def test_contestants_rotate_and_an_outlier_does_not_count():
    order, figures = [], {"a": [1, 900, 3], "b": [5, 4, 6], "c": [7, 7, 0]}

    def sample(name):
        order.append(name)
        return figures[name].pop()

    assert timing.medians({name: functools.partial(sample, name) for name in figures}, 3) == {"a": 3, "b": 5, "c": 7}
    assert "".join(order) == "abcbcacab"


def test_a_race_gives_microseconds_per_call():
    class Steady(timing.Runner):
        result = None

        def __init__(self, calls, each):
            self.calls, self.each = calls, each

        def seconds(self, runners):
            return runners * self.calls * self.each

    assert timing.race({"fast": Steady(8, 5e-6), "slow": Steady(3, 0.5)}) == pytest.approx({"fast": 5, "slow": 5e5})


@pytest.mark.parametrize(("set_bytes", "count"), [(4, 4096), (1 << 20, 150), (4 << 20, 38), (1 << 30, 2)])
def test_the_input_sets_exceed_l2(set_bytes, count):
    assert timing.sets_to_exceed(50 << 20, set_bytes) == count


@pytest.mark.parametrize("make", [NumPy, lambda: PyTorch("cpu")], ids=["numpy", "torch"])
def test_data_is_repeatable_and_differs_between_sets_and_cases(make):
    library = make()

    def draw(label):
        return [x.tolist() for (x,) in input_sets(library, label, lambda: (library.normal(4),))]

    first = draw("one")
    assert first == draw("one") != draw("two")
    assert first[0] != first[1]


@pytest.mark.parametrize("tanh", [True, False])
def test_the_numpy_reference_is_pytorchs(tanh):
    x = torch.linspace(-6, 6, 101, dtype=torch.float64)
    assert NumPy().gelu(x.numpy(), tanh) == pytest.approx(PyTorch("cpu").gelu(x, tanh).numpy(), abs=1e-14)


def test_a_measured_inline_lambda_takes_the_warm_path(monkeypatch):
    inputs = PyTorch("cpu").layer(16, 16, 16)
    first = user.with_gelu_tanh(*inputs)
    monkeypatch.setattr(Dispatcher, "cold", lambda *_: pytest.fail("the second call was planned again"))
    assert torch.equal(user.with_gelu_tanh(*inputs), first)


def test_a_copy_is_timed_for_as_many_bytes_as_the_case_moves(monkeypatch):
    monkeypatch.setattr(timing, "race", lambda runners: dict.fromkeys(runners, 10.0))
    rows = {row.case.partition(",")[0]: row for row in bandwidth.bandwidth(NumPy(), print)}
    assert [rows[case].speedups["copy"] for case in ("zero_", "transposed copy", "add")] == [0.5, 1, 1.5]
    assert rows["add"].bytes_per_second == pytest.approx(3 * 512 * 256 * 4 / 10e-6)


def test_a_fill_that_writes_nothing_is_wrong(monkeypatch):
    monkeypatch.setattr(timing, "race", lambda runners: dict.fromkeys(runners, 10.0))
    monkeypatch.setattr(tw, "zero_", lambda x: x)
    with pytest.raises(WrongResultError, match="zero_: the result is wrong"):
        list(bandwidth.bandwidth(NumPy(), print))


@pytest.mark.parametrize(
    ("case", "name", "spoil"),
    [
        ("cross-entropy", "cross_entropy", lambda loss: loss if loss.ndim else loss + 1e-3),
        ("cross-entropy", "cross_entropy", lambda loss: loss.flip(0) if loss.ndim else loss),
        ("softmax backward", "softmax", lambda y: 2 * y - y.detach()),
    ],
    ids=["mean", "terms", "gradient"],
)
def test_a_wrong_loss_or_gradient_is_not_timed(monkeypatch, case, name, spoil):
    right = getattr(tw, name)
    monkeypatch.setattr(tw, name, lambda *arguments, **keywords: spoil(right(*arguments, **keywords)))
    with pytest.raises(WrongResultError, match=f"{case}: the result is wrong"):
        list(bandwidth.bandwidth(PyTorch("cpu"), print, [case]))


def test_a_memory_bound_case_must_match_the_better_peer():
    times = {OURS: 10, "copy": 9.5, "eager": 12, "torch.compile": 9.8}
    assert bandwidth.target_of("add", times) == Target("0.90x copy, 0.97x torch.compile", True)
    assert bandwidth.target_of("add", times | {"eager": 9.6}) == Target("0.90x copy, 0.97x eager", False)
    assert bandwidth.target_of("zero_", times) == Target("0.90x copy, 0.97x torch.compile, 1.25x eager", False)
    assert [bandwidth.target_of(case, times | {"copy": 8}).met for case in ("erf GELU", "softmax")] == [True, False]


def test_targets():
    assert Target.of_speed({OURS: 10, "copy": 9.1}, "copy", 0.9) == Target("0.90x copy", True)
    assert not Target.of_speed({OURS: 10, "copy": 8.9}, "copy", 0.9).met
    assert Target.of_time({OURS: 5001}, 5000) == Target("under 5 ms", False)


def test_a_first_call_is_checked():
    script = """if True:
        from tilewright.bench import first_call
        first_call.with_gelu = lambda x, w, bias: x @ w.T + bias
        first_call.reply(lambda: first_call._measure("NumPy", "cpu", "empty cache"))
    """
    with pytest.raises(WrongResultError, match="empty cache: the result is wrong"):
        first_call._ask_new_process("empty cache", ("-c", script))


def test_a_first_call_that_fails_says_why(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(tw.Error, match=r"(?s)empty cache: .* 'no-such-compiler' is not found"):
        next(first_call.first_call(NumPy(), print))


@pytest.mark.gpu
@needs_cuda_torch
def test_a_graph_gives_only_what_it_captured():
    sets = [(torch.full((4,), float(value), device="cuda"),) for value in (1, 2, 3)]
    assert timing.GraphRunner(torch, lambda x: x * 2, sets).result().tolist() == [6] * 4
    stale = torch.ones(4, device="cuda")
    assert timing.GraphRunner(torch, lambda x: (x * 2, stale)[1], sets).result().isnan().all()


@pytest.mark.gpu
@needs_cuda_torch
def test_a_workspace_shows_as_extra_memory():
    kept = []

    def greedy():
        torch.empty(1 << 18, dtype=torch.uint8, device="cuda")
        kept.append(tw.driver.Buffer(1 << 28))

    memory = matmuls._extra_memory(torch, greedy)
    assert memory.pytorch >= 1 << 18
    assert memory.driver != 0  # other processes move the figure too
