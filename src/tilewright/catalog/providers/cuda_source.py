"""Compiles a user's CUDA C++, and has the compiler tell the types of the kernel's parameters."""

import contextlib
import hashlib
import re
import struct
from collections.abc import Sequence
from pathlib import Path

from tilewright.base.errors import CompileError
from tilewright.catalog.providers.external import Built, cached
from tilewright.catalog.providers.ptx import entry_of
from tilewright.driver import nvrtc
from tilewright.targets.target import Binary, Target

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


def compile_cuda(source: str, entry: str, options: Sequence[str], target: Target) -> Built:
    """The cubin, and as facts the fields of its `ptx.Entry` and the `types` of its parameters.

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
