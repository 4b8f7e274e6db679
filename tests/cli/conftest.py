import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tilewright import driver
from tilewright.bench import bandwidth, host_cost, races, steps, timing
from tilewright.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def fact(self, name):
        (line,) = [line for line in self.out.splitlines() if line[:15].rstrip() == name]
        return line[16:]

    def refusal(self):
        assert self.status == 1
        assert "Traceback" not in self.err
        (_, message) = self.err.split("error: ", 1)
        return message


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command in this process, with short timings."""
    monkeypatch.setattr(timing, "ROUNDS", 2)
    monkeypatch.setattr(timing, "TURN_SECONDS", 1e-4)
    monkeypatch.setattr(host_cost, "BURSTS", 2)
    monkeypatch.setattr(bandwidth, "BACKEND", "eager")
    for suite in (steps, races):
        monkeypatch.setattr(suite, "ROUNDS", 2)
        monkeypatch.setattr(suite, "TURN", 1)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return Outcome(stopped.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(driver, "device_count", lambda: 0)


@pytest.fixture(scope="session")
def fresh_cli():
    """Runs a command in a new process, in which the modules `without` cannot be imported."""

    def run(*arguments, without=(), **variables):
        script = f"import runpy, sys; sys.modules.update(dict.fromkeys({without!r})); runpy.run_module('tilewright')"
        command = [sys.executable, "-c", script, *map(str, arguments)]
        result = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)
        return Outcome(result.returncode, result.stdout, result.stderr)

    return run


@pytest.fixture(scope="session")
def fake_gpu(tmp_path_factory):
    """The variables that give a new process one Hopper GPU, which loads kernels and runs none."""
    folder = tmp_path_factory.mktemp("fake_gpu")
    compiler = shutil.which("c++") or shutil.which("g++") or "clang++"
    flags = ["-std=c++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1"]
    subprocess.run([compiler, Path(__file__).with_name("idle_driver.cpp"), *flags, "-ldl"], check=True)
    path = os.pathsep.join(filter(None, (str(folder), os.environ.get("LD_LIBRARY_PATH"))))
    return {"LD_LIBRARY_PATH": path, "FAKE_DEVICES": "1"}
