"""Runs the Python in the manual, and follows its links."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tilewright import driver

ROOT = Path(__file__).parents[1]
PAGES = *sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))
# Those that need neither a GPU's time nor a file of the user's.
COMMANDS = re.findall(
    r"^tilewright (?:info|kernels|inspect|cache)(?!.*\.py:).*", (ROOT / "docs/cli.md").read_text(), re.M
)
NEEDS_GPU, NEEDS_HOPPER = "# Needs a GPU.", "# Needs a Hopper GPU."


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_no_python_escapes_under_another_label():
    labels = {label for page in PAGES for label in re.findall(r"^ *```(\w+)", page.read_text(), re.MULTILINE)}
    assert {label for label in labels if label.startswith("py")} == {"python"}


@pytest.mark.parametrize("page", list(filter(blocks_of, PAGES)), ids=lambda x: x.name)
def test_the_python_of_a_page_runs(page, tmp_path):
    on_hopper = driver.device_count() and driver.Device(0).compute_capability == (9, 0)
    lacking = () if on_hopper else (NEEDS_HOPPER,) if driver.device_count() else (NEEDS_GPU, NEEDS_HOPPER)
    script = tmp_path / "page.py"  # a file, because a kernel's branches need its source
    script.write_text("\n".join(x for x in blocks_of(page) if not x.startswith(lacking)))
    subprocess.run([sys.executable, script], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    "line", [pytest.param(x, marks=pytest.mark.exhaustive) if "build" in x else x for x in COMMANDS]
)
def test_a_command_of_the_manual_runs(line, tmp_path):
    environment = os.environ | {"TILEWRIGHT_CACHE_DIR": str(tmp_path)} if "prune" in line else None
    subprocess.run([sys.executable, "-m", *shlex.split(line, comments=True)], cwd=tmp_path, env=environment, check=True)


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_every_link_of_a_page_leads_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", prose_of(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{path}#{anchor}"
