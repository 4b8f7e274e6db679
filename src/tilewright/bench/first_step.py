"""The suite of what the takeover adds to a model's first step, each in a new process that runs this module."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

from tilewright.base.scratch import temporary_folder
from tilewright.bench import models
from tilewright.bench.children import Child, reply
from tilewright.bench.libraries import Library, PyTorch
from tilewright.bench.results import OURS, Calls, Progress, Row, Target

CASES = ("gpt2-train", "bert-train", "llama-infer", "llama-train")

# Forbidding compilation proves that the second process is served by the cache.
_CACHES = (("empty cache", "allow", 15e6), ("filled cache", "error", 2e6))
_CORES_PER_CASE = 4


def first_step(library: Library, progress: Progress, chosen: Container[str] = CASES) -> Iterator[Row]:
    cases, together = [case for case in CASES if case in chosen], len(os.sched_getaffinity(0)) // _CORES_PER_CASE or 1
    if library.on_gpu:
        sys.modules["torch"].cuda.empty_cache()  # this frees the memory of earlier suites
    for first in range(0, len(cases), together):
        yield from _rows(library, progress, cases[first : first + together])


def _rows(library: Library, progress: Progress, cases: Sequence[str]) -> Iterator[Row]:
    """The processes do their imports side by side. When all are idle, they measure one at a time."""
    with contextlib.ExitStack() as stack:
        children = []
        for case in cases:
            cache = stack.enter_context(temporary_folder())
            for state, on_compile, limit in _CACHES:
                variables = {"TILEWRIGHT_CACHE_DIR": str(cache), "TILEWRIGHT_ON_COMPILE": on_compile}
                variables["CUDA_CACHE_DISABLE"] = "1"  # NVRTC has a cache of its own
                child = Child(name := f"{case}, {state}", ["-m", __name__, library.device, case], variables)
                children.append((name, stack.enter_context(child), limit))
        progress(f"starting {len(children)} processes")
        for _, child, _ in children:
            child.answer()
        for name, child, limit in children:
            progress(name)
            child.proceed()
            answer = child.answer()
            child.end()
            microseconds = {OURS: answer["seconds"] * 1e6}
            target = Target(f"{limit / 1e6:g} s", microseconds[OURS] <= limit) if library.on_gpu else None
            yield Row(name, microseconds, target=target, calls=Calls(**answer["calls"]), distance=answer["distance"])


def _measure(device: str, case: str) -> dict[str, Any]:
    library, (family, _, mode) = PyTorch(device), case.partition("-")
    step: Any = (models.Training if mode == "train" else models.Inference)(
        library.torch, *models.build(library, family)
    )

    def timed(function: Callable[[], Any]) -> tuple[float, Any]:
        library.synchronize()
        start = time.perf_counter()
        result = function()
        library.synchronize()
        return time.perf_counter() - start, result

    def first() -> tuple[Any, Any]:
        return stack.enter_context(models.taken_over(library, force=not library.on_gpu)), step()

    usual = min(timed(step)[0] for _ in range(3))  # the first pays for what PyTorch loads with or without us
    expected = step.loss().detach() if mode == "train" else step()
    with contextlib.ExitStack() as stack:
        seconds, (report, result) = timed(first)
    apart = models.distance(library, case, [result], [expected])
    return {"seconds": seconds - usual, "calls": Calls.of(report), "distance": apart}


if __name__ == "__main__":
    reply(lambda: {"imported": models.model_class(sys.argv[2].partition("-")[0]).__name__})
    sys.stdin.read()
    reply(lambda: _measure(*sys.argv[1:]))
