"""The activation between an MLP's matmuls. It runs in the first one's epilogue, and its derivative in the second's."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright.kernels.gemm.epilogue import ACTIVATIONS
from tilewright.lang import math
from tilewright.lang.derivatives import pulled_back, with_tangents

FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    **{name: ACTIVATIONS[name] for name in ("relu", "gelu", "gelu_tanh", "silu")},
    "quick_gelu": lambda x: x * math.sigmoid(1.702 * x),
    "squared_relu": lambda x: math.relu(x) * math.relu(x),
}


class Activation(NamedTuple):
    """Functions of elements. A gated activation has two inputs, which are the halves of the first matmul's result.

    Attributes:
        function: It takes the inputs.
        with_input: It takes one input, and returns the result and that input.
        backward: It takes the result's gradient and the inputs, and returns the inputs' gradients.
        backward_with_result: It also returns the result.
    """

    is_gated: bool
    function: Callable[..., Any]
    with_input: Callable[[Any], Any]
    backward: Callable[..., Any]
    backward_with_result: Callable[..., Any]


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

    return Activation(is_gated, function, lambda x: (plain(x), x), backward, backward_with_result)
