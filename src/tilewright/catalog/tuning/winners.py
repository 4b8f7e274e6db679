"""The winners that this process knows, their place in a ranking, and the tuning of a class that has none."""

import contextlib
import itertools
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from tilewright import driver
from tilewright.base.bounded import Choices, forget_choices
from tilewright.base.errors import Error, warn
from tilewright.base.options import options
from tilewright.catalog.arguments.base import Arguments
from tilewright.catalog.kernel import Kernel
from tilewright.catalog.machine import Machine
from tilewright.catalog.tuning import file
from tilewright.catalog.tuning.file import TuningFileError, Winner
from tilewright.catalog.tuning.keys import class_key, device_key
from tilewright.driver import api
from tilewright.driver.graph import capture_id
from tilewright.runtime.call import Call
from tilewright.runtime.simulation import SIMULATED

open_blocks: list[int] = []  # It has the thread of each open `autotune` block.

_unsaved: dict[tuple[Path, str], dict[str, Winner]] = {}
CANDIDATES = 6
MARGIN = 1.02  # A smaller lead over the cost model's choice may be noise.

_in_trial: ContextVar[bool] = ContextVar("in_trial", default=False)


@contextlib.contextmanager
def autotune() -> Iterator[None]:
    """Within the block, in every thread, the first call of each class times its best kernels and keeps a winner.

    `options.autotune` does the same for the whole process.
    """
    open_blocks.append(thread := threading.get_ident())
    try:
        forget_choices()  # Otherwise a call that has run already would keep its plan.
        yield
    finally:
        open_blocks.remove(thread)


class Winners:
    """The winners of one machine, under the options as they are. `by_class` is empty where nothing has been tuned."""

    def __init__(self, machine: Machine) -> None:
        self.usable = options.use_tuning and machine.device is not None and machine.device.kind != SIMULATED
        self.by_class: dict[str, Winner] = {}
        self.given_up: set[str] = set()
        self.always_tunes, self.invariant, self._tf32 = options.autotune, options.batch_invariant, options.allow_tf32
        if self.usable:
            self.path, self.device = options.tuning_file, device_key(machine)
            try:
                self.refresh()
            except TuningFileError as error:
                self.by_class = dict(_unsaved.get((self.path, self.device), {}))
                warn(str(error))

    def refresh(self) -> None:
        """Takes in what other processes have added."""
        self.by_class = file.read(self.path, self.device) | _unsaved.get((self.path, self.device), {})

    def key(self, args: Arguments) -> str:
        return class_key(args, self._tf32, self.invariant)

    def keep_unsaved(self, key: str, winner: Winner) -> None:
        """Keeps a winner that the file could not take, for the life of the process."""
        self.by_class[key] = _unsaved.setdefault((self.path, self.device), {})[key] = winner

    def may_win(self, kernel: Kernel[Any]) -> bool:
        """Winners differ with M, so batch invariance needs kernels that are known to sum alike."""
        return not (self.invariant and kernel.varies_with_batch_size)

    def position(self, key: str, ranking: list[Kernel[Any]]) -> int | None:
        """Where the class's winner is in `ranking`. None if it has none, or the kernel is gone."""
        if (winner := self.by_class.get(key)) is not None:
            for position, kernel in enumerate(ranking):
                if kernel.metadata.name == winner.kernel and self.may_win(kernel):
                    return position
        return None

    def reordered(self, args: Arguments, ranking: list[Kernel[Any]]) -> list[Kernel[Any]]:
        """The winner goes first, except that it does not pass a kernel which claims precedence and was not timed."""
        if not (position := self.position(key := self.key(args), ranking)):
            return ranking
        timed = self.by_class[key].microseconds
        before: list[Kernel[Any]] = []
        passed: list[Kernel[Any]] = []
        for kernel in ranking[:position]:
            claims = kernel.metadata.name not in timed and (kernel.metadata.vendor or not kernel.cost(args))
            (before if claims else passed).append(kernel)
        return [*before, ranking[position], *passed, *ranking[position + 1 :]]


_winners: Choices[Machine, Winners] = Choices(256)


def winners_on(machine: Machine) -> Winners:
    """The file is read at the first tunable call, and again only once an option or the catalog has changed."""
    if (found := _winners.get(machine)) is None:
        found = _winners[machine] = Winners(machine)
    return found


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
        tune_class(winners, args, ranking, must_save=False)
    except TuningError as error:
        winners.given_up.add(key)
        warn(str(error))
    return True


def tune_class(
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
