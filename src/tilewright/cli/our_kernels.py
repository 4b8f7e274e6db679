"""Lists the catalog's kernels, which are generated for each kind of arguments."""

from collections.abc import Iterable
from typing import NamedTuple

from tilewright.catalog import KernelMetadata
from tilewright.catalog.machine import Machine
from tilewright.catalog.registry import candidates
from tilewright.cli.output import print_table
from tilewright.cli.problems import OPERATIONS, Words, arguments_for, template_of


class Listed(NamedTuple):
    """A kernel, and options that describe arguments which it takes."""

    operation: str
    metadata: KernelMetadata
    words: Words


def catalog(machine: Machine, operations: Iterable[str] = OPERATIONS, words: Words | None = None) -> dict[str, Listed]:
    """The kernels that there are on `machine` for the operations, by name. The first of a name is kept."""
    found: dict[str, Listed] = {}
    for operation in operations:
        template = template_of(operation)
        for layout in (template.options["layout"].default or "", *template.other_layouts):
            given = {**(words or {}), "layout": layout}
            for kernel in candidates(arguments_for(operation, given, machine)).everything:
                if kernel.machine_refusal(machine) is None:
                    shape = {"shape": template.shape_for(kernel.metadata)} if template.shape_for else {}
                    found.setdefault(kernel.metadata.name, Listed(operation, kernel.metadata, given | shape))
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
