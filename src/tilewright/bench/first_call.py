"""The suites of what a new process waits for: the import, a first call, and a model's first step under the takeover.

Each such process runs this module.
"""

import contextlib
import os
import statistics
import sys
import time
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

from tilewright.base.scratch import temporary_folder
from tilewright.bench import models
from tilewright.bench.accuracy import Errors, check
from tilewright.bench.children import Child, reply, serve
from tilewright.bench.libraries import Library, PyTorch, library_named
from tilewright.bench.matmuls import eager, layer_shape
from tilewright.bench.results import OURS, Calls, Progress, Row, Target
from tilewright.bench.user import with_gelu

# Forbidding compilation proves that the second process is served by the cache.
_CACHES = (("empty cache", "allow"), ("filled cache", "error"))
IMPORTS, IMPORT_MICROSECONDS = 5, 0.3e6

_IMPORT = """
import time
start = time.perf_counter()
import tilewright
print('{"value": {"seconds": %r}}' % (time.perf_counter() - start))
"""
CASES = ("gpt2-train", "bert-train", "llama-infer", "llama-train")

_CORES_PER_CASE = 4


def first_call(library: Library, progress: Progress) -> Iterator[Row]:
    with temporary_folder() as cache:
        for (case, on_compile), limit in zip(_CACHES, (2e6, 0.3e6), strict=True):
            progress(case)
            variables = {"TILEWRIGHT_CACHE_DIR": str(cache), "TILEWRIGHT_ON_COMPILE": on_compile}
            answer = _ask_new_process(case, ("-m", __name__, "call", library.name, library.device, case), **variables)
            microseconds = {OURS: answer["seconds"] * 1e6}
            target = Target.of_time(microseconds, limit) if library.on_gpu else None
            yield Row(case, microseconds, Errors(**answer["errors"]), target=target)
    progress(case := "import tilewright")
    yield _import(case)


def _import(case: str) -> Row:
    """The first process only compiles the bytecode, as pip does and a checkout may not."""
    with temporary_folder() as bytecode:
        variables = {"PYTHONPYCACHEPREFIX": str(bytecode), "PYTHONDONTWRITEBYTECODE": "", "PYTHONUNBUFFERED": "1"}
        _, *seconds = (_ask_new_process(case, ("-c", _IMPORT), **variables)["seconds"] for _ in range(1 + IMPORTS))
    microseconds = {OURS: statistics.median(seconds) * 1e6}
    return Row(case, microseconds, target=Target.of_time(microseconds, IMPORT_MICROSECONDS))


def _ask_new_process(case: str, arguments: Sequence[str], **variables: str) -> Any:
    with contextlib.closing(Child(case, arguments, variables)) as child:
        return child.answer()


def _measure(name: str, device: str, case: str) -> dict[str, Any]:
    library = library_named(name, device)
    library.seed(case)
    inputs = library.layer(*layer_shape(library))
    seconds, result = _timed(library, lambda: with_gelu(*inputs))
    peer = eager(library, tanh=False)
    return {"seconds": seconds, "errors": check(case, result, peer(*inputs), peer(*map(library.widen, inputs)))}


def first_step(library: Library, progress: Progress, chosen: Container[str] = CASES) -> Iterator[Row]:
    cases, together = [case for case in CASES if case in chosen], len(os.sched_getaffinity(0)) // _CORES_PER_CASE or 1
    if library.on_gpu:
        sys.modules["torch"].cuda.empty_cache()  # this frees the memory of earlier suites
    for first in range(0, len(cases), together):
        yield from _step_rows(library, progress, cases[first : first + together])


def _step_rows(library: Library, progress: Progress, cases: Sequence[str]) -> Iterator[Row]:
    """The processes do their imports side by side. When all are idle, they measure one at a time."""
    with contextlib.ExitStack() as stack:
        children = []
        for case in cases:
            cache = stack.enter_context(temporary_folder())
            for (state, on_compile), limit in zip(_CACHES, (15e6, 2e6), strict=True):
                variables = {"TILEWRIGHT_CACHE_DIR": str(cache), "TILEWRIGHT_ON_COMPILE": on_compile}
                variables["CUDA_CACHE_DISABLE"] = "1"  # NVRTC has a cache of its own
                child = Child(name := f"{case}, {state}", ["-m", __name__, "step", library.device, case], variables)
                children.append((name, stack.enter_context(contextlib.closing(child)), limit))
        progress(f"starting {len(children)} processes")
        for _, child, _ in children:
            child.answer()
        for name, child, limit in children:
            progress(name)
            answer = child.ask("_measure_step", library.device, name.partition(",")[0])
            child.close()
            microseconds = {OURS: answer["seconds"] * 1e6}
            target = Target(f"{limit / 1e6:g} s", microseconds[OURS] <= limit) if library.on_gpu else None
            yield Row(name, microseconds, target=target, calls=Calls(**answer["calls"]), distance=answer["distance"])


def _measure_step(device: str, case: str) -> dict[str, Any]:
    library, (family, _, mode) = PyTorch(device), case.partition("-")
    step: Any = models.STEPS[mode](library.torch, *models.build(library, family))

    def first() -> tuple[Any, Any]:
        return stack.enter_context(models.taken_over(library, force=not library.on_gpu)), step()

    usual = min(_timed(library, step)[0] for _ in range(3))  # the first pays for what PyTorch loads with or without us
    expected = step.loss().detach() if mode == "train" else step()
    with contextlib.ExitStack() as stack:
        seconds, (report, result) = _timed(library, first)
    apart = models.distance(library, case, [result], [expected])
    return {"seconds": seconds - usual, "calls": Calls.of(report), "distance": apart}


def _timed(library: Library, function: Callable[[], Any]) -> tuple[float, Any]:
    library.synchronize()
    start = time.perf_counter()
    result = function()
    library.synchronize()
    return time.perf_counter() - start, result


if __name__ == "__main__":
    if sys.argv[1] == "step":
        reply(lambda: models.model_class(sys.argv[3].partition("-")[0]).__name__)
        serve(sys.modules[__name__])
    else:
        reply(_measure, *sys.argv[2:])
