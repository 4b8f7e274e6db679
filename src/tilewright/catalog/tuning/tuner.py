"""Tunes one class of calls: takes the file's lock, holds a trial, shows its progress and keeps the winner."""

import contextlib
import itertools
import sys
from contextvars import ContextVar
from typing import Any

from tilewright import driver
from tilewright.base.errors import Error, warn
from tilewright.catalog.arguments.base import Arguments
from tilewright.catalog.kernel import Kernel
from tilewright.catalog.tuning import file
from tilewright.catalog.tuning.file import TuningFileError, Winner
from tilewright.catalog.tuning.winners import Winners
from tilewright.driver import api
from tilewright.driver.graph import capture_id
from tilewright.runtime.call import Call

CANDIDATES = 6
MARGIN = 1.02  # A smaller lead over the cost model's choice may be noise.

_in_trial: ContextVar[bool] = ContextVar("in_trial", default=False)


class TuningError(Error, RuntimeError):
    """No kernel could be timed."""


def tune_if_new(winners: Winners, args: Arguments, call: Call, ranking: list[Kernel[Any]]) -> bool:
    """Tunes a call's class unless it has a winner. False if that must wait for a later call."""
    key = winners.key(args)
    if winners.position(key, ranking) is not None or key in winners.given_up:
        return True
    if not any(map(winners.may_win, ranking)):  # Batch invariance has left the operation no choice.
        return True
    # A candidate that calls a tunable operator itself would wait for our own lock.
    if _in_trial.get() or not _drained(call):
        return False
    try:
        tune(winners, args, ranking, must_save=False)
    except TuningError as error:
        winners.given_up.add(key)
        warn(str(error))
    return True


def tune(
    winners: Winners,
    args: Arguments,
    ranking: list[Kernel[Any]],
    *,
    must_save: bool = True,
    again: bool = False,
    count: int | None = None,
) -> Winner:
    """The class's winner. Of several processes that lack it, one times the candidates while the others wait."""
    key, winner, count = winners.key(args), None, count or CANDIDATES
    try:
        with file.locked(winners.path):
            winners.refresh()
            if again or winners.position(key, ranking) is None:
                winner = _winner(winners, args, ranking, count)
                file.add(winners.path, winners.device, key, winner)
                winners.by_class[key] = winner
    except TuningFileError as error:
        if must_save:
            raise
        warn(str(error))
        winners.keep_unsaved(key, winner or _winner(winners, args, ranking, count))
    return winners.by_class[key]


def _drained(call: Call) -> bool:
    """Waits for the caller's stream, whose work would disturb the timings. False if it is being captured."""
    if call.place.kind != "cuda":
        return True
    device = driver.Device(call.place.ordinal)
    try:
        if capture_id(device, call.stream) >= 0:
            return False
    except driver.DriverError:  # The default stream cannot be asked while one that it waits for is captured.
        return False
    with api.outside_capture():
        driver.Stream.from_handle(call.stream, device).synchronize()
    return True


def _winner(winners: Winners, args: Arguments, ranking: list[Kernel[Any]], count: int) -> Winner:
    from tilewright.catalog.tuning import trial  # It imports NumPy.

    key = winners.key(args)
    kernels = list(itertools.islice((x for x in ranking if winners.may_win(x) and x.supports(args)), count))
    if not kernels:
        raise TuningError(f"cannot tune {key}: no kernel that may be tuned takes these arguments")
    _show(f"Tuning {key} ")
    token, verdict = _in_trial.set(True), "stopped"
    try:
        microseconds, failures = trial.race(args, kernels, lambda: _show("."))
        faults = failures | {name: "its result is wrong" for name, time in microseconds.items() if time is None}
        if not (times := {name: time for name, time in microseconds.items() if time is not None}):
            raise TuningError(f"cannot tune {key}: {'; '.join(f'{name}: {why}' for name, why in faults.items())}")
        first, fastest = next(iter(times)), min(times, key=times.__getitem__)
        best = fastest if times[first] > MARGIN * times[fastest] else first
        verdict = f"{best}, {times[best]:.1f} us, {times[first] / times[best]:.2f}x the untuned speed"
    except (MemoryError, driver.OutOfMemoryError):
        raise TuningError(f"cannot tune {key}: there is too little free memory for its scratch arrays") from None
    finally:
        _in_trial.reset(token)
        _show(f" {verdict}\n")
    for name, why in faults.items():
        warn(f"the kernel {name} is passed over in tuning {key}: {why}")
    return Winner(best, {name: time and float(f"{time:.5g}") for name, time in microseconds.items()})


def _show(text: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # A daemon may have no standard error.
        sys.stderr.write(text)
        sys.stderr.flush()
