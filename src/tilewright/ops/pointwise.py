"""`elementwise`, `copy_`, `fill_` and `zero_`."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import tilewright.kernels.pointwise  # noqa: F401  (registers the kernels)
from tilewright.arrays.dtypes import DType
from tilewright.arrays.frameworks import framework_of, known
from tilewright.arrays.view import HOST
from tilewright.base.bounded import BoundedDict, Choices
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.catalog.arguments.outputs import as_dtypes, output_names, require_outputs
from tilewright.catalog.selection import plan_of, require_kernel
from tilewright.kernels.pointwise.arguments import (
    ElementwiseArguments,
    FillArguments,
    PointwiseArguments,
    require_counts,
    require_fit,
    require_function,
)
from tilewright.lang.functions import callee
from tilewright.lang.keys import key_of, never_changes
from tilewright.lang.values import Value
from tilewright.runtime import dynamo
from tilewright.runtime.call import Call, as_number, describe, host_integers, lone_view
from tilewright.runtime.dispatch import UNREAD, Dispatcher, Miss, make_dispatcher
from tilewright.runtime.plans import Plan, Range

_NUMBERS = frozenset((bool, int, float))
_ALWAYS_FITS = 127  # Every dtype has room for the numbers from 0 to this one.
_COPY, _FILL, _ZERO = ("src", "dst"), ("value", "x"), ("x",)

_dispatchers: Choices[Any, Dispatcher] = Choices(1024)
_dtypes: BoundedDict[Any, DType] = BoundedDict(256)  # by the libraries' own


class Operator:
    """What `elementwise` makes of a function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, require_function(function), updated=())
        self._function = function
        self._key = key_of(function, "function") if never_changes(function) else None

    def __call__(self, *inputs: Any, out: Any = None, out_dtype: Any = None, kernel: Any = None) -> Any:
        """The function of each element: an array, or a tuple of them if the function returns a tuple.

        Args:
            inputs: Numbers, and arrays of one library and device that broadcast together.
            out: An array to write to and return, or a tuple of them. It may be an input, and may overlap nothing else.
            out_dtype: The result's dtype, or a tuple of them. By default, what PyTorch's promotion gives.
                Without it, an integer or bool `out` that may not hold the result is refused.
            kernel: A kernel of the catalog, or its name, to use in place of the best.
        """
        if dynamo.MODULE in sys.modules and dynamo.is_tracing():
            return dynamo.untraced(self.__call__, *inputs, out=out, out_dtype=out_dtype, kernel=kernel)
        several = issubclass(type(out), (tuple, list))
        if several:
            require_outputs(out)
        values, leader = (*inputs, *out) if several else (*inputs, out), 0
        while leader < len(inputs) and type(values[leader]) in _NUMBERS:
            leader += 1
        if type(out_dtype) is list:
            out_dtype = tuple(out_dtype)
        key = self._key or key_of(self._function, "function")
        settings = key, len(inputs), len(values), leader, out_dtype, kernel
        try:
            dispatcher = _dispatchers[settings]
        except (KeyError, TypeError):
            dispatcher = None
        if type(returned := UNREAD if dispatcher is None else dispatcher.warm(values)) is Miss:
            returned = self._cold(dispatcher, returned, values, settings)
        return tuple(out) if several else returned

    def _cold(self, dispatcher: Dispatcher | None, miss: Miss, values: tuple[Any, ...], settings: Any) -> Any:
        key, count, _, leader, out_dtype, kernel = settings
        if values[-1] is out_dtype is kernel is None and any(isinstance(x, Value) for x in values):
            return callee(self._function)(*values[:count])  # inside another function, so it fuses
        details = count, self._function, key, as_dtypes(out_dtype)
        if dispatcher is None:
            require_counts(count, len(values) - count)
            names = [*(f"inputs[{i}]" for i in range(count)), *output_names(len(values) - count)]
            dispatcher = _new_dispatcher(settings, names, leader, kernel)
        return dispatcher.cold(
            miss, values, lambda call: plan_of(ElementwiseArguments.from_call(call, *details), call, kernel)
        )

    def __repr__(self) -> str:
        return f"elementwise({self._function!r})"


