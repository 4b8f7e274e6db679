"""Turns the driver's result codes into exceptions."""

from typing import Any

from tilewright.base.errors import Error

INVALID_VALUE = 1
OUT_OF_MEMORY = 2
NOT_INITIALIZED = 3
NOT_FOUND = 500
NOT_READY = 600

_FAULTS = frozenset((226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721))
_AFTER_A_FAULT = "a kernel faulted, perhaps an earlier one, and this process can no longer use the device"
_ADVICE = {
    NOT_INITIALIZED: "a process forked after CUDA started cannot use it, so start workers with 'spawn'",
    209: "compile the kernel for this device's compute capability",
    222: "the PTX is newer than the driver, so load a cubin or update the driver",
    701: "the block needs more registers than a multiprocessor has, so launch fewer threads",
    900: "this call is not allowed while a graph is being captured",
    901: "an earlier call broke the graph capture",
}


class DriverError(Error, RuntimeError):
    """The driver refused a call. `code` is its CUresult."""

    code: int = 0


class OutOfMemoryError(DriverError, MemoryError):
    """The driver could not allocate memory."""


class KernelFaultError(DriverError):
    """A kernel faulted on the device. Every later call on that device fails too."""


def raise_for(code: int, call: str, detail: str = "") -> None:
    """Raises the error for the CUresult that `call` returned, unless it is success."""
    if not code:
        return
    code = int(code)
    kind = KernelFaultError if code in _FAULTS else OutOfMemoryError if code == OUT_OF_MEMORY else DriverError
    advice = _AFTER_A_FAULT if code in _FAULTS else _ADVICE.get(code)
    error = kind("; ".join(filter(None, (f"{call} failed with {describe(code)}", advice, detail))))
    error.code = code
    raise error


def describe(code: int) -> str:
    """Returns the name of a CUresult, and the driver's words for it where there is a driver to ask."""
    name = f"CUDA error {int(code)}"
    try:
        from cuda.bindings import driver

        result: Any = driver.CUresult(code)
        name = result.name
        failed, words = driver.cuGetErrorString(result)
    except (ImportError, RuntimeError, ValueError):
        return name
    return name if failed else f"{name} ({words.decode()})"
