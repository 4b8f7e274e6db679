"""The suite of grouped matmuls, beside `torch._grouped_mm`."""

import itertools
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.arrays.quant_format import QuantFormat
from tilewright.arrays.quantized import Quantized
from tilewright.bench import timing
from tilewright.bench.accuracy import check
from tilewright.bench.contest import both_passes, bytes_of, input_sets, runner_of
from tilewright.bench.libraries import Library, PyTorch
from tilewright.bench.quantized import widened
from tilewright.bench.results import OURS, Progress, Row
from tilewright.catalog.selection import select
from tilewright.kernels.gemm.grouped.arguments import GroupedArguments
from tilewright.ops.matmul.grouped import grouped_matmul
from tilewright.ops.quantize.conversions import quantize

PEER = "torch._grouped_mm"

_FEW_ROWS = 64  # up to this many rows in a group, reading the weights sets the pace
_X_FORMAT, _W_FORMAT = (QuantFormat("float8_e4m3fn", block=(rows, 128)) for rows in (1, 128))


class Case(NamedTuple):
    """`groups` groups of `m` rows or, if `ragged`, as many rows cut at random. In `fp8` the peer still has 16 bits.

    A case that `trains` also gives the gradients of x and w.
    """

    groups: int
    m: int
    n: int
    k: int
    ragged: bool = False
    fp8: bool = False
    least: float | None = None
    trains: bool = False

    def __str__(self) -> str:
        sizes = f"{self.groups} groups of {self.m} x {self.n} x {self.k}"
        more = ", FP8 with block scales" if self.fp8 else ", both passes" if self.trains else ""
        return f"{sizes}, {'ragged' if self.ragged else 'equal'}{more}"

    @property
    def ends(self) -> list[int]:
        rows, chance = self.groups * self.m, random.Random(0)
        if self.ragged:
            return [*sorted(round(chance.random() * rows) for _ in range(self.groups - 1)), rows]
        return list(range(self.m, rows + 1, self.m))

    def operands(self, library: PyTorch) -> tuple[Any, ...]:
        """Returns random x and w, laid out as linear layers' weights are, and the groups' ends."""
        x, w = library.normal(self.groups * self.m, self.k), library.normal(self.groups, self.n, self.k)
        return x, w.mul_(self.k**-0.5).mT, x.new_tensor(self.ends, dtype=library.torch.int32)


CASES = [
    *(Case(32, 512, 2048, 4096, ragged, least=1.0) for ragged in (False, True)),
    Case(256, 4, 512, 4096, ragged=True),
    *(Case(32, 512, 2048, 4096, ragged, fp8=True) for ragged in (False, True)),
    Case(128, 512, 1536, 2048, ragged=True, least=1.15, trains=True),
]
_ON_THE_HOST = [*(Case(4, 96, 128, 128, ragged) for ragged in (False, True)), Case(4, 96, 128, 128, trains=True)]


def grouped(library: Library, progress: Progress) -> Iterator[Row]:
    assert isinstance(library, PyTorch)
    for case in CASES if library.on_gpu else _ON_THE_HOST:
        progress(str(case))
        yield (_measure_both_passes if case.trains else _measure)(library, case)


def _measure(library: PyTorch, case: Case) -> Row:
    sets = ours = input_sets(library, str(case), lambda: case.operands(library))
    if case.fp8:
        ours = [(quantize(x, _X_FORMAT), quantize(w.mT, _W_FORMAT).mT, ends) for x, w, ends in sets]
        sets = [(x.dequantize(), w.mT.dequantize().mT, ends) for x, w, ends in ours]
    runners = {OURS: runner_of(library, grouped_matmul, ours), PEER: runner_of(library, private.grouped_mm, sets)}
    result = runners[OURS].result()
    errors = check(str(case), result, runners[PEER].result(), _exact(library, case, *ours[-1][:2]))
    x, w, ends = ours[0]
    microseconds, kernel = timing.race(runners), select(GroupedArguments(x, w, ends, result)).metadata.name
    used = len(set(case.ends) - {0})
    nbytes = bytes_of(x, result) + used * w[0].nbytes if case.m <= _FEW_ROWS else None
    row = Row(str(case), microseconds, errors, kernel=kernel).aiming_at(case.least)
    return row.rated(2 * case.groups * case.m * case.n * case.k, nbytes)


def _measure_both_passes(library: PyTorch, case: Case) -> Row:
    sets = input_sets(
        library, str(case), lambda: (*case.operands(library), library.normal(case.groups * case.m, case.n))
    )
    contestants = {OURS: grouped_matmul, PEER: private.grouped_mm}
    runners = {name: runner_of(library, both_passes(library, x, 2), sets) for name, x in contestants.items()}
    (x, w, _, gradient), ours, theirs = sets[-1], runners[OURS].result(), runners[PEER].result()
    check(f"{case}, result", ours[0], theirs[0], _exact(library, case, x, w))
    check(f"{case}, gradient of x", ours[1], theirs[1], _exact(library, case, gradient, w.mT))
    for g, (start, end) in enumerate(itertools.pairwise([0, *case.ends])):
        exact = x[start:end].double().T @ gradient[start:end].double()
        errors = check(f"{case}, gradient of w[{g}]", ours[2][g], theirs[2][g], exact)
    row = Row(str(case), timing.race(runners), errors).aiming_at(case.least)
    return row.rated(6 * case.groups * case.m * case.n * case.k)


def _exact(library: PyTorch, case: Case, x: Any, w: Any) -> Any:
    """Computes the result in float64, a group at a time."""

    def weight(g: int) -> Any:
        return widened(library, Quantized(w.values[g], w.scales[g], w.format)) if case.fp8 else w[g].double()

    rows, groups = widened(library, x) if case.fp8 else x.double(), itertools.pairwise([0, *case.ends])
    return library.join([rows[start:end] @ weight(g) for g, (start, end) in enumerate(groups)])
