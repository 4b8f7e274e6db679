"""`elementwise`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tilewright.kernels.pointwise  # noqa: F401  (registers the kernels)
from tilewright.catalog.arguments.outputs import as_dtypes
from tilewright.catalog.selection import plan_of
from tilewright.kernels.pointwise.arguments import ElementwiseArguments, require_counts, require_function
from tilewright.lang.functions import callee
from tilewright.lang.keys import key_of, never_changes
from tilewright.lang.values import Value
from tilewright.ops.arrays import DTypeLike
from tilewright.ops.operator import Inputs, KernelChoice, Operator, Request
from tilewright.runtime.call import NUMBERS, Call
from tilewright.runtime.plans import Plan


class ElementwiseSettings(NamedTuple):
    leading_numbers: int  # This many inputs come before the first array.
    out_dtype: DTypeLike | tuple[DTypeLike, ...]
    kernel: KernelChoice


class Elementwise(Operator[ElementwiseSettings]):
    """Applies the user's function to each element."""

    Settings = ElementwiseSettings
    function_name = "function"

    def run_cold(self, request: Request[ElementwiseSettings], values: Inputs, *others: Any) -> Any:
        inputs, out, settings, function, _ = request
        if out is settings.out_dtype is settings.kernel is None and any(isinstance(x, Value) for x in inputs):
            return callee(function)(*inputs)  # The call is inside another traced function, so it fuses.
        require_counts(len(inputs), len(values) - len(inputs))
        return super().run_cold(request, values, *others)

    def plan(self, call: Call, request: Request[ElementwiseSettings]) -> Plan:
        inputs, _, settings, function, key = request
        args = ElementwiseArguments.from_call(call, len(inputs), function, key, as_dtypes(settings.out_dtype))
        return plan_of(args, call, settings.kernel)

    def input_names(self, settings: ElementwiseSettings, count: int) -> Sequence[str]:
        return [f"inputs[{i}]" for i in range(count)]

    def leading_slot(self, settings: ElementwiseSettings) -> int:
        return settings.leading_numbers


_ELEMENTWISE = Elementwise("elementwise")


class ElementwiseFunction:
    """What `elementwise` makes of a function."""

    _saved_name = "Operator"  # The fingerprints in saved artifacts call the class this.
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, require_function(function), updated=())
        self._function = function
        self._key = key_of(function, "function") if never_changes(function) else None

    def __call__(self, *inputs: Any, out: Any = None, out_dtype: Any = None, kernel: KernelChoice = None) -> Any:
        """The function of each element: an array, or a tuple of them if the function returns a tuple.

        Args:
            inputs: Numbers, and arrays of one library and device that broadcast together.
            out: An array to write to and return, or a tuple of them. It may be an input, and may overlap nothing else.
            out_dtype: The result's dtype, or a tuple of them. By default, what PyTorch's promotion gives.
                Without it, an integer or bool `out` that may not hold the result is refused.
            kernel: A kernel of the catalog, or its name, to use in place of the best.
        """
        leading_numbers = 0
        for x in inputs:
            if type(x) not in NUMBERS:
                break
            leading_numbers += 1
        return _ELEMENTWISE.run(inputs, out, (leading_numbers, out_dtype, kernel), self._function, self._key, True)

    def __repr__(self) -> str:
        return f"elementwise({self._function!r})"


def elementwise(function: Callable[..., Any]) -> ElementwiseFunction:
    """Makes an operator on arrays of a function of numbers, written with Python's operators and `tilewright.math`."""
    return ElementwiseFunction(function)
