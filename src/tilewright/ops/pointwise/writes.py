"""`copy_`, `fill_` and `zero_`."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.arrays.dtypes import DType
from tilewright.arrays.frameworks import framework_of, known
from tilewright.arrays.frameworks.base import Framework
from tilewright.arrays.view import HOST
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.catalog.selection import plan_of
from tilewright.kernels.pointwise.arguments import ElementwiseArguments, FillArguments, PointwiseArguments, require_fit
from tilewright.ops.arrays import Array, dtype_of
from tilewright.ops.operator import Inputs, KernelChoice, Operator, Request
from tilewright.runtime import dynamo
from tilewright.runtime.call import NUMBERS, Call, as_number, describe, host_number, lone_view
from tilewright.runtime.dispatch import Miss
from tilewright.runtime.plans import Plan

_SMALL = 127  # Every dtype has room for the numbers from 0 to this, so a warm call need not look at the dtype.


class WriteSettings(NamedTuple):
    has_fraction: bool  # The input is a small number that is not whole, so the plan must refuse integers.
    kernel: KernelChoice


class Write(Operator[WriteSettings]):
    """Writes its one input, or else zero, to all of `out`. `names` are those of the input and of `out`."""

    Settings = WriteSettings

    def __init__(self, name: str, arguments: type[PointwiseArguments], *names: str) -> None:
        super().__init__(name)
        self._arguments, self._names = arguments, names

    def run_cold(self, request: Request[WriteSettings], values: Inputs, miss: Miss, lookup: Any, found: Any) -> Any:
        if framework_of(request.out) is None:
            raise ArgumentTypeError(f"{self._names[-1]} is {describe(request.out)}; it must be an array")
        return super().run_cold(request, values, miss, lookup, found)

    def plan(self, call: Call, request: Request[WriteSettings]) -> Plan:
        args = self._arguments.from_call(call, len(request.inputs))
        if request.settings.has_fraction:
            require_fit(self._names[0], request.inputs[0], args.out.dtype)
        return plan_of(args, call, request.settings.kernel)

    def input_names(self, settings: WriteSettings, count: int) -> Sequence[str]:
        return self._names[:-1]

    def output_names(self, settings: WriteSettings, count: int) -> Sequence[str]:
        return self._names[-1:]

    def leading_slot(self, settings: WriteSettings) -> int:
        return len(self._names) - 1


_COPY = Write("copy_", ElementwiseArguments, "src", "dst")
_ZERO = Write("zero_", FillArguments, "x")
_FILL = Write("fill_", FillArguments, "value", "x")
_FILL_FROM_ARRAY = Write("fill_", ElementwiseArguments, "value", "x")


def copy_(dst: Any, src: Any, *, kernel: KernelChoice = None) -> Any:
    """Writes `src` to `dst`, and returns `dst`. An array is broadcast and converted, and a number must fit."""
    if not known.get(type(src)):
        if type(src) in NUMBERS and 0 <= src <= _SMALL:
            return _COPY.run((src,), dst, (src % 1 != 0, kernel))
        if dynamo.MODULE in sys.modules and dynamo.is_tracing():
            return dynamo.untraced(copy_, dst, src, kernel=kernel)
        if (number := as_number(src)) is not None:
            src = _fitted(number, "src", dst, "dst")
    return _COPY.run((src,), dst, (False, kernel))


def zero_(x: Any, *, kernel: KernelChoice = None) -> Any:
    """Sets every element of `x` to zero, and reads none. Returns `x`."""
    return _ZERO.run((), x, (False, kernel))


def fill_(x: Any, value: Any, *, kernel: KernelChoice = None) -> Any:
    """Sets every element of `x` to `value`, a number or a 0-d array, and reads none. Returns `x`."""
    if type(value) in NUMBERS and 0 <= value <= _SMALL:
        return _FILL.run((value,), x, (value % 1 != 0, kernel))
    if dynamo.MODULE in sys.modules and dynamo.is_tracing():
        return dynamo.untraced(fill_, x, value, kernel=kernel)
    if (number := value if type(value) in NUMBERS else as_number(value)) is not None:
        return _FILL.run((_fitted(number, "value", x, "x"),), x, (False, kernel))
    _require_scalar_array(value, x)
    return _FILL_FROM_ARRAY.run((value,), x, (False, kernel))


def dense_copy(framework: Framework, x: Array, dtype: DType) -> Array:
    """Returns a new row-major copy of `x`."""
    return copy_(framework.empty(tuple(x.shape), dtype, x), x)


def _require_scalar_array(value: Any, x: Array) -> None:
    if framework_of(value) is None:
        raise ArgumentTypeError(f"value is {describe(value)}; it must be a number or a 0-d array")
    if (view := lone_view(value, "value")).shape:
        raise ArgumentError(f"value has shape {view.shape}; it must be a number or a 0-d array")
    if view.device == HOST:
        require_fit("value", host_number(view), dtype_of(x))


def _fitted(number: float, name: str, x: Array, array_name: str) -> float:
    """Checks that a number fits in the array `x`, and returns it as the launcher takes it. Integers travel as int64."""
    require_fit(name, number, dtype := dtype_of(x, array_name))
    if type(number) is float and dtype.is_integer:
        number = int(number)
    if type(number) is int and not -(2**63) <= number < 2**63:
        return float(number) if dtype.is_float else number - 2**64 if dtype.is_integer else True
    return number
