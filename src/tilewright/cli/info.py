"""`tilewright info`."""

import contextlib
import importlib.metadata
import os
import platform
import sys
from collections.abc import Callable

import tilewright
from tilewright import driver
from tilewright.base.errors import Error
from tilewright.base.options import options
from tilewright.bench.conditions import compiler_version, processor
from tilewright.cli.output import count, print_facts, size
from tilewright.driver import nvrtc
from tilewright.runtime import cache, native
from tilewright.targets.cuda import OLDEST, cuda_target

# The distributions that provide each library. The first is the one to suggest.
_LIBRARIES = {
    "NumPy": ("numpy",),
    "PyTorch": ("torch",),
    "CuPy": ("cupy-cuda13x", "cupy-cuda12x", "cupy"),
    "JAX": ("jax",),
}


def info() -> None:
    """Show what this machine has, and what to install."""
    print_facts([("Tilewright", tilewright.__version__), ("Python", f"{platform.python_version()}, {sys.executable}")])
    _report("Processor", processor)
    _report("GPU", _gpus, "none usable, so kernels run on the host")
    _report("Driver", lambda: "CUDA {}.{}".format(*driver.version()))
    _report("NVRTC", _nvrtc)
    _report("Host compiler", compiler_version)
    _report("Launcher", _launcher)
    _report("Cache", _cache)
    print_facts((name, _installed(distributions)) for name, distributions in _LIBRARIES.items())


def _report(name: str, probe: Callable[[], str], failure: str = "unavailable") -> None:
    try:
        lines = probe().splitlines()
    except Exception as error:  # This command is for a broken installation, however it is broken.
        lines = f"{failure}: {error if isinstance(error, Error) else repr(error)}".splitlines()
    print_facts((name if position == 0 else "", line) for position, line in enumerate(lines))


def _gpus() -> str:
    lines = []
    for gpu in map(driver.Device, range(driver.device_count() or 1)):  # With none, `Device(0)` says why.
        major, minor = gpu.compute_capability
        line = f"cuda:{gpu.ordinal} {gpu.name}, compute capability {major}.{minor}, "
        line += f"{gpu.multiprocessors} multiprocessors, {size(gpu.total_memory)}"
        lines.append(line + (f"; too old, as kernels need {OLDEST[0]}.{OLDEST[1]}" if (major, minor) < OLDEST else ""))
    return "\n".join(lines)


def _nvrtc() -> str:
    nvrtc.compile_source('extern "C" __global__ void probe() {}', "probe.cu", cuda_target(OLDEST).flags)
    return nvrtc.version()


def _launcher() -> str:
    native.make_table()
    return f"loaded, with apache-tvm-ffi {importlib.metadata.version('apache-tvm-ffi')}"


def _cache() -> str:
    folder, sizes = options.cache_dir, []
    for entry in cache.folder().glob("*.bin"):
        with contextlib.suppress(OSError):  # Another process may remove it.
            sizes.append(entry.stat().st_size)
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    advice = "" if writable else "; it cannot be written, so set TILEWRIGHT_CACHE_DIR to a folder that can"
    return f"{folder}, {count(len(sizes), 'kernel')}, {size(sum(sizes))}{advice}"


def _installed(distributions: tuple[str, ...]) -> str:
    for name in distributions:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name)
    return f"not installed (optional): pip install {distributions[0]}"
