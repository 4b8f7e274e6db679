"""The suite of calls under `jax.jit`: both passes, beside JAX's cuDNN attention and XLA's own matmuls."""

import functools
import importlib
import math
import os
import time
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

from tilewright.base.errors import SetupError
from tilewright.bench import timing
from tilewright.bench.accuracy import Errors, check
from tilewright.bench.attention import CUDNN, USUAL, Shape
from tilewright.bench.libraries import Library
from tilewright.bench.results import OURS, Progress, Row
from tilewright.ops.attention.attention import attention
from tilewright.ops.matmul.dense import linear

XLA = "XLA"
ATTENTION = {name: shape for name, (shape, causal) in USUAL.items() if causal and shape.dim <= 128}
LAYERS = {f"gelu {m} x {n} x {k}": (m, n, k) for m, n, k in ((8192, 8192, 2048), (16384, 3072, 768))}
CASES = *ATTENTION, *LAYERS

_LEAST = 1.1

Function = Callable[..., Any]


class _BothPasses(timing.Runner):
    """A compiled function with its gradients. The calls queue up, so the host's clock times the GPU."""

    calls = 1

    def __init__(self, jax: Any, function: Function, arrays: Sequence[Any]) -> None:
        self._jax, self._arrays = jax, arrays
        self._compiled = jax.jit(functools.partial(_with_gradients, jax, function))

    def result(self) -> Any:
        return self._compiled(*self._arrays)

    def seconds(self, passes: int) -> float:
        start = time.perf_counter()
        for _ in range(passes):
            results = self.result()
        self._jax.block_until_ready(results)
        return time.perf_counter() - start


def _with_gradients(jax: Any, function: Function, *arrays: Any) -> tuple[Any, ...]:
    """The last array is the result's gradient."""
    result, pullback = jax.vjp(function, *arrays[:-1])
    return result, *pullback(arrays[-1])


def under_jit(library: Library, progress: Progress, chosen: Container[str] = CASES) -> Iterator[Row]:
    """Times a forward and a backward pass as one program."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Other suites need the memory too.
    jax = importlib.import_module("jax")
    if jax.default_backend() != "gpu":
        raise SetupError("this JAX sees no GPU; run: pip install 'jax[cuda13]'")
    for name in CASES:
        if name in chosen:
            progress(name)
            row = _attention(jax, name, ATTENTION[name]) if name in ATTENTION else _layer(jax, name, *LAYERS[name])
            yield row.aiming_at(_LEAST)


def _attention(jax: Any, name: str, shape: Shape) -> Row:
    """The arrays are (B, S, H, D), as JAX has them."""
    batch, heads, kv_heads, length, dim = shape

    def ours(*arrays: Any) -> Any:
        return attention(*(x.swapaxes(1, 2) for x in arrays), causal=True).swapaxes(1, 2)

    def exact(q: Any, k: Any, v: Any) -> Any:
        def of_head(q: Any) -> Any:
            scores = jax.numpy.where(jax.numpy.tri(length, dtype=bool), q @ k[0, :, 0].T * dim**-0.5, -math.inf)
            return jax.nn.softmax(scores) @ v[0, :, 0]

        return jax.lax.map(jax.checkpoint(of_head), q[0].swapaxes(0, 1)).swapaxes(0, 1)[None]

    def last_kv_head(x: Any) -> Any:
        return x[-1:, :, -(x.shape[2] // kv_heads) :]

    arrays = _normal(jax, *((batch, length, count, dim) for count in (heads, kv_heads, kv_heads, heads)))
    peer = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")
    return _race(jax, name, {OURS: ours, CUDNN: peer}, arrays, exact, last_kv_head).rated(7 * shape.flops // 4)


def _layer(jax: Any, name: str, m: int, n: int, k: int) -> Row:
    """GELU has its tanh form, which is JAX's default."""

    def peer(x: Any, weight: Any, bias: Any) -> Any:
        return jax.nn.gelu(x @ weight.T + bias)

    x, weight, bias, gradient = _normal(jax, (m, k), (n, k), (n,), (m, n))
    contestants: dict[str, Function] = {OURS: functools.partial(linear, activation="gelu_tanh"), XLA: peer}
    return _race(jax, name, contestants, (x, weight * k**-0.5, bias, gradient), peer, lambda x: x).rated(6 * m * n * k)


def _normal(jax: Any, *shapes: tuple[int, ...]) -> list[Any]:
    return [jax.random.normal(jax.random.key(seed), shape, "bfloat16") for seed, shape in enumerate(shapes)]


def _race(
    jax: Any, name: str, contestants: dict[str, Function], arrays: Sequence[Any], exact: Function, part: Function
) -> Row:
    """Checks a `part` of the result and of each gradient against the function `exact` in float64, and then races."""
    runners = {who: _BothPasses(jax, function, arrays) for who, function in contestants.items()}
    ours, theirs = (runner.result() for runner in runners.values())
    with jax.enable_x64():
        right = _BothPasses(jax, exact, [part(x).astype("float64") for x in arrays]).result()
        errors: list[Errors] = [check(name, part(x), part(y), z) for x, y, z in zip(ours, theirs, right, strict=True)]
    return Row(name, timing.race(runners), max(errors, key=lambda x: x.ours))
