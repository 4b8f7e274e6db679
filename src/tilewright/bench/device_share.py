"""Measures how much of a step's device time is in Tilewright's kernels."""

import collections
from collections.abc import Callable, Iterable
from typing import Any

from tilewright.bench.results import Share

_OURS, _OPTIMIZER = "tw_", "Optimizer."
_OTHERS_NAMED = 8


def profiled(library: Any, step: Callable[[], Any]) -> Share | None:
    """Takes one step under PyTorch's profiler. On the host there are no kernels, and so no share."""
    profiler = library.torch.profiler
    activities = [profiler.ProfilerActivity.CPU, *[profiler.ProfilerActivity.CUDA] * library.on_gpu]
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
    others = {name: time / total for name, time in microseconds.items() if not name.startswith(_OURS)}
    longest = sorted(others.items(), key=lambda item: -item[1])[:_OTHERS_NAMED]
    return Share(1 - sum(others.values()), {name: part for name, part in longest if part > 1e-4})


def _is_left_out(event: Any) -> bool:
    while event is not None and not ("attention" in event.name.lower() or event.name.startswith(_OPTIMIZER)):
        event = event.cpu_parent
    return event is not None
