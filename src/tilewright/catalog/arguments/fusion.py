"""Joins a product's bias, activation and epilogue into one function of the accumulator."""

from collections.abc import Callable
from typing import Any

from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.catalog.arguments.functions import call_checked, one_number
from tilewright.lang import math
from tilewright.lang.values import Value

MAX_EPILOGUE_ARGUMENTS = 16

ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "relu": math.relu,
    "gelu": math.gelu,
    "gelu_tanh": math.gelu_tanh,
    "silu": math.silu,
}


def fused(has_bias: bool, activation: Any, epilogue: Any, count: int) -> Callable[..., Any]:
    """A function of the accumulator, the bias if there is one, and the `count` arguments of `epilogue`."""
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        mend = "pass a function as epilogue=" if callable(activation) else f"it must be one of {', '.join(ACTIVATIONS)}"
        raise ArgumentError(f"activation is {activation!r}; {mend}")
    if epilogue is None and count:
        raise ArgumentError("epilogue_args is given without an epilogue")
    if epilogue is not None and not callable(epilogue):
        raise ArgumentTypeError(f"epilogue is of type {type(epilogue).__name__}; it must be a function")
    if count > MAX_EPILOGUE_ARGUMENTS:
        raise ArgumentError(f"epilogue_args has {count} items; the limit is {MAX_EPILOGUE_ARGUMENTS}")

    def function(accumulator: Value, *extras: Any) -> Any:
        if has_bias:
            accumulator, extras = accumulator + extras[0], extras[1:]
        if activation is not None:
            accumulator = ACTIVATIONS[activation](accumulator)
        return accumulator if epilogue is None else _checked(epilogue, accumulator, *extras)

    return function


def _checked(epilogue: Callable[..., Any], *arguments: Any) -> Any:
    takes = f"the accumulator and {len(arguments) - 1} more from epilogue_args"
    return one_number(call_checked(epilogue, arguments, "the epilogue", takes), epilogue, "the epilogue")
