"""The experts of a mixture, as a stage. The tokens are sorted by expert, and each layer is one grouped matmul.

The backward pass keeps only the activation's inputs. With `d = gradient @ down`, a routing weight's gradient is the
dot product of `d` and the activation's result, so it needs none of the wide rows that the experts returned.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tilewright.arrays.frameworks.pytorch import FRAMEWORK, FROM_TORCH
from tilewright.base.options import options
from tilewright.kernels.common import ceil_div
from tilewright.kernels.gemm.epilogue import GATE, Keeping
from tilewright.kernels.gemm.grouped.row_sums import SUMMED_COLUMNS
from tilewright.lang.conversions import working
from tilewright.lang.derivatives import pulled_back, with_tangents
from tilewright.lang.keys import key_of
from tilewright.ops.experts import Sorted, activate_slots, combine_rows, mix_slots, sort_slots, sum_slots
from tilewright.ops.head.steps import device_of
from tilewright.ops.matmul.ragged import can_sum_rows, grouped_inner, grouped_outer
from tilewright.ops.pointwise.elementwise import elementwise
from tilewright.ops.pointwise.writes import copy_, fill_
from tilewright.runtime.compiled import target_of
from tilewright.targets.cpu import CPU
from tilewright.torch.blocks.projection import as_operand
from tilewright.torch.blocks.tape import Tape, Tensor, Tensors

_EXPERTS_PER_SLOT = 2  # With fewer, the slots would read an expert again too often.
_ALIGNED_ROW = 8  # TMA needs rows of whole 16 bytes.
_elementwise = functools.cache(elementwise)
_key_of = functools.cache(functools.partial(key_of, name="the activation"))


class Stack(NamedTuple):
    """A linear layer for each expert. The weight is (experts, N, K), with any strides, and the bias (experts, N)."""

    weight: Tensor
    bias: Tensor | None = None


class Experts(NamedTuple):
    """Takes `x`, and the (tokens, top_k) indices and weights of its experts. Returns their results' weighted sum.

    That is added to a `residual`, if there is a fourth input.

    An expert is `down(activation(up(x)))`. If `up` has twice the width that `down` takes, the activation has two
    inputs: the halves of a row or, if they are `interleaved`, its even and odd elements. An index outside the experts
    names none, and adds nothing. The activation is a function of elements that reads nothing that can change.
    """

    up: Stack
    activation: Callable[..., Any]
    down: Stack
    interleaved: bool = False

    def parameters(self) -> Tensors:
        return *self.up, *self.down

    def forward(
        self, tape: Tape, x: Tensor, chosen: Tensor, weights: Tensor, residual: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        up, down = (_converted(stack.weight, tape.dtype) for stack in (self.up, self.down))
        operand, shape = as_operand(x, tape.dtype), (x.shape[0], down.shape[1])
        dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
        if not tape.is_recording and _has_few_tokens(chosen, up, down):
            inner, first = (
                operand.new_empty((*chosen.shape, self._inner_width)),
                map(self._by_input, (up, self.up.bias)),
            )
            activate_slots(inner, self.activation, operand, chosen, *first)
            return (
                mix_slots(x.new_empty(shape, dtype=dtype), inner, chosen, weights, (down, self.down.bias), residual),
            )
        order = sort_slots(FRAMEWORK, chosen, weights, up.shape[0])
        inner, kept = self._activated(tape, operand, up, order)
        rows = _new_rows(tape, order, down.shape[1])
        grouped_inner(inner, down.mT, order.ends, rows, bias=self.down.bias)
        if tape.is_recording:
            likes = [each.new_empty(0) if each.requires_grad else None for each in (x, weights)]
            likes.append(None if residual is None else residual.new_empty(0))
            tape.save(self, operand if tape.needs(self.up.weight) else None, chosen, kept, up, down, *likes, *order)
        return (combine_rows(x.new_empty(shape, dtype=dtype), rows, order.places, weights, residual),)

    def backward(self, tape: Tape, gradient: Tensor) -> Tensors:
        x, chosen, kept, up, down, like_x, like_weights, like_residual, *lists = tape.saved(self)
        order, of_x, of_weights = Sorted(*lists), None, None
        of_residual, gradient = [] if like_residual is None else [gradient], as_operand(gradient, tape.dtype)
        of_kept, terms = self._through_down(tape, gradient, kept, down, order, like_weights is not None)
        if like_weights is not None:
            with_bias = (None, None) if self.down.bias is None else (gradient, self.down.bias)
            of_weights = sum_slots(like_weights.new_empty(chosen.shape), terms, order.places, chosen, *with_bias)
        del terms
        if like_x is not None:
            rows = grouped_inner(of_kept, up, order.ends, _new_rows(tape, order, up.shape[2]))
            of_x = combine_rows(like_x.new_empty((chosen.shape[0], up.shape[2])), rows, order.places)
            del rows
        _give(tape, self.up, (of_kept, x), (None, order.tokens), order, None)
        return of_x, None, of_weights, *of_residual

    def _activated(self, tape: Tape, x: Tensor, up: Tensor, order: Sorted) -> tuple[Tensor, Tensor | None]:
        """Returns the activation's result, and the first matmul's if a backward pass may read it."""
        first = functools.partial(grouped_inner, x, up.mT, order.ends, bias=self.up.bias, rows=order.tokens)
        inner = _new_rows(tape, order, self._inner_width)
        kept = _new_rows(tape, order, up.shape[1]) if tape.is_recording or self.interleaved else None
        if self.interleaved:
            first(kept)
            return _elementwise(self.activation)(*self._inputs(kept), out=inner), kept
        name, function = (GATE, (self.activation, None)) if up.shape[1] > self._inner_width else (None, self.activation)
        out = inner if kept is None else (inner, *self._inputs(kept))
        first(out, function, key=_key_of(function), activation=name if kept is None else Keeping(name))
        return inner, kept

    def _through_down(
        self, tape: Tape, gradient: Tensor, kept: Tensor, down: Tensor, order: Sorted, has_terms: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the gradient of the first matmul's result, and rows whose sums are the routing weights' gradients."""
        of_kept, wanted = torch.empty_like(kept), tape.needs(self.down.weight)
        sums_rows = has_terms and not self.interleaved and can_sum_rows(device_of(kept), FROM_TORCH[tape.dtype])
        weighted = _new_rows(tape, order, self._inner_width) if wanted else None
        if sums_rows:
            terms = order.weights.new_empty((len(kept), ceil_div(self._inner_width, SUMMED_COLUMNS)))
        else:
            terms = _new_rows(tape, order, self._inner_width) if has_terms else None
        function = _derivative(self.activation, wanted, has_terms)
        arguments = order.weights[:, None], *self._inputs(kept)
        out = *self._inputs(of_kept), *(x for x in (weighted, terms) if x is not None)
        second = functools.partial(grouped_inner, gradient, down, order.ends, rows=order.tokens)
        if self.interleaved:
            of_inner = second(_new_rows(tape, order, self._inner_width))
            _elementwise(function)(of_inner, *arguments, out=out)
        else:
            second(out, function, arguments, key=_key_of(function), sums_rows=sums_rows)
        _give(tape, self.down, (gradient, weighted), (order.tokens, None), order, order.weights)
        return of_kept, terms

    @property
    def _inner_width(self) -> int:
        return int(self.down.weight.shape[2])

    def _by_input(self, x: Tensor | None) -> Tensor | None:
        """Gives the first layer's weight or bias an axis for the activation's inputs, after that for the experts."""
        if x is None:
            return None
        width = self._inner_width
        return x.unflatten(1, (width, -1)).transpose(1, 2) if self.interleaved else x.unflatten(1, (-1, width))

    def _inputs(self, rows: Tensor) -> tuple[Tensor, ...]:
        return activation_inputs(rows, self._inner_width, self.interleaved)


