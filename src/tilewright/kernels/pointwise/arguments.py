"""The arguments of an elementwise function, and of a fill."""

import copy
import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

from tilewright.arrays import dtypes
from tilewright.arrays.dtypes import DType
from tilewright.arrays.view import HOST, View
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.catalog.arguments.axes import broadcast_shapes, memory_order, merge_axes
from tilewright.catalog.arguments.base import Arguments, Stated
from tilewright.catalog.arguments.elements import Signature, interval_of, of_elements, require_no_wrap, signature_of
from tilewright.catalog.arguments.outputs import (
    OutDtype,
    as_dtypes,
    asked_dtypes,
    check_output,
    output_names,
    require_dtypes,
    require_outputs,
)
from tilewright.lang.intervals import Interval
from tilewright.lang.keys import key_of
from tilewright.lang.parameters import Fixed
from tilewright.lang.values import NUMBER, STRONG, ZERO_DIMENSIONAL
from tilewright.runtime.call import Call, array_at, as_number, describe, host_integers
from tilewright.runtime.specs import Scalar

MAX_INPUTS = 16

_CONVERSION = Fixed(lambda x=0: x, "conversion")


class PointwiseArguments(Arguments):
    """Operands of one shape, where each element of the outputs depends on the matching elements of the inputs."""

    inputs: list[Any]
    outputs: list[View]
    function: Any = None
    # Tilewright's own kernels also read these. The tuples have an item for each operand.
    size: int
    inner_axis: int  # The first output has its shortest stride along this axis.
    contiguous_axes: tuple[int | None, ...]
    broadcasts: tuple[bool, ...]  # The operand repeats along the inner axis.

    @property
    def out(self) -> View:
        """The first output."""
        return self.outputs[0]

    @classmethod
    def from_call(
        cls, call: Call, inputs: int, function: Any = None, key: Hashable = None, out_dtype: OutDtype = None
    ) -> Self:
        """The arguments of an array function's call, whose last values are the outputs, or one None."""
        self = object.__new__(cls)
        self.function = self.user_function = function
        self.user_key, self.input_count, self.out_dtype = key, inputs, out_dtype
        self._bind(call)
        items = self._read_inputs(call)
        results = self.result_dtypes(items)
        wanted = asked_dtypes(out_dtype, len(results), "function")
        if call.items[-1] is None and function is not None:
            _allocate(call, items, wanted or results)
        self._read_outputs(call, items, len(call.items))
        self.require_results()
        self._require_values(call)
        self._merge()
        return self

    def merged(self) -> Self:
        """These arguments as the array functions would put them."""
        merged = copy.copy(self)
        merged._merge()
        return merged

    def _read(self, call: Call, count: int) -> None:
        self._read_outputs(call, self._read_inputs(call), count)
        self._describe()

    def _read_inputs(self, call: Call) -> list[Any]:
        items = call.items[: self.input_count]
        if None in items:
            raise ArgumentTypeError(f"{call.names[items.index(None)]} is None; it must be an array or a number")
        weaknesses = tuple([NUMBER if type(x) is Scalar else STRONG if x.shape else ZERO_DIMENSIONAL for x in items])
        self.fixed_function = _CONVERSION
        if self.function is not None:
            self.fixed_function = Fixed(of_elements(self.function, weaknesses), (self.user_key, weaknesses))
            if positions := [str(i) for i, weak in enumerate(weaknesses) if weak == ZERO_DIMENSIONAL]:
                self.builtin_function = f"the promotion of 0-d inputs ({', '.join(positions)})"
        return items

    def _read_outputs(self, call: Call, items: list[Any], count: int) -> None:
        outputs = [array_at(call, slot) for slot in range(self.input_count, count)]
        shape, self.inputs = outputs[0].shape, []
        for item in items:
            if (stretched := item.broadcast_to(shape) if type(item) is View else item) is None:
                name, first = call.names[item.slot], call.names[self.input_count]
                raise ArgumentError(f"{name} has shape {item.shape}, which does not broadcast to {shape} of {first}")
            self.inputs.append(stretched)
        for out in () if call.allocations else outputs:
            check_output(call, out, shape, range(self.input_count))
        require_dtypes(outputs, self.out_dtype)
        self.outputs, self.output_slots, self.is_empty = outputs, range(self.input_count, count), 0 in shape
        if not shape:
            self._merge()

    def _merge(self) -> None:
        arrays = merge_axes([x for x in (*self.inputs, *self.outputs) if type(x) is View], self.out)
        self.inputs = [arrays.pop(0) if type(x) is View else x for x in self.inputs]
        self.outputs = arrays
        self._describe()

    def _describe(self) -> None:
        names = operand_names(len(self.inputs), len(self.outputs))
        self.operands = {name: x for name, x in zip(names, self.inputs + self.outputs, strict=True) if type(x) is View}
        shape, strides = self.out.shape, self.out.strides
        self.size = math.prod(shape)
        long = [axis for axis, size in enumerate(shape) if size > 1]
        self.inner_axis = inner = min(reversed(long), key=lambda axis: abs(strides[axis]), default=len(shape) - 1)
        self.broadcasts = tuple([bool(long) and x.strides[inner] == 0 for x in self.operands.values()])
        self.contiguous_axes = tuple([_unit_axis(x, inner, long) for x in self.operands.values()])
        types = tuple((name, x.dtype) for name, x in self.operands.items())
        self.kind = self.name, types, len(shape), inner, self.contiguous_axes, self.broadcasts

    def result_dtypes(self, inputs: Sequence[Any]) -> tuple[DType, ...]:
        return () if self.function is None else self._signature(inputs).dtypes

    def _signature(self, inputs: Sequence[Any]) -> Signature:
        return signature_of(self.fixed_function, tuple([x.dtype for x in inputs]))

    def _traced_code(self) -> tuple[Any, ...]:
        return self._signature(self.inputs).code

    def require_results(self) -> None:
        """Refuses another number of outputs than the function returns."""
        if self.function is None:
            return
        results = self.result_dtypes(self.inputs)
        if len(results) != len(self.outputs):
            raise ArgumentError(f"the function returns {len(results)} values, and out has {len(self.outputs)} arrays")

    def _require_values(self, call: Call) -> None:
        items = call.items[: self.input_count]
        if self.function is None or all(x.dtype.is_float for x in (*items, *self.outputs)):
            return
        self.require_results()
        inputs, numbers = list(map(interval_of, items)), {}
        for i, x in enumerate(items):
            if x.dtype.is_integer and type(x) is Scalar:
                numbers[i] = x.slot, int(x.value)
            elif x.dtype.is_integer and not x.shape:  # It promotes as a number does.
                inputs[i] = Interval.of(x.dtype, known=False)
                if x.device == HOST:
                    numbers[i] = x.slot, host_integers(x)[0]
        outputs = {} if self.out_dtype else {i: (call.names[x.slot], x.dtype) for i, x in enumerate(self.outputs)}
        require_no_wrap(call, self._signature(items), inputs, numbers, outputs)


