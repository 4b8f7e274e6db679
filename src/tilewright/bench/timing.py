"""Times contestants side by side.

A GPU's clock falls as it draws power, so whoever runs first wins unfairly. Contestants therefore take turns in an order
that rotates, and each figure is a median.
"""

import abc
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.runtime import builds
from tilewright.runtime.timing import medians as medians

ROUNDS = 12  # two or three contestants each lead equally often
TURN_SECONDS = 0.025
L2_MULTIPLE = 3
MOST_SETS = 4096  # a tiny matmul would ask for millions

_FEWEST_CALLS_PER_GRAPH = 8  # a graph has fewer only if they would outlast a turn

Contestant = Callable[..., Any]
InputSets = Sequence[tuple[Any, ...]]


def sets_to_exceed(l2_bytes: int, set_bytes: int) -> int:
    """Returns how many input sets it takes for a call never to find its operands in L2."""
    return min(max(2, math.ceil(L2_MULTIPLE * l2_bytes / set_bytes)), MOST_SETS)


class Runner(abc.ABC):
    """Runs a contestant in passes over the input sets."""

    calls: int

    @abc.abstractmethod
    def result(self) -> Any:
        """Runs one pass, and returns what it computes from the last input set."""

    @abc.abstractmethod
    def seconds(self, passes: int) -> float:
        """Returns the time that this many passes take."""


class HostRunner(Runner):
    """Plain calls, timed by the host's clock."""

    def __init__(self, contestant: Contestant, sets: InputSets) -> None:
        self._contestant, self._sets, self.calls = contestant, sets, len(sets)

    def result(self) -> Any:
        return self._contestant(*self._sets[-1])

    def seconds(self, passes: int) -> float:
        contestant, calls = self._contestant, [*self._sets] * passes
        start = time.perf_counter()
        for inputs in calls:
            contestant(*inputs)
        return time.perf_counter() - start


class GraphRunner(Runner):
    """A CUDA graph of the calls, timed by the GPU's clock, so that the host's cost plays no part."""

    def __init__(self, torch: Any, contestant: Contestant, sets: InputSets) -> None:
        self._torch, self._sets = torch, sets  # the graph holds only their addresses
        for inputs in sets[:2]:
            start = time.perf_counter()
            contestant(*inputs)
            torch.cuda.synchronize()
        fewest = min(_FEWEST_CALLS_PER_GRAPH, TURN_SECONDS / (time.perf_counter() - start))
        builds.finish()  # A substitute may run until the best kernel is compiled.
        calls = [*sets] * math.ceil(fewest / len(sets))
        self._graph, self.calls = torch.cuda.CUDAGraph(), len(calls)
        stream = torch.cuda.current_stream()  # a backward pass runs on the stream of its forward pass
        with torch.cuda.graph(self._graph, stream=None if stream == torch.cuda.default_stream() else stream):
            for inputs in calls[:-1]:
                contestant(*inputs)
            self._result = contestant(*calls[-1])

    def result(self) -> Any:
        for array in self._result if isinstance(self._result, tuple) else (self._result,):
            array.fill_(math.nan)  # work that escaped the capture must not pass the check
        self._graph.replay()
        return self._result

    def seconds(self, passes: int) -> float:
        start, end = (self._torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(passes):
            self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3


def race(runners: Mapping[str, Runner]) -> dict[str, float]:
    """Returns each contestant's median microseconds per call."""
    return medians({name: _sampler(runner) for name, runner in runners.items()}, ROUNDS)


def _sampler(runner: Runner) -> Callable[[], float]:
    runner.seconds(1)
    count = max(1, round(TURN_SECONDS / (runner.seconds(2) / 2)))
    return lambda: runner.seconds(count) / (count * runner.calls) * 1e6
