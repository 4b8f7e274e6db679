"""`tilewright tune`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tilewright import driver
from tilewright.base.errors import ArgumentError, Error
from tilewright.base.options import options, overridden
from tilewright.bench.matmuls import GemmProblem
from tilewright.catalog.arguments.stand_ins import ImaginedCall, as_stand_in
from tilewright.catalog.machine import Machine
from tilewright.catalog.selection import by_cost
from tilewright.catalog.tuning import file as tuning_file
from tilewright.catalog.tuning import tuner
from tilewright.catalog.tuning.file import Winner
from tilewright.catalog.tuning.winners import winners_on
from tilewright.cli import problems
from tilewright.cli.machines import machine_for
from tilewright.cli.output import duration, print_facts, print_table
from tilewright.cli.problems import Problem
from tilewright.cli.shapes import products_named
from tilewright.kernels.gemm.arguments import GemmArguments


def tune(
    shapes: Annotated[list[str], Argument(help="Products as MxNxK, or CSV files of them.", show_default=False)],
    dtype: Annotated[
        str | None, Option(metavar="NAME", help="The operands' dtype. By default bfloat16, or float32 on the host.")
    ] = None,
    layout: Annotated[str | None, Option(metavar="LETTERS", help="nn, nt, tn or tt. By default nt.")] = None,
    out_dtype: problems.OutDtype = None,
    bias: problems.Bias = False,
    activation: problems.Activation = None,
    function: problems.Function = None,
    candidates: Annotated[int, Option(metavar="COUNT", min=1, help="How many kernels to time.")] = tuner.CANDIDATES,
    again: Annotated[bool, Option("--again", help="Also time the classes that have a winner.")] = False,
    file: Annotated[Path | None, Option("--file", metavar="FILE", help="A tuning file in place of the usual.")] = None,
) -> None:
    """Time the best kernels for some products, and keep the winners."""
    on_gpu = driver.device_count() > 0
    products = products_named(shapes, layout, dtype or ("bfloat16" if on_gpu else "float32"))
    with overridden(tuning_file=file or options.tuning_file, use_tuning=True, on_compile="allow"):
        with tuning_file.locked(options.tuning_file):
            pass  # a file that cannot take the winners is refused before anything is timed
        machine = machine_for(None if on_gpu else "cpu")
        common = Problem(out_dtype=out_dtype, bias=bias, activation=activation, function=function)
        each = {product: _arguments(product, common, machine) for product in products}
        winners, rows, failures, done = winners_on(machine), [], [], set()
        print_facts([("Device", winners.device), ("File", str(winners.path))])
        for product, args in each.items():
            call = ImaginedCall(args.given_values, args.value_names, list(map(as_stand_in, args.given_values)))
            anew = again and winners.key(args) not in done
            try:
                winner = tuner.tune(winners, args, call, by_cost(args), again=anew, count=candidates)
            except tuner.TuningError as error:
                failures.append(str(error))
            else:
                done.add(winners.key(args))
                rows.append(_cells(product, args, winner))
    if rows:
        print()
        print_table(("Case", "Winner", "Time", "Untuned choice", "Speed"), rows, left=(0, 1, 3))
    if failures:
        raise Error("\n".join(failures))


def _arguments(product: GemmProblem, common: Problem, machine: Machine) -> GemmArguments:
    shape = f"{product.m},{product.n},{product.k}"
    problem = common._replace(dtype=product.dtype, shape=shape, layout=product.layout, batch=product.batch or None)
    try:
        arguments = problem.arguments("gemm", machine)
    except ArgumentError as error:
        raise ArgumentError(f"{product}: {error}") from None
    assert isinstance(arguments, GemmArguments)
    return arguments


def _cells(product: GemmProblem, args: GemmArguments, winner: Winner) -> list[str]:
    """An entry that was written by hand may have no times."""
    first = next((kernel.metadata.name for kernel in by_cost(args) if kernel.supports(args)), "")
    best, untuned = winner.microseconds.get(winner.kernel), winner.microseconds.get(first)
    speed = f"{untuned / best:.3f}x" if best and untuned else ""
    return [str(product), winner.kernel, duration(best) if best else "", first, speed]
