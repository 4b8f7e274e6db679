import json

import numpy as np
import pytest

import tilewright as tw
from tilewright import driver
from tilewright.catalog.tuning import trial
from tilewright.runtime import timing

from support.matmuls import options, run_python
from support.tuning import chosen, entries, ones


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tuning.json"


@pytest.fixture
def tune(cli, path, monkeypatch):
    """The cost model's second choice wins."""
    monkeypatch.setattr(trial, "TURN_SECONDS", 1e-4)
    monkeypatch.setattr(timing, "medians", lambda samplers, _: dict(zip(samplers, (30.0, 20.0), strict=True)))
    return lambda *arguments: cli("tune", *arguments, "--file", path, "--candidates", 2)


def test_winners_reach_the_array_functions_and_the_bench_on_request(tune, cli, no_gpu, path, tmp_path):
    (table := tmp_path / "shapes.csv").write_text("M;N;K\n100;64;32\n120;64;32\n")
    outcome = tune(table, "100x64x32")
    assert outcome.status == 0, outcome.err
    assert (outcome.err.count("Tuning"), outcome.out.count("1.500x"), outcome.fact("File")) == (1, 2, str(path))
    ((untuned, winner),) = (entry["microseconds"] for entry in entries(path).values())
    assert chosen(ones(100, 32), ones(64, 32).T) == untuned
    with options(tuning_file=path):
        assert chosen(ones(100, 32), ones(64, 32).T) == winner
        assert untuned in cli("bench", "100x64x32").out
        assert winner in cli("bench", "100x64x32", "--tuned").out
    assert [tune(table, *again).err.count("Tuning") for again in ((), ("--again",))] == [0, 1]


def test_the_class_of_a_fused_batch_is_the_calls(tune, no_gpu, path, tmp_path):
    (table := tmp_path / "shapes.csv").write_text("batch,m,n,k\n3,40,64,32\n")
    assert tune(table, "--activation", "swiglu").status == 0
    with options(tuning_file=path), tw.autotune():
        tw.matmul(ones(3, 40, 32), ones(3, 64, 32).mT, activation="swiglu")
    assert list(entries(path)) == ["float32 to float32, 4 of 64x32x32, n128 t128 n128, swiglu"]


@pytest.mark.parametrize(
    ("arguments", "call"),
    [
        (
            "32x32x256 --b-format int4:1x128:zero_points",
            lambda: tw.linear(
                ones(32, 256), tw.quantize(ones(32, 256), tw.QuantFormat("int4", (128,), zero_points=True))
            ),
        ),
        (
            "32x32x256 --operation grouped_gemm --groups 3",
            lambda: tw.grouped_matmul(ones(32, 256), ones(3, 32, 256).mT, np.array([1, 2, 32], np.int32)),
        ),
        (
            "1x64x8x8 --operation conv --filters 32,3 --padding 1",
            lambda: tw.conv(*(ones(x, y, y, 64).transpose(0, 3, 1, 2) for x, y in ((1, 8), (32, 3))), padding=1),
        ),
    ],
    ids=["quantized", "grouped", "conv"],
)
def test_the_class_of_another_operation_is_the_calls(tune, no_gpu, path, arguments, call):
    outcome = tune(*arguments.split())
    assert outcome.status == 0, outcome.err
    with options(tuning_file=path), tw.autotune():
        call()
    assert len(entries(path)) == 1


def test_an_operation_or_an_option_that_does_not_apply_is_refused(tune, no_gpu):
    assert "can be tuned are gemm, conv, grouped_gemm" in tune("64x64", "--operation", "fill").refusal()
    assert "--stride is not for gemm" in tune("64x64x64", "--stride", 2).refusal()


def test_a_newer_file_is_refused_before_anything_is_timed(tune, no_gpu, path):
    path.write_text(text := json.dumps({"format": "tilewright tuning", "version": 2}))
    outcome = tune("64x64x64")
    assert f"{path} has the newer format 2" in outcome.refusal()
    assert "Tuning" not in outcome.err
    assert path.read_text() == text


def test_every_shape_is_checked_before_anything_is_timed(tune, no_gpu):
    outcome = tune("64x64x64", "64x63x64", "--activation", "swiglu")
    assert outcome.refusal().startswith("64 x 63 x 64, float32: a gate such as swiglu needs an even number")
    assert "Tuning" not in outcome.err


def test_a_gpu_that_computes_nothing_has_no_winner(fresh_cli, fake_gpu, path):
    outcome = fresh_cli("tune", "64x64x64", "--file", path, "--candidates", 1, **fake_gpu)
    assert outcome.fact("Device") == "Fake 0, nvidia sm_90, 132 units"
    assert "its result is wrong" in outcome.refusal()
    assert not path.exists()


def test_a_captured_stream_is_not_tuned_and_scratch_memory_is_given_back(fake_gpu, path):
    script = """
        import ctypes, sys, types
        import tilewright as tw
        from tilewright.arrays.frameworks.foreign import FOREIGN
        from tilewright.catalog.tuning import winners
        from tilewright.kernels.gemm import arguments
        arguments.is_matmul, winners.CANDIDATES, FOREIGN.finish = lambda *_: True, 1, lambda *_: None
        buffers, stream = [tw.driver.Buffer(8192) for _ in range(3)], tw.driver.Stream()
        FOREIGN.stream, layout = lambda _: stream.handle, {"shape": (64, 64), "typestr": "<f2"}
        a, b, c = (types.SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__ | layout) for x in buffers)
        live = ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "live")
        with tw.autotune():
            with (graph := tw.driver.Graph()).capture(stream):
                tw.matmul(a, b, out=c)
            print(tw.options.tuning_file.exists(), before := live.value)
            tw.matmul(a, b, out=c)
        print(tw.options.tuning_file.exists(), live.value)
    """
    during, before, later, after = run_python(script, TILEWRIGHT_TUNING_FILE=path, **fake_gpu).split()
    assert (during, later, after) == ("False", "True", before)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*tun")
def test_on_the_gpu(cli, path):
    outcome = cli("tune", "16x1024x4096", "--file", path, "--candidates", 4)
    assert outcome.status == 0, outcome.err
    assert outcome.fact("Device").startswith(driver.Device(0).name)
    (entry,) = entries(path).values()
    assert [time > 0 for time in entry["microseconds"].values()] == [True] * 4
