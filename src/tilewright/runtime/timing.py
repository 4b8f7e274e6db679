"""Times launches on their own device."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright import driver
from tilewright.base.options import options
from tilewright.runtime import native, python_launcher
from tilewright.runtime.call import Call
from tilewright.runtime.dispatch import Launched, Planner

_MOST_LAUNCHES = 256  # a turn makes at most this many launches

Launch = Callable[[], object]


def medians(samplers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Returns the median of each sampler's figures, drawn in rotating order."""
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    for turn in range(rounds):
        names, first = list(samplers), turn % len(samplers)
        for name in names[first:] + names[:first]:
            samples[name].append(samplers[name]())
    return {name: statistics.median(figures) for name, figures in samples.items()}


def launched(planner: Planner, call: Call) -> Launch:
    """Runs the call once, and returns a function that runs it again."""
    plan = planner(call)
    if not plan.encoded:  # the planner has done the work itself
        return functools.partial(planner, call)
    if not options.use_tvm_ffi:
        python_launcher.launch(plan, call)
        return functools.partial(python_launcher.launch, plan, call)
    (run, add), values = native.make_table(), call.packed()
    _check(add(plan.encoded, Launched((), plan.code), call.stream, *values))
    return lambda: _check(run(call.stream, *values))


def sampler(launches: Sequence[Launch], stream: driver.Stream | None, turn_seconds: float) -> Callable[[], float]:
    """Returns a function that times a launch in microseconds. On a GPU it replays a graph, to exclude the host."""
    passes = round(turn_seconds / max(_seconds(launches, stream), 1e-6))
    turn = [*launches] * max(1, min(passes, _MOST_LAUNCHES // len(launches)))
    count = len(turn)
    if stream is not None:
        graph = driver.Graph(stream.device)
        with graph.capture(stream):
            for launch in turn:
                launch()
        turn = [functools.partial(graph.launch, stream)]
    return lambda: _seconds(turn, stream) / count * 1e6


def _seconds(launches: Sequence[Launch], stream: driver.Stream | None) -> float:
    start: Any = time.perf_counter() if stream is None else stream.record(timing=True)
    for launch in launches:
        launch()
    return float(time.perf_counter() - start if stream is None else stream.record(timing=True).seconds_since(start))


def _check(outcome: Any) -> None:
    if type(outcome) is not Launched:
        native.raise_status(outcome)
