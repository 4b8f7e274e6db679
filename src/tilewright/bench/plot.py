"""Draws a run: a bar for each case and peer, from the line where both take the same time."""

import importlib
import io
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.base.errors import ArgumentError, SetupError
from tilewright.bench.results import Outcome, Run, inert

MOST_LINES = 1500
FASTER, LEVEL, SLOWER = "#1f6fb2", "#555555", "#d1410c"

# Without a date or a version, the same results give the same bytes.
_METADATA: dict[str, dict[str, None]] = {
    "png": {"Software": None},
    "svg": dict.fromkeys(("Creator", "Date", "Format", "Type")),
    "pdf": dict.fromkeys(("Creator", "Producer", "CreationDate")),
}
_STYLE = {
    "font.size": 8,
    "font.sans-serif": ["DejaVu Sans"],
    "svg.fonttype": "none",
    "svg.hashsalt": "tilewright",
    "text.parse_math": False,  # a case's name may have dollars
}
_BARS_INCHES, _LINE_INCHES, _BAR_POINTS, _DOTS_PER_INCH = 4.5, 0.17, 8, 120
_LONGEST_NAME, _LONGEST_NOTE = 64, 90


class Line(NamedTuple):
    """A bar, or with no `speed` a suite's heading, whose `note` stands where the bars do."""

    name: str
    note: str
    speed: float | None = None


def format_of(path: Path) -> str:
    """Returns the kind of picture that the name asks for, and refuses what cannot be drawn on this machine."""
    if (kind := path.suffix.lower()[1:]) not in _METADATA:
        raise ArgumentError(f"cannot tell what kind of picture {path} is; end its name in .png, .svg or .pdf")
    try:
        importlib.import_module("matplotlib.figure")
    except ImportError as error:
        raise SetupError(f"a plot needs matplotlib ({error}); run: pip install 'matplotlib>=3.9'") from None
    return kind


def picture(run: Run, kind: str) -> bytes:
    """Returns the contents of a file of that kind. The user's matplotlibrc plays no part."""
    import matplotlib.style

    with matplotlib.style.context(["default", _STYLE]), io.BytesIO() as file:
        figure(run).savefig(file, format=kind, metadata=_METADATA[kind], dpi=_DOTS_PER_INCH, bbox_inches="tight")
        return file.getvalue()


def figure(run: Run) -> Any:
    """Returns a matplotlib figure, whose text lies outside its bounds."""
    from matplotlib.figure import Figure

    if not (lines := [line for name, outcome in run.suites.items() for line in _lines(name, outcome)]):
        raise ArgumentError("there is nothing to plot, because no case was timed beside a peer")
    if len(lines) > MOST_LINES:
        raise ArgumentError(f"the plot would have {len(lines)} lines, and {MOST_LINES} is the most; choose fewer cases")
    drawn = Figure(figsize=(_BARS_INCHES, _LINE_INCHES * (len(lines) + 0.5)))
    axes = drawn.add_axes((0, 0, 1, 1), ylim=(len(lines) - 0.25, -0.75), yticks=[])
    _scale(axes, [line.speed for line in lines if line.speed is not None])
    _bars(axes, lines)
    _labels(axes, lines)
    _title(axes, run)
    return drawn


def _lines(name: str, outcome: Outcome) -> Iterator[Line]:
    cases = [(row.case, row.speedups) for row in outcome.rows] + [("geometric mean", outcome.geometric_mean_speedups)]
    if any(speeds for _, speeds in cases):
        yield Line(name, outcome.summary if outcome.failure is None else f"stopped early: {outcome.failure}")
    for case, speeds in cases:
        for position, (peer, speed) in enumerate(speeds.items()):
            yield Line("" if position else case, f"{speed:.{2 if speed >= 0.1 else 3}f}x {peer}", speed)


