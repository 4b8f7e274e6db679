"""The JSON file of a run. Its fields are those of the classes in `results.py`: to rename one changes the format."""

import json
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from tilewright.base.documents import DocumentError, parsed, validated
from tilewright.base.errors import Error
from tilewright.bench.results import OURS, Outcome, Row, Run

FORMAT, VERSION = "tilewright bench", 1

_Positive = Annotated[float, Meta(ge=1e-9, le=1e18)]  # the bounds keep any ratio of two figures from overflowing


class RecordError(Error, ValueError):
    """A file of results is damaged, too new, or something else."""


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
        raise RecordError(f"{name} {error}") from None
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
