"""Loads the native launcher, whose source is in `csrc/`."""

import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import tilewright.runtime
from tilewright.base.bounded import forget_choices
from tilewright.base.errors import Error, SetupError
from tilewright.driver.errors import raise_for
from tilewright.runtime.simulation import error_for

_LIBRARY = "libtilewright_launcher.so"
_NO_SHIM = "TVM_FFI_DISABLE_TORCH_C_DLPACK"
_DEADLOCK, _OUT_OF_MEMORY = -1, -2

alignment = 16  # the most that any kernel has asked for; to tell more apart would multiply the plans


class DeadlockError(Error, RuntimeError):
    """The threads of a block wait for each other for ever."""


class _Withheld:
    """An import hook that hides some packages from the thread that made it."""

    def __init__(self, *packages: str) -> None:
        self._packages, self._thread = packages, threading.get_ident()

    def find_spec(self, name: str, *_: object) -> None:
        if name in self._packages and threading.get_ident() == self._thread:
            raise ModuleNotFoundError(f"{name} has not been imported", name=name)


@functools.cache
def _launcher() -> Any:
    # tvm_ffi imports these if it can, which takes seconds, and reads PyTorch's tensors without them.
    hook: Any = _Withheld("torch", "ml_dtypes")
    sys.meta_path.insert(0, hook)
    # Its shim for older PyTorch asks for a GPU, after which a forked child cannot have one.
    shim_was_set = _NO_SHIM in os.environ
    os.environ.setdefault(_NO_SHIM, "1")
    try:
        tvm_ffi = importlib.import_module("tvm_ffi")
    except ImportError as error:
        raise SetupError(f"cannot import tvm_ffi ({error}); run: pip install apache-tvm-ffi") from error
    finally:
        sys.meta_path.remove(hook)
        if not shim_was_set:
            os.environ.pop(_NO_SHIM, None)
    module = tvm_ffi.load_module(library_path())
    return module.make_table, module.first_fault


def library_path() -> str:
    """Where the launcher's library is."""
    for folder in tilewright.runtime.__path__:
        if os.path.exists(path := os.path.join(folder, _LIBRARY)):
            return path
    raise SetupError(f"{_LIBRARY} has not been built; install Tilewright with pip, which needs a C++ compiler")


def first_fault(array: bytes, requirement: bytes) -> int:
    """Checks a packed array: see `csrc/requirements.cc`."""
    return int(_launcher()[1](array, requirement))


def distinguish(wanted: int) -> None:
    """Makes new tables tell whether an address is aligned to `wanted` bytes, and retires the others."""
    global alignment
    if wanted > alignment:
        alignment = wanted
        forget_choices()


def make_table() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The `run` and `add` functions of a new table of plans: see `csrc/plan_table.cc`."""
    run, add = _launcher()[0](alignment.bit_length() - 1)
    return run, add


def raise_status(status: int | bytes) -> NoReturn:
    """Raises the error for a launch that failed."""
    if isinstance(status, bytes):
        raise error_for(status)
    if status == _DEADLOCK:
        raise DeadlockError("the kernel deadlocked: some threads wait at a barrier that the others never reach")
    if status == _OUT_OF_MEMORY:
        raise MemoryError("there is no room for the kernel's stacks and shared memory")
    raise_for(status, "cuLaunchKernelEx")
    raise AssertionError(f"status {status} is no failure")
