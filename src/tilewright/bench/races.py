"""The suite of whole models' steps under `optimize_`, beside `torch.compile`.

Each contestant has a few processes, which share its cases. They compile side by side, and are then timed one at a time.
"""

import collections
import contextlib
import functools
import math
import os
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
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
    f"llama-train{FLOAT8}": Case(1.2),
    "llama-infer": Case(1.08, races_takeover=True),
    "gpt2-train": Case(1.08, races_takeover=True),
    "bert-train": Case(1.08, races_takeover=True),
    "vit-train": Case(1.08, races_takeover=True),
    "gemma3-train": Case(None),  # No kernel is tuned to these two.
    "qwen2-train": Case(None),
}
WARM_UP, ROUNDS, TURN = 3, 4, 4
# The first gradients in FP8 may be so many times as far from bfloat16's as torchao's are, or without torchao so far.
_FLOAT8_SLACK, _FLOAT8_DISTANCE = 1.25, 3 / 4

# These are upper bounds on the GPU's memory for a process that compiles, and for one that takes whole steps.
_COMPILING_BYTES, _STEPPING_BYTES = 9e9, 28e9
_SHARES = {OURS: 3 / 16, COMPILED: 9 / 16, TAKEOVER: 2 / 16, LIGER: 2 / 16}  # Each gets this share of the processes.
# The processes fill the cores themselves. Liger is not timed, so it need not tune.
_VARIABLES = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1", "LIGER_FUSED_MOE_AUTOTUNE": "0"}

Field = dict[str, Child]  # The processes of a case, by contestant. Ours is first, and the compiled peer second.


def races(library: PyTorch, progress: Progress, chosen: Container[str] = CASES) -> Iterator[Row]:
    """A case that fails does not stop the others. The suite ends with all their errors."""
    cases = [case for case in CASES if case in chosen and models.can_build(case.partition("-")[0])]
    library.torch.cuda.empty_cache()
    with contextlib.ExitStack() as stack:
        fields = _fields(library, cases, stack)
        failures = prepare(fields, _compile, progress)
        yield from rows(fields, functools.partial(_race_and_leave, library), failures, progress)
    refuse(failures)


def start_process(library: PyTorch, module: str, stack: contextlib.ExitStack, contestant: str) -> Child:
    """Starts a process that runs this module, and that ends with the stack."""
    return stack.enter_context(contextlib.closing(Child(contestant, ("-m", module, library.device), _VARIABLES)))


def prepare(fields: Mapping[str, Field], job: Callable[[Child, str, str], bool], progress: Progress) -> dict[str, str]:
    """Has the processes work through their cases side by side, and returns the error of each case that failed.

    The job takes a process, a case and a contestant. If it returns false, that contestant drops out of the case.
    """
    failures, queues = {}, collections.defaultdict(list)
    for case, field in fields.items():
        for name, child in field.items():
            queues[child].append((case, name))

    def work_through(child: Child) -> None:
        for case, name in queues[child]:
            try:
                if not job(child, case, name):
                    del fields[case][name]
            except (WrongResultError, ChildError) as error:
                failures[case] = str(error)
            progress(f"compiled {case} for {name}")

    progress(f"compiling in {len(queues)} processes")
    _side_by_side(work_through, list(queues))
    return failures


def rows(
    fields: Mapping[str, Field], race: Callable[[str, Field], Row], failures: dict[str, str], progress: Progress
) -> Iterator[Row]:
    """Races each case that has not failed yet, and adds to the failures."""
    for case in (case for case in fields if case not in failures):
        progress(case)
        try:
            yield race(case, fields[case])
        except (WrongResultError, ChildError) as error:
            failures[case] = str(error)


def refuse(failures: Mapping[str, str]) -> None:
    """Raises all the errors as one, if there are any."""
    if failures:
        raise WrongResultError("\n".join(failures.values()))


def free_bytes(library: PyTorch) -> float:
    """Returns the GPU's free memory. The host's models are too small for it to matter."""
    return library.torch.cuda.mem_get_info()[0] if library.on_gpu else math.inf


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


