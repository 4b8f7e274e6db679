"""Compiles CUDA C++ with NVRTC. It needs no GPU and no driver."""

import ctypes
import functools
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.base.errors import ArgumentError, ArgumentTypeError, CompileError, SetupError
from tilewright.driver import api

# Each major version has the path of the library in NVRTC's wheel, and the prefix of that wheel's folder.
_WHEELS = {
    12: ("nvidia/cuda_nvrtc/lib/libnvrtc.so.12", "nvidia_cuda_nvrtc_cu12-"),
    13: ("nvidia/cu13/lib/libnvrtc.so.13", "nvidia_cuda_nvrtc-"),
}
_WHEEL_SUFFIX = ".dist-info"
_FIRST_WITH_A_CACHE = [12, 9]
# ptxas gives most of its warnings as information with a code.
_WARNING = re.compile(r"ptxas (?:warning *: |info *: (?=\(C\d+\)|Potential Performance Loss))(.*\S)")


class Compiled(NamedTuple):
    """NVRTC's output. `cubin` is empty when the options name a virtual architecture."""

    cubin: bytes
    ptx: str
    log: str


class Resources(NamedTuple):
    """What ptxas reports for a kernel. Shared memory is per block, and the other bytes are per thread."""

    registers: int
    spill_store_bytes: int
    spill_load_bytes: int
    stack_bytes: int
    static_shared_bytes: int
    barriers: int
    warnings: tuple[str, ...]  # these say what costs speed, such as a serialized wgmma or an ignored setmaxnreg


class _Wheel(NamedTuple):
    library: str
    version: str


@functools.cache
def version() -> str:
    """Returns NVRTC's version. A wheel's is read from its folder's name, since loading takes 0.1 s or more."""
    if (wheel := _wheel()) is not None:
        return wheel.version
    major, minor = _call("nvrtcVersion")
    return f"{major}.{minor}"


def architectures() -> list[tuple[int, int]]:
    """Returns the compute capabilities that NVRTC compiles for."""
    (numbers,) = _call("nvrtcGetSupportedArchs")
    return [divmod(number, 10) for number in numbers]


def compile_source(source: str, name: str, options: Sequence[str]) -> Compiled:
    """Compiles `source`, which messages call `name`."""
    if not isinstance(source, str):
        raise ArgumentTypeError(f"source is a {type(source).__name__}; it must be a string")
    # NVRTC's own cache starts CUDA, which breaks a later fork, and a hit in it leaves ptxas's report out of the log.
    uncached = ["--no-cache"] if _call("nvrtcVersion") >= _FIRST_WITH_A_CACHE else []
    flags = [flag.encode() for flag in checked_options(options) + uncached]
    (program,) = _call("nvrtcCreateProgram", source.encode(), name.encode(), 0, [], [])
    try:
        (code,) = _bindings().nvrtcCompileProgram(program, len(flags), flags)
        log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if code.name == "NVRTC_ERROR_BUILTIN_OPERATION_FAILURE":
            raise SetupError(f"NVRTC is incomplete ({log.strip()}); {api.INSTALL_BINDINGS}")
        if code:
            raise CompileError(f"NVRTC cannot compile {name} ({code.name}):\n{log.strip()}")
        return Compiled(_output(program, "CUBIN"), _output(program, "PTX").rstrip(b"\0").decode(errors="replace"), log)
    finally:
        _call("nvrtcDestroyProgram", program)


def checked_options(options: Sequence[str]) -> list[str]:
    """Returns `options` as a new list of strings."""
    if isinstance(options, str) or not isinstance(options, Sequence) or not all(isinstance(x, str) for x in options):
        raise ArgumentTypeError(f"options is {options!r}; it must be a list of strings")
    return list(options)


def resources(log: str) -> Resources:
    """Reads the log of a compilation with `-Xptxas=-v`. Each figure is the largest over the functions."""

    def largest(pattern: str) -> int:
        return max(map(int, re.findall(pattern, log)), default=0)

    if not re.search(r"Used \d+ registers", log):
        raise ArgumentError("the log has no report from ptxas; compile a kernel for a real GPU with -Xptxas=-v")
    return Resources(
        registers=largest(r"Used (\d+) registers"),
        spill_store_bytes=largest(r"(\d+) bytes spill stores"),
        spill_load_bytes=largest(r"(\d+) bytes spill loads"),
        stack_bytes=largest(r"(\d+) bytes (?:stack frame|cumulative stack size)"),
        static_shared_bytes=largest(r"(\d+) bytes smem"),
        barriers=largest(r"used (\d+) barriers"),
        warnings=tuple(dict.fromkeys(_WARNING.findall(log))),
    )


def _wheel() -> _Wheel | None:
    """Returns the installed wheel of NVRTC whose major version is that of cuda-bindings."""
    library, prefix = _WHEELS[api.bindings_major()]
    for folder in sys.path:
        if os.path.exists(path := os.path.join(folder, library)):
            for entry in os.listdir(folder or "."):
                if entry.startswith(prefix) and entry.endswith(_WHEEL_SUFFIX):
                    return _Wheel(path, entry.removeprefix(prefix).removesuffix(_WHEEL_SUFFIX))
    return None


@functools.cache
def _bindings() -> Any:
    try:
        from cuda.bindings import nvrtc

        # Left to itself, cuda-bindings takes the newest NVRTC installed, whose code a CUDA 12 driver cannot load.
        if (wheel := _wheel()) is not None:
            ctypes.CDLL(wheel.library)
        nvrtc.nvrtcVersion()  # the first call loads the library
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise SetupError(f"cannot load NVRTC ({reason}); {api.INSTALL_BINDINGS}") from error
    return nvrtc


def _call(name: str, *arguments: Any) -> Any:
    code, *results = getattr(_bindings(), name)(*arguments)
    if code:
        raise CompileError(f"{name} failed with {code.name}")
    return results


def _output(program: Any, kind: str) -> bytes:
    (size,) = _call(f"nvrtcGet{kind}Size", program)
    if size <= 1:  # the text is empty; Python shares its one-byte objects, so NVRTC must not write into one
        return b""
    output = bytes(size)
    _call(f"nvrtcGet{kind}", program, output)
    return output
