"""The two launches of a function's derivative: a plain one, and one that also adds up columns."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright.arrays.dtypes import DType
from tilewright.arrays.frameworks.base import Framework
from tilewright.catalog.selection import plan_of
from tilewright.kernels.common import ceil_div
from tilewright.kernels.pointwise.arguments import ElementwiseArguments
from tilewright.kernels.pointwise.sums import STRIP_ROWS, ColumnSumsArguments
from tilewright.ops.arrays import Array, Arrays
from tilewright.ops.operator import Inputs, Operator, Request
from tilewright.runtime import simulation
from tilewright.runtime.call import Call, as_number
from tilewright.runtime.plans import Plan

_FEWEST_COLUMNS = 128  # With fewer, most of a warp would be idle.


class _Settings(NamedTuple):
    sums: int  # So many of the last outputs are partial sums.


class _Launch(Operator[_Settings]):
    """It may read more arrays than a user's function can take."""

    Settings = _Settings

    def plan(self, call: Call, request: Request[_Settings]) -> Plan:
        inputs, _, (sums,), function, key = request
        if sums:
            return plan_of(ColumnSumsArguments.of(call, len(inputs), sums, function, key), call)
        return plan_of(ElementwiseArguments.from_call(call, len(inputs), function, key), call)

    def input_names(self, settings: _Settings, count: int) -> Sequence[str]:
        return [f"input {i} of the gradient" for i in range(count)]


_LAUNCH = _Launch("elementwise_backward")


def plain(values: Inputs, outputs: Arrays, function: Callable[..., Any], key: Any) -> None:
    """Writes the function of `values`, of which the first is an array."""
    _LAUNCH.run(values, outputs, (0,), function, key, True)


def with_column_sums(
    framework: Framework,
    matrices: Inputs,
    outputs: Arrays,
    sums: Sequence[DType],
    function: Callable[..., Any],
    key: Any,
) -> Arrays:
    """Writes the first results to `outputs`, whose rows must be evenly spaced. Returns partial sums of the others."""
    rows, columns = matrices[0].shape
    partials = [framework.empty((ceil_div(rows, STRIP_ROWS), columns), dtype, matrices[0]) for dtype in sums]
    flat = [framework.reshaped(x, (rows, columns)) for x in outputs]
    _LAUNCH.run(matrices, (*flat, *partials), (len(sums),), function, key, True)
    return partials


def as_matrices(framework: Framework, values: Inputs) -> Inputs | None:
    """Returns the values for `with_column_sums`, or None if that cannot take them or would be no quicker."""
    *outer, columns = values[0].shape
    is_gpu = framework.device(values[0], "a gradient").kind == "cuda" or simulation.active.get() is not None
    if not is_gpu or columns < _FEWEST_COLUMNS or math.prod(outer) <= STRIP_ROWS:
        return None
    matrices = [x if as_number(x) is not None or not x.shape else _matrix(framework, x, outer) for x in values]
    return None if any(x is None for x in matrices) or framework.strides(values[0])[-1] != 1 else tuple(matrices)


def _matrix(framework: Framework, x: Array, outer: Sequence[int]) -> Array | None:
    """Returns a view of one row, or of all the rows in one axis, if there is one."""
    rows = math.prod(x.shape[:-1])
    if rows in (1, math.prod(outer)) and rows_are_even(framework, x):
        return framework.reshaped(x, (rows, x.shape[-1]))
    return None


def rows_are_even(framework: Framework, x: Array, first: int = 0) -> bool:
    """Says whether the axes from `first` on, but for the last, can be viewed as one."""
    sizes, strides = x.shape[first:-1], framework.strides(x)[first:-1]
    steps = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size != 1]
    return all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(steps))
