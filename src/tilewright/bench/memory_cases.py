"""The memory-bound cases: their sizes, inputs, contestants and targets."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.bench import user
from tilewright.bench.timing import Contestant

Sizes = tuple[int, int]

PLAIN: tuple[Sizes, Sizes] = (16384, 8192), (512, 256)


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
