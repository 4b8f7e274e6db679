"""What the functions of rows share: their plan and their shape rule, which both follow from `SIGNATURES`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tilewright.kernels.reduce  # noqa: F401  (registers the kernels)
from tilewright.arrays.dtypes import as_dtype
from tilewright.base.errors import ArgumentError, ArgumentTypeError
from tilewright.catalog.arguments.axes import as_axes
from tilewright.catalog.selection import plan_of
from tilewright.kernels.reduce import arguments as reduce
from tilewright.kernels.reduce.arguments import SIGNATURES
from tilewright.ops.arrays import Arrays, DTypeLike, are_integers
from tilewright.ops.operator import Inputs, KernelChoice, Operator, Request
from tilewright.runtime import dynamo
from tilewright.runtime.call import Allocation, Call, as_number, describe
from tilewright.runtime.plans import Plan

Axes = int | tuple[int, ...] | None


class RowSettings(NamedTuple):
    axis: Axes
    keepdims: bool | None  # None lets a given output have either shape.
    out_dtype: DTypeLike  # This is the dtype of the first output.
    outputs: int
    kernel: KernelChoice


class RowOperator(Operator[RowSettings]):
    """The function of `SIGNATURES` that has this name. It takes all the inputs there, and may leave off outputs."""

    Settings = RowSettings

    def __init__(self, name: str, widens_like: str | None = None) -> None:
        super().__init__(name)
        self.signature, self.widens_like = SIGNATURES[name], widens_like

    def run_cold(self, request: Request[RowSettings], *others: Any) -> Any:
        out, count = request.out, request.settings.outputs
        if count == 1 and isinstance(out, tuple | list):
            raise ArgumentTypeError(f"out is {describe(out)}; it must be an array")
        if count > 1 and out is not None and not (isinstance(out, tuple | list) and len(out) == count):
            raise ArgumentError(f"out must be a tuple of {count} arrays, one for each result of {self.name}")
        return super().run_cold(request, *others)

    def plan(self, call: Call, request: Request[RowSettings]) -> Plan:
        axis, keepdims, out_dtype, outputs, kernel = request.settings
        dtype = None if out_dtype is None else as_dtype(out_dtype, self.signature.dtype_keyword)
        args = reduce.ReductionArguments.from_call(call, reduce.Request(self.name, axis, keepdims, dtype, outputs))
        return plan_of(args, call, kernel)

    def input_names(self, settings: RowSettings, count: int) -> Sequence[str]:
        return ["logits" if self.name == "cross_entropy" else "x", *list(self.signature.inputs)[1:]]

    def output_names(self, settings: RowSettings, count: int) -> Sequence[str]:
        return list(self.signature.outputs)[:count]

    def infer(self, inputs: Inputs, settings: RowSettings, training: bool) -> Sequence[Allocation]:
        outputs = self.signature.results(inputs, inputs[0].shape, settings.axis, settings.keepdims)
        if settings.out_dtype is not None:
            outputs[0] = outputs[0]._replace(dtype=as_dtype(settings.out_dtype))
        return outputs[: self._output_count(training)]

    def forward(self, inputs: Inputs, settings: RowSettings, training: bool) -> Arrays:
        return super().forward(inputs, settings._replace(outputs=self._output_count(training)), training)

    def _output_count(self, training: bool) -> int:
        return len(self.signature.outputs) if training else self.results


_STEPS = {name: RowOperator(name) for name in SIGNATURES}


def over_rows(
    function: str,
    inputs: Inputs,
    axis: Axes,
    *,
    keepdims: bool | None = None,
    dtype: DTypeLike = None,
    outputs: int = 1,
    out: Any = None,
    kernel: KernelChoice = None,
) -> Any:
    """Runs any function of `SIGNATURES` as a step of another operator. It returns one array, or `outputs` of them."""
    return _STEPS[function].run(inputs, out, (axis, keepdims, dtype, outputs, kernel), None, None, True)


def checked_axes(axis: Any) -> Axes:
    """Returns an `axis` argument in Python's own integers. Any other kind of integer breaks a graph."""
    if axis is None or type(axis) is int:
        return axis
    return tuple(axis) if are_integers(axis) else _as_axes(axis)


_as_axes = dynamo.untraceable(as_axes)


@dynamo.untraceable
def python_number(value: Any) -> float | None:
    """Works as `as_number`, and also takes the 0-d array that `torch.compile` makes of a NumPy scalar."""
    return as_number(value.item() if type(value).__name__ == "ndarray" and not value.shape else value)


def checked_float(value: Any, name: str, least: float = 0.0, most: float = float("inf")) -> float:
    """Returns a number as a Python float, so that 0 and 0.0 share a kernel."""
    number = value if type(value) is float or type(value) is int else python_number(value)
    if number is None:
        raise ArgumentTypeError(f"{name} is {describe(value)}; it must be a number")
    if not least <= number <= most:
        raise ArgumentError(f"{name} is {number}; it must be from {least:g} to {most:g}")
    return float(number)
