"""Installs the wheel with the oldest and with the newest supported dependencies, and tests it with each."""

import os
import re
import subprocess
import sysconfig
import tempfile
import tomllib
from pathlib import Path

from environments import ROOT, build_wheel, environment, run, users_variables

OLDEST_NVRTC = "nvidia-cuda-nvrtc-cu12==12.8.93"  # as PyTorch's builds for CUDA 12.8 pin it

# Together these reach every dependency: the compiler, the driver's bindings, the launcher, formats, CLI and models.
TESTS = [
    "kernels/test_every_family.py",
    "driver",
    "runtime/test_setup.py",
    "runtime/test_cache.py",
    "arrays",
    "catalog/test_providers_cuda.py",
    "catalog/test_saved_artifacts.py",
    "tuning/test_file.py",
    "cli",
    "transformers",
]


def oldest_pins() -> list[str]:
    """Each dependency of pyproject.toml, and transformers, at its lower bound."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extra = project["optional-dependencies"]["transformers"]
    dependencies = [*project["dependencies"], *(x for x in extra if x.startswith("transformers"))]
    return [*(re.sub(r">=([\w.]+).*", r"==\1", requirement) for requirement in dependencies), OLDEST_NVRTC]


def check(folder: Path, wheel: Path, pins: list[str]) -> None:
    print(f"Installing with the {folder.name} dependencies", *pins, flush=True)
    python, variables = environment(folder, wheel, *pins), users_variables(folder / "cache")
    for command in ("info", "demo"):
        run(python.with_name("tilewright"), command, env=variables)
    # PyTorch and the test tools are borrowed from this environment, which comes after the new one on the path.
    packages = subprocess.check_output([python, "-c", "import site; print(site.getsitepackages()[0])"], text=True)
    Path(packages.strip(), "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    tests = [ROOT / "tests" / name for name in TESTS]
    options = "-q", "-n", "auto", "--maxprocesses", "8", "-m", "not exhaustive or compiler"
    # A borrowed package may announce a plugin that its older twin here lacks.
    variables |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "xdist.plugin,pytest_timeout"}
    run(python, "-m", "pytest", *options, *tests, env=variables)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="tilewright-dependencies-") as name:
        os.chdir(scratch := Path(name).resolve())
        built = build_wheel(scratch)
        check(scratch / "oldest", built, oldest_pins())
        check(scratch / "newest", built, ["transformers"])
