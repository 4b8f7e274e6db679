"""The suite of whole models' steps under `optimize_`, beside `torch.compile`.

Each contestant of each case has a process of its own. They compile side by side, and are then timed one at a time.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from msgspec.structs import replace

from tilewright.bench import bandwidth, contestants, models, timing
from tilewright.bench.accuracy import WrongResultError
from tilewright.bench.children import Child, ChildError
from tilewright.bench.contestants import COMPILED, FLOAT8, LIGER, TAKEOVER, TORCHAO
from tilewright.bench.libraries import PyTorch
from tilewright.bench.results import OURS, Progress, Row, Target


class Case(NamedTuple):
    """What a race asks for.

    Attributes:
        speed: The target beside the compiled peer.
        races_takeover: Whether the takeover alone runs too, and must be no faster.
        most_distance: How far the first gradients may be from the peer's, if more than rounding explains.
    """

    speed: float | None
    races_takeover: bool = False
    most_distance: float = 0.0


CASES = {
    "llama-train": Case(1.08),
    "qwen3-train": Case(1.18),
    "moe-train": Case(1.4, most_distance=1 / 3),  # A rounding can send a token to another expert.
    "lora-train": Case(1.4),
    "padded-train": Case(1.9),
    f"llama-train{FLOAT8}": Case(1.2, most_distance=1 / 2),  # The two scale their operands in different blocks.
    "llama-infer": Case(1.08, races_takeover=True),
    "gpt2-train": Case(1.08, races_takeover=True),
    "bert-train": Case(1.08, races_takeover=True),
    "vit-train": Case(1.08, races_takeover=True),
    "gemma3-train": Case(None),  # No kernel is tuned to these two.
    "qwen2-train": Case(None),
}
WARM_UP, ROUNDS, TURN = 3, 4, 5

# These are upper bounds on the GPU's memory for an idle process, one that compiles, and one that takes whole steps.
_IDLE_BYTES, _COMPILING_BYTES, _STEPPING_BYTES = 0.8e9, 8e9, 28e9
_MOST_CONTESTANTS = 4
# The processes fill the cores themselves.
_VARIABLES = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}

Field = dict[str, Child]  # The processes of a case, by contestant. Ours is first, and the compiled peer second.


def races(library: PyTorch, progress: Progress, chosen: Container[str] = CASES) -> Iterator[Row]:
    """A case that fails does not stop the others. The suite ends with all their errors."""
    cases = [case for case in CASES if case in chosen and models.can_build(case.partition("-")[0])]
    library.torch.cuda.empty_cache()
    together = _room_for(library, _MOST_CONTESTANTS * _IDLE_BYTES, reserved=2 * _STEPPING_BYTES)
    failures: list[str] = []
    for first in range(0, len(cases), together):
        with contextlib.ExitStack() as stack:
            fields = {case: _field(library, case, stack) for case in cases[first : first + together]}
            progress(f"compiling in {sum(map(len, fields.values()))} processes")
            failed = _compile(library, fields)
            failures += failed.values()
            for case in (case for case in fields if case not in failed):
                progress(case)
                try:
                    row = _race(library, case, fields[case])
                except (WrongResultError, ChildError) as error:
                    failures.append(str(error))
                    continue
                finally:
                    for child in fields[case].values():
                        child.close()
                yield row
    if failures:
        raise WrongResultError("\n".join(failures))


def target_of(row: Row, on_gpu: bool) -> Target | None:
    """Returns all that a step should reach. Only the loss has a target on the host."""
    targets, peer, speed = [], next(iter(row.speedups)), CASES[row.case].speed
    if on_gpu and speed and row.case.endswith(FLOAT8) == (peer == TORCHAO):
        targets.append(Target.of_speed(row.microseconds, peer, speed))
    if on_gpu and TAKEOVER in row.microseconds:
        targets.append(Target.of_speed(row.microseconds, TAKEOVER, 1.0))
    if row.peak_bytes and LIGER in row.peak_bytes:
        targets.append(Target("Liger's peak", row.peak_bytes[OURS] <= row.peak_bytes[LIGER]))
    if row.losses is not None:
        targets.append(models.loss_target(row.losses, on_gpu or row.case.endswith(FLOAT8)))
    return functools.reduce(Target.__and__, targets) if targets else None


def _field(library: PyTorch, case: str, stack: contextlib.ExitStack) -> Field:
    has_torchao = case.endswith(FLOAT8) and library.on_gpu and contestants.is_installed(TORCHAO)
    names = [OURS, TORCHAO if has_torchao else COMPILED, *[TAKEOVER] * CASES[case].races_takeover]
    if library.on_gpu and contestants.is_installed(LIGER):
        names.append(LIGER)
    field = {}
    for name in names:
        arguments = "-m", contestants.__name__, library.device, case, name, bandwidth.BACKEND
        field[name] = stack.enter_context(contextlib.closing(Child(f"{case}, {name}", arguments, _VARIABLES)))
    return field


def _compile(library: PyTorch, fields: Mapping[str, Field]) -> dict[str, str]:
    """Drops the contestants that lack their model, and returns the error of each case that failed."""
    failed, jobs = {}, [(case, name) for case, field in fields.items() for name in field]

    def compile_one(case: str, name: str) -> None:
        try:
            if not fields[case][name].ask("compile"):
                fields[case].pop(name).close()
        except ChildError as error:
            failed[case] = str(error)

    jobs.sort(key=lambda job: job[1] == LIGER)  # The short jobs go last.
    width = _room_for(library, _COMPILING_BYTES, reserved=len(jobs) * _IDLE_BYTES)
    _side_by_side(width, [functools.partial(compile_one, *job) for job in jobs], fields.values())
    for child in (child for case in failed for child in fields[case].values()):
        child.close()
    return failed


def _race(library: PyTorch, case: str, field: Field) -> Row:
    timed, peaks = {name: child for name, child in field.items() if name != LIGER}, {}
    peer = list(timed)[1]

    def weigh_liger() -> None:
        with contextlib.closing(field[LIGER]) as liger:
            liger.ask("start", 1)
            liger.ask("turn", 1)
            peaks[LIGER] = liger.ask("peak_bytes")

    jobs: list[Callable[[], Any]] = [functools.partial(child.ask, "start", WARM_UP) for child in timed.values()]
    if LIGER in field:
        if _room_for(library, _STEPPING_BYTES) < len(field):
            weigh_liger()
        else:
            jobs.append(weigh_liger)
    ours, theirs = ([library.torch.tensor(x)] for x in _side_by_side(len(jobs), jobs, [field])[:2])
    apart = models.distance(library, case, ours, theirs, peer, CASES[case].most_distance)
    microseconds = timing.medians({name: functools.partial(x.ask, "turn", TURN) for name, x in timed.items()}, ROUNDS)
    if library.on_gpu:
        peaks = {name: child.ask("peak_bytes") for name, child in timed.items()} | peaks
    our_losses, losses = (library.torch.tensor(timed[name].ask("losses")) for name in (OURS, peer))
    summary = models.compared_losses(our_losses, losses) if len(losses) else None
    row = Row(case, microseconds, distance=apart, losses=summary, peak_bytes=peaks or None)
    return replace(row, target=target_of(row, library.on_gpu))


def _room_for(library: PyTorch, nbytes: float, reserved: float = 0.0) -> int:
    """Returns how many jobs can run at once, if each takes a core and this much of the GPU's free memory."""
    count = len(os.sched_getaffinity(0))
    if library.on_gpu:
        count = min(count, int((library.torch.cuda.mem_get_info()[0] - reserved) // nbytes))
    return max(count, 1)


def _side_by_side(width: int, jobs: Sequence[Callable[[], Any]], fields: Iterable[Field]) -> list[Any]:
    """Returns the results of jobs that wait for the processes of `fields`."""
    with ThreadPoolExecutor(width) as pool:
        try:
            return list(pool.map(lambda job: job(), jobs))
        except BaseException:
            for child in [child for field in fields for child in field.values()]:
                child.kill()  # The pool would wait for them.
            raise
