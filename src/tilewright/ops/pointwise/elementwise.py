"""`elementwise`."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import tilewright.kernels.pointwise  # noqa: F401  (registers the kernels)
from tilewright.arrays.dtypes import DType
from tilewright.base.errors import ArgumentTypeError
from tilewright.catalog.arguments.elements import of_elements, signature_of
from tilewright.catalog.arguments.outputs import as_dtypes, asked_dtypes
from tilewright.catalog.selection import plan_of
from tilewright.kernels.pointwise.arguments import ElementwiseArguments, require_counts, require_function, result_layout
from tilewright.lang.functions import callee
from tilewright.lang.keys import Opaque, key_of, never_changes
from tilewright.lang.parameters import Fixed
from tilewright.lang.values import NUMBER, STRONG, ZERO_DIMENSIONAL, Value
from tilewright.ops.arrays import Array, Arrays, DTypeLike, dtype_of_input, number_dtype
from tilewright.ops.differentiating import Differentiating
from tilewright.ops.operator import Backward, Inputs, KernelChoice, Request, register
from tilewright.ops.pointwise.gradient import (
    DTypes,
    Pullback,
    gradient_dtypes,
    inputs_to_save,
    is_column_sum,
    restored_inputs,
    summed,
    unsummed_form,
)
from tilewright.runtime import dynamo
from tilewright.runtime.call import NUMBERS, Allocation, Call
from tilewright.runtime.plans import Plan


class ElementwiseSettings(NamedTuple):
    leading_numbers: int  # This many inputs come before the first array.
    out_dtype: DTypeLike | tuple[DTypeLike, ...]
    kernel: KernelChoice


class Elementwise(Differentiating[ElementwiseSettings]):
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

    def infer(self, inputs: Inputs, settings: ElementwiseSettings, training: bool) -> Sequence[Allocation]:
        shape, order = result_layout([(name, x) for name, x in self._named(inputs, settings) if not number_dtype(x)])
        return [Allocation(shape, dtype, order) for dtype in self._result_dtypes(inputs, settings)]

    def forward(self, inputs: Inputs, settings: ElementwiseSettings, training: bool) -> Arrays:
        outputs = super().forward(inputs, settings, training)
        if training and type(self.key) is Opaque:
            self.require_same_trace(*self._traced(inputs))
        return outputs

    def result_count(self, inputs: Inputs, settings: ElementwiseSettings) -> int:
        return len(signature_of(*self._traced(inputs)).dtypes)

    def save(self, needed: Sequence[bool], inputs: Inputs, outputs: Arrays, settings: ElementwiseSettings) -> Arrays:
        function, types = self._traced(inputs)
        wanted = tuple([dtype if need else None for dtype, need in zip(types, needed, strict=True)])
        return inputs_to_save(inputs, needed, Pullback(function, types, gradient_dtypes(outputs), wanted).reads)

    def vjp(self, backward: Backward[ElementwiseSettings]) -> Arrays:
        wanted, gradients, saved, numbers, _, framework = backward
        inputs, like = restored_inputs(saved, numbers, wanted), next(x for x in gradients if x is not None)
        function, types = self._traced(inputs)
        self.require_same_trace(function, types)
        forms = [x and unsummed_form(x, like) for x in wanted]
        pullback = Pullback(function, types, gradient_dtypes(gradients), tuple([x and x.dtype for x in forms]))

        def make(position: int) -> Array:
            return forms[position].make(framework, like)  # type: ignore[union-attr]

        # The kernel that adds up columns writes only row-major arrays.
        is_row_major = all(x is None or x.order is None for x in forms)
        sums = [i for i, x in enumerate(wanted) if is_row_major and is_column_sum(x, like)]
        _, found = pullback(framework, inputs, gradients, make, sums)
        return [form and summed(framework, form, x, like) for form, x in zip(wanted, found, strict=True)]

    def gradient_order(self, strides: Sequence[int]) -> tuple[int, ...] | None:
        if any(type(x) is not int or not x for x in strides):  # Comparing a symbol would fix it.
            return None
        order = tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))
        return None if order == tuple(sorted(order)) else order

    def _named(self, inputs: Inputs, settings: ElementwiseSettings) -> Iterable[tuple[str, Any]]:
        require_counts(len(inputs), 1)
        return zip(self.input_names(settings, len(inputs)), inputs, strict=True)

    def _traced(self, inputs: Inputs) -> tuple[Fixed, DTypes]:
        """Returns the bound function as a kernel traces it for these inputs, and their dtypes."""
        types = tuple(map(dtype_of_input, inputs))
        if None in types:
            raise ArgumentTypeError(f"inputs[{types.index(None)}] is None; it must be an array or a number")
        weaknesses = tuple([NUMBER if number_dtype(x) else STRONG if x.shape else ZERO_DIMENSIONAL for x in inputs])
        return Fixed(of_elements(self.function, weaknesses), (self.key, weaknesses)), types

    def _result_dtypes(self, inputs: Inputs, settings: ElementwiseSettings) -> Sequence[DType]:
        results = signature_of(*self._traced(inputs)).dtypes
        return asked_dtypes(as_dtypes(settings.out_dtype), len(results), "function") or results


_ELEMENTWISE = register(Elementwise("elementwise"))


class ElementwiseFunction:
    """What `elementwise` makes of a function."""

    _saved_name = "Operator"  # The fingerprints in saved artifacts call the class this.
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._key = function, None
        if dynamo.is_tracing():  # `torch.compile` cannot trace the rest, and a call does without it.
            self.__wrapped__ = function
            return
        functools.update_wrapper(self, require_function(function), updated=())
        if never_changes(function):
            self._key = key_of(function, "function")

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
        return _ELEMENTWISE.run(inputs, out, (leading_numbers, out_dtype, kernel), self._function, self._key)

    def __repr__(self) -> str:
        return f"elementwise({self._function!r})"


def elementwise(function: Callable[..., Any]) -> ElementwiseFunction:
    """Makes an operator on arrays of a function of numbers, written with Python's operators and `tilewright.math`."""
    return ElementwiseFunction(function)
