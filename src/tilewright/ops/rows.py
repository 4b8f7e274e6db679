"""The road that every function of the reduction family takes."""

import sys
from typing import Any

import tilewright.kernels.reduce  # noqa: F401  (registers the kernels)
from tilewright.arrays.dtypes import as_dtype
from tilewright.arrays.frameworks import hook
from tilewright.base.bounded import Choices
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.catalog.arguments.axes import as_axes
from tilewright.catalog.arguments.outputs import require_outputs
from tilewright.catalog.selection import plan_of, require_kernel
from tilewright.kernels.reduce.arguments import ReductionArguments, Request
from tilewright.kernels.reduce.signatures import SIGNATURES
from tilewright.runtime import dynamo
from tilewright.runtime.call import as_number, describe
from tilewright.runtime.dispatch import UNREAD, Dispatcher, Miss, make_dispatcher

_FIRST_NAMES = {"cross_entropy": "logits"}

_dispatchers: Choices[Any, Dispatcher] = Choices(1024)


def over_rows(
    function: str,
    inputs: tuple[Any, ...],
    axis: Any,
    *,
    keepdims: bool | None = None,
    dtype: Any = None,
    outputs: int = 1,
    out: Any = None,
    kernel: Any = None,
    public: bool = False,
) -> Any:
    """Runs a function of `SIGNATURES` on all its inputs, and returns its first result, or a tuple of `outputs`.

    `dtype` is that of the first. `out` is an array or a tuple of `outputs` arrays. A `public` call is a user's, and
    so has a gradient and follows autocast.
    """
    if dynamo.MODULE in sys.modules and dynamo.is_tracing():
        call = function, inputs, axis, keepdims, dtype, out, kernel
        if public and (returned := hook.functions().rows(*call)) is not NotImplemented:
            return returned
        keywords = {"keepdims": keepdims, "dtype": dtype, "outputs": outputs, "out": out, "kernel": kernel}
        return dynamo.untraced(over_rows, function, inputs, axis, **keywords, public=public)
    if type(axis) is not int:
        axis = as_axes(axis)
    several = out is not None and outputs > 1
    if several and not (isinstance(out, tuple | list) and len(require_outputs(out)) == outputs):
        raise ArgumentError(f"out must be a tuple of {outputs} arrays, one for each result of {function}")
    values = (*inputs, *out) if several else (*inputs, out)
    settings = function, axis, keepdims, dtype, outputs, several, kernel
    try:
        dispatcher = _dispatchers[settings]
    except (KeyError, TypeError):
        dispatcher = None
    unready = dispatcher is None or (public and out is None and hook.casting())
    if type(returned := UNREAD if unready else dispatcher.warm(values)) is Miss:  # type: ignore[union-attr]
        if public and returned is UNREAD and hook.wanted(values):
            call = function, inputs, axis, keepdims, dtype, out, kernel
            if (hooked := hook.functions().rows(*call)) is not NotImplemented:
                return hooked
        returned = _cold(dispatcher, returned, values, settings)
    return tuple(out) if several else returned


def _cold(dispatcher: Dispatcher | None, miss: Miss, values: tuple[Any, ...], settings: Any) -> Any:
    function, axis, keepdims, dtype, outputs, _, kernel = settings
    dtype = None if dtype is None else as_dtype(dtype, SIGNATURES[function].dtype_keyword)
    request = Request(function, axis, keepdims, dtype, outputs)
    require_kernel(kernel)
    if is_new := dispatcher is None:
        _, *names = *SIGNATURES[function].inputs, *SIGNATURES[function].outputs
        dispatcher = make_dispatcher([_FIRST_NAMES.get(function, "x"), *names][: len(values)])
    assert dispatcher is not None
    returned = dispatcher.cold(
        miss, values, lambda call: plan_of(ReductionArguments.from_call(call, request), call, kernel)
    )
    if is_new:  # only now are the settings known to be sound
        _dispatchers[settings] = dispatcher
    return returned


def setting(value: Any) -> float | None:
    """`as_number`, also of the 0-d array that `torch.compile` makes of a NumPy scalar."""
    if type(value) in (float, int):
        return value  # type: ignore[no-any-return]
    if dynamo.MODULE in sys.modules and dynamo.is_tracing():
        return dynamo.untraced(setting, value)  # type: ignore[no-any-return]
    return as_number(value.item() if type(value).__name__ == "ndarray" and not value.shape else value)


def real(value: Any, name: str, least: float = 0.0, most: float = float("inf")) -> float:
    """A setting as a Python float, so that 0 and 0.0 share a kernel."""
    if (number := setting(value)) is None:
        raise ArgumentTypeError(f"{name} is {describe(value)}; it must be a number")
    if not least <= number <= most:
        raise ArgumentError(f"{name} is {number}; it must be from {least:g} to {most:g}")
    return float(number)
