"""`tilewright kernels`."""

from typing import Annotated

from typer import Argument

from tilewright.base.errors import ArgumentError
from tilewright.catalog.selection import explain
from tilewright.cli.machines import Arch, machine_for
from tilewright.cli.our_kernels import print_catalog
from tilewright.cli.output import print_facts, print_table
from tilewright.cli.problems import OPERATIONS, Problem, require_operation, with_options

_OPERATION = f"One of {', '.join(OPERATIONS)}. By default all are listed, and options describe a gemm."


@with_options
def kernels(
    operation: Annotated[str | None, Argument(help=_OPERATION, show_default=False)] = None,
    arch: Arch = None,
    *,
    problem: Problem,
) -> None:
    """List the catalog, or explain its choice for some arguments."""
    machine = machine_for(arch)
    if not problem.flags:
        print_catalog(machine, OPERATIONS if operation is None else [require_operation(operation)])
        return
    operation = "gemm" if operation is None else operation
    explanation = explain(problem.arguments(operation, machine))
    chosen = explanation.chosen.metadata.name if explanation.chosen else "none"
    case = f"{operation}, {problem.completed(operation)}"
    print_facts([("Arguments", case), ("Target", machine.target.name), ("Chosen", chosen)])
    if explanation.reasons:
        print()
        print_table(("Not chosen", "Why"), explanation.reasons.items(), left=(0, 1))
    if explanation.chosen is None:
        raise ArgumentError("no kernel takes these arguments")
