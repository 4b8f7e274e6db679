"""Checks a result, then races it against its peers."""

from collections.abc import Callable, Mapping
from typing import Any

from tilewright import driver
from tilewright.bench import timing
from tilewright.bench.accuracy import Errors, check
from tilewright.bench.libraries import Library, PyTorch
from tilewright.bench.results import OURS
from tilewright.bench.timing import Contestant, InputSets


def input_sets(library: Library, label: str, make: Callable[[], tuple[Any, ...]]) -> InputSets:
    """Random inputs from `make`. On a GPU there are enough sets of them to exceed L2."""
    library.seed(label)
    first = make()
    count = 2
    if library.on_gpu:
        count = timing.sets_to_exceed(driver.Device(0).l2_bytes, sum(array.nbytes for array in first))
    return [first, *(make() for _ in range(count - 1))]


def lap_of(library: Library, contestant: Contestant, sets: InputSets) -> timing.Lap:
    """A graph on a GPU, and plain calls on the host."""
    if isinstance(library, PyTorch) and library.on_gpu:
        return timing.GraphLap(library.torch, contestant, sets)
    return timing.HostLap(contestant, sets)


def contest(
    library: Library, case: str, ours: Contestant, peers: Mapping[str, Contestant], sets: InputSets
) -> tuple[dict[str, float], Errors]:
    """Microseconds per call, and errors. The first peer sets the accuracy limit and, in float64, the right answer."""
    laps = {name: lap_of(library, contestant, sets) for name, contestant in {OURS: ours, **peers}.items()}
    judge = next(iter(peers))
    errors = check(case, laps[OURS].result(), laps[judge].result(), peers[judge](*map(library.widen, sets[-1])))
    return timing.race(laps), errors
