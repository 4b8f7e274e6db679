"""The suite of memory-bound operators, beside the library's own, eager and compiled, and beside a plain copy."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.bench import timing, user
from tilewright.bench.accuracy import Errors, check
from tilewright.bench.contest import bytes_of, input_sets, runner_of
from tilewright.bench.libraries import Library, PyTorch
from tilewright.bench.results import EAGER, OURS, Progress, Row, Target
from tilewright.bench.timing import Contestant, InputSets, Runner

Sizes = tuple[int, int]

PLAIN: tuple[Sizes, Sizes] = (16384, 8192), (512, 256)

COMPILED, COPY = "torch.compile", "copy"
BACKEND = "inductor"
LEAST_OF_BEST_PEER = 0.97
LEAST_OF_EAGER = {"zero_": 1.25}

# An entry has the runners, our errors, and the fewest bytes that a call must move.
Entry = tuple[dict[str, Runner], Errors, int]


class Case(NamedTuple):
    """One operator on a matrix.

    Attributes:
        arrays: Makes the arguments, given the library and the matrix's rows and columns.
        ours: Takes the arguments, and returns the result.
        eager: The same, with the library in front.
        compiled: What `torch.compile` is given, if not `eager`. It may allocate its result, which suits it best.
        sizes: The matrix on a GPU, and on the host.
        least: The least share of a plain copy's bandwidth on a GPU. A case without one has no target.
        backward: Whether it is the gradients of all the float arguments that are timed.
        in_numpy: Whether NumPy can be the peer.
    """

    arrays: Callable[[Any, int, int], tuple[Any, ...]]
    ours: Contestant
    eager: Contestant
    compiled: Contestant | None = None
    sizes: tuple[Sizes, Sizes] = PLAIN
    least: float | None = 0.9
    backward: bool = False
    in_numpy: bool = False


def _matrix(library: Any, m: int, n: int) -> tuple[Any, ...]:
    return (library.normal(m, n),)


def _matrix_and_output(library: Any, m: int, n: int) -> tuple[Any, ...]:
    return library.normal(m, n), library.unwritten(m, n)


def _sum(other: Callable[[int, int], tuple[int, ...]]) -> Case:
    add = user.adder()
    return Case(
        lambda library, m, n: (library.normal(m, n), library.normal(*other(m, n)), library.unwritten(m, n)),
        lambda a, b, out: add(a, b, out=out),
        lambda library, a, b, out: library.add(a, b, out=out),
        lambda _, a, b, out: a + b,
        in_numpy=True,
    )


def _softmax(sizes: tuple[Sizes, Sizes], least: float | None) -> Case:
    return Case(_matrix, lambda x: tw.softmax(x), lambda _, x: x.softmax(-1), sizes=sizes, least=least)


_gelu = user.gelu_operator()

CASES = {
    "copy_": Case(
        _matrix_and_output,
        lambda x, y: tw.copy_(y, x),
        lambda library, x, y: library.copy(y, x),
        least=None,
        in_numpy=True,
    ),
    "zero_": Case(
        lambda library, m, n: (library.unwritten(m, n),),
        lambda y: tw.zero_(y),
        lambda library, y: library.zero(y),
        in_numpy=True,
    ),
    "add": _sum(lambda m, n: (m, n)),
    "add a row vector": _sum(lambda m, n: (n,)),
    "transposed copy": Case(
        lambda library, m, n: (library.normal(m, n), library.unwritten(n, m)),
        lambda x, y: tw.copy_(y, x.T),
        lambda library, x, y: library.copy(y, x.T),
        lambda _, x, y: x.T.contiguous(),
        in_numpy=True,
    ),
    "erf GELU": Case(
        _matrix_and_output, lambda x, y: _gelu(x, out=y), lambda library, x, _: library.gelu(x, False), least=0.75
    ),
    "row sums": Case(_matrix, lambda x: tw.sum(x, 1), lambda _, x: x.sum(1)),
    "column sums": Case(_matrix, lambda x: tw.sum(x, 0), lambda _, x: x.sum(0)),
    "RMSNorm": Case(
        lambda library, m, n: (library.normal(m, n), library.normal(n)),
        lambda x, weight: tw.rms_norm(x, weight, eps=1e-6),
        lambda library, x, weight: library.functional.rms_norm(x, weight.shape, weight, 1e-6),
        sizes=((32768, 4096), (512, 256)),
    ),
    "LayerNorm": Case(
        lambda library, m, n: (library.normal(m, n), library.normal(n), library.normal(n)),
        lambda x, weight, bias: tw.layer_norm(x, weight, bias),
        lambda library, x, weight, bias: library.functional.layer_norm(x, weight.shape, weight, bias),
        sizes=((131072, 768), (1024, 96)),
    ),
    "softmax": _softmax(((32768, 4096), (512, 256)), 0.9),
    "softmax of long rows": _softmax(((1024, 131072), (16, 8192)), 0.75),
    "softmax of odd rows": _softmax(((4096, 50257), (128, 1001)), None),
    "cross-entropy": Case(
        lambda library, m, n: (library.normal(m, n), library.indices(n, m)),
        lambda logits, target, **keywords: tw.cross_entropy(logits, target, **keywords),
        lambda library, logits, target, **keywords: library.functional.cross_entropy(logits, target, **keywords),
        sizes=((2048, 128256), (128, 1000)),
    ),
}
CASES |= {
    f"{name} backward": CASES[name]._replace(least=None, backward=True)
    for name in ("RMSNorm", "LayerNorm", "softmax", "cross-entropy")
}


def bandwidth(library: Library, progress: Progress, chosen: Container[str] = CASES) -> Iterator[Row]:
    shape = PLAIN[not library.on_gpu]
    copies = input_sets(library, COPY, lambda: (library.normal(*shape), library.unwritten(*shape)))
    reference = runner_of(library, lambda x, y: library.copy(y, x), copies)
    for name, case in CASES.items():
        if name in chosen and (case.in_numpy or isinstance(library, PyTorch)):
            progress(name)
            yield _row(library, name, case, reference, bytes_of(*copies[0]))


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
    runners = {OURS: runner_of(library, case.ours, sets), EAGER: runner_of(library, eager, sets)}
    wide = map(library.widen, arrays)
    result = runners[OURS].result()
    nbytes = bytes_of(*arrays, result)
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
    return runners, errors[0], bytes_of(sets[-1][0], seeds[-1], *ours)


@contextlib.contextmanager
def _on_a_side_stream(library: Any) -> Iterator[None]:
    """The default stream cannot be captured, and a backward pass runs on the stream of its forward pass."""
    library.synchronize()
    with library.torch.cuda.stream(library.torch.cuda.Stream()):
        yield
    library.synchronize()
