"""The text of what `tilewright bench` measures."""

from collections.abc import Sequence

from tilewright.bench.results import Row, Target
from tilewright.cli.output import duration, print_table, rate, size


def print_rows(rows: Sequence[Row], means: dict[str, float], target: Target | None) -> None:
    """Prints a suite's table."""
    lines = [_cells(row) for row in rows]
    if means:
        lines.append({("Case", ""): "geometric mean"} | {("Speed", peer): f"{x:.3f}x" for peer, x in means.items()})
    if target:
        lines[-1]["Target", ""] = _verdict(target)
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
        cells["Memory", ""] = ", ".join(map(size, row.extra_memory))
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
        cells["Served", ""] = f"{row.calls.served} of {sum(row.calls)}"
    if row.target is not None:
        cells["Target", ""] = _verdict(row.target)
    return cells


def _verdict(target: Target) -> str:
    return f"{target.goal}: {'met' if target.met else 'missed'}"