class ElementwiseArguments(PointwiseArguments):
    """`out = function(a, b, *more)`, with the rules of `tilewright.elementwise`. `out` may be a tuple of arrays.

    `function` defaults to `operator.add` for two inputs. For one it stays None, which is a converting copy.
    Kernels see `inputs`, which are numbers and arrays of the outputs' shape, and `outputs`, with at least one axis.

    `divisibility` and `alignment` state what the operands have, as in `TensorAttributes`: one number, or one by name.
    """

    name = "elementwise"

    def __init__(
        self,
        a: Any,
        b: Any = None,
        out: Any = None,
        *,
        more: Sequence[Any] = (),
        function: Callable[..., Any] | None = None,
        divisibility: Stated = None,
        alignment: Stated = None,
        out_dtype: Any = None,
    ) -> None:
        if not isinstance(more, tuple | list):
            raise ArgumentTypeError(f"more is {describe(more)}; it must be a tuple of inputs")
        inputs = (a,) if b is None and not more else (a, b, *more)
        outputs = out if isinstance(out, tuple | list) else (out,)
        if out is None:
            raise ArgumentTypeError("out is None; it must be an array or a stand-in")
        require_counts(len(inputs), len(outputs))
        if function is None and (more or len(outputs) > 1):
            raise ArgumentError("function is None, which serves only one or two inputs and one output")
        if function is not None or len(inputs) == 2:
            self.function = self.user_function = require_function(operator.add if function is None else function)
            self.user_key = key_of(self.function, "function")
        self.input_count, self.out_dtype = len(inputs), as_dtypes(out_dtype)
        self._build((*inputs, *outputs), operand_names(len(inputs), len(outputs)), divisibility, alignment)
        if self.function is None and type(self.a) is Scalar:
            require_fit("a", self.a.value, self.out.dtype)

    @property
    def a(self) -> Any:
        """The first input."""
        return self.inputs[0]

    @property
    def b(self) -> Any:
        """The second input, or None."""
        return self.inputs[1] if len(self.inputs) > 1 else None


