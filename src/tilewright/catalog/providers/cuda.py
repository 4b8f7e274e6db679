"""Kernels for the catalog that are written in CUDA C++."""

import contextlib
import hashlib
import math
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tilewright.arrays import dtypes
from tilewright.arrays.view import View
from tilewright.base.checks import integer
from tilewright.base.errors import ArgumentError, ArgumentTypeError, CompileError
from tilewright.catalog.artifact import Artifact
from tilewright.catalog.kernel import A
from tilewright.catalog.machine import Machine
from tilewright.catalog.providers.external import Built, Cubin, ExternalKernel, Interface, cached, entry_of
from tilewright.catalog.providers.parameters import ARRAY, MAP, NULL, NUMBER, Parameter, flattened, normalized
from tilewright.driver import nvrtc
from tilewright.driver.nvrtc import checked_options
from tilewright.runtime.shapes import as_shape, check_block
from tilewright.targets.target import Binary, Target
from tilewright.tma.encode import MAP_BYTES

_NUMBERS = {
    "bool": "bool",
    "char": "int8",
    "signed char": "int8",
    "short": "int16",
    "int": "int32",
    "long": "int64",
    "long long": "int64",
    "unsigned char": "uint8",
    "unsigned short": "uint16",
    "unsigned": "uint32",
    "unsigned long": "uint64",
    "unsigned long long": "uint64",
    "float": "float32",
    "double": "float64",
}
_DTYPES = ["", *_NUMBERS.values()]

# Leaves a table in the PTX with a word for each parameter: its size, its number type and whether it points to that.
_PROBE = """
#line 1 "the entry given to build"
namespace tilewright_probe {
template <class T> constexpr unsigned number = 0;
NUMBERS
template <class T> constexpr unsigned word = sizeof(T) << 16 | number<const volatile T> << 8;
template <class T> constexpr unsigned word<T*> = sizeof(T*) << 16 | number<const volatile T> << 8 | 1;
template <class F> struct Table;
template <class... P> struct Table<void(P...)> { unsigned words[sizeof...(P) + 1] = {word<P>..., ~0u}; };
}
extern "C" { __device__ tilewright_probe::Table<decltype(ENTRY)> tilewright_parameters = {}; }
""".replace(
    "NUMBERS",
    "\n".join(f"template <> constexpr unsigned number<const volatile {x}> = {i};" for i, x in enumerate(_NUMBERS, 1)),
)
_TABLE = re.compile(r"tilewright_parameters\[\d+\] = \{([\d, ]+)\}")
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"]+)', re.MULTILINE)


class CudaKernel(ExternalKernel[A]):
    """A subclass's `compile` calls `build`, and its `launch` gives the arguments of the `__global__` function.

    A pointer takes an array or None, a number a number, and a structure of 128 bytes a tensor map. A tuple stands for
    its items. Each argument is checked against the type that the source declares.
    """

    def build(
        self, args: A, source: str, entry: str, *, block: Any, shared_bytes: int = 0, options: Sequence[str] = ()
    ) -> Artifact:
        """Compiles the `extern "C"` kernel `entry` of `source` with NVRTC, for blocks of `block` threads.

        `shared_bytes` is the dynamic shared memory. A cluster is declared in the source, with `__cluster_dims__`.
        """
        if not isinstance(source, str):
            raise ArgumentTypeError(f"source is of type {type(source).__name__}; it must be CUDA C++ as a string")
        if not isinstance(entry, str) or not entry.isidentifier():
            raise ArgumentError(f'entry is {entry!r}; it must be the name of an extern "C" kernel')
        if any(x.startswith(("-arch", "--gpu-architecture")) for x in checked_options(options)):
            raise ArgumentError("options name an architecture, which the catalog chooses; state it in the metadata")
        threads, shared_bytes = as_shape(block, "block", 1), integer("shared_bytes", shared_bytes, 0)
        arguments = list(flattened(normalized(self._launch_to_compile(args).arguments)))
        binary, facts = _compile(source, entry, options, self._target(args))

        cluster = as_shape(facts["cluster"], "cluster", 1)
        check_block(threads, cluster)
        if 0 < facts["most_threads"] < math.prod(threads):
            raise ArgumentError(f"block has {math.prod(threads)} threads, and {entry} allows {facts['most_threads']}")
        if len(facts["types"]) != len(arguments):
            self._refuse(f"{entry} takes {len(facts['types'])} arguments, and the launch gives {len(arguments)}")
        parameters = [
            self._parameter(args, f"parameter {i} of {entry}", *x)
            for i, x in enumerate(zip(facts["types"], facts["sizes"], arguments, strict=True))
        ]
        interface = Interface(entry, parameters, threads, cluster, shared_bytes)
        if reason := interface.misfit(arguments):
            self._refuse(reason)
        return Cubin(binary.image, interface).artifact()

    def _parameter(self, args: A, name: str, declared: str, size: int, x: Any) -> Parameter:
        dtype = dtypes.BY_NAME.get(declared.removesuffix("*"))
        if not declared.endswith("*"):
            if dtype is None and size != MAP_BYTES:
                self._refuse(f"{name} has {size} bytes, and is no pointer, plain number or tensor map")
            return Parameter(name, NUMBER if dtype else MAP, declared)
        if type(x) is not View:
            return Parameter(name, NULL if x is None else ARRAY)
        if dtype is not None and not _may_point(dtype, x.dtype) and not self._is_workspace(args, x):
            self._refuse(f"{name} points to {dtype}, and the array is {x.dtype}")
        return Parameter(name, ARRAY, x.dtype.name)

    def machine_refusal(self, machine: Machine) -> str | None:
        if (reason := super().machine_refusal(machine)) is None and machine.target.kind != "cuda":
            return f"it is CUDA C++, which does not run on {machine.target.name}"
        return reason


