"""The rules of the reductions, softmax and the norms. Their tensors and outputs are those of `SIGNATURES`."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import tilewright as tw
from tilewright.arrays.dtypes import as_dtype, promote
from tilewright.catalog.arguments.axes import axes_named
from tilewright.kernels.reduce.signatures import FULL, NUMBER, SIGNATURES
from tilewright.ops.rows import over_rows
from tilewright.torch.gradients.rule import Rule, Tensor, dense, rounded_once, torch_dtype

# `number` is a norm's eps or a variance's correction.
_SETTINGS = ("Scalar? number", "int[]? axis", "bool? keepdims", "ScalarType? dtype", "str? kernel")

_equal = tw.elementwise(operator.eq)
_quotient = rounded_once(operator.truediv)
_deviation = rounded_once(lambda gradient, x, mean, scale: (x - mean) * gradient * scale)
_among_ties = rounded_once(lambda gradient, ties, is_tied: gradient / ties * is_tied)


def _count(name: str, training: bool) -> int:
    return len(SIGNATURES[name].outputs) if training else RULES[name].results


def _forward(name: str, *inputs: Any) -> Any:
    *tensors, number, axis, keepdims, dtype, kernel, training = inputs
    values, count = (*tensors, *[number] * (number is not None)), _count(name, training)
    outputs = over_rows(name, values, axis, keepdims=keepdims, dtype=dtype, outputs=count, kernel=kernel)
    return outputs if count > 1 else (outputs,)


def _fake(name: str, *inputs: Any) -> Sequence[Tensor]:
    *tensors, _, axis, keepdims, dtype, _, training = inputs
    x, named = tensors[0], dict(zip(RULES[name].tensors, tensors, strict=True))
    outputs: list[Tensor] = []
    for role in list(SIGNATURES[name].outputs.values())[: _count(name, training)]:
        usual = role.dtype(promote(as_dtype(x.dtype), as_dtype(named[role.promoted_with or "x"].dtype)))
        shape = x.shape if role.extent == FULL else shape_of_rows(x.shape, axis, keepdims)
        outputs.append(x.new_empty(shape, dtype=torch_dtype(usual if outputs or dtype is None else dtype, "dtype")))
    return outputs


def shape_of_rows(shape: Sequence[int], axis: Any, keepdims: bool | None) -> list[int]:
    """The shape that has one element for each row."""
    axes = axes_named(axis, len(shape), "x")
    return [1 if i in axes else size for i, size in enumerate(shape) if keepdims or i not in axes]


def _reduction_backward(name: str, wanted: Any, gradients: Any, saved: Any, number: Any, axis: Any, *_: Any) -> Any:
    out, shape = wanted[0].empty(gradients[0]), shape_of_rows(wanted[0].shape, axis, True)
    gradient, size = gradients[0].view(shape), out.numel() // (math.prod(shape) or 1)
    if name == "sum":
        return [tw.copy_(out, gradient)]
    if name == "mean":
        return [_quotient(gradient, float(size), out=out)]
    x, statistic = saved[0], saved[1].view(shape)
    if name == "var":
        return [_deviation(gradient, x, statistic, 2 / (size - number) if size > number else math.inf, out=out)]
    is_tied = _equal(x, statistic)
    return [_among_ties(gradient, tw.sum(is_tied, axis, keepdims=True), is_tied, out=out)]


def _softmax_backward(name: str, wanted: Any, gradients: Any, saved: Any, _: None, axis: Any, *__: Any) -> Any:
    return [over_rows(f"{name}_backward", (*saved, *gradients), axis, dtype=wanted[0].dtype)]


def _norm_backward(name: str, wanted: Any, gradients: Any, saved: Any, *_: Any) -> Any:
    (gradient, more), (x, weight, mean, rstd) = (*gradients, None)[:2], saved
    terms = 2 if name == "add_rms_norm" else 1
    found, (of_weight, of_bias) = [], (*wanted[terms:], None)[:2]
    for term in wanted[:terms]:
        if term and gradient is None:
            found.append(dense(more, term.dtype))
        else:
            inputs = x, gradient, mean, rstd, weight, more
            found.append(term and over_rows("norm_backward", inputs, -1, dtype=term.dtype))
    parameters = [each and each.empty(x) for each in (of_weight, of_bias)]
    outputs = tuple(each.view(-1) for each in parameters if each is not None)
    if outputs and gradient is None:
        tw.zero_(*outputs)
    elif outputs:
        if x.ndim < 2:
            x, gradient, mean, rstd = (
                _as_one_row(each, rank) for each, rank in ((x, 2), (gradient, 2), (mean, 1), (rstd, 1))
            )
        rows, out = tuple(range(x.ndim - 1)), outputs if len(outputs) > 1 else outputs[0]
        if of_weight:
            over_rows("norm_parameters_backward", (x, gradient, mean, rstd), rows, outputs=len(outputs), out=out)
        else:
            tw.sum(gradient, rows, out=out)
    return [*found, *parameters][: len(wanted)]


def _as_one_row(x: Tensor, rank: int) -> Tensor:
    return None if x is None else x[(None,) * (rank - x.ndim)]


def _rule(name: str, save: Callable[..., Any], backward: Callable[..., Any], **others: Any) -> Rule:
    """`save` takes the outputs and the tensors."""
    tensors = tuple(x for x, role in SIGNATURES[name].inputs.items() if role.extent != NUMBER)
    forward, fake, backward = (functools.partial(f, name) for f in (_forward, _fake, backward))

    def saved(needed: Any, outputs: Any, *arguments: Any) -> Any:
        return save(outputs, *arguments[: len(tensors)])

    return Rule(name, tensors, _SETTINGS, forward, fake, saved, backward, **others)


POSITIONS = ("argmax", "argmin")  # which are given detached tensors, so their backward pass is never reached

RULES = {
    rule.name: rule
    for rule in (
        *(_rule(name, lambda *_: (), _reduction_backward) for name in ("sum", "mean", *POSITIONS)),
        *(_rule(name, lambda y, x: (x, y[-1]), _reduction_backward) for name in ("var", "amax", "amin")),
        *(_rule(name, lambda y, x: y, _softmax_backward) for name in ("softmax", "log_softmax")),
        _rule("rms_norm", lambda y, x, weight: (x, weight, None, y[1]), _norm_backward),
        _rule("layer_norm", lambda y, x, weight, bias: (x, weight, y[1], y[2]), _norm_backward),
        _rule(
            "add_rms_norm", lambda y, x, _, weight: (y[1], weight, None, y[2]), _norm_backward, results=2, twins=True
        ),
    )
}
