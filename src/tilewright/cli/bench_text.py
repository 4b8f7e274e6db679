"""The text of what `tilewright bench` measures."""

from tilewright.bench.results import Outcome, Row, Run, Target
from tilewright.bench.text import inert
from tilewright.cli.output import duration, print_table, rate, size


def print_introduction(run: Run) -> None:
    """Prints the machine, and how to read the tables."""
    gpu, dtype, peer = run.machine.gpu, run.method.get("dtype"), run.method.get("peer")
    where = gpu.name if gpu else f"No GPU: small cases on the host ({run.machine.processor})"
    print(inert(", ".join(filter(None, (where, dtype, peer and f"beside {peer}")))) + ".")
    print("Speed is the peer's time over Tilewright's. Error is Tilewright's against float64, over the peer's.")
    if gpu:
        print("Memory is what a call takes beyond its output, by PyTorch's count and by the driver's.")


def print_heading(suite: str, summary: str) -> None:
    """Prints the line above a suite's table."""
    print(f"\n{inert(suite)}: {inert(summary)}", flush=True)


def print_outcome(outcome: Outcome) -> None:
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
    columns.sort(key=lambda column: column[0] == "Target")
    headers = [header for header, _ in columns]
    left = [position for position, header in enumerate(headers) if header in ("Case", "Kernel", "Target")]
    print_table(headers, ([line.get(column, "") for column in columns] for line in lines), left)


def one_line(row: Row) -> str:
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
    if row.share is not None:
        cells["Share", ""] = f"{row.share.ours:.1%}"
    if row.calls is not None:
        cells["Served", ""] = f"{row.calls.served} of {row.calls.served + row.calls.declined}"
    if row.target is not None:
        cells["Target", ""] = _verdict(row.target)
    return cells


def _verdict(target: Target) -> str:
    return f"{target.goal}: {'met' if target.met else 'missed'}"
