import json
import math
import sys

import pytest

import tilewright as tw
from tilewright import driver
from tilewright.bench import host_cost, matmuls, races, timing
from tilewright.bench.libraries import PyTorch
from tilewright.bench.races import CASES
from tilewright.bench.suites import SUITES


def spoiled(function):
    def wrong(*arguments, **keywords):
        result = function(*arguments, **keywords)
        result[-1, -1] += 1
        return result

    return wrong


def test_every_suite_on_the_host(cli, no_gpu, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "transformers", None)  # the models have tests of their own
    outcome = cli("bench", "--json", tmp_path / "run.json")
    assert outcome.status == 0, outcome.err
    assert "No GPU: small cases on the host" in outcome.out
    assert f"[{list(SUITES).index('takeover') + 1}/{len(SUITES)}] takeover: " in outcome.err
    results = json.loads((tmp_path / "run.json").read_text())
    assert results["complete"]
    assert results["machine"]["gpu"] is None
    assert results["versions"]["tilewright"] == tw.__version__
    assert results["method"]["peer"] == "PyTorch"
    assert list(results["suites"]) == list(SUITES)
    counts = {"large": 2, "middle": 2, "decode": 4, "fused": 2, "bandwidth": 31, "host": 5, "catalogue": 5}
    counts |= {"tensor-map": 1, "first-call": 3, "large-nn": 2, "large-tn": 2, "models": 2, "head": 3, "swiglu": 1}
    counts |= {"batched": 1, "float32": 0, "ampere": 0, "cpu": 1, "takeover": 3, "steps": 0, "first-step": 0}
    assert "Skipped: the suite steps needs transformers; run: pip install transformers" in outcome.out
    assert "Skipped: the suite ampere needs a GPU" in outcome.out
    assert results["suites"]["first-call"]["rows"][-1]["target"]["goal"] == "under 300 ms"
    assert cli("bench", "--from", tmp_path / "run.json").out == outcome.out.partition("\nWrote")[0]
    assert [set(results["suites"]["bandwidth"]["rows"][i]["speedups"]) for i in (1, -1)] == [
        {"copy", "eager", "torch.compile"},
        {"copy", "eager"},
    ]
    assert {name: len(results["suites"][name]["rows"]) for name in counts} == counts

    large = results["suites"]["large"]
    ratios = [row["microseconds"]["PyTorch"] / row["microseconds"]["Tilewright"] for row in large["rows"]]
    mean = large["geometric_mean_speedups"]["PyTorch"]
    assert mean == pytest.approx(math.sqrt(ratios[0] * ratios[1]))
    assert all(f"{figure:.3f}x" in outcome.out for figure in (*ratios, mean))
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]


@pytest.mark.exhaustive
def test_numpy_is_the_peer_without_pytorch(fresh_cli):
    outcome = fresh_cli("bench", "middle", "fused", "bandwidth", without=("torch",), CUDA_VISIBLE_DEVICES="")
    assert outcome.status == 0, outcome.err
    assert "beside NumPy" in outcome.out
    assert "tanh GELU" in outcome.out


@pytest.mark.parametrize(
    ("suite", "module", "name"),
    [
        ("middle", matmuls, "matmul"),
        ("fused", matmuls, "with_gelu_tanh"),
        ("host", host_cost, "matmul"),
        ("bandwidth", tw, "copy_"),
    ],
)
def test_a_wrong_result_fails_before_it_is_timed(cli, no_gpu, monkeypatch, suite, module, name):
    monkeypatch.setattr(module, name, spoiled(getattr(module, name)))
    monkeypatch.setattr(timing, "medians", lambda *_: pytest.fail("a wrong result was timed"))
    assert "the result is wrong" in cli("bench", suite).refusal()


