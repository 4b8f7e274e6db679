"""Loads the driver on first use, and calls it."""

import contextlib
import ctypes
import functools
import importlib
from collections.abc import Iterator
from typing import Any

from tilewright.base.errors import SetupError
from tilewright.driver.errors import NOT_INITIALIZED, describe, raise_for

_LIBRARY = "libcuda.so.1"
_OLDEST_VERSION = (12, 8)
_INSTALL_DRIVER = "install NVIDIA's driver, release 570 or later"
# NVIDIA's packages come in a CUDA 12 and a CUDA 13 series, and cuda-bindings decides which is used.
INSTALL_BINDINGS = "run: pip install 'cuda-bindings[all]'"
_INSTALL_FOR_CUDA_12 = "run: pip install 'cuda-bindings[all]<13'"


@functools.cache
def library() -> ctypes.PyDLL:
    """Loads the driver through ctypes, for short calls where the cost of cuda-bindings matters. They keep the GIL."""
    try:
        return ctypes.PyDLL(_LIBRARY)
    except OSError as error:
        raise SetupError(f"there is no NVIDIA driver ({error}); {_INSTALL_DRIVER}") from None


@functools.cache
def _bindings() -> Any:
    library()
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise SetupError(f"cannot import cuda-bindings ({error}); {INSTALL_BINDINGS}") from None
    return driver


@functools.cache
def cuda() -> Any:
    """Returns the module `cuda.bindings.driver`, with CUDA started."""
    driver = _bindings()
    if (found := version()) < _OLDEST_VERSION:
        raise SetupError(f"the NVIDIA driver supports only CUDA {found[0]}.{found[1]}; {_INSTALL_DRIVER}")
    if found[0] < bindings_major():
        raise SetupError(
            f"the NVIDIA driver supports only CUDA {found[0]}.{found[1]}, and cuda-bindings is for CUDA "
            f"{bindings_major()}; update the driver, or {_INSTALL_FOR_CUDA_12}"
        )
    (code,) = driver.cuInit(0)
    if code == NOT_INITIALIZED:
        raise SetupError("CUDA cannot start; if this process was forked after CUDA started, use 'spawn' instead")
    if code:
        raise SetupError(f"CUDA cannot start: {describe(code)}; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    return driver


def call(name: str, *arguments: Any) -> Any:
    """Calls a driver function in whatever context is current. Returns its one result, or a tuple of several."""
    result = getattr(cuda(), name)(*arguments)
    if result[0]:
        raise_for(result[0], name)
    return result[1] if len(result) == 2 else result[1:]


def version() -> tuple[int, int]:
    """Returns the newest CUDA version that the driver supports. It does not start CUDA."""
    code, number = _bindings().cuDriverGetVersion()
    if code:
        raise SetupError(f"the NVIDIA driver does not work: {describe(code)}; {_INSTALL_DRIVER}")
    return number // 1000, number % 1000 // 10


@functools.cache
def device_count() -> int:
    """Returns the number of usable GPUs. Where it is 0, `Device(0)` raises an error that says why."""
    try:
        library()
    except SetupError:
        return 0
    _bindings()  # a GPU must not go unused in silence for want of a package
    try:
        cuda()
    except SetupError:
        return 0
    return int(call("cuDeviceGetCount"))


@contextlib.contextmanager
def outside_capture() -> Iterator[None]:
    """Lets this thread load, allocate and free without breaking a graph capture that is under way."""
    relaxed = cuda().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", previous)


def bindings_major() -> int:
    """Returns the major CUDA version of cuda-bindings, which loads an NVRTC of the same major version."""
    try:
        version: str = importlib.import_module("cuda.bindings").__version__
    except ImportError as error:
        raise SetupError(f"cannot import cuda-bindings ({error}); {INSTALL_BINDINGS}") from None
    return int(version.partition(".")[0])
