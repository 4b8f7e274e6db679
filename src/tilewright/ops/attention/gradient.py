"""Attention's backward pass."""

from typing import Any

from tilewright.arrays.frameworks.base import Framework
from tilewright.base.options import options
from tilewright.kernels.attention.arguments import INPUTS, AttentionBackwardArguments, head_order
from tilewright.ops.arrays import Array, Arrays, dtype_of
from tilewright.ops.attention.base import AttentionSettings, Pass
from tilewright.ops.operator import Backward
from tilewright.ops.pointwise.writes import dense_copy, zero_
from tilewright.runtime.call import Allocation

_SINKS = INPUTS.index("sinks")


class BackwardPass(Pass):
    arguments = AttentionBackwardArguments

    def __init__(self, is_deterministic: bool) -> None:
        super().__init__("attention_backward")
        self.is_deterministic = is_deterministic


_PASSES = {x: BackwardPass(x) for x in (False, True)}


def gradients(backward: Backward[AttentionSettings]) -> Arrays:
    """Returns the wanted gradients among those of Q, K, V and the sinks. One chain of kernels makes them all."""
    out, stats, *saved = backward.saved
    wanted, settings, framework = backward.wanted, backward.settings, backward.framework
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
    if (of_sinks := wanted[_SINKS]) is not None:
        outputs["d_sinks"] = of_sinks.make(framework, q)

    operator = _PASSES[options.batch_invariant or framework.is_deterministic()]
    inputs[len(INPUTS) : len(INPUTS)] = out, stats, d_out, d_lse
    operator.evaluate(tuple(inputs), tuple(outputs.values()), settings._replace(outputs=tuple(outputs), kernel=None))

    found += [None] * (len(wanted) - len(found))
    found[_SINKS] = outputs.get("d_sinks")
    return [form and x for form, x in zip(wanted, found, strict=True)]


def _form_of(framework: Framework, x: Array) -> Allocation:
    return Allocation(tuple(x.shape), dtype_of(x), head_order(framework.strides(x)))


def _has_vector_rows(framework: Framework, x: Any) -> bool:
    """A gradient that was stretched from a sum has none, and would leave only the portable kernel."""
    *outer, last = framework.strides(x)
    return last == 1 and all(stride % 8 == 0 for stride in outer)
