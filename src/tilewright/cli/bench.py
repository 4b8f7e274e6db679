"""`tilewright bench`, and the text of what it measures."""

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
from tilewright.bench.conditions import conditions
from tilewright.bench.libraries import best_library
from tilewright.bench.results import Outcome, Row, Run, Target, decoded, encoded, inert
from tilewright.bench.suites import SUITES, Suite, matching, narrowed, suite_of, suites_named
from tilewright.cli.files import NewFile, read_small
from tilewright.cli.output import duration, print_table, rate, refuse, size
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
        whole = decoded(read_small(saved), str(saved))
        produce = functools.partial(_shown, _part(whole, suites or (), case or ()))
    kind = "" if plot is None else plotting.format_of(plot)
    if json and plot and os.path.realpath(json) == os.path.realpath(plot):
        raise ArgumentError(f"--json and --plot both name {plot}")
    with contextlib.ExitStack() as stack:
        json_file, plot_file = (stack.enter_context(NewFile(path)) if path else None for path in (json, plot))
        run = produce(lambda run: json_file.write(encoded(run)) if json_file else None)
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
        _print_introduction(run)
        for position, suite in enumerate(suites, 1):
            _print_heading(suite.name, suite.summary)
            show = functools.partial(_show_progress, f"[{position}/{len(suites)}] {suite.name}")
            try:
                run.suites[suite.name] = suite.outcome(library, show)
            finally:
                if sys.stderr.isatty():
                    print("\r\033[K", end="", file=sys.stderr, flush=True)
            save(run := replace(run, complete=position == len(suites) and not run.failures))
            _print_outcome(run.suites[suite.name])
    return run


def _shown(run: Run, save: Callable[[Run], object]) -> Run:
    save(run)
    _print_introduction(run)
    for name, outcome in run.suites.items():
        _print_heading(name, outcome.summary)
        _print_outcome(outcome)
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
    text, stays = (_one_line(case), True) if isinstance(case, Row) else (case, False)
    start, end = ("\r\033[K", "\n" if stays else "") if sys.stderr.isatty() else ("", "\n")
    print(f"{start}{suite}: {inert(text)}", end=end, file=sys.stderr, flush=True)


def _print_introduction(run: Run) -> None:
    """Prints the machine, and how to read the tables."""
    gpu, dtype, peer = run.machine.gpu, run.method.get("dtype"), run.method.get("peer")
    where = gpu.name if gpu else f"No GPU: small cases on the host ({run.machine.processor})"
    print(inert(", ".join(filter(None, (where, dtype, peer and f"beside {peer}")))) + ".")
    print("Speed is the peer's time over Tilewright's. Error is Tilewright's against float64, over the peer's.")
    if gpu:
        print("Memory is what a call takes beyond its output, by PyTorch's count and by the driver's.")


def _print_heading(suite: str, summary: str) -> None:
    print(f"\n{inert(suite)}: {inert(summary)}", flush=True)


def _print_outcome(outcome: Outcome) -> None:
    """Prints a suite's table, and why it is short."""
    if outcome.rows:
        _print_rows(outcome)
    if outcome.failure is not None:
        print(f"Stopped: {inert(outcome.failure)}", flush=True)
    elif not outcome.rows:
        print(f"Skipped: {inert(outcome.skipped or 'the peer has none of these cases')}", flush=True)


def _print_rows(outcome: Outcome) -> None:
    lines = [_cells(row) for row in outcome.rows]
    if means := outcome.geometric_mean_speedups:
        lines.append({("Case", ""): "geometric mean"} | {("Speed", peer): f"{x:.3f}x" for peer, x in means.items()})
        if outcome.target:
            lines[-1]["Target", ""] = _verdict(outcome.target)
    columns = list(dict.fromkeys(column for line in lines for column in line))
    contestants = {name for row in outcome.rows for name in row.microseconds}
    columns.sort(key=lambda column: (column[0] == "Target", column[0] != "Case" and column[1] not in contestants))
    headers = [header for header, _ in columns]
    left = [position for position, header in enumerate(headers) if header in ("Case", "Kernel", "Target")]
    print_table(headers, ([line.get(column, "") for column in columns] for line in lines), left)


def _one_line(row: Row) -> str:
    """A finished case, with each figure after its header."""
    return "; ".join(text if header == "Case" else f"{header} {text}" for (header, _), text in _cells(row).items())


def _cells(row: Row) -> dict[tuple[str, str], str]:
    """The row's text, by its column's header and contestant."""
    cells = {("Case", ""): row.case}
    for name, microseconds in row.microseconds.items():
        cells[name, name] = duration(microseconds)
        if name in row.speedups:
            cells["Speed", name] = f"{row.speedups[name]:.3f}x"
    if row.flops_per_second is not None:
        cells["Rate", ""] = rate(row.flops_per_second, "FLOP")
    if row.bytes_per_second is not None:
        cells["Rate", ""] = rate(row.bytes_per_second, "B")
    if row.errors is not None:
        cells["Error", ""] = f"{row.errors.ours / row.errors.peer:.2f}x" if row.errors.peer else "exact"
    if row.extra_memory is not None:
        cells["Memory", ""] = f"{size(row.extra_memory.pytorch)}, {size(row.extra_memory.driver)}"
    if row.kernel is not None:
        cells["Kernel", ""] = row.kernel
    if row.distance is not None:
        cells["Distance", ""] = f"{row.distance:.1e}"
    if row.losses is not None:
        cells["Loss", ""] = f"{row.losses.first:.3f} to {row.losses.last:.3f}, within {row.losses.gap:.1e}"
    if row.peak_memory is not None:
        cells["Peak", ""] = f"{row.peak_memory:.3f}x"
    for name, nbytes in (row.peak_bytes or {}).items():
        cells[f"Peak, {name}", ""] = size(nbytes)
    if row.share is not None:
        cells["Share", ""] = f"{row.share.ours:.1%}"
    if row.calls is not None:
        cells["Served", ""] = f"{row.calls.served} of {row.calls.served + row.calls.declined}"
    if row.target is not None:
        cells["Target", ""] = _verdict(row.target)
    return cells


def _verdict(target: Target) -> str:
    return f"{target.goal}: {'met' if target.met else 'missed'}"
