"""Builds the wheel and installs it in clean environments, for the checks beside this file."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def run(*command: str | Path, env: dict[str, str] | None = None, quiet: bool = False) -> None:
    """Ends the check if the command fails."""
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} if quiet else {}
    result = subprocess.run(command, env=env, text=True, **output)
    if result.returncode:
        sys.exit(f"{result.stdout or ''}{' '.join(map(str, command[:2]))} ended with status {result.returncode}")


def environment(folder: Path, *requirements: str | Path) -> Path:
    """Makes one that has only `requirements` and their dependencies, and gives its Python."""
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    run(sys.executable, "-I", "-m", "pip", "--python", python, "install", "--no-compile", *requirements, quiet=True)
    return python


def build_wheel(folder: Path) -> Path:
    """Builds the sdist in `folder`, and the wheel from it."""
    print("Building the sdist, and the wheel from it", flush=True)
    run(environment(folder / "builder", "build"), "-I", "-m", "build", "--outdir", folder, ROOT, quiet=True)
    (wheel,) = folder.glob("*.whl")
    return wheel


def users_variables(cache: Path) -> dict[str, str]:
    """This process's environment variables, without those that a user would not have."""
    usual = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "TILEWRIGHT"))}
    return usual | {"TILEWRIGHT_CACHE_DIR": str(cache)}
