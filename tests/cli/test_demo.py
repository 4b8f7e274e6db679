import sys

import pytest

from tilewright import driver
from tilewright.bench import user
from tilewright.cli.demo import Block


def test_numpy_alone_is_enough(fresh_cli):
    outcome = fresh_cli("demo", without=("torch", "jax", "cupy"), CUDA_VISIBLE_DEVICES="")
    assert outcome.status == 0, outcome.err
    assert "epilogue=lambda" in outcome.out
    assert outcome.fact("Device").startswith("no GPU")
    assert outcome.fact("Check").startswith("passed")
    assert "FLOP/s" in outcome.fact("Tilewright")
    assert "FLOP/s" in outcome.fact("NumPy eager")


def test_a_wrong_result_fails(cli, no_gpu, monkeypatch):
    right = user.mlp
    monkeypatch.setattr(user, "mlp", lambda x, *weights: right(x, *weights) - x)
    outcome = cli("demo")
    assert "the result is wrong" in outcome.refusal()
    assert "passed" not in outcome.out


def test_a_missing_compiler_is_one_message(fresh_cli):
    assert "install g++" in fresh_cli("demo", CXX="no-such-compiler", CUDA_VISIBLE_DEVICES="").refusal()


def test_a_gpu_that_computes_nothing_fails(fresh_cli, fake_gpu):
    outcome = fresh_cli("demo", without=("torch",), **fake_gpu)
    assert outcome.fact("Arrays") == "float16, in driver buffers"
    assert "error against float64 is nan" in outcome.refusal()


@pytest.mark.gpu
@pytest.mark.parametrize("arrays", ["bfloat16, from PyTorch", "float16, in driver buffers"])
def test_on_the_gpu(cli, monkeypatch, arrays):
    if "PyTorch" not in arrays:
        monkeypatch.setitem(sys.modules, "torch", None)
        monkeypatch.delitem(sys.modules, "torch._dynamo", raising=False)
        monkeypatch.setattr(sys.modules["tilewright.cli.demo"], "ON_GPU", Block(512, 256, 1024))
    elif not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    outcome = cli("demo")
    assert outcome.status == 0, outcome.err
    assert (outcome.fact("Device"), outcome.fact("Arrays")) == (driver.Device(0).name, arrays)
    assert outcome.fact("Check").startswith("passed")
