import contextlib
import os
import shutil
import sys
import tempfile

import pytest

import tilewright as tw
from tilewright import driver

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")


def pytest_configure(config):
    """Gives the run an empty cache, which its workers share, unless TILEWRIGHT_CACHE_DIR names one."""
    if "TILEWRIGHT_CACHE_DIR" not in os.environ:
        os.environ["TILEWRIGHT_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="tilewright-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        on_gpu = item.get_closest_marker("gpu") or item.get_closest_marker("hopper")
        if item.get_closest_marker("exhaustive_on_host") and not on_gpu:
            item.add_marker(pytest.mark.exhaustive)


def pytest_runtest_setup(item):
    needs_hopper = item.get_closest_marker("hopper")
    if (needs_hopper or item.get_closest_marker("gpu")) and not driver.device_count():
        pytest.skip("needs a GPU")
    if needs_hopper and driver.Device(0).compute_capability != (9, 0):
        pytest.skip("needs a Hopper GPU")
    if (torch := sys.modules.get("torch")) and hasattr(torch.compiler.config, "force_cudagraph_gc"):
        torch.compiler.config.force_cudagraph_gc = True  # A dead graph that is collected during a capture breaks it.


def pytest_runtest_teardown():
    """The workers share a GPU, so none may keep the memory of a vast array."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on host tensors and, where there is a GPU, on CUDA tensors."""
    return request.param


@pytest.fixture(params=["simulator", pytest.param("gpu", marks=pytest.mark.hopper)])
def hopper(request):
    """Runs a test of the GPU's kernels in the simulator and on a Hopper GPU, and gives the device for its tensors.

    Two multiprocessors give a simulated block several tiles, as a large matmul does on a GPU.
    """
    with tw.simulate(multiprocessors=2) if request.param == "simulator" else contextlib.nullcontext():
        yield "cpu" if request.param == "simulator" else "cuda"


@pytest.fixture(params=["cpu", "simulator", pytest.param("gpu", marks=pytest.mark.hopper)])
def everywhere(request):
    """As `hopper`, and with the host's own kernels too. The simulated GPU has its full size, and so its choices."""
    with tw.simulate() if request.param == "simulator" else contextlib.nullcontext():
        yield "cuda" if request.param == "gpu" else "cpu"


@pytest.fixture
def backend(request):
    """Runs a test of attention on one target with one family of kernels, as `support.attention.backends` lists them."""
    from support.attention import confined

    with confined(*request.param) as chosen:
        yield chosen
