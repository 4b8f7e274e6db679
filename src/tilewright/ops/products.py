"""`matmul` and `linear`."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import tilewright.kernels.gemm  # noqa: F401  (registers the kernels)
from tilewright.arrays.dtypes import DType, as_dtype
from tilewright.arrays.view import View
from tilewright.base.bounded import BoundedDict
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.catalog.arguments import GemmArguments
from tilewright.catalog.machine import machine_of
from tilewright.catalog.selection import require_kernel, select
from tilewright.lang.keys import key_of
from tilewright.lang.parameters import Fixed
from tilewright.ops.batches import broadcast_shapes, merge_batches
from tilewright.ops.fusion import fused
from tilewright.ops.outputs import array_at, result
from tilewright.runtime import dynamo
from tilewright.runtime.call import Call, describe
from tilewright.runtime.compiled import Plan
from tilewright.runtime.dispatch import INDIRECT, UNPLANNED, Dispatcher

_MATMUL, _LINEAR, _LINEAR_WITH_BIAS = ("a", "b"), ("x", "weight"), ("x", "weight", "bias")
_NONE = Fixed(None, None)

_dispatchers: BoundedDict[Any, Dispatcher] = BoundedDict(1024)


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
        kernel: The name of the kernel to use, in place of the one that the cost model picks.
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
    if type(epilogue_args) is not tuple and not isinstance(epilogue_args, list | tuple):
        raise ArgumentTypeError(f"epilogue_args is {describe(epilogue_args)}; it must be a tuple, such as (bias,)")
    values, count = (*inputs, *epilogue_args, out), len(epilogue_args)
    fusion = names, activation, None if epilogue is None else key_of(epilogue, "epilogue"), count
    try:
        dispatcher = _dispatchers[fusion, out_dtype, kernel]
    except (KeyError, TypeError):
        dispatcher = None
    returned = INDIRECT if dispatcher is None else dispatcher.warm(values)
    if returned is not INDIRECT and returned is not UNPLANNED:
        return returned

    function = Fixed(fused(len(names) == 3, activation, epilogue, count), fusion)
    dtype = None if out_dtype is None else as_dtype(out_dtype, "out_dtype")
    if dispatcher is None:
        require_kernel(kernel)
        dispatcher = Dispatcher([*names, *(f"epilogue_args[{i}]" for i in range(count)), "out"])
        _dispatchers[fusion, out_dtype, kernel] = dispatcher
    return dispatcher.cold(returned, values, functools.partial(_plan, function, dtype, kernel))


def _plan(epilogue: Fixed, out_dtype: DType | None, kernel: Any, call: Call) -> Plan:
    arguments = gemm_arguments(call, epilogue, out_dtype)
    return Plan() if 0 in arguments.out.shape else select(arguments, kernel).plan(arguments)


def gemm_arguments(call: Call, epilogue: Fixed, out_dtype: DType | None) -> GemmArguments:
    """Checks a product's values, finds or allocates its output, and brings all to the form that kernels take."""
    a, b = array_at(call, 0), array_at(call, 1)
    first, second = call.names[:2]
    if a.dtype is not b.dtype:
        raise ArgumentTypeError(f"{first} is {a.dtype} and {second} is {b.dtype}; they must have one dtype")
    if not a.dtype.is_float:
        raise ArgumentTypeError(f"{first} and {second} are {a.dtype}; they must be floats")
    if not a.shape or not b.shape:
        raise ArgumentError(f"{second if a.shape else first} has no axes; it must be a vector or a matrix")
    if second == "weight" and len(b.shape) > 1:
        if len(b.shape) > 2:
            raise ArgumentError(f"weight has shape {b.shape}; it must be (out_features, in_features)")
        b = b.transposed()

    has_rows, has_columns = len(a.shape) > 1, len(b.shape) > 1
    a, b = a if has_rows else a.with_axis(0), b if has_columns else b.with_axis(1)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2]) if len(a.shape) + len(b.shape) > 4 else ()
    if a.shape[-1] != b.shape[-2] or batch is None:
        why = "their batch axes do not broadcast" if batch is None else f"{a.shape[-1]} is not {b.shape[-2]}"
        shapes = call.items[0].shape, call.items[1].shape
        raise ArgumentError(f"cannot multiply {first} of shape {shapes[0]} by {second} of shape {shapes[1]}: {why}")
    shape = batch + a.shape[-2:-1] * has_rows + b.shape[-1:] * has_columns

    extras = call.items[2:-1]
    for position, extra in enumerate(extras):
        if type(extra) is View:
            extras[position] = extra.broadcast_to(shape)
            if extras[position] is None:
                name = call.names[extra.slot]
                raise ArgumentError(f"{name} has shape {extra.shape}, which does not broadcast to the result's {shape}")
        elif extra is None:
            extras[position] = _NONE
    out = result(call, shape, out_dtype or _default_dtype(call), range(2, len(call.items)))

    if batch or not (has_rows and has_columns):
        outputs = [out, *(extra for extra in extras if type(extra) is View)]
        outputs = [view if has_rows else view.with_axis(len(batch)) for view in outputs]
        outputs = [view if has_columns else view.with_axis(len(batch) + 1) for view in outputs]
        a, b = (view.broadcast_to(batch + view.shape[-2:]) or view for view in (a, b))
        b, (a, out, *arrays) = merge_batches(b, [a, *outputs])
        extras = [arrays.pop(0) if type(extra) is View else extra for extra in extras]
    return GemmArguments(a, b, out, epilogue, extras, machine_of(call.device))


def _default_dtype(call: Call) -> DType:
    if call.items[-1] is not None:
        return array_at(call, -1).dtype
    dtype: DType = call.items[0].dtype
    if dtype.bits == 8:
        raise ArgumentTypeError(f"{call.names[0]} is {dtype}, which is too narrow for the result; pass out_dtype")
    return dtype
