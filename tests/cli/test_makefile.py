import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
INPUTS = ("pyproject.toml", "CMakeLists.txt", "csrc/plan.h", "src/tilewright/targets/include/host_abi.h")

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


@pytest.fixture
def make(tmp_path):
    """Runs make in a folder that has the Makefile and empty stand-ins for what the build reads."""
    shutil.copy(ROOT / "Makefile", tmp_path)
    for name in INPUTS:
        assert (ROOT / name).exists()
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "MFLAGS"))}
    return lambda *words: subprocess.run(
        ["make", *words], cwd=tmp_path, env=environment, capture_output=True, text=True
    )


def stamp(folder, *names):
    (folder / ".venv").mkdir(exist_ok=True)
    for name in names:
        (folder / ".venv" / name).touch()


def test_too_old_a_python(make, tmp_path):
    python = tmp_path / "python3.10"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -c "import sys; sys.version_info = (3, 10); $2"\n')
    python.chmod(0o755)
    result = make("demo", f"PYTHON={python}")
    assert result.returncode
    assert "needs Python 3.11 or later" in result.stderr
    assert not (tmp_path / ".venv").exists()


def test_no_compiler(make, tmp_path):
    stamp(tmp_path, ".created")
    result = make("demo", "CXX=no-such-compiler")
    assert result.returncode
    assert "needs a C++ compiler, and there is none named no-such-compiler" in result.stderr


def test_only_the_tests_install_pytorch_and_jax(make):
    for word in ("torch==", "test extra"):
        assert word in make("--dry-run", "test").stdout
        assert word not in make("--dry-run", "demo").stdout


@pytest.mark.parametrize("name", INPUTS)
def test_a_changed_input_rebuilds(make, tmp_path, name):
    stamp(tmp_path, ".created", ".installed")
    assert "--editable" not in make("--dry-run", "demo").stdout
    assert "--editable" in make("--dry-run", f"--what-if={name}", "demo").stdout
