import concurrent.futures

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.base.bounded import forget_choices
from tilewright.catalog.tuning import keys, trial, winners
from tilewright.runtime import timing

from support.matmuls import Kind, assert_equal, assert_wrote, options, ref_matmul
from support.tuning import chosen, entries, ones

A, B = ones(100, 32), ones(32, 64)


def test_it_is_off_by_default_and_a_call_does_not_even_name_its_class(staged, path, monkeypatch):
    monkeypatch.setattr(winners, "class_key", lambda *_: pytest.fail("the call paid for tuning"))
    tw.matmul(A, B)
    assert [name for name, _ in staged.runs] == ["first"]
    assert not list(path.parent.iterdir())


def test_the_fastest_wins_and_serves_its_class_from_then_on(staged, path, capsys):
    out = ones(100, 64)
    with tw.autotune():
        tw.matmul(A, B, out=out)
    assert [name for name, address in staged.runs if address == out.ctypes.data] == ["third"]
    assert (out == 32).all()
    assert list(entries(path).values()) == [
        {"kernel": "third", "microseconds": {"first": 100, "second": 80, "third": 50}}
    ]
    assert capsys.readouterr().err.endswith(" ... third, 50.0 us, 2.00x the untuned speed\n")

    staged.runs.clear()
    with tw.autotune():  # it reads the file anew
        tw.matmul(ones(128, 32), B)
    tw.matmul(ones(129, 32), B)
    assert [name for name, _ in staged.runs] == ["third", "first"]
    assert chosen(ones(100, 33)[:, :32], B) == chosen(A, B, activation="relu") == "first"
    assert tw.explain(tw.GemmArguments(A, B, out)).reasons["first"] == "supported, but third won in tuning"
    with options(use_tuning=False):
        assert chosen(A, B) == "first"


