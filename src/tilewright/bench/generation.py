"""The suite of `generate` under `optimize_`, beside transformers' compiled static cache.

Ours has a process for each model, and the peer one for each case. They warm up side by side and keep their models, and
are then timed one at a time.
"""

import contextlib
import functools
from collections.abc import Container, Iterator, Sequence

from msgspec.structs import replace

import tilewright as tw
from tilewright.bench import generators, races, timing
from tilewright.bench.children import Child
from tilewright.bench.contest import input_sets, runner_of
from tilewright.bench.generators import CASES, GREEDY, STATIC
from tilewright.bench.libraries import PyTorch
from tilewright.bench.results import OURS, Progress, Row, Target

WEIGHTS = "weights"
ROUNDS = 3

# A process with this model takes about so much of the GPU's memory.
_BYTES = {"llama": 4.2e9, "llama8b": 17.5e9, "qwen3": 2.5e9, "moe": 6.5e9, "gemma3": 3.5e9, "qwen2": 2.2e9}
_READ_SHAPE, _TOY_READ_SHAPE = (65536, 8192), (256, 256)


def generation(library: PyTorch, progress: Progress, chosen: Container[str] = CASES) -> Iterator[Row]:
    """A case that fails does not stop the others. The suite ends with all their errors."""
    library.torch.cuda.empty_cache()
    failures: dict[str, str] = {}
    for cases in groups([case for case in CASES if case in chosen], races.free_bytes(library)):
        with contextlib.ExitStack() as stack:
            fields = _fields(library, cases, stack)
            bandwidth = _read_bandwidth(library)  # The processes are still at their imports.
            failures |= races.prepare(fields, _warm_up, progress)
            yield from races.rows(fields, functools.partial(_race, library, bandwidth), failures, progress)
    races.refuse(failures)


def groups(cases: Sequence[str], free_bytes: float) -> list[list[str]]:
    """Splits the cases into groups whose processes fit in the memory together. A model's cases stay in one group."""
    found: list[list[str]] = []
    room = 0.0
    for family in dict.fromkeys(CASES[case].family for case in cases):
        own = [case for case in cases if CASES[case].family == family]
        needed = _BYTES[family] * (1 + sum(CASES[case].peer == STATIC for case in own))
        if needed > room:
            found.append([])
            room = free_bytes
        found[-1] += own
        room -= needed
    return found


def target_of(row: Row) -> Target | None:
    """Returns what the row should reach on a GPU."""
    if (most := CASES[row.case].most_microseconds) is not None:
        return Target.of_time(row.microseconds, most)
    return row.aiming_at(CASES[row.case].speed).target


def _fields(library: PyTorch, cases: Sequence[str], stack: contextlib.ExitStack) -> dict[str, races.Field]:
    start = functools.partial(races.start_process, library, generators.__name__, stack)
    ours = {family: start(OURS) for family in dict.fromkeys(CASES[case].family for case in cases)}
    peers = {case: {STATIC: start(STATIC)} for case in cases if CASES[case].peer == STATIC}
    return {case: {OURS: ours[CASES[case].family]} | peers.get(case, {}) for case in cases}


def _warm_up(child: Child, case: str, name: str) -> bool:
    child.ask("stay_in", CASES[case].family, name)
    child.ask("warm_up", case)
    return True


def _read_bandwidth(library: PyTorch) -> float:
    """Returns the bytes for each microsecond of a large matrix's row sums, by PyTorch's kernel or ours if faster."""
    shape = _READ_SHAPE if library.on_gpu else _TOY_READ_SHAPE
    sets = input_sets(library, WEIGHTS, lambda: (library.normal(*shape),))
    sums = {OURS: lambda x: tw.sum(x, axis=-1), library.name: lambda x: x.sum(-1)}
    microseconds = timing.race({name: runner_of(library, function, sets) for name, function in sums.items()})
    nbytes = int(sets[0][0].nbytes)
    del sets
    library.torch.cuda.empty_cache()
    return nbytes / min(microseconds.values())


def _race(library: PyTorch, bandwidth: float, case: str, field: races.Field) -> Row:
    turns = {name: functools.partial(child.ask, "turn", case) for name, child in field.items()}
    if CASES[case].peer == GREEDY:
        turns[GREEDY] = functools.partial(field[OURS].ask, "turn", case, True)
    microseconds, nbytes = timing.medians(turns, ROUNDS), field[OURS].ask("weight_bytes")
    row = Row(case, microseconds | {WEIGHTS: nbytes / bandwidth}, distance=field[OURS].ask("distance", case))
    return replace(row.rated(0, nbytes), target=target_of(row) if library.on_gpu else None)
