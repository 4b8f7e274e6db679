"""The suite of first calls. Each is made by a new process, which runs this module."""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from tilewright.base.errors import Error
from tilewright.bench.accuracy import Errors, WrongResultError, check
from tilewright.bench.children import Child
from tilewright.bench.epilogues import eager, layer_shape
from tilewright.bench.libraries import Library, library_named
from tilewright.bench.results import OURS, Progress, Row, Target
from tilewright.bench.user import with_gelu


def first_call(library: Library, progress: Progress) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(prefix="tilewright-bench-") as cache:
        # Forbidding compilation proves that the second process is served by the cache.
        for case, on_compile, limit in (("empty cache", "allow", 2e6), ("filled cache", "error", 0.3e6)):
            progress(case)
            answer = _ask_new_process(library, case, TILEWRIGHT_CACHE_DIR=cache, TILEWRIGHT_ON_COMPILE=on_compile)
            if "wrong" in answer:
                raise WrongResultError(answer["wrong"])
            microseconds = {OURS: answer["seconds"] * 1e6}
            target = Target.of_time(microseconds, limit) if library.on_gpu else None
            yield Row(case, microseconds, Errors(*answer["errors"]), target=target)


def _ask_new_process(library: Library, case: str, **variables: str) -> Any:
    with Child(case, __name__, [library.name, library.device, case], variables) as child:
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
    try:
        return {"seconds": seconds, "errors": check(case, result, peer(*inputs), peer(*map(library.widen, inputs)))}
    except WrongResultError as error:
        return {"wrong": str(error)}


if __name__ == "__main__":
    try:
        print(json.dumps(_measure(*sys.argv[1:])))
    except Error as failure:
        sys.exit(str(failure))
