"""Runs the real cuda-bindings against a fake driver. A process loads only one driver, so each test starts another."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tilewright.driver import api

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fake_driver")
    compiler = shutil.which("c++") or shutil.which("g++") or "clang++"
    flags = ["-std=c++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1"]
    subprocess.run([compiler, HERE / "fake_driver.cpp", *flags, "-ldl"], check=True)

    def python(*arguments, **variables):
        path = os.pathsep.join(filter(None, (str(folder), os.environ.get("LD_LIBRARY_PATH"))))
        environment = {**os.environ, "LD_LIBRARY_PATH": path, "PYTEST_ADDOPTS": "", **variables}
        result = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return python


def test_two_devices(run):
    output = run("-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", HERE / "two_fake_devices.py")
    assert " passed" in output
    assert "skipped" not in output


def test_a_lone_device_encodes_in_a_thread_with_no_context(run):
    script = """
from tilewright import driver, tma
from tilewright.arrays import dtypes, view
memory = driver.Buffer(1024)
x = view.View(memory.address, (256,), (1,), dtypes.float32, view.Device("cuda", 0))
print(bytes(tma.tensor_map(x, (64,)))[:8] == x.address.to_bytes(8, "little"), int(driver.api.call("cuCtxGetCurrent")))
"""
    assert run("-c", script, FAKE_DEVICES="1").split() == ["True", "0"]


@pytest.mark.parametrize(("major", "bits"), [("9", ["1", "1"]), ("10", ["0", "1"])])
def test_bit_85_is_cleared_for_a_small_array_on_blackwell(run, major, bits):
    script = """
from tilewright import driver, tma
from tilewright.arrays import dtypes, view
memory = driver.Buffer(1024)
for rows in (1, 2):  # the fake's bit 85 is bit 21 of the stride
    x = view.View(memory.address, (rows, 16), (1 << 21, 1), dtypes.uint8, view.Device("cuda", 0))
    print(int.from_bytes(bytes(tma.tensor_map(x, (1, 16))), "little") >> 85 & 1)
"""
    assert run("-c", script, FAKE_DEVICES="1", FAKE_MAJOR=major).split() == bits


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"FAKE_VERSION": "12060"}, "supports only CUDA 12.6; install NVIDIA's driver, release 570"),
        ({"FAKE_INIT_RESULT": "100"}, "CUDA_ERROR_NO_DEVICE"),
    ],
)
def test_an_unusable_driver_counts_no_devices_and_says_why(run, variables, words):
    script = """
from tilewright import driver
from tilewright.base.errors import SetupError
print(driver.device_count())
try:
    driver.Device(0)
except SetupError as error:
    print(error)
"""
    count, reason = run("-c", script, **variables).splitlines()
    assert count == "0"
    assert words in reason


def test_a_cuda_12_driver_needs_cuda_12_packages(run):
    script = """
import tilewright as tw
try:
    print(tw.driver.Device(0).name)
except tw.SetupError as error:
    print(error)
"""
    expected = (
        "Fake 0" if api.bindings_major() == 12 else "update the driver, or run: pip install 'cuda-bindings[all]<13'"
    )
    assert expected in run("-c", script, FAKE_VERSION="12080")


def test_missing_bindings_are_not_mistaken_for_a_missing_gpu(run):
    script = """
import sys
sys.modules["cuda.bindings"] = None
from tilewright import driver
from tilewright.base.errors import SetupError
try:
    driver.device_count()
except SetupError as error:
    print(error)
"""
    assert "pip install 'cuda-bindings" in run("-c", script)
