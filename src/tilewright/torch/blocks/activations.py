"""The activation between an MLP's matmuls. It runs in the first one's epilogue, and its derivative in the second's."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright import lang
from tilewright.kernels.gemm.epilogue import ACTIVATIONS, GateOfSeveral
from tilewright.lang import math
from tilewright.lang.derivatives import pulled_back, with_tangents
from tilewright.lang.values import where

FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    **{name: ACTIVATIONS[name] for name in ("relu", "gelu", "gelu_tanh", "silu")},
    "quick_gelu": lambda x: x * math.sigmoid(1.702 * x),
    "squared_relu": lambda x: math.relu(x) * math.relu(x),
}


# A gate below the first of these counts as zero. The second is the least normal number of float32 and of bfloat16.
_TINY_GATE, _LEAST_NORMAL = 2.0**-100, 2.0**-126
_NEGATIVE_ZERO = 0x80000000


class Activation(NamedTuple):
    """Functions of elements. A gated activation has two inputs, which are the halves of the first matmul's result.

    Attributes:
        function: It takes the inputs.
        with_input: It takes one input, and returns the result and that input.
        backward: It takes the result's gradient and the inputs, and returns the inputs' gradients.
        backward_with_result: It also returns the result.
        with_partner: It returns a gated result and its *partner*, which between them tell both inputs.
        backward_from_partner: It is `backward`, but takes those two in place of the inputs.
    """

    is_gated: bool
    function: Callable[..., Any]
    with_input: Callable[[Any], Any]
    backward: Callable[..., Any]
    backward_with_result: Callable[..., Any]
    with_partner: GateOfSeveral
    backward_from_partner: Callable[..., Any]


@functools.cache
def activation_of(name: str, is_gated: bool) -> Activation:
    """Returns one of `FUNCTIONS`. If it is gated, that function of the left half multiplies the right half."""
    plain = FUNCTIONS[name]
    function: Callable[..., Any] = (lambda gate, up: plain(gate) * up) if is_gated else plain

    def backward_with_result(gradient: Any, *inputs: Any) -> tuple[Any, ...]:
        ((result, tangents),) = with_tangents(lambda: [function(*inputs)], inputs)
        return *pulled_back([tangents], [gradient], len(inputs)), result

    def backward(gradient: Any, *inputs: Any) -> Any:
        found = backward_with_result(gradient, *inputs)
        return found[:2] if is_gated else found[0]

    def backward_from_partner(gradient: Any, result: Any, partner: Any) -> Any:
        return backward(gradient, *_from_partner(plain, result, partner))

    with_partner = GateOfSeveral(lambda gate, up: _with_partner(plain, gate, up))
    functions = function, lambda x: (plain(x), x), backward, backward_with_result, with_partner, backward_from_partner
    return Activation(is_gated, *functions)


def _with_partner(plain: Callable[[Any], Any], gate: Any, up: Any) -> tuple[Any, Any]:
    """The partner is the gate, since `up` is the result over `plain(gate)`. Both must be stored with float32's range.

    Only at a gate of zero does the gradient need an `up` that the result has lost. There the partner is `up`, and the
    result says so by being a negative zero, which it otherwise never is.
    """
    result, is_zero = plain(gate) * up, math.abs(gate) < _TINY_GATE
    result = where(math.abs(result) < _LEAST_NORMAL, 0.0, result)
    return where(is_zero, math.abs(up) * -0.0, result), where(is_zero, up, gate)


def _from_partner(plain: Callable[[Any], Any], result: Any, partner: Any) -> tuple[Any, Any]:
    """Reverses `_with_partner`. Where `plain` vanishes away from zero, so does its slope, and `up` does not matter."""
    is_zero = result.bitcast(lang.uint32) == _NEGATIVE_ZERO
    gate = where(is_zero, 0.0, partner)
    factor = plain(gate)
    up = where(math.abs(factor) < _LEAST_NORMAL, 0.0, result * lang.fast_reciprocal(factor))
    return gate, where(is_zero, partner, up)
