"""Builds the sdist, and the wheel from it, and uses the wheel in a clean environment outside the checkout."""

import os
import sys
import tempfile
import zipfile
from pathlib import Path

from environments import ROOT, build_wheel, environment, run, users_variables

LAUNCHER = "tilewright/runtime/libtilewright_launcher.so"
SHIPPED = (".py", ".h", ".typed")

INSTALLED = """
import importlib.metadata, importlib.util, sys
import tilewright

assert tilewright.__file__.startswith(sys.prefix), tilewright.__file__
assert tilewright.__version__ == importlib.metadata.version("tilewright"), "pyproject.toml has another version"
for name in ("torch", "jax", "cupy", "triton", "matplotlib"):
    assert importlib.util.find_spec(name) is None, f"{name} was installed"
"""

COMPILES = """
import sys
import tilewright as tw

args = tw.GemmArguments(*(tw.ArraySpec((4096, 4096), "bfloat16") for _ in range(3)))
kernel = tw.find_kernels(args)[0]
kernel.compile(args)
loaded = {line.split(maxsplit=5)[5].strip() for line in open("/proc/self/maps") if "libnvrtc" in line}
assert loaded and all(path.startswith(sys.prefix) for path in loaded), f"NVRTC is not pip's: {loaded}"
print("Compiled", kernel.metadata.name, "with", *sorted(loaded))
"""


def check_contents(wheel: Path) -> None:
    source = ROOT / "src"
    expected = {str(path.relative_to(source)) for path in source.rglob("*") if path.suffix in SHIPPED}
    expected |= {LAUNCHER, "tilewright/py.typed"}
    with zipfile.ZipFile(wheel) as archive:
        found = {name for name in archive.namelist() if ".dist-info/" not in name}
    if found != expected:
        sys.exit(f"{wheel.name} lacks {sorted(expected - found)}, and should not have {sorted(found - expected)}")


def check(folder: Path) -> None:
    os.chdir(folder)
    check_contents(wheel := build_wheel(folder))

    print(f"Installing {wheel.name}", flush=True)
    python = environment(folder / "user", wheel)
    variables = users_variables(folder / "cache")
    run(python, "-c", INSTALLED, env=variables)
    run(python.with_name("tilewright"), "demo", env=variables)
    without_toolkit = {"TILEWRIGHT_CACHE_DIR": str(folder / "cache"), "PATH": str(python.parent)}
    run(python, "-c", COMPILES, env=without_toolkit)
    print("The wheel works")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="tilewright-wheel-") as scratch:
        check(Path(scratch).resolve())
