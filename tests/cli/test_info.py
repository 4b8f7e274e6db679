import importlib.metadata

import numpy as np

import tilewright as tw
from tilewright.driver import nvrtc


def test_what_is_installed(cli, monkeypatch, tmp_path):
    (tmp_path / "kernels").mkdir()
    for name in ("a.bin", "b.bin", "a.lock"):
        (tmp_path / "kernels" / name).write_bytes(bytes(1024))
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    outcome = cli("info")
    assert outcome.status == 0
    assert outcome.fact("Tilewright") == tw.__version__
    assert outcome.fact("NVRTC") == nvrtc.version()
    assert outcome.fact("NumPy") == np.__version__
    assert outcome.fact("Launcher").startswith("loaded")
    assert outcome.fact("Cache") == f"{tmp_path}, 2 kernels, 2.0 KiB"


def test_each_missing_thing_says_what_to_install(fresh_cli, tmp_path):
    (tmp_path / "file").touch()
    outcome = fresh_cli(
        "info",
        without=("tvm_ffi", "cuda.bindings"),
        CXX="no-such-compiler",
        TILEWRIGHT_CACHE_DIR=str(tmp_path / "file" / "cache"),
    )
    assert (outcome.status, outcome.err) == (0, "")
    assert "install" in outcome.fact("GPU")
    assert "install" in outcome.fact("Driver")
    assert "cuda-bindings[all]" in outcome.fact("NVRTC")
    assert "install g++" in outcome.fact("Host compiler")
    assert "pip install apache-tvm-ffi" in outcome.fact("Launcher")
    assert "set TILEWRIGHT_CACHE_DIR" in outcome.fact("Cache")


def test_a_missing_array_library(cli, monkeypatch):
    def absent(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", absent)
    assert cli("info").fact("JAX") == "not installed (optional): pip install jax"


def test_each_gpu_is_listed(fresh_cli, fake_gpu):
    outcome = fresh_cli("info", **fake_gpu | {"FAKE_DEVICES": "2"})
    assert outcome.fact("GPU") == "cuda:0 Fake 0, compute capability 9.0, 132 multiprocessors, 80.0 GiB"
    assert "cuda:1 Fake 1" in outcome.out
    assert outcome.fact("Driver") == "CUDA 13.0"
