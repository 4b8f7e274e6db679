"""Attention's backward pass."""

from typing import Any, NamedTuple

from tilewright.arrays.dtypes import float32
from tilewright.arrays.frameworks.base import Framework
from tilewright.base.errors import GradientError
from tilewright.base.options import options
from tilewright.catalog.selection import select
from tilewright.kernels.attention import checks, dq_sums
from tilewright.kernels.attention.arguments import INPUTS, AttentionBackwardArguments, head_order, sum_names
from tilewright.kernels.attention.kernel import AttentionKernel
from tilewright.ops.arrays import Array, Arrays, dtype_of
from tilewright.ops.attention.base import AttentionSettings, Pass
from tilewright.ops.operator import Backward, Inputs, Request, UserFunction
from tilewright.ops.pointwise.gradient import summed
from tilewright.ops.pointwise.writes import dense_copy, zero_
from tilewright.runtime.call import Allocation, Call

_MASK, _SINKS = INPUTS.index("mask"), INPUTS.index("sinks")


class BackwardPass(Pass):
    arguments = AttentionBackwardArguments

    def __init__(self, is_deterministic: bool) -> None:
        super().__init__("attention_backward")
        self.is_deterministic = is_deterministic

    def leaves_dq(self, request: Request[AttentionSettings]) -> bool:
        """Says whether the best kernel for a call can give `dq_sums`."""
        inputs, outputs, settings, *_ = request
        names = [*self.input_names(settings, len(inputs)), *settings.outputs]
        args = self.arguments_of(Call((*inputs, *outputs), names, None, None), request)
        return not args.is_empty and isinstance(kernel := select(args), AttentionKernel) and kernel.leaves_dq(args)


class SummedQueries(NamedTuple):
    """Stands for dq, which is unwritten. Its elements are `scale` times the `sums`, laid out as in `dq_sums.py`."""

    dq: Array
    sums: Array
    scale: float


_PASSES = {x: BackwardPass(x) for x in (False, True)}


def gradients(
    backward: Backward[AttentionSettings],
    inputs: Inputs,
    functions: UserFunction,
    key: Any,
    into: Arrays = (),
    may_sum: bool = False,
) -> Arrays:
    """Returns the wanted gradients of the forward pass's `inputs`. One chain of kernels makes them all.

    The caller may give the arrays `into` which dq, dk and dv go. If it `may_sum`, the first may come back as
    `SummedQueries`, which spares a launch.
    """
    out, stats, q, k, v = backward.saved[:5]
    wanted, settings, framework = backward.wanted, backward.settings, backward.framework
    d_out, d_lse = (*backward.gradients, None)[:2]
    if d_out is None:
        d_out = zero_(framework.empty(tuple(out.shape), dtype_of(out), out))
    elif not _has_vector_rows(framework, d_out):
        d_out = dense_copy(framework, d_out, dtype_of(out))

    forms = (form or _form_of(framework, x) for form, x in zip(wanted, (q, k, v), strict=False))
    found = list(into or (form.make(framework, q) for form in forms))
    outputs = {"dq": found[0], "dk": found[1], "dv": found[2]}
    found += [None] * (len(wanted) - len(found))
    if (of_sinks := wanted[_SINKS]) is not None:
        outputs["d_sinks"] = found[_SINKS] = of_sinks.make(framework, q)

    # The gradients of the mask and of `score_args` are added up with atomics, in the working dtype.
    is_deterministic, slots = (
        options.batch_invariant or framework.is_deterministic(),
        (_MASK, *range(len(INPUTS), len(wanted))),
    )
    sums = [
        (name, slot, form) for name, slot in zip(sum_names(len(slots)), slots, strict=True) if (form := wanted[slot])
    ]
    for name, _, form in sums:
        if is_deterministic:
            raise GradientError(
                f"the gradient of {name[2:]} is added up in an order that varies, which deterministic mode forbids"
            )
        outputs[name] = zero_(framework.empty(form.shape, dtype_of(stats), q))

    given = *inputs[: len(INPUTS)], out, stats, d_out, d_lse, *inputs[len(INPUTS) :]
    settings = settings._replace(outputs=tuple(outputs), kernel=None)
    operator = _PASSES[is_deterministic]
    if may_sum and operator.leaves_dq(Request(given, tuple(outputs.values()), settings, functions, key)):
        outputs["dq_sums"] = framework.empty(dq_sums.shape_of(q.shape), float32, q)
        scale = checks.scale_of(checks.rules_of(*settings[:4]), q.shape[3])
        found[0], settings = (
            SummedQueries(found[0], outputs["dq_sums"], scale),
            settings._replace(outputs=tuple(outputs)),
        )
    operator.run(given, tuple(outputs.values()), settings, functions, key, True)
    for name, slot, form in sums:
        found[slot] = summed(framework, form, outputs[name], q)
    return [form and x for form, x in zip(wanted, found, strict=True)]


def _form_of(framework: Framework, x: Array) -> Allocation:
    return Allocation(tuple(x.shape), dtype_of(x), head_order(framework.strides(x)))


def _has_vector_rows(framework: Framework, x: Any) -> bool:
    """A gradient that was stretched from a sum has none, and would leave only the portable kernel."""
    *outer, last = framework.strides(x)
    return last == 1 and all(stride % 8 == 0 for stride in outer)
