"""`sum`, `mean`, `var`, and the extremes with their positions.

`axis` is an axis, a tuple of them, or None for all. `keepdims` leaves the reduced axes in the result, with size 1.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.kernels.reduce.arguments import reduced_shape
from tilewright.lang.conversions import working
from tilewright.ops.arrays import Arrays
from tilewright.ops.operator import Backward, Inputs, KernelChoice, register
from tilewright.ops.pointwise.elementwise import ElementwiseFunction, elementwise
from tilewright.ops.pointwise.writes import copy_
from tilewright.ops.rows.base import Axes, RowOperator, RowSettings, checked_axes, checked_float


def sum(
    x: Any, axis: Any = None, *, dtype: Any = None, keepdims: bool = False, out: Any = None, kernel: Any = None
) -> Any:
    """The sum over `axis`. Its `dtype` is by default that of `x`, or int64 for integers."""
    return _SUM.run((x,), out, (checked_axes(axis), bool(keepdims), dtype, 1, kernel))


def mean(
    x: Any, axis: Any = None, *, dtype: Any = None, keepdims: bool = False, out: Any = None, kernel: Any = None
) -> Any:
    """The mean over `axis`, which is NaN for no elements. Integers need a float `dtype`."""
    return _MEAN.run((x,), out, (checked_axes(axis), bool(keepdims), dtype, 1, kernel))


def var(
    x: Any, axis: Any = None, *, correction: float, keepdims: bool = False, out: Any = None, kernel: Any = None
) -> Any:
    """The squared deviations over `axis`, divided by their count less `correction`: NumPy's is 0, and PyTorch's 1."""
    inputs = x, checked_float(correction, "correction", -math.inf)
    return _VAR.run(inputs, out, (checked_axes(axis), bool(keepdims), None, 1, kernel))


def amax(x: Any, axis: Axes = None, *, keepdims: bool = False, out: Any = None, kernel: KernelChoice = None) -> Any:
    """The largest element over `axis`, or NaN if there is one."""
    return _AMAX.run((x,), out, (checked_axes(axis), bool(keepdims), None, 1, kernel))


def amin(x: Any, axis: Axes = None, *, keepdims: bool = False, out: Any = None, kernel: KernelChoice = None) -> Any:
    """The smallest element over `axis`, or NaN if there is one."""
    return _AMIN.run((x,), out, (checked_axes(axis), bool(keepdims), None, 1, kernel))


def argmax(
    x: Any, axis: Any = None, *, dtype: Any = None, keepdims: bool = False, out: Any = None, kernel: Any = None
) -> Any:
    """The first position of what `amax` gives, by default as int64. Several axes count as one, in row-major order."""
    return _ARGMAX.run((x,), out, (checked_axes(axis), bool(keepdims), dtype, 1, kernel))


def argmin(
    x: Any, axis: Any = None, *, dtype: Any = None, keepdims: bool = False, out: Any = None, kernel: Any = None
) -> Any:
    """The first position of what `amin` gives, by default as int64. Several axes count as one, in row-major order."""
    return _ARGMIN.run((x,), out, (checked_axes(axis), bool(keepdims), dtype, 1, kernel))


def _rounded_once(function: Callable[..., Any]) -> ElementwiseFunction:
    """Makes an elementwise function that keeps float32's precision between its steps."""
    return elementwise(lambda *values: function(*(x.to(working(x.dtype)) for x in values)))


_equal = elementwise(operator.eq)
_quotient = _rounded_once(operator.truediv)
_deviation = _rounded_once(lambda gradient, x, mean, scale: (x - mean) * gradient * scale)
_among_ties = _rounded_once(lambda gradient, ties, is_tied: gradient / ties * is_tied)


class Reduction(RowOperator):
    """A sum, a mean, a variance or an extreme. Its gradient spreads each row's over the elements of that row."""

    def save(self, needed: Sequence[bool], inputs: Inputs, outputs: Arrays, settings: RowSettings) -> Arrays:
        return () if self.name in ("sum", "mean") else (inputs[0], outputs[-1])

    def vjp(self, backward: Backward[RowSettings]) -> Arrays:
        (wanted, *_), (gradient,), saved, numbers, settings, framework = backward
        assert wanted is not None
        out, rows = wanted.make(framework, gradient), reduced_shape(wanted.shape, settings.axis, True)
        gradient, size = framework.reshaped(gradient, rows), math.prod(wanted.shape) // (math.prod(rows) or 1)
        if self.name == "sum":
            return [copy_(out, gradient)]
        if self.name == "mean":
            return [_quotient(gradient, float(size), out=out)]
        x, statistic = saved[0], framework.reshaped(saved[1], rows)
        if self.name == "var":
            freedom = size - numbers[1]
            return [_deviation(gradient, x, statistic, 2 / freedom if freedom > 0 else math.inf, out=out)]
        is_tied = _equal(x, statistic)
        return [_among_ties(gradient, sum(is_tied, settings.axis, keepdims=True), is_tied, out=out)]


class Position(Reduction):
    """The position of an extreme, which passes no gradient on."""

    stops_gradient = True


_SUM = register(Reduction("sum", widens_like="sum.dim_IntList"))
_MEAN, _VAR, _AMAX, _AMIN = (register(Reduction(name)) for name in ("mean", "var", "amax", "amin"))
_ARGMAX, _ARGMIN = register(Position("argmax")), register(Position("argmin"))
