"""The suite of what a call costs the host, on arrays too small for the arithmetic to matter."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

from tilewright.bench import timing
from tilewright.bench.accuracy import Errors, check
from tilewright.bench.libraries import Library
from tilewright.bench.results import OURS, Progress, Row, Target
from tilewright.bench.timing import Contestant, InputSets
from tilewright.bench.user import with_gelu_tanh
from tilewright.ops.matmul.dense import matmul

BURST = 200  # a wait follows this many calls, since a full launch queue would make the host wait for the GPU
BURSTS = 30
NEW_SHAPES = 100
WARM_COST = 0.7  # this is a share of the peer's time
NEW_SHAPE_MICROSECONDS = 100


def host(library: Library, progress: Progress) -> Iterator[Row]:
    size, mm = 128 if library.on_gpu else 16, library.mm

    def ours_into(a: Any, b: Any, c: Any, *_: Any) -> Any:
        return matmul(a, b, out=c)

    def peer_into(a: Any, b: Any, c: Any, *_: Any) -> Any:
        return mm(a, b, out=c)

    cases: dict[str, tuple[Contestant, Contestant]] = {
        "matmul(a, b, out=c)": (ours_into, peer_into),
        "matmul(a, b)": (lambda a, b, *_: matmul(a, b), lambda a, b, *_: mm(a, b)),
        "matmul(x, w.T, epilogue=lambda ...)": (
            lambda a, b, c, w, bias: with_gelu_tanh(a, w, bias),
            lambda a, b, c, w, bias: library.gelu(library.linear(a, w, bias), True),
        ),
    }
    for case, (ours, peer) in cases.items():
        progress(case)
        library.seed(case)
        sets = [_inputs(library, size, size) for _ in range(BURST)]
        errors = _check_results(library, case, [ours(*inputs) for inputs in sets], peer, sets)
        samplers = {OURS: burst(library, ours, sets), library.name: burst(library, peer, sets)}
        microseconds, judged = timing.medians(samplers, BURSTS), library.on_gpu and ours is ours_into
        target = Target.of_speed(microseconds, library.name, 1 / WARM_COST) if judged else None
        yield Row(case, microseconds, errors, target=target)

    progress(case := "a new shape, with out=")
    yield _new_shapes(library, case, size, ours_into, peer_into)


def _inputs(library: Library, rows: int, size: int) -> tuple[Any, ...]:
    x, w, bias = library.layer(rows, size, size)
    return x, w.T, library.unwritten(rows, size), w, bias


def race(
    library: Library,
    case: str,
    ours: Contestant,
    our_sets: InputSets,
    peer: Contestant,
    sets: InputSets,
    cost: float | None = None,
    peer_name: str | None = None,
) -> Row:
    """Races the peer. `our_sets` hold the arrays of `sets`, output last. `cost` is our target over the peer's."""
    peer_name = peer_name or library.name
    for values in our_sets:
        ours(*values)
    errors = _check_results(library, case, [out for *_, out in sets], peer, sets)
    microseconds = timing.medians({OURS: burst(library, ours, our_sets), peer_name: burst(library, peer, sets)}, BURSTS)
    target = Target.of_speed(microseconds, peer_name, 1 / cost) if cost and library.on_gpu else None
    return Row(case, microseconds, errors, target=target)


def _check_results(library: Library, case: str, results: list[Any], peer: Contestant, sets: InputSets) -> Errors:
    """Checks our result for each input set."""
    ours = library.join(results)  # this copies them before the peer writes to the same outputs
    theirs = library.join([peer(*inputs) for inputs in sets])
    return check(case, ours, theirs, library.join([peer(*map(library.widen, inputs)) for inputs in sets]))


def burst(library: Library, contestant: Contestant, sets: InputSets) -> Callable[[], float]:
    """Returns a sampler of the host's microseconds per call."""
    return functools.partial(_microseconds, library, timing.HostRunner(contestant, sets))


def _microseconds(library: Library, runner: timing.Runner) -> float:
    library.synchronize()
    return runner.seconds(1) / runner.calls * 1e6


def _new_shapes(library: Library, case: str, size: int, ours: Contestant, peer: Contestant) -> Row:
    """Even row counts bring in the kernels, and the odd ones between them are each timed once."""
    library.seed(case)
    sets = [_inputs(library, size + 2 + more, size) for more in range(2 * NEW_SHAPES)]
    known, new = sets[::2], sets[1::2]
    _check_results(library, case, [ours(*inputs) for inputs in known], peer, known)

    def one_at_a_time(contestant: Contestant, waiting: Iterator[tuple[Any, ...]]) -> float:
        inputs = next(waiting)
        start = time.perf_counter()
        contestant(*inputs)
        return (time.perf_counter() - start) * 1e6

    with_other_outputs = [(a, b, library.unwritten(*c.shape)) for a, b, c, *_ in new]
    samplers = {
        OURS: functools.partial(one_at_a_time, ours, iter(new)),
        library.name: functools.partial(one_at_a_time, peer, iter(with_other_outputs)),
    }
    library.synchronize()
    microseconds = timing.medians(samplers, NEW_SHAPES)
    errors = _check_results(library, case, [c for _, _, c, *_ in new], peer, new)
    target = Target.of_time(microseconds, NEW_SHAPE_MICROSECONDS) if library.on_gpu else None
    return Row(case, microseconds, errors, target=target)
