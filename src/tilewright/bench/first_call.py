"""The suites of what a new process waits for: the import, a first call, and a model's first step.

Each such process runs this module.
"""

import contextlib
import functools
import importlib
import os
import statistics
import sys
import time
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

from tilewright.base.errors import CompileError
from tilewright.base.options import options
from tilewright.base.scratch import temporary_folder
from tilewright.bench import generators, models
from tilewright.bench.accuracy import Errors, check
from tilewright.bench.children import Child, reply, serve
from tilewright.bench.libraries import Library, PyTorch, library_named
from tilewright.bench.matmuls import eager, layer_shape
from tilewright.bench.results import OURS, Calls, Progress, Row, Target
from tilewright.bench.user import with_gelu
from tilewright.runtime import builds

# Forbidding compilation proves that the second process is served by the cache.
_CACHES = (("empty cache", "allow"), ("filled cache", "error"))
IMPORTS, IMPORT_MICROSECONDS = 5, 0.3e6

_IMPORT = """
import time
start = time.perf_counter()
import tilewright
print('{"value": {"seconds": %r}}' % (time.perf_counter() - start))
"""
OPTIMIZED = ", optimize_"  # This ends the name of a case that has `optimize_` beside the takeover.
_GENERATE = f"-generate{OPTIMIZED}"
CASES = (
    *("gpt2-train", "bert-train", "llama-infer", "llama-train"),
    *(f"{family}-train{OPTIMIZED}" for family in ("llama", "qwen3", "moe", "lora", "padded", "gpt2")),
    f"llama{_GENERATE}",
)
_NEW_LENGTH = 0.73  # A later batch has this share of the first one's length.

_PROCESSES_PER_CASE = 2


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
    cases = [case for case in CASES if case in chosen and models.can_build(case.partition("-")[0])]
    together = len(os.sched_getaffinity(0)) // _PROCESSES_PER_CASE or 1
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
            for (state, on_compile), limit in zip(_CACHES, (10e6 if OPTIMIZED in case else 15e6, 2e6), strict=True):
                variables = {"TILEWRIGHT_CACHE_DIR": str(cache), "TILEWRIGHT_ON_COMPILE": on_compile}
                variables["CUDA_CACHE_DISABLE"] = "1"  # NVRTC has a cache of its own
                child = Child(f"{case}, {state}", ["-m", __name__, "step", library.device, case], variables)
                children.append((case, state, stack.enter_context(contextlib.closing(child)), limit))
        progress(f"starting {len(children)} processes")
        for _, _, child, _ in children:
            child.ask("load")
        for case, state, child, limit in children:
            progress(name := f"{case}, {state}")
            answer = child.ask("first_step")
            microseconds = {OURS: answer["seconds"] * 1e6}
            target = Target(f"{limit / 1e6:g} s", microseconds[OURS] <= limit) if library.on_gpu else None
            calls = Calls(**answer["calls"]) if "calls" in answer else None
            yield Row(name, microseconds, target=target, calls=calls, distance=answer["distance"])
            if OPTIMIZED in case and state == _CACHES[-1][0]:
                seconds, compiles = child.ask("new_length")
                target = Target("compiles nothing", not compiles) if library.on_gpu else None
                yield Row(f"{case}, new length", {OURS: seconds * 1e6}, target=target)
            child.close()


class _NewProcess:
    """A suite calls the methods from its own process, in their order here."""

    def __init__(self, device: str, case: str) -> None:
        self._device, self._case = device, case
        self._family, _, self._mode = case.removesuffix(OPTIMIZED).partition("-")
        self._takeover = contextlib.ExitStack()

    def load(self) -> None:
        models.model_class(self._family)

    def first_step(self) -> dict[str, Any]:
        library = self._library = PyTorch(self._device)
        step = self._step = models.STEPS[self._mode](library.torch, *models.build(library, self._family))

        def first() -> tuple[Any, Any]:
            if OPTIMIZED in self._case:
                importlib.import_module("tilewright.transformers").optimize_(step.model)
            return self._takeover.enter_context(models.taken_over(library, force=not library.on_gpu)), step()

        usual = min(_timed(library, step)[0] for _ in range(3))  # The first pays for what PyTorch loads anyway.
        expected = step.loss().detach() if self._mode == "train" else step()
        seconds, (report, result) = _timed(library, first)
        builds.finish()  # The next process must find every kernel.
        apart = models.distance(library, self._case, [result], [expected])
        return {"seconds": seconds - usual, "calls": Calls.of(report), "distance": apart}

    def new_length(self) -> tuple[float, bool]:
        """Returns the time that a new length adds to a step, and whether the step needed the compiler."""
        step = self._step
        step.batch = {name: x[:, : round(_NEW_LENGTH * x.shape[1])].clone() for name, x in step.batch.items()}
        return _added_by_first(self._library, step)


class _NewGeneratingProcess(_NewProcess):
    """Its step is a whole call of `generate`, without the takeover. Eager is so much slower that none is subtracted."""

    def first_step(self) -> dict[str, Any]:
        generator = self._generator = generators.Generator(self._device, self._family, OURS)
        call = self._call = generators.Case(self._family)
        generator.generate(call, new_tokens=2)  # This pays for what PyTorch loads anyway.

        def first() -> None:
            generator.optimize()
            generator.generate(call)

        seconds = _timed(generator.library, first)[0]
        builds.finish()  # The next process must find every kernel.
        return {"seconds": seconds, "distance": generator.checked(self._case, call)}

    def new_length(self) -> tuple[float, bool]:
        call = self._call._replace(prompt=round(_NEW_LENGTH * self._call.prompt))
        return _added_by_first(self._generator.library, functools.partial(self._generator.generate, call))


def _added_by_first(library: Library, step: Callable[[], Any]) -> tuple[float, bool]:
    """Returns how much longer the first step takes than a later one, and whether it needed the compiler."""
    try:
        seconds, compiles = _timed(library, step)[0], False
    except CompileError:
        options.on_compile = "allow"
        seconds, compiles = _timed(library, step)[0], True
    return seconds - min(_timed(library, step)[0] for _ in range(2)), compiles


def _timed(library: Library, function: Callable[[], Any]) -> tuple[float, Any]:
    library.synchronize()
    start = time.perf_counter()
    result = function()
    library.synchronize()
    return time.perf_counter() - start, result


if __name__ == "__main__":
    if sys.argv[1] == "step":
        serve((_NewGeneratingProcess if _GENERATE in sys.argv[3] else _NewProcess)(*sys.argv[2:]))
    else:
        reply(_measure, *sys.argv[2:])