def test_the_variable_tunes_the_whole_process(staged, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_AUTOTUNE", "1")
    forget_choices()
    tw.matmul(A, B)
    assert chosen(A, B) == "third"


def test_threads_tune_a_class_once(staged, capsys):
    with tw.autotune(), concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all((x == 32).all() for x in pool.map(tw.matmul, [A] * 4, [B] * 4))
    assert capsys.readouterr().err.count("Tuning") == 1


def test_a_lead_within_the_noise_changes_nothing(staged, times):
    times.update(second=99.0, third=98.5)
    with tw.autotune():
        tw.matmul(A, B)
    assert chosen(A, B) == "first"


def test_a_winner_is_asked_again_whether_it_supports_the_call(staged):
    staged.most_rows["third"] = 100
    with tw.autotune():
        tw.matmul(A, B)
    staged.runs.clear()
    tw.matmul(ones(101, 32), B)
    assert [name for name, _ in staged.runs] == ["first"]


def one_wrong(out, right):
    out[...] = right
    out[1, 2] += 1  # outside the sample


def one_unwritten(out, right):
    out[:, :2], out[:, 3:], out[2:], out[0] = right[:, :2], right[:, 3:], right[2:], right[0]


@pytest.mark.parametrize("spoil", [one_wrong, one_unwritten])
@pytest.mark.parametrize(("wrong", "winner"), [("third", "second"), ("first", "third")])
def test_a_wrong_kernel_cannot_win(staged, path, spoil, wrong, winner):
    staged.spoilers[wrong] = spoil
    with tw.autotune(), pytest.warns(match=f"the kernel {wrong} is passed over .* its result is wrong"):
        assert (tw.matmul(A, B) == 32).all()
    ((_, entry),) = entries(path).items()
    assert (entry["kernel"], entry["microseconds"][wrong]) == (winner, None)


def test_kernels_that_are_wrong_alike_do_not_outvote_a_right_one(staged):
    staged.spoilers.update(dict.fromkeys(("first", "third"), lambda out, right: np.copyto(out, -right)))
    with tw.autotune(), pytest.warns(match="its result is wrong"):
        tw.matmul(A, B)
    assert chosen(A, B) == "second"


def test_without_memory_the_call_runs_untuned_and_is_not_tried_again(staged, path, monkeypatch):
    def exhaust(*_):
        raise MemoryError

    monkeypatch.setattr(trial.Memory, "__init__", exhaust)
    with tw.autotune(), pytest.warns(match="too little free memory") as seen:
        assert (tw.matmul(A, B) == 32).all()
        tw.matmul(ones(101, 32), B)
    assert (len(seen), path.exists()) == (1, False)


def test_a_named_kernel_and_the_simulator_are_not_tuned(staged, path):
    with tw.autotune():
        tw.matmul(A, B, kernel="second")
        with tw.simulate():
            tw.matmul(A, B)
    assert [name for name, _ in staged.runs] == ["second", "first"]
    assert not path.exists()


def test_all_row_counts_share_a_few_classes():
    assert [keys.rounded(x) for x in (1, 3, 64, 65, 97, 513, 4096, 4097)] == [1, 4, 64, 96, 128, 576, 4096, 4608]
    assert len({keys.rounded(m) for m in range(1, 601)}) == 23


@pytest.fixture
def kind(device, monkeypatch):
    """Tilewright's own kernels, of which the host compiles only two."""
    monkeypatch.setattr(winners, "CANDIDATES", 2 if device == "cpu" else 3)
    return Kind(device, torch.float32 if device == "cpu" else torch.bfloat16)


@pytest.mark.filterwarnings("error:.*tun")
def test_an_accumulating_matmul_is_applied_once(kind, path):
    a, b, c = kind.ones(64, 32), kind.ones(32, 64), kind.ones(64, 64)
    with tw.autotune():
        for expected in (33, 65):
            tw.matmul(a, b, out=c, epilogue=lambda acc, c, beta: acc + beta * c, epilogue_args=(c, 1.0))
            assert (c == expected).all()
    (entry,) = entries(path).values()
    assert len(entry["microseconds"]) == winners.CANDIDATES
    assert all(time > 0 for time in entry["microseconds"].values())


@pytest.mark.filterwarnings("error:.*tun")
def test_scratch_arrays_follow_any_layout(kind, path):
    with tw.autotune():
        for k, layout in ((40, "offset"), (40, "pitched"), (0, "dense")):
            a, b, out = kind.integers(72, k, layout=layout), kind.integers(k, 56), kind.out(72, 56, layout=layout)
            assert_wrote(tw.matmul(a, b, out=out), ref_matmul(a, b))
    assert len(entries(path)) == 3


@pytest.mark.filterwarnings("error:.*tun")
def test_reversed_and_broadcast_operands_without_the_native_launcher(staged, path):
    a = np.arange(24, dtype=np.float32).reshape(2, 3, 4)[:, ::-1, ::-1]
    b = np.broadcast_to(np.arange(5, dtype=np.float32), (4, 5))
    with options(use_tvm_ffi=False), tw.autotune():
        assert (tw.matmul(a, b) == a @ b).all()
    assert len(entries(path)) == 1


def test_batch_invariance_holds_when_winners_differ(kind, path, monkeypatch):
    x, w = kind.normal(200, 1024, seed=1), kind.normal(1024, 64, seed=2)
    monkeypatch.setattr(timing, "medians", lambda samplers, _: {x: 1 / i for i, x in enumerate(samplers, 1)})
    with tw.autotune():
        tw.matmul(x, w)
        with options(batch_invariant=True):
            whole = tw.matmul(x, w)
            assert_equal(tw.matmul(x[:3], w), whole[:3])
    invariant = [entry for key, entry in entries(path).items() if key.endswith("batch-invariant")]
    assert [entry["kernel"] == next(iter(entry["microseconds"])) for entry in invariant] == [False, False]


def test_a_kernel_of_unknown_summation_cannot_win_under_batch_invariance(staged, times, monkeypatch):
    monkeypatch.setattr(staged, "cost", lambda *_: 1e12)
    monkeypatch.setattr(winners, "CANDIDATES", 20)
    with options(batch_invariant=True), tw.autotune():
        tw.matmul(A, B)
    assert not staged.runs


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of PyTorch")
def test_nothing_is_tuned_during_capture_and_the_next_call_is(path, monkeypatch):
    monkeypatch.setattr(winners, "CANDIDATES", 3)
    kind, graph = Kind("cuda", torch.bfloat16), torch.cuda.CUDAGraph()
    a, b, out = kind.ones(72, 40), kind.ones(40, 56), kind.ones(72, 56)
    with tw.autotune():
        with torch.cuda.graph(graph):
            tw.matmul(a, b, out=out)
        assert not path.exists()
        tw.matmul(a, b, out=out)
    assert len(entries(path)) == 1
    a.fill_(2)
    graph.replay()
    assert (out == 80).all()
