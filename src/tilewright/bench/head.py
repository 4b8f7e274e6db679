"""The suite of `linear_cross_entropy` with both its passes, beside `torch.compile` and Liger."""

import functools
import importlib
import importlib.util
import math
import time
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from tilewright.bench import bandwidth, timing
from tilewright.bench.accuracy import Errors, WrongResultError, check
from tilewright.bench.bandwidth import COMPILED
from tilewright.bench.contest import bytes_of, runner_of
from tilewright.bench.libraries import Library, PyTorch
from tilewright.bench.results import OURS, Progress, Row, Target
from tilewright.bench.timing import Contestant, HostRunner, Runner
from tilewright.ops.head.loss import linear_cross_entropy

LIGER, LIGER_LARGE, ALL_LABELLED = "Liger", "Liger, large chunks", "all rows"
LEAST, LEAST_OF_ALL_LABELLED, MOST_BYTES = 1.05, 1.7, 2.2e9

_IGNORED = -100
_LARGE_CHUNK_ROWS = 8192
_EXACT_LOGITS = 1 << 28  # The float64 answer is computed this many logits at a time.
_LOSS_TOLERANCE = 2e-4


class Case(NamedTuple):
    """The share `ignored` of the rows has no label. `goals` names the targets: "speed", "memory" or "skipping"."""

    name: str
    rows: int
    classes: int
    features: int
    ignored: float = 0.0
    softcap: float | None = None
    goals: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.name}, {self.rows} x {self.classes} x {self.features}"

    def inputs(self, library: PyTorch) -> tuple[Any, ...]:
        """Returns x and a weight whose logits are of order one, and the targets."""
        library.seed(str(self))
        x, weight, _ = library.layer(self.rows, self.classes, self.features)
        target = library.indices(self.classes, self.rows)
        target[library.normal(self.rows).argsort()[: round(self.ignored * self.rows)]] = _IGNORED
        return x, weight, target


CASES = [
    Case("Llama 3.2 1B", 8192, 128256, 2048, goals=("speed", "memory")),
    Case("half ignored", 8192, 128256, 2048, ignored=0.5, goals=("skipping",)),
    Case("ten times the rows", 81920, 128256, 2048, goals=("memory",)),
    Case("few rows", 512, 128256, 2048),
    Case("GPT-2", 16384, 50257, 768),
    Case("Llama 3 8B", 8192, 128256, 4096),
    Case("Gemma 2 2B, soft cap", 8192, 256000, 2304, softcap=30.0),
]
_ON_THE_HOST = [Case("small", 256, 1000, 64, ignored=0.5)]


class _SynchronizedRunner(HostRunner):
    """Plain calls on a GPU, for a contestant that reads device values and so cannot be captured."""

    def __init__(self, library: Library, contestant: Contestant, inputs: tuple[Any, ...]) -> None:
        super().__init__(contestant, [inputs])
        self._library = library

    def seconds(self, passes: int) -> float:
        self._library.synchronize()
        start = time.perf_counter()
        super().seconds(passes)
        self._library.synchronize()
        return time.perf_counter() - start


def head(library: Library, progress: Progress, chosen: Container[str] | None = None) -> Iterator[Row]:
    assert isinstance(library, PyTorch)
    for case in CASES if library.on_gpu else _ON_THE_HOST:
        if chosen is None or str(case) in chosen:
            progress(str(case))
            yield _measure(library, case)