def _may_point(pointee: dtypes.DType, element: dtypes.DType) -> bool:
    """Bytes stand for anything, and an integer for the bits of any dtype of its width."""
    return pointee is element if pointee.is_float else pointee.itemsize in (1, element.itemsize)


def _compile(source: str, entry: str, options: Sequence[str], target: Target) -> Built:
    """The cubin, and as facts the fields of its `Entry` and the `types` of its parameters.

    A type is a dtype's name, or nothing for any other type, with "*" after it for a pointer.
    """
    standard = [] if any(x.startswith(("-std", "--std")) for x in options) else ["-std=c++17"]
    flags, text = [f"-arch={target.name}", "-Xptxas=-v", *standard, *options], source + _PROBE.replace("ENTRY", entry)

    def build() -> Built:
        compiled = nvrtc.compile_source(text, f"{entry}.cu", flags)
        if not (declared := entry_of(compiled.ptx, entry)):
            raise CompileError(f'the source has no kernel {entry}; declare it extern "C" __global__')
        if not compiled.cubin or not (table := _TABLE.search(compiled.ptx)):
            raise CompileError(f"the options {list(options)} leave {entry} without a cubin that can be launched")
        words = list(struct.iter_unpack("<?BH", bytes(map(int, table[1].split(",")))))[:-1]
        types = [_DTYPES[number] + "*" * is_pointer for is_pointer, number, _ in words]
        return Binary(compiled.cubin, compiled.log), declared._asdict() | {"types": types}

    return cached(entry, text + _headers_digest(source, options), target, f"NVRTC {nvrtc.version()} {flags}", build)


def _headers_digest(source: str, options: Sequence[str]) -> str:
    """Covers each file that an `#include` may mean, so that a changed header is compiled again."""
    folders = [Path(), *map(Path, _values(options, "-I", "--include-path"))]
    names = _values(options, "-include", "--pre-include") + [x.decode() for x in _INCLUDE.findall(source.encode())]
    waiting, digest, seen = [folder / name for name in names for folder in folders], hashlib.sha256(), set()
    while waiting:
        if (path := waiting.pop().resolve()) not in seen:
            seen.add(path)
            with contextlib.suppress(OSError):
                digest.update(hashlib.sha256(data := path.read_bytes()).digest())
                names = [x.decode(errors="replace") for x in _INCLUDE.findall(data)]
                waiting += [folder / name for name in names for folder in (path.parent, *folders)]
    return digest.hexdigest()


def _values(options: Sequence[str], *spellings: str) -> list[str]:
    joined = [x + following if x in spellings else x for x, following in zip(options, [*options[1:], ""], strict=False)]
    return [x.removeprefix(name).lstrip("= ") for x in joined for name in spellings if x.startswith(name)]
