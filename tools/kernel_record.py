"""Records the rankings, machine code and launches of whichever Tilewright this process imports."""

import hashlib
import multiprocessing
import os
import re
import struct
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from kernel_corpus import CASES

import tilewright as tw

Record = dict[str, dict[str, Any]]  # By the name of a ranking or a kernel, its facts.

_ELF_HEADER, _SECTION = struct.Struct("<40xQ12xHH"), struct.Struct("<I20xQQ24x")


def record(
    cases: str, kernels: str, capabilities: list[int], best: int | None, jobs: int | None, lenient: bool
) -> Record | None:
    """`cases` and `kernels` are patterns for names. Of the kernels that match, the `best` few are compiled.

    If `lenient`, a case whose arguments cannot be built is left out. Returns None if no case matches.
    """
    if not (matching := list(filter(re.compile(cases).search, CASES))):
        return None
    entries: Record = {}
    wanted: dict[str, tuple[str, int, str]] = {}
    for case in matching:
        try:
            CASES[case]()
        except (AttributeError, TypeError, ValueError) as error:  # A name, a keyword or a value is unknown.
            if not lenient:
                raise
            print(f"{case} is left out: {error}", file=sys.stderr)
            continue
        for cc in capabilities:
            found = tw.find_kernels(args := CASES[case](), cc=cc)
            names, costs = [x.metadata.name for x in found], {x.metadata.name: x.cost(args) for x in found}
            entries[f"{case} sm_{cc}"] = {"ranking": names, "costs": costs}
            for name in list(filter(re.compile(kernels).search, names))[:best]:
                wanted[f"{case} sm_{cc} {name}"] = case, cc, name
    # A forked worker has the very Tilewright that this process has imported.
    with ProcessPoolExecutor(jobs or len(os.sched_getaffinity(0)), multiprocessing.get_context("fork")) as pool:
        return entries | dict(zip(wanted, pool.map(_facts, wanted.values()), strict=True))


def _facts(wanted: tuple[str, int, str]) -> dict[str, Any]:
    case, cc, name = wanted
    (kernel,) = tw.find_kernels(args := CASES[case](), cc=cc, filter=lambda metadata: metadata.name == name)
    artifact = kernel.compile(args)
    launches = [
        _code_facts(details, cubin) | _launch_facts(launch)
        for (details, cubin), launch in zip(
            _cubins(artifact.details, artifact.payload), _launches(kernel, args), strict=True
        )
    ]
    return {"workspace bytes": kernel.workspace_bytes(args)} | {x: [y[x] for y in launches] for x in launches[0]}


def _cubins(details: dict[str, Any], payload: bytes) -> Iterator[tuple[dict[str, Any], bytes]]:
    """The details and the cubin of each launch, as docs/catalog.md lays an artifact out."""
    end = details.get("bytes", len(payload))
    yield details, payload[:end]
    if "next" in details:
        yield from _cubins(details["next"], payload[end:])


def _code_facts(details: dict[str, Any], cubin: bytes) -> dict[str, Any]:
    outline = details["outline"]
    return {
        "cubin": _digest(cubin),
        "machine code": _digest(_machine_code(cubin)),
        "block": outline["block"],
        "cluster": outline["cluster"],
        "shared bytes": outline["shared_bytes"],
        "dependent launch": outline["starts_early"],
        "parameter classes": [x for x in details["arguments"] if x is not None],  # These include the tensor maps.
    }


def _machine_code(cubin: bytes) -> bytes:
    """The instructions alone, which unlike the whole cubin do not hold the entry point's name."""
    table, count, names_index = _ELF_HEADER.unpack_from(cubin)
    sections = list(_SECTION.iter_unpack(cubin[table : table + count * _SECTION.size]))
    names = sections[names_index][1]
    return b"".join(cubin[at : at + size] for name, at, size in sections if cubin.startswith(b".text.", names + name))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


# The rest of this file uses names that are not public. If a commit renames one, accept both names here.


def _launches(kernel: Any, args: Any) -> Iterator[Any]:
    launch = kernel._launch_to_compile(args)
    while launch is not None:
        yield launch
        launch = launch.next_launch if hasattr(launch, "next_launch") else launch._next


def _launch_facts(launch: Any) -> dict[str, Any]:
    """A persistent grid is given as it is before the GPU's occupancy cuts it."""
    values = [x for x in map(_parameter, launch.arguments) if x is not None]
    return {"grid": launch.grid, "persistent": launch.persistent, "parameters": values}


def _parameter(x: Any) -> Any:
    """The value of a run-time argument, or None for one that is compiled in. A stand-in's address tells its operand."""
    if hasattr(x, "view"):
        window = x.actual and [x.actual.lower_corner, x.actual.upper_corner, x.actual.element_strides]
        return {"map of": _parameter(x.view), "window": window}
    if hasattr(x, "strides"):
        return {"address": hex(x.address), "shape": x.shape, "strides": x.strides}
    if hasattr(x, "slot"):
        return x.value
    return x if isinstance(x, int | float) else None
