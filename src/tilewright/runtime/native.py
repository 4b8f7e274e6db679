"""Loads the native launcher, whose source is in `csrc/`."""

import ctypes
import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import tilewright.runtime
from tilewright.base.bounded import forget_choices
from tilewright.base.errors import Error, SetupError
from tilewright.driver.errors import raise_for
from tilewright.runtime import c_abi
from tilewright.runtime.simulation import error_for

_LIBRARY = "libtilewright_launcher.so"
_NO_SHIM = "TVM_FFI_DISABLE_TORCH_C_DLPACK"
_DEADLOCK, _OUT_OF_MEMORY = -1, -2

alignment = 16  # no kernel has asked for more; to tell more apart would multiply the plans


class DeadlockError(Error, RuntimeError):
    """The threads of a block wait for each other for ever."""


@functools.cache
def library() -> ctypes.CDLL:
    """Loads the launcher through ctypes."""
    c_abi.library()
    return ctypes.CDLL(library_path())


@functools.cache
def module() -> Any:
    """Loads the launcher through the package `tvm_ffi`, which is quicker and can pass PyTorch's tensors."""
    # Its shim for older PyTorch asks for a GPU, after which a forked child cannot have one.
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    skips_shim = hasattr(tensor, "__dlpack_c_exchange_api__") and _NO_SHIM not in os.environ
    if skips_shim:
        os.environ[_NO_SHIM] = "1"
    try:
        tvm_ffi = importlib.import_module("tvm_ffi")
    except ImportError as error:
        raise SetupError(f"cannot import tvm_ffi ({error}); run: pip install apache-tvm-ffi") from error
    finally:
        if skips_shim:
            os.environ.pop(_NO_SHIM, None)
    return tvm_ffi.load_module(library_path())


class _TableWithoutPyTorch:
    """A table behind the C ABI. It gives way to one that takes tensors if PyTorch is imported later."""

    def __init__(self, alignment_bits: int) -> None:
        functions = c_abi.call(library()["__tvm_ffi_make_table"], None, (alignment_bits,))
        self._alignment_bits, self._functions = alignment_bits, (functions[0], functions[1])

    @functools.cached_property
    def _successor(self) -> tuple[Any, ...]:
        return tuple(module().make_table(self._alignment_bits))

    def call(self, position: int, *values: Any) -> Any:
        return (self._functions if _would_import_pytorch() else self._successor)[position](*values)


def _would_import_pytorch() -> bool:
    """Returns whether importing `tvm_ffi` would bring PyTorch into a program that does not use it."""
    return "torch" not in sys.modules and _pytorch_is_installed()


@functools.cache
def _pytorch_is_installed() -> bool:
    return importlib.util.find_spec("torch") is not None


def library_path() -> str:
    """Returns the path of the launcher's library."""
    for folder in tilewright.runtime.__path__:
        if os.path.exists(path := os.path.join(folder, _LIBRARY)):
            return path
    raise SetupError(f"{_LIBRARY} has not been built; install Tilewright with pip, which needs a C++ compiler")


def first_fault(array: bytes, requirement: bytes) -> int:
    """Checks a packed array: see `csrc/requirements.cc`."""
    return int(library().tilewright_first_fault(array, requirement))


def distinguish(wanted: int) -> None:
    """Makes new tables tell whether an address is aligned to `wanted` bytes, and retires the others."""
    global alignment
    if wanted > alignment:
        alignment = wanted
        forget_choices()


def make_table() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Returns the `run` and `add` functions of a new table of plans: see `csrc/plan_table.cc`."""
    alignment_bits = alignment.bit_length() - 1
    if _would_import_pytorch():
        table = _TableWithoutPyTorch(alignment_bits)
        return functools.partial(table.call, 0), functools.partial(table.call, 1)
    run, add = module().make_table(alignment_bits)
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
