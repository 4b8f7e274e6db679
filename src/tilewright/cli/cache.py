"""`tilewright cache`."""

import datetime
import math
import re
from collections.abc import Sequence
from typing import Annotated

import typer
from typer import Argument, Option

from tilewright.base.errors import ArgumentError
from tilewright.base.options import options, overridden
from tilewright.catalog.selection import find_kernels, select
from tilewright.cli import problems
from tilewright.cli.output import count, print_facts, size
from tilewright.cli.problems import DEFAULT_OPERATION, OPERATIONS, Arch, Words
from tilewright.runtime import cache_upkeep
from tilewright.runtime.cache_upkeep import File

_SECONDS_PER_DAY = 86400
_UNITS = " kmgt"

cache = typer.Typer(help="Show, prune or pre-build the cache of compiled kernels.", rich_markup_mode=None)


@cache.callback(invoke_without_command=True)
def _by_default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        show()


@cache.command()
def show() -> None:
    """Show what the cache holds. This is the default."""
    found = cache_upkeep.survey()
    facts = [("Folder", str(options.cache_dir)), ("Kernels", f"{len(found.kernels)}, {_total(found.kernels)}")]
    if found.kernels:
        first, last = (datetime.date.fromtimestamp(found.kernels[i].used) for i in (0, -1))
        facts.append(("Last used", str(first) if first == last else f"from {first} to {last}"))
    if found.damaged:
        facts.append(("Damaged", f"{len(found.damaged)}, {_total(found.damaged)}; run: tilewright cache prune"))
    if found.foreign:
        facts.append(("Not ours", f"{count(len(found.foreign), 'file')}, which pruning leaves alone"))
    print_facts(facts)


@cache.command()
def prune(
    older_than: Annotated[float | None, Option(metavar="DAYS", help="Also kernels unused for so long.")] = None,
    max_size: Annotated[
        str | None, Option(metavar="SIZE", help="Also the least recently used, until the rest fit: 500M, 2G.")
    ] = None,
    everything: Annotated[bool, Option("--all", help="Also every kernel.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Remove nothing, and say what would go.")] = False,
) -> None:
    """Remove damaged entries and what dead processes left."""
    if older_than is not None and not 0 <= older_than < math.inf:
        raise ArgumentError(f"--older-than is {older_than:g}; it must be a number of days, not negative")
    limits = older_than and older_than * _SECONDS_PER_DAY, None if max_size is None else _bytes(max_size)
    found = cache_upkeep.survey()
    unwanted = found.kernels if everything else list(cache_upkeep.surplus(found.kernels, *limits))
    kernels, damaged, leftovers = (
        [file for file in files if cache_upkeep.remove(file, pretend=dry_run)]
        for files in (unwanted, found.damaged, found.leftovers)
    )
    kept, freed = list(set(found.kernels) - set(kernels)), _total([*kernels, *damaged, *leftovers])
    removed = f"{count(len(kernels), 'kernel')}, {len(damaged)} damaged, {count(len(leftovers), 'leftover')}, {freed}"
    print_facts([("Would remove" if dry_run else "Removed", removed)])
    print_facts([("Kept", f"{count(len(kept), 'kernel')}, {_total(kept)}")])


@cache.command()
@problems.with_options()
def build(
    operation: Annotated[str, Argument(help=f"One of {', '.join(OPERATIONS)}.")] = DEFAULT_OPERATION,
    arch: Arch = None,
    kernel: Annotated[str | None, Option(metavar="NAME", help="Only this one of the kernels.")] = None,
    *,
    words: Words,
) -> None:
    """Compile every kernel that takes such arguments. It needs no GPU."""
    machine = problems.machine_for(arch)
    arguments = problems.arguments_for(operation, words, machine)
    first = select(arguments, kernel)
    cache_upkeep.require_writable()
    print_facts([("Arguments", f"{operation}, {problems.summary(operation, words)}"), ("Target", machine.target.name)])
    with overridden(on_compile="allow"):  # The server's setting may be in this environment too.
        # Sizes and the number of multiprocessors decide among them, so a later process may want any.
        for each in [first] if kernel is not None else find_kernels(arguments):
            each.compile(arguments)
            print_facts([("Built", each.metadata.name)])
    print_facts([("Folder", str(options.cache_dir))])


def _total(files: Sequence[File]) -> str:
    return size(sum(file.nbytes for file in files))


def _bytes(text: str) -> int:
    if not (match := re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([kmgt])i?)?b?", text.strip().lower())):
        raise ArgumentError(f"--max-size is {text!r}; it must be a number of bytes, such as 500M or 2G")
    return int(float(match[1]) * 1024 ** _UNITS.index(match[2] or " "))
