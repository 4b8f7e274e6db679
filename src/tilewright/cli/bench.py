"""`tilewright bench`."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

from msgspec.structs import replace
from typer import Argument, Option

from tilewright.base.errors import ArgumentError, Error, SetupError
from tilewright.base.options import overridden
from tilewright.bench import plot as plotting
from tilewright.bench import record
from tilewright.bench.conditions import conditions
from tilewright.bench.libraries import best_library
from tilewright.bench.results import Row, Run
from tilewright.bench.suites import SUITES, Suite, matching, narrowed, suite_of, suites_named
from tilewright.bench.text import inert
from tilewright.cli.bench_text import one_line, print_heading, print_introduction, print_outcome
from tilewright.cli.files import NewFile, read_small
from tilewright.cli.output import refuse
from tilewright.cli.shapes import matmuls_named, names_matmuls

_SUITES = f"Matmuls as MxNxK, CSV files of them, or any of the suites {', '.join(SUITES)}. By default every suite."
_CASE = "Only the cases with this in their name. May be repeated."
_DTYPE = "Of your shapes. By default bfloat16, or float32 on the host."
_LAYOUT = "Of your shapes: nn, nt, tn or tt. By default nt."
_PLOT = "Also draw the speeds in this new .png, .svg or .pdf file. It needs matplotlib."
_FROM = "Measure nothing, and show the results that --json wrote to this file."


def bench(
    suites: Annotated[list[str] | None, Argument(help=_SUITES, show_default=False)] = None,
    case: Annotated[list[str] | None, Option(metavar="TEXT", help=_CASE, show_default=False)] = None,
    dtype: Annotated[str | None, Option(metavar="NAME", help=_DTYPE)] = None,
    layout: Annotated[str | None, Option(metavar="LETTERS", help=_LAYOUT)] = None,
    tuned: Annotated[bool, Option("--tuned", help="Use the tuning file, which is otherwise ignored.")] = False,
    json: Annotated[Path | None, Option(metavar="FILE", help="Also write the results to this new file.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help=_PLOT)] = None,
    saved: Annotated[Path | None, Option("--from", metavar="FILE", help=_FROM)] = None,
) -> None:
    """Check Tilewright against float64, and time it beside its peers."""
    if saved is None:
        produce = functools.partial(_measured, _chosen(suites or (), case or (), layout, dtype), tuned)
    else:
        flags = {"--dtype": dtype is not None, "--layout": layout is not None, "--tuned": tuned}
        given = [flag for flag, is_given in flags.items() if is_given]
        refuse(given, "is for a new run, and --from measures nothing")
        whole = record.decoded(read_small(saved), str(saved))
        produce = functools.partial(_shown, _part(whole, suites or (), case or ()))
    kind = "" if plot is None else plotting.format_of(plot)
    if json and plot and os.path.realpath(json) == os.path.realpath(plot):
        raise ArgumentError(f"--json and --plot both name {plot}")
    with contextlib.ExitStack() as stack:
        json_file, plot_file = (stack.enter_context(NewFile(path)) if path else None for path in (json, plot))
        run = produce(lambda run: json_file.write(record.encoded(run)) if json_file else None)
        if json_file:
            print(f"\nWrote {inert(str(json))}")
        failures = [] if saved else run.failures
        if plot_file and (not failures or any(outcome.rows for outcome in run.suites.values())):
            plot_file.write(plotting.picture(run, kind))
            print(f"\nWrote {inert(str(plot))}")
    if failures:
        raise Error("\n".join(failures))


def _chosen(words: Sequence[str], cases: Sequence[str], layout: str | None, dtype: str | None) -> list[Suite]:
    shapes = [word for word in words if word not in SUITES and names_matmuls(word)]
    suites = suites_named([word for word in words if word not in shapes] if words else list(SUITES))
    if shapes:
        suites.append(suite_of(matmuls_named(shapes, layout, dtype)))
    elif layout is not None or dtype is not None:
        raise ArgumentError("--dtype and --layout are for shapes of your own; each suite has its own")
    if cases:
        suites = narrowed(suites, cases)
    if (words or cases) and (lack := next(filter(None, (suite.lack() for suite in suites)), None)):
        raise SetupError(lack)
    return suites


def _measured(suites: Sequence[Suite], tuned: bool, save: Callable[[Run], object]) -> Run:
    """Measures and prints the suites, and saves the run after each."""
    with overridden(use_tuning=tuned, autotune=False):
        run = conditions(library := best_library())
        print_introduction(run)
        for position, suite in enumerate(suites, 1):
            print_heading(suite.name, suite.summary)
            show = functools.partial(_show_progress, f"[{position}/{len(suites)}] {suite.name}")
            try:
                run.suites[suite.name] = suite.outcome(library, show)
            finally:
                if sys.stderr.isatty():
                    print("\r\033[K", end="", file=sys.stderr, flush=True)
            save(run := replace(run, complete=position == len(suites) and not run.failures))
            print_outcome(run.suites[suite.name])
    return run


def _shown(run: Run, save: Callable[[Run], object]) -> Run:
    save(run)
    print_introduction(run)
    for name, outcome in run.suites.items():
        print_heading(name, outcome.summary)
        print_outcome(outcome)
    return run


def _part(run: Run, names: Sequence[str], words: Sequence[str]) -> Run:
    """These suites of a saved run, with only the cases that have one of `words` in their names."""
    for name in names:
        if name not in run.suites:
            raise ArgumentError(f"the results have no suite {name!r}; they have {', '.join(run.suites) or 'none'}")
    suites = {name: run.suites[name] for name in names or run.suites}
    if words:
        kept = matching([row.case for outcome in suites.values() for row in outcome.rows], words)
        suites = {name: x.only(kept) for name, x in suites.items() if any(row.case in kept for row in x.rows)}
    return replace(run, suites=suites)


def _show_progress(suite: str, case: str | Row) -> None:
    """A case that has begun is overwritten on a terminal. There is no animation, whose thread would disturb timings."""
    text, stays = (one_line(case), True) if isinstance(case, Row) else (case, False)
    start, end = ("\r\033[K", "\n" if stays else "") if sys.stderr.isatty() else ("", "\n")
    print(f"{start}{suite}: {inert(text)}", end=end, file=sys.stderr, flush=True)
