"""`tilewright kernels`."""

from typing import Annotated

from typer import Argument

from tilewright.base.errors import ArgumentError
from tilewright.catalog.selection import explain
from tilewright.cli.machines import Arch, machine_for
from tilewright.cli.our_kernels import print_catalog
from tilewright.cli.output import print_facts, print_table
from tilewright.cli.problems import DEFAULT_OPERATION, OPERATIONS, Words, arguments_for, summary, with_options

_OPERATION = f"One of {', '.join(OPERATIONS)}. By default all are listed, and options describe a {DEFAULT_OPERATION}."


@with_options()
def kernels(
    operation: Annotated[str | None, Argument(help=_OPERATION, show_default=False)] = None,
    arch: Arch = None,
    *,
    words: Words,
) -> None:
    """List the catalog, or explain its choice for some arguments."""
    machine = machine_for(arch)
    if not words:
        print_catalog(machine, OPERATIONS if operation is None else [operation])
        return
    operation = DEFAULT_OPERATION if operation is None else operation
    explanation = explain(arguments_for(operation, words, machine))
    chosen = explanation.chosen.metadata.name if explanation.chosen else "none"
    case = f"{operation}, {summary(operation, words)}"
    print_facts([("Arguments", case), ("Target", machine.target.name), ("Chosen", chosen)])
    if explanation.reasons:
        print()
        print_table(("Not chosen", "Why"), explanation.reasons.items(), left=(0, 1))
    if explanation.chosen is None:
        raise ArgumentError("no kernel takes these arguments")
