"""The suite of what the catalog costs the host."""

import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any

import tilewright as tw
from tilewright.base.bounded import forget_choices
from tilewright.bench import host_cost, user
from tilewright.bench.accuracy import WrongResultError
from tilewright.bench.libraries import Library
from tilewright.bench.results import OURS, Progress, Row, Target
from tilewright.bench.timing import Contestant, InputSets

FIND_MICROSECONDS = 5000


def catalog(library: Library, progress: Progress) -> Iterator[Row]:
    size, mm, sum_into, add = 128 if library.on_gpu else 16, library.mm, library.add, user.adder()

    def inputs(case: str, transposed: bool = False) -> InputSets:
        progress(case)
        library.seed(case)
        layers = [library.layer(size, size, size) for _ in range(host_cost.BURST)]
        return [(x, w.T if transposed else w, library.unwritten(size, size)) for x, w, _ in layers]

    def peer_matmul(a: Any, b: Any, c: Any) -> Any:
        return mm(a, b, out=c)

    def peer_sum(a: Any, b: Any, c: Any) -> Any:
        return sum_into(a, b, out=c)

    runs: list[tuple[Any, Contestant, bool, float | None]] = [
        (tw.GemmArguments, peer_matmul, True, host_cost.WARM_COST),
        (tw.ElementwiseArguments, peer_sum, False, None),
    ]
    for operation, peer, transposed, cost in runs:
        sets = inputs(case := f"kernel.run({operation.__name__})", transposed)
        built = [(operation(*arrays),) for arrays in sets]
        kernel = tw.find_kernels(built[0][0])[0]
        yield host_cost.race(library, case, kernel.run, built, peer, sets, cost)

    sets = inputs(case := "elementwise(f)(a, b, out=c)")
    yield host_cost.race(library, case, lambda a, b, c: add(a, b, out=c), sets, peer_sum, sets)

    for case, first_sight in (("find_kernels", False), ("find_kernels, on a new kind of arguments", True)):
        progress(case)
        microseconds = {OURS: statistics.median(_searches(library, case, size, first_sight))}
        yield Row(case, microseconds, target=Target.of_time(microseconds, FIND_MICROSECONDS))


def _searches(library: Library, case: str, size: int, first_sight: bool) -> Iterator[float]:
    """Yields the microseconds of a search for each layout of a matmul's three arrays."""
    arrays = [library.unwritten(size, size) for _ in range(3)]
    forget_choices()
    for layout in itertools.product(*((x, x.T) for x in arrays)):
        arguments = tw.GemmArguments(*layout)
        if not first_sight:
            tw.find_kernels(arguments)
        start = time.perf_counter()
        found = tw.find_kernels(arguments)
        seconds = time.perf_counter() - start
        if not found:
            raise WrongResultError(f"{case}: no kernel is found for {arguments}")
        yield seconds * 1e6
