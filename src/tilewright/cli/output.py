"""Tables and figures for the terminal."""

import sys
from collections.abc import Container, Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from tilewright.base.errors import ArgumentError
from tilewright.bench.results import inert

_UNLIMITED = 1000


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], left: Container[int] = (0,)) -> None:
    """Prints a table, whose columns other than those in `left` hold figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for position, header in enumerate(headers):
        table.add_column(inert(header), justify="left" if position in left else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(inert, row))
    Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else _UNLIMITED).print(table)


def fact_line(name: str, value: str) -> str:
    """A name and its value, which starts in a fixed column."""
    return f"{name:<15} {inert(value)}"


def print_facts(facts: Iterable[tuple[str, str]]) -> None:
    """Prints one name and value on each line. Lines are never broken, so a command in them can be copied."""
    for name, value in facts:
        print(fact_line(name, value), flush=True)


def refuse(flags: Sequence[str], reason: str) -> None:
    """Refuses the first of some options that do not apply."""
    if flags:
        raise ArgumentError(f"{flags[0]} {reason}")


def count(number: int, noun: str) -> str:
    """A number of things."""
    return f"{number} {noun}{'s' * (number != 1)}"


def duration(microseconds: float) -> str:
    """A time in a unit that suits it."""
    if microseconds >= 1e5:
        return f"{microseconds / 1e6:.3f} s"
    return f"{microseconds / 1e3:.3f} ms" if microseconds >= 1e3 else f"{microseconds:.1f} us"


def size(nbytes: int) -> str:
    """A number of bytes in a unit that suits it."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(nbytes) >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} B"


def rate(per_second: float, unit: str) -> str:
    """A throughput, in tera or giga."""
    value, prefix = (per_second / 1e12, "T") if per_second >= 1e12 else (per_second / 1e9, "G")
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {prefix}{unit}/s"