def test_the_other_suites_outlive_a_wrong_result(cli, no_gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(matmuls, "with_gelu_tanh", spoiled(matmuls.with_gelu_tanh))
    outcome = cli("bench", "fused", "middle", "--json", tmp_path / "run.json", "--plot", tmp_path / "run.svg")
    assert outcome.refusal().startswith("fused: tanh GELU")
    assert "an incomplete run" in (tmp_path / "run.svg").read_text()
    results = json.loads((tmp_path / "run.json").read_text())
    assert not results["complete"]
    assert "the result is wrong" in results["suites"]["fused"]["failure"]
    assert [len(suite["rows"]) for suite in results["suites"].values()] == [0, 2]


def test_an_interrupted_run_keeps_its_finished_suites(cli, no_gpu, monkeypatch, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(matmuls, "with_gelu_tanh", interrupt)
    assert cli("bench", "middle", "fused", "--json", tmp_path / "run.json").status
    results = json.loads((tmp_path / "run.json").read_text())
    assert (results["complete"], list(results["suites"])) == (False, ["middle"])


def test_a_full_device_is_one_message(cli, no_gpu, monkeypatch):
    def exhaust(*_):
        raise sys.modules["torch"].cuda.OutOfMemoryError

    monkeypatch.setattr(matmuls, "input_sets", exhaust)
    assert cli("bench", "large").refusal().startswith("large: the device has too little free memory")


def test_the_file_is_checked_before_the_run(cli, tmp_path):
    (taken := tmp_path / "taken.json").write_text("earlier results")
    for path, words in ((taken, "already exists"), (tmp_path, "already exists"), (tmp_path / "a/b", "cannot create")):
        outcome = cli("bench", "--json", path)
        assert words in outcome.refusal()
        assert not outcome.out
    assert taken.read_text() == "earlier results"


def test_cases_are_chosen_by_part_of_their_names(cli, no_gpu, tmp_path):
    outcome = cli("bench", "--case", "ZERO", "--case", "row vector", "--json", tmp_path / "run.json")
    suites = json.loads((tmp_path / "run.json").read_text())["suites"]
    assert list(suites) == ["bandwidth"]
    assert [row["case"] for row in suites["bandwidth"]["rows"]] == ["zero_, 512 x 256", "add a row vector, 512 x 256"]
    assert outcome.err.index("zero_, 512 x 256; Tilewright ") < outcome.err.index("bandwidth: add a row vector")
    assert (
        "no case has 'gpt3' in its name; the cases are 'gpt2-train'"
        in cli("bench", "steps", "--case", "gpt3").refusal()
    )
    able = cli("bench", "large", "--case", "4096").refusal().partition("these suites only: ")[2].strip().split(", ")
    others = ["gated", "linear-cross-entropy", "jax", "bandwidth", "steps", "optimize", "generate", "first-step"]
    assert [name for name in able if not name.startswith("attention")] == others


def test_a_suite_that_is_named_must_be_able_to_run(cli, no_gpu, monkeypatch):
    assert "the suite float32 needs a GPU" in cli("bench", "float32").refusal()
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "the suite first-step needs transformers; run: pip install" in cli("bench", "first-step").refusal()


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_a_models_steps(cli, no_gpu, tmp_path, family):
    pytest.importorskip("transformers")
    outcome = cli("bench", "steps", "--case", family, "--json", tmp_path / "run.json")
    assert outcome.status == 0, outcome.err
    rows = json.loads((tmp_path / "run.json").read_text())["suites"]["steps"]["rows"]
    assert [row["case"] for row in rows] == [case for case in SUITES["steps"].cases if family in case]
    assert all(row["calls"]["served"] > 40 and 0 < row["distance"] < 1e-5 for row in rows)
    assert rows[-1]["losses"]["last"] < rows[-1]["losses"]["first"]
    assert rows[-1]["target"]["met"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ["llama-infer", "padded-train, optimize_", "llama-generate, optimize_"])
def test_a_models_first_step(cli, no_gpu, tmp_path, case):
    pytest.importorskip("transformers")
    outcome = cli("bench", "first-step", "--case", case, "--json", tmp_path / "run.json")
    assert outcome.status == 0, outcome.err
    empty, filled, *later = json.loads((tmp_path / "run.json").read_text())["suites"]["first-step"]["rows"]
    assert (empty["case"], filled["case"]) == (f"{case}, empty cache", f"{case}, filled cache")
    assert [row["case"] for row in later] == [f"{case}, new length"] * ("optimize_" in case)
    assert empty.get("calls") == filled.get("calls")
    assert empty["distance"] == 0 if "generate" in case else empty["calls"]["served"] > (0 if later else 40)


@pytest.mark.parametrize(
    "cases", [["llama-infer"], pytest.param(list(CASES), marks=pytest.mark.exhaustive)], ids=["one", "all"]
)
@pytest.mark.timeout(900)
def test_the_races_of_optimize(no_gpu, cli, cases):
    pytest.importorskip("peft")
    rows = list(races.races(PyTorch("cpu"), print, cases))
    assert [row.case for row in rows] == cases
    for row in rows:
        assert list(row.speedups) == ["torch.compile", *["takeover"] * CASES[row.case].races_takeover]
        assert 0 < row.distance < (0.2 if "float8" in row.case else 1e-5), row.case
        assert row.losses is None if "infer" in row.case else row.losses.last < row.losses.first and row.target.met


def test_an_unknown_suite(cli):
    assert "no suite 'huge'; the suites are large, large-nn" in cli("bench", "large", "huge").refusal()


@pytest.mark.parametrize("words", ["cannot be imported", "sees no GPU"])
def test_a_gpu_needs_a_cuda_pytorch(cli, monkeypatch, tmp_path, words):
    monkeypatch.setattr(driver, "device_count", lambda: 1)
    if words == "sees no GPU":
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    else:
        monkeypatch.setitem(sys.modules, "torch", None)
        monkeypatch.delitem(sys.modules, "torch._dynamo", raising=False)
    message = cli("bench", "--json", tmp_path / "run.json").refusal()
    assert words in message
    assert "pip install 'torch" in message
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_on_the_gpu(cli, tmp_path):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    outcome = cli("bench", "middle", "fused", "host", "--json", tmp_path / "run.json")
    assert outcome.status == 0, outcome.err
    results = json.loads((tmp_path / "run.json").read_text())
    assert results["machine"]["gpu"]["name"] == driver.Device(0).name
    assert set(results["suites"]["middle"]["rows"][0]["extra_memory"]) == {"pytorch", "driver"}
    assert set(results["suites"]["fused"]["rows"][0]["speedups"]) == {"eager", "cuBLASLt"}