def _measure(library: PyTorch, case: Case) -> Row:
    torch, inputs = library.torch, case.inputs(library)
    torch.compiler.reset()
    compiled = torch.compile(_plain, backend=bandwidth.BACKEND, dynamic=False, fullgraph=True)
    ours = _both_passes(torch, functools.partial(linear_cross_entropy, softcap=case.softcap))
    peer = _both_passes(torch, functools.partial(compiled, torch, softcap=case.softcap))
    extra_bytes = _extra_bytes(torch, ours, inputs) if library.on_gpu else 0

    # The weight alone exceeds the L2 cache, so one set of inputs is enough.
    runners = {OURS: runner_of(library, ours, [inputs]), COMPILED: runner_of(library, peer, [inputs])}
    errors = _checked(case, runners[OURS].result(), runners[COMPILED].result(), _exact(torch, case, *inputs))
    runners |= _ligers(library, case, inputs)
    if case.ignored:
        runners[ALL_LABELLED] = runner_of(library, ours, [(*inputs[:2], inputs[2].clamp(min=0))])
    microseconds = timing.race(runners)

    targets = []
    if "speed" in case.goals:
        targets += [Target.of_speed(microseconds, name, LEAST) for name in runners if name not in (OURS, ALL_LABELLED)]
    if "skipping" in case.goals:
        targets.append(Target.of_speed(microseconds, ALL_LABELLED, LEAST_OF_ALL_LABELLED))
    if "memory" in case.goals:
        targets.append(Target(f"{MOST_BYTES / 1e9:g} GB (took {extra_bytes / 1e9:.2f})", extra_bytes <= MOST_BYTES))
    labelled = int((inputs[2] != _IGNORED).sum())
    row = Row(str(case), microseconds, errors).rated(6 * labelled * case.classes * case.features)
    return replace(row, target=functools.reduce(Target.__and__, targets)) if targets else row


def _plain(torch: Any, x: Any, weight: Any, target: Any, softcap: float | None, reduction: str = "mean") -> Any:
    logits = (x @ weight.T).to(torch.promote_types(x.dtype, torch.float32))
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    return torch.nn.functional.cross_entropy(logits, target, reduction=reduction)


def _both_passes(torch: Any, loss_of: Contestant) -> Contestant:
    def step(x: Any, weight: Any, target: Any) -> tuple[Any, ...]:
        leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
        loss = loss_of(*leaves, target)
        return loss.detach(), *torch.autograd.grad(loss, leaves)

    return step


def _ligers(library: PyTorch, case: Case, inputs: tuple[Any, ...]) -> dict[str, Runner]:
    """Liger runs as it comes, and again with chunks that are as large as ours. It is left out where it is missing."""
    if not library.on_gpu or importlib.util.find_spec("liger_kernel") is None:
        return {}
    function = importlib.import_module("liger_kernel.transformers.functional").liger_fused_linear_cross_entropy
    large = math.ceil(case.classes / case.features * min(1, _LARGE_CHUNK_ROWS / case.rows))
    runners: dict[str, Runner] = {}
    for name, keywords in {LIGER: {}, LIGER_LARGE: {"chunk_mem_const": large}}.items():
        step = _both_passes(library.torch, functools.partial(function, softcap=case.softcap, **keywords))
        runners[name] = _SynchronizedRunner(library, step, inputs)
    return runners


def _extra_bytes(torch: Any, step: Contestant, inputs: tuple[Any, ...]) -> int:
    """Returns the peak of PyTorch's allocations during a step, less the gradients."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = step(*inputs)
    return int(torch.cuda.max_memory_allocated() - before - bytes_of(*results))


def _exact(torch: Any, case: Case, x: Any, weight: Any, target: Any) -> tuple[Any, ...]:
    """Computes the loss and the gradients in float64, some rows at a time."""
    step = _both_passes(torch, functools.partial(_plain, torch, softcap=case.softcap, reduction="sum"))
    weight, rows, count = weight.double(), _EXACT_LOGITS // case.classes, (target != _IGNORED).sum()
    loss, dx, dw = 0, list[Any](), 0
    for some_x, some_targets in zip(x.split(rows), target.split(rows), strict=True):
        own_loss, own_dx, own_dw = step(some_x.double(), weight, some_targets)
        loss, dx, dw = loss + own_loss, [*dx, own_dx], dw + own_dw
    return loss / count, torch.cat(dx) / count, dw / count


def _checked(case: Case, ours: tuple[Any, ...], peer: tuple[Any, ...], exact: tuple[Any, ...]) -> Errors:
    """Returns the errors of dW. The error of one number is a matter of luck, so the loss has a fixed tolerance."""
    if not abs(ours[0] / exact[0] - 1) <= _LOSS_TOLERANCE:
        raise WrongResultError(f"{case}: the loss is {float(ours[0]):.6g}, and float64 gives {float(exact[0]):.6g}")
    check(f"{case}, dx", ours[1], peer[1], exact[1])
    return check(f"{case}, dW", ours[2], peer[2], exact[2])
