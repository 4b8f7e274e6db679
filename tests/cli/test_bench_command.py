import json
import math
import sys

import pytest

import tilewright as tw
from tilewright import driver
from tilewright.bench import epilogues, host_cost, products, timing
from tilewright.bench.suites import SUITES


def spoiled(function):
    def wrong(*arguments, **keywords):
        result = function(*arguments, **keywords)
        result[-1, -1] += 1
        return result

    return wrong


def test_every_suite_on_the_host(cli, no_gpu, tmp_path):
    outcome = cli("bench", "--json", tmp_path / "run.json")
    assert outcome.status == 0, outcome.err
    assert "No GPU: small float32 cases on the host" in outcome.out
    assert f"[{len(SUITES)}/{len(SUITES)}] {list(SUITES)[-1]}: " in outcome.err
    results = json.loads((tmp_path / "run.json").read_text())
    assert results["complete"]
    assert results["machine"]["gpu"] is None
    assert results["versions"]["tilewright"] == tw.__version__
    assert results["method"]["peer"] == "PyTorch"
    assert list(results["suites"]) == list(SUITES)
    counts = {"large": 2, "middle": 2, "decode": 2, "fused": 2, "bandwidth": 6, "host": 4, "catalogue": 5}
    counts |= {"tensor-map": 1, "first-call": 2, "large-nn": 2, "large-tn": 2, "models": 2, "head": 3, "swiglu": 1}
    counts |= {"batched": 1, "float32": 0, "ampere": 0, "cpu": 1}
    assert {name: len(results["suites"][name]["rows"]) for name in counts} == counts

    large = results["suites"]["large"]
    ratios = [row["microseconds"]["PyTorch"] / row["microseconds"]["Tilewright"] for row in large["rows"]]
    mean = large["geometric_mean_speedups"]["PyTorch"]
    assert mean == pytest.approx(math.sqrt(ratios[0] * ratios[1]))
    assert all(f"{figure:.3f}x" in outcome.out for figure in (*ratios, mean))
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]


def test_numpy_is_the_peer_without_pytorch(fresh_cli):
    outcome = fresh_cli("bench", "middle", "fused", "bandwidth", without=("torch",), CUDA_VISIBLE_DEVICES="")
    assert outcome.status == 0, outcome.err
    assert "beside NumPy" in outcome.out
    assert "tanh GELU" in outcome.out


@pytest.mark.parametrize(
    ("suite", "module", "name"),
    [
        ("middle", products, "matmul"),
        ("fused", epilogues, "with_gelu_tanh"),
        ("host", host_cost, "matmul"),
        ("bandwidth", tw, "copy_"),
    ],
)
def test_a_wrong_result_fails_before_it_is_timed(cli, no_gpu, monkeypatch, suite, module, name):
    monkeypatch.setattr(module, name, spoiled(getattr(module, name)))
    monkeypatch.setattr(timing, "medians", lambda *_: pytest.fail("a wrong result was timed"))
    assert "the result is wrong" in cli("bench", suite).refusal()


def test_the_other_suites_outlive_a_wrong_result(cli, no_gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(epilogues, "with_gelu_tanh", spoiled(epilogues.with_gelu_tanh))
    assert cli("bench", "fused", "middle", "--json", tmp_path / "run.json").refusal().startswith("fused: tanh GELU")
    results = json.loads((tmp_path / "run.json").read_text())
    assert not results["complete"]
    assert "the result is wrong" in results["suites"]["fused"]["failure"]
    assert [len(suite["rows"]) for suite in results["suites"].values()] == [0, 2]


def test_an_interrupted_run_keeps_its_finished_suites(cli, no_gpu, monkeypatch, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(epilogues, "with_gelu_tanh", interrupt)
    assert cli("bench", "middle", "fused", "--json", tmp_path / "run.json").status
    results = json.loads((tmp_path / "run.json").read_text())
    assert (results["complete"], list(results["suites"])) == (False, ["middle"])


def test_a_full_device_is_one_message(cli, no_gpu, monkeypatch):
    def exhaust(*_):
        raise sys.modules["torch"].cuda.OutOfMemoryError

    monkeypatch.setattr(products, "input_sets", exhaust)
    assert cli("bench", "large").refusal().startswith("large: the device has too little free memory")


def test_the_file_is_checked_before_the_run(cli, tmp_path):
    (taken := tmp_path / "taken.json").write_text("earlier results")
    for path, words in ((taken, "already exists"), (tmp_path, "already exists"), (tmp_path / "a/b", "cannot create")):
        outcome = cli("bench", "--json", path)
        assert words in outcome.refusal()
        assert not outcome.out
    assert taken.read_text() == "earlier results"


def test_an_unknown_suite(cli):
    assert "no suite 'huge'; the suites are large, large-nn" in cli("bench", "large", "huge").refusal()


@pytest.mark.parametrize("words", ["cannot be imported", "sees no GPU"])
def test_a_gpu_needs_a_cuda_pytorch(cli, monkeypatch, tmp_path, words):
    monkeypatch.setattr(driver, "device_count", lambda: 1)
    if words == "sees no GPU":
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    else:
        monkeypatch.setitem(sys.modules, "torch", None)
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
