"""What a takeover has served and declined."""

import collections


class Tally:
    """The calls of one overload. `declined` has them by reason."""

    __slots__ = ("declined", "served")

    def __init__(self) -> None:
        self.served = 0
        self.declined: dict[str, int] = collections.defaultdict(int)


class Report:
    """Counts calls for as long as its takeover lasts. It prints as a table."""

    def __init__(self, tallies: dict[str, Tally]) -> None:
        self._tallies = tallies

    @property
    def served(self) -> dict[str, int]:
        """The calls that Tilewright's kernels ran, by overload."""
        return {name: tally.served for name, tally in self._tallies.items() if tally.served}

    @property
    def declined(self) -> dict[str, dict[str, int]]:
        """The calls that went back to PyTorch, by overload and then by reason."""
        return {name: dict(tally.declined) for name, tally in self._tallies.items() if tally.declined}

    def __repr__(self) -> str:
        served, declined = self.served, self.declined
        totals = {name: sum(reasons.values()) for name, reasons in declined.items()}
        rows: list[tuple[object, ...]] = [("Operator", "Served", "Declined", "Reason")]
        for name in sorted(served | totals, key=lambda x: (-served.get(x, 0) - totals.get(x, 0), x)):
            first, *others = sorted(declined.get(name, {"": 0}).items(), key=lambda item: -item[1])
            rows.append((name, served.get(name, 0), first[1], first[0]))
            rows += [("", "", calls, reason) for reason, calls in others]
        rows.append(("Total", sum(served.values()), sum(totals.values()), ""))
        a, b, c = (max(len(str(row[column])) for row in rows) for column in range(3))
        return "\n".join(f"{row[0]:<{a}}  {row[1]:>{b}}  {row[2]:>{c}}  {row[3]}".rstrip() for row in rows)
