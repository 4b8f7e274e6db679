"""Reads what PTX declares about a kernel."""

import math
import re
from typing import NamedTuple

_PARAMETER = re.compile(r"\.param\s+(?:\.align\s+\d+\s+)?\.[a-z](\d+)[^,\[]*(?:\[(\d+)\])?")


class Entry(NamedTuple):
    """`sizes` are the parameters' bytes. `most_threads` is 0 where the kernel sets no limit."""

    sizes: list[int]
    cluster: list[int]
    most_threads: int


def entry_of(ptx: str, name: str) -> Entry | None:
    """The kernel called `name`, if there is one."""
    if not (found := re.search(rf"\.entry\s+{re.escape(name)}\s*\(([^)]*)\)([^{{;]*)\{{", ptx)):
        return None
    sizes = [math.ceil(int(bits) / 8) * int(count or 1) for bits, count in _PARAMETER.findall(found[1])]
    threads = _directive(found[2], "maxntid") or _directive(found[2], "reqntid") or [0]
    return Entry(sizes, [*_directive(found[2], "reqnctapercluster"), 1, 1, 1][:3], math.prod(threads))


def _directive(text: str, name: str) -> list[int]:
    found = re.search(rf"\.{name}\s+([\d, ]+)", text)
    return list(map(int, found[1].split(","))) if found else []
