"""`tilewright kernels`, and the list of the catalog's kernels, which are generated for each kind of arguments."""

from collections.abc import Iterable
from typing import Annotated, NamedTuple

from typer import Argument

from tilewright.base.errors import ArgumentError
from tilewright.catalog import KernelMetadata
from tilewright.catalog.machine import Machine
from tilewright.catalog.registry import candidates
from tilewright.catalog.selection import explain
from tilewright.cli import problems
from tilewright.cli.output import print_facts, print_table
from tilewright.cli.problems import DEFAULT_OPERATION, OPERATIONS, Arch, Words

_OPERATION = f"One of {', '.join(OPERATIONS)}. By default all are listed, and options describe a {DEFAULT_OPERATION}."


@problems.with_options()
def kernels(
    operation: Annotated[str | None, Argument(help=_OPERATION, show_default=False)] = None,
    arch: Arch = None,
    *,
    words: Words,
) -> None:
    """List the catalog, or explain its choice for some arguments."""
    machine = problems.machine_for(arch)
    if not words:
        print_catalog(machine, OPERATIONS if operation is None else [operation])
        return
    operation = DEFAULT_OPERATION if operation is None else operation
    explanation = explain(problems.arguments_for(operation, words, machine))
    chosen = explanation.chosen.metadata.name if explanation.chosen else "none"
    case = f"{operation}, {problems.summary(operation, words)}"
    print_facts([("Arguments", case), ("Target", machine.target.name), ("Chosen", chosen)])
    if explanation.reasons:
        print()
        print_table(("Not chosen", "Why"), explanation.reasons.items(), left=(0, 1))
    if explanation.chosen is None:
        raise ArgumentError("no kernel takes these arguments")


class Listed(NamedTuple):
    """A kernel, and options that describe arguments which it takes."""

    operation: str
    metadata: KernelMetadata
    words: Words


def catalog(machine: Machine, operations: Iterable[str] = OPERATIONS, words: Words | None = None) -> dict[str, Listed]:
    """The kernels that there are on `machine` for the operations, by name. The first of a name is kept."""
    found: dict[str, Listed] = {}
    for operation in operations:
        template = problems.template_of(operation)
        for layout in (template.options["layout"].default or "", *template.other_layouts):
            given = {**(words or {}), "layout": layout}
            for kernel in candidates(problems.arguments_for(operation, given, machine)).everything:
                if kernel.machine_refusal(machine) is None:
                    shape = {"shape": template.shape_for(kernel.metadata)} if template.shape_for else {}
                    found.setdefault(kernel.metadata.name, Listed(operation, kernel.metadata, given | shape))
    return found


def print_catalog(machine: Machine, operations: Iterable[str] = OPERATIONS) -> None:
    headers = f"Kernels for {machine.target.name}", "Operation", "Tile", "Cluster", "Stages", "Divisibility"
    print_table(headers, map(_cells, catalog(machine, operations).values()), left=(0, 1))


def _cells(listed: Listed) -> list[str]:
    metadata, design = listed.metadata, listed.metadata.design
    divisibility = max((x.divisibility for x in metadata.operands.values()), default=1)
    tile = " x ".join(map(str, design.tile))
    return [metadata.name, listed.operation, tile, *map(str, (design.cluster, design.stages, divisibility))]
