"""Joins a matmul's bias, activation and epilogue into one function of the accumulator."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from tilewright.arrays import dtypes
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.catalog.arguments.functions import call_checked, one_or_more
from tilewright.lang import math
from tilewright.lang.parameters import Fixed

MAX_EPILOGUE_ARGUMENTS = 16

ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "relu": math.relu,
    "gelu": math.gelu,
    "gelu_tanh": math.gelu_tanh,
    "silu": math.silu,
    "swiglu": lambda gate, up: math.silu(gate) * up,
}


class Fusion(NamedTuple):
    """`function` takes the accumulator, the bias if there is one, and the arguments of `epilogue`.

    If it is `gated`, the accumulator is a pair, and there is a bias for each. `named` is the part that is our own.
    """

    function: Fixed
    has_bias: bool
    gated: bool
    named: str
    epilogue: Callable[..., Any] | None
    key: Hashable


def fusion_of(has_bias: bool, activation: Any, epilogue: Any, key: Hashable, count: int) -> Fusion:
    """Checks and joins the parts. `key` is the epilogue's, and `count` the number of its arguments."""
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        mend = "pass a function as epilogue=" if callable(activation) else f"it must be one of {', '.join(ACTIVATIONS)}"
        raise ArgumentError(f"activation is {activation!r}; {mend}")
    if epilogue is None:
        if count:
            raise ArgumentError("epilogue_args is given without an epilogue")
        return _without_epilogue(has_bias, activation)
    if not callable(epilogue):
        raise ArgumentTypeError(f"epilogue is of type {type(epilogue).__name__}; it must be a function")
    if count > MAX_EPILOGUE_ARGUMENTS:
        raise ArgumentError(f"epilogue_args has {count} items; the limit is {MAX_EPILOGUE_ARGUMENTS}")
    return _joined(has_bias, activation, epilogue, key, count)


def _biased(accumulator: Any, bias: Any) -> Any:
    """A 32-bit integer bias is added in int64, because the sum may leave int32."""
    is_wide = accumulator.dtype is dtypes.int32 and bias.dtype in (dtypes.int32, dtypes.uint32)
    return (accumulator.to(dtypes.int64) if is_wide else accumulator) + bias


def _joined(has_bias: bool, activation: Any, epilogue: Any = None, key: Any = None, count: int = 0) -> Fusion:
    gated = activation == "swiglu"

    def function(accumulator: Any, *extras: Any) -> Any:
        parts = accumulator if gated else (accumulator,)
        if has_bias:
            parts, extras = [_biased(x, bias) for x, bias in zip(parts, extras, strict=False)], extras[len(parts) :]
        x = parts[0] if activation is None else ACTIVATIONS[activation](*parts)
        if epilogue is None:
            return x
        takes = f"the accumulator and {len(extras)} more from epilogue_args"
        return one_or_more(call_checked(epilogue, (x, *extras), "the epilogue", takes), epilogue, "the epilogue")

    named = " and ".join(filter(None, ("a bias" if has_bias else None, activation)))
    return Fusion(Fixed(function, (has_bias, activation, key, count)), has_bias, gated, named, epilogue, key)


_without_epilogue = functools.cache(_joined)
