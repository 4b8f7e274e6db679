"""The suite of what a new process waits for: the import, and its first call, for which it runs this module."""

import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from tilewright.base.scratch import temporary_folder
from tilewright.bench.accuracy import Errors, check
from tilewright.bench.children import Child, reply
from tilewright.bench.epilogues import eager, layer_shape
from tilewright.bench.libraries import Library, library_named
from tilewright.bench.results import OURS, Progress, Row, Target
from tilewright.bench.user import with_gelu

IMPORTS, IMPORT_MICROSECONDS = 5, 0.3e6

_IMPORT = """
import time
start = time.perf_counter()
import tilewright
print('{"seconds": %r}' % (time.perf_counter() - start))
"""


def first_call(library: Library, progress: Progress) -> Iterator[Row]:
    with temporary_folder() as cache:
        # Forbidding compilation proves that the second process is served by the cache.
        for case, on_compile, limit in (("empty cache", "allow", 2e6), ("filled cache", "error", 0.3e6)):
            progress(case)
            arguments = "-m", __name__, library.name, library.device, case
            answer = _ask_new_process(
                case, arguments, TILEWRIGHT_CACHE_DIR=str(cache), TILEWRIGHT_ON_COMPILE=on_compile
            )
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
    with Child(case, arguments, variables) as child:
        return child.answer()


def _measure(name: str, device: str, case: str) -> dict[str, Any]:
    library = library_named(name, device)
    library.seed(case)
    inputs = library.layer(*layer_shape(library))
    library.synchronize()
    start = time.perf_counter()
    result = with_gelu(*inputs)
    library.synchronize()
    seconds = time.perf_counter() - start
    peer = eager(library, tanh=False)
    return {"seconds": seconds, "errors": check(case, result, peer(*inputs), peer(*map(library.widen, inputs)))}


if __name__ == "__main__":
    reply(lambda: _measure(*sys.argv[1:]))