def activation_inputs(rows: Tensor, width: int, interleaved: bool) -> tuple[Tensor, ...]:
    """Returns the activation's inputs, each of `width`, as views of the first matmul's result or of its gradient."""
    return (rows[:, ::2], rows[:, 1::2]) if interleaved else tuple(rows.split(width, 1))


@functools.cache
def _derivative(activation: Callable[..., Any], has_weighted: bool, has_terms: bool) -> Callable[..., Any]:
    """Returns a function that gives the inputs' gradients, and then the weighted result and the term if asked."""

    def derivative(unweighted: Any, weight: Any, *inputs: Any) -> Any:
        unweighted, inputs = unweighted.to(working(unweighted.dtype)), tuple(x.to(working(x.dtype)) for x in inputs)
        ((result, tangents),) = with_tangents(lambda: [activation(*inputs)], inputs)
        gradients = pulled_back([tangents], [unweighted * weight], len(inputs))
        found = *gradients, *[result * weight] * has_weighted, *[result * unweighted] * has_terms
        return found if len(found) > 1 else found[0]

    return derivative


def _give(tape: Tape, stack: Stack, pair: Any, rows: Any, order: Sorted, scales: Tensor | None) -> None:
    """Gives the tape a stack's gradients, from the `pair` of its result's gradient and its input.

    One of the two has a row for each token, and `rows` to gather. The input has been multiplied by any `scales`.
    """
    weight, bias = stack
    if tape.needs(weight):
        found = torch.empty_like(weight)
        out, step = (found, 1) if found.stride(2) == 1 else (found.mT, -1)
        left, right = pair[::step]
        grouped_outer(left, right, order.ends, out=out, rows=rows[::step])
        tape.give(weight, found)
    if bias is not None and tape.needs(bias):
        column = _new_rows(tape, order, _ALIGNED_ROW)[:, :1]
        column = fill_(column, 1) if scales is None else copy_(column, scales[:, None])
        tape.give(bias, grouped_outer(column, pair[0], order.ends, out_dtype=bias.dtype, rows=(None, rows[0]))[:, 0])


def _has_few_tokens(chosen: Tensor, up: Tensor, down: Tensor) -> bool:
    """Says whether a GPU is sooner done if each slot reads its own expert's weights, whose rows must be contiguous."""
    is_few = len(chosen) == 1 or _EXPERTS_PER_SLOT * chosen.numel() <= len(up)
    if not (is_few and up.stride(2) == down.stride(2) == 1 and up.numel()) or options.batch_invariant:
        return False
    return target_of(device_of(chosen)) is not CPU


def _new_rows(tape: Tape, order: Sorted, width: int) -> Tensor:
    return order.tokens.new_empty((order.tokens.shape[0], width), dtype=tape.dtype)


def _converted(weight: Tensor, dtype: Any) -> Tensor:
    return weight if weight.dtype is dtype else copy_(torch.empty_like(weight, dtype=dtype), weight)
