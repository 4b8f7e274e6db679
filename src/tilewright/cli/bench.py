"""`tilewright bench`."""

import contextlib
import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import tilewright
from tilewright.base.errors import ArgumentError, Error, SetupError
from tilewright.base.options import overridden
from tilewright.bench.accuracy import WrongResultError
from tilewright.bench.conditions import conditions
from tilewright.bench.libraries import Library, best_library
from tilewright.bench.record import Record
from tilewright.bench.results import Row, Target, geometric_means
from tilewright.bench.suites import SUITES, Suite, narrowed, suite_of, suites_named
from tilewright.cli.bench_rows import one_line, print_rows
from tilewright.cli.shapes import names_products, products_named

_SUITES = f"Products as MxNxK, CSV files of them, or any of the suites {', '.join(SUITES)}. By default every suite."


def bench(
    suites: Annotated[
        list[str] | None,
        typer.Argument(help=_SUITES, show_default=False),
    ] = None,
    case: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TEXT", help="Only the cases with this in their name. May be repeated.", show_default=False
        ),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="NAME", help="Of your shapes. By default bfloat16, or float32 on the host.")
    ] = None,
    layout: Annotated[
        str | None, typer.Option(metavar="LETTERS", help="Of your shapes: nn, nt, tn or tt. By default nt.")
    ] = None,
    tuned: Annotated[bool, typer.Option("--tuned", help="Use the tuning file, which is otherwise ignored.")] = False,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the results to this new file.")] = None,
) -> None:
    """Check Tilewright against float64, and time it beside its peers."""
    chosen = _chosen(suites or list(SUITES), layout, dtype)
    if case:
        chosen = narrowed(chosen, case)
    if (suites or case) and (lack := next(filter(None, (suite.lack() for suite in chosen)), None)):
        raise SetupError(lack)
    with (
        overridden(use_tuning=tuned, autotune=False),
        contextlib.nullcontext() if json is None else Record(json) as record,
    ):
        library = best_library()
        results = conditions(library, tilewright.__version__)
        results |= {"complete": False, "suites": {}}
        _introduce(library, results["machine"])
        failures = []
        for position, suite in enumerate(chosen, 1):
            outcome = results["suites"][suite.name] = _run(suite, library, f"[{position}/{len(chosen)}]")
            if "failure" in outcome:
                failures.append(f"{suite.name}: {outcome['failure']}")
            results["complete"] = position == len(chosen) and not failures
            if record is not None:
                record.save(results)
    if json is not None:
        print(f"\nWrote {json}")
    if failures:
        raise Error("\n".join(failures))


def _chosen(words: Sequence[str], layout: str | None, dtype: str | None) -> list[Suite]:
    shapes = [word for word in words if word not in SUITES and names_products(word)]
    suites = suites_named([word for word in words if word not in shapes])
    if not shapes and (layout or dtype):
        raise ArgumentError("--dtype and --layout are for shapes of your own; each suite has its own")
    return [*suites, suite_of(products_named(shapes, layout, dtype))] if shapes else suites


def _introduce(library: Library, machine: dict[str, Any]) -> None:
    if library.on_gpu:
        print(f"{machine['gpu']['name']}, {library.dtype}, beside {library.name}.")
    else:
        print(f"No GPU: small {library.dtype} cases on the host ({machine['processor']}), beside {library.name}.")
    print("Speed is the peer's time over Tilewright's. Error is Tilewright's against float64, over the peer's.")
    if library.on_gpu:
        print("Memory is what a call takes beyond its output, by PyTorch's count and by the driver's.")


def _run(suite: Suite, library: Library, position: str) -> dict[str, Any]:
    """Measures and prints a suite. A wrong result or a lack of memory ends the suite, but not the run."""
    rows: list[Row] = []
    outcome: dict[str, Any] = {"summary": suite.summary}
    print(f"\n{suite.name}: {suite.summary}", flush=True)
    if lack := suite.lack():
        print(f"Skipped: {lack}", flush=True)
        return outcome | {"skipped": lack, "rows": [], "geometric_mean_speedups": {}}
    try:
        for row in suite.measure(library, functools.partial(_show_progress, f"{position} {suite.name}")):
            rows.append(row)
            _show_progress(f"{position} {suite.name}", one_line(row), stays=True)
    except WrongResultError as error:
        outcome["failure"] = str(error)
    except library.out_of_memory:
        outcome["failure"] = "the device has too little free memory for the inputs and their float64 check"
    finally:
        if sys.stderr.isatty():
            print("\r\033[K", end="", file=sys.stderr, flush=True)
    means = geometric_means(rows) if suite.averaged and "failure" not in outcome else {}
    target = Target.of_mean(means, suite.least) if means and suite.least and library.on_gpu else None
    if target:
        outcome["target"] = target._asdict()
    if rows:
        print_rows(rows, means, target)
    if "failure" in outcome:
        print(f"Stopped: {outcome['failure']}", flush=True)
    return outcome | {"rows": [row.as_json() for row in rows], "geometric_mean_speedups": means}


def _show_progress(suite: str, case: str, stays: bool = False) -> None:
    # No animation: its thread would disturb the host's timings.
    start, end = ("\r\033[K", "\n" * stays) if sys.stderr.isatty() else ("", "\n")
    print(f"{start}{suite}: {case}", end=end, file=sys.stderr, flush=True)
