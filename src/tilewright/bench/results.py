"""What a suite measures, and the JSON file of a run. To rename a field of these classes changes that file's format."""

import json
import statistics
from collections.abc import Callable, Container, Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from tilewright.base.documents import DocumentError, parsed, validated
from tilewright.base.errors import ArgumentError
from tilewright.bench.accuracy import Errors

OURS, EAGER = "Tilewright", "eager"

Progress = Callable[[str], None]
Integer = Annotated[int, Meta(ge=-(10**18), le=10**18)]
FORMAT, VERSION = "tilewright bench", 1

_Positive = Annotated[float, Meta(ge=1e-9, le=1e18)]  # the bounds keep any ratio of two figures from overflowing


class Memory(Struct, frozen=True):
    """Device bytes that a call takes beyond its output, by PyTorch's peak allocation and the driver's free memory."""

    pytorch: Integer
    driver: Integer


class Calls(Struct, frozen=True):
    """How many calls the takeover served and declined."""

    served: Integer
    declined: Integer

    @classmethod
    def of(cls, report: Any) -> "Calls":
        return cls(sum(report.served.values()), sum(sum(reasons.values()) for reasons in report.declined.values()))


class Losses(Struct, frozen=True):
    """The peer's first and last loss in a training run, and the furthest that Tilewright's was from the peer's."""

    first: float
    last: float
    gap: float


class Share(Struct, frozen=True):
    """The part of the device's time that is in Tilewright's kernels, and the parts of the longest other kernels."""

    ours: float
    others: dict[str, float]


class Target(Struct, frozen=True):
    """What a case should reach, and whether this run did."""

    goal: str
    met: bool

    @classmethod
    def of_speed(cls, microseconds: dict[str, float], peer: str, least: float) -> "Target":
        return cls(f"{least:.2f}x {peer}", microseconds[peer] / microseconds[OURS] >= least)

    @classmethod
    def of_time(cls, microseconds: dict[str, float], limit: float) -> "Target":
        return cls(f"under {limit / 1e3:g} ms", microseconds[OURS] < limit)

    @classmethod
    def of_mean(cls, means: dict[str, float], least: float) -> "Target":
        peer = next(iter(means))
        return cls(f"{least:.2f}x {peer}", means[peer] >= least)

    def __and__(self, other: "Target") -> "Target":
        return Target(f"{self.goal}, {other.goal}", self.met and other.met)


class Row(Struct, frozen=True):
    """One case. `microseconds` has each contestant's time per call. The rates are Tilewright's.

    For a model, `distance` is that of its results from the first peer's. `peak_memory` is its peak over that peer's,
    and `peak_bytes` has each contestant's own.
    """

    case: str
    microseconds: dict[str, float]
    errors: Errors | None = None
    flops_per_second: float | None = None
    bytes_per_second: float | None = None
    extra_memory: Memory | None = None
    kernel: str | None = None
    target: Target | None = None
    calls: Calls | None = None
    distance: float | None = None
    peak_memory: float | None = None
    share: Share | None = None
    losses: Losses | None = None
    peak_bytes: dict[str, Integer] | None = None

    @property
    def speedups(self) -> dict[str, float]:
        """Each peer's time over ours."""
        return {name: time / self.microseconds[OURS] for name, time in self.microseconds.items() if name != OURS}

    def rated(self, flops: int, nbytes: int | None = None) -> "Row":
        """Adds the rate of a call's arithmetic or, if reading `nbytes` sets its pace, of that."""
        field, amount = ("flops_per_second", flops) if nbytes is None else ("bytes_per_second", nbytes)
        return structs.replace(self, **{field: amount / self.microseconds[OURS] * 1e6})

    def aiming_at(self, least: float | None) -> "Row":
        """Adds the target of `least` times the first peer's speed, if there is one."""
        if least is None:
            return self
        return structs.replace(self, target=Target.of_speed(self.microseconds, next(iter(self.speedups)), least))


class Outcome(Struct, frozen=True):
    """A suite's rows. `target` is that of their mean, and `failure` says what cut them short."""

    summary: str
    rows: list[Row]
    geometric_mean_speedups: dict[str, float] = {}
    target: Target | None = None
    failure: str | None = None
    skipped: str | None = None

    def only(self, cases: Container[str]) -> "Outcome":
        """Keeps only these cases, and drops the mean unless they are all of them."""
        rows = [row for row in self.rows if row.case in cases]
        return self if len(rows) == len(self.rows) else Outcome(self.summary, rows, failure=self.failure)


class Gpu(Struct, frozen=True):
    name: str
    compute_capability: list[int] | None = None
    multiprocessors: Integer | None = None
    l2_bytes: Integer | None = None
    memory_bytes: Integer | None = None


class Machine(Struct, frozen=True):
    processor: str
    gpu: Gpu | None = None
    system: str | None = None


class Run(Struct, frozen=True):
    """The results of `tilewright bench`. It is `complete` once every suite that was asked for has passed."""

    machine: Machine
    suites: dict[str, Outcome]
    date: str = ""
    versions: dict[str, str] = {}
    method: dict[str, str] = {}
    complete: bool = True

    @property
    def failures(self) -> list[str]:
        return [f"{name}: {outcome.failure}" for name, outcome in self.suites.items() if outcome.failure is not None]


def geometric_means(rows: Sequence[Row]) -> dict[str, float]:
    """Returns the mean speed-up over each peer that ran in every row. A lone row has no mean."""
    if len(rows) < 2:
        return {}
    peers = [peer for peer in rows[0].speedups if all(peer in row.speedups for row in rows)]
    return {peer: statistics.geometric_mean(row.speedups[peer] for row in rows) for peer in peers}


def encoded(run: Run) -> bytes:
    """Returns the file's contents."""
    document = {"format": FORMAT, "version": VERSION} | _fields(run)
    return json.dumps(document, indent=2, default=_fields).encode() + b"\n"


def decoded(data: bytes, name: str) -> Run:
    """Returns the run in the file that messages call `name`. Fields that this version does not know are ignored."""
    try:
        document = parsed(data, VERSION, FORMAT)
        # msgspec's errors name no key of a dict, so each suite is checked under its own name.
        for suite, outcome in validated(document.get("suites"), dict, "$.suites").items():
            _check_figures(validated(outcome, Outcome, where := f"$.suites.{suite}"), where)
        run: Run = validated(document, Run)
    except DocumentError as error:
        raise ArgumentError(f"{name} {error}") from None
    return run


def _fields(value: Struct) -> dict[str, Any]:
    fields = {key: x for key, x in structs.asdict(value).items() if x is not None or key == "gpu"}
    return fields | {"speedups": value.speedups} if isinstance(value, Row) else fields


def _check_figures(outcome: Outcome, where: str) -> None:
    figures = {"geometric_mean_speedups": outcome.geometric_mean_speedups}
    for position, row in enumerate(outcome.rows):
        if OURS not in row.microseconds:
            raise DocumentError(f"is damaged: there is no time for {OURS} at `{where}.rows[{position}].microseconds`")
        if len(row.microseconds) > 1:  # a time with no peer may be a difference, and below zero
            figures[f"rows[{position}].microseconds"] = row.microseconds
    for field, by_peer in figures.items():
        for peer, figure in by_peer.items():
            validated(figure, _Positive, f"{where}.{field}.{peer}")


def inert(text: str) -> str:
    """Escapes each character of a user's file that a terminal would obey, or that XML cannot hold."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)