class FillArguments(PointwiseArguments):
    """Every element of `out` becomes `value`, or zero if that is None. The other keywords are as for the others."""

    name = "fill"

    def __init__(self, out: Any, value: Any = None, *, divisibility: Stated = None, alignment: Stated = None) -> None:
        if value is not None and as_number(value) is None:
            raise ArgumentTypeError(f"value is {describe(value)}; it must be a number")
        self.input_count = int(value is not None)
        values = {"out": out} if value is None else {"value": value, "out": out}
        self._build(list(values.values()), list(values), divisibility, alignment)
        if self.value is not None:
            require_fit("value", self.value.value, self.out.dtype)

    @property
    def value(self) -> Scalar | None:
        """The number, as `Launch` takes it."""
        return self.inputs[0] if self.inputs else None


@functools.lru_cache(256)
def operand_names(inputs: int, outputs: int) -> tuple[str, ...]:
    """What metadata calls the inputs and outputs."""
    return *("a", "b")[:inputs], *(f"more[{i}]" for i in range(inputs - 2)), *output_names(outputs)


def require_function(function: Any) -> Any:
    """Refuses what cannot be called."""
    if not callable(function):
        raise ArgumentTypeError(f"function is {describe(function)}; it must be a function")
    return function


def require_counts(inputs: int, outputs: int) -> None:
    """Refuses more operands than a kernel takes."""
    if inputs > MAX_INPUTS:
        raise ArgumentError(f"there are {inputs} inputs; the limit is {MAX_INPUTS}")
    require_outputs(range(outputs))


def require_fit(name: str, value: float, dtype: DType) -> None:
    """Refuses a number that would wrap, overflow or lose its fraction in `dtype`. A bool takes any number's truth."""
    if dtype.is_float:
        fits = abs(value) <= dtype.largest or value - value != 0  # Infinity and NaN are taken as they are.
    else:
        fits = dtype is dtypes.bool_ or (dtype.smallest <= value <= dtype.largest and value % 1 == 0)
    if not fits:
        raise ArgumentError(f"{name} is {value!r}, which does not fit in {dtype}")


def _unit_axis(view: View, inner: int, long: list[int]) -> int | None:
    """The contiguous axis, which is the `inner` one if it can be. A view that repeats along that one has none."""
    if not long or view.strides[inner] == 1:
        return inner
    return next((axis for axis in long if view.strides[axis] == 1), None) if view.strides[inner] else None


def result_layout(arrays: Sequence[tuple[str, Any]]) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    """The shape and memory order of the results for some named arrays, whose sizes and strides may be symbolic."""
    shape: tuple[int, ...] = ()
    for name, x in arrays:
        if (joint := broadcast_shapes(shape, x.shape)) is None:
            raise ArgumentError(f"{name} has shape {x.shape}, which does not broadcast with {shape} before it")
        shape = joint
    views = [View(0, x.shape, x.strides, x.dtype, HOST) for _, x in arrays]
    order = memory_order([x.broadcast_to(shape) or x for x in views])
    return shape, None if order == tuple(sorted(order)) else order


def _allocate(call: Call, items: list[Any], results: Sequence[DType]) -> None:
    require_counts(len(items), len(results))
    shape, order = result_layout([(call.names[x.slot], x) for x in items if type(x) is View])
    for dtype in results:
        call.allocate(shape, dtype, order)
