"""The winners that this process knows, and their place in a ranking."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tilewright.base.bounded import Choices, forget_choices
from tilewright.base.errors import warn
from tilewright.base.options import options
from tilewright.catalog.arguments.base import Arguments
from tilewright.catalog.kernel import Kernel
from tilewright.catalog.machine import Machine
from tilewright.catalog.tuning import file
from tilewright.catalog.tuning.file import TuningFileError, Winner
from tilewright.catalog.tuning.keys import class_key, device_key
from tilewright.runtime.simulation import SIMULATED

open_blocks: list[int] = []  # It has the thread of each open `autotune` block.

_unsaved: dict[tuple[Path, str], dict[str, Winner]] = {}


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
