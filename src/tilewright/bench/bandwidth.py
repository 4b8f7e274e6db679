"""The suite of memory-bound operators, beside the library's own, eager and compiled, and beside a plain copy."""

import contextlib
import functools
from collections.abc import Container, Iterator
from typing import Any

from tilewright.bench import timing
from tilewright.bench.accuracy import Errors, check
from tilewright.bench.contest import input_sets, runner_of
from tilewright.bench.libraries import Library, PyTorch
from tilewright.bench.memory_cases import CASES, PLAIN, Case
from tilewright.bench.results import EAGER, OURS, Progress, Row, Target
from tilewright.bench.timing import Contestant, InputSets, Runner

COMPILED, COPY = "torch.compile", "copy"
BACKEND = "inductor"
LEAST_OF_BEST_PEER = 0.97
LEAST_OF_EAGER = {"zero_": 1.25}

# An entry has the runners, our errors, and the fewest bytes that a call must move.
Entry = tuple[dict[str, Runner], Errors, int]


def bandwidth(library: Library, progress: Progress, chosen: Container[str] = CASES) -> Iterator[Row]:
    shape = PLAIN[not library.on_gpu]
    copies = input_sets(library, COPY, lambda: (library.normal(*shape), library.unwritten(*shape)))
    reference = runner_of(library, lambda x, y: library.copy(y, x), copies)
    for name, case in CASES.items():
        if name in chosen and (case.in_numpy or isinstance(library, PyTorch)):
            progress(name)
            yield _row(library, name, case, reference, _bytes(*copies[0]))


def _row(library: Library, name: str, case: Case, reference: Runner, copied_bytes: int) -> Row:
    m, n = case.sizes[not library.on_gpu]
    with _on_a_side_stream(library) if case.backward and library.on_gpu else contextlib.nullcontext():
        sets = input_sets(library, name, lambda: case.arrays(library, m, n))
        runners, errors, nbytes = (_backward if case.backward else _forward)(library, name, case, sets)
    microseconds = timing.race({OURS: runners[OURS], COPY: reference} | runners)
    microseconds[COPY] *= nbytes / copied_bytes  # this scales to as many bytes, so a speed is a ratio of bandwidths
    target = target_of(name, microseconds) if library.on_gpu else None
    rate = nbytes / microseconds[OURS] * 1e6
    return Row(f"{name}, {m} x {n}", microseconds, errors, bytes_per_second=rate, target=target)


def target_of(name: str, microseconds: dict[str, float]) -> Target | None:
    """Returns what the case of this name should reach on a GPU."""
    if (least := CASES[name].least) is None:
        return None
    best = min(EAGER, COMPILED, key=microseconds.__getitem__)
    target = Target.of_speed(microseconds, COPY, least) & Target.of_speed(microseconds, best, LEAST_OF_BEST_PEER)
    return target & Target.of_speed(microseconds, EAGER, LEAST_OF_EAGER[name]) if name in LEAST_OF_EAGER else target


def _forward(library: Library, name: str, case: Case, sets: InputSets) -> Entry:
    eager, arrays = functools.partial(case.eager, library), sets[-1]
    runners, wide = (
        {OURS: runner_of(library, case.ours, sets), EAGER: runner_of(library, eager, sets)},
        map(library.widen, arrays),
    )
    result = runners[OURS].result()
    nbytes = _bytes(*arrays, result)
    ours = library.widen(result)  # this copies it before the peer writes to the same output
    if result.shape:
        errors = check(name, ours, runners[EAGER].result(), eager(*wide))
    else:  # one rounded number would hide much, so the terms of a mean loss are checked with it
        exact = list(wide)
        means = (case.ours, arrays, ours), (eager, arrays, runners[EAGER].result()), (eager, exact, eager(*exact))
        errors = check(name, *(library.join([f(*x, reduction="none"), mean[None]]) for f, x, mean in means))
    if isinstance(library, PyTorch):
        library.torch.compiler.reset()
        compiled = library.torch.compile(case.compiled or case.eager, backend=BACKEND, dynamic=False, fullgraph=True)
        runners[COMPILED] = runner_of(library, functools.partial(compiled, library), sets)
    return runners, errors, nbytes


def _backward(library: Any, name: str, case: Case, sets: InputSets) -> Entry:
    eager, grad = functools.partial(case.eager, library), library.torch.autograd.grad
    seeds = [library.normal(*eager(*arrays).shape) for arrays in sets]

    def recorded(function: Contestant, arrays: Any, seed: Any) -> tuple[Any, ...]:
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in arrays]
        return function(*leaves), [x for x in leaves if x.requires_grad], seed

    def runner(function: Contestant) -> Runner:
        graphs = [recorded(function, *pair) for pair in zip(sets, seeds, strict=True)]
        return runner_of(library, functools.partial(grad, retain_graph=True), graphs)

    runners = {OURS: runner(case.ours), EAGER: runner(eager)}
    ours, exact = runners[OURS].result(), grad(*recorded(eager, map(library.widen, sets[-1]), library.widen(seeds[-1])))
    errors = [check(name, *results) for results in zip(ours, runners[EAGER].result(), exact, strict=True)]
    return runners, errors[0], _bytes(sets[-1][0], seeds[-1], *ours)


@contextlib.contextmanager
def _on_a_side_stream(library: Any) -> Iterator[None]:
    """The default stream cannot be captured, and a backward pass runs on the stream of its forward pass."""
    library.synchronize()
    with library.torch.cuda.stream(library.torch.cuda.Stream()):
        yield
    library.synchronize()


def _bytes(*arrays: Any) -> int:
    return sum({id(array): array.nbytes for array in arrays}.values())
