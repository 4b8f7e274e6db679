"""What `optimize_` did."""

import collections
import dataclasses
import re


@dataclasses.dataclass(frozen=True)
class Report:
    """Printing it gives a line for each group of modules whose names differ only in their numbers.

    Attributes:
        replaced: For the name of each module that runs as a fused block, what kind of block that is.
        skipped: For the name of each other module that has parameters, or a part of a block that stays, the reason.
    """

    replaced: dict[str, str] = dataclasses.field(default_factory=dict)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        return "\n".join([*_section("Replaced", self.replaced), *_section("Skipped", self.skipped)])


def _section(title: str, entries: dict[str, str]) -> list[str]:
    groups = collections.defaultdict(list)
    for name, text in entries.items():
        groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", name), text].append(name)
    lines = [
        f"  {names[0] or 'the model'}: {text}" if len(names) == 1 else f"  {pattern} ({len(names)}): {text}"
        for (pattern, text), names in groups.items()
    ]
    return [f"{title}:", *lines] if lines else [f"{title}: nothing"]