def elementwise(function: Callable[..., Any]) -> Operator:
    """Makes an operator on arrays of a function of numbers, written with Python's operators and `tilewright.math`."""
    return Operator(function)


def copy_(dst: Any, src: Any, *, kernel: Any = None) -> Any:
    """Writes `src` to `dst`, and returns `dst`. An array is broadcast and converted, and a number must fit."""
    if dynamo.MODULE in sys.modules and dynamo.is_tracing():
        return dynamo.untraced(copy_, dst, src, kernel=kernel)
    if not known.get(type(src)) and (number := as_number(src)) is not None and not 0 <= number <= _ALWAYS_FITS:
        src = _fitted(_COPY, number, dst)
    return _write(ElementwiseArguments, _COPY, (src, dst), kernel)


def zero_(x: Any, *, kernel: Any = None) -> Any:
    """Sets every element of `x` to zero, and reads none. Returns `x`."""
    if dynamo.MODULE in sys.modules and dynamo.is_tracing():
        return dynamo.untraced(zero_, x, kernel=kernel)
    return _write(FillArguments, _ZERO, (x,), kernel)


def fill_(x: Any, value: Any, *, kernel: Any = None) -> Any:
    """Sets every element of `x` to `value`, a number or a 0-d array, and reads none. Returns `x`."""
    if dynamo.MODULE in sys.modules and dynamo.is_tracing():
        return dynamo.untraced(fill_, x, value, kernel=kernel)
    if (number := as_number(value)) is None:
        if framework_of(value) is None:
            raise ArgumentTypeError(f"value is {describe(value)}; it must be a number or a 0-d array")
        if (view := lone_view(value, "value")).shape:
            raise ArgumentError(f"value has shape {view.shape}; it must be a number or a 0-d array")
        if view.device == HOST and view.dtype.is_integer:
            require_fit("value", host_integers(view)[0], _dtype_of(x, "x"))
        return _write(ElementwiseArguments, _FILL, (value, x), kernel)
    if not 0 <= number <= _ALWAYS_FITS:
        number = _fitted(_FILL, number, x)
    return _write(FillArguments, _FILL, (number, x), kernel)


def _fitted(names: tuple[str, str], number: float, x: Any) -> float:
    """A number that fits in the array `x`, as the launcher takes it. Integers travel as int64."""
    require_fit(names[0], number, dtype := _dtype_of(x, names[1]))
    if type(number) is int and not -(2**63) <= number < 2**63:
        return float(number) if dtype.is_float else number - 2**64 if dtype.is_integer else True
    return number


def _write(operation: type[PointwiseArguments], names: tuple[str, ...], values: tuple[Any, ...], kernel: Any) -> Any:
    try:
        dispatcher = _dispatchers[operation, names, kernel]
    except (KeyError, TypeError):
        dispatcher = _new_dispatcher((operation, names, kernel), names, len(names) - 1, kernel)
    if type(miss := dispatcher.warm(values)) is Miss:
        if framework_of(values[-1]) is None:
            raise ArgumentTypeError(f"{names[-1]} is {describe(values[-1])}; it must be an array")
        dispatcher.cold(miss, values, functools.partial(_plan_write, operation, kernel))
    return values[-1]


def _plan_write(operation: type[PointwiseArguments], kernel: Any, call: Call) -> Plan:
    arguments, source = operation.from_call(call, len(call.items) - 1), call.values[0]
    if type(source) is float and arguments.out.dtype.is_integer:  # The next float may have a fraction.
        require_fit(call.names[0], source, arguments.out.dtype)
        call.ranges.append(Range.only(0, source))
    return plan_of(arguments, call, kernel)


def _new_dispatcher(settings: Any, names: Sequence[str], leader: int, kernel: Any) -> Dispatcher:
    require_kernel(kernel)
    dispatcher = _dispatchers[settings] = make_dispatcher(names, leader)
    return dispatcher


def _dtype_of(x: Any, name: str) -> DType:
    theirs = getattr(x, "dtype", None)
    if (dtype := _dtypes.get(theirs)) is None:
        dtype = lone_view(x, name).dtype
        if theirs is not None:
            _dtypes[theirs] = dtype
    return dtype
