"""The development command that shows whether two commits give the same GPU kernels."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SMALL = "--cases", "pointwise/add$", "--kernels", "vector", "--cc", "90", "--jobs", "1"
KERNEL = "pointwise/add sm_90 elementwise_vector"


def run(root, *arguments):
    command = [sys.executable, root / "tools/compare_kernels.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def replace(root, old, new):
    for path in (root / "src").rglob("*.py"):
        path.write_text(path.read_text().replace(old, new))


def test_every_case_of_the_corpus_has_a_ranking_and_a_record_has_the_launch(tmp_path):
    assert run(ROOT, "record", tmp_path / "x.json", "--cc", "90", "--kernels", "^fill_vector$").returncode == 0
    record = json.loads((tmp_path / "x.json").read_text())
    fill = record.pop("pointwise/fill sm_90 fill_vector")
    assert all(list(x["costs"]) == x["ranking"] != [] for x in record.values())
    families = {"gemm", "scaled", "weights", "grouped", "conv", "attention", "reduce", "quantize", "pointwise"}
    assert {name.partition("/")[0] for name in record} == families
    assert 1.5 in fill["parameters"][0] and fill["parameters"][0][-1]["shape"] == [2**32]
    assert fill["parameter classes"][0][-1]["tensor"]["wide"] and fill["dependent launch"] == [True]


def test_a_case_that_cannot_be_built_is_an_error_unless_it_may_be_left_out(tmp_path):
    (tmp_path / "tilewright.py").write_text("ArraySpec = Quantized = lambda *_: None")
    command = "record", tmp_path / "x.json", "--source", tmp_path, *SMALL
    assert "no attribute 'ElementwiseArguments'" in (strict := run(ROOT, *command)).stderr and strict.returncode == 1
    assert run(ROOT, *command, "--lenient").returncode == 0
    assert json.loads((tmp_path / "x.json").read_text()) == {}


@pytest.mark.exhaustive
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_commit_is_compared_with_the_working_tree(tmp_path):
    for folder in ("src", "tools"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    identity = "-c", "user.name=a", "-c", "user.email=a@example.com"
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "First"]):
        subprocess.run(["git", *command], cwd=tmp_path, check=True, capture_output=True)

    # The GPU's instructions change if a kernel no longer signals the next one.
    replace(tmp_path, "griddepcontrol.launch_dependents;", "")
    changed = run(tmp_path, "compare", "HEAD", *SMALL)
    assert changed.returncode == 1, changed.stderr
    facts = [line.partition(" was ")[0] for line in changed.stdout.splitlines()]
    assert facts == [f"{KERNEL}: cubin", f"{KERNEL}: machine code", "1 rankings and 1 kernels: 2 differences"]

    record = tmp_path / "build/compare_kernels/record.json"
    same = run(tmp_path, "compare", record, record)
    assert (same.returncode, same.stdout) == (0, "1 rankings and 1 kernels: 0 differences\n")
    assert run(tmp_path, "compare", "no-such-commit").returncode == 2
