"""Both passes of a gated MLP that is written with `gate=`, beside torch.compile and the named activation."""

from collections.abc import Container, Iterator
from typing import Any

from tilewright import math
from tilewright.bench import timing
from tilewright.bench.accuracy import check
from tilewright.bench.contest import both_passes, input_sets, runner_of
from tilewright.bench.libraries import Library, PyTorch
from tilewright.bench.results import OURS, Progress, Row
from tilewright.ops.matmul.dense import linear

COMPILED, NAMED = "torch.compile", "the named activation"

_LEAST = {COMPILED: 1.05, NAMED: 0.97}
# A case has tokens, the hidden size and the MLP's inner size.
_SHAPES = (8192, 2048, 8192), (4096, 4096, 14336), (3000, 2304, 9216), (16384, 1024, 2816)
CASES = {"GeGLU {} x {} x {}".format(*x): (COMPILED, x) for x in _SHAPES}
CASES["SwiGLU as a lambda, {} x {} x {}".format(*_SHAPES[0])] = NAMED, _SHAPES[0]


def gated_mlps(library: Library, progress: Progress, chosen: Container[str] = CASES) -> Iterator[Row]:
    """Times the result and the gradients of the input and of both weights."""
    assert isinstance(library, PyTorch)
    for name, (peer, shape) in CASES.items():
        if name in chosen:
            progress(name)
            yield _race(library, name, peer, *shape)


def _race(library: PyTorch, name: str, peer: str, tokens: int, hidden: int, inner: int) -> Row:
    torch, functional = library.torch, library.functional
    activation, theirs = (math.gelu, functional.gelu) if peer == COMPILED else (math.silu, functional.silu)

    def ours(x: Any, up: Any, down: Any) -> Any:
        return linear(linear(x, up, gate=lambda g, u: activation(g) * u), down)

    def named(x: Any, up: Any, down: Any) -> Any:
        return linear(linear(x, up, activation="swiglu"), down)

    def apart(x: Any, gate: Any, up: Any, down: Any) -> Any:
        return functional.linear(theirs(functional.linear(x, gate)) * functional.linear(x, up), down)

    def joined(x: Any, up: Any, down: Any) -> Any:
        g, u = functional.linear(x, up).chunk(2, -1)
        return functional.linear(theirs(g) * u, down)

    def arrays() -> tuple[Any, ...]:
        up, down = (
            library.normal(2 * inner, hidden, scale=hidden**-0.5),
            library.normal(hidden, inner, scale=inner**-0.5),
        )
        return library.normal(tokens, hidden), up, down, library.normal(tokens, hidden)

    torch.compiler.reset()
    sets = input_sets(library, name, arrays)
    other = torch.compile(joined, dynamic=False) if peer == COMPILED else named
    runners = {who: runner_of(library, both_passes(library, f, 3), sets) for who, f in ((OURS, ours), (peer, other))}
    exact = both_passes(library, joined, 3)(*map(library.widen, sets[-1]))
    for our, their, right in zip(runners[OURS].result(), runners[peer].result(), exact, strict=True):
        errors = check(name, our, their, right)

    # torch.compile is raced with one weight for both halves and with two, and the faster counts.
    if peer == COMPILED:
        split = [(x, *up.chunk(2), down, gradient) for x, up, down, gradient in sets]
        runners["apart"] = runner_of(library, both_passes(library, torch.compile(apart, dynamic=False), 4), split)
    times = timing.race(runners)
    times[peer] = min(times[peer], times.pop("apart", times[peer]))
    return Row(name, times, errors).rated(18 * tokens * hidden * inner).aiming_at(_LEAST[peer])
