"""The suite of what the takeover adds to the host's time for a call."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from tilewright.bench import host_cost, timing
from tilewright.bench.accuracy import WrongResultError
from tilewright.bench.models import taken_over
from tilewright.bench.results import OURS, Calls, Progress, Row, Target

SERVED_COST, DECLINED_COST = 1.4, 1.7  # these are multiples of PyTorch's time


def takeover(library: Any, progress: Progress) -> Iterator[Row]:
    size = 128 if library.on_gpu else 16

    def real() -> Any:
        return library.normal(size, size)

    def imaginary() -> Any:
        return real().float() * 1j

    for how, make, force, served in (
        ("with force=True", real, True, True),
        ("of complex numbers", imaginary, False, False),
        ("by default", real, False, None),
    ):
        progress(how)
        library.seed(how)
        yield _row(library, f"torch.add {how}", [(make(), make()) for _ in range(host_cost.BURST)], force, served)


def _row(library: Any, case: str, sets: timing.InputSets, force: bool, served: bool | None) -> Row:
    """`served` is what must become of the calls. If it is None, they need only all fare alike."""
    add, use = library.torch.add, functools.partial(taken_over, library, force)
    with use() as report:
        results = [add(*inputs) for inputs in sets]
    if not all(library.torch.equal(result, add(*inputs)) for result, inputs in zip(results, sets, strict=True)):
        raise WrongResultError(f"{case}: the result is wrong; it differs from PyTorch's")
    served = bool(Calls.of(report).served) if served is None else served
    expected = Calls(len(sets), 0) if served else Calls(0, len(sets))
    burst = host_cost.burst(library, add, sets)

    def ours() -> float:
        with use() as report:
            microseconds = _settled(burst)
        total = Calls.of(report)
        if (calls := Calls(total.served // 2, total.declined // 2)) != expected:
            raise WrongResultError(f"{case}: a burst should count as {expected}, and the report has {calls}")
        return microseconds

    microseconds = timing.medians({OURS: ours, library.name: functools.partial(_settled, burst)}, host_cost.BURSTS)
    cost = SERVED_COST if served else DECLINED_COST
    target = Target(f"{cost} times {library.name}'s time", microseconds[OURS] <= cost * microseconds[library.name])
    case = f"{case}, {'served' if served else 'declined'}"
    return Row(case, microseconds, target=target if library.on_gpu else None, calls=expected)


def _settled(burst: Callable[[], float]) -> float:
    """Returns the second of two bursts, since turning the takeover on or off leaves the first one cold."""
    burst()
    return burst()
