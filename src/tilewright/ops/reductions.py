"""`sum`, `mean`, `var`, and the extremes with their positions.

`axis` is an axis, a tuple of them, or None for all. `keepdims` leaves the reduced axes in the result, with size 1.
"""

from math import inf
from typing import Any

from tilewright.ops.rows import over_rows, real


def sum(
    x: Any, axis: Any = None, *, dtype: Any = None, keepdims: bool = False, out: Any = None, kernel: Any = None
) -> Any:
    """The sum over `axis`. Its `dtype` is by default that of `x`, or int64 for integers."""
    return over_rows("sum", (x,), axis, keepdims=bool(keepdims), dtype=dtype, out=out, kernel=kernel, public=True)


def mean(
    x: Any, axis: Any = None, *, dtype: Any = None, keepdims: bool = False, out: Any = None, kernel: Any = None
) -> Any:
    """The mean over `axis`, which is NaN for no elements. Integers need a float `dtype`."""
    return over_rows("mean", (x,), axis, keepdims=bool(keepdims), dtype=dtype, out=out, kernel=kernel, public=True)


def var(
    x: Any, axis: Any = None, *, correction: float, keepdims: bool = False, out: Any = None, kernel: Any = None
) -> Any:
    """The squared deviations over `axis`, divided by their count less `correction`: NumPy's is 0, and PyTorch's 1."""
    inputs = x, real(correction, "correction", -inf)
    return over_rows("var", inputs, axis, keepdims=bool(keepdims), out=out, kernel=kernel, public=True)


def amax(x: Any, axis: Any = None, *, keepdims: bool = False, out: Any = None, kernel: Any = None) -> Any:
    """The largest element over `axis`, or NaN if there is one."""
    return over_rows("amax", (x,), axis, keepdims=bool(keepdims), out=out, kernel=kernel, public=True)


def amin(x: Any, axis: Any = None, *, keepdims: bool = False, out: Any = None, kernel: Any = None) -> Any:
    """The smallest element over `axis`, or NaN if there is one."""
    return over_rows("amin", (x,), axis, keepdims=bool(keepdims), out=out, kernel=kernel, public=True)


def argmax(
    x: Any, axis: Any = None, *, dtype: Any = None, keepdims: bool = False, out: Any = None, kernel: Any = None
) -> Any:
    """The first position of what `amax` gives, by default as int64. Several axes count as one, in row-major order."""
    return over_rows("argmax", (x,), axis, keepdims=bool(keepdims), dtype=dtype, out=out, kernel=kernel, public=True)


def argmin(
    x: Any, axis: Any = None, *, dtype: Any = None, keepdims: bool = False, out: Any = None, kernel: Any = None
) -> Any:
    """The first position of what `amin` gives, by default as int64. Several axes count as one, in row-major order."""
    return over_rows("argmin", (x,), axis, keepdims=bool(keepdims), dtype=dtype, out=out, kernel=kernel, public=True)
