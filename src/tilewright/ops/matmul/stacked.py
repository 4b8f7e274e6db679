"""Matmuls with several weights that act as one, such as a layer's q, k and v, and with a low-rank term.

They have no gradient, and are steps of other operators. The weights are (N_i, K), and `W` below is their stack.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright.arrays.frameworks import framework_of
from tilewright.kernels.gemm.epilogue import GATE, Keeping
from tilewright.ops.arrays import Array, Arrays, DTypeLike, dtype_of
from tilewright.ops.matmul.dense import _LINEAR
from tilewright.ops.pointwise.writes import copy_


class Finish(NamedTuple):
    """What becomes of the accumulators, as `linear` takes it. With `keeps_halves`, a gate's inputs are results too."""

    gate: Callable[..., Any] | None = None
    keeps_halves: bool = False
    epilogue: Callable[..., Any] | None = None
    epilogue_args: Sequence[Any] = ()
    out: Any = None
    out_dtype: DTypeLike = None


LowRank = tuple[Array, Array]


def stacked_linear(x: Array, weights: Arrays, bias: Array | None, low_rank: LowRank | None, finish: Finish) -> Any:
    """Returns `finish(x @ W.T + t @ u.T + bias)` for (M, K) `x`, where `low_rank` is (M, R) `t` and (N, R) `u`."""
    weight = _joined(weights, 0)
    if low_rank is not None:
        x, weight = _joined((x, low_rank[0]), 1), _joined((weight, low_rank[1]), 1)
    activation: Any = Keeping(GATE) if finish.keeps_halves else finish.gate and GATE
    function = finish.epilogue if finish.gate is None else (finish.gate, finish.epilogue)
    inputs = x, weight, *(() if bias is None else (bias,)), *finish.epilogue_args
    return _LINEAR.run(inputs, finish.out, (bias is not None, activation, finish.out_dtype, None), function, None, True)


def stacked_matmul(x: Array, weights: Arrays, low_rank: LowRank | None, finish: Finish) -> Any:
    """Returns `finish(x @ W + t @ u)` for (M, N) `x`, where `low_rank` is (M, R) `t` and (R, K) `u`."""
    return stacked_linear(x, [_joined(weights, 0).mT], None, low_rank and (low_rank[0], low_rank[1].mT), finish)


def _joined(parts: Arrays, axis: int) -> Array:
    if len(parts) == 1:
        return parts[0]
    framework, shape, start = framework_of(parts[0]), list(parts[0].shape), 0
    assert framework is not None
    shape[axis] = sum(x.shape[axis] for x in parts)
    whole = framework.empty(tuple(shape), dtype_of(parts[0]), parts[0])
    for x in parts:
        copy_(whole[(slice(None),) * axis + (slice(start, start := start + x.shape[axis]),)], x)
    return whole
