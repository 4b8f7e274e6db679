"""`matmul` and `linear`."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import tilewright.kernels.gemm  # noqa: F401  (registers the kernels)
from tilewright.arrays.dtypes import as_dtype
from tilewright.base.bounded import Choices
from tilewright.catalog.arguments.fusion import fused
from tilewright.catalog.arguments.gemm import GemmArguments, extra_names, require_sequence
from tilewright.catalog.selection import plan_of, require_kernel
from tilewright.lang.keys import key_of
from tilewright.runtime import dynamo
from tilewright.runtime.call import Call
from tilewright.runtime.dispatch import UNREAD, Dispatcher, Miss, make_dispatcher
from tilewright.runtime.plans import Plan

_MATMUL, _LINEAR, _LINEAR_WITH_BIAS = ("a", "b"), ("x", "weight"), ("x", "weight", "bias")

_dispatchers: Choices[Any, Dispatcher] = Choices(1024)


def matmul(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    out_dtype: Any = None,
    activation: str | None = None,
    epilogue: Callable[..., Any] | None = None,
    epilogue_args: Sequence[Any] = (),
    kernel: Any = None,
) -> Any:
    """`epilogue(activation(a @ b), *epilogue_args)` in one kernel, with NumPy's rules for vectors and batches.

    Args:
        a, b: Arrays of one library, device and float dtype. The result belongs to that library.
        out: An array to write to and return. It may be one of `epilogue_args`, and may overlap nothing else.
        out_dtype: The result's dtype. By default that of `out`, or else that of `a`.
        activation: "relu", "gelu", "gelu_tanh" or "silu".
        epilogue: A function of one accumulated element and of the matching element of each of `epilogue_args`.
        epilogue_args: Numbers, and arrays that broadcast against the result.
        kernel: A kernel of the catalogue, or its name, to use in place of the best.
    """
    return _product(_MATMUL, (a, b), out, out_dtype, activation, epilogue, epilogue_args, kernel)


def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    out: Any = None,
    out_dtype: Any = None,
    activation: str | None = None,
    epilogue: Callable[..., Any] | None = None,
    epilogue_args: Sequence[Any] = (),
    kernel: Any = None,
) -> Any:
    """`epilogue(activation(x @ weight.T + bias), *epilogue_args)` in one kernel. The keywords are those of `matmul`."""
    names, inputs = (_LINEAR, (x, weight)) if bias is None else (_LINEAR_WITH_BIAS, (x, weight, bias))
    return _product(names, inputs, out, out_dtype, activation, epilogue, epilogue_args, kernel)


def _product(
    names: tuple[str, ...],
    inputs: tuple[Any, ...],
    out: Any,
    out_dtype: Any,
    activation: Any,
    epilogue: Any,
    epilogue_args: Any,
    kernel: Any,
) -> Any:
    if dynamo.MODULE in sys.modules and dynamo.is_tracing():
        return dynamo.untraced(_product, names, inputs, out, out_dtype, activation, epilogue, epilogue_args, kernel)
    if type(epilogue_args) is not tuple:
        require_sequence(epilogue_args)
    values, count = (*inputs, *epilogue_args, out), len(epilogue_args)
    key = None if epilogue is None else key_of(epilogue, "epilogue")
    try:
        dispatcher = _dispatchers[names, activation, key, count, out_dtype, kernel]
    except (KeyError, TypeError):
        dispatcher = None
    returned = UNREAD if dispatcher is None else dispatcher.warm(values)
    if type(returned) is not Miss:
        return returned

    has_bias, dtype = len(names) == 3, None if out_dtype is None else as_dtype(out_dtype, "out_dtype")
    if dispatcher is None:
        fused(has_bias, activation, epilogue, count)  # refuses what could not be a key
        require_kernel(kernel)
        dispatcher = make_dispatcher([*names, *extra_names(count), "out"])
        _dispatchers[names, activation, key, count, out_dtype, kernel] = dispatcher

    def plan(call: Call) -> Plan:
        return plan_of(GemmArguments._planning(call, (has_bias, activation, epilogue, key, count), dtype), call, kernel)

    return dispatcher.cold(returned, values, plan)