def _scale(axes: Any, speeds: Sequence[float]) -> None:
    """Sets a logarithmic scale, so that half the speed is as long a bar as twice the speed."""
    from matplotlib.ticker import MaxNLocator

    low, high = min(*speeds, 0.9), max(*speeds, 1.1)
    span = math.log2(high / low)
    low, high = low / 2 ** (span / 25), high * 2 ** (span / 25)
    if span < 2.5:
        ticks = list(MaxNLocator(7, steps=[1, 2, 2.5, 5, 10]).tick_values(low, high))
    else:
        base = 2 if span < 8 else 10 ** math.ceil(span / 25)
        ticks = [float(base) ** x for x in range(-20, 21)]
    ticks = [tick for tick in ticks if low <= tick <= high]
    axes.set(xscale="log", xlim=(low, high), xlabel="Speed: the peer's time over Tilewright's")
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.tick_params(length=0, labeltop=True)
    axes.spines[:].set_visible(False)
    axes.grid(axis="x", color="#dddddd", linewidth=0.6)
    axes.axvline(1, color="black", linewidth=1, zorder=2.2, gid="parity")


def _color(speed: float) -> str:
    return LEVEL if round(speed, 2) == 1 else FASTER if speed > 1 else SLOWER


def _bars(axes: Any, lines: Sequence[Line]) -> None:
    """Draws one broken line for each color, which keeps an SVG small."""
    for color in (FASTER, LEVEL, SLOWER):
        bars = [(y, line.speed) for y, line in enumerate(lines) if line.speed and _color(line.speed) == color]
        xs, ys = [x for _, speed in bars for x in (1, speed, math.nan)], [y for y, _ in bars for _ in range(3)]
        axes.plot(xs, ys, color=color, linewidth=_BAR_POINTS, solid_capstyle="butt", zorder=2.1, snap=False)


def _labels(axes: Any, lines: Sequence[Line]) -> None:
    beside = {"transform": axes.get_yaxis_transform(), "va": "center"}
    rules = [y - 0.5 for y, line in enumerate(lines) if line.name and line.speed]
    xs, ys = [-0.02, 1.02, math.nan] * len(rules), [y for y in rules for _ in range(3)]
    axes.plot(xs, ys, color="#e4e4e4", linewidth=0.5, transform=beside["transform"], clip_on=False)
    for y, (name, note, speed) in enumerate(lines):
        axes.text(-0.02, y, _short(name, _LONGEST_NAME), ha="right", weight="normal" if speed else "bold", **beside)
        if speed:
            axes.text(1.02, y, _short(note, _LONGEST_NAME), color=_color(speed), **beside)
        else:
            axes.axhspan(y - 0.45, y + 0.45, color="#eeeeee", linewidth=0, zorder=2.3)
            axes.text(0.01, y, _short(note, _LONGEST_NOTE), color=LEVEL, size=7, **beside)


def _title(axes: Any, run: Run) -> None:
    device = run.machine.gpu.name if run.machine.gpu else f"the host ({run.machine.processor})"
    facts = [f"{name} {run.versions[name]}" for name in ("tilewright", "torch") if name in run.versions]
    facts += [run.method.get("dtype", ""), run.date[:10], "" if run.complete else "an incomplete run"]
    above = {"xy": (0.5, 1), "xycoords": "axes fraction", "textcoords": "offset points", "ha": "center"}
    axes.annotate(_short(f"Tilewright on {device}", _LONGEST_NOTE), xytext=(0, 34), size=11, weight="bold", **above)
    axes.annotate(_short(", ".join(filter(None, facts)), _LONGEST_NOTE), xytext=(0, 21), color=LEVEL, **above)


def _short(text: str, most: int) -> str:
    """Cuts text in the middle, because a case's sizes come last."""
    text = inert(text)
    return text if len(text) <= most else f"{text[: most // 2 - 1]}\N{HORIZONTAL ELLIPSIS}{text[-(most // 2) :]}"
