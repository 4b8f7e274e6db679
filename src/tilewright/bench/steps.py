"""The suite of whole models' steps, eager and taken over by turns, and our share of their device time."""

import collections
import contextlib
import copy
import functools
import gc
import itertools
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from tilewright.bench import models, timing
from tilewright.bench.libraries import PyTorch
from tilewright.bench.models import Batch, Decoding, Inference, Training, distance, taken_over
from tilewright.bench.results import EAGER, OURS, Calls, Progress, Row, Share, Target

# These are the target speeds. Training comes last in its family, because it changes the model that they share.
SPEEDS = {"gpt2-train": 1.5, "bert-train": 1.25, "llama-infer": 1.08, "llama-decode": 0.85, "llama-train": 1.10}
MOST_MEMORY, LEAST_SHARE = 1.02, 0.9

WARM_UP, ROUNDS, TURN = 2, 6, 8  # they make fifty steps in all
PROMPT = 128

Step = Callable[[], Any]

_OUR_PREFIX, _OPTIMIZER = "tw_", "Optimizer."
_OTHERS_NAMED = 8


def steps(library: PyTorch, progress: Progress, chosen: Container[str] = SPEEDS) -> Iterator[Row]:
    cases = [case for case in SPEEDS if case in chosen]
    for family, group in itertools.groupby(cases, lambda case: case.partition("-")[0]):
        progress(family)
        model, batch = models.build(library, family)
        for case in group:
            progress(case)
            row = _MEASURES[case.partition("-")[2]](library, case, model, batch)
            yield replace(row, target=target_of(row, library.on_gpu))
        del model, batch


def target_of(row: Row, on_gpu: bool) -> Target | None:
    """Returns all that a step should reach. Only the loss has a target on the host."""
    targets = [Target.of_speed(row.microseconds, EAGER, SPEEDS[row.case])] if on_gpu else []
    if row.peak_memory is not None:
        targets.append(Target(f"peak {MOST_MEMORY}x", row.peak_memory <= MOST_MEMORY))
    if on_gpu and not row.case.endswith("decode"):
        targets.append(Target(f"share {LEAST_SHARE:.0%}", row.share is not None and row.share.ours >= LEAST_SHARE))
    if row.losses is not None:
        targets.append(models.loss_target(row.losses, on_gpu))
    return functools.reduce(Target.__and__, targets) if targets else None


def _train(library: PyTorch, case: str, model: Any, batch: Batch) -> Row:
    """Each contestant trains a copy of its own, so the steps that are timed also give the two runs of losses."""
    torch = library.torch
    ours, eager = Training(torch, copy.deepcopy(model), batch), Training(torch, model, batch)
    _check(library, case, ours, eager)
    apart = distance(library, case, ours.mean_gradients(), eager.mean_gradients())
    row = _race(library, case, ours, eager, twin_bytes=eager.resident_bytes())
    losses = models.compared_losses(torch.stack(ours.losses), torch.stack(eager.losses))
    with taken_over(library, force=True):
        forced = ours()
        share = _profiled(library, ours)
    distance(library, f"{case} with force=True", [forced], [eager()])
    return replace(row, distance=apart, losses=losses, share=share)


def _infer(library: PyTorch, case: str, model: Any, batch: Batch) -> Row:
    step = Inference(library.torch, model, batch)
    apart, row = _check(library, case, step, step), _race(library, case, step, step)
    _check(library, f"{case} with force=True", step, step, force=True)
    with taken_over(library, force=True):
        return replace(row, distance=apart, share=_profiled(library, step))


def _decode(library: PyTorch, case: str, model: Any, batch: Batch) -> Row:
    """The caches only grow, so Tilewright meets each length once, as it would in use."""
    calls, tokens = WARM_UP + ROUNDS * TURN + 2, batch["input_ids"]
    tokens = tokens.view(1, -1).repeat(1, 1 + (PROMPT + calls) // tokens.numel())[:, : PROMPT + calls - 1]
    ours, eager, scout = (Decoding(library.torch, model, tokens, PROMPT) for _ in range(3))
    for _ in range(calls):
        scout()  # whatever PyTorch prepares for a length, it must not charge to the first contestant to get there
    del scout
    _check(library, case, ours, eager)
    _check(library, case, ours, eager)
    row = _race(library, case, ours, eager)
    return replace(row, distance=_check(library, case, ours, eager))


_MEASURES = {"train": _train, "infer": _infer, "decode": _decode}


def _check(library: PyTorch, case: str, ours: Step, eager: Step, force: bool = False) -> float:
    """Takes a step of each, and gives the distance between their results."""
    with taken_over(library, force or not library.on_gpu):
        result = ours()
    return distance(library, case, [result], [eager()])


def _race(library: PyTorch, case: str, ours: Step, eager: Step, twin_bytes: int = 0) -> Row:
    """Each has taken its first step. `twin_bytes` of the device's memory belong to the other contestant."""
    cuda, peaks = library.torch.cuda, {}
    # On the host the takeover would decline toy sizes, and leave nothing to compare.
    use = functools.partial(taken_over, library, not library.on_gpu)

    def turn(name: str, step: Step, context: Callable[[], Any]) -> float:
        with context():
            if library.on_gpu:
                cuda.reset_peak_memory_stats()
            microseconds = models.microseconds_per_step(library, step, TURN)
        if library.on_gpu:
            peaks[name] = cuda.max_memory_allocated() - twin_bytes
        return microseconds

    for _ in range(WARM_UP - 1):
        with use() as report:
            ours()
        eager()
    gc.collect()  # an earlier model must not count in the peaks
    contestants = (OURS, ours, use), (EAGER, eager, contextlib.nullcontext)
    microseconds = timing.medians({each[0]: functools.partial(turn, *each) for each in contestants}, ROUNDS)
    return Row(case, microseconds, calls=Calls.of(report), peak_memory=peaks[OURS] / peaks[EAGER] if peaks else None)


def _profiled(library: PyTorch, step: Callable[[], Any]) -> Share | None:
    """Takes one step under PyTorch's profiler. On the host there are no kernels, and so no share."""
    profiler = library.torch.profiler
    activities = [profiler.ProfilerActivity.CPU, *([profiler.ProfilerActivity.CUDA] if library.on_gpu else [])]
    library.synchronize()
    with profiler.profile(activities=activities) as profile:
        step()
        library.synchronize()
    return share_of(profile.events())


def share_of(events: Iterable[Any]) -> Share | None:
    """Returns our share outside attention and the optimizer, which are known by the operators that launch them."""
    microseconds: dict[str, float] = collections.defaultdict(float)
    left_out = {}
    for event in events:
        if event.device_type.name == "CPU":
            if event.kernels and _is_left_out(event):
                left_out[event.id] = event.kernels  # the profiler's own events may repeat those of an operator
        elif not (event.is_user_annotation or event.name.startswith(_OPTIMIZER)):
            microseconds[event.name] += event.time_range.elapsed_us()
    for kernels in left_out.values():
        for kernel in kernels:
            if kernel.name in microseconds:
                microseconds[kernel.name] -= kernel.duration
    if (total := sum(microseconds.values())) <= 0:
        return None
    others = {name: time / total for name, time in microseconds.items() if not name.startswith(_OUR_PREFIX)}
    longest = sorted(others.items(), key=lambda item: -item[1])[:_OTHERS_NAMED]
    return Share(1 - sum(others.values()), {name: part for name, part in longest if part > 1e-4})


def _is_left_out(event: Any) -> bool:
    while event is not None and not ("attention" in event.name.lower() or event.name.startswith(_OPTIMIZER)):
        event = event.cpu_parent
    return event is not None
