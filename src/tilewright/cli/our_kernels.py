"""Lists the catalog's kernels, which are generated for each kind of arguments."""

from collections.abc import Iterable
from typing import NamedTuple

from tilewright.catalog import KernelMetadata
from tilewright.catalog.machine import Machine
from tilewright.catalog.registry import candidates
from tilewright.cli.output import print_table
from tilewright.cli.problems import OPERATIONS, Problem

_FURTHER_LAYOUTS = {"elementwise": ("t",), "reduction": ("t",)}  # that have kernels of their own


class Listed(NamedTuple):
    """A kernel, and the layout that brought it out if the default does not."""

    operation: str
    metadata: KernelMetadata
    layout: str | None


def catalog(
    machine: Machine, operations: Iterable[str] = OPERATIONS, problem: Problem | None = None
) -> dict[str, Listed]:
    """By name, the kernels that there are on `machine` for `problem`, or else for each operation's default dtype."""
    found: dict[str, Listed] = {}
    for operation in operations:
        for layout in (None, *_FURTHER_LAYOUTS.get(operation, ())):
            arguments = (problem or Problem())._replace(layout=layout).arguments(operation, machine)
            for kernel in candidates(arguments).everything:
                if kernel._why_not_on(machine) is None:
                    found.setdefault(kernel.metadata.name, Listed(operation, kernel.metadata, layout))
    return found


def print_catalog(machine: Machine, operations: Iterable[str] = OPERATIONS) -> None:
    """A table of the kernels."""
    headers = f"Kernels for {machine.target.name}", "Operation", "Tile", "Cluster", "Stages", "Divisibility"
    print_table(headers, map(_cells, catalog(machine, operations).values()), left=(0, 1))


def _cells(listed: Listed) -> list[str]:
    metadata, design = listed.metadata, listed.metadata.design
    divisibility = max((x.divisibility for x in metadata.operands.values()), default=1)
    tile = " x ".join(map(str, design.tile))
    return [metadata.name, listed.operation, tile, *map(str, (design.cluster, design.stages, divisibility))]
