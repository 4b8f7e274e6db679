"""Attention's backward pass."""

from typing import Any

from tilewright.arrays.frameworks.base import Framework
from tilewright.base.options import options
from tilewright.kernels.attention.arguments import INPUTS, AttentionBackwardArguments, head_order, working_dtype
from tilewright.kernels.common import ceil_div
from tilewright.ops.arrays import Array, Arrays, dtype_of
from tilewright.ops.attention.base import AttentionSettings, Pass
from tilewright.ops.operator import Backward
from tilewright.ops.pointwise.writes import dense_copy, zero_
from tilewright.ops.rows import reductions
from tilewright.runtime.call import Allocation

_KEYS_PER_TILE = 128
_ENOUGH_TILES = 256  # This many work tiles keep a large GPU busy.
_SINKS = INPUTS.index("sinks")


class BackwardPass(Pass):
    arguments = AttentionBackwardArguments

    def __init__(self, is_deterministic: bool) -> None:
        super().__init__("attention_backward")
        self.is_deterministic = is_deterministic


_PASSES = {x: BackwardPass(x) for x in (False, True)}


def gradients(backward: Backward[AttentionSettings]) -> Arrays:
    """Returns the wanted gradients among those of Q, K, V and the sinks. One chain of kernels makes them all."""
    (out, stats, *saved), wanted, settings, framework = (
        backward.saved,
        backward.wanted,
        backward.settings,
        backward.framework,
    )
    if settings.functions is not None:
        settings.functions.require_unchanged()
    inputs = [number if array is None else array for array, number in zip(saved, backward.numbers, strict=True)]
    q, k, v = inputs[:3]
    d_out, d_lse = (*backward.gradients, None)[:2]
    if d_out is None:
        d_out = zero_(framework.empty(tuple(out.shape), dtype_of(out), out))
    elif not _has_vector_rows(framework, d_out):
        d_out = dense_copy(framework, d_out, dtype_of(out))

    found = [(form or _form_of(framework, x)).make(framework, q) for form, x in zip(wanted, (q, k, v), strict=False)]
    outputs = {"dq": found[0], "dk": found[1], "dv": found[2]}
    if (parts := _head_parts(q, k)) > 1:
        for name, x in (("dk", k), ("dv", v)):
            outputs[name] = framework.temporary((x.shape[0], x.shape[1] * parts, *x.shape[2:]), dtype_of(x), q)
    if (of_sinks := wanted[_SINKS]) is not None:
        outputs["sink_terms"] = framework.temporary(tuple(q.shape[:3]), working_dtype(dtype_of(q)), q)

    operator = _PASSES[options.batch_invariant or framework.is_deterministic()]
    inputs[len(INPUTS) : len(INPUTS)] = out, stats, d_out, d_lse
    operator.evaluate(tuple(inputs), tuple(outputs.values()), settings._replace(outputs=tuple(outputs), kernel=None))

    if parts > 1:
        for name, gradient in (("dk", found[1]), ("dv", found[2])):
            by_part = framework.reshaped(outputs[name], (*gradient.shape[:2], parts, *gradient.shape[2:]))
            reductions.sum(by_part, 2, out=gradient)
    found += [None] * (len(wanted) - len(found))
    if of_sinks is not None:
        found[_SINKS] = reductions.sum(outputs["sink_terms"], (0, 2), dtype=of_sinks.dtype)
    return [form and x for form, x in zip(wanted, found, strict=True)]


def _head_parts(q: Array, k: Array) -> int:
    """Returns into how many parts a group of query heads is cut, when whole groups would give too few work tiles."""
    tiles, group = k.shape[0] * k.shape[1] * ceil_div(k.shape[2], _KEYS_PER_TILE), q.shape[1] // k.shape[1]
    if group <= 1 or options.batch_invariant or dtype_of(q).bits != 16:
        return 1
    return next((x for x in range(1, group) if group % x == 0 and tiles * x >= _ENOUGH_TILES), group)


def _form_of(framework: Framework, x: Array) -> Allocation:
    return Allocation(tuple(x.shape), dtype_of(x), head_order(framework.strides(x)))


def _has_vector_rows(framework: Framework, x: Any) -> bool:
    """A gradient that was stretched from a sum has none, and would leave only the portable kernel."""
    *outer, last = framework.strides(x)
    return last == 1 and all(stride % 8 == 0 for stride in outer)
