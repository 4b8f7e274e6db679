"""The suite of memory-bound operators, beside the library's own and beside a plain copy."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.bench import timing, user
from tilewright.bench.accuracy import check
from tilewright.bench.contest import input_sets, lap_of
from tilewright.bench.libraries import Library, PyTorch
from tilewright.bench.results import OURS, Progress, Row, Target
from tilewright.bench.timing import Contestant

EAGER, COPY = "eager", "copy"

Shape = tuple[int, ...]


class Case(NamedTuple):
    """`shapes` are those of the inputs and then of the output, given the rows and columns.

    A contestant takes those arrays and returns its result. `target` is a peer, and the least speed beside it on a GPU.
    """

    name: str
    shapes: Callable[[int, int], list[Shape]]
    ours: Contestant
    eager: Contestant
    target: tuple[str, float] | None = None


def cases(library: Library) -> list[Case]:
    add, gelu, copy, sum_into = user.adder(), user.gelu_operator(), library.copy, library.add

    def ours_add(a: Any, b: Any, out: Any) -> Any:
        return add(a, b, out=out)

    def eager_add(a: Any, b: Any, out: Any) -> Any:
        return sum_into(a, b, out=out)

    table = [
        Case("copy_", lambda m, n: [(m, n)] * 2, lambda x, y: tw.copy_(y, x), lambda x, y: copy(y, x)),
        Case("zero_", lambda m, n: [(m, n)], lambda y: tw.zero_(y), library.zero, (EAGER, 1.25)),
        Case("add", lambda m, n: [(m, n)] * 3, ours_add, eager_add, (COPY, 0.9)),
        Case("add a row vector", lambda m, n: [(m, n), (n,), (m, n)], ours_add, eager_add, (COPY, 0.9)),
        Case(
            "transposed copy",
            lambda m, n: [(m, n), (n, m)],
            lambda x, y: tw.copy_(y, x.T),
            lambda x, y: copy(y, x.T),
            (COPY, 0.9),
        ),
    ]
    needs_pytorch = [
        Case("erf GELU", lambda m, n: [(m, n)] * 2, lambda x, y: gelu(x, out=y), lambda x, _: library.gelu(x, False)),
    ]
    return table + needs_pytorch * isinstance(library, PyTorch)


def bandwidth(library: Library, progress: Progress) -> Iterator[Row]:
    shape = (16384, 8192) if library.on_gpu else (512, 256)
    copies = input_sets(library, COPY, lambda: (library.normal(*shape), library.unwritten(*shape)))
    reference = lap_of(library, lambda x, y: library.copy(y, x), copies)
    for case in cases(library):
        progress(case.name)
        yield _row(library, case, case.shapes(*shape), reference, sum(array.nbytes for array in copies[0]))


def _row(library: Library, case: Case, shapes: list[Shape], reference: timing.Lap, copied_bytes: int) -> Row:
    *inputs, output = shapes
    sets = input_sets(library, case.name, lambda: (*(library.normal(*x) for x in inputs), library.unwritten(*output)))
    laps = {OURS: lap_of(library, case.ours, sets), EAGER: lap_of(library, case.eager, sets), COPY: reference}
    ours = library.widen(laps[OURS].result())  # a copy, made before the peer writes to the same output
    errors = check(case.name, ours, laps[EAGER].result(), case.eager(*map(library.widen, sets[-1])))
    microseconds, nbytes = timing.race(laps), sum(array.nbytes for array in sets[0])
    microseconds[COPY] *= nbytes / copied_bytes  # for as many bytes, so that a speed is a ratio of bandwidths
    target = Target.of_speed(microseconds, *case.target) if case.target and library.on_gpu else None
    return Row(case.name, microseconds, errors, bytes_per_second=nbytes / microseconds[OURS] * 1e6, target=target)
