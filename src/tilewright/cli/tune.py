"""`tilewright tune`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tilewright import driver
from tilewright.base.errors import ArgumentError, Error
from tilewright.base.options import options, overridden
from tilewright.catalog.arguments.base import Arguments
from tilewright.catalog.problems import TEMPLATES, sizes
from tilewright.catalog.selection import by_cost
from tilewright.catalog.tuning import file as tuning_file
from tilewright.catalog.tuning.file import Winner
from tilewright.catalog.tuning.winners import CANDIDATES, TuningError, tune_class, winners_on
from tilewright.cli.output import duration, print_facts, print_table
from tilewright.cli.problems import DEFAULT_OPERATION, OPERATIONS, Words, arguments_for, machine_for, with_options
from tilewright.cli.shapes import matmuls_named

_TUNABLE = [name for name in OPERATIONS if TEMPLATES[name].operation.tunable]
_SHAPES = "Shapes as --shape of `kernels` gives them, such as MxNxK, or CSV files with the columns M, N and K."


@with_options(_TUNABLE, skipped=("shape", "dtype"))
def tune(
    shapes: Annotated[list[str], Argument(help=_SHAPES, show_default=False)],
    operation: Annotated[str, Option(metavar="NAME", help=f"One of {', '.join(_TUNABLE)}.")] = DEFAULT_OPERATION,
    dtype: Annotated[
        str | None, Option(metavar="NAME", help="The operands' dtype. By default bfloat16, or float32 on the host.")
    ] = None,
    candidates: Annotated[int, Option(metavar="COUNT", min=1, help="How many kernels to time.")] = CANDIDATES,
    again: Annotated[bool, Option("--again", help="Also time the classes that have a winner.")] = False,
    file: Annotated[Path | None, Option("--file", metavar="FILE", help="A tuning file in place of the usual.")] = None,
    *,
    words: Words,
) -> None:
    """Time the best kernels for some shapes, and keep the winners."""
    if operation not in _TUNABLE:
        raise ArgumentError(f"--operation is {operation!r}; those that can be tuned are {', '.join(_TUNABLE)}")
    on_gpu = driver.device_count() > 0
    cases = _cases(operation, shapes, words, dtype or ("bfloat16" if on_gpu else "float32"))
    with overridden(tuning_file=file or options.tuning_file, use_tuning=True, on_compile="allow"):
        with tuning_file.locked(options.tuning_file):
            pass  # A file that cannot take the winners is refused before anything is timed.
        machine = machine_for(None if on_gpu else "cpu")
        each = []
        for label, given, batch in cases:
            try:
                each.append((label, arguments_for(operation, given, machine, batch)))
            except ArgumentError as error:
                raise ArgumentError(f"{label}: {error}") from None
        winners, rows, failures, done = winners_on(machine), [], [], set()
        print_facts([("Device", winners.device), ("File", str(winners.path))])
        for label, args in each:
            anew = again and winners.key(args) not in done
            try:
                winner = tune_class(winners, args, by_cost(args), again=anew, count=candidates)
            except TuningError as error:
                failures.append(str(error))
            else:
                done.add(winners.key(args))
                rows.append(_cells(label, args, winner))
    if rows:
        print()
        print_table(("Case", "Winner", "Time", "Untuned choice", "Speed"), rows, left=(0, 1, 3))
    if failures:
        raise Error("\n".join(failures))


def _cases(operation: str, shapes: list[str], words: Words, dtype: str) -> list[tuple[str, Words, tuple[int, ...]]]:
    """Returns the label, the options and the batch of each shape."""
    if TEMPLATES[operation].takes_tables:
        return [
            (str(x), {**words, "dtype": x.dtype or dtype, "shape": f"{x.m},{x.n},{x.k}", "layout": x.layout}, x.batch)
            for x in matmuls_named(shapes, words.get("layout"), dtype)
        ]
    labels = {" x ".join(map(str, sizes(shape, "the shape"))): shape for shape in shapes}
    return [(f"{label}, {dtype}", {**words, "dtype": dtype, "shape": shape}, ()) for label, shape in labels.items()]


def _cells(label: str, args: Arguments, winner: Winner) -> list[str]:
    """An entry that was written by hand may have no times."""
    first = next((kernel.metadata.name for kernel in by_cost(args) if kernel.supports(args)), "")
    best, untuned = winner.microseconds.get(winner.kernel), winner.microseconds.get(first)
    speed = f"{untuned / best:.3f}x" if best and untuned else ""
    return [label, winner.kernel, duration(best) if best else "", first, speed]