def _fields(library: PyTorch, cases: Sequence[str], stack: contextlib.ExitStack) -> dict[str, Field]:
    """Starts the processes, and deals each contestant's cases out to its own."""
    fields: dict[str, Field] = {case: {} for case in cases}
    has_liger, has_torchao = (library.on_gpu and contestants.is_installed(name) for name in (LIGER, TORCHAO))
    entered = {OURS: cases, COMPILED: cases, LIGER: cases if has_liger else []}
    entered[TAKEOVER] = [case for case in cases if CASES[case].races_takeover]
    room = _room_for(library, _COMPILING_BYTES)
    for name, share in _SHARES.items():
        count = min(round(share * room) or 1, len(entered[name]))
        for first in range(count):
            child = start_process(library, contestants.__name__, stack, name)
            for case in entered[name][first::count]:
                fields[case][TORCHAO if name == COMPILED and has_torchao and case.endswith(FLOAT8) else name] = child
    return fields


def _compile(child: Child, case: str, name: str) -> bool:
    child.ask("enter", case, name, bandwidth.BACKEND)
    return bool(child.ask("compile"))


def _race_and_leave(library: PyTorch, case: str, field: Field) -> Row:
    try:
        return _race(library, case, field)
    finally:
        for child in field.values():
            with contextlib.suppress(ChildError):  # Its next case then fails too.
                child.ask("leave")


def _race(library: PyTorch, case: str, field: Field) -> Row:
    timed, peaks = {name: child for name, child in field.items() if name != LIGER}, {}
    names, peer = {child: name for name, child in field.items()}, list(timed)[1]

    def start(child: Child) -> Any:
        child.ask("enter", case, names[child], bandwidth.BACKEND)
        if names[child] != LIGER:
            return child.ask("start", WARM_UP)
        child.ask("start", 1)
        child.ask("turn", 1)
        peaks[LIGER] = child.ask("peak_bytes")
        return child.ask("leave")

    reference = _sample_in_16_bits(case, field[OURS]) if case.endswith(FLOAT8) and peer == TORCHAO else None
    starting = list(field.values())
    if LIGER in field and _room_for(library, _STEPPING_BYTES) < len(field):
        start(starting.pop())
    ours, theirs = ([library.torch.tensor(x)] for x in _side_by_side(start, starting)[:2])
    most, judge = _FLOAT8_DISTANCE if case.endswith(FLOAT8) else CASES[case].most_distance, peer
    if reference is not None:  # Two ways to round to FP8 are further from each other than either is from the truth.
        peers, theirs, judge = theirs, [library.torch.tensor(reference)], "bfloat16"
        most = _FLOAT8_SLACK * models.distance(library, f"{case} under {peer}", peers, theirs, judge, math.inf)
    apart = models.distance(library, case, ours, theirs, judge, most)
    microseconds = timing.medians({name: functools.partial(x.ask, "turn", TURN) for name, x in timed.items()}, ROUNDS)
    if library.on_gpu:
        peaks = {name: child.ask("peak_bytes") for name, child in timed.items()} | peaks
    our_losses, losses = (library.torch.tensor(timed[name].ask("losses")) for name in (OURS, peer))
    summary = models.compared_losses(our_losses, losses) if len(losses) else None
    row = Row(case, microseconds, distance=apart, losses=summary, peak_bytes=peaks or None)
    return replace(row, target=target_of(row, library.on_gpu))


def _sample_in_16_bits(case: str, ours: Child) -> Any:
    ours.ask("enter", case.removesuffix(FLOAT8), OURS, bandwidth.BACKEND)
    return ours.ask("start", 1)


def _room_for(library: PyTorch, nbytes: float) -> int:
    """Returns how many jobs can run at once, if each takes a core and this much of the GPU's free memory."""
    return max(int(min(len(os.sched_getaffinity(0)), free_bytes(library) / nbytes)), 1)


def _side_by_side(job: Callable[[Child], Any], children: Sequence[Child]) -> list[Any]:
    """Returns the job's result for each process."""
    with ThreadPoolExecutor(len(children) or 1) as pool:
        try:
            return list(pool.map(job, children))
        except KeyboardInterrupt:
            for child in children:
                child.kill()  # The pool would wait for them.
            raise
