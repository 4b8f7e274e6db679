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
HEAD_SIZE, LONGEST_SEQUENCE, KV_HEADS = 128, 4096, 8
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
        backward: Whether it is the gradients of the float arguments that are timed.
        is_linear: Whether only the first argument has a gradient, for which it is not read.
        in_numpy: Whether NumPy can be the peer.
    """

    arrays: Callable[[Any, int, int], tuple[Any, ...]]
    ours: Contestant
    eager: Contestant
    compiled: Contestant | None = None
    sizes: tuple[Sizes, Sizes] = PLAIN
    least: float | None = 0.9
    backward: bool = False
    is_linear: bool = False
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


def _heads_and_angles(library: Any, tokens: int, width: int, decodes: bool = False) -> tuple[Any, ...]:
    """The heads are a slice of a fused QKV result, and the tables are float32."""
    length, heads = 1 if decodes else min(tokens, LONGEST_SEQUENCE), width // HEAD_SIZE
    qkv = library.normal(tokens // length, length, heads + 2 * KV_HEADS, HEAD_SIZE)
    angles = library.normal(min(tokens, LONGEST_SEQUENCE), HEAD_SIZE // 2).float()
    positions = library.torch.arange(tokens, device=qkv.device).view(-1, length) % len(angles)
    return qkv[:, :, :heads].transpose(1, 2), angles.cos(), angles.sin(), positions


def _rotate_halves(library: Any, x: Any, cos: Any, sin: Any, positions: Any) -> Any:
    (a, b), cos, sin = x.chunk(2, -1), cos[positions][:, None], sin[positions][:, None]
    return library.torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


def _add_rms_norm(library: Any, x: Any, residual: Any, weight: Any) -> tuple[Any, Any]:
    return library.functional.rms_norm(total := x + residual, weight.shape, weight, 1e-6), total


_ROPE = Case(
    _heads_and_angles,
    lambda x, cos, sin, positions: tw.rope(x, cos, sin, positions=positions),
    _rotate_halves,
    sizes=((32768, 4096), (64, 256)),
    is_linear=True,
)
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
    "RoPE": _ROPE,
    "RoPE of 2 heads": _ROPE._replace(sizes=((262144, 256), (64, 256))),
    "RoPE of one batch": _ROPE._replace(sizes=((2048, 4096), (64, 256))),
    "RoPE in decoding": _ROPE._replace(
        arrays=functools.partial(_heads_and_angles, decodes=True), sizes=((64, 4096), (4, 256)), least=None
    ),
}


def _backward_of(name: str, on_gpu: Sizes | None = None, on_host: Sizes | None = None, least: Any = 0.9) -> Case:
    sizes = CASES[name].sizes
    return CASES[name]._replace(sizes=(on_gpu or sizes[0], on_host or sizes[1]), least=least, backward=True)


CASES |= {
    "RoPE backward": _backward_of("RoPE"),
    "RMSNorm backward": _backward_of("RMSNorm"),
    "RMSNorm backward of heads": _backward_of("RMSNorm", (2097152, 64), (512, 64)),
    "RMSNorm backward of width 2048": _backward_of("RMSNorm", (65536, 2048)),
    "RMSNorm backward of one batch": _backward_of("RMSNorm", (8192, 2048)),
    "RMSNorm backward of few rows": _backward_of("RMSNorm", (256, 4096), (4, 256), least=None),
    "RMSNorm backward of odd rows": _backward_of("RMSNorm", (32768, 4095), (128, 255)),
    "RMSNorm backward with a residual": _backward_of("RMSNorm")._replace(
        arrays=lambda library, m, n: (library.normal(m, n), library.normal(m, n), library.normal(n)),
        ours=lambda x, residual, weight: tw.add_rms_norm(x, residual, weight, eps=1e-6),
        eager=_add_rms_norm,
    ),
    "LayerNorm backward": _backward_of("LayerNorm"),
    "LayerNorm backward of one batch": _backward_of("LayerNorm", (16384, 768)),
    "LayerNorm backward of long rows": _backward_of("LayerNorm", (16384, 8192)),
    "softmax backward": _backward_of("softmax", least=None),
    "cross-entropy backward": _backward_of("cross-entropy", least=None),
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
    best = min((x for x in (EAGER, COMPILED) if x in microseconds), key=microseconds.__getitem__)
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
    seeds = [_seeds(library, case.ours(*arrays)) for arrays in sets]

    def recorded(function: Contestant, arrays: Any, seed: Any) -> tuple[Any, ...]:
        trained = range(1 if case.is_linear else len(sets[0]))
        leaves = [x.detach().requires_grad_(x.is_floating_point() and i in trained) for i, x in enumerate(arrays)]
        return function(*leaves), [x for x in leaves if x.requires_grad], seed

    def runner(function: Contestant) -> Runner:
        graphs = [recorded(function, *pair) for pair in zip(sets, seeds, strict=True)]
        return runner_of(library, functools.partial(grad, retain_graph=True), graphs)

    runners = {OURS: runner(case.ours), EAGER: runner(eager)}
    ours = runners[OURS].result()
    exact = grad(*recorded(eager, map(library.widen, sets[-1]), list(map(library.widen, seeds[-1]))))
    errors = [check(name, *results) for results in zip(ours, runners[EAGER].result(), exact, strict=True)]
    written = {x.data_ptr(): x for x in ours}.values()  # A residual shares the gradient of the input.
    return runners, errors[0], bytes_of(*sets[-1][: 0 if case.is_linear else 1], *seeds[-1], *written)


def _seeds(library: Any, results: Any) -> list[Any]:
    """Makes a gradient for each result, which lies in memory as that does."""
    results = results if isinstance(results, tuple) else (results,)
    return [library.torch.empty_like(x).copy_(library.normal(*x.shape)) for x in results]


@contextlib.contextmanager
def _on_a_side_stream(library: Any) -> Iterator[None]:
    """The default stream cannot be captured, and a backward pass runs on the stream of its forward pass."""
    library.synchronize()
    with library.torch.cuda.stream(library.torch.cuda.Stream()):
        yield
    library.synchronize()
